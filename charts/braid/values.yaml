# The values of rke2-multus keep their meaning here. Those marked "Braid" are new.
# An empty image tag means the chart's appVersion.

global:
  # Goes before every image name, in place of a leading "localhost/".
  systemDefaultRegistry: ""
  # Braid. What stays on the primary in a pod whose network has "keepClusterRoutes": the pods' ranges, the Services'
  # ranges and the DNS addresses, each separated by commas. RKE2 sets all three. ServiceCIDR objects add to them.
  clusterCIDR: ""
  serviceCIDR: ""
  clusterDNS: ""

# Braid. If not empty, exactly these ranges stay on the primary, in place of the above and of ServiceCIDR objects.
clusterRoutes: []

# Braid. The registry of Braid's images. It wins over global.systemDefaultRegistry, which RKE2 sets for all its charts.
imageRegistry: ""

imagePullSecrets: []

thickPlugin:
  # true: a daemon on each node does the work. false: the thin plugin does it, with a kubeconfig on the node.
  enabled: true
  image:
    repository: localhost/braid/multus
    tag: ""
    pullPolicy: IfNotPresent

# The image of thin mode.
image:
  repository: localhost/braid/multus
  tag: ""
  pullPolicy: IfNotPresent

cniplugins:
  image:
    repository: localhost/braid/cni-plugins
    tag: ""
    pullPolicy: IfNotPresent
  # Plugins not to install on the nodes, separated by commas. Flannel and k3s install their own flannel.
  skipcnis: flannel
  # Install every plugin, those of Multus and Whereabouts too, as a whole executable in place of a `#!` launcher.
  fullCopies: false

repair:
  # Give pods their interfaces again when a deleted parent link returns. Only thick mode does.
  enabled: true

dynamicNetworksController:
  # Add and remove the interfaces of running pods when their annotation changes. Needs thick mode.
  enabled: false

config:
  # Read in both modes. docs/install.md lists every key. The paths are the node's.
  cni_conf:
    confDir: /etc/cni/net.d
    binDir: /opt/cni/bin
    multusConfFile: auto
    # multusAutoconfigDir: defaults to confDir
    # namespaceIsolation: true
    # globalNamespaces: default,shared
    # logLevel: verbose
  # Keys for the daemon's configuration file. They win over those that follow from cni_conf.
  daemon_conf: {}

manifests:
  serviceAccount: true
  clusterRole: true
  clusterRoleBinding: true
  configMap: true
  daemonSet: true
  # Run the daemon that the dhcp plugin needs.
  dhcpDaemonSet: false

serviceAccount:
  name: multus

# Where the Multus and DHCP pods run.
labels:
  nodeSelector:
    kubernetes.io/os: linux
tolerations:
  - {operator: Exists, effect: NoSchedule}
  - {operator: Exists, effect: NoExecute}

pod:
  resources:
    # false: Multus requests 10m and 32Mi, and has no limit.
    enabled: false
    multus:
      requests: {cpu: 250m, memory: 128Mi}
      limits: {cpu: 2000m, memory: 1024Mi}

dhcpDaemonSet:
  # Braid. Flags for `dhcp daemon`, such as -broadcast.
  extraArgs: []
  # Braid.
  resources:
    requests: {cpu: 10m, memory: 16Mi}

