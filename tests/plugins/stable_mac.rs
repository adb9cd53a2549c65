//! `interfaceMac`, by which Multus gives the plugins a network's `stableMac`.

use braid_testkit::Cni;
use serde_json::{Value, json};

use crate::rig::{Node, assert_fails, attach, config, merged, pool, reservations, run_gc};

const MAC: &str = "02:00:00:00:00:09";

fn network(plugin: &str, keys: Value) -> Value {
    let common = json!({"master": "eth1", "device": "eth1", "interfaceMac": MAC, "ipam": pool(&["10.1.0.0/24"])});
    config(plugin, merged(common, keys))
}

fn assert_takes_the_mac(node: &Node, plugin: &str, keys: Value) {
    let pod = node.pod(plugin);
    let (call, result) = attach(&pod, &network(plugin, keys));
    assert_eq!(pod.ip("link show net1")[0]["address"], MAC, "{plugin}");
    assert_eq!(result["interfaces"].as_array().unwrap().last().unwrap()["mac"], MAC, "{plugin}");
    call.must("CHECK");
    call.del();
}

#[test]
fn each_plugin_takes_the_mac() {
    let node = Node::new();
    for plugin in ["bridge", "macvlan", "ptp", "tap", "host-device"] {
        assert_takes_the_mac(&node, plugin, json!({}));
    }
}

pub fn a_vlan_a_dummy_and_a_bond_take_a_stable_mac() {
    let node = Node::new();
    node.host.sh("ip link add one type veth peer name two");
    assert_takes_the_mac(&node, "vlan", json!({"vlanId": 7}));
    assert_takes_the_mac(&node, "dummy", json!({}));
    let links = json!([{"name": "one"}, {"name": "two"}]);
    assert_takes_the_mac(&node, "bond", json!({"mode": "active-backup", "miimon": 100, "links": links}));
    assert!(!node.host.sh("ip link").contains(MAC));
}

#[test]
fn a_host_device_gets_its_own_mac_back_after_del_a_failed_add_and_gc() {
    let node = Node::new();
    let pod = node.pod("pod");
    let mac_of = |link: &str| node.host.ip(&format!("link show {link}"))[0]["address"].take();
    let own = mac_of("eth1");
    let by_address = network("host-device", json!({"device": "", "hwaddr": own}));

    attach(&pod, &by_address).0.del();
    assert_eq!(mac_of("eth1"), own);
    assert_fails(&Cni::new(&pod, &by_address).with("ipam", json!({"type": "static"})), "ADD", "no address");
    assert_eq!(mac_of("eth1"), own);

    attach(&pod, &by_address);
    // As the kernel returns hardware from a namespace that ends.
    node.host.sh("ip -n pod link set net1 netns $$");
    run_gc(&node.host, &by_address, &[]);
    assert_eq!((mac_of("net1"), node.host.files("/run/cni/braid/host-device")), (own, vec![]));
}

#[test]
fn a_macvlan_waits_for_its_predecessor_on_the_same_parent_and_takes_no_address_meanwhile() {
    let node = Node::new();
    let macvlan = network("macvlan", json!({"runtimeConfig": {"mac": MAC}}));
    let (predecessor, _) = attach(&node.pod("old"), &macvlan);
    let pod = node.pod("new");
    let error = Cni::new(&pod, &macvlan).must_fail("ADD");
    assert!(error.code == 11 && error.msg.starts_with("MAC address 02:00:00:00:00:09 is in use"), "{error:?}");
    assert_eq!((pod.links(), reservations(&node.host)), (vec![], vec!["net/10.1.0.2".to_owned()]));
    predecessor.del();
    attach(&pod, &macvlan);
    assert_eq!(pod.ip("link show net1")[0]["address"], MAC);
}
