{{- $w := include "whereabouts.values" . | fromJson }}
{{- if and $w.enabled (not .Values.nodeCleanup) }}
{{- $labels := include "braid.labels" (list . "reconciler") }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- /* A CronJob's name may have 52 characters. */}}
  name: {{ $w.fullname | trunc 41 | trimSuffix "-" }}-reconciler
  namespace: {{ $w.namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: {{ $w.reconciler.schedule | quote }}
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 300
  successfulJobsHistoryLimit: {{ int $w.successfulJobsHistoryLimit }}
  failedJobsHistoryLimit: 1
  jobTemplate:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      backoffLimit: 0
      {{- /* With Forbid, a Job on a node that has died would otherwise hold up every later one. */}}
      activeDeadlineSeconds: 900
      template:
        metadata:
          labels: {{- $labels | nindent 12 }}
          {{- with $w.podAnnotations }}
          annotations: {{ toJson . }}
          {{- end }}
        spec:
          {{- include "whereabouts.controllerPlacement" $w | nindent 10 }}
          serviceAccountName: {{ include "whereabouts.account" (list $w "-reconciler") | quote }}
          priorityClassName: system-cluster-critical
          restartPolicy: Never
          containers:
            - name: reconciler
              {{- include "braid.image" (list . "rke2-whereabouts.image" $w.image) | nindent 14 }}
              command: [/ip-reconciler]
              args:
                - -log-level={{ $w.reconciler.logLevel }}
                - -log-format={{ .Values.logFormat }}
                {{- with $w.reconciler.unreachableNodeTimeout }}
                - -unreachable-node-timeout={{ . }}
                {{- end }}
              env: {{- include "whereabouts.env" (list . $w) | nindent 16 }}
              securityContext: {{- include "braid.unprivilegedContext" . | nindent 16 }}
              resources: {{ toJson $w.reconciler.resources }}
{{- end }}
