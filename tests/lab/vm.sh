#!/bin/bash
# Runs a program as root on Debian's kernel, in an emulated guest with no network device. It is for the kinds of link
# that the host's kernel may lack: ipvlan, vlan, dummy, vrf, bond, and bridges that filter VLANs.
#
#   vm.sh [FILE...] -- COMMAND [ARGUMENT...]    its exit status is ours (125: the guest gave none)
#
# Each FILE, a path or a program on PATH, is copied to the same place in the guest, with the libraries that it needs.
# BusyBox provides the other commands. VM_TIMEOUT is in seconds. VM_ACCEL=kvm is faster, but nested KVM can stop
# with an emulation failure.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/../../scripts/env.sh"

[[ " $* " == *" -- "?* ]] || die "usage: [FILE...] -- COMMAND [ARGUMENT...]"
[[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, and is x86-64 only"
kernel=$CACHE/unpacked/kernel
{ [[ -d $kernel ]] && command -v qemu-system-x86_64 >/dev/null && busybox=$(command -v busybox); } ||
    die "the guest's kernel, QEMU or BusyBox is missing; run make setup"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

archive() { (cd "$1" && find . | "$busybox" cpio -o -H newc 2>/dev/null); }

# The part of the root file system that is the same in every run: BusyBox and the network modules.
build_base() {
    local modules target
    modules=$(find "$kernel" -maxdepth 4 -type d -path '*lib/modules/*' -prune)
    target=$work/base/lib/modules/${modules##*/}
    mkdir -p "$target" "$work/base"/{bin,sbin,dev,etc,opt,proc,root,run,sys,tmp,var}
    cp "$busybox" "$work/base/bin/"
    ln -s ../bin/busybox "$work/base/sbin/modprobe"
    ln -s ../run "$work/base/var/run"
    printf 'options %s\n' 'bonding max_bonds=0' 'dummy numdummies=0' >"$work/base/etc/modprobe.conf"
    local wanted='net/(802|8021q|bridge|llc|tls)/|fs/overlayfs/|drivers/net/(ipvlan/|bonding/|(dummy|vrf|veth|macvlan)\.)'
    (cd "$modules" && find kernel -type f | grep -E "^kernel/($wanted)" | xargs cp --parents -t "$target")
    find "$target" -name '*.xz' -exec "$busybox" unxz {} +
    "$busybox" depmod -b "$work/base" "${modules##*/}"
    archive "$work/base"
}

copy() {
    local path=$1
    [[ $path == /* ]] || path=$(command -v "$1") || die "$1 is not installed; run make setup"
    { echo "$path" && { ldd "$path" 2>/dev/null || true; } | { grep -o '/[^ ]*' || true; }; } |
        xargs -d '\n' cp -L --parents -t "$work/root"
}

mkdir "$work/root"
while [[ $1 != -- ]]; do
    copy "$1"
    shift
done
shift

# BusyBox's shell prefers its own applets to the programs on PATH, so the command gets Debian's.
copy dash
cat >"$work/root/init" <<INIT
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
chmod +x "$work/root/init"
for word; do printf "'%s' " "${word//\'/\'\\\'\'}"; done >"$work/root/job"
{ build_base && archive "$work/root"; } >"$work/initrd"

{
    timeout --foreground -k 2 "${VM_TIMEOUT:-900}" qemu-system-x86_64 \
        -accel "${VM_ACCEL:-tcg}" -m 768 -nodefaults -nic none -display none -serial stdio -no-reboot \
        -kernel "$kernel"/boot/vmlinuz-* -initrd "$work/initrd" \
        -append 'console=ttyS0 quiet panic=-1 cryptomgr.notests mitigations=off no_timer_check' </dev/null || true
} | tr -d '\r' | tee "$work/log"
status=$(sed -n 's/.*guest-status \([0-9]*\).*/\1/p' "$work/log" | tail -1)
exit "${status:-125}"
