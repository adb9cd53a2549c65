#!/bin/bash
# Installs what scripts/tools lists and PATH lacks: with apt, then with micromamba, then from the makers' releases.
# Only apt runs as root. The rest goes under ${XDG_CACHE_HOME:-~/.cache}/braid.
#
#   setup.sh JOB|TOOL...    scripts/tools names the jobs
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/releases.sh
. "$ROOT/scripts/releases.sh"
# shellcheck source=scripts/unpack.sh
. "$ROOT/scripts/unpack.sh"

wanted=" $* "
[[ $wanted != *" test "* ]] || wanted+="demo push "
[[ $wanted != *" demo "* ]] || wanted+="build "

have() { # TOOL
    case $1 in
    go-plugins) go_plugins ;;
    newer-go-plugins) [[ -x $CACHE/conda/lib/cni/bridge || -x $CACHE/cni/bridge ]] ;;
    static-busybox) command -v busybox && ! ldd "$(command -v busybox)" ;;
    unpacked-containerd-*) "$CACHE/unpacked/${1#*-}/usr/bin/containerd" --version ;; # a newer suite's may need a newer libc
    unpacked-*) [[ -d $CACHE/unpacked/${1#*-} ]] ;;
    *) type -P "$1" ;;
    esac &>/dev/null
}

# Prints TOOL APT CONDA RELEASE for each wanted tool that is still missing.
missing() {
    local tool job sources
    while read -r tool job sources; do
        [[ $tool == [a-z]* && ($wanted == *" $job "* || $wanted == *" $tool "*) ]] || continue
        have "$tool" || echo "$tool $sources"
    done <"$ROOT/scripts/tools"
}

missing_packages() { missing | awk -v column="$1" '!/^unpacked-/ && $column != "-" && !seen[$column]++ {print $column}'; }

with_apt() {
    local packages package unit apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    mapfile -t packages < <(missing_packages 2)
    ((${#packages[@]})) && command -v apt-get >/dev/null || return 0
    ((EUID == 0)) || command -v sudo >/dev/null || return 0
    say "installing with apt, as root: ${packages[*]}"
    as_root "${apt[@]}" update || true # the lists that are there may do
    if ! as_root "${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null; then
        for package in "${packages[@]}"; do
            as_root "${apt[@]}" install -y --no-install-recommends "$package" >/dev/null || true
        done
    fi
    # Debian starts the servers that it installs. The tests run their own, in namespaces.
    [[ -d /run/systemd/system ]] || return 0
    for package in "${packages[@]}"; do
        case $package in
        etcd-server) unit=etcd ;;
        docker-registry | kea-dhcp4-server | prometheus) unit=$package ;;
        *) continue ;;
        esac
        as_root systemctl --quiet disable --now "$unit" || true
    done
}

with_unpacking() {
    local tool package
    command -v apt-get >/dev/null || return 0
    while read -r tool package _; do
        [[ $tool == unpacked-* ]] || continue
        [[ $package != */* || -e $DEBIAN_KEYRING ]] || continue
        say "unpacking into $CACHE/unpacked: $package"
        # Only stale package lists need root.
        unpack "${tool#*-}" "$package" || { (as_root apt-get -qq update) && unpack "${tool#*-}" "$package"; } || true
    done < <(missing)
}

with_micromamba() {
    local packages verb=create
    mapfile -t packages < <(missing_packages 3)
    ((${#packages[@]})) && command -v micromamba >/dev/null || return 0
    say "installing with micromamba into $CACHE/conda: ${packages[*]}"
    [[ ! -d $CACHE/conda/conda-meta ]] || verb=install
    micromamba "$verb" --yes --quiet --prefix "$CACHE/conda" --override-channels --channel conda-forge "${packages[@]}" || true
}

with_releases() {
    local tool release
    while read -r tool _ _ release; do
        if [[ $release != - ]] && ! have "$tool" && command -v curl >/dev/null; then
            install_release "$release" "$tool" || true
        fi
    done < <(missing)
}

add_target() { # TARGET
    [[ -d $(rustc --print target-libdir --target "$1") ]] || rustup target add "$1" ||
        die "Rust's standard library for $1 is missing, and rustup could not add it"
}

with_rustup() {
    [[ $wanted == *" build "* ]] || return 0
    command -v cargo >/dev/null || die "cargo is missing; install Rust first, as https://rustup.rs describes"
    [[ $wanted != *" amd64 "* ]] || add_target x86_64-unknown-linux-gnu
    [[ $wanted != *" arm64 "* ]] || add_target aarch64-unknown-linux-gnu
    [[ $wanted == *" test "* ]] || return 0
    { cargo fmt --version && cargo clippy --version; } &>/dev/null || rustup component add rustfmt clippy ||
        die "rustfmt or clippy is missing, and rustup could not add it"
}

for name; do
    awk -v name="$name" '$1 == name || $2 == name {found = 1} END {exit !found}' "$ROOT/scripts/tools" ||
        die "$name is neither a job nor a tool in scripts/tools"
done
with_rustup
with_apt
with_unpacking
with_micromamba
with_releases

lacking=$(missing | awk '{
    ways = ($2 == "-" ? "" : ", apt package " $2) ($3 == "-" ? "" : ", micromamba package " $3) ($4 == "-" ? "" : ", its release by curl")
    print "  " $1 " (from:" substr(ways, 2) ")"
}')
[[ -z $lacking ]] || die "these could not be installed; put them on PATH and run this again:"$'\n'"$lacking"
