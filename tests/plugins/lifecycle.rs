//! DEL, GC and STATUS: the order of a teardown, and what is left when pods or processes die.

use std::path::Path;
use std::time::Duration;

use braid_testkit::{Cni, Sandbox, braid_dir, go_plugins_dir};
use serde_json::{Value, json};

use crate::rig::{
    BACKENDS, Node, assert_fails, attach, chain, config, merged, pool, reservations, routed_bridge, rules, run_gc,
};

/// A list in which every plugin leaves something on the node.
pub fn stateful_plugins(backend: &str) -> Vec<Value> {
    let mappings = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
    vec![
        routed_bridge(json!({"ipMasq": true, "ipMasqBackend": backend, "macspoofchk": true})),
        config("tuning", json!({"mtu": 1400})),
        config("portmap", json!({"backend": backend, "runtimeConfig": {"portMappings": mappings}})),
        config("bandwidth", json!({"egressRate": 8_000_000, "egressBurst": 800_000})),
        config("firewall", json!({})),
        config("sbr", json!({})),
    ]
}

pub fn add_all(pod: &Sandbox, plugins: &[Value]) -> Value {
    plugins.iter().fold(Value::Null, |result, plugin| Cni::new(pod, plugin).with("prevResult", result).add())
}

pub fn del_all(pod: &Sandbox, plugins: &[Value], netns: &str) {
    plugins.iter().rev().for_each(|plugin| Cni::new(pod, plugin).env("CNI_NETNS", netns).del());
}

/// All that pods have on the node, but for their veths, which the kernel removes with a namespace in its own time.
pub fn node_state(node: &Node) -> Vec<String> {
    let rules = rules(&node.host);
    let is_pods =
        |line: &&str| ["10.1.0.", "fd01::", "CNI-DN-", "cni-br-iface", "name: "].iter().any(|sign| line.contains(sign));
    let ifbs = node.host.sh("ip -brief link show type ifb");
    let lines =
        rules.lines().filter(is_pods).filter(|line| !line.contains("counter")).chain(ifbs.lines()).map(str::to_owned);
    lines.chain(reservations(&node.host)).chain(node.host.files("/run/cni")).collect()
}

#[test]
fn del_frees_everything_however_the_pod_has_gone_and_can_be_repeated() {
    let endings = [
        ("true", true),
        ("ip -netns pod link del net1", true),
        ("ip link del cni0", true),
        ("ip netns del pod", true),
        ("umount /run/netns/pod", true),
        ("ip netns del pod", false),
    ];
    for (index, (ending, with_path)) in endings.into_iter().enumerate() {
        let node = Node::new();
        let (pod, plugins) = (node.pod("pod"), stateful_plugins(BACKENDS[index % 2]));
        add_all(&pod, &plugins);
        assert!(node_state(&node).len() > 15);
        node.host.sh(ending);
        let netns = if with_path { pod.netns() } else { String::new() };
        for _ in 0..2 {
            del_all(&pod, &plugins, &netns);
            assert_eq!(node_state(&node), [""; 0], "after {ending}");
        }
    }
}

#[test]
fn del_of_each_link_succeeds_with_the_parent_the_link_or_the_namespace_gone() {
    let node = Node::new();
    let pod = node.pod("pod");
    let keys = json!({"master": "eth9", "device": "eth9", "links": [{"name": "eth8"}], "vrfname": "red", "ipam": pool(&["10.1.0.0/24"])});
    for netns in [pod.netns(), "/run/netns/absent".into(), String::new()] {
        for plugin in ["macvlan", "ipvlan", "vlan", "ptp", "host-device", "dummy", "tap", "bond"] {
            let call = Cni::new(&pod, &config(plugin, keys.clone()));
            call.clone().plugin("host-local").add();
            call.env("CNI_NETNS", &netns).del();
            assert_eq!(reservations(&node.host), [""; 0], "{plugin} in {netns:?}");
        }
        for plugin in ["vrf", "sbr", "loopback"] {
            Cni::new(&pod, &config(plugin, keys.clone())).env("CNI_NETNS", &netns).del();
        }
    }
    assert_eq!(node.host.files("/run/netns"), ["lan", "pod"]);
}

#[test]
fn gc_removes_a_lost_pods_traces_and_no_others() {
    for backend in BACKENDS {
        let node = Node::new();
        let plugins = stateful_plugins(backend);
        let rename = |plugin: &Value| {
            merged(plugin.clone(), json!({"name": "other", "bridge": "br2", "ipam": pool(&["10.2.0.0/24"])}))
        };
        let elsewhere: Vec<_> = plugins.iter().map(rename).collect();
        let (kept, unrelated, lost) = (node.pod("kept"), node.pod("unrelated"), node.pod("lost"));
        let results = [add_all(&kept, &plugins), add_all(&unrelated, &elsewhere)];
        let before = node_state(&node);
        add_all(&lost, &plugins);
        lost.sh("ip link del net1");
        lost.destroy();
        plugins.iter().for_each(|plugin| run_gc(&node.host, plugin, &["kept"]));
        assert_eq!(node_state(&node), before);
        for ((pod, plugins), result) in [(&kept, &plugins), (&unrelated, &elsewhere)].into_iter().zip(results) {
            plugins
                .iter()
                .for_each(|plugin| drop(Cni::new(pod, plugin).with("prevResult", result.clone()).must("CHECK")));
        }
    }
}

