# Pods find each other by name on an extra network. "cache-storage" resolves to the addresses of all the ready pods
# there, and "cache-0.cache-storage" to the first one's. The Service has no spec.selector: an annotation selects the pods.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: cache
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "ipam": {
        "type": "whereabouts",
        "range": "192.168.50.0/24",
        "range_start": "192.168.50.230",
        "range_end": "192.168.50.239"
      }
    }
---
apiVersion: v1
kind: Service
metadata:
  name: cache-storage
  annotations:
    k8s.v1.cni.cncf.io/service-network: cache
    services.braid/selector: app=cache
spec:
  clusterIP: None
  ports:
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cache
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: cache}
  template:
    metadata:
      labels: {app: cache}
      annotations:
        k8s.v1.cni.cncf.io/networks: cache
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, "hostname >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
