# Two pods on the LAN behind each node's eth1, with addresses that are unique across the cluster.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: storage
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "ipam": {
        "type": "whereabouts",
        "range": "192.168.50.0/24",
        "range_start": "192.168.50.10",
        "range_end": "192.168.50.49"
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: storage-client
spec:
  replicas: 2
  selector:
    matchLabels: {app: storage-client}
  template:
    metadata:
      labels: {app: storage-client}
      annotations:
        k8s.v1.cni.cncf.io/networks: storage
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "86400"]
