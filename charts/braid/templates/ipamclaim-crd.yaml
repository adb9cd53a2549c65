{{- /*
As with the other CRDs, one that exists outside this release is left as it is. It is off by default, since another
chart that is installed later could not take it over.
*/}}
{{- if (include "whereabouts.values" . | fromJson).ipamClaimCRD }}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "ipamclaims.k8s.cni.cncf.io" }}
{{- $owner := dig "metadata" "annotations" dict $live }}
{{- $ours := and
  (eq (get $owner "meta.helm.sh/release-name") .Release.Name)
  (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace)
}}
{{- if or (not $live) $ours }}
{{ .Files.Get "files/optional-crds/ipamclaims.yaml" }}
{{- end }}
{{- end }}
