{{/* What all the pods have in common. */}}

{{/* (list ROOT COMPONENT) */}}
{{- define "braid.labels" -}}
app.kubernetes.io/part-of: braid
app.kubernetes.io/component: {{ index . 1 }}
app.kubernetes.io/version: {{ (index . 0).Chart.AppVersion | quote }}
{{- end }}

{{/* NAME:TAG. Not empty if it is one of upstream's. */}}
{{- define "braid.isUpstreamImage" -}}
{{- if regexMatch "(^|/)hardened-[^/]*$|k8snetworkplumbingwg/|-build[0-9]{8}" . }}true{{ end }}
{{- end }}

{{/* (list ROOT PATH_OF_THE_VALUE IMAGE) */}}
{{- define "braid.image" -}}
{{- $root := index . 0 }}
{{- $image := index . 2 }}
{{- $name := printf "%s:%s" $image.repository (toString ($image.tag | default $root.Chart.AppVersion)) }}
{{- if include "braid.isUpstreamImage" $name }}
{{- fail (printf "%s names upstream's image %s, which cannot run this chart's commands: remove that value" (index . 1) $name) }}
{{- end }}
{{- with $root.Values.imageRegistry | default $root.Values.global.systemDefaultRegistry }}
{{- $name = printf "%s/%s" (trimSuffix "/" .) (trimPrefix "localhost/" $name) }}
{{- end -}}
image: {{ $name | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Each program compares this with its own version. */}}
{{- define "braid.versionEnv" -}}
- name: BRAID_CHART_VERSION
  value: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* NAME */}}
{{- define "braid.nodeNameEnv" -}}
- name: {{ . }}
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
{{- end }}

{{/* Root with only the listed capabilities. Under SELinux, only spc_t may write to the node's folders. */}}
{{- define "braid.rootContext" -}}
runAsUser: 0
readOnlyRootFilesystem: true
{{- if not (has "SYS_ADMIN" .) }}
allowPrivilegeEscalation: false
{{- end }}
capabilities:
  drop: [ALL]
  {{- with . }}
  add: {{ toJson . }}
  {{- end }}
seccompProfile: {type: RuntimeDefault}
seLinuxOptions: {type: spc_t}
{{- end }}

{{/* For a container that copies files to the node. Its folders do not always belong to root. */}}
{{- define "braid.installer" -}}
securityContext: {{- include "braid.rootContext" (list "DAC_OVERRIDE") | nindent 2 }}
resources:
  requests: {cpu: 10m, memory: 16Mi}
{{- end }}

{{/* (list ROOT FOLDER). An installer that knows its folder's path on the node writes each executable only once. */}}
{{- define "braid.nodeBinDirEnv" -}}
- name: BRAID_NODE_BIN_DIR
  value: {{ (index . 0).Values.cniplugins.fullCopies | default false | ternary "" (clean (index . 1)) | quote }}
{{- end }}

{{- define "braid.unprivilegedContext" -}}
runAsNonRoot: true
runAsUser: 65534
runAsGroup: 65534
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* PORT. A busy node must not lose its network daemon to an impatient probe. */}}
{{- define "braid.probes" -}}
ports:
  - {name: metrics, containerPort: {{ int . }}}
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 15
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 5
{{- end }}

{{/* Placement of the Multus, DHCP and cleanup pods, which must start on a node with no pod network. */}}
{{- define "braid.placement" -}}
hostNetwork: true
priorityClassName: system-node-critical
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.labels.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if include "newNodes.held" . }}
{{- /* Whatever the values say, since a new node keeps this taint until Multus has run there. */}}
{{- $tolerations = append $tolerations (dict "key" "node.kubernetes.io/not-ready" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with $tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* (list NAME PATH) */}}
{{- define "braid.hostFolder" -}}
- name: {{ index . 0 }}
  hostPath: {path: {{ index . 1 | clean | quote }}, type: DirectoryOrCreate}
{{- end }}

{{/*
(list ROOT NAME COMPONENT). A selector cannot change in an upgrade, so Multus keeps rke2-multus's. No other pod may
match it: kubectl finds a DaemonSet's pods by their labels, not by their owner.
*/}}
{{- define "braid.daemonSetHead" -}}
{{- $app := eq (index . 2) "dhcp" | ternary "rke2-multus-dhcp" "rke2-multus" }}
{{- $labels := include "braid.labels" (list (index . 0) (index . 2)) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ index . 1 }}
  namespace: {{ (index . 0).Release.Namespace | quote }}
  labels:
    app: {{ $app }}
    tier: node
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app: {{ $app }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels:
        app: {{ $app }}
        tier: node
        {{- $labels | nindent 8 }}
{{- end }}
