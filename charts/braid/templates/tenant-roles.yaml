{{- $tenants := .Values.tenants | default dict }}
{{- $labels := include "braid.labels" (list . "tenants") }}
{{- if and .Values.manifests.clusterRole $tenants.viewNetworks }}
{{- /* Kubernetes passes what "view" has on to "edit" and "admin". */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: braid-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions, ipamclaims], verbs: [get, list, watch]}
  - apiGroups: [whereabouts.cni.cncf.io]
    resources: [ippools, overlappingrangeipreservations, nodeslicepools]
    verbs: [get, list, watch]
{{- end }}
{{- if .Values.manifests.clusterRole }}
---
{{/* Not part of "edit" unless the values ask: a network's plugins run as root on the node. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: braid-edit-networks
  labels:
    {{- if $tenants.editNetworks }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- end }}
    {{- $labels | nindent 4 }}
rules:
  - apiGroups: [k8s.cni.cncf.io]
    resources: [network-attachment-definitions]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
