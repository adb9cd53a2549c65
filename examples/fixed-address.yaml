# A pod that chooses its own address. Whereabouts reserves it, so no other pod can have it meanwhile.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: appliances
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "capabilities": {"ips": true},
      "ipam": {
        "type": "whereabouts",
        "range": "192.168.50.0/24",
        "range_start": "192.168.50.90",
        "range_end": "192.168.50.99",
        "reserve_requested_ips": true
      }
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: syslog
  annotations:
    k8s.v1.cni.cncf.io/networks: '[{"name": "appliances", "ips": ["192.168.50.95/24"]}]'
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
