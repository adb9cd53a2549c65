#!/bin/bash
# The linker of release builds on amd64: cc, told to put the functions that `braid` usually runs side by side.
# docs/performance.md gives the reason. KEEP_SYMBOLS=1 leaves `braid` unstripped.
set -euo pipefail

object=$(printf '%s\n' "$@" | grep '/braid-[0-9a-f]*\.braid\..*\.o$') || exec cc "$@"

symbols() { nm --defined-only --no-sort --format=just-symbols "$@" "$object"; }

# A symbol has hashes that change with each version of a crate or of the compiler, so the list has demangled names.
# A name that is not in the object is one of the C library's, or is out of date.
order=$(mktemp)
trap 'rm -f "$order"' EXIT
awk -F '\t' 'NR == FNR {symbols[$1] = symbols[$1] $2 "\n"; next} {printf "%s", $0 in symbols ? symbols[$0] : $0 "\n"}' \
    <(paste <(symbols --demangle) <(symbols)) <(gzip -dc "$(dirname "$0")/../images/braid/hot-functions.gz") >"$order"

arguments=()
for argument; do
    [[ ${KEEP_SYMBOLS:-} && $argument == -Wl,--strip-all ]] || arguments+=("$argument")
done
cc "${arguments[@]}" "-Wl,--symbol-ordering-file=$order,--no-warn-symbol-ordering"
