# shellcheck shell=bash
# Tools from their makers' own releases, each checked against the checksum published beside it.
# RELEASES_MIRROR=URL fetches https://HOST/PATH from URL/HOST/PATH.

download() { # URL FILE
    local url=$1
    [[ -z ${RELEASES_MIRROR:-} ]] || url=$RELEASES_MIRROR/${url#https://}
    curl --fail --silent --show-error --location --retry 2 --connect-timeout 20 --output "$2" "$url"
}

# The checksum file has either a bare sum, or lines of a sum and a file name.
download_checked() { # URL CHECKSUM_URL FILE
    local expected
    download "$1" "$3" && download "$2" "$3.sum" || return 1
    expected=$(awk -v name="${1##*/}" 'NF == 1 || $2 == name || $2 == "*" name {print $1; exit}' "$3.sum")
    [[ $(sha256sum <"$3") == "$expected  -" ]] || {
        echo "$1 does not match its published checksum; it was not installed" >&2
        return 1
    }
}

install_release() ( # RELEASE TOOL
    local tool=$2 arch url sums members=() depth=1 into=$CACHE/bin
    arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    case $1 in
    kubernetes)
        url=https://dl.k8s.io/release/v1.34.3/bin/linux/$arch/$tool
        sums=$url.sha256
        ;;
    helm)
        url=https://get.helm.sh/helm-v4.2.0-linux-$arch.tar.gz
        sums=$url.sha256sum members=('*/helm')
        ;;
    etcd)
        url=https://github.com/etcd-io/etcd/releases/download/v3.5.21/etcd-v3.5.21-linux-$arch.tar.gz
        sums=${url%/*}/SHA256SUMS members=('*/etcd' '*/etcdctl' '*/etcdutl')
        ;;
    containerd-*)
        url=https://github.com/containerd/containerd/releases/download/v${1#*-}/containerd-static-${1#*-}-linux-$arch.tar.gz
        sums=$url.sha256sum members=('bin/*') into=$CACHE/unpacked/${tool#*-}/usr/bin
        ;;
    runc)
        url=https://github.com/opencontainers/runc/releases/download/v1.2.6/runc.$arch
        sums=${url%/*}/runc.sha256sum
        ;;
    cni-plugins)
        url=https://github.com/containernetworking/plugins/releases/download/v1.3.0/cni-plugins-linux-$arch-v1.3.0.tgz
        sums=$url.sha256 members=('./*') into=$CACHE/cni
        ;;
    coredns)
        url=https://github.com/coredns/coredns/releases/download/v1.12.1/coredns_1.12.1_linux_$arch.tgz
        sums=$url.sha256 members=(coredns) depth=0
        ;;
    promtool)
        url=https://github.com/prometheus/prometheus/releases/download/v2.53.4/prometheus-2.53.4.linux-$arch.tar.gz
        sums=${url%/*}/sha256sums.txt members=('*/promtool')
        ;;
    esac
    mkdir -p "$CACHE" && work=$(mktemp -d "$CACHE/download.XXXXXX") || exit 1
    trap 'rm -rf "$work"' EXIT
    say "downloading $url"
    download_checked "$url" "$sums" "$work/download" && mkdir "$work/files" || exit 1
    if ((${#members[@]})); then
        tar -C "$work/files" -xzf "$work/download" --no-same-owner --strip-components "$depth" --wildcards "${members[@]}" || exit 1
    else
        install "$work/download" "$work/files/$tool" || exit 1
    fi
    mkdir -p "$into" && mv "$work"/files/* "$into/"
)
