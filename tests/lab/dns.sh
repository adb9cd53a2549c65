# shellcheck shell=bash
# Cluster DNS: CoreDNS on the fabric, behind the Service that the kubelets name to their pods.

start_dns() {
    local n
    command -v coredns >/dev/null || die "coredns is missing; run make setup"
    is_stopped dns || return 0
    cat >"$STATE/Corefile" <<END
cluster.local in-addr.arpa ip6.arpa {
    bind $API_IP
    kubernetes {
        kubeconfig $STATE/admin.conf lab
    }
}
END
    # For the replies.
    for n in "${NODES[@]#node}"; do on_fabric ip route replace "10.42.$n.0/24" via "10.10.0.1$n"; done
    start_on_fabric dns
    on_fabric kubectl apply --namespace kube-system -f - >/dev/null <<END
apiVersion: v1
kind: Service
metadata: {name: kube-dns}
spec:
  clusterIP: 10.43.0.10
  ports: [{name: dns, port: 53, protocol: UDP}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
ports: [{name: dns, port: 53, protocol: UDP}]
endpoints: [{addresses: [$API_IP]}]
END
    wait_for "cluster DNS" on_fabric busybox nslookup -type=a kube-dns.kube-system.svc.cluster.local "$API_IP"
}

run_dns() { # on the fabric
    record_pid dns /run/hostproc
    exec coredns -conf "$STATE/Corefile"
}
