# What the API server holds for arm64-node.sh.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Node, metadata: {name: arm}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: braid, namespace: kube-system}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: braid}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
    subjects: [{kind: ServiceAccount, name: braid, namespace: kube-system}]
  - apiVersion: k8s.cni.cncf.io/v1
    kind: NetworkAttachmentDefinition
    metadata: {name: probed}
    spec:
      config: |
        {"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1",
         "ipam": {"type": "whereabouts", "range": "192.168.50.0/24", "range_start": "192.168.50.10",
                  "range_end": "192.168.50.11", "detect_conflicts": true}}
  - apiVersion: k8s.cni.cncf.io/v1
    kind: NetworkAttachmentDefinition
    metadata: {name: leased}
    spec:
      config: '{"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": {"type": "dhcp"}}'
  - apiVersion: k8s.cni.cncf.io/v1
    kind: NetworkAttachmentDefinition
    metadata: {name: tagged}
    spec:
      config: |
        {"cniVersion": "1.0.0", "plugins": [
          {"type": "vlan", "master": "eth1", "vlanId": 7, "ipam": {"type": "static", "addresses": [{"address": "fd00:7::2/64"}]}},
          {"type": "tuning", "mtu": 1400}]}
  - apiVersion: k8s.cni.cncf.io/v1
    kind: NetworkAttachmentDefinition
    metadata: {name: tap}
    spec:
      config: '{"cniVersion": "1.0.0", "type": "tap", "owner": 107, "group": 108, "multiQueue": true}'
  - apiVersion: v1
    kind: Pod
    metadata:
      name: app
      annotations: {k8s.v1.cni.cncf.io/networks: "probed,leased,tagged,tap"}
    spec: {nodeName: arm, containers: [{name: main, image: none}]}
