# What each Whereabouts program may do: in the whole cluster, and in the namespace of the pools.
agent:
  cluster:
    - {apiGroups: [""], resources: [pods, nodes], verbs: [get]}
    - {apiGroups: [""], resources: [events], verbs: [create]}
    - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [get, list]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [ipamclaims], verbs: [get]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [ipamclaims/status], verbs: [patch]}
  namespace:
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [ippools], verbs: [get, list, watch, create, patch]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [overlappingrangeipreservations], verbs: [get, list, create, patch, delete]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [nodeslicepools], verbs: [get]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
# Always added to the agent's. Helm changes the roles at once, while the last release's agents run on under this
# account until the rollout reaches them, and those follow reservations and networks. A watch shows no more than a list.
previous-agent:
  cluster:
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [watch]}
  namespace:
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [overlappingrangeipreservations], verbs: [watch]}
# Added to the agent's while upstream's pods share its account.
upstream:
  cluster:
    - {apiGroups: [""], resources: [pods, nodes], verbs: [get, list, watch]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [get, list, watch]}
    - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch, update]}
    - apiGroups: [whereabouts.cni.cncf.io]
      resources: [ippools, overlappingrangeipreservations, nodeslicepools]
      verbs: [get, list, watch, create, update, patch, delete]
  namespace:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, update]}
reconciler:
  cluster:
    - {apiGroups: [""], resources: [pods, nodes], verbs: [get, list]}
    - {apiGroups: [""], resources: [events], verbs: [create]}
    - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [ipamclaims], verbs: [get, list]}
  namespace:
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [ippools], verbs: [get, list, create, patch]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [overlappingrangeipreservations], verbs: [get, list, create, patch, delete]}
# The node slice controller, when it has a Deployment of its own.
controller:
  cluster:
    - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
  namespace:
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [nodeslicepools], verbs: [get, create, update]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [ippools, overlappingrangeipreservations], verbs: [list]}
braid-controller:
  cluster:
    - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
    - {apiGroups: [k8s.cni.cncf.io], resources: [ipamclaims], verbs: [get, list, watch]}
  namespace:
    - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [ippools], verbs: [get, list, watch, create, patch]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [overlappingrangeipreservations], verbs: [get, list, watch, create, patch, delete]}
    - {apiGroups: [whereabouts.cni.cncf.io], resources: [nodeslicepools], verbs: [get, create, update]}
