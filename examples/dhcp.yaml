# A pod that leases its address from the LAN's DHCP server. It needs the chart's manifests.dhcpDaemonSet.
# "suppress" keeps the pod's default route on the cluster's network.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: office
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "ipam": {"type": "dhcp", "sendHostname": true, "suppress": ["gateway"]}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: office-client
  annotations:
    k8s.v1.cni.cncf.io/networks: office
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
