apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamclaims.k8s.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names:
    kind: IPAMClaim
    listKind: IPAMClaimList
    plural: ipamclaims
    singular: ipamclaim
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Network, type: string, jsonPath: .spec.network}
        - {name: Addresses, type: string, jsonPath: .status.ips}
        - {name: Pod, type: string, jsonPath: .status.ownerPod.name}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Addresses that outlive a pod. The pods that name it in ipam-claim-reference share them.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [interface, network]
              properties:
                interface:
                  description: The interface in the pod. It may be empty.
                  type: string
                network:
                  description: The name in the network's CNI config.
                  type: string
            status:
              type: object
              required: [ips]
              properties:
                ips:
                  description: The addresses, each with its prefix length.
                  type: array
                  items: {type: string}
                ownerPod:
                  description: The pod that last got the addresses.
                  type: object
                  properties:
                    name: {type: string}
                conditions:
                  type: array
                  items:
                    type: object
                    required: [lastTransitionTime, message, reason, status, type]
                    properties:
                      lastTransitionTime: {type: string, format: date-time}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      reason: {type: string, minLength: 1, maxLength: 1024}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      type: {type: string, maxLength: 316}
