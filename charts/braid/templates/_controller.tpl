{{/*
ROOT. What braid-controller does in this release, and the values of its pod, as JSON. With Whereabouts, those are
Whereabouts'. Without, the pod goes where the Multus pods go, and only the image and "controller" are read there.
*/}}
{{- define "controller.values" -}}
{{- $c := include "whereabouts.values" . | fromJson }}
{{- $made := .Values.manifests }}
{{- $ownAccount := $c.serviceAccount.create }}
{{- if not $c.enabled }}
{{- $ownAccount = and $made.serviceAccount $made.clusterRole $made.clusterRoleBinding }}
{{- $_ := set $c "namespace" .Release.Namespace }}
{{- $_ := set $c "account" $c.fullname }}
{{- $_ := set $c "serviceAccount" (dict "create" true) }}
{{- $_ := set $c "nodeSelector" .Values.labels.nodeSelector }}
{{- $_ := set $c "tolerations" .Values.tolerations }}
{{- $_ := set $c "imagePullSecrets" .Values.imagePullSecrets }}
{{- $_ := unset $c "affinity" }}
{{- /* Values that were written for rke2-multus may name its image for the Whereabouts that they leave off. */}}
{{- $default := "localhost/braid/whereabouts" }}
{{- if include "braid.isUpstreamImage" (printf "%s:%v" $c.image.repository $c.image.tag) }}
{{- $_ := set $c "image" (dict "repository" $default "pullPolicy" $c.image.pullPolicy) }}
{{- end }}
{{- /* Values that say where each image in use is need not mention this one. It is built and pushed beside Multus's. */}}
{{- $multus := ternary .Values.image .Values.thickPlugin.image (not .Values.thickPlugin.enabled) }}
{{- if and (eq $c.image.repository $default) (not $c.image.tag) (hasSuffix "multus" $multus.repository) }}
{{- $_ := set $c "image" (merge (dict "repository" (print (trimSuffix "multus" $multus.repository) "whereabouts")) $multus) }}
{{- end }}
{{- end }}
{{- $_ := set $c "metricsPort" (.Values.ports.controller | default 9634) }}
{{- $_ := set $c "admissionPort" (.Values.ports.admission | default 9635) }}
{{- $on := and $c.controller.enabled (not .Values.nodeCleanup) }}
{{- /* A shared account's token lies on every node, and must not get these rights. */}}
{{- $_ := set $c "services" (and $on $ownAccount (.Values.services | default dict).enabled | not | not) }}
{{- /* An older API server would drop the conditions that keep other pods from the webhook. */}}
{{- $hasConditions := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $_ := set $c "admission" (and $on $ownAccount $hasConditions (.Values.admission | default dict).enabled | not | not) }}
{{- $_ := set $c "mirrors" (and $on $c.enabled | not | not) }}
{{- $_ := set $c "runs" (or $c.mirrors $c.services $c.admission) }}
{{- $_ := set $c "account" (include "whereabouts.account" (list $c "-braid-controller")) }}
{{- toJson $c }}
{{- end }}

{{/* ROOT */}}
{{- define "controller.selector" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: controller
{{- end }}

{{/* (list ROOT C KIND NAME RULES). A ClusterRole, or a Role in the controller's namespace, bound to its account. */}}
{{- define "controller.role" -}}
{{- $c := index . 1 }}
{{- $kind := index . 2 }}
{{- $metadata := dict "name" (index . 3) "labels" (include "braid.labels" (list (index . 0) "controller") | fromYaml) }}
{{- if eq $kind "Role" }}
{{- $_ := set $metadata "namespace" $c.namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- index . 4 | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $c.account | quote }}, namespace: {{ $c.namespace | quote }}}
{{- end }}
