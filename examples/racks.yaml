# Each rack has a subnet of its own, and an address that some other host already has is skipped.
# The label here is one that every node has, so that the example runs anywhere; use your racks' label.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: racks
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "ipam": {
        "type": "whereabouts",
        "detect_conflicts": true,
        "ipRanges": [
          {"range": "192.168.71.0/24", "nodeSelector": {"kubernetes.io/arch": "amd64"}},
          {"range": "192.168.72.0/24", "nodeSelector": {"kubernetes.io/arch": "arm64"}}
        ]
      }
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: racked
  annotations:
    k8s.v1.cni.cncf.io/networks: racks
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
