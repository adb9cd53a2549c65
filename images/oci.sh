# shellcheck shell=bash
# Writes image archives with tar and jq alone. The same files always give the same bytes.
# An archive is an OCI layout with Docker's manifest.json beside it, as `docker save` writes.

reproducible_tar() { # DIRECTORY MEMBER...
    tar -C "$1" --format=gnu --sort=name --mtime="@${SOURCE_DATE_EPOCH:-0}" \
        --owner=0 --group=0 --numeric-owner --mode=u+w,go-w,a+rX -c "${@:2}"
}

sha256() { openssl dgst -sha256 -r "$@" | cut -d' ' -f1; }

add_blob() { # LAYOUT MEDIA_TYPE <CONTENT; prints its descriptor
    local sum
    cat >"$1/blob"
    sum=$(sha256 "$1/blob")
    jq -cn --arg type "application/vnd.oci.image.$2" --arg digest "sha256:$sum" --argjson size "$(stat -c%s "$1/blob")" \
        '{mediaType: $type, digest: $digest, size: $size}'
    mv "$1/blob" "$1/blobs/sha256/$sum"
}

read_blob() { # LAYOUT <DESCRIPTOR
    cat "$1/blobs/$(jq -r '.digest | sub(":"; "/")')"
}

# Prints a layout's manifest for an architecture, or else its first.
find_manifest() { # LAYOUT ARCH
    local found
    found=$(<"$1/index.json")
    while jq -e .manifests <<<"$found" >/dev/null; do
        found=$(jq --arg arch "$2" 'first(.manifests[] | select(.platform.architecture == $arch)) // .manifests[0]' <<<"$found" |
            read_blob "$1")
    done
    echo "$found"
}

# ARCH: the image's architecture. COMPRESS=1: gzip the layers. BASE_LAYOUT: an OCI layout to build on.
write_image() { # NAME ROOTFS CONFIG_JSON OUT.tar [LOWER_LAYER_ROOTFS...]
    local name=$1 rootfs=$2 settings=$3 out=$4 oci tree layers=() diff_ids=() config manifest
    local arch=${ARCH:-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')}
    local base_manifest='{"layers": []}' base_config='{}'
    oci=$(mktemp -d "$out.XXXXXX")
    mkdir -p "$oci/blobs/sha256"
    if [[ ${BASE_LAYOUT:-} ]]; then
        base_manifest=$(find_manifest "$BASE_LAYOUT" "$arch")
        base_config=$(jq .config <<<"$base_manifest" | read_blob "$BASE_LAYOUT")
        [[ $(jq -r .architecture <<<"$base_config") == "$arch" ]] || die "the base image is not for $arch"
        jq -r '.layers[].digest | sub(":"; "/")' <<<"$base_manifest" |
            xargs -I{} cp "$BASE_LAYOUT/blobs/{}" "$oci/blobs/sha256/"
    fi
    for tree in "${@:5}" "$rootfs"; do
        if [[ ${COMPRESS:-} ]]; then
            diff_ids+=("sha256:$(reproducible_tar "$tree" . | sha256)")
            layers+=("$(reproducible_tar "$tree" . | gzip -n | add_blob "$oci" layer.v1.tar+gzip)")
        else
            layers+=("$(reproducible_tar "$tree" . | add_blob "$oci" layer.v1.tar)")
            diff_ids+=("$(jq -r .digest <<<"${layers[-1]}")")
        fi
    done
    config=$(jq -c --arg arch "$arch" --arg diffs "${diff_ids[*]}" --argjson settings "$settings" \
        --argjson time "${SOURCE_DATE_EPOCH:-0}" '{
            created: ($time | todate), architecture: $arch, os: "linux",
            config: ((.config // {} | {Env, Labels} | with_entries(select(.value))) * $settings),
            rootfs: {type: "layers", diff_ids: (.rootfs.diff_ids + ($diffs | split(" ")))}
        }' <<<"$base_config" | add_blob "$oci" config.v1+json)
    manifest=$(jq -c --argjson layers "$(jq -s . <<<"${layers[*]}")" --argjson config "$config" '{
            schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json",
            config: $config, layers: (.layers + $layers)
        }' <<<"$base_manifest")
    add_blob "$oci" manifest.v1+json <<<"$manifest" | jq -c --arg name "$name" '{
            schemaVersion: 2,
            manifests: [. + {annotations: {"io.containerd.image.name": $name, "org.opencontainers.image.ref.name": $name}}]
        }' >"$oci/index.json"
    jq -c --arg name "$name" 'def file: "blobs/" + (.digest | sub(":"; "/"));
        [{Config: (.config | file), RepoTags: [$name], Layers: (.layers | map(file))}]' <<<"$manifest" >"$oci/manifest.json"
    echo '{"imageLayoutVersion":"1.0.0"}' >"$oci/oci-layout"
    reproducible_tar "$oci" oci-layout index.json manifest.json blobs >"$out"
    rm -rf "$oci"
}

# Joins the builds of one image for several architectures. Docker's manifest.json can name only one: the first.
index_images() { # OUT.tar IMAGE.tar...
    local out=$1 oci image descriptor
    shift
    oci=$(mktemp -d "$out.XXXXXX")
    for image; do tar -C "$oci" -xf "$image" oci-layout blobs; done
    tar -C "$oci" -xf "$1" manifest.json
    for image; do
        descriptor=$(tar -xOf "$image" index.json | jq '.manifests[0] | del(.annotations)')
        read_blob "$oci" <<<"$descriptor" | jq .config | read_blob "$oci" |
            jq --argjson descriptor "$descriptor" '$descriptor + {platform: {architecture, os}}'
    done | jq -cs '{schemaVersion: 2, mediaType: "application/vnd.oci.image.index.v1+json", manifests: .}' |
        add_blob "$oci" index.v1+json |
        jq -c --argjson first "$(tar -xOf "$1" index.json)" '$first + {manifests: [$first.manifests[0] + .]}' >"$oci/index.json"
    reproducible_tar "$oci" oci-layout index.json manifest.json blobs >"$out"
    rm -rf "$oci"
}

merge_images() { # OUT.tar IMAGE.tar...
    local out=$1 oci image
    shift
    oci=$(mktemp -d "$out.XXXXXX")
    for image; do tar -C "$oci" -xf "$image" oci-layout blobs; done
    for image; do tar -xOf "$image" index.json; done |
        jq -cs '{schemaVersion: 2, manifests: map(.manifests[])}' >"$oci/index.json"
    for image; do tar -xOf "$image" manifest.json; done | jq -cs add >"$oci/manifest.json"
    reproducible_tar "$oci" oci-layout index.json manifest.json blobs >"$out"
    rm -rf "$oci"
}
