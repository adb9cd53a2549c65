# A web server whose default route is the LAN's router. With "keepClusterRoutes" it still reaches cluster DNS and
# Services, and answers clients of its NodePort. Outside RKE2, set the chart's global.clusterCIDR to the pods' range.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: egress
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "keepClusterRoutes": true,
      "type": "macvlan",
      "master": "eth1",
      "ipam": {
        "type": "whereabouts",
        "range": "192.168.50.0/24",
        "range_start": "192.168.50.180",
        "range_end": "192.168.50.189",
        "gateway": "192.168.50.1",
        "routes": [{"dst": "0.0.0.0/0"}]
      }
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: egress-web
  labels: {app: egress-web}
  annotations:
    k8s.v1.cni.cncf.io/networks: egress
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "mkdir -p /www && echo hello >/www/index.html && exec httpd -f -p 8080 -h /www"]
---
apiVersion: v1
kind: Service
metadata:
  name: egress-web
spec:
  type: NodePort
  # The pod sees each client's own address.
  externalTrafficPolicy: Local
  selector: {app: egress-web}
  ports: [{port: 8080, nodePort: 30080}]
