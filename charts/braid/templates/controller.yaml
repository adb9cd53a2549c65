{{- $w := include "controller.values" . | fromJson }}
{{- if $w.runs }}
{{- $labels := include "braid.labels" (list . "controller") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- /* "-controller" is upstream's name for the node slice controller. */}}
  name: {{ $w.fullname }}-braid-controller
  namespace: {{ $w.namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $w.controller.replicas }}
  selector:
    matchLabels: {{- include "controller.selector" . | nindent 6 }}
  {{- /*
  A new pod cannot start where an old one has the port, so with no node to spare the old ones must go first.
  Recreate would do that too, but would wait for ever for a pod on a dead node.
  */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
        {{- $labels | nindent 8 }}
      {{- /* Without this, the cluster autoscaler never removes a node that has a Deployment's pod of kube-system. */}}
      annotations: {{ merge (dict) ($w.podAnnotations | default dict) (dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "true") | toJson }}
    spec:
      {{- include "whereabouts.controllerPlacement" $w | nindent 6 }}
      serviceAccountName: {{ $w.account | quote }}
      priorityClassName: system-cluster-critical
      {{- /* It takes up to 30 seconds to bring the IPPools up to date before it exits. */}}
      terminationGracePeriodSeconds: 40
      containers:
        - name: braid-controller
          {{- include "braid.image" (list . "rke2-whereabouts.image" $w.image) | nindent 10 }}
          command: [/braid-controller]
          args:
            - --metrics-address=:{{ int $w.metricsPort }}
            - --log-level={{ $w.controller.logLevel | default "info" }}
            - --log-format={{ .Values.logFormat }}
            {{- /* Not for the pods that Helm finds: the controller sees those itself, and also sees them go. */}}
            {{- if $w.upstreamNodes }}
            - --upstream-nodes
            {{- end }}
            {{- if $w.nodeSliceController.enabled }}
            - --node-slices=false
            {{- end }}
            {{- if not $w.enabled }}
            - --whereabouts=false
            {{- end }}
            {{- if $w.services }}
            - --services
            {{- $multus := .Values.config.cni_conf }}
            {{- if .Values.thickPlugin.enabled }}
            {{- $multus = include "multus.daemonConfig" . | fromJson }}
            {{- end }}
            {{- if $multus.namespaceIsolation }}
            - --namespace-isolation
            - {{ print "--global-namespaces=" ($multus.globalNamespaces | default "default") | quote }}
            {{- end }}
            {{- end }}
            {{- /* Its port is not declared, which would keep the pod off a node where another has that port. */}}
            {{- if $w.admission }}
            - --admission-address=:{{ int $w.admissionPort }}
            - --admission-refuse={{ .Values.admission.refuse | default "never" }}
            {{- end }}
          env: {{- include "whereabouts.env" (list . $w) | nindent 12 }}
          securityContext: {{- include "braid.unprivilegedContext" . | nindent 12 }}
          {{- include "braid.probes" $w.metricsPort | nindent 10 }}
          resources: {{ toJson $w.controller.resources }}
{{- end }}