#[test]
fn del_and_gc_remove_the_rules_that_the_go_plugins_left_for_a_lost_pod() {
    let node = Node::new();
    let plugins = [stateful_plugins("iptables").remove(0), stateful_plugins("iptables").remove(2)];
    let pods = ["deleted", "collected"].map(|name| node.pod(name));
    for pod in &pods {
        let go = |plugin| Cni::new(pod, plugin).with("cniVersion", "1.0.0").path(&[&go_plugins_dir()]);
        go(&plugins[1]).with("prevResult", go(&plugins[0]).add()).add();
        pod.sh("ip link del net1");
        pod.destroy();
    }
    del_all(&pods[0], &plugins, "");
    assert!(node_state(&node).iter().all(|trace| !trace.contains("deleted") && !trace.contains("10.1.0.2")));
    assert_ne!(node_state(&node), [""; 0]);
    plugins.iter().for_each(|plugin| run_gc(&node.host, plugin, &[]));
    assert_eq!(node_state(&node), [""; 0]);
}

/// The fixture is what release 1.9.1 wrote, since the packaged Go plugins have no nftables back end.
#[test]
fn del_removes_the_nftables_rules_that_upstream_wrote() {
    let node = Node::new();
    node.host.write("/run/upstream.nft", include_str!("fixtures/upstream.nft"));
    node.host.sh("nft -f /run/upstream.nft");
    assert_ne!(node_state(&node), [""; 0]);
    del_all(&node.pod("pod"), &stateful_plugins("nftables"), "");
    assert_eq!(node_state(&node), [""; 0]);
}

#[test]
fn del_frees_everything_wherever_an_add_or_a_del_was_killed() {
    let node = Node::new();
    let pod = node.pod("pod");
    let bridge = routed_bridge(json!({"ipMasq": true, "macspoofchk": true}));
    let call = Cni::new(&pod, &bridge);
    for verb in ["ADD", "DEL"] {
        call.add();
        let whole = if verb == "ADD" { (call.del(), call.run(verb).took).1 } else { call.run(verb).took };
        call.del();
        for step in 0..12 {
            if verb == "DEL" {
                call.add();
            }
            let mut child = call.spawn(verb);
            std::thread::sleep(whole.min(Duration::from_millis(300)) * step / 12);
            child.kill().unwrap();
            child.wait().unwrap();
            // A program that it had started dies a moment later, and until then may still change something.
            braid_testkit::wait_until("a DEL to leave nothing", || {
                call.del();
                pod.links().is_empty()
                    && node_state(&node).iter().all(|trace| trace.ends_with(".lock") || trace.ends_with(".tmp"))
            });
        }
    }
}

/// A stand-in IPAM plugin that records each verb and the pod's addresses at that moment.
fn recording_ipam(node: &Node, name: &str, route: &str) -> Value {
    let script = format!(
        r#"#!/bin/sh
cat >/dev/null
echo $CNI_COMMAND $(ip -netns pod -brief -4 address show up 2>&1 | grep -o '10\.[0-9./]*') >>/run/calls
case $CNI_COMMAND in
ADD) echo '{{"ips": [{{"address": "10.1.0.2/24", "gateway": "10.1.0.1"}}], "routes": [{route}]}}' ;;
STATUS) echo '{{"code": 50, "msg": "the pool is offline"}}'; exit 1 ;;
esac
"#
    );
    node.host.write(&format!("/run/bin/{name}"), script);
    node.host.write("/run/calls", "");
    json!({"type": name})
}

#[test]
fn dhcp_releases_over_the_live_link_and_any_other_ipam_only_once_it_is_gone() {
    let node = Node::new();
    let pod = node.pod("pod");
    for plugin in ["bridge", "macvlan", "ptp", "host-device"] {
        for (name, release) in [("dhcp", "DEL 10.1.0.2/24"), ("whereabouts", "DEL")] {
            for route in ["", r#"{"dst": "10.9.0.0/16", "gw": "192.0.2.1"}"#] {
                let keys = json!({"master": "eth1", "device": "eth1", "ipam": recording_ipam(&node, name, route)});
                let call = Cni::new(&pod, &config(plugin, keys)).path(&[Path::new("/run/bin"), braid_dir()]);
                if route.is_empty() {
                    (call.add(), call.del()).1
                } else {
                    assert_fails(&call, "ADD", "Nexthop")
                }
                assert_eq!(
                    node.host.read("/run/calls").unwrap(),
                    format!("ADD\n{release}\n"),
                    "{plugin} {name} {route}"
                );
            }
        }
    }
}

