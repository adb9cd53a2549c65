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
chart=$DIST/braid-$TAG.tgz
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Prints a CycloneDX list of the crates that are linked into the packages' executables, on any of the architectures,
# and of this machine's glibc.
sbom() { # TYPE NAME PACKAGE...
    local arch flags packages=("${@:3}")
    mapfile -t flags < <(feature_flags)
    # rustls has the ordinary AWS-LC compiled beside the FIPS one, and never links it.
    ! is_fips || flags+=(--prune=aws-lc-sys)
    # This one is Braid's own code in lib/jsonpath, and a scanner would take it for the published crate.
    flags+=(--prune=jsonpath-rust)
    for arch in "${ARCHITECTURES[@]}"; do flags+=("--target=$(ARCH=$arch rust_target)"); done
    cargo tree --locked --edges normal,no-proc-macro --prefix none --format '{p}|{l}|' "${flags[@]}" \
        "${packages[@]/#/--package=}" | jq -Rn --arg type "$1" --arg name "$2" --arg version "$TAG" \
        --arg glibc "$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)" '{
            bomFormat: "CycloneDX", specVersion: "1.5", version: 1,
            metadata: {component: {$type, $name, $version}},
            components: ([inputs | capture("^(?<name>\\S+) v(?<version>[^ |]+)[^|]*\\|(?<license>[^|]*)")] | unique | map({
                type: "library", name, version, purl: "pkg:cargo/\(.name)@\(.version | @uri)",
                licenses: [.license | select(. != "") | {expression: gsub(" ?/ ?"; " OR ")}]
            }) + [{type: "library", name: "glibc", version: $glibc, cpe: "cpe:2.3:a:gnu:glibc:\($glibc):*:*:*:*:*:*:*",
                licenses: [{expression: "LGPL-2.1-or-later"}]}])
        }'
}

# Prints each distinct licence text of the crates in the SBOMs once, under the names of the crates that carry it.
licenses() { # SBOM...
    local arch flags crate folder file text
    local -A crates files
    mapfile -t flags < <(feature_flags)
    for arch in "${ARCHITECTURES[@]}"; do flags+=("--filter-platform=$(ARCH=$arch rust_target)"); done
    cargo metadata --locked --format-version 1 "${flags[@]}" | jq -r --argjson linked "$(jq -sc '[.[].components[] | [.name, .version]]' "$@")" '
        .packages[] | select(.source and ([.name, .version] | IN($linked[]))) | "\(.name)@\(.version) \(.manifest_path)"' |
        LC_ALL=C sort >"$work/crates"
    while read -r crate folder; do
        while read -r text file; do
            crates[$text]+=" $crate" files[$text]=$file
        done < <(find "${folder%/*}" -maxdepth 2 -type f -regextype posix-extended \
            -iregex '.*/(licen[cs]e|copying|copyright|notice)[^/]*' ! -name '*.rs' -exec sha256sum {} +)
    done <"$work/crates"
    echo "Braid's executables contain the crates below, and glibc, which is under the LGPL 2.1 or later."
    echo "The SBOMs also name the licence of each crate that carries no text. To link another glibc, build Braid from its source."
    for text in $(printf '%s\n' "${!files[@]}" | LC_ALL=C sort); do
        printf '\n==========%s\n\n' "${crates[$text]}"
        cat "${files[$text]}"
    done
}

write_images() {
    local arch image name parts
    for arch in "${ARCHITECTURES[@]}"; do
        install -D -m644 -t "$work/$arch" "$DIST"/images/*.cdx.json "$DIST/THIRD-PARTY-LICENSES"
        ARCH=$arch IMAGE_TAG=$TAG COMPRESS=1 images/build.sh "$(folder_for "$arch" "$DIST/bin")" "$work/$arch"
    done
    for image in "$work/$arch"/*.tar; do
        name=${image##*/} parts=("${ARCHITECTURES[@]/#/$work/}")
        if ((${#parts[@]} > 1)); then index_images "$DIST/images/$name" "${parts[@]/%//$name}"; else mv "$image" "$DIST/images/"; fi
    done
    merge_images "$DIST/braid-images.tar" "$DIST"/images/*.tar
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
    cp -r README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples "$DIST/"
    cp -r charts/braid "$DIST/charts/"
    # Its appVersion is the images' default tag.
    ! is_fips || sed -Ei 's/^(version|appVersion): .*/&-fips/' "$DIST/charts/braid/Chart.yaml"
    cp charts/braid/files/crds/* "$DIST/crds/"
}

[[ $(realpath -m "$DIST") != "$(realpath "$ROOT")" ]] || die "DIST is the checkout itself; choose another folder"
rm -rf "${DIST:?}"/{images,rke2,k3s,braid-*,charts,crds,docs,examples}
mkdir -p "$DIST/images"
sbom container braid-multus braid-node >"$DIST/images/multus.cdx.json"
sbom container braid-whereabouts braid-node >"$DIST/images/whereabouts.cdx.json"
sbom container braid-cni-plugins braid-node braid-cni-plugins >"$DIST/images/cni-plugins.cdx.json"
sbom application kubectl-braid braid-cli >"$DIST/kubectl-braid.cdx.json"
licenses "$DIST"/images/*.cdx.json "$DIST/kubectl-braid.cdx.json" >"$DIST/THIRD-PARTY-LICENSES"
write_images
copy_sources
reproducible_tar "$DIST/charts" braid | gzip -n >"$chart"
write_helm_chart rke2
write_helm_chart k3s
cd "$DIST"
shopt -s globstar
sha256sum bin/**/kubectl-braid kubectl-braid.cdx.json images/* braid-* {rke2,k3s}/braid.yaml crds/* >SHA256SUMS
say "the images, the chart, the manifests and the manual are in $DIST"
