//! `vlanId` on `macvlan` and `ipvlan`. These scenarios need 802.1Q, so `guest` runs them.

use braid_testkit::{Cni, in_parallel};
use serde_json::{Value, json};

use crate::node_access::{assert_nothing_is_left, shared_links, uses_a_link_local_address};
use crate::rig::{Endpoint, Node, added, assert_fails, attach, config, merged, pool, run_gc, static_ipam};

const LAN_ON_VLAN: &str = "ip link set eth0 up; ip link add link eth0 name tagged up type vlan id 200
    ip address add 10.7.0.1/24 dev tagged; ip address add fd07::1/64 dev tagged nodad";

/// The example's network, which is VLAN 200 of `eth1`. host-local stands in for Whereabouts, which needs an API server.
fn network(plugin: &str, keys: Value) -> Value {
    let (_, rest) = include_str!("../../examples/macvlan-vlan.yaml").split_once("config: |").unwrap();
    let example = serde_json::from_str(rest.split_once("---").unwrap().0).unwrap();
    merged(merged(example, config(plugin, json!({"ipam": pool(&["10.7.0.0/24"])}))), keys)
}

pub fn twenty_first_pods_share_one_vlan_parent_that_goes_with_the_last() {
    let node = Node::new();
    node.lan.sh(LAN_ON_VLAN);
    node.host.sh("ip link set eth1 down; ip link set eth1 name enp175s0f1np1v9 up");
    let network = network("macvlan", json!({"master": "enp175s0f1np1v9"}));
    let pods = node.host.sandboxes("pod", 20);
    let calls = in_parallel(&pods, 20, |pod| attach(pod, &network).0);
    let [parent] = &shared_links(&node.host)[..] else { panic!("the node has one VLAN link") };
    node.lan.sh("for last in $(seq 2 21); do ping -c 1 -W 10 10.7.0.$last; done");
    calls[0].must("CHECK");
    assert_fails(&calls[0].clone().with("vlanId", 8), "CHECK", "is not a link for vlanId 8");

    // The node itself is not on the VLAN.
    assert_eq!(node.host.ip(&format!("address show {parent}"))[0]["addr_info"], json!([]));
    assert!(!node.lan.pings("-I tagged 192.168.50.2"));
    assert_eq!(node.lan.ip("neighbour show 192.168.50.2 dev tagged")[0]["lladdr"], json!(null));

    let highest = Cni::new(&pods[0], &network).ifname("net2").with("vlanId", 4094);
    highest.add();
    assert_eq!(shared_links(&node.host).len(), 2);
    highest.del();

    run_gc(&node.host, &network, &[&pods[0].name]);
    pods[0].reaches("10.7.0.1");
    calls[0].del();
    assert_nothing_is_left(&node.host);
}

pub fn a_vlan_parent_and_its_node_access_are_made_again_after_the_master() {
    for plugin in ["macvlan", "ipvlan"] {
        let node = Node::new();
        let pod = node.pod("pod");
        let network = network(plugin, json!({"nodeAccess": true, "ipam": static_ipam(&["10.7.0.9/24", "fd07::9/64"])}));
        let call = Cni::new(&pod, &network);
        call.add();
        node.host.sh("ip link del eth1; ip link add eth1 up type veth peer name eth0 netns lan");
        node.lan.sh(LAN_ON_VLAN);
        added(call.clone()).0.must("CHECK");
        ["10.7.0.1", "fd07::1"].iter().for_each(|address| pod.reaches(address));
        ["10.7.0.9", "fd07::9"].iter().for_each(|address| node.host.reaches(address));
        call.del();
        uses_a_link_local_address(&node, &pod, network);
    }
}

pub fn the_nodes_own_vlan_parent_is_used_and_kept_and_a_failed_add_leaves_none() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.lan.sh(LAN_ON_VLAN);
    let call = Cni::new(&pod, &network("macvlan", json!({"nodeAccess": true})));
    assert_fails(&call.clone().with("ipam", pool(&["10.7.0.0/33"])), "ADD", "is not a CIDR");
    assert_nothing_is_left(&node.host);
    node.host.sh("ip link set eth1 down");
    assert_fails(&call, "ADD", "master \"eth1\" is down; set it up (vlanId 200)");
    assert_nothing_is_left(&node.host);

    node.host.sh("ip link set eth1 up; ip link add link eth1 name storage up type vlan id 200
        ip address add 10.7.0.200/24 dev storage");
    for master in ["eth1", "storage"] {
        call.clone().with("master", master).add();
        pod.reaches("10.7.0.1");
        pod.reaches("10.7.0.200");
        call.del();
        assert_nothing_is_left(&node.host);
        node.host.reaches("10.7.0.1");
    }
}
