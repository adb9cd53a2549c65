//! Plugins that start before their turn. The stand-ins `vrf` and `sbr` have the names of plugins that may.

use std::time::Duration;

use braid_testkit::{wait_for, wait_until};
use serde_json::json;

use crate::node::Node;
use crate::stand_in::wait_until_gone;

/// The process of each start for an ADD.
fn starts(node: &Node, kind: &str) -> Vec<u32> {
    let log = node.host.read(&format!("/run/stand-in/{kind}.ADD.starts")).unwrap_or_default();
    log.lines().map(|pid| pid.parse().unwrap()).collect()
}

#[test]
fn only_a_known_plugin_of_the_only_call_starts_early_and_after_a_long_wait_it_starts_anew() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    ["slow", "vrf", "slower", "unknown", "beside", "sbr"].iter().for_each(|name| node.stand_in_network(name));
    ["slow", "slower", "beside"].iter().for_each(|name| node.set_behaviour(&format!("{name}.ADD.hangs"), ""));
    let release = |name: &str| {
        node.call(name, "ADD");
        std::thread::sleep(Duration::from_millis(200));
        node.clear_behaviour(&format!("{name}.ADD.hangs"));
    };
    let (first, second) = (node.pod("first", "slow,vrf,slower,unknown"), node.pod("second", "beside,sbr"));
    std::thread::scope(|scope| {
        scope.spawn(|| first.cni.add());
        wait_until("the early start", || !starts(&node, "vrf").is_empty());
        node.call("slow", "ADD");
        let beside = scope.spawn(|| second.cni.add());
        release("beside");
        beside.join().unwrap();
        release("slow");
        release("slower");
    });
    assert_eq!(node.history(), "slow ADD, beside ADD, sbr ADD, vrf ADD, slower ADD, unknown ADD");
    assert_eq!(["vrf", "unknown", "sbr"].map(|kind| starts(&node, kind).len()), [2, 1, 1]);
    assert_eq!(node.call("vrf", "ADD")["pid"], starts(&node, "vrf")[1]);
}

#[test]
fn a_plugin_whose_turn_never_comes_is_killed_and_gets_no_config() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    ["broken", "vrf"].iter().for_each(|name| node.stand_in_network(name));
    node.set_behaviour("broken.ADD.hangs", "");
    node.set_behaviour("broken.ADD.fails", json!({"code": 7, "msg": "refused"}));
    let add = node.pod("p", "broken,vrf").cni.spawn("ADD");
    let early = wait_for("the early start", || starts(&node, "vrf").pop());
    node.clear_behaviour("broken.ADD.hangs");
    assert!(!add.wait_with_output().unwrap().status.success());
    wait_until_gone(&json!({"pid": early}));
    assert_eq!(node.host.read("/run/stand-in/calls").unwrap().matches("vrf").count(), 0);
    node.assert_clean();
}
