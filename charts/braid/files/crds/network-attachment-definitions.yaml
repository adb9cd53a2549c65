apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: network-attachment-definitions.k8s.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names:
    kind: NetworkAttachmentDefinition
    plural: network-attachment-definitions
    singular: network-attachment-definition
    shortNames: [net-attach-def]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A network that pods can ask for in the k8s.v1.cni.cncf.io/networks annotation.
          type: object
          properties:
            spec:
              type: object
              properties:
                config:
                  description: A CNI configuration or configuration list, as JSON. If empty, the node's file for the network of this name is used.
                  type: string
