# shellcheck shell=bash
# Booting Debian's kernel in an emulated guest with no network device. Source this file after env.sh.
# VM_TIMEOUT is in seconds. VM_ACCEL=kvm is faster, but nested KVM can stop with an emulation failure.

KERNEL=$CACHE/unpacked/kernel
QEMU=qemu-system-x86_64
CONSOLE=ttyS0

# Makes $WORK, which goes when the script ends, and in it the start of the initial file system: $WORK/root.
prepare_guest() {
    [[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, and is x86-64 only"
    { [[ -d $KERNEL ]] && command -v "$QEMU" >/dev/null && BUSYBOX=$(command -v busybox); } ||
        die "the guest's kernel, QEMU or BusyBox is missing; run make setup"
    MODULES=$(find "$KERNEL" -maxdepth 4 -type d -path '*lib/modules/*' -prune)
    WORK=$(mktemp -d)
    trap 'rm -rf --one-file-system "$WORK"' EXIT
    mkdir -p "$WORK/root"/{bin,sbin,dev,etc,opt,proc,root,run,sys,tmp,var}
    cp "$BUSYBOX" "$WORK/root/bin/"
    ln -s ../bin/busybox "$WORK/root/sbin/modprobe"
    ln -s ../run "$WORK/root/var/run"
    printf 'options %s\n' 'bonding max_bonds=0' 'dummy numdummies=0' >"$WORK/root/etc/modprobe.conf"
}

add_modules() { # PATTERN; of paths below the modules' kernel/
    local target=$WORK/root/lib/modules/${MODULES##*/}
    mkdir -p "$target"
    (cd "$MODULES" && find kernel -type f | grep -E "^kernel/($1)" | xargs cp --parents -t "$target")
    find "$target" -name '*.xz' -exec "$BUSYBOX" unxz {} +
    "$BUSYBOX" depmod -b "$WORK/root" "${MODULES##*/}"
}

quote() { # WORD...; for any POSIX shell
    local word
    for word; do printf "'%s' " "${word//\'/\'\\\'\'}"; done
}

# Runs the guest's /init, which must print "guest-status N" and reboot. Returns N, or 125 if there was none.
boot_guest() { # DEFAULT_TIMEOUT QEMU_ARGUMENT...
    local status
    chmod +x "$WORK/root/init"
    (cd "$WORK/root" && find . | "$BUSYBOX" cpio -o -H newc 2>/dev/null) >"$WORK/initrd"
    {
        timeout --foreground -k 2 "${VM_TIMEOUT:-$1}" "$QEMU" "${@:2}" \
            -accel "${VM_ACCEL:-tcg}" -nodefaults -nic none -display none -serial stdio -no-reboot \
            -kernel "$KERNEL"/boot/vmlinuz-* -initrd "$WORK/initrd" \
            -append "console=$CONSOLE quiet panic=-1 cryptomgr.notests mitigations=off no_timer_check" </dev/null || true
    } | sed -u 's/\r//g' | tee "$WORK/log"
    status=$(sed -n 's/.*guest-status \([0-9]*\).*/\1/p' "$WORK/log" | tail -1)
    return "${status:-125}"
}
