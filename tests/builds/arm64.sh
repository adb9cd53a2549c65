#!/bin/bash
# Runs the images on an emulated arm64 node, which arm64-node.sh sets up and checks. Its kernel has pages of 16 KiB.
# etcd and the API server are this machine's own, in a network namespace with no uplink that QEMU shares.
# EXECUTABLES names a folder with amd64/ and arm64/, to test in place of a new build.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/../../scripts/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"
# shellcheck source=tests/builds/checks.sh
. "$ROOT/tests/builds/checks.sh"
# shellcheck source=tests/lab/credentials.sh
. "$ROOT/tests/lab/credentials.sh"
# shellcheck source=tests/lab/guest.sh
. "$ROOT/tests/lab/guest.sh"

KERNEL=$CACHE/unpacked/arm64-kernel QEMU=qemu-system-aarch64 CONSOLE=ttyAMA0
API_IP=10.10.0.1

build() { # STATE
    local arch built
    "$ROOT/scripts/setup.sh" demo arm64 guest
    if [[ -z ${EXECUTABLES:-} ]]; then
        EXECUTABLES=$1/built
        for arch in amd64 arm64; do
            built=$(ARCH=$arch build_as_for_tests --bin=kubectl-braid)
            # Symbols are half of what the guest would have to unpack.
            install -Ds --strip-program="$(ARCH=$arch rust_target | sed s/-unknown//)-strip" -t "$EXECUTABLES/$arch" \
                "$built"/{braid,cni-plugins,kubectl-braid}
        done
    fi
    make -sC "$ROOT" dist ARCH="amd64 arm64" DIST="$1/dist" EXECUTABLES="$EXECUTABLES"
}

start_api_server() {
    local pki=$STATE/pki
    ip link set lo up
    ip address add "$API_IP" dev lo
    make_credentials
    export KUBECONFIG=$STATE/admin.conf HOME=$STATE NO_PROXY=$API_IP
    etcd --data-dir "$STATE/etcd" --unsafe-no-fsync &>"$STATE/etcd.log" &
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$API_IP" --authorization-mode RBAC \
        --service-cluster-ip-range 10.43.0.0/16 --disable-admission-plugins ServiceAccount --client-ca-file "$pki/ca.crt" \
        --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" \
        --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$pki/sa.key" \
        --service-account-signing-key-file "$pki/sa.key" &>"$STATE/apiserver.log" &
    await "the API server" kubectl get namespace default kube-system
    kubectl create -f "$ROOT/charts/braid/files/crds"
    kubectl wait --for=condition=Established --timeout=2m crd --all
    await "the networks" kubectl apply -f "$ROOT/tests/builds/arm64.yaml"
}

fill_guest() {
    local root=$WORK/root account=$WORK/root/run/secrets/kubernetes.io/serviceaccount
    cp "$CACHE/unpacked/arm64-busybox/usr/bin/busybox" "$root/bin/"
    cp -a "$CACHE"/unpacked/arm64-{runtime,ip}/usr "$root/"
    ln -s ../usr/lib/{ld-linux-aarch64.so.1,aarch64-linux-gnu} "$root/lib/"
    cp "$STATE"/{dist/braid-images.tar,dist/bin/arm64/kubectl-braid,admin.conf} "$ROOT/tests/builds/checks.sh" "$root/"
    cp "$ROOT/tests/builds/arm64-node.sh" "$root/"
    mkdir -p "$account"
    cp "$STATE/pki/ca.crt" "$account/"
    kubectl create token braid -n kube-system --duration=2h >"$account/token"
    printf kube-system >"$account/namespace"
    cat >"$root/init" <<END
#!/bin/busybox sh
TAG=$TAG API_IP=$API_IP POD_UID=$(kubectl get pod app -o 'jsonpath={.metadata.uid}') /bin/busybox sh /arm64-node.sh
echo "guest-status \$?"
stty sane # waits for the console to drain
reboot -f
END
}

run() {
    start_api_server >/dev/null
    prepare_guest
    add_modules 'net/(802|8021q|bridge|llc)/|net/core/failover|net/sched/(sch_(ingress|tbf)|cls_u32|act_mirred)\.|fs/overlayfs/|drivers/net/(ipvlan/|(ifb|macvlan|net_failover|tun|veth|virtio_net)\.)'
    fill_guest
    boot_guest 1800 -machine virt -cpu max,pauth=off,sve=off -m 2048 -netdev user,id=api -device virtio-net-pci,netdev=api,romfile=
    expect "the API server has the pod's status" '"192\.168\.50\.11"' \
        "$(kubectl get pod app -o 'jsonpath={.metadata.annotations.k8s\.v1\.cni\.cncf\.io/network-status}')"
    expect "only the other host's address is still reserved" '^192\.168\.50\.10$' \
        "$(kubectl get overlappingrangeipreservations -A -o 'jsonpath={.items[*].metadata.name}')"
}

STATE=${2:-}
case ${1:-} in
"")
    STATE=$(mktemp -d -t braid-arm64-XXXXXX)
    trap 'as_root rm -rf --one-file-system "$STATE"' EXIT
    build "$STATE"
    as_root env "FIPS=${FIPS:-}" "$0" node "$STATE"
    ;;
build) build "$STATE" ;;
node) unshare --net --pid --kill-child "$0" _in-namespaces "$STATE" ;;
_in-namespaces) run ;;
*) die "usage: arm64.sh [build|node FOLDER]" ;;
esac
