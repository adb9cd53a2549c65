//! `bandwidth`, `tuning` and `sbr`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use braid_testkit::Cni;
use serde_json::{Value, json};

use crate::rig::{Node, Place, added, assert_fails, attach, chain, config, fixed, routed_bridge};

/// How long 600 kB take to arrive.
fn transfer(from: &impl Place, to: &impl Place, address: &str) -> Duration {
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
fn the_kubelets_huge_burst_and_a_rate_beyond_32_bits_are_kept_exactly() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &routed_bridge(json!({}))).1;
    let limits = json!({"ingressRate": 1_000_000, "ingressBurst": u32::MAX, "egressRate": 80_000_000_000u64, "egressBurst": u32::MAX});
    chain(&pod, &result, &config("bandwidth", limits)).0.must("CHECK");
    let qdiscs = node.host.sh("tc qdisc");
    assert!(qdiscs.contains("rate 1Mbit") && qdiscs.contains("rate 80Gbit"), "{qdiscs}");
    assert_eq!(node.host.seen_as("10.1.0.2:80", &pod, 80), "10.1.0.1");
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
    let mut ipam = fixed(&["192.168.50.9/24"]);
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
