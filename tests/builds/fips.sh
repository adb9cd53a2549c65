#!/bin/bash
# Tests the FIPS build, with the plain one as the control. EXECUTABLES names a FIPS build to test in place of a new one.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/../../scripts/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"
# shellcheck source=tests/builds/checks.sh
. "$ROOT/tests/builds/checks.sh"

# docs/fips.md names this module's certificate.
MODULE='AWS-LC FIPS 4\.3\.0'
RING='ring_core_|/ring-0\.'

build() { # WORK
    local fips=${EXECUTABLES:-} plain
    "$ROOT/scripts/setup.sh" demo fips
    [[ $fips ]] || fips=$(FIPS=1 build_as_for_tests --bin=kubectl-braid)
    make -sC "$ROOT" dist FIPS=1 DIST="$1/fips" EXECUTABLES="$fips"
    # This comes last, so that the other tests find the plain build in cargo's folder.
    plain=$(FIPS='' build_as_for_tests --bin=kubectl-braid)
    make -sC "$ROOT" build FIPS= DIST="$1/plain" EXECUTABLES="$plain"
}

check_executables() {
    local name output
    for name in multus-daemon multus-shim whereabouts braid-controller dhcp kubectl-braid; do
        expect "$name reports the module" "^$name \(Braid\) $VERSION-fips \($MODULE\)$" "$("fips/bin/$name" --version)"
    done
    for name in braid kubectl-braid; do
        grep -qaE "$RING" "plain/bin/$name" || fail "ring is not found even in the plain $name"
        expect "$name has neither ring nor the ordinary AWS-LC" '^0$' "$(grep -caE "$RING|aws_lc_0_" "fips/bin/$name")"
        # The text is inside the module, and only names one of its self-tests.
        LC_ALL=C sed 's/AES-CBC-decrypt KAT/AES-CBC-decrypt kat/' "fips/bin/$name" | install /dev/stdin damaged
        ! output=$( (./damaged --version) 2>&1) || fail "$name runs with a damaged module"
        expect "$name does not start with a damaged module" "Integrity test failed|integrity test" "$output"
    done
    expect_none "the SBOMs list no ring" 'cargo/(ring|aws-lc-sys)@' "$(cat fips/*.cdx.json fips/images/*.cdx.json)"
}

# Prints whether a request reached a server of OpenSSL's with those options, or else why the handshake failed.
handshake() { # SERVER_OPTIONS CLIENT...
    local server client options outcome='GET /|no shared cipher|no suitable key share'
    read -ra options <<<"$1"
    rm -f server.log
    openssl s_server -accept 127.0.0.1:6443 -cert pki/server.crt -key pki/server.key "${options[@]}" <>held &>server.log &
    server=$!
    await "the server" grep -q ACCEPT server.log
    "${@:2}" --kubeconfig kubeconfig &>/dev/null &
    client=$!
    await "a handshake" grep -qE "$outcome" server.log
    kill "$client" "$server" 2>/dev/null || true
    wait "$client" "$server" || true
    grep -m1 -oE "$outcome" server.log
}

check_clients() { # in a network namespace of its own
    local client words options STATE=$PWD API_IP=127.0.0.1
    # shellcheck source=tests/lab/credentials.sh
    . "$ROOT/tests/lab/credentials.sh"
    ip link set lo up
    make_credentials
    mv admin.conf kubeconfig
    new_cert server /CN=server IP:127.0.0.1
    mkfifo held # the server ends when its input does
    for client in ip-reconciler "kubectl-braid version"; do
        read -ra words <<<"$client"
        for options in "-tls1_3 -ciphersuites TLS_AES_128_GCM_SHA256 -groups P-256" "-tls1_2 -cipher AESGCM -groups P-256"; do
            expect "FIPS $client connects to $options" GET "$(handshake "$options" "fips/bin/${words[0]}" "${words[@]:1}")"
        done
        for options in "-tls1_3 -ciphersuites TLS_CHACHA20_POLY1305_SHA256" "-tls1_2 -cipher CHACHA20" "-tls1_3 -groups X25519"; do
            expect "plain $client connects to $options" GET "$(handshake "$options" "plain/bin/${words[0]}" "${words[@]:1}")"
            expect "FIPS $client refuses $options" '^no s' "$(handshake "$options" "fips/bin/${words[0]}" "${words[@]:1}")"
        done
    done
}

lab() { "$ROOT/tests/lab/lab.sh" "$@"; }
kubectl() { lab kubectl "$@"; }
call_webhook() { lab exec-on-fabric openssl s_client -connect "$webhook:9635" -brief "$@" </dev/null 2>&1 || true; }
is_warned() {
    sed '/^---/,$d; s/"range_start"/"range_strat"/' "$ROOT/scripts/demo.yaml" |
        kubectl apply --dry-run=server -f - 2>&1 | grep 'Warning.*range_strat'
}

check_cluster() {
    local pod address webhook
    export LAB_STATE=$PWD/lab
    trap 'lab down' EXIT
    lab up
    lab import-image fips/braid-images.tar
    lab helm install braid "fips/braid-$VERSION-fips.tgz" --namespace kube-system --wait --timeout 5m \
        --set whereabouts.enabled=true --set manifests.dhcpDaemonSet=true >/dev/null
    for pod in $(kubectl get pods -n kube-system -l '!job-name' -o name); do
        expect "$pod runs the module" "$VERSION-fips \($MODULE\) is starting" "$(kubectl logs -n kube-system "$pod" 2>&1)"
    done
    await "the webhook's warning" is_warned
    webhook=$(kubectl get pods -n kube-system -l app.kubernetes.io/component=controller -o 'jsonpath={.items[0].status.hostIP}')
    expect "the webhook accepts AES-GCM" ESTABLISHED "$(call_webhook -ciphersuites TLS_AES_256_GCM_SHA384 -groups P-256)"
    expect "the webhook refuses ChaCha20" "handshake failure" "$(call_webhook -ciphersuites TLS_CHACHA20_POLY1305_SHA256)"
    expect "the webhook refuses X25519" "handshake failure" "$(call_webhook -groups X25519)"

    kubectl apply -f "$ROOT/scripts/demo.yaml" >/dev/null
    kubectl wait --for=condition=Ready --timeout=3m pod/left pod/right >/dev/null
    address=$(kubectl exec right -- ip -4 -o address show dev net1 | awk '{sub("/.*", "", $4); print $4}')
    expect "pods on two nodes talk over net1" "bytes from $address" "$(kubectl exec left -- ping -c 1 -w 20 -I net1 "$address")"
    expect "kubectl-braid finds the address" "default/right" "$(lab exec-on-fabric fips/bin/kubectl-braid who "$address")"
}

case ${1:-} in
"")
    work=$(mktemp -d -t braid-fips-XXXXXX)
    trap 'as_root rm -rf --one-file-system "$work"' EXIT
    build "$work"
    "$0" executables "$work"
    as_root unshare --net --pid --kill-child "$0" clients "$work"
    as_root "$0" cluster "$work"
    ;;
build) build "$2" ;;
executables) cd "$2" && check_executables ;;
clients) cd "$2" && check_clients ;;
cluster) cd "$2" && check_cluster ;;
*) die "usage: fips.sh [build|executables|clients|cluster FOLDER]" ;;
esac
