//! `bandwidth`, `tuning` and `sbr`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use braid_testkit::{Cni, go_plugins_dir};
use serde_json::{Value, json};

use crate::rig::{Endpoint, Node, added, assert_fails, attach, chain, config, pool, routed_bridge, static_ipam};

/// How long 600 kB take to arrive.
fn transfer(from: &impl Endpoint, to: &impl Endpoint, address: &str) -> Duration {
    let listener = to.within(|| TcpListener::bind((address, 0)).unwrap());
    let mut sender = from.within(|| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.write_all(&vec![0; 600_000]).unwrap());
        listener.accept().unwrap().0.read_exact(&mut vec![0; 600_000]).unwrap();
    });
    start.elapsed()
}

/// A busy machine can only make a transfer slower, so a least time is safe to assert.
#[test]
fn a_rate_limit_holds_in_each_direction() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &routed_bridge(json!({}))).1;
    let limits =
        json!({"IngressRate": 8_000_000, "IngressBurst": 800_000, "EgressRate": 4_000_000, "EgressBurst": 800_000});
    let (call, _) = chain(&pod, &result, &config("bandwidth", json!({"runtimeConfig": {"bandwidth": limits}})));
    assert!(transfer(&node.host, &pod, "10.1.0.2") >= Duration::from_millis(450));
    assert!(transfer(&pod, &node.host, "10.1.0.1") >= Duration::from_millis(900));
    call.must("CHECK");
    assert_fails(&call.with("ingressRate", 16_000_000).with("ingressBurst", 800_000), "CHECK", "differs");
}

#[test]
fn a_rate_limit_holds_with_the_burst_that_a_runtime_sends() {
    // containerd's and CRI-O's.
    for burst in [u64::from(u32::MAX), u64::from(u32::MAX) * 8 - 1] {
        let node = Node::new();
        let pod = node.pod("pod");
        let result = attach(&pod, &routed_bridge(json!({}))).1;
        let limits =
            json!({"IngressRate": 8_000_000, "IngressBurst": burst, "EgressRate": 8_000_000, "EgressBurst": burst});
        let (call, _) = chain(&pod, &result, &config("bandwidth", json!({"runtimeConfig": {"bandwidth": limits}})));
        assert!(transfer(&node.host, &pod, "10.1.0.2") >= Duration::from_millis(400));
        assert!(transfer(&pod, &node.host, "10.1.0.1") >= Duration::from_millis(400));
        call.must("CHECK");
    }
}

#[test]
fn check_accepts_the_limit_that_the_go_plugin_made_of_containerds_burst() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &routed_bridge(json!({"cniVersion": "1.0.0"}))).1;
    let limits =
        json!({"cniVersion": "1.0.0", "ingressRate": 1_000_000, "ingressBurst": u32::MAX, "prevResult": result});
    let call = Cni::new(&pod, &config("bandwidth", limits));
    call.clone().path(&[&go_plugins_dir()]).add();
    call.must("CHECK");
}

#[test]
fn a_full_frame_passes_at_any_rate_whose_burst_has_room_for_it() {
    for (rate, shown) in [(1000, "rate 1Kbit"), (10_000_000_000, "rate 10Gbit"), (80_000_000_000u64, "rate 80Gbit")] {
        let node = Node::new();
        let pod = node.pod("pod");
        let network = config("bridge", json!({"isGateway": true, "ipam": pool(&["10.1.0.0/24"])}));
        // IPv6's own chatter would use up the slowest rate.
        node.host.sh("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6");
        let result = attach(&pod, &network).1;
        let limits = json!({"ingressRate": rate, "ingressBurst": 16_000});
        chain(&pod, &result, &config("bandwidth", limits)).0.must("CHECK");
        assert!(node.host.sh("tc qdisc").contains(shown));
        node.host.reaches("-s 1472 10.1.0.2");
    }
}

#[test]
fn two_attachments_to_one_network_get_an_ifb_each() {
    let node = Node::new();
    let pod = node.pod("pod");
    let limit = |ifname| {
        let result = Cni::new(&pod, &config("bridge", json!({}))).ifname(ifname).add();
        let limits =
            config("bandwidth", json!({"egressRate": 8_000_000, "egressBurst": 800_000, "prevResult": result}));
        added(Cni::new(&pod, &limits).ifname(ifname)).0
    };
    let (first, second) = (limit("net1"), limit("net2"));
    second.del();
    second.del();
    first.must("CHECK");
    first.del();
    assert_eq!(node.host.ip("link show type ifb"), json!([]));
}

