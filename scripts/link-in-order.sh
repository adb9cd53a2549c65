#!/bin/bash
# The linker of release builds on amd64: cc, told to put the functions that `braid` and `cni-plugins` usually run
# side by side. docs/performance.md gives the reason. KEEP_SYMBOLS=1 leaves them unstripped.
set -euo pipefail

mapfile -t objects < <(printf '%s\n' "$@" | grep -E '(^|/)(braid|cni_plugins)-[0-9a-f]+\..*\.o$')
# A distribution's Rust may link with GNU ld, which takes no such order.
[[ ${#objects[@]} -gt 0 && " $* " == *" -fuse-ld=lld "* ]] || exec cc "$@"

symbols() { nm --defined-only --no-sort --format=just-symbols "$@" "${objects[@]}"; }

# A symbol has hashes that change with each version of a crate or of the compiler, so the list has demangled names.
# A name that is not in the objects is one of the C library's, or is out of date.
names=$(gzip -dc "$(dirname "$0")/../images/hot-functions.gz")
order=$(mktemp)
trap 'rm -f "$order"' EXIT
awk -F '\t' 'NR == FNR {symbols[$1] = symbols[$1] $2 "\n"; next} {printf "%s", $0 in symbols ? symbols[$0] : $0 "\n"}' \
    <(paste <(symbols --demangle) <(symbols)) <(echo "$names") >"$order"

arguments=(-Xlinker "--symbol-ordering-file=$order" -Xlinker --no-warn-symbol-ordering)
# Each start reads all relocations, and these are a fiftieth of the size. An older glibc would ignore them, and crash.
if printf '%s\n' 'glibc 2.36' "$(getconf GNU_LIBC_VERSION)" | sort --check=quiet --version-sort; then
    arguments+=("-Wl,-z,pack-relative-relocs")
fi
for argument; do
    [[ ${KEEP_SYMBOLS:-} && $argument == -Wl,--strip-all ]] || arguments+=("$argument")
done
cc "${arguments[@]}"
