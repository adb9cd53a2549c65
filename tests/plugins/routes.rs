//! Routes whose gateway no subnet of the pod leads to.

use serde_json::{Value, json};

use crate::rig::{Endpoint, Node, attach, chain, config, merged, run_gc, static_ipam};

/// A node whose neighbour also answers at 172.16.0.1 and fd16::1, and finds any address in 10.1/16 or fd01::/16 on the LAN.
fn node_with_router() -> Node {
    let node = Node::new();
    node.lan.sh("ip link set lo up; ip address add 172.16.0.1/32 dev lo; ip address add fd16::1/128 dev lo
        ip route add 10.1.0.0/16 dev eth0; ip route add fd01::/16 dev eth0");
    node
}

fn single_addresses(routes: Value) -> Value {
    let addresses = json!([{"address": "10.1.0.9/32", "gateway": "192.168.50.1"}, {"address": "fd01::9/128", "gateway": "fd50::1"}]);
    json!({"type": "static", "addresses": addresses, "routes": routes})
}

#[test]
fn a_gateway_outside_the_subnet_is_reached_however_the_result_says_so() {
    let node = node_with_router();
    let pod = node.pod("pod");
    let remote = [json!({"dst": "172.16.0.0/16", "gw": "192.168.50.1"}), json!({"dst": "fd16::/16", "gw": "fd50::1"})];
    let then = |later: Value| json!({"routes": ([&remote[..], later.as_array().unwrap()].concat())});
    let subnets = static_ipam(&["10.1.0.9/24", "fd01::9/64"]);
    for ipam in [
        merged(
            subnets.clone(),
            then(json!([{"dst": "192.168.50.1/32", "gw": "0.0.0.0"}, {"dst": "fd50::1/128", "gw": "::"}])),
        ),
        merged(subnets, then(json!([{"dst": "192.168.50.0/24", "scope": 253}, {"dst": "fd50::/64"}]))),
        merged(static_ipam(&["10.1.0.9/32", "fd01::9/128"]), then(json!([]))),
        single_addresses(json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}])),
        single_addresses(
            json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}, {"dst": "192.168.50.1/32"}, {"dst": "fd50::1/128", "gw": "fd50::1"}]),
        ),
    ] {
        pod.sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
        let (call, _) = attach(&pod, &config("macvlan", json!({"master": "eth1", "ipam": ipam})));
        pod.reaches("172.16.0.1");
        pod.reaches("fd16::1");
        call.must("CHECK");
        call.del();
    }
}

#[test]
fn sbr_keeps_the_routes_of_a_single_address() {
    let node = node_with_router();
    let pod = node.pod("pod");
    let ipam = single_addresses(json!([{"dst": "172.16.0.0/16"}, {"dst": "fd16::/16"}]));
    let (macvlan, result) = attach(&pod, &config("macvlan", json!({"master": "eth1", "ipam": ipam})));
    let (sbr, _) = chain(&pod, &result, &config("sbr", json!({})));
    pod.reaches("-I 10.1.0.9 172.16.0.1");
    pod.reaches("-I fd01::9 fd16::1");
    sbr.must("CHECK");
    macvlan.must("CHECK");
}

#[test]
fn a_node_that_is_the_gateway_of_a_single_address_routes_to_it_until_del_or_gc() {
    let addresses =
        json!([{"address": "10.1.0.9/32", "gateway": "10.2.0.1"}, {"address": "fd01::9/128", "gateway": "fd02::1"}]);
    let ipam =
        merged(single_addresses(json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}])), json!({"addresses": addresses}));
    for (plugin, ending) in [("ptp", "DEL"), ("bridge", "DEL"), ("bridge", "GC")] {
        let node = Node::new();
        let pod = node.pod("pod");
        let network = config(plugin, json!({"isGateway": true, "ipam": ipam}));
        let (call, _) = attach(&pod, &network);
        pod.reaches("192.168.50.2");
        pod.reaches("fd50::2");
        call.must("CHECK");
        if ending == "DEL" {
            call.del()
        } else {
            run_gc(&node.host, &network, &[])
        }
        assert_eq!(node.host.sh("ip route show 10.1.0.9; ip -6 route show fd01::9"), "", "{plugin} {ending}");
        assert_eq!(node.host.files("/run/cni"), [""; 0]);
    }
}
