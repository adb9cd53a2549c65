#!/bin/bash
# Writes every executable, under each of its names, to dist/bin, or with several architectures to dist/bin/ARCH.
# EXECUTABLES names a folder of executables that are already built, laid out in the same way.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"
# shellcheck source=images/contents.sh
. "$ROOT/images/contents.sh"

declare -A ELF_MACHINE=([amd64]=3e00 [arm64]=b700) built

compile() { # ARCH
    local jobs=(build)
    [[ $1 == "$NATIVE_ARCH" ]] || jobs+=("$1")
    ! is_fips || jobs+=(fips)
    "$ROOT/scripts/setup.sh" "${jobs[@]}" >&2
    ARCH=$1 build_products
}

# What is packaged must be what its tag and its platform say. It may not be able to run here, so it is only read.
check() { # ARCH FOLDER
    local executables name file header
    executables=$(image_contents "$2" | awk '!seen[$2]++ {print $2}')
    for name in $executables kubectl-braid; do
        file=$2/$name
        [[ -x $file ]] || die "$file is missing; build it first"
        header=$(od -An -N20 -w20 -tx1 "$file" | tr -d ' ')
        [[ $header != 7f454c46* || $header == *"${ELF_MACHINE[$1]:-}" ]] || die "$file is not for $1; set ARCH to match"
        [[ $name != cni-plugins ]] || continue # it has no TLS
        if grep -qaF 'AWS-LC FIPS' "$file"; then
            is_fips || die "$file is a FIPS build; set FIPS=1"
        else
            ! is_fips || die "$file is not a FIPS build; build it with FIPS=1"
        fi
    done
}

lay_out() { # FROM TO
    local executable paths path
    install -D "$1/kubectl-braid" "$2/kubectl-braid"
    image_contents "$1" | while read -r _ executable paths; do
        [[ -e $2/$executable ]] || install "$1/$executable" "$2/"
        for path in $paths; do
            [[ -e $2/${path##*/} ]] || ln "$2/$executable" "$2/${path##*/}"
        done
    done
}

for arch in "${ARCHITECTURES[@]}"; do
    ARCH=$arch rust_target >/dev/null
    [[ ! -v built[$arch] ]] || die "ARCH names $arch twice"
    built[$arch]=
done
for arch in "${ARCHITECTURES[@]}"; do
    if [[ ${EXECUTABLES:-} ]]; then built[$arch]=$(folder_for "$arch" "$EXECUTABLES"); else built[$arch]=$(compile "$arch"); fi
    check "$arch" "${built[$arch]}"
done
if [[ ${EXECUTABLES:-} -ef $DIST/bin ]]; then
    say "the executables are already in $DIST/bin"
    exit
fi
[[ -z ${EXECUTABLES:-} || $(realpath "$EXECUTABLES") != "$(realpath -m "$DIST/bin")"/* ]] ||
    die "EXECUTABLES is inside $DIST/bin, which would be replaced; choose another DIST"
rm -rf "${DIST:?}/bin"
for arch in "${ARCHITECTURES[@]}"; do lay_out "${built[$arch]}" "$(folder_for "$arch" "$DIST/bin")"; done
say "the executables are in $DIST/bin"
