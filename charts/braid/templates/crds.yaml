{{- /*
A CRD is rendered unless it exists outside this release. One that the release has must stay in it: rke2-multus
once lacked the "keep" annotation, and Helm would delete the CRD with every network in it. One that belongs to
rke2-multus-crd, or to no release, is left as it is.
*/}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $text := $.Files.Get $path }}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (fromYaml $text).metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $live }}
{{- $ours := and
  (eq (get $owner "meta.helm.sh/release-name") $.Release.Name)
  (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace)
}}
{{- if or (not $live) $ours }}
---
{{ $text }}
{{- end }}
{{- end }}
