#!/bin/bash
# From dist/bin, writes the images with their SBOMs, the chart, what RKE2 and k3s need without a registry, and the
# CRDs, the examples and the manual.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"
# shellcheck source=images/oci.sh
. "$ROOT/images/oci.sh"

cd "$ROOT"
export REVISION=${REVISION:-$(git rev-parse HEAD 2>/dev/null || true)}
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 0)}
chart=$DIST/braid-$VERSION.tgz

# A CycloneDX list of the crates that are linked into an image's executables.
write_sbom() { # IMAGE PACKAGE...
    local image=$1
    shift
    cargo tree --locked --target "$(rust_target)" --edges normal,no-proc-macro --prefix none --format '{p}|{l}|' \
        "${@/#/--package=}" | jq -Rn --arg name "braid-$image" --arg version "$VERSION" '{
            bomFormat: "CycloneDX", specVersion: "1.5", version: 1,
            metadata: {component: {type: "container", $name, $version}},
            components: ([inputs | capture("^(?<name>\\S+) v(?<version>[^ |]+)[^|]*\\|(?<license>[^|]*)")] | unique | map({
                type: "library", name, version, purl: "pkg:cargo/\(.name)@\(.version | @uri)",
                licenses: [.license | select(. != "") | {expression: gsub(" ?/ ?"; " OR ")}]
            }) + [{type: "library", name: "glibc", licenses: [{expression: "LGPL-2.1-or-later"}]}])
        }' >"$DIST/images/$image.cdx.json"
}

write_helm_chart() { # DISTRIBUTION
    mkdir -p "$DIST/$1"
    {
        cat "charts/helmchart-$1.yaml"
        echo "  chartContent: $(base64 -w0 "$chart")"
    } >"$DIST/$1/braid.yaml"
}

# The chart is also there unpacked, because the manual links to its files.
copy_sources() {
    mkdir "$DIST/charts" "$DIST/crds"
    cp -r README.md LICENSE docs examples "$DIST/"
    cp -r charts/braid "$DIST/charts/"
    cp charts/braid/files/crds/* "$DIST/crds/"
}

[[ $(realpath -m "$DIST") != "$(realpath "$ROOT")" ]] || die "DIST is the checkout itself; choose another folder"
rm -rf "${DIST:?}"/{images,rke2,k3s,braid-*,charts,crds,docs,examples}
mkdir -p "$DIST/images"
write_sbom multus braid-node
write_sbom whereabouts braid-node
write_sbom cni-plugins braid-node braid-cni-plugins
COMPRESS=1 images/build.sh "$DIST/bin" "$DIST/images"
merge_images "$DIST/braid-images.tar" "$DIST"/images/*.tar
reproducible_tar charts braid | gzip -n >"$chart"
write_helm_chart rke2
write_helm_chart k3s
copy_sources
cd "$DIST"
sha256sum bin/kubectl-braid images/* braid-* {rke2,k3s}/braid.yaml crds/* >SHA256SUMS
say "the images, the chart, the manifests and the manual are in $DIST"
