{{- define "multus.rules" -}}
{{- /* Thin mode gets no less: while the mode changes, nodes in both modes share this role. */ -}}
- apiGroups: [k8s.cni.cncf.io]
  resources: [network-attachment-definitions]
  verbs: [get, list, watch]
- apiGroups: [networking.k8s.io]
  resources: [servicecidrs]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch, update]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}
{{- include "braid.account" (list . "multus" .Values.serviceAccount.name "rke2-multus" (include "multus.rules" .)) }}
