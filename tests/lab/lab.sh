#!/bin/bash
# A two-node Kubernetes cluster with real kubelets, wholly inside namespaces. Run it as root.
# LAB_STATE names the lab's folder; labs with different folders run side by side.
# CONTAINERD is the nodes' runtime: 2 (the default), 1.7, or the absolute path of a folder with another build.
# NODE1_SHAPE and NODE2_SHAPE each list any of k3s and lxc, which shapes.sh describes.
#
#   lab.sh up | down
#   lab.sh serve                           up, print "ready", then down when stdin closes
#   lab.sh kubectl ARGS... | helm ARGS...
#   lab.sh exec-on-node NODE COMMAND...    NODE is node1 or node2
#   lab.sh exec-on-fabric COMMAND...
#   lab.sh build-image NAME ROOTFS OUT.tar [COMMAND...]    ROOTFS over busybox
#   lab.sh import-image TAR...             into both nodes
#   lab.sh import-braid EXECUTABLES        build Braid's images from that folder and import them
#   lab.sh stop-node NODE | start-node NODE    a power cut and a boot: the disk survives, /run does not
#   lab.sh cut-node NODE | join-node NODE      unplug and plug in eth0; eth1 stays connected
#   lab.sh stop-apiserver | start-apiserver
#   lab.sh stop-etcd | start-etcd
#   lab.sh snapshot-etcd FILE | restore-etcd FILE    a restore also restarts the control plane and the kubelets
#   lab.sh restart-kubelet NODE
#   lab.sh restart-controller-manager FLAG...    it keeps these flags from then on
#   lab.sh start-dns                       CoreDNS, for cluster.local
#
# The fabric has its own network, mount and PID namespaces and no uplink. It runs the control
# plane and is the parent of the nodes. There is no cluster DNS until it is started.
#   br-cluster     10.10.0.1/24      nodeN's eth0 is 10.10.0.1N; pods 10.42.N.0/24; services 10.43.0.0/16
#   br-secondary   192.168.50.1/24   nodeN's eth1 has no address
set -euo pipefail
shopt -s inherit_errexit

SELF=$(readlink -f "$0")
# shellcheck source=scripts/env.sh
. "${SELF%/*}/../../scripts/env.sh"
STATE=$(realpath -m "${LAB_STATE:-${TMPDIR:-/tmp}/braid-lab}")
NODES=(node1 node2)
API_IP=10.10.0.1

# shellcheck source=images/oci.sh
. "$ROOT/images/oci.sh"
# shellcheck source=tests/lab/processes.sh
. "$ROOT/tests/lab/processes.sh"
# shellcheck source=tests/lab/cgroups.sh
. "$ROOT/tests/lab/cgroups.sh"
# shellcheck source=tests/lab/credentials.sh
. "$ROOT/tests/lab/credentials.sh"
# shellcheck source=tests/lab/images.sh
. "$ROOT/tests/lab/images.sh"
# shellcheck source=tests/lab/fabric.sh
. "$ROOT/tests/lab/fabric.sh"
# shellcheck source=tests/lab/dns.sh
. "$ROOT/tests/lab/dns.sh"
# shellcheck source=tests/lab/shapes.sh
. "$ROOT/tests/lab/shapes.sh"
# shellcheck source=tests/lab/node.sh
. "$ROOT/tests/lab/node.sh"

check_prerequisites() {
    local tool containerd node
    ((EUID == 0)) || die "the lab needs root"
    containerd=$(containerd_folder)
    for tool in etcd kube-apiserver kube-controller-manager kube-scheduler kubectl helm ip nft iptables jq openssl busybox \
        "${NODE_TOOLS[@]}" "${CONTAINERD_TOOLS[@]/#/$containerd/}"; do
        command -v "$tool" >/dev/null || die "$tool is missing; run make setup"
    done
    for node in "${NODES[@]}"; do wanted_shapes "$node" >/dev/null; done
    go_plugins >/dev/null || die "the Go CNI plugins are missing; run make setup"
    [[ ! -e $STATE/cgroups ]] || die "a lab is already in $STATE; run down first, or set LAB_STATE"
    [[ -z $(ls -A "$STATE" 2>/dev/null) ]] || die "$STATE is not empty; set LAB_STATE to a new folder"
}

up() { # LAUNCHER...
    local node
    mkdir -p "$STATE/log"
    chmod 700 "$STATE"
    list_cgroups >"$STATE/cgroups"
    make_lab_cgroup
    ln -s "$(containerd_folder)" "$STATE/containerd" # a node that boots later gets the same one
    make_credentials
    "$@" "${CLEAN_ENV[@]}" unshare --net --mount --uts --pid --kill-child "$SELF" _fabric-init \
        </dev/null &>"$STATE/log/fabric.log" &
    disown
    build_own_images
    for node in "${NODES[@]}"; do make_node_disk "$node"; done
    wait_for "the control plane" test -e "$STATE/fabric.ready"
    for node in "${NODES[@]}"; do start_node "$node"; done
    import_image "$STATE/own-images.tar"
    wait_for "Ready nodes" on_fabric kubectl wait --for=condition=Ready --timeout=10s "${NODES[@]/#/node/}"
    wait_for "the default service account" on_fabric kubectl get serviceaccount default
}

# Killing the fabric's PID 1 ends every process, mount and namespace. Only cgroups outlive it.
down() {
    local node
    [[ -e $STATE/cgroups ]] || return 0
    stop fabric
    for node in "${NODES[@]}"; do stop_node "$node"; done
    remove_lab_cgroup
    rm -rf --one-file-system "$STATE"
}

# The caller holds the other end of stdin, so the lab ends however the caller does.
serve() {
    trap 'exec &>/dev/null; down' EXIT
    trap exit HUP INT TERM PIPE
    up setpriv --pdeathsig KILL
    echo ready
    exec &>/dev/null # whoever reads the caller's output must not have to wait for us
    while read -r _; do :; done
}

command=${1:-}
shift || true
case $command in
up)
    check_prerequisites
    up setsid
    ;;
serve)
    check_prerequisites
    serve
    ;;
down) down ;;
kubectl | helm) on_fabric "$command" "$@" ;;
exec-on-node) on_node "$@" ;;
exec-on-fabric) on_fabric "$@" ;;
build-image) build_image "$@" ;;
import-image) import_image "$@" ;;
import-braid) import_braid "$1" ;;
start-node) start_node "$1" ;;
stop-node) stop_node "$1" ;;
cut-node) on_fabric ip link set "$1-eth0" nomaster ;;
join-node) on_fabric ip link set "$1-eth0" master br-cluster ;;
start-apiserver) start_apiserver ;;
stop-apiserver) stop apiserver ;;
start-etcd) start_etcd ;;
stop-etcd) stop etcd ;;
snapshot-etcd) on_fabric "$ROOT/tests/lab/etcd-snapshot.sh" save "$1" ;;
restore-etcd) restore_etcd "$1" ;;
restart-kubelet) restart_kubelet "$1" ;;
restart-controller-manager) restart_controller_manager "$@" ;;
start-dns) start_dns ;;
_fabric-init) fabric_init ;;
_etcd) run_etcd ;;
_apiserver) run_apiserver ;;
_controller-manager) run_controller_manager ;;
_scheduler) run_scheduler ;;
_dns) run_dns ;;
_node-wire) node_wire "$1" ;;
_node-enter) node_enter "$1" ;;
_node-init) node_init "$1" ;;
*)
    sed -n '2,/^set /s/^# \?//p' "$SELF" >&2
    exit 2
    ;;
esac
