apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ippools.whereabouts.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: whereabouts.cni.cncf.io
  scope: Namespaced
  names:
    kind: IPPool
    listKind: IPPoolList
    plural: ippools
    singular: ippool
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The addresses that are held in one range.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [allocations, range]
              properties:
                range:
                  description: The range, in CIDR notation.
                  type: string
                allocations:
                  description: The holder of each address, keyed by the address's offset in the range.
                  type: object
                  additionalProperties:
                    type: object
                    required: [id, podref]
                    properties:
                      id:
                        description: The ID of the pod's sandbox.
                        type: string
                      ifname:
                        description: The interface in the pod.
                        type: string
                      podref:
                        description: The pod, as NAMESPACE/NAME.
                        type: string
