#!/bin/bash
# Runs the soak. The arguments are braid-soak's. EXECUTABLES names a folder of executables that are already built.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"

EXECUTABLES=${EXECUTABLES:-$(build_products)}
[[ " $* " == *" --upgrade-after"[\ =]"0 "* ]] || "$ROOT/scripts/last-release.sh" >/dev/null
# Built as under `make test`, so that neither build repeats the other.
harness=$(PROFILE=dev cargo_build --workspace --examples --bin=braid-soak)
# The cluster's Go programs are what limits the pace. Memory is cheaper than their garbage collection, and while every
# core is busy, further threads and early preemption only add to the switching.
as_root env "GOGC=${GOGC:-400}" "GOMAXPROCS=${GOMAXPROCS:-$((($(nproc) + 1) / 2))}" \
    chrt --batch 0 "$harness/braid-soak" --bin "$EXECUTABLES" "$@"
