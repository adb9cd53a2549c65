# A macvlan pod that its own node can reach, as an iSCSI target must be. Nodes reach the pods of other nodes if their
# eth1 has an address in 192.168.60.0/24, below the pods' part of it.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: volumes
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "nodeAccess": true,
      "ipam": {"type": "whereabouts", "range": "192.168.60.0/24", "range_start": "192.168.60.64"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: volume-server
  annotations:
    k8s.v1.cni.cncf.io/networks: volumes
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
