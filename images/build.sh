#!/bin/bash
# Builds the images that images/contents describes, with no daemon and no registry.
# Each executable is a layer, which the images that have it share. An image's paths are links in a last layer of its own.
#
#   build.sh EXECUTABLES OUT    writes OUT/IMAGE.tar for each image
#
# BASE        an OCI archive, or a registry reference for skopeo, to build on in place of scratch
# ARCH        amd64 or arm64 (default: this machine's)
# IMAGE_TAG   the images' tag (default: the version)
# COMPRESS=1  gzip the layers
# An SBOM at OUT/IMAGE.cdx.json goes into the image, as does OUT/THIRD-PARTY-LICENSES.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/../scripts/env.sh"
# shellcheck source=images/contents.sh
. "$ROOT/images/contents.sh"
# shellcheck source=images/oci.sh
. "$ROOT/images/oci.sh"

(($# == 2)) || die "usage: build.sh EXECUTABLES OUT"
executables=$1 out=$2 tag=${IMAGE_TAG:-$VERSION}
contents=$(image_contents "$executables")
mkdir -p "$out"
work=$(mktemp -d "$out/work.XXXXXX")
trap 'rm -rf "$work"' EXIT

LIBEXEC=/usr/libexec/braid

declare -A DESCRIPTION=(
    [multus]="Attaches pods to several networks"
    [whereabouts]="Cluster-wide address management for pods' extra networks"
    [cni-plugins]="The reference CNI plugins and the DHCP daemon"
)

unpack_base() {
    BASE_LAYOUT=$work/base
    mkdir "$BASE_LAYOUT"
    if [[ -f $BASE ]]; then
        tar -C "$BASE_LAYOUT" -xf "$BASE"
        [[ -f $BASE_LAYOUT/index.json ]] || die "$BASE is not an OCI archive; write one with skopeo copy ... oci-archive:FILE"
    else
        "$ROOT/scripts/setup.sh" push
        skopeo ${ARCH:+--override-arch "$ARCH"} copy --quiet "docker://$BASE" "oci:$BASE_LAYOUT"
    fi
}

build() { # IMAGE
    local image=$1 rootfs=$work/$1 name executable paths path entrypoint='' settings layers=()
    # A node shares a layer only if those under it are the same too, and braid, which every image has, sorts first.
    while read -r executable; do
        layers+=("$work/$executable.layer")
        [[ -d ${layers[-1]} ]] || install -Dm755 "$executables/$executable" "${layers[-1]}$LIBEXEC/$executable"
    done < <(awk -v image="$image" '$1 == image {print $2}' <<<"$contents" | sort -u)
    while read -r name executable paths; do
        [[ $name == "$image" ]] || continue
        for path in $paths; do
            entrypoint=${entrypoint:-$path}
            mkdir -p "$rootfs${path%/*}"
            ln -sr "$rootfs$LIBEXEC/$executable" "$rootfs$path"
        done
    done <<<"$contents"
    if [[ -z ${BASE:-} ]]; then # runtimes name network namespaces by way of /var/run
        mkdir -p "$rootfs"/{run,var}
        ln -s ../run "$rootfs/var/run"
    fi
    install -Dm644 "$ROOT/LICENSE" "$rootfs/usr/share/braid/LICENSE"
    [[ ! -e $out/$image.cdx.json ]] || install -m644 "$out/$image.cdx.json" "$rootfs/usr/share/braid/sbom.cdx.json"
    [[ ! -e $out/THIRD-PARTY-LICENSES ]] || install -m644 "$out/THIRD-PARTY-LICENSES" "$rootfs/usr/share/braid/"
    settings=$(jq -n --arg entrypoint "$entrypoint" --arg title "braid-$image" --arg description "${DESCRIPTION[$image]}" \
        --arg version "$tag" --arg revision "${REVISION:-}" '{
            Entrypoint: [$entrypoint],
            Labels: ({$title, $description, $version, $revision, licenses: "Apache-2.0"}
                | with_entries(select(.value != "") | .key |= "org.opencontainers.image." + .))
        }')
    write_image "localhost/braid/$image:$tag" "$rootfs" "$settings" "$out/$image.tar" "${layers[@]}"
}

[[ -z ${BASE:-} ]] || unpack_base
for image in "${!DESCRIPTION[@]}"; do build "$image"; done
