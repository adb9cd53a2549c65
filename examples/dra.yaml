# A pod gets a virtual function through Dynamic Resource Allocation. It needs Kubernetes 1.34, and a DRA driver whose
# devices have the attributes k8s.cni.cncf.io/deviceID and k8s.cni.cncf.io/resourceName: see docs/multus.md.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: fast
  annotations:
    k8s.v1.cni.cncf.io/resourceName: example.com/vf
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "type": "host-device",
      "ipam": {"type": "whereabouts", "range": "192.168.90.0/24"}
    }
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-vf
spec:
  spec:
    devices:
      requests:
        - name: vf
          exactly:
            deviceClassName: sriovnetwork.k8snetworkplumbingwg.io
            selectors:
              - cel:
                  expression: device.attributes["k8s.cni.cncf.io"].?resourceName.orValue("") == "example.com/vf"
---
apiVersion: v1
kind: Pod
metadata:
  name: vf-client
  annotations:
    k8s.v1.cni.cncf.io/networks: fast
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: fast # A claim with a network's name gives its device to that network.
      resourceClaimTemplateName: one-vf
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
      resources:
        claims:
          - name: fast
