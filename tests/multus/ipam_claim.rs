//! What the plugins are told of a pod's IPAMClaim, and a migration's target from its ADD to the migration's end.

use braid_testkit::{Sandbox, wait_until};
use serde_json::{Value, json};

use crate::hot_plug;
use crate::node::{DEFAULT_NETWORK, NETWORKS, Node, Pod};
use crate::verbs::request;

const MIGRATION: &str = "kubevirt.io/migrationJobName";
const READY: &str = "kubevirt.io/migration-target-ready-timestamp";

/// The network `vm`, which has opted in: two stand-in plugins, of which the first names Whereabouts as its IPAM.
fn claims_network(node: &Node) -> Value {
    let mut first = node.stand_in("first");
    first["ipam"] = json!({"type": "whereabouts", "range": "192.0.2.0/24"});
    let config = json!({"cniVersion": "1.0.0", "name": "vm", "allowPersistentIPs": true,
        "plugins": [first, node.stand_in("second")]});
    node.network("vm", &config);
    config
}

fn item(network: &str, claim: &str) -> Value {
    json!({"name": network, "ipam-claim-reference": claim})
}

fn reference(node: &Node, plugin: &str, verb: &str) -> Value {
    node.call(plugin, verb)["input"]["ipamClaim"].take()
}

fn claim(name: &str, is_target: bool) -> Value {
    json!({"name": name, "migrationTarget": is_target})
}

#[test]
fn every_plugin_gets_the_reference_on_add_and_from_the_record_on_del() {
    let node = Node::new();
    claims_network(&node);
    let mut daemon = node.daemon(&json!({}));
    let networks = json!([item("vm", "a.lan")]).to_string();
    let cases = [
        (json!({NETWORKS: networks}), claim("a.lan", false)),
        (json!({NETWORKS: networks, MIGRATION: "m"}), claim("a.lan", true)),
        (json!({NETWORKS: networks, MIGRATION: "m", READY: "then"}), claim("a.lan", false)),
        (json!({NETWORKS: "vm", MIGRATION: "m"}), json!({})),
        (
            json!({NETWORKS: json!([{"name": "vm", "cni-args": {"ipamClaim": claim("x", true)}}]).to_string()}),
            json!({}),
        ),
    ];
    let mut pods = Vec::new();
    for (index, (annotations, expected)) in cases.into_iter().enumerate() {
        let pod = node.annotated_pod(&format!("p{index}"), &annotations);
        pod.cni.add();
        assert_eq!(
            ["first", "second"].map(|plugin| reference(&node, plugin, "ADD")),
            [expected.clone(), expected.clone()]
        );
        pods.push((pod, expected));
    }
    pods[0].0.wait_for_event("Add net1");
    assert!(!pods[0].0.events().concat().contains("Warning"), "{:?}", pods[0].0.events());
    daemon.terminate();
    for (pod, expected) in pods {
        pod.cni.del();
        assert_eq!(reference(&node, "first", "DEL"), expected);
    }
    node.assert_clean();
}

#[test]
fn a_reference_that_will_keep_no_address_draws_a_warning() {
    let node = Node::new();
    let (mut closed, mut local) = (node.stand_in("closed"), node.macvlan(1));
    (closed["ipamClaim"], local["allowPersistentIPs"]) = (claim("planted", false), true.into());
    node.network("closed", &closed);
    node.network("local", &local);
    let _daemon = node.daemon(&json!({}));
    for (network, remedy) in [("closed", "set \"allowPersistentIPs\": true"), ("local", "use the whereabouts IPAM")] {
        let pod = node.pod(network, &json!([item(network, "a.lan")]).to_string());
        pod.cni.add();
        let event = pod.wait_for_event(&format!("ipam-claim-reference \"a.lan\" keeps no address; {remedy}"));
        assert!(event.starts_with("Warning SuspectNetworkConfig"), "{event}");
    }
    assert_eq!(reference(&node, "closed", "ADD"), Value::Null);
}

#[test]
fn contradictions_are_refused_before_any_plugin_runs_and_name_both_sides() {
    let node = Node::new();
    claims_network(&node);
    let _daemon = node.daemon(&json!({}));
    let with = |key: &str, value: Value| json!([{"name": "vm", "ipam-claim-reference": "a", key: value}]);
    let cases = [
        (with("ips", json!(["192.0.2.9/24"])), "ipam-claim-reference \"a\" and ips both choose"),
        (with("cni-args", json!({"IPs": ["192.0.2.9/24"]})), "ipam-claim-reference \"a\" and cni-args.ips both"),
        (json!([item("vm", "a"), item("vm", "a")]), "ipam-claim-reference \"a\" is on both net1 and net2"),
        (json!([item("vm", "other/a")]), "ipam-claim-reference \"other/a\" is invalid"),
    ];
    for (index, (networks, cause)) in cases.iter().enumerate() {
        let message = node.pod(&format!("p{index}"), &networks.to_string()).cni.must_fail("ADD").msg;
        assert!(message.starts_with(cause), "{message}");
    }
    assert_eq!(node.history(), "");
    node.assert_clean();
}