#[test]
fn status_is_the_ipam_plugins() {
    let node = Node::new();
    let network = config("macvlan", json!({"ipam": recording_ipam(&node, "offline", "")}));
    let error = Cni::on(&node.host, &network).path(&[braid_dir(), Path::new("/run/bin")]).must_fail("STATUS");
    assert!(error.code == 50 && error.msg.starts_with("the pool is offline"), "{error:?}");
}

#[test]
fn an_address_stays_held_while_its_link_cannot_be_taken_out_of_the_pod() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (call, _) = attach(&pod, &config("host-device", json!({"device": "eth1", "ipam": pool(&["10.1.0.0/24"])})));
    node.host.sh("ip link add eth1 type bridge");
    assert_fails(&call, "DEL", "the node has another link named \"eth1\"");
    assert_eq!(reservations(&node.host), ["net/10.1.0.2"]);
    node.host.sh("ip link del eth1");
    call.del();
    assert_eq!((pod.links(), reservations(&node.host)), (vec![], vec![]));
}

#[test]
fn a_veth_is_cut_before_its_address_is_freed_when_the_namespace_has_lost_only_its_path() {
    let new_mac = "ip link set $port address 02:00:00:00:00:09";
    let new_name = "ip link set $port down; ip link set $port name renamed alias other up";
    let go = go_plugins_dir();
    // Who added it, what udev then does to the node's end, and whether the runtime has kept the result.
    for (adder, udev, has_result) in [
        (braid_dir(), "true", true),
        (braid_dir(), new_mac, true),
        (go.as_path(), new_mac, true),
        (braid_dir(), new_name, true),
        (braid_dir(), "true", false),
    ] {
        for plugin in ["bridge", "ptp"] {
            let node = Node::new();
            let pod = node.pod("pod");
            let call = Cni::new(&pod, &config(plugin, json!({"cniVersion": "1.0.0", "ipam": pool(&["10.1.0.0/24"])})));
            let result = call.clone().path(&[adder]).add();
            node.host.sh(&format!("port=$(ls /sys/class/net | grep ^veth); {udev}"));
            let _keeps_it_alive = pod.enter(|| std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
            pod.destroy();
            call.with("prevResult", if has_result { result } else { Value::Null }).del();
            let veths = node.host.sh("ip -brief link show type veth");
            assert_eq!(veths.lines().count(), 1, "only eth1 stays after {plugin}, {udev}, {has_result}: {veths}");
        }
    }
}

#[test]
fn check_and_del_find_links_that_were_renamed() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (bridge, result) = attach(&pod, &config("bridge", json!({})));
    let (bandwidth, result) =
        chain(&pod, &result, &config("bandwidth", json!({"egressRate": 8_000_000, "egressBurst": 800_000})));
    let [port, ifb] = [1, 3].map(|index| result["interfaces"][index]["name"].as_str().unwrap());
    // 3 is NET_ADDR_SET, which udev's MACAddressPolicy leaves alone.
    assert_eq!(node.host.sh(&format!("cat /sys/class/net/{port}/addr_assign_type")), "3\n");
    for (old, new) in [(port, "one"), (ifb, "two")] {
        node.host.sh(&format!("ip link set {old} down; ip link set {old} name {new} up"));
    }
    bridge.must("CHECK");
    bandwidth.must("CHECK");
    pod.sh("ip link set net1 down; ip link set net1 name net1-nic");
    bandwidth.del();
    bridge.del();
    assert_eq!((pod.links(), node.host.ip("link show type ifb")), (vec![], json!([])));
}

#[test]
fn del_fails_while_the_program_that_could_remove_its_rules_is_not_on_the_path() {
    let node = Node::new();
    node.host.sh("mkdir /run/bin; for name in iptables ip6tables iptables-restore ip6tables-restore; do
        ln -s $(command -v xtables-nft-multi) /run/bin/$name; done");
    let pod = node.pod("pod");
    let mut plugins = stateful_plugins("iptables");
    plugins.retain(|plugin| ["bridge", "portmap", "firewall"].contains(&plugin["type"].as_str().unwrap()));
    plugins[0]["macspoofchk"] = json!(false);
    let call = |plugin, path| Cni::new(&pod, plugin).env("PATH", path);
    plugins.iter().fold(Value::Null, |result, plugin| call(plugin, "/run/bin").with("prevResult", result).add());
    for plugin in plugins.iter().rev() {
        assert_fails(&call(plugin, "/run/empty"), "DEL", "iptables is not installed on this node's PATH");
        call(plugin, "/run/bin").del();
        call(plugin, "/run/empty").del();
    }
    assert_eq!(node_state(&node), [""; 0]);
}
