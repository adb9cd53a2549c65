{{- $c := include "controller.values" . | fromJson }}
{{- if $c.admission }}
{{- $labels := include "braid.labels" (list . "controller") }}
{{- $networks := "metadata.?annotations[?'k8s.v1.cni.cncf.io/networks']" }}
apiVersion: v1
kind: Service
metadata:
  name: braid-admission
  namespace: {{ $c.namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- include "controller.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: {{ int $c.admissionPort }}}
---
{{/* The controller fills in each caBundle and path. Helm leaves alone what it has not set. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: braid
  labels: {{- $labels | nindent 4 }}
webhooks:
  {{- range list
    (dict "name" "networks" "group" "k8s.cni.cncf.io" "resources" (list "network-attachment-definitions") "field" "?spec.?config")
    (dict "name" "pods" "group" "" "resources" (list "pods") "field" $networks)
    (dict "name" "workloads" "group" "apps" "resources" (list "daemonsets" "deployments" "statefulsets") "field" (print "spec.template.?" $networks))
    (dict "name" "jobs" "group" "batch" "resources" (list "jobs") "field" (print "spec.template.?" $networks))
    (dict "name" "cronjobs" "group" "batch" "resources" (list "cronjobs") "field" (print "spec.jobTemplate.spec.template.?" $networks))
  }}
  - name: {{ .name }}.admission.braid
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: {{ int ($.Values.admission.timeoutSeconds | default 2) }}
    sideEffects: None
    clientConfig:
      service: {namespace: {{ $c.namespace | quote }}, name: braid-admission}
    rules:
      - {apiGroups: [{{ .group | quote }}], apiVersions: [v1], resources: {{ toJson .resources }}, operations: [CREATE, UPDATE]}
    {{- if ne .name "networks" }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list $c.namespace $.Release.Namespace | uniq | toJson }}}
    {{- end }}
    matchConditions:
      {{- /* Any other update, such as the removal of a finalizer, is neither delayed nor refused. */}}
      - name: is-set-or-changed
        expression: >-
          object.{{ .field }}.hasValue() &&
          (oldObject == null || oldObject.{{ .field }} != object.{{ .field }})
  {{- end }}
---
{{/* RBAC cannot name a field, and whoever may change a webhook's rules or address can read every Secret as it is written. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: braid-webhook-certificates
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [validatingwebhookconfigurations]
        resourceNames: [braid]
        operations: [UPDATE]
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ $c.namespace }}:{{ $c.account }}'
  validations:
    - expression: >-
        {{- range list "labels" "annotations" "finalizers" "ownerReferences" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        object.?webhooks.orValue([]).size() == oldObject.?webhooks.orValue([]).size() &&
        object.?webhooks.orValue([]).all(new, oldObject.webhooks.exists(old,
        {{- range list "rules" "failurePolicy" "matchPolicy" "namespaceSelector" "objectSelector" "matchConditions" "sideEffects" "timeoutSeconds" "admissionReviewVersions" "clientConfig.?url" "clientConfig.?service.?namespace" "clientConfig.?service.?name" "clientConfig.?service.?port" }}
        new.?{{ . }} == old.?{{ . }} &&
        {{- end }}
        new.name == old.name))
      reason: Forbidden
      message: braid-controller may change only each webhook's caBundle and path
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: braid-webhook-certificates
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: braid-webhook-certificates
  validationActions: [Deny]
{{- end }}
