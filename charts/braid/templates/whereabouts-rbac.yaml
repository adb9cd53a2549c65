{{- $w := include "whereabouts.values" . | fromJson }}
{{- if $w.enabled }}
{{- $labels := include "braid.labels" (list . "whereabouts") }}
{{- $rules := .Files.Get "files/whereabouts-rules.yaml" | fromYaml }}
{{- $agent := list $rules.agent (index $rules "previous-agent") }}
{{- if include "whereabouts.upstreamNodes" $w }}
{{- $agent = append $agent $rules.upstream }}
{{- end }}
{{- $grants := dict "" $agent "-reconciler" (list $rules.reconciler) }}
{{- if $w.controller.enabled }}
{{- $_ := set $grants "-braid-controller" (list (index $rules "braid-controller")) }}
{{- end }}
{{- if $w.nodeSliceController.enabled }}
{{- $_ := set $grants "-controller" (list $rules.controller) }}
{{- end }}

{{- if not $w.serviceAccount.create }}
{{- /* As upstream: one ClusterRole, named after the user's own account, for the user to bind. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $w.account | quote }}
  labels: {{- $labels | nindent 4 }}
rules:
  {{- range $grants }}
  {{- range . }}
  {{- concat .cluster .namespace | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
{{- else }}

{{- range $suffix, $sets := $grants }}
{{- $name := print $w.account $suffix | quote }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $w.namespace }}
  labels: {{- $labels | nindent 4 }}
  {{- with $w.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- range $scope, $kind := dict "cluster" "ClusterRole" "namespace" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if eq $scope "namespace" }}
  namespace: {{ $w.namespace }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
rules:
  {{- range $sets }}
  {{- index . $scope | toYaml | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $scope "namespace" }}
  namespace: {{ $w.namespace }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $w.namespace }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
