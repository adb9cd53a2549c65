{{- /* RBAC can select neither by a prefix nor by a label. In kube-system the other Leases are the control plane's. */}}
{{- if (include "nodeRestriction.accounts" . | fromJson).controller }}
{{- $rule := `{apiGroups: [coordination.k8s.io, discovery.k8s.io], apiVersions: ['*'], operations: [CREATE, UPDATE, DELETE], resources: [leases, endpointslices]}` }}
{{ include "nodeRestriction.policyHead" (list . "controller" "braid-controller-objects" $rule) }}
  validations:
    - expression: >-
        [object, oldObject].all(it, it == null || (request.resource.resource == 'leases'
        ? it.metadata.name == 'braid-controller' || it.metadata.name.startsWith('braid-hint-')
        : it.metadata.?labels[?'endpointslice.kubernetes.io/managed-by'].orValue('') == 'services.braid'))
      reason: Forbidden
      message: braid-controller may write only its own Leases and EndpointSlices. {{ include "nodeRestriction.wayOut" . }}
{{- end }}
