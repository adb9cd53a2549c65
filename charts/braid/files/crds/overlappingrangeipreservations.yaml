apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: overlappingrangeipreservations.whereabouts.cni.cncf.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: whereabouts.cni.cncf.io
  scope: Namespaced
  names:
    kind: OverlappingRangeIPReservation
    listKind: OverlappingRangeIPReservationList
    plural: overlappingrangeipreservations
    singular: overlappingrangeipreservation
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The claim on one address, across all the ranges of a network. It is named after the address.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [podref]
              properties:
                containerid:
                  description: The ID of the pod's sandbox.
                  type: string
                ifname:
                  description: The interface in the pod.
                  type: string
                podref:
                  description: The pod, as NAMESPACE/NAME.
                  type: string
