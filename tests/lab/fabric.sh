# shellcheck shell=bash
# The switches between the nodes, and the control plane.

fabric_init() { # PID 1 of the fabric
    record_pid fabric /proc
    mount -t tmpfs tmpfs /run # keeps `ip netns` names and their mounts off the host
    mkdir /run/hostproc
    mount --bind /proc /run/hostproc
    mount -t proc proc /proc
    hostname lab-fabric
    ip netns attach lab-fabric 1
    ip link set lo up
    sysctl -qw net.ipv4.ip_forward=0
    ip link add br-cluster address 02:00:00:00:00:01 up type bridge
    ip link add br-secondary address 02:00:00:00:01:01 up type bridge
    ip addr add "$API_IP/24" dev br-cluster
    ip addr add 192.168.50.1/24 dev br-secondary

    run_etcd &>"$STATE/log/etcd.log" &
    run_apiserver &>"$STATE/log/apiserver.log" &
    wait_for "the API server" kubectl get --raw /readyz
    run_controller_manager &>"$STATE/log/controller-manager.log" &
    run_scheduler &>"$STATE/log/scheduler.log" &
    touch "$STATE/fabric.ready"
    reap_orphans
}

run_etcd() { # on the fabric
    record_pid etcd /run/hostproc
    exec etcd --data-dir "$STATE/etcd" --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:2380 \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
}

start_etcd() {
    is_stopped etcd || return 0
    start_on_fabric etcd
    wait_for "etcd" on_fabric kubectl get --raw /readyz/etcd
}

run_apiserver() { # on the fabric
    local pki=$STATE/pki
    record_pid apiserver /run/hostproc
    # The fabric has no kube-proxy, so a webhook is called at its endpoints and not at its cluster IP.
    exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$API_IP" \
        --service-cluster-ip-range 10.43.0.0/16 --allow-privileged --enable-aggregator-routing \
        --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction \
        --client-ca-file "$pki/ca.crt" --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" \
        --kubelet-client-certificate "$pki/admin.crt" --kubelet-client-key "$pki/admin.key" \
        --kubelet-preferred-address-types InternalIP \
        --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$pki/sa.key" \
        --service-account-signing-key-file "$pki/sa.key"
}

start_apiserver() {
    is_stopped apiserver || return 0
    start_on_fabric apiserver
    wait_for "the API server" on_fabric kubectl get --raw /readyz
}

run_controller_manager() { # on the fabric
    local flags=()
    record_pid controller-manager /run/hostproc
    [[ ! -e $STATE/controller-manager.flags ]] || mapfile -t flags <"$STATE/controller-manager.flags"
    exec kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
        --kube-api-qps 200 --kube-api-burst 300 --root-ca-file "$STATE/pki/ca.crt" \
        --service-account-private-key-file "$STATE/pki/sa.key" "${flags[@]}"
}

restart_controller_manager() { # FLAG...
    printf '%s\n' "$@" >"$STATE/controller-manager.flags"
    stop controller-manager
    start_on_fabric controller-manager
}

run_scheduler() { # on the fabric
    record_pid scheduler /run/hostproc
    exec kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
}

# Kubernetes' own programs are restarted, as its manual advises: their caches are newer than the store. Pods run on.
restore_etcd() { # SNAPSHOT
    local name node
    [[ -f $1 ]] || die "there is no snapshot at $1"
    for name in controller-manager scheduler apiserver etcd; do stop "$name"; done
    on_fabric "$ROOT/tests/lab/etcd-snapshot.sh" restore "$1" "$STATE/etcd"
    start_on_fabric etcd
    start_apiserver
    for name in controller-manager scheduler; do start_on_fabric "$name"; done
    for node in "${NODES[@]}"; do is_stopped "$node" || restart_kubelet "$node"; done
}

start_on_fabric() { on_fabric setsid -f "$SELF" "_$1" </dev/null &>>"$STATE/log/$1.log"; }
