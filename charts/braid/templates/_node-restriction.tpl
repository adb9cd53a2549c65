{{/* What the policies that keep a node to its own objects share. */}}

{{/*
ROOT. Whose accounts are restricted, as JSON with the keys "multus", "whereabouts" and "controller". An account that
the chart does not make may serve other programs too. Kubernetes 1.30 is the first with both the policies and the node
in a token.
*/}}
{{- define "nodeRestriction.accounts" -}}
{{- $w := include "whereabouts.values" . | fromJson }}
{{- $accounts := dict }}
{{- if and (include "nodeRestriction.wanted" .) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- if .Values.manifests.serviceAccount }}
{{- $_ := set $accounts "multus" (printf "%s:%s" .Release.Namespace .Values.serviceAccount.name) }}
{{- end }}
{{- if and $w.enabled $w.serviceAccount.create }}
{{- $_ := set $accounts "whereabouts" (printf "%s:%s" $w.namespace $w.account) }}
{{- end }}
{{- $c := include "controller.values" . | fromJson }}
{{- if and $c.runs $c.serviceAccount.create }}
{{- $_ := set $accounts "controller" (printf "%s:%s" $c.namespace $c.account) }}
{{- end }}
{{- end }}
{{- toJson $accounts }}
{{- end }}

{{/* ROOT. Not empty unless it is turned off. "helm upgrade --reuse-values" may bring values that lack the key. */}}
{{- define "nodeRestriction.wanted" -}}
{{- if ne (toString (.Values.nodeRestriction | default dict).enabled) "false" }}true{{ end }}
{{- end }}

{{/* CEL: the node that the request's token was issued for, if any. */}}
{{- define "nodeRestriction.claim" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name']
{{- end }}

{{/* The end of every refusal. */}}
{{- define "nodeRestriction.wayOut" -}}
The chart's nodeRestriction.enabled=false lifts this rule
{{- end }}

{{/* (list ROOT COMPONENT NAME RULE). The head of a policy on that component's account, after its binding. */}}
{{- define "nodeRestriction.policyHead" -}}
{{- $root := index . 0 }}
{{- $labels := include "braid.labels" (list $root (index . 1)) }}
{{- $account := get (include "nodeRestriction.accounts" $root | fromJson) (index . 1) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ index . 2 }}
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ index . 2 }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ index . 2 }}
  labels: {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {{ index . 3 }}
  matchConditions:
    {{- /* A kubelet gets only tokens that name its node. One that names none is an administrator's doing. */}}
    - name: is-a-node
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ $account }}' &&
        {{ include "nodeRestriction.claim" . }}.hasValue()
{{- end }}
