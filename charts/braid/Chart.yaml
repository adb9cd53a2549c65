apiVersion: v2
name: braid
description: Extra networks for pods. Replaces Multus, Whereabouts, the DHCP daemon and the reference CNI plugins.
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [cni, multus, whereabouts, dhcp, rke2, k3s]
annotations:
  artifacthub.io/license: Apache-2.0