/// As ipam-extensions writes it for a primary network of OVN-Kubernetes, whose own NAD has not opted in.
#[test]
fn ovn_kubernetes_is_left_to_read_a_claim_beside_ips_itself() {
    let node = Node::new();
    node.network("default", &node.stand_in("ovn-k8s-cni-overlay"));
    let _daemon = node.daemon(&json!({}));
    let own = json!([{"namespace": node.name, "name": "default", "ips": ["192.0.2.9"], "ipam-claim-reference": "a"}]);
    let pod = node.annotated_pod("p", &json!({DEFAULT_NETWORK: own.to_string()}));
    pod.cni.add();
    pod.wait_for_event("Add eth0");
    assert!(!pod.events().concat().contains("Warning"), "{:?}", pod.events());
}

#[test]
fn a_hot_plug_carries_the_reference_and_is_not_silent_once_the_migration_is_over() {
    let node = Node::new();
    claims_network(&node);
    let _daemon = hot_plug::daemon(&node, &json!({}));
    let pod = node.annotated_pod("p", &json!({MIGRATION: "m"}));
    pod.start();
    let edit = |claims: &[&str], summary| {
        hot_plug::edit(&pod, &Value::from_iter(claims.iter().map(|name| item("vm", name))).to_string(), summary);
    };
    edit(&["a"], "primary@eth0 vm@net1");
    assert_eq!(reference(&node, "first", "ADD"), claim("a", true));
    pod.annotate(READY, "then");
    edit(&["a", "b"], "primary@eth0 vm@net1 vm@net2");
    assert_eq!(reference(&node, "first", "ADD"), claim("b", false));
    edit(&["b"], "primary@eth0 vm@net2");
    assert_eq!(reference(&node, "first", "DEL"), claim("a", false));

    pod.annotate(NETWORKS, &json!([item("vm", "b"), item("vm", "b")]).to_string());
    pod.wait_for_event("FailedAddingInterface: ipam-claim-reference \"b\" is on both net2 and net1");
}

#[test]
fn another_controllers_hot_plug_gets_the_reference_of_its_item() {
    let node = Node::new();
    let config = claims_network(&node);
    let _daemon = node.daemon(&json!({}));
    let pod = node.pod("p", "");
    pod.start();
    pod.annotate(NETWORKS, r#"[{"name": "vm", "interface": "x", "ipam-claim-reference": "a"}]"#);
    assert_eq!(node.socket("POST", "/delegate", &request(&pod, "ADD", "x", &config).to_string()).0, 200);
    assert_eq!(reference(&node, "first", "ADD"), claim("a", false));
    pod.cni.del();
    assert_eq!(reference(&node, "first", "DEL"), claim("a", false));
}

#[test]
fn a_target_stays_silent_through_a_repair_and_speaks_from_the_migrations_end() {
    let node = Node::new();
    let (parent, lan) = (format!("vm{}", node.number), node.host.sandbox("lan"));
    let make_parent = || {
        node.host.sh(&format!("ip link add {parent} up type veth peer name eth0 netns lan"));
        lan.sh("ip link set eth0 up; ip address add 192.0.2.1/24 dev eth0");
    };
    let repair = |count: usize| {
        node.host.sh(&format!("ip link delete {parent}"));
        make_parent();
        node.wait_for_metric(&format!("braid_multus_repaired_interfaces_total {count}"));
    };
    let answers = |lan: &Sandbox| lan.try_sh("ping -c 1 -W 1 192.0.2.9").is_ok();
    let neighbours = |pod: &Pod| pod.sandbox.sh("ip neighbour show dev net1 nud permanent");
    make_parent();
    let macvlan = json!({"type": "macvlan", "master": parent, "nodeAccess": true,
        "ipam": {"type": "static", "addresses": [{"address": "192.0.2.9/24"}]}});
    node.network("vm", &json!({"cniVersion": "1.0.0", "allowPersistentIPs": true, "plugins": [macvlan]}));
    let _daemon = node.daemon(&json!({}));
    let pod = node.annotated_pod("p", &json!({NETWORKS: json!([item("vm", "a")]).to_string(), MIGRATION: "m"}));
    pod.start();
    assert!(!answers(&lan));
    repair(1);
    assert!(!answers(&lan));

    let of_node_access = neighbours(&pod);
    lan.sh("ip neighbour replace 192.0.2.9 lladdr 02:00:00:00:00:ee dev eth0 nud stale");
    pod.annotate(READY, "now");
    let mac = pod.sandbox.ip("link show net1")[0]["address"].take();
    wait_until("the announcement", || lan.ip("neighbour show 192.0.2.9")[0]["lladdr"] == mac);
    wait_until("an answer", || answers(&lan));
    wait_until("the node's entry", || !of_node_access.is_empty() && neighbours(&pod) == of_node_access);
    repair(2);
    wait_until("an answer after the repair", || answers(&lan));
    pod.cni.del();
    node.assert_clean();
}
