#!/bin/bash
# Builds Braid, installs it on a local two-node cluster, and shows pods talking over an extra network, by name.
# KEEP=1 leaves the cluster up. EXECUTABLES names a folder of executables that are already built.
# CONTAINERD=1.7 runs that containerd in place of 2.x. CGROUP2_GUEST=session runs the cluster in a guest with cgroup v2.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"

if [[ ${1:-} != --built ]]; then
    "$ROOT/scripts/setup.sh" demo
    [[ ${CONTAINERD:-} != 1.7 ]] || "$ROOT/scripts/setup.sh" unpacked-containerd-1.7
    if [[ -z ${EXECUTABLES:-} ]]; then
        say "Building (the first time takes a few minutes)"
        EXECUTABLES=$(build_as_for_tests)
    fi
    ((EUID == 0)) || say "The cluster's namespaces need root"
    as_root_here_or_in_guest env "KEEP=${KEEP:-}" "$0" --built "$EXECUTABLES"
    exit
fi

LAB_STATE=$(mktemp -d -t braid-demo-XXXXXX)
export LAB_STATE
lab() { "$ROOT/tests/lab/lab.sh" "$@"; }
kubectl() { lab kubectl "$@"; }
step() { printf '\n==> [%3ds] %s\n' "$SECONDS" "$*"; }

finish() {
    local status=$? run="sudo env XDG_CACHE_HOME=${CACHE%/braid} LAB_STATE=$LAB_STATE $ROOT/tests/lab/lab.sh"
    if ((status)); then
        step "The demo failed"
        kubectl --request-timeout=10s get pods -A -o wide || true
        kubectl --request-timeout=10s get events -A --field-selector type=Warning || true
    fi
    if [[ ${KEEP:-0} != 0 ]]; then
        step "The cluster is still up"
        echo "Use it:   $run kubectl get pods -A"
        echo "Stop it:  $run down"
    else
        step "Stopping the cluster"
        lab down
        rm -df "$LAB_STATE"
    fi
    exit "$status"
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

held() { kubectl get ippools -n kube-system -o json | jq '[.items[].spec.allocations | length] | add // 0'; }
# The controller writes the pool a moment after the pods get their addresses.
wait_until_held() {
    local deadline=$((SECONDS + 60))
    until (($(held) == $1)); do
        ((SECONDS < deadline)) || die "the pool should hold $1 addresses, and holds $(held)"
        sleep 1
    done
}
address_of() { kubectl exec "$1" -- ip -4 -o address show dev net1 | awk '{sub("/.*", "", $4); print $4}'; }
show_pool() {
    kubectl get ippools -n kube-system -o json | jq -r '.items[].spec |
        "\(.range): \(.allocations | length) held", (.allocations | to_entries[] | "  offset \(.key)  \(.value.podref)")'
}

step "Starting a two-node cluster"
lab up
lab start-dns
kubectl get nodes -o custom-columns=NODE:.metadata.name,KUBELET:.status.nodeInfo.kubeletVersion,RUNTIME:.status.nodeInfo.containerRuntimeVersion

step "Building the images and loading them on both nodes"
lab import-braid "$2"

step "helm install"
lab helm install braid "$ROOT/charts/braid" --namespace kube-system --set whereabouts.enabled=true --wait --timeout 5m >/dev/null
kubectl get pods -n kube-system -o wide

step "Creating a macvlan network with Whereabouts, a Service on it, and a pod on each node"
kubectl apply -f "$ROOT/scripts/demo.yaml"
kubectl wait --for=condition=Ready --timeout=3m pod/left pod/right
for pod in left right; do
    echo "$pod, on $(kubectl get pod "$pod" -o 'jsonpath={.spec.nodeName}'):"
    kubectl exec "$pod" -- ip -4 -o address show scope global | awk '{printf "  %-5s %s\n", $2, $4}'
done
wait_until_held 2
show_pool

step "Pinging across the nodes over net1"
kubectl exec left -- ping -c 2 -w 20 -I net1 "$(address_of right)"
kubectl exec right -- ping -c 2 -w 20 -I net1 "$(address_of left)"

step "Reaching a pod by its name on the extra network"
kubectl get endpointslices -l kubernetes.io/service-name=storage
deadline=$((SECONDS + 60))
until kubectl exec left -- nslookup -type=a right.storage.default.svc.cluster.local &>/dev/null; do
    ((SECONDS < deadline)) || die "right.storage has no address in DNS"
    sleep 1
done
kubectl exec left -- ping -c 2 -w 20 right.storage

step "Applying a network with a typo (a dry run)"
sed '/^---/,$d; s/name: storage/name: typo/; s/"range_start"/"range_strat"/' "$ROOT/scripts/demo.yaml" |
    kubectl apply --dry-run=server -f - 2>&1

step "Deleting the pods"
kubectl delete --timeout=3m pod/left pod/right
wait_until_held 0
show_pool
reservations=$(kubectl get overlappingrangeipreservations -n kube-system -o name)
[[ -z $reservations ]] || die "an address is still held"
