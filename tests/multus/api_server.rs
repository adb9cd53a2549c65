//! What the daemon asks of the API server, and how it takes being told to wait.

use std::time::Duration;

use braid_testkit::{ApiServer, Daemon, Relay, wait_for, wait_until};
use serde_json::{Value, json};

use crate::node::{API, Node, PRIMARY};

/// Starts a daemon that reaches the API server through a relay of its own.
fn daemon_behind_relay(node: &Node, keys: Value) -> (Daemon, Relay) {
    let relay = Relay::in_front_of(&API);
    (daemon_behind(&relay, node, keys), relay)
}

pub fn daemon_behind(relay: &Relay, node: &Node, mut keys: Value) -> Daemon {
    let kubeconfig = std::fs::read_to_string(API.kubeconfig()).unwrap().replace(ApiServer::URL, &relay.url);
    node.host.write("/run/kubeconfig", kubeconfig);
    keys["kubeconfig"] = "/run/kubeconfig".into();
    let mut command = node.daemon_command(&keys);
    command.env_remove("KUBERNETES_SERVICE_HOST");
    node.ready(Daemon::start(command))
}

fn reads_of(relay: &Relay, network: &str) -> usize {
    relay.take_requests().iter().filter(|line| line.contains(&format!("definitions/{network}"))).count()
}

#[test]
fn a_status_write_waits_as_the_server_asks_but_not_past_the_adds_limit() {
    let node = Node::new();
    node.network("lan", &node.macvlan(1));
    let (_daemon, relay) = daemon_behind_relay(&node, json!({}));
    relay.turn_away_once("/pods/waits/status", 429, 5);
    let waits = node.pod("waits", "lan");
    assert!(waits.cni.timed("ADD").1 >= Duration::from_secs(5));
    assert_eq!(waits.status_summary(), "primary@eth0 lan@net1");

    relay.turn_away_once("/pods/refused/status", 429, 600);
    let refused = node.pod("refused", "lan");
    assert_eq!((refused.cni.must_fail("ADD").code, refused.sandbox.links().len()), (11, 0));
}

#[test]
fn a_list_that_is_accepted_and_never_answered_is_given_up_and_sent_again() {
    let (node, relay) = (Node::new(), Relay::in_front_of(&API));
    relay.swallow("/api/v1/pods?");
    let _daemon = daemon_behind(&relay, &node, json!({}));
    wait_until("a second list", || relay.abandoned() > 0 && relay.swallowed() > 1);
}

#[test]
fn a_primary_that_is_named_and_on_disk_needs_no_request_while_idle_or_for_a_pod() {
    let node = Node::new();
    node.host.sh(&format!("mkdir -p /etc/cni/multus/net.d; cp {PRIMARY} /etc/cni/multus/net.d/"));
    let (_daemon, relay) = daemon_behind_relay(&node, json!({"clusterNetwork": "primary"}));
    // The daemon looks its primary up each second, and asks until its watch has begun.
    wait_until("three seconds with no request", || {
        std::thread::sleep(Duration::from_secs(3));
        reads_of(&relay, "primary") == 0
    });
    node.pod("p", "").cni.add();
    assert_eq!(reads_of(&relay, "primary"), 0);
    relay.set_down(true);
    node.pod("during-an-outage", "").cni.add();
}

#[test]
fn a_network_is_read_when_a_pod_first_needs_it_and_again_after_an_edit() {
    let node = Node::new();
    node.network("lan", &node.macvlan(1));
    let (_daemon, relay) = daemon_behind_relay(&node, json!({}));
    let mut names = (0..).map(|index| format!("p{index}"));
    let mut next_address = || {
        let pod = node.pod(&names.next().unwrap(), "lan");
        pod.cni.add();
        pod.sandbox.addresses("net1").remove(0)
    };
    next_address();
    assert_eq!(reads_of(&relay, "lan"), 1);
    wait_until("an ADD that reads nothing", || !next_address().is_empty() && reads_of(&relay, "lan") == 0);
    API.must("PATCH", &node.network_path("lan"), Some(&json!({"spec": {"config": node.macvlan(2).to_string()}})));
    wait_until("the edit to apply", || next_address().starts_with("192.168.2."));
}

#[test]
fn large_networks_that_no_pod_uses_fit_in_the_daemons_usual_memory() {
    let node = Node::new();
    node.network("lan", &node.macvlan(1));
    let mut daemon = node.daemon(&json!({}));
    node.host.sh(&format!("prlimit --pid {} --data={}", daemon.id(), 48 << 20));
    for index in 0..48 {
        node.network(&format!("large{index}"), &json!({"type": "macvlan", "padding": "x".repeat(1 << 20)}));
    }
    // Its watch has passed them all once it has this edit.
    node.pod("before", "lan").cni.add();
    API.must("PATCH", &node.network_path("lan"), Some(&json!({"spec": {"config": "{"}})));
    let mut names = (0..).map(|index| format!("p{index}"));
    let refusal = || node.pod(&names.next().unwrap(), "lan").cni.run("ADD").answer.err();
    assert!(wait_for("the edit to apply", refusal).msg.starts_with("invalid JSON"));
    assert_eq!(daemon.exited(), None);
    (0..48).for_each(|index| drop(API.must("DELETE", &node.network_path(&format!("large{index}")), None)));
}
