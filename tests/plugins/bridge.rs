//! `bridge`, and the masquerading that it shares with `ptp`. VLANs are in `guest`.

use braid_testkit::{Cni, in_parallel};
use serde_json::json;

use crate::rig::{
    BACKENDS, Endpoint, Node, added, assert_fails, attach, config, pool, routed_bridge, rules, static_ipam,
};

#[test]
fn pods_reach_each_other_and_the_gateway_in_both_families() {
    let node = Node::new();
    let (one, two) = (node.pod("one"), node.pod("two"));
    let (call, _) = attach(&one, &routed_bridge(json!({})));
    attach(&two, &routed_bridge(json!({})));
    for address in ["10.1.0.1", "10.1.0.3", "fd01::1", "fd01::3", "192.168.50.2", "fd50::2"] {
        one.reaches(address);
    }
    call.must("CHECK");
}

#[test]
fn masquerading_rewrites_only_what_leaves_the_subnet() {
    for (plugin, backend) in ["bridge", "ptp"].into_iter().flat_map(|plugin| BACKENDS.map(|backend| (plugin, backend)))
    {
        let node = Node::new();
        let (one, two) = (node.pod("one"), node.pod("two"));
        let mut network = routed_bridge(json!({"type": plugin, "ipMasq": true, "ipMasqBackend": backend}));
        network["ipam"]["routes"] = json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]);
        let (call, _) = attach(&one, &network);
        attach(&two, &network);
        assert_eq!(one.source_seen_by("192.168.50.1:80", &node.lan, 80), "192.168.50.2");
        assert_eq!(one.source_seen_by("[fd50::1]:80", &node.lan, 80), "fd50::2");
        assert_eq!(one.source_seen_by("10.1.0.3:80", &two, 80), "10.1.0.2");
        call.must("CHECK");
        node.host.sh("nft flush ruleset; iptables -t nat -F; ip6tables -t nat -F");
        assert_fails(&call, "CHECK", "masquerading rules");
    }
}

#[test]
fn two_attachments_of_a_pod_to_one_network_are_masqueraded_and_removed_separately() {
    for backend in BACKENDS {
        let node = Node::new();
        let pod = node.pod("pod");
        let network =
            config("bridge", json!({"ipMasq": true, "ipMasqBackend": backend, "ipam": pool(&["10.1.0.0/24"])}));
        let (first, _) = attach(&pod, &network);
        let (second, _) = added(Cni::new(&pod, &network).ifname("net2"));
        first.del();
        first.del();
        let left = rules(&node.host);
        assert!(left.contains("10.1.0.3") && !left.contains("10.1.0.2"), "{left}");
        second.must("CHECK");
        second.del();
        assert!(!rules(&node.host).contains("10.1.0."));
    }
}

#[test]
fn the_spoof_check_drops_frames_from_any_other_mac_address() {
    let node = Node::new();
    let pod = node.pod("pod");
    // The name would break out of a rule if it were ever pasted into one.
    let name = r#"n";$x{#"#;
    let network = routed_bridge(json!({"macspoofchk": true, "runtimeConfig": {"mac": "02:00:00:00:00:07"}}));
    let (call, _) = added(Cni::new(&pod, &network).ifname(name));
    pod.reaches("10.1.0.1");
    pod.sh(&format!("ip link set '{name}' address 02:00:00:00:00:08"));
    node.host.sh("ip neighbour flush all");
    assert!(!pod.pings("10.1.0.1"));
    pod.sh(&format!("ip link set '{name}' address 02:00:00:00:00:07"));
    pod.reaches("10.1.0.1");
    call.must("CHECK");
    call.del();
    assert!(!rules(&node.host).contains("cni-br-iface"));
}

#[test]
fn isolated_ports_reach_the_gateway_but_not_each_other() {
    let node = Node::new();
    let (one, two) = (node.pod("one"), node.pod("two"));
    for pod in [&one, &two] {
        attach(pod, &routed_bridge(json!({"portIsolation": true})));
        pod.reaches("10.1.0.1");
    }
    assert!(!one.pings("10.1.0.3"));
}

#[test]
fn another_address_on_the_bridge_is_an_error_unless_force_address_replaces_it() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host
        .sh("ip link add cni0 type bridge; ip address add 10.7.0.1/24 dev cni0; ip address add fd07::1/64 dev cni0");
    assert_fails(&Cni::new(&pod, &routed_bridge(json!({}))), "ADD", "has address 10.7.0.1/24, not gateway 10.1.0.1/24");
    attach(&pod, &routed_bridge(json!({"forceAddress": true})));
    let held = node.host.sh("ip -brief address show cni0");
    assert!(held.contains("10.1.0.1/24") && held.contains("fd07::1/64") && !held.contains("10.7.0.1"), "{held}");
}

#[test]
fn the_gateways_mac_address_stays_as_pods_come_and_go() {
    let node = Node::new();
    let (call, result) = attach(&node.pod("one"), &routed_bridge(json!({})));
    call.del();
    assert_eq!(attach(&node.pod("two"), &routed_bridge(json!({}))).1["interfaces"][0], result["interfaces"][0]);
}

#[test]
fn duplicate_address_detection_refuses_an_address_that_is_in_use() {
    let node = Node::new();
    let network = config("bridge", json!({"enabledad": true, "ipam": static_ipam(&["fd01::9/64"])}));
    attach(&node.pod("one"), &network);
    let two = node.pod("two");
    assert_fails(&Cni::new(&two, &network), "ADD", "fd01::9 is already in use");
    assert_eq!(two.links(), [""; 0]);
}

#[test]
fn check_passes_without_ipam_and_notices_a_port_that_has_left() {
    let node = Node::new();
    let (call, result) = attach(&node.pod("pod"), &config("bridge", json!({})));
    call.must("CHECK");
    node.host.sh(&format!("ip link set {} nomaster", result["interfaces"][1]["name"]));
    assert_fails(&call, "CHECK", "has left bridge");
}

#[test]
fn the_mac_address_comes_from_the_runtime_then_args_then_cni_args() {
    let node = Node::new();
    let mac = |n| json!({"mac": format!("02:00:00:00:00:0{n}")});
    for (keys, expected) in [
        (json!({"mac": "02:00:00:00:00:09"}), 1),
        (json!({"args": {"cni": mac(2)}}), 2),
        (json!({"args": {"cni": mac(2)}, "runtimeConfig": mac(3)}), 3),
    ] {
        let call =
            Cni::new(&node.pod(&format!("pod{expected}")), &config("bridge", keys)).args("MAC=02:00:00:00:00:01");
        assert_eq!(call.add()["interfaces"][2]["mac"], mac(expected)["mac"]);
    }
}

#[test]
fn first_pods_that_start_together_with_failing_ones_all_end_up_on_the_bridge() {
    let node = Node::new();
    let pods = node.host.sandboxes("pod", 16);
    let calls = in_parallel(&pods, 16, |pod| {
        let call = Cni::new(pod, &routed_bridge(json!({"ipMasq": true})));
        if pod.name.ends_with(['0', '2', '4', '6', '8']) {
            call.with("ipam", pool(&["10.1.0.0/33"])).must_fail("ADD");
            return None;
        }
        Some(added(call).0)
    });
    calls.iter().flatten().for_each(|call| drop(call.must("CHECK")));
    assert_eq!(node.host.ip("link show master cni0").as_array().unwrap().len(), 8);
}
