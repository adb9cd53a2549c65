{{- /*
A reservation's label has only a digest of the node's name, and CEL can neither hash nor parse JSON. So the node is
read from the text of the annotations that hold an Ownership (ipam/src/store/ownership.rs): the owner, the successor and
an IPAMClaim's attachments. What a node writes there must begin exactly as Braid writes it, so that the first "node"
in the text is the one that a parser finds.
*/}}
{{- if (include "nodeRestriction.accounts" . | fromJson).whereabouts }}
{{- $wayOut := include "nodeRestriction.wayOut" . }}
{{- $owner := "'whereabouts.braid/v1'" }}
{{- $successor := "'whereabouts.braid/successor'" }}
{{- $isAttachment := "key.startsWith('attachment.whereabouts.braid/')" }}
{{- $node := `find('"node":"[^"]*"')` }}
{{- $holder := `find('^[{]"holder":[{]"id":"[^"]*')` }}
{{- $beginning := `^[{]"holder":[{]"id":TEXT,"podref":TEXT(,"ifname":TEXT)?[}],"podUid":TEXT,"node":"` | replace "TEXT" `"([^"\\]|\\.)*"` }}
{{- /* An owner reference would have the garbage collector delete the object later, whoever has it by then. */}}
{{- $keepsLifetime := "object.metadata.?ownerReferences == variables.oldMetadata.?ownerReferences && object.metadata.?finalizers == variables.oldMetadata.?finalizers" }}
{{- /* A backdated note of the reconciler's would cut an address's grace period short. A node may remove one. */}}
{{- $addsNoNote := "object.metadata.?annotations.orValue({}).all(key, !key.startsWith('absent.whereabouts.braid/') || object.metadata.annotations[?key] == variables.oldMetadata.?annotations[?key])" }}
{{- $rule := "{apiGroups: [whereabouts.cni.cncf.io], apiVersions: ['*'], operations: [CREATE, UPDATE, DELETE], resources: [%s]}" }}
{{ include "nodeRestriction.policyHead" (list . "whereabouts" "braid-own-reservations" (printf $rule "overlappingrangeipreservations")) }}
  variables:
    - {name: oldMetadata, expression: "oldObject == null ? dyn({}) : dyn(oldObject.metadata)"}
    - {name: old, expression: "variables.oldMetadata.?annotations.orValue({})"}
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
    - name: usOrNobody
      expression: >-
        ['"node":"' + {{ include "nodeRestriction.claim" . }}.value()[0] + '"', '"node":""', '']
    - {name: holder, expression: {{ printf "variables.old[?%s].orValue('').%s" $owner $holder | quote }}}
    {{- /* No pod has an address that is parked or set aside, and upstream's reservations name no node. */}}
    - name: isAnothers
      expression: >-
        !(variables.old[?{{ $owner }}].orValue('').{{ $node }} in variables.usOrNobody) &&
        !variables.holder.contains('"set-aside-')
    {{- /* Those that an earlier IPAMClaim has left there do not count. */}}
    - name: othersAttachments
      expression: >-
        !variables.holder.contains('"ipamclaim:') ? [] : variables.old.filter(key, {{ $isAttachment }} &&
        !(variables.old[key].{{ $node }} in variables.usOrNobody) &&
        variables.old[key].contains('"uid":"' + variables.holder.find('[^:]*$') + '"'))
  validations:
    - expression: >-
        oldObject == null ||
        (variables.isAnothers
        ? object != null && object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
        {{ $successor }} in variables.new && [variables.new, variables.old].all(annotations, annotations.all(key,
        key == {{ $successor }} || variables.new[?key] == variables.old[?key]))
        : size(variables.othersAttachments) == 0 ||
        object != null && object.spec == oldObject.spec &&
        object.metadata.?labels[?'whereabouts.braid/ipam-claim'] == oldObject.metadata.?labels[?'whereabouts.braid/ipam-claim'] &&
        variables.new[?{{ $owner }}].orValue('').{{ $holder }} == variables.holder &&
        variables.new[{{ $owner }}].{{ $node }} == '"node":""' &&
        variables.othersAttachments.all(key, variables.new[?key] == variables.old[?key]))
      reason: Forbidden
      message: >-
        the address is another node's. "kubectl braid who ADDRESS" shows whose, and "kubectl braid release ADDRESS"
        frees it. {{ $wayOut }}
    {{- /* A node that hands an address over writes the name of the successor's node. */}}
    - expression: >-
        object == null || {{ $keepsLifetime }} &&
        size(variables.new[?{{ $successor }}].orValue('')) <= 16384 &&
        variables.new.all(key, !(key == {{ $owner }} || key == {{ $successor }} || {{ $isAttachment }}) ||
        variables.new[?key] == variables.old[?key] ||
        variables.new[key].matches(r'{{ $beginning }}') &&
        (variables.new[key].{{ $node }} in variables.usOrNobody ||
        variables.new[key].{{ $node }} == variables.old[?{{ $successor }}].orValue('').{{ $node }}))
      reason: Forbidden
      message: >-
        a node may reserve an address only in its own name, with no owner reference or finalizer. Check that NODENAME
        and whereabouts.d/nodename name the node that the token was issued for. {{ $wayOut }}
---
{{- /* An entry names no node, so there is no telling whose it is. It cannot cost a pod an address that is reserved. */}}
{{ include "nodeRestriction.policyHead" (list . "whereabouts" "braid-pool-entries" (printf $rule "ippools")) }}
  variables:
    - {name: oldMetadata, expression: "oldObject == null ? dyn({}) : dyn(oldObject.metadata)"}
  validations:
    - expression: >-
        object != null && {{ $keepsLifetime }} &&
        {{- range list "copies" "incomplete" }}
        object.metadata.?annotations[?'whereabouts.braid/{{ . }}'] == variables.oldMetadata.?annotations[?'whereabouts.braid/{{ . }}'] &&
        {{- end }}
        {{ $addsNoNote }} &&
        (oldObject == null || object.?spec.?range == oldObject.?spec.?range)
      reason: Forbidden
      message: >-
        a node may write an IPPool's entries, but not delete it, or change its range or what the controller and the
        reconciler wrote of it.
        {{ $wayOut }}
{{- end }}
