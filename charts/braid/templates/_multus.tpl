{{/* From config.cni_conf to what each mode of Multus reads. */}}

{{- define "multus.autoconfigDir" -}}
{{ .Values.config.cni_conf.multusAutoconfigDir | default .Values.config.cni_conf.confDir | clean }}
{{- end }}

{{- define "multus.image" -}}
{{- if .Values.thickPlugin.enabled }}
{{- include "braid.image" (list . "thickPlugin.image" .Values.thickPlugin.image) }}
{{- else }}
{{- include "braid.image" (list . "image" .Values.image) }}
{{- end }}
{{- end }}

{{/* The keys for keepClusterRoutes that have a value. */}}
{{- define "multus.clusterRanges" -}}
{{- $ranges := dict }}
{{- range $key := list "clusterCIDR" "serviceCIDR" "clusterDNS" }}
{{- with get ($.Values.global | default dict) $key }}
{{- $_ := set $ranges $key . }}
{{- end }}
{{- end }}
{{- with .Values.clusterRoutes }}
{{- $_ := set $ranges "clusterRoutes" (join "," .) }}
{{- end }}
{{- toJson $ranges }}
{{- end }}

{{- define "multus.daemonConfig" -}}
{{- $conf := .Values.config.cni_conf }}
{{- $daemon := dict
  "chrootDir" "/hostroot"
  "socketDir" "/host/run/multus/"
  "cniVersion" "0.3.1"
  "logLevel" "verbose"
  "logToStderr" true
  "metricsPort" (int .Values.ports.multus)
  "cniConfigDir" (printf "/host%s" (clean $conf.confDir))
  "multusAutoconfigDir" (printf "/host%s" (include "multus.autoconfigDir" .))
  "binDir" ($conf.additionalBinDir | default $conf.binDir | clean)
}}
{{- range $from, $to := dict
  "cniVersion" "cniVersion"
  "globalNamespaces" "globalNamespaces"
  "logFile" "logFile"
  "logLevel" "logLevel"
  "logToStderr" "logToStderr"
  "masterCniFilename" "multusMasterCNI"
  "multusConfFile" "multusConfigFile"
  "namespaceIsolation" "namespaceIsolation"
  "overrideNetworkName" "overrideNetworkName"
  "readinessIndicatorFile" "readinessindicatorfile"
  "renameConfFile" "renameConfFile"
  "skipConfigWatch" "skipConfigWatch"
}}
{{- $value := index $conf $from }}
{{- if or $value (kindIs "bool" $value) }}
{{- $_ := set $daemon $to $value }}
{{- end }}
{{- end }}
{{- with $conf.multusCniConfDir }}
{{- $_ := set $daemon "confDir" (regexReplaceAll "^/host/" . "/") }}
{{- end }}
{{- $daemon = merge $daemon (include "multus.clusterRanges" . | fromJson) }}
{{- range $key, $value := .Values.config.daemon_conf }}
{{- /* A blank value unsets its key, but the daemon's own defaults for these lie outside the pod's mounts. */}}
{{- if or $value (not (has $key (list "chrootDir" "socketDir" "cniConfigDir"))) }}
{{- $_ := set $daemon $key $value }}
{{- end }}
{{- end }}
{{- toJson $daemon }}
{{- end }}

{{/* cni_conf as a CNI configuration, for multusConfFile: /tmp/multus-conf/00-multus.conf. */}}
{{- define "multus.cniConfig" -}}
{{- $conf := deepCopy .Values.config.cni_conf }}
{{- if .Values.thickPlugin.enabled }}
{{- $conf = set (omit $conf "kubeconfig") "type" "multus-shim" }}
{{- else }}
{{- $_ := set $conf "kubeconfig" (include "multus.kubeconfig" .) }}
{{- $conf = merge $conf (include "multus.clusterRanges" . | fromJson) }}
{{- end }}
{{- toJson $conf }}
{{- end }}

{{- define "multus.kubeconfig" -}}
{{- $conf := .Values.config.cni_conf }}
{{- $conf.kubeconfig | default (printf "%s/multus.d/multus.kubeconfig" (clean $conf.confDir)) }}
{{- end }}

{{- define "multus.thinArgs" -}}
{{- $conf := .Values.config.cni_conf }}
{{- $args := list
  (printf "--cni-conf-dir=/host%s" (clean $conf.confDir))
  (printf "--cni-bin-dir=/host%s" (clean $conf.binDir))
  (printf "--multus-autoconfig-dir=/host%s" (include "multus.autoconfigDir" .))
  (printf "--multus-kubeconfig-file-host=%s" (include "multus.kubeconfig" .))
  (printf "--metrics-address=:%d" (int .Values.ports.multus))
  (printf "--log-format=%s" .Values.logFormat)
}}
{{- range $key, $flag := dict
  "additionalBinDir" "additional-bin-dir"
  "cniVersion" "cni-version"
  "globalNamespaces" "global-namespaces"
  "logFile" "multus-log-file"
  "logLevel" "multus-log-level"
  "logToStderr" "multus-log-to-stderr"
  "masterCniFilename" "multus-master-cni-file-name"
  "multusBinFile" "multus-bin-file"
  "multusCniConfDir" "multus-cni-conf-dir"
  "multusConfFile" "multus-conf-file"
  "namespaceIsolation" "namespace-isolation"
  "overrideNetworkName" "override-network-name"
  "readinessIndicatorFile" "readiness-indicator-file"
  "renameConfFile" "rename-conf-file"
  "skipConfigWatch" "skip-config-watch"
  "skipMultusBinaryCopy" "skip-multus-binary-copy"
}}
{{- $value := index $conf $key }}
{{- if or $value (kindIs "bool" $value) }}
{{- $args = append $args (printf "--%s=%v" $flag $value) }}
{{- end }}
{{- end }}
{{- $flags := dict "clusterCIDR" "cluster-cidr" "serviceCIDR" "service-cidr" "clusterDNS" "cluster-dns" "clusterRoutes" "cluster-routes" }}
{{- range $key, $value := include "multus.clusterRanges" . | fromJson }}
{{- $args = append $args (printf "--%s=%s" (get $flags $key) $value) }}
{{- end }}
{{- toYaml $args }}
{{- end }}
