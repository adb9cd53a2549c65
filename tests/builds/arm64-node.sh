#!/bin/busybox sh
# The node of arm64.sh. containerd loads the images and runs their installers. There is no kubelet: this script starts the
# daemons from the images' files, and calls the shim as a runtime would.
# shellcheck shell=dash
set -eu
/bin/busybox --install -s /bin
# shellcheck source=tests/builds/checks.sh
. /checks.sh
export PATH=/usr/sbin:/usr/bin:/bin KUBERNETES_SERVICE_HOST="$API_IP" KUBERNETES_SERVICE_PORT=6443 NODENAME=arm MULTUS_NODE_NAME=arm
trap '[ $? = 0 ] || tail -n 20 /tmp/*.log' EXIT

ip() { /usr/bin/ip "$@"; } # the shell prefers its own applet

boot() {
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t cgroup2 cgroup /sys/fs/cgroup
    mount -t devtmpfs dev /dev
    modprobe -a virtio_net overlay tun
    mkdir -p /etc/cni/net.d /opt/cni/bin /var/lib/cni
    touch /etc/hosts /etc/resolv.conf # ctr mounts them
    ip link set lo up
    ip link set eth0 up
    ip address add 10.0.2.15/24 dev eth0
    ip route add "$API_IP" via 10.0.2.2
    expect "the kernel is arm64's, with pages of 16 KiB" 'aarch64.*KernelPageSize: +16 kB' \
        "$(uname -rm) $(grep -m1 KernelPageSize /proc/self/smaps)"
}

# A host beyond eth1 serves DHCP, and has the first of the two addresses that Whereabouts may give.
start_lan() {
    ip netns add lan
    ip link add eth1 up type veth peer name lan0 netns lan
    ip -n lan link set lan0 up
    ip -n lan link add link lan0 name tagged up type vlan id 7
    ip -n lan address add 192.168.50.10/24 dev lan0
    ip -n lan address add 192.168.60.1/24 dev lan0
    ip -n lan address add fd00:7::1/64 dev tagged nodad
    printf '%s\n' 'interface lan0' 'start 192.168.60.20' 'end 192.168.60.20' 'option subnet 255.255.255.0' \
        'lease_file /tmp/leases' >/tmp/udhcpd.conf
    ip netns exec lan udhcpd -f /tmp/udhcpd.conf >/tmp/udhcpd.log 2>&1 &
}

run_in() { # IMAGE COMMAND...
    local image="$1"
    shift
    ctr run --rm --no-pivot --net-host --env "KUBERNETES_SERVICE_HOST=$API_IP" --env KUBERNETES_SERVICE_PORT=6443 --env NODENAME=arm \
        --mount type=bind,src=/opt/cni/bin,dst=/host/opt/cni/bin,options=bind \
        --mount type=bind,src=/etc/cni/net.d,dst=/host/etc/cni/net.d,options=bind \
        --mount type=bind,src=/run/secrets,dst=/run/secrets,options=bind \
        "localhost/braid/$image:$TAG" "$image" "$@" </dev/null >>/tmp/installers.log 2>&1 || fail "$1"
    echo "ok: $1 runs in its image"
}

install_braid() {
    printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/tmp/containerd.toml
    containerd --config /tmp/containerd.toml >/tmp/containerd.log 2>&1 &
    await containerd ctr version
    ctr images import /braid-images.tar >/tmp/import.log
    expect "containerd loads an index of both architectures" "braid/multus:$TAG .*linux/amd64,linux/arm64" "$(ctr images list)"
    run_in cni-plugins /install-cnis
    run_in multus /install_multus --type=thick --dest-dir=/host/opt/cni/bin
    run_in whereabouts /install-whereabouts
    for image in cni-plugins multus whereabouts; do
        mkdir -p "/images/$image"
        ctr images mount "localhost/braid/$image:$TAG" "/images/$image" >/dev/null
    done
}

start_daemons() {
    echo '{"cniVersion": "1.0.0", "name": "primary", "plugins": [
        {"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.42.0.0/24"}},
        {"type": "bandwidth", "ingressRate": 8000000, "ingressBurst": 800000, "egressRate": 8000000, "egressBurst": 800000}]}' \
        >/etc/cni/net.d/10-primary.conflist
    echo '{"chrootDir": "/", "cniConfigDir": "/etc/cni/net.d", "multusAutoconfigDir": "/etc/cni/net.d", "multusConfigFile": "auto",
        "cniVersion": "1.0.0", "socketDir": "/run/multus/", "logLevel": "verbose"}' >/tmp/multus.json
    /images/multus/usr/src/multus-cni/bin/multus-daemon --config /tmp/multus.json >/tmp/multus.log 2>&1 &
    CNI_CONF_DIR=/etc/cni/net.d /images/whereabouts/ip-control-loop >/tmp/whereabouts.log 2>&1 &
    /images/cni-plugins/opt/cni/bin/dhcp daemon >/tmp/dhcp.log 2>&1 &
    await "the daemons" ls /etc/cni/net.d/00-multus.conf /run/multus/multus.sock /run/cni/dhcp.sock /var/lib/cni/whereabouts/agent.sock
}

shim() { # VERB
    CNI_COMMAND=$1 CNI_CONTAINERID=0123abc CNI_NETNS=/run/netns/app CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin \
        CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=app;K8S_POD_UID=$POD_UID" \
        /opt/cni/bin/multus-shim </etc/cni/net.d/00-multus.conf >"/tmp/$1.log" 2>&1 || fail "$1"
    echo "ok: $1"
}

check_pod() {
    ip netns add app
    shim ADD
    expect "Whereabouts avoids the other host's address" '192\.168\.50\.11/24' "$(ip -n app address show net1)"
    expect "DHCP gives a lease" '192\.168\.60\.20/24' "$(ip -n app address show net2)"
    expect "tuning sets the VLAN's MTU" 'mtu 1400' "$(ip -n app link show net3)"
    expect "the tap has its flags and owners" 'multi_queue .*persist on user 107 group 108' "$(ip -n app -details link show net4)"
    expect "bandwidth sets its rate" 'tbf .* rate 8Mbit' "$(/usr/sbin/tc qdisc show)"
    for peer in 10.42.0.1 192.168.50.10 192.168.60.1 fd00:7::1; do
        expect "the pod reaches $peer" "bytes from $peer" "$(ip netns exec app ping -c 1 -w 30 "$peer")"
    done
    expect "kubectl-braid names the address's holder" '192\.168\.50\.11 .*default/app' \
        "$(/kubectl-braid --kubeconfig /admin.conf who 192.168.50.0/24)"
    shim DEL
    expect_none "the pod has no interface left" '(eth|net)[0-9]' "$(ip -n app -brief link)"
}

boot
start_lan
install_braid
expect "the installed shim is this release's" "\(Braid\) $TAG" "$(/opt/cni/bin/multus-shim --version)"
start_daemons
check_pod
