# What braid-controller may do apart from its work for Whereabouts, which is in whereabouts-rules.yaml.
# In its namespace. RBAC cannot limit a create to a name.
election:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [braid-controller], verbs: [get, update]}
services:
  - {apiGroups: [""], resources: [services, pods, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch, create, update, delete]}
admission:
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [braid]
    verbs: [list, watch, patch]
