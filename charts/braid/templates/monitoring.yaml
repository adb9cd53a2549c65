{{- $labels := merge (include "braid.labels" (list . "monitoring") | fromYaml) (.Values.monitoring.labels | default dict) }}
{{- $c := include "controller.values" . | fromJson }}
{{- if .Values.monitoring.podMonitor }}
{{- $w := include "whereabouts.values" . | fromJson }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector:
    matchNames: {{ list .Release.Namespace $w.namespace | uniq | toJson }}
  selector:
    matchLabels:
      app.kubernetes.io/part-of: braid
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: braid_component}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  groups:
    {{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- /* An alert that the controller does not do what it was never asked to would never end. */}}
    {{- if dig .name true (dict "braid-controller" $c.runs "braid-mirror" $c.mirrors "braid-admission" $c.admission) }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
