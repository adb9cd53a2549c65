//! Nodes and pods that hold other people's links, routes, rules and files, of kinds that a strict parser rejects.

use braid_testkit::Cni;
use serde_json::{Value, json};

use crate::lifecycle::{add_all, del_all, stateful_plugins};
use crate::rig::{
    Endpoint, Node, assert_fails, attach, chain, config, reservations, routed_bridge, run_gc, static_ipam,
};

/// Names that are not UTF-8, a link too large for any usual buffer, and routes with rare attributes.
const UNUSUAL_SETUP: &str = r#"
    odd=$(printf 'odd\377')
    ip link add "$odd" up type veth peer name plain
    ip link set plain up alias "$odd"
    ip link property add dev plain altname "$odd-too"
    ip address add 198.51.100.1/24 dev "$odd"
    ip address add 198.51.100.2/24 dev plain label "plain:$odd"
    ip rule add iif "$odd" table 7
    ip -6 rule add oif "$odd" table 7
    ip route add 203.0.113.0/25 dev plain congctl reno
    ip route add 203.0.113.128/26 encap ip id 7 dst 198.51.100.7 dev plain
    ip route add 203.0.113.192/26 nexthop via 198.51.100.8 dev plain nexthop via inet6 fe80::1 dev plain
    for n in $(seq 600); do printf 'link property add dev plain altname %0127d\n' $n; done | ip -force -batch - 2>/dev/null || true
    ip link set plain alias "$odd$(printf %0240d 0)"
"#;

#[test]
fn other_links_addresses_routes_and_rules_fail_no_call() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host.sh(UNUSUAL_SETUP);
    pod.sh(UNUSUAL_SETUP);
    node.host.sh("ip route add default via 192.168.50.1");
    let mac = node.host.ip("link show eth1")[0]["address"].clone();
    for (plugin, mut keys) in [
        ("macvlan", json!({"master": "192.168.50.0/24"})),
        ("macvlan", json!({})),
        ("host-device", json!({"hwaddr": mac})),
    ] {
        keys["ipam"] = static_ipam(&["192.168.50.9/24"]);
        let (call, result) = attach(&pod, &config(plugin, keys));
        let (sbr, _) = chain(&pod, &result, &config("sbr", json!({})));
        pod.reaches("-I 192.168.50.9 192.168.50.1");
        for call in [sbr, call] {
            call.must("CHECK");
            call.del();
        }
    }
}

#[test]
fn a_link_whose_name_is_not_utf8_can_be_a_master_and_carry_host_ports_but_is_not_moved() {
    let node = Node::new();
    let pod = node.pod("pod");
    let mac = node.host.ip("link show eth1")[0]["address"].clone();
    node.host.sh(r#"ip link set eth1 down; ip link set eth1 name "$(printf 'eth\377')" up"#);
    assert_fails(&Cni::new(&pod, &config("host-device", json!({"hwaddr": mac}))), "ADD", "is not UTF-8");
    let (_, result) = attach(
        &pod,
        &config("macvlan", json!({"master": "192.168.50.0/24", "ipam": static_ipam(&["192.168.50.9/24"])})),
    );
    pod.reaches("192.168.50.1");
    let ports = json!({"portMappings": [{"hostPort": 8080, "containerPort": 80}]});
    chain(&pod, &result, &config("portmap", json!({"runtimeConfig": ports})));
    assert_eq!(node.host.sh("cat /proc/sys/net/ipv4/conf/eth?/route_localnet"), "1\n");
}

#[test]
fn other_files_and_firewall_rules_that_are_not_utf8_fail_no_call() {
    let node = Node::new();
    let (pod, plugins) = (node.pod("pod"), stateful_plugins("iptables"));
    node.host.sh(r#"odd=$(printf 'odd\377')
        for dir in /var/lib/cni/networks/net /run/cni/tuning /run/cni/braid/portmap /run/cni/braid/firewall; do
            mkdir -p $dir; echo "$odd" >"$dir/$odd"
        done
        iptables -A FORWARD -i "$odd" -m comment --comment "$odd"
        for chain in PREROUTING POSTROUTING; do iptables -t nat -A $chain -m comment --comment "$odd"; done"#);
    let result = add_all(&pod, &plugins);
    let call = |plugin: &Value| Cni::new(&pod, plugin).with("prevResult", result.clone());
    plugins.iter().for_each(|plugin| run_gc(&node.host, plugin, &["pod"]));
    plugins.iter().for_each(|plugin| drop(call(plugin).must("CHECK")));
    del_all(&pod, &plugins, &pod.netns());
    assert_eq!(node.host.sh("iptables-save | grep -ac '10\\.1\\.0\\.' || true"), "0\n");
    node.host.sh("rm /var/lib/cni/networks/net/odd*");
    assert_eq!(reservations(&node.host), [""; 0]);
}

#[test]
fn nftables_rules_come_and_go_on_a_node_with_no_dev_stdin() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host.sh("mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3; [ ! -e /dev/stdin ]");
    let keys = json!({"macspoofchk": true, "ipMasq": true, "ipMasqBackend": "nftables"});
    let (call, _) = attach(&pod, &routed_bridge(keys));
    let rules = || node.host.sh("nft list ruleset");
    assert!(["macspoofchk-pod-net1", "10.1.0.2"].iter().all(|text| rules().contains(text)), "{}", rules());
    call.del();
    assert!(!["macspoofchk-pod-net1", "10.1.0.2"].iter().any(|text| rules().contains(text)), "{}", rules());
}
