# A pod with an IPv4 and an IPv6 address on one interface: each item of ipRanges gives one.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: dual-stack
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "ipam": {
        "type": "whereabouts",
        "ipRanges": [
          {"range": "192.168.50.0/24", "range_start": "192.168.50.50", "range_end": "192.168.50.69"},
          {"range": "fd00:50::/64", "range_start": "fd00:50::10"}
        ]
      }
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: dual-stack-client
  annotations:
    k8s.v1.cni.cncf.io/networks: dual-stack
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
