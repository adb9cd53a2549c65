{{- /* Multus writes annotations through pods/status, which also takes a pod's labels, finalizers and status. */}}
{{- if (include "nodeRestriction.accounts" . | fromJson).multus }}
{{- $wayOut := include "nodeRestriction.wayOut" . }}
{{- $rule := `{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}` }}
{{ include "nodeRestriction.policyHead" (list . "multus" "braid-own-pods" $rule) }}
  variables:
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
    - {name: old, expression: "oldObject.metadata.?annotations.orValue({})"}
    {{- /* Upstream wrote networks-status too, before version 4. */}}
    - name: ours
      expression: >-
        ['k8s.v1.cni.cncf.io/network-status', 'k8s.v1.cni.cncf.io/networks-status', 'multus.braid/broken-interfaces']
    - {name: status, expression: dyn(object.status)}
    - {name: oldStatus, expression: dyn(oldObject.status)}
    - name: lists
      expression: "['conditions', 'containerStatuses', 'initContainerStatuses', 'ephemeralContainerStatuses']"
  validations:
    - expression: oldObject.spec.?nodeName.orValue('') in {{ include "nodeRestriction.claim" . }}.value()
      reason: Forbidden
      message: Multus may change only the pods of the node that its token was issued for. {{ $wayOut }}
    {{- /* A pod's author chooses how many annotations there are, and the time of a loop grows with their square. */}}
    - expression: >-
        object.spec == oldObject.spec &&
        {{- range list "labels" "finalizers" "ownerReferences" "generateName" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        size(variables.new) - size(variables.ours.filter(key, key in variables.new)) ==
        size(variables.old) - size(variables.ours.filter(key, key in variables.old)) &&
        (size(variables.old) > 1000 ||
        variables.new.all(key, key in variables.ours || variables.new[?key] == variables.old[?key]))
      reason: Forbidden
      message: >-
        Multus may change only a pod's annotations network-status and broken-interfaces, and a mutating webhook
        may add nothing to that write. {{ $wayOut }}
    {{- /*
    Upstream's Multus sends the whole pod back, without the fields that are newer than its client. So those may go,
    until the kubelet writes them again. The ones that every client knows must stay, and none may be set.
    */}}
    - expression: >-
        variables.status == variables.oldStatus ||
        (variables.lists + ['phase', 'message', 'reason', 'hostIP', 'podIP', 'podIPs', 'startTime', 'qosClass'])
        .all(key, key in variables.status || !(key in variables.oldStatus)) &&
        variables.status.all(key, key in variables.oldStatus && (variables.status[key] == variables.oldStatus[key] ||
        key in variables.lists && size(variables.status[key]) == size(variables.oldStatus[key]) &&
        variables.oldStatus[key].all(old, variables.status[key].exists(new,
        ['type', 'status', 'reason', 'message', 'lastTransitionTime', 'name', 'state', 'lastState', 'ready', 'started', 'containerID']
        .all(field, field in new || !(field in old)) &&
        new.all(field, field in old && new[field] == old[field])))))
      reason: Forbidden
      message: Multus may not change a pod's status. {{ $wayOut }}
{{- end }}
