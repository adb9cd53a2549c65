{{- if .Values.nodeCleanup }}
{{- $conf := .Values.config.cni_conf }}
{{- $w := include "whereabouts.values" . | fromJson }}
{{- $confDirs := list (clean $conf.confDir) (include "multus.autoconfigDir" .) $w.confDir | uniq }}
{{- $binDirs := list (clean $conf.binDir) $w.binDir | uniq }}
{{- $folders := concat $confDirs $binDirs | uniq }}
{{- /* Under the Multus DaemonSet's name, so that on each node it starts only when Multus has stopped. */}}
{{ include "braid.daemonSetHead" (list . .Release.Name "node-cleanup") }}
    spec:
      {{- include "braid.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      initContainers:
        - name: cleanup
          {{- include "multus.image" . | nindent 10 }}
          securityContext: {{- include "braid.rootContext" (list "DAC_OVERRIDE" "NET_ADMIN") | nindent 12 }}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          command: [/node-cleanup]
          args:
            {{- range $confDirs }}
            - {{ printf "--conf-dir=/host%s" . | quote }}
            {{- end }}
            {{- range $binDirs }}
            - {{ printf "--bin-dir=/host%s" . | quote }}
            {{- end }}
          volumeMounts:
            {{- range $index, $folder := $folders }}
            - {name: folder-{{ $index }}, mountPath: {{ printf "/host%s" $folder | quote }}}
            {{- end }}
      containers:
        - name: done
          {{- include "multus.image" . | nindent 10 }}
          command: [/node-cleanup, --idle]
          securityContext: {{- include "braid.unprivilegedContext" . | nindent 12 }}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
      volumes:
        {{- range $index, $folder := $folders }}
        {{- include "braid.hostFolder" (list (printf "folder-%d" $index) $folder) | nindent 8 }}
        {{- end }}
{{- end }}
