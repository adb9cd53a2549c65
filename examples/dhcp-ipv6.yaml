# A pod that gets its IPv6 address from the LAN, by SLAAC or DHCPv6 as the router says. It needs the chart's
# manifests.dhcpDaemonSet. Add "ipv4" to "families" for both. docs/dhcp.md says how to ask for a default route.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: office-ipv6
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "macvlan",
      "master": "eth1",
      "ipam": {"type": "dhcp", "families": ["ipv6"]}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: ipv6-client
  annotations:
    k8s.v1.cni.cncf.io/networks: office-ipv6
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
