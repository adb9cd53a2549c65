# A pod on VLAN 100 of eth1. The node's kernel needs the 8021q module.
# A link carries each VLAN once, so this serves one pod a node. For more, see macvlan-vlan.yaml.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vlan100
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "vlan",
      "master": "eth1",
      "vlanId": 100,
      "ipam": {"type": "whereabouts", "range": "192.168.100.0/24", "gateway": "192.168.100.1"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: vlan-client
  annotations:
    k8s.v1.cni.cncf.io/networks: vlan100
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
