{{- $w := include "whereabouts.values" . | fromJson }}
{{- if and $w.enabled (not .Values.nodeCleanup) }}
{{- $selector := include "whereabouts.selector" (list . $w.name) }}
{{- $labels := include "braid.labels" (list . "whereabouts") }}
{{- $image := include "braid.image" (list . "rke2-whereabouts.image" $w.image) }}
{{- $context := mergeOverwrite (include "braid.rootContext" (list "NET_ADMIN" "NET_RAW" "SYS_ADMIN") | fromYaml) ($w.securityContext | default dict) }}
{{- /* The API server refuses to forbid escalation beside SYS_ADMIN or privileged. */}}
{{- if or $context.privileged (has "SYS_ADMIN" ($context.capabilities.add | default list)) }}
{{- $_ := unset $context "allowPrivilegeEscalation" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $w.fullname }}
  namespace: {{ $w.namespace | quote }}
  labels:
    {{- $selector | nindent 4 }}
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      name: whereabouts
      {{- $selector | nindent 6 }}
  updateStrategy:
    type: {{ $w.updateStrategy }}
  template:
    metadata:
      labels:
        name: whereabouts
        {{- $selector | nindent 8 }}
        {{- $labels | nindent 8 }}
      {{- with $w.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "whereabouts.placement" $w | nindent 6 }}
      serviceAccountName: {{ $w.account | quote }}
      {{- with $w.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $w.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      initContainers:
        - name: install-whereabouts
          {{- $image | nindent 10 }}
          {{- include "braid.installer" . | nindent 10 }}
          command: [/install-whereabouts]
          env:
            {{- include "whereabouts.nodeEnv" (list . $w) | nindent 12 }}
            {{- include "braid.nodeBinDirEnv" (list . $w.binDir) | nindent 12 }}
          volumeMounts:
            - {name: cnibin, mountPath: {{ printf "/host%s" $w.binDir | quote }}}
            - {name: cni-net-dir, mountPath: {{ printf "/host%s" $w.confDir | quote }}}
      containers:
        - name: rke2-whereabouts
          {{- $image | nindent 10 }}
          command: [/ip-control-loop]
          args:
            - -host-root=/host
            - -metrics-address=:{{ int .Values.ports.whereabouts }}
            - -log-level={{ $w.logLevel }}
            - -log-format={{ .Values.logFormat }}
          env: {{- include "whereabouts.nodeEnv" (list . $w) | nindent 12 }}
          securityContext: {{ toJson $context }}
          {{- include "braid.probes" .Values.ports.whereabouts | nindent 10 }}
          resources: {{ toJson $w.resources }}
          volumeMounts:
            - {name: cni-net-dir, mountPath: {{ printf "/host%s" $w.confDir | quote }}}
            - {name: results, mountPath: /host/var/lib/cni, readOnly: true}
            - {name: records, mountPath: /host/var/lib/cni/whereabouts}
            {{- /* Not all of /run, which has the runtime's socket. */}}
            - {name: netns, mountPath: /host/run/netns, readOnly: true, mountPropagation: HostToContainer}
            - {name: netns, mountPath: /host/var/run/netns, readOnly: true, mountPropagation: HostToContainer}
            {{- /* On a node that is itself a container, this differs from the one in the pod's /proc. */}}
            - {name: boot-id, mountPath: /host/proc/sys/kernel/random/boot_id, readOnly: true}
      volumes:
        {{- include "braid.hostFolder" (list "cnibin" $w.binDir) | nindent 8 }}
        {{- include "braid.hostFolder" (list "cni-net-dir" $w.confDir) | nindent 8 }}
        {{- include "braid.hostFolder" (list "results" "/var/lib/cni") | nindent 8 }}
        {{- include "braid.hostFolder" (list "records" "/var/lib/cni/whereabouts") | nindent 8 }}
        {{- include "braid.hostFolder" (list "netns" "/run/netns") | nindent 8 }}
        - name: boot-id
          hostPath: {path: /proc/sys/kernel/random/boot_id, type: File}
{{- end }}