#[test]
fn tuning_applies_the_pods_overrides_and_del_restores_the_first_values() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &config("bridge", json!({"runtimeConfig": {"mac": "02:00:00:00:00:01"}}))).1;
    let attributes = || {
        let link = &pod.ip("link show net1")[0];
        let has = |flag| link["flags"].as_array().unwrap().contains(&json!(flag));
        json!([link["address"], link["mtu"], link["txqlen"], has("PROMISC"), has("ALLMULTI")])
    };
    let before = attributes();
    let sysctl = json!({"net.ipv4.conf.IFNAME.arp_filter": "1", "net.ipv4.ip_local_port_range": "2000 3000"});
    let tuning = config(
        "tuning",
        json!({
            "mtu": 1400, "promisc": true, "txQLen": 7, "runtimeConfig": {"mac": "02:00:00:00:00:02"},
            "args": {"cni": {"mac": "02:00:00:00:00:AB", "mtu": 1300, "allmulti": true, "sysctl": sysctl}},
        }),
    );
    chain(&pod, &result, &tuning);
    let (call, tuned) = chain(&pod, &result, &tuning);
    assert_eq!(attributes(), json!(["02:00:00:00:00:ab", 1300, 7, true, true]));
    assert_eq!(tuned["interfaces"][2]["mac"], "02:00:00:00:00:ab");
    assert_eq!(pod.sh("cat /proc/sys/net/ipv4/conf/net1/arp_filter"), "1\n");
    call.must("CHECK");
    call.del();
    assert_eq!(attributes(), before);
    assert_fails(&call, "CHECK", "MAC address");
    pod.sh("echo 0 >/proc/sys/net/ipv4/conf/net1/arp_filter");
    assert_fails(&call, "CHECK", "arp_filter");
}

#[test]
fn the_allow_list_limits_sysctls_and_a_failed_add_restores_them() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &config("bridge", json!({}))).1;
    node.host.write("/etc/cni/tuning/allowlist.conf", "\n^net\\.ipv4\\.conf\\.IFNAME\\.[a-z_]*$\n");
    let call = |keys: Value| Cni::new(&pod, &config("tuning", keys)).with("prevResult", result.clone());
    assert_fails(&call(json!({"sysctl": {"net.core.somaxconn": "9"}})), "ADD", "is not allowed");
    let allowed = json!({"net.ipv4.conf.IFNAME.arp_announce": "2"});
    let value = || pod.sh("cat /proc/sys/net/ipv4/conf/net1/arp_announce");
    pod.sh("echo 0 >/proc/sys/net/ipv4/conf/net1/arp_announce");
    assert_fails(&call(json!({"sysctl": allowed, "mtu": 1})), "ADD", "mtu 1");
    assert_eq!(value(), "0\n");
    call(json!({"sysctl": allowed})).add();
    assert_eq!(value(), "2\n");
}

#[test]
fn sbr_sends_replies_out_of_the_interface_that_they_belong_to() {
    let node = Node::new();
    let pod = node.pod("pod");
    added(Cni::new(&pod, &routed_bridge(json!({}))).ifname("eth0"));
    node.lan.sh("ip link set lo up; ip address add 172.16.0.1/32 dev lo");
    let mut ipam = static_ipam(&["192.168.50.9/24"]);
    ipam["addresses"][0]["gateway"] = json!("192.168.50.1");
    let result = attach(&pod, &config("macvlan", json!({"master": "eth1", "ipam": ipam}))).1;
    assert!(!node.lan.pings("-I 172.16.0.1 192.168.50.9"));
    let (call, _) = chain(&pod, &result, &config("sbr", json!({})));
    node.lan.reaches("-I 172.16.0.1 192.168.50.9");
    assert!(!pod.sh("ip route").contains("net1"));
    call.must("CHECK");
    pod.sh("ip link del net1");
    call.del();
    assert_fails(&call, "CHECK", "rule for source 192.168.50.9");
}
