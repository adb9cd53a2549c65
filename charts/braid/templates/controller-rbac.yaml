{{- $c := include "controller.values" . | fromJson }}
{{- $rules := .Files.Get "files/controller-rules.yaml" | fromYaml }}
{{- if and $c.runs (not $c.enabled) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $c.account | quote }}
  namespace: {{ $c.namespace | quote }}
  labels: {{- include "braid.labels" (list . "controller") | nindent 4 }}
{{- include "controller.role" (list . $c "Role" "braid-election" $rules.election) }}
{{- end }}
{{- if $c.services }}
{{- include "controller.role" (list . $c "ClusterRole" "braid-services" $rules.services) }}
{{- end }}
{{- if $c.admission }}
{{- include "controller.role" (list . $c "ClusterRole" "braid-admission" $rules.admission) }}
{{- end }}
