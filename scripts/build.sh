#!/bin/bash
# Writes every executable, under each of its names, to dist/bin.
# EXECUTABLES names a folder of executables that are already built.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"
# shellcheck source=images/contents.sh
. "$ROOT/images/contents.sh"

if [[ -z ${EXECUTABLES:-} ]]; then
    "$ROOT/scripts/setup.sh" build
    EXECUTABLES=$(build_products)
fi
if [[ $EXECUTABLES -ef $DIST/bin ]]; then
    say "the executables are already in $DIST/bin"
    exit
fi
contents=$(image_contents "$EXECUTABLES")
rm -rf "${DIST:?}/bin"
install -D "$EXECUTABLES/kubectl-braid" "$DIST/bin/kubectl-braid"
while read -r _ executable paths; do
    [[ -e $DIST/bin/$executable ]] || install "$EXECUTABLES/$executable" "$DIST/bin/"
    for path in $paths; do
        [[ -e $DIST/bin/${path##*/} ]] || ln "$DIST/bin/$executable" "$DIST/bin/${path##*/}"
    done
done <<<"$contents"
say "the executables are in $DIST/bin"
