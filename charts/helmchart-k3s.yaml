# Braid for k3s, under the name that the k3s manual gives Multus. Follow docs/rke2.md before copying it to a server.
apiVersion: helm.cattle.io/v1
kind: HelmChart
metadata:
  name: multus
  namespace: kube-system
spec:
  # Helm's job runs on a server's own network, so it works while the pod network does not.
  bootstrap: true
  # The default would uninstall a release that has failed, and older servers refuse "retry".
  failurePolicy: abort
  valuesContent: |-
    config:
      cni_conf:
        confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
        binDir: /var/lib/rancher/k3s/data/cni
