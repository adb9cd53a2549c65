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
      "ipam": {"type": "whereabouts", "range": "192.168.50.0/24", "range_start": "192.168.50.10"}
    }
---
apiVersion: v1
kind: Service
metadata:
  name: storage
  annotations:
    k8s.v1.cni.cncf.io/service-network: storage
    services.braid/selector: app=demo
spec:
  clusterIP: None
---
apiVersion: v1
kind: Pod
metadata:
  name: left
  labels: {app: demo}
  annotations:
    k8s.v1.cni.cncf.io/networks: storage
spec:
  nodeName: node1
  containers:
    - {name: main, image: "lab.test/busybox:1"}
---
apiVersion: v1
kind: Pod
metadata:
  name: right
  labels: {app: demo}
  annotations:
    k8s.v1.cni.cncf.io/networks: storage
spec:
  nodeName: node2
  containers:
    - {name: main, image: "lab.test/busybox:1"}