rke2-whereabouts:
  enabled: false
  image:
    repository: localhost/braid/whereabouts
    tag: ""
    pullPolicy: IfNotPresent
  # Defaults to the top-level list.
  imagePullSecrets: []
  nameOverride: ""
  fullnameOverride: ""
  # Holds the pods, and the pools and reservations. Changing it on a live cluster forgets every address.
  namespaceOverride: kube-system
  serviceAccount:
    create: true
    name: ""
    annotations: {}
  # Each defaults to its namesake in config.cni_conf.
  cniConf:
    confDir: ""
    binDir: ""
  # Braid. "auto", "pool" or "per-address"; a network's own "storage" key wins.
  storage: auto
  # Braid. The node agent's.
  logLevel: info
  # Braid. Keep the permissions that upstream's Whereabouts needs, and have every node write the IPPools itself.
  # Set this before a rollback to upstream, and during a migration with a tool that does not ask the cluster.
  upstreamNodes: false
  # Braid. Install the IPAMClaim CRD, for virtual machines, unless something else has.
  ipamClaimCRD: false
  updateStrategy: RollingUpdate
  podAnnotations: {}
  podSecurityContext: {}
  # Laid over the node agent's own.
  securityContext: {}
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {operator: Exists, effect: NoSchedule}
    - {operator: Exists, effect: NoExecute}
  affinity: {}
  priorityClassName: system-node-critical
  successfulJobsHistoryLimit: 1
  reconciler:
    # Braid.
    schedule: "*/5 * * * *"
    # Braid. Free the addresses of deleted pods on a node that has been unreachable for this long, such as "30m".
    # If that node is in fact alive, two pods can get one address. Empty means never.
    unreachableNodeTimeout: ""
    logLevel: info
    resources:
      requests: {cpu: 100m, memory: 50Mi}
      limits: {cpu: 100m, memory: 50Mi}
  # Braid. Tells the nodes where free addresses are, and writes the IPPools for them. Without it, ADDs are slower.
  # It also serves "services" and "admission" below, and for those it runs, from the image above, without Whereabouts.
  # If that image is then left as it is, it is taken from beside Multus's.
  controller:
    enabled: true
    # One leads. Each needs a node of its own.
    replicas: 1
    logLevel: info
    resources:
      requests: {cpu: 10m, memory: 32Mi}
  nodeSliceController:
    # Assign node slices in a Deployment of its own, and not in the controller above.
    enabled: false
    podAnnotations: {}
    priorityClassName: ""

# Braid. Another name for rke2-whereabouts; what is set here wins.
whereabouts: {}

# Braid. Keep pods off a node that joins until Multus is ready there. Needs Kubernetes 1.30, and the chart's own
# account and roles. See "Nodes that join later" in docs/install.md.
holdNewNodes: true

# Braid. See "A compromised node" in docs/security.md.
nodeRestriction:
  # Admission policies keep each node's tokens to that node's pods and addresses. Needs Kubernetes 1.30, and accounts
  # that the chart makes. It replaces Multus's perNodeCertificate.
  enabled: true
  # Labels of the nodes that may run the controllers and the reconciler, whose tokens can change any node's addresses
  # and add endpoints to any Service. With none, they prefer the control plane's nodes, and may run on any.
  # Use labels that a kubelet cannot set, such as node-role.kubernetes.io/control-plane: "true".
  trustedNodes: {}

# Braid. EndpointSlices, and so DNS names, for Services that name an extra network. See docs/services.md.
services:
  enabled: true

# Braid. Lint's findings as warnings from kubectl apply. Needs Kubernetes 1.30. See docs/admission.md.
admission:
  enabled: true
  # "never", "errors" or "warnings": which findings make the webhook refuse an object. "warnings" includes errors.
  refuse: never
  # The longest that a controller which does not answer delays an object. The object is then admitted.
  timeoutSeconds: 2

# Braid. What Kubernetes' own roles "view", "edit" and "admin" gain.
tenants:
  # Reading networks and addresses, which kubectl braid needs.
  viewNetworks: true
  # Writing networks, for "edit" and "admin". A network's plugins run as root, so that is as good as root on the nodes.
  editNetworks: false

# Braid. "text" or "json".
logFormat: text

# Braid. Probes and metrics listen on these ports of each node.
ports:
  multus: 9631
  whereabouts: 9632
  dhcp: 9633
  controller: 9634
  # The webhook, on the controller's nodes. The API server must be able to reach it.
  admission: 9635

# Braid. Both objects need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: false
  alerts: false
  # Labels by which Prometheus selects them.
  labels: {}

# Braid. Run nothing but a step that takes Braid off each node. See "Uninstalling" in docs/install.md.
nodeCleanup: false
