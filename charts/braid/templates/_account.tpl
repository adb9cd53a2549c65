{{/* (list ROOT COMPONENT ACCOUNT ROLE RULES). An account and its ClusterRole, each object under its switch in manifests. */}}
{{- define "braid.account" -}}
{{- $root := index . 0 }}
{{- $labels := include "braid.labels" (list $root (index . 1)) }}
{{- $account := index . 2 | quote }}
{{- $role := index . 3 | quote }}
{{- if $root.Values.manifests.serviceAccount }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
{{- end }}
{{- if $root.Values.manifests.clusterRole }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
rules: {{- index . 4 | nindent 2 }}
{{- end }}
{{- if $root.Values.manifests.clusterRoleBinding }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
