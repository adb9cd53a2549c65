# shellcheck shell=bash
# Images for the nodes, which can pull none.

build_image() { # NAME ROOTFS OUT.tar [COMMAND...]
    local name=$1 rootfs=$2 out=$3 tree busybox
    shift 3
    tree=$(mktemp -d "$out.XXXXXX")
    busybox=$(command -v busybox)
    mkdir -p "$tree"/{bin,etc,run,tmp,var}
    ln -s ../run "$tree/var/run"
    echo root:x:0:0::/:/bin/sh >"$tree/etc/passwd"
    cp "$busybox" "$tree/bin/"
    "$tree/bin/busybox" --install "$tree/bin"
    cp -a "$rootfs/." "$tree/"
    write_image "$name" "$tree" "$(printf '%s\n' "${@:-sh}" | jq -Rn '{Env: ["PATH=/bin:/usr/bin"], Cmd: [inputs]}')" "$out"
    rm -rf "$tree"
}

build_own_images() {
    mkdir "$STATE/empty"
    build_image lab.test/pause:1 "$STATE/empty" "$STATE/pause.tar" sleep 2147483647
    build_image lab.test/busybox:1 "$STATE/empty" "$STATE/busybox.tar" sh -c 'trap exit TERM; sleep 2147483647 & wait'
    merge_images "$STATE/own-images.tar" "$STATE"/{pause,busybox}.tar
}

import_image() { # TAR...
    local tar node
    for tar; do
        for node in "${NODES[@]}"; do on_node "$node" ctr -n k8s.io images import - <"$tar" >/dev/null; done
    done
}

import_braid() { # EXECUTABLES
    "$ROOT/images/build.sh" "$1" "$STATE/braid-images"
    merge_images "$STATE/braid-images/all" "$STATE"/braid-images/*.tar # their shared layer is then sent once
    import_image "$STATE/braid-images/all"
    rm -r "$STATE/braid-images"
}
