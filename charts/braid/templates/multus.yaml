{{- if and .Values.dynamicNetworksController.enabled (not .Values.thickPlugin.enabled) }}
{{- fail "dynamicNetworksController.enabled needs the Multus daemon: set thickPlugin.enabled to true" }}
{{- end }}
{{- $thick := .Values.thickPlugin.enabled }}
{{- $conf := .Values.config.cni_conf }}
{{- $autoconfigDir := include "multus.autoconfigDir" . }}
{{- $files := dict "daemon-config.json" (include "multus.daemonConfig" .) "00-multus.conf" (include "multus.cniConfig" .) }}
{{- $daemon := index $files "daemon-config.json" | fromJson }}
{{- if .Values.manifests.configMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "braid.labels" (list . "multus") | nindent 4 }}
data: {{- toYaml $files | nindent 2 }}
{{- end }}
{{- if and .Values.manifests.daemonSet (not .Values.nodeCleanup) }}
---
{{ include "braid.daemonSetHead" (list . .Release.Name "multus") }}
      annotations:
        {{- if .Values.manifests.configMap }}
        checksum/config: {{ toJson $files | sha256sum }}
        {{- else }}
        {{- toYaml $files | nindent 8 }}
        {{- end }}
    spec:
      {{- include "braid.placement" . | nindent 6 }}
      {{- if $thick }}
      hostPID: true
      {{- end }}
      serviceAccountName: {{ .Values.serviceAccount.name | quote }}
      terminationGracePeriodSeconds: 30
      initContainers:
        - name: cni-plugins
          {{- include "braid.image" (list . "cniplugins.image" .Values.cniplugins.image) | nindent 10 }}
          {{- include "braid.installer" . | nindent 10 }}
          command: [/install-cnis]
          env:
            {{- include "braid.versionEnv" . | nindent 12 }}
            {{- include "braid.nodeBinDirEnv" (list . $conf.binDir) | nindent 12 }}
            - name: SKIP_CNI_BINARIES
              value: {{ .Values.cniplugins.skipcnis | default "" | quote }}
          volumeMounts:
            - {name: cnibin, mountPath: /host/opt/cni/bin}
        {{- if and $thick (not $conf.skipMultusBinaryCopy) }}
        - name: install-multus-binary
          {{- include "multus.image" . | nindent 10 }}
          {{- include "braid.installer" . | nindent 10 }}
          command: [/install_multus, --type=thick, --dest-dir=/host/opt/cni/bin]
          env:
            {{- include "braid.versionEnv" . | nindent 12 }}
            {{- include "braid.nodeBinDirEnv" (list . $conf.binDir) | nindent 12 }}
          volumeMounts:
            - {name: cnibin, mountPath: /host/opt/cni/bin}
        {{- end }}
      containers:
        {{- if $thick }}
        - name: kube-multus
          command: [/usr/src/multus-cni/bin/multus-daemon]
          args:
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.dynamicNetworksController.enabled }}
            - --hot-plug
            {{- end }}
            {{- /* `helm upgrade --reuse-values` from a release without this value leaves it unset. */}}
            {{- if eq (toString (.Values.repair).enabled) "false" }}
            - --no-repair
            {{- end }}
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          {{- include "braid.probes" $daemon.metricsPort | nindent 10 }}
        {{- else }}
        - name: kube-rke2-multus
          command: [/thin_entrypoint]
          args: {{- include "multus.thinArgs" . | nindent 12 }}
          securityContext: {{- include "braid.rootContext" (list "DAC_OVERRIDE") | nindent 12 }}
          {{- include "braid.probes" .Values.ports.multus | nindent 10 }}
        {{- end }}
          {{- include "multus.image" . | nindent 10 }}
          env:
            {{- include "braid.versionEnv" . | nindent 12 }}
            {{- include "braid.nodeNameEnv" "MULTUS_NODE_NAME" | nindent 12 }}
            {{- if not $thick }}
            {{- include "braid.nodeBinDirEnv" (list . $conf.binDir) | nindent 12 }}
            {{- end }}
            {{- if include "newNodes.held" . }}
            {{- include "braid.nodeNameEnv" "MULTUS_LABEL_NODE" | nindent 12 }}
            {{- end }}
          {{- if .Values.pod.resources.enabled }}
          resources: {{ toJson .Values.pod.resources.multus }}
          {{- else }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          {{- end }}
          volumeMounts:
            - {name: cni, mountPath: {{ printf "/host%s" (clean $conf.confDir) | quote }}}
            {{- if ne $autoconfigDir (clean $conf.confDir) }}
            - {name: multusautoconfig, mountPath: {{ printf "/host%s" $autoconfigDir | quote }}}
            {{- end }}
            - {name: config, mountPath: /tmp/multus-conf, readOnly: true}
            {{- if $thick }}
            - {name: config, mountPath: /etc/cni/net.d/multus.d, readOnly: true}
            - {name: socket, mountPath: {{ clean $daemon.socketDir | quote }}}
            - {name: hostroot, mountPath: /hostroot, mountPropagation: HostToContainer}
            {{- else }}
            - {name: cnibin, mountPath: {{ printf "/host%s" (clean $conf.binDir) | quote }}}
            {{- end }}
      volumes:
        {{- include "braid.hostFolder" (list "cni" $conf.confDir) | nindent 8 }}
        {{- include "braid.hostFolder" (list "cnibin" $conf.binDir) | nindent 8 }}
        {{- if ne $autoconfigDir (clean $conf.confDir) }}
        {{- include "braid.hostFolder" (list "multusautoconfig" $autoconfigDir) | nindent 8 }}
        {{- end }}
        {{- if $thick }}
        {{- include "braid.hostFolder" (list "socket" (regexReplaceAll "^/host/" $daemon.socketDir "/")) | nindent 8 }}
        - name: hostroot
          hostPath: {path: /}
        {{- end }}
        - name: config
          {{- if .Values.manifests.configMap }}
          configMap: {name: {{ .Release.Name }}-config}
          {{- else }}
          downwardAPI:
            items:
              {{- range $name, $_ := $files }}
              - path: {{ $name }}
                fieldRef: {fieldPath: "metadata.annotations['{{ $name }}']"}
              {{- end }}
          {{- end }}
{{- end }}
