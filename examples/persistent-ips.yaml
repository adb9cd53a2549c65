# A network on which an IPAMClaim may own an address. KubeVirt's ipam-extensions makes a claim for each VM that uses it,
# and adds "ipam-claim-reference" to the VM's pods. A pod that names no claim, like this one, gets an ordinary address.
# For VMs on several nodes, the bridge must be one that leads to the LAN.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: guests
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "guests",
      "allowPersistentIPs": true,
      "plugins": [
        {"type": "bridge", "bridge": "br-guests", "macspoofchk": true,
         "ipam": {"type": "whereabouts", "range": "192.168.62.0/24"}}
      ]
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: guest-monitor
  annotations:
    k8s.v1.cni.cncf.io/networks: guests
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
