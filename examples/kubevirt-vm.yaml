# A virtual machine keeps its address through restarts and live migration. It needs KubeVirt, its ipam-extensions and a
# bridge br-vms on each node: see docs/kubevirt.md.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vms
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "vms",
      "type": "bridge",
      "bridge": "br-vms",
      "allowPersistentIPs": true,
      "ipam": {"type": "whereabouts", "range": "192.168.63.0/24", "range_start": "192.168.63.10"}
    }
---
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: db
spec:
  runStrategy: Always
  template:
    spec:
      domain:
        memory: {guest: 256Mi}
        devices:
          interfaces:
            - {name: lan, bridge: {}}
          disks:
            - {name: root, disk: {bus: virtio}}
      networks:
        - {name: lan, multus: {networkName: vms}}
      volumes:
        - {name: root, containerDisk: {image: kubevirt/cirros-container-disk-demo}}
