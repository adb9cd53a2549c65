#!/bin/bash
# Runs a program as root on Debian's kernel, in a small emulated guest. It is for what the host's kernel may lack:
# ipvlan, vlan, dummy, vrf, bond, bridges that filter VLANs, and cgroup v2.
#
#   vm.sh [FILE...] -- COMMAND [ARGUMENT...]    its exit status is ours (125: the guest gave none)
#
# Each FILE, a path or a program on PATH, is copied to the same place in the guest, with the libraries that it needs.
# BusyBox provides the other commands. guest.sh describes the variables.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/../../scripts/env.sh"
# shellcheck source=tests/lab/guest.sh
. "$ROOT/tests/lab/guest.sh"

[[ " $* " == *" -- "?* ]] || die "usage: [FILE...] -- COMMAND [ARGUMENT...]"
prepare_guest
add_modules 'net/(802|8021q|bridge|llc|tls)/|net/sched/(sch_ingress|cls_bpf)\.|fs/overlayfs/|drivers/net/(ipvlan/|bonding/|(dummy|vrf|veth|macvlan)\.)'

copy() {
    local path=$1
    [[ $path == /* ]] || path=$(command -v "$1") || die "$1 is not installed; run make setup"
    { echo "$path" && { ldd "$path" 2>/dev/null || true; } | { grep -o '/[^ ]*' || true; }; } |
        xargs -d '\n' cp -L --parents -t "$WORK/root"
}

while [[ $1 != -- ]]; do
    copy "$1"
    shift
done
shift

# BusyBox's shell prefers its own applets to the programs on PATH, so the command gets Debian's.
copy dash
cat >"$WORK/root/init" <<INIT
#!/bin/busybox sh
/bin/busybox mkdir -p /usr/local/bin
/bin/busybox --install -s /bin
ln -s $(command -v dash) /usr/local/bin/sh
export HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
/usr/local/bin/sh /job
echo "guest-status \$?"
stty sane # waits for the console to drain
reboot -f
INIT
quote "$@" >"$WORK/root/job"
boot_guest 1800 -m 768
