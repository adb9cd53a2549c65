# Each pod of a StatefulSet keeps its MAC address across restarts and nodes, for a licence or a DHCP reservation.
# In the namespace "default", licence-0 has 52:6f:72:e6:61:54.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: licensed
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "stableMac": true,
      "ipam": {"type": "whereabouts", "range": "192.168.61.0/24"}
    }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: licence
spec:
  selector:
    matchLabels: {app: licence}
  template:
    metadata:
      labels: {app: licence}
      annotations:
        k8s.v1.cni.cncf.io/networks: licensed
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "86400"]
