# shellcheck shell=bash
# A node: its disk, its cables and its boot.

CONTAINERD_TOOLS=(containerd containerd-shim-runc-v2 ctr)
NODE_TOOLS=(runc kubelet kube-proxy)

make_node_disk() { # NODE; the node's / is this directory plus the host's /usr, read-only
    local node=$1 n=${1#node} root=$STATE/$1 link file
    mkdir -p "$root"/{dev,lab/bin,proc,root,run,sys,tmp,usr,opt/cni/bin,var/{lib,log},etc/{cni/net.d,containerd,kubernetes/manifests}}
    for link in bin sbin lib lib64; do ln -s "usr/$link" "$root/$link"; done
    ln -s ../run "$root/var/run"
    for file in alternatives ld.so.cache protocols; do [[ ! -e /etc/$file ]] || cp -a "/etc/$file" "$root/etc/"; done
    cp /etc/os-release "$root/etc/"
    echo root:x:0:0::/root:/bin/sh >"$root/etc/passwd"
    echo root:x:0: >"$root/etc/group"
    echo "127.0.0.1 localhost $node" >"$root/etc/hosts"
    echo "nameserver $API_IP" >"$root/etc/resolv.conf" # nothing listens there before start-dns
    openssl rand -hex 16 >"$root/etc/machine-id"
    cp "$(go_plugins)"/{bridge,host-local,loopback,portmap} "$root/opt/cni/bin/"
    cp "$STATE/pki/ca.crt" "$root/etc/kubernetes/"
    new_kubeconfig "$node" "/O=system:nodes/CN=system:node:$node" >"$root/etc/kubernetes/kubelet.conf"
    new_kubeconfig proxy /CN=system:kube-proxy >"$root/etc/kubernetes/proxy.conf"
    cat >"$root/etc/cni/net.d/10-bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "primary", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "subnet": "10.42.$n.0/24", "dataDir": "/run/cni-ipam"}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
    cat >"$root/etc/containerd/config.toml" <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.test/pause:1"
  restrict_oom_score_adj = true # lowering the score needs CAP_SYS_RESOURCE
  [plugins."io.containerd.grpc.v1.cri".containerd]
    snapshotter = "overlayfs"
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/opt/cni/bin" # Debian's build defaults to /usr/lib/cni
    conf_dir = "/etc/cni/net.d"
END
    cat >"$root/etc/kubernetes/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: /etc/kubernetes/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
clusterDNS: [10.43.0.10] # nothing answers there before start-dns
clusterDomain: cluster.local
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true # fail rather than write machine-wide sysctls; see node_init
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
staticPodPath: /etc/kubernetes/manifests
maxPods: 250
evictionHard: {memory.available: 10Mi}
END
    shape_disk "$node"
}

node_wire() { # NODE; runs on the fabric and becomes the node
    local node=$1 n=${1#node} ns=lab-$1 peer
    if [[ -e /run/netns/$ns ]]; then
        ip link del "$node-eth0"
        ip link del "$node-eth1"
        ip netns del "$ns"
    fi
    ip netns add "$ns"
    ip link add "$node-eth0" master br-cluster up type veth peer name eth0 address "02:00:00:00:00:1$n" netns "$ns"
    ip link add "$node-eth1" master br-secondary up type veth peer name eth1 address "02:00:00:00:01:1$n" netns "$ns"
    ip -n "$ns" -batch - <<END
link set lo up
link set eth0 up
link set eth1 up
addr add 10.10.0.1$n/24 dev eth0
route add default via $API_IP
END
    for peer in "${NODES[@]#node}"; do
        [[ $peer == "$n" ]] || ip -n "$ns" route add "10.42.$peer.0/24" via "10.10.0.1$peer"
    done
    exec nsenter --net="/run/netns/$ns" unshare --mount --uts --ipc --pid --fork "$SELF" _node-enter "$node"
}

# Only the node's PID 1 joins the cgroup: under v2 it must be able to leave it empty.
node_enter() { # NODE
    join_cgroups "$1"
    exec unshare --cgroup "$SELF" _node-init "$1"
}

node_init() { # NODE; PID 1 of the node
    local node=$1 root=$STATE/$1 tool dev name setting
    record_pid "$node" /run/hostproc
    hostname "$node"
    mount --rbind "$root" "$root" # with any disks that the fabric has mounted below it
    cd "$root" || exit
    mount -o bind,ro /usr usr
    for tool in "${CONTAINERD_TOOLS[@]/#/$STATE/containerd/}" "${NODE_TOOLS[@]}"; do
        touch "lab/bin/${tool##*/}"
        mount -o bind,ro "$(command -v "$tool")" "lab/bin/${tool##*/}"
    done
    mount -t proc proc proc
    mount -t sysfs -o ro sysfs sys
    mount -t tmpfs -o mode=755 tmpfs run

    mount -t tmpfs -o mode=755 tmpfs dev # so privileged pods are not handed the host's disks
    mkdir dev/{net,pts,shm}
    for dev in null zero full random urandom tty net/tun; do cp -a "/dev/$dev" "dev/$dev"; done
    mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
    mount -t tmpfs tmpfs dev/shm
    ln -s pts/ptmx dev/ptmx
    ln -s /proc/self/fd dev/fd
    ln -s null dev/kmsg # the kubelet only has to be able to open it

    mount_cgroups sys/fs/cgroup

    # These sysctls belong to the whole machine. Show the kubelet plain files with the values it wants.
    mkdir run/sysctl
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        name=${setting%=*}
        echo "${setting#*=}" >"run/sysctl/${name##*/}"
        mount --bind "run/sysctl/${name##*/}" "proc/sys/$name"
    done

    shape_mounts

    mkdir -p .old
    pivot_root . .old # not chroot: runc and hostPath "/" need a real root mount
    cd /
    export "${NODE_ENV[@]:2}"
    PATH=$(runtime_path)
    unset KUBECONFIG XDG_CACHE_HOME
    umount -l /.old
    mount --make-rshared / # after the cut from the host, so nothing propagates out
    sysctl -qw net.ipv4.ip_forward=1

    containerd &>>/var/log/containerd.log &
    wait_for containerd ctr version
    supervise_kubelet "$node" &>>/var/log/kubelet.log &
    kube-proxy --kubeconfig /etc/kubernetes/proxy.conf --proxy-mode "nftables" --cluster-cidr 10.42.0.0/16 \
        --conntrack-max-per-core 0 --oom-score-adj 0 &>>/var/log/kube-proxy.log &
    reap_orphans
}

supervise_kubelet() { # NODE; on the node
    while :; do
        kubelet --config /etc/kubernetes/kubelet.yaml --kubeconfig /etc/kubernetes/kubelet.conf \
            --node-ip "10.10.0.1${1#node}" &
        echo $! >/run/kubelet.pid
        wait $! || sleep 1
    done
}

restart_kubelet() { # NODE; a node that is off or still booting has none
    # shellcheck disable=SC2016 # the node's shell expands it
    (on_node "$1" sh -c 'test -d /run/sysctl && kill -KILL "$(cat /run/kubelet.pid)"') 2>/dev/null || true
}

start_node() { # NODE
    is_stopped "$1" || return 0
    on_fabric setsid -f "$SELF" _node-wire "$1" </dev/null &>>"$STATE/log/$1.log"
    wait_for "$1" on_node "$1" sh -c 'test -d /run/sysctl && ctr version'
}

stop_node() { # NODE
    stop "$1"
    wait_for "the cgroups of $1 to empty" remove_cgroups "$1"
}
