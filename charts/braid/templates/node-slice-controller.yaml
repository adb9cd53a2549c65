{{- $w := include "whereabouts.values" . | fromJson }}
{{- if and $w.enabled $w.nodeSliceController.enabled (not .Values.nodeCleanup) }}
{{- $selector := include "whereabouts.selector" (list . (printf "%s-controller" $w.name)) }}
{{- $labels := include "braid.labels" (list . "node-slice-controller") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $w.fullname }}-controller
  namespace: {{ $w.namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
        {{- $labels | nindent 8 }}
      {{- with $w.nodeSliceController.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "whereabouts.controllerPlacement" $w | nindent 6 }}
      serviceAccountName: {{ include "whereabouts.account" (list $w "-controller") | quote }}
      {{- with $w.nodeSliceController.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: whereabouts
          {{- include "braid.image" (list . "rke2-whereabouts.image" $w.image) | nindent 10 }}
          command: [/node-slice-controller]
          args:
            - -log-format={{ .Values.logFormat }}
          env: {{- include "whereabouts.env" (list . $w) | nindent 12 }}
          securityContext: {{- include "braid.unprivilegedContext" . | nindent 12 }}
          resources: {{ toJson $w.resources }}
{{- end }}
