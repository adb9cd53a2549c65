#!/bin/bash
# Writes images/hot-functions.gz: the functions that a node's programs run in a short benchmark, under callgrind.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"

# The plugins come first, since each call starts them anew.
PLUGINS=(multus-shim whereabouts dhcp host-local macvlan bridge)
DAEMONS=(multus-daemon ip-control-loop)

"$ROOT/scripts/setup.sh" test trace
work=$ROOT/target/hot-functions
# Cargo knows of neither the list nor KEEP_SYMBOLS.
link_again() { touch "$ROOT"/{images/braid,plugins/reference}/src/main.rs; }
trap 'link_again; as_root rm -rf "$work"' EXIT
link_again
KEEP_SYMBOLS=1 DIST=$work "$ROOT/scripts/build.sh"

# A plugin is traced once for each verb. A daemon is killed in the end, so it reports as it goes.
mkdir "$work"/{traces,traced}
# The benchmark runs the dhcp plugin from cni-plugins, as a node does.
for file in "${PLUGINS[@]}" "${DAEMONS[@]}" cni-plugins; do
    name=${file/cni-plugins/dhcp}
    real=$work/real/$file/$name
    install -D "$work/bin/$file" "$real"
    install /dev/stdin "$work/bin/$file" <<SCRIPT
#!/bin/sh
kind=\${CNI_COMMAND:+plugin}
[ -z "\$kind" ] || mkdir "$work/traced/$name-\$CNI_COMMAND" 2>/dev/null || exec "$real" "\$@"
exec $(command -v valgrind) --quiet --tool=callgrind --demangle=no --compress-strings=no --dump-every-bb=200000 \\
    "--callgrind-out-file=$work/traces/\${kind:-daemon}-$name.%p" "$real" "\$@"
SCRIPT
done
DIST=$work "$ROOT/scripts/bench.sh" --quick multus/single multus/bursts dhcp >/dev/null

# callgrind adds an apostrophe and the depth to a recursive call, and gives an address where it knows no name.
functions() { # PROGRAM
    as_root find "$work/traces" -name "$1.*" -exec sed -n "s/^fn=\([A-Za-z_][^']*\).*/\1/p" {} + |
        c++filt --no-verbose | LC_ALL=C sort -u
}
for program in "${PLUGINS[@]/#/plugin-}" "${DAEMONS[@]/#/daemon-}" daemon-dhcp; do
    functions "$program" | grep . || die "$program was not traced"
done | awk '!seen[$0]++' >"$work/list"
gzip -9n <"$work/list" >"$ROOT/images/hot-functions.gz"
say "images/hot-functions.gz lists $(wc -l <"$work/list") functions"
