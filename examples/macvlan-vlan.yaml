# Any number of pods on VLAN 200 of eth1. Each node makes its VLAN link for its first pod, and deletes it after its last.
# The node's kernel needs the 8021q module.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vlan200
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "vlanId": 200,
      "ipam": {"type": "whereabouts", "range": "192.168.200.0/24", "range_start": "192.168.200.10"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: vlan200-client
  annotations:
    k8s.v1.cni.cncf.io/networks: vlan200
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
