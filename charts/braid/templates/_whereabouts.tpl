{{/*
The values of rke2-whereabouts under those of whereabouts, as JSON, with the names that upstream's subchart
derives from them: name, fullname, namespace and account.
*/}}
{{- define "whereabouts.values" -}}
{{- $w := mergeOverwrite (deepCopy (index .Values "rke2-whereabouts")) (deepCopy (.Values.whereabouts | default dict)) }}
{{- /* "helm upgrade --reuse-values" brings the last release's defaults in place of values.yaml, and they lack these. */}}
{{- if not (hasKey (index .Values "rke2-whereabouts") "controller") }}
{{- $controller := dict "enabled" true "replicas" 1 "resources" (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) }}
{{- $_ := set $w "controller" (mergeOverwrite $controller ($w.controller | default dict)) }}
{{- end }}
{{- $name := $w.nameOverride | default "rke2-whereabouts" }}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- $full = $w.fullnameOverride | default $full | trunc 63 | trimSuffix "-" }}
{{- $_ := set $w "name" ($name | trunc 63 | trimSuffix "-") }}
{{- $_ := set $w "fullname" $full }}
{{- $_ := set $w "namespace" ($w.namespaceOverride | default .Release.Namespace) }}
{{- $_ := set $w "account" ($w.serviceAccount.name | default ($w.serviceAccount.create | ternary $full "default")) }}
{{- $_ := set $w "confDir" ($w.cniConf.confDir | default .Values.config.cni_conf.confDir | clean) }}
{{- $_ := set $w "binDir" ($w.cniConf.binDir | default .Values.config.cni_conf.binDir | clean) }}
{{- $_ := set $w "imagePullSecrets" ($w.imagePullSecrets | default .Values.imagePullSecrets) }}
{{- $_ := set $w "trustedNodes" ((.Values.nodeRestriction | default dict).trustedNodes | default dict) }}
{{- toJson $w }}
{{- end }}

{{/* (list ROOT NAME). Upstream's, because a selector cannot change in an upgrade. */}}
{{- define "whereabouts.selector" -}}
app: {{ index . 1 | quote }}
app.kubernetes.io/name: {{ index . 1 | quote }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
{{- end }}

{{/* (list W SUFFIX). The agent's token lies on every node, so the other programs get accounts of their own. */}}
{{- define "whereabouts.account" -}}
{{- $w := index . 0 }}
{{- $w.account }}{{ if $w.serviceAccount.create }}{{ index . 1 }}{{ end }}
{{- end }}

{{/* W. The host's network keeps these pods working while the primary CNI is missing or broken. */}}
{{- define "whereabouts.placement" -}}
hostNetwork: true
{{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
{{- with index $ $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list ROOT W) */}}
{{- define "whereabouts.env" -}}
{{ include "braid.versionEnv" (index . 0) }}
- name: WHEREABOUTS_NAMESPACE
  value: {{ (index . 1).namespace | quote }}
{{- end }}

{{/* (list ROOT W) */}}
{{- define "whereabouts.nodeEnv" -}}
{{- $w := index . 1 -}}
{{ include "whereabouts.env" . }}
{{ include "braid.nodeNameEnv" "NODENAME" }}
- name: CNI_CONF_DIR
  value: {{ printf "/host%s" $w.confDir | quote }}
- name: CNI_BIN_DIR
  value: {{ printf "/host%s" $w.binDir | quote }}
- name: WHEREABOUTS_STORAGE
  value: {{ $w.storage }}
{{- end }}

{{/* W. Not empty while any node has a Whereabouts pod that is not Braid's. */}}
{{- define "whereabouts.upstreamNodes" -}}
{{- if .upstreamNodes }}true{{ end }}
{{- range (lookup "v1" "Pod" .namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- if and (eq (get $labels "name") "whereabouts") (ne (get $labels "app.kubernetes.io/part-of") "braid") }}true{{ end }}
{{- end }}
{{- end }}

{{/*
W. For the pods that may run on any one node. A toleration of every taint would let them land on a dead node,
which is when they are needed most, so the wildcard ones give way to the taints of a node that works.
*/}}
{{- define "whereabouts.controllerPlacement" -}}
{{- $tolerations := list }}
{{- range .tolerations }}
{{- if .key }}
{{- $tolerations = append $tolerations . }}
{{- end }}
{{- end }}
{{- range list
  "CriticalAddonsOnly"
  "node-role.kubernetes.io/control-plane"
  "node-role.kubernetes.io/etcd"
  "node.cilium.io/agent-not-ready"
  "node.cloudprovider.kubernetes.io/uninitialized"
  "node.kubernetes.io/network-unavailable"
  "node.kubernetes.io/not-ready"
}}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
{{- end }}
{{- $placed := set (deepCopy .) "tolerations" $tolerations }}
{{- /* Their tokens can change any node's addresses, and root on a server has more than that anyway. */}}
{{- $servers := `{weight: 100, preference: {matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]}}` }}
{{- $preference := printf "{nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [%s]}}" $servers | fromYaml }}
{{- $_ := set $placed "affinity" (.affinity | default $preference) }}
{{- include "whereabouts.placement" (set $placed "nodeSelector" (merge $placed.trustedNodes (.nodeSelector | default dict))) }}
{{- end }}
