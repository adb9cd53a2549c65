apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeslicepools.whereabouts.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: whereabouts.cni.cncf.io
  scope: Namespaced
  names:
    kind: NodeSlicePool
    listKind: NodeSlicePoolList
    plural: nodeslicepools
    singular: nodeslicepool
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A range cut into slices, one for each node.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [range, sliceSize]
              properties:
                range:
                  description: The whole range, in CIDR notation.
                  type: string
                sliceSize:
                  description: The prefix length of each slice.
                  type: string
            status:
              type: object
              required: [allocations]
              properties:
                allocations:
                  type: array
                  items:
                    type: object
                    required: [nodeName, sliceRange]
                    properties:
                      nodeName:
                        description: The node that has the slice. Empty if it is free.
                        type: string
                      sliceRange:
                        description: The slice, in CIDR notation.
                        type: string
