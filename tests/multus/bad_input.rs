//! Mistakes get a short error with the cause first, and leave nothing behind.

use braid_testkit::{Daemon, braid};
use serde_json::{Value, json};

use crate::node::{API, DEFAULT_NETWORK, NETWORKS, Node};

fn with(mut config: Value, pointer: &str, value: &str) -> Value {
    *config.pointer_mut(pointer).unwrap() = value.into();
    config
}

#[test]
fn a_mistake_in_an_annotation_or_a_network_fails_the_add_and_leaves_nothing() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let lan = node.macvlan(1);
    node.host.sh(&format!("cp {} /opt/cni/bin/renamed", braid("multus").display()));
    let networks = [
        ("lan", lan.clone()),
        ("broken", json!({})),
        ("unknown", with(lan.clone(), "/type", "mcvlan")),
        ("chained", json!({"cniVersion": "1.0.0", "plugins": [lan, {"type": "absent"}]})),
        ("orphan", with(lan.clone(), "/master", "nosuch0")),
        ("cidr", with(lan.clone(), "/ipam/subnet", "192.168.1.0/33")),
        ("ipam", with(lan.clone(), "/ipam/type", "nowhere")),
        ("empty", json!({"plugins": []})),
        ("itself", json!({"type": "multus-shim"})),
        ("disguised", json!({"type": "renamed"})),
    ];
    networks.iter().for_each(|(name, config)| node.network(name, config));
    API.must("PATCH", &node.network_path("broken"), Some(&json!({"spec": {"config": "{\"type\": "}})));
    let cases = [
        (NETWORKS, "lan,missing", "cannot find a network-attachment-definition (missing)"),
        (NETWORKS, "lan,broken", "invalid JSON in spec.config"),
        (NETWORKS, "lan,unknown", "plugin \"mcvlan\" is not installed in /opt/cni/bin"),
        (NETWORKS, "lan,chained", "plugin \"absent\" is not installed"),
        (NETWORKS, "lan,orphan", "nosuch0"),
        (NETWORKS, "lan,cidr", "192.168.1.0/33"),
        (NETWORKS, "lan,ipam", "plugin \"nowhere\" is not installed"),
        (NETWORKS, "lan,empty", "the network config needs a \"type\""),
        (NETWORKS, "itself", "Multus cannot delegate to itself"),
        (NETWORKS, "disguised", "Multus cannot delegate to itself"),
        (NETWORKS, "lan@lo", "interface \"lo\" already exists"),
        (NETWORKS, r#"[{"name": "lan"}"#, "invalid JSON in the list of networks"),
        (NETWORKS, "[null]", "an item has no network name"),
        (NETWORKS, r#"[{"name": "lan", "default-route": ["203.0.113.1"]}]"#, "default-route 203.0.113.1 cannot"),
        (DEFAULT_NETWORK, "[]", "exactly one network must be named"),
    ];
    for (index, (key, value, cause)) in cases.into_iter().enumerate() {
        let pod = node.annotated_pod(&format!("p{index}"), &json!({key: value}));
        let error = pod.cni.must_fail("ADD");
        assert!(error.msg.find(cause).is_some_and(|at| at < 30), "{value}: {error:?}");
        assert_eq!(pod.sandbox.links(), [""; 0], "{value}");
        node.assert_clean();
        pod.cni.del();
        if index == 0 {
            assert_eq!(pod.wait_for_event("Warning"), format!("Warning NoNetworkFound: {}", error.msg));
        }
    }
}

#[test]
fn a_pod_that_is_gone_or_replaced_gets_no_network() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    // For a pod that asks for nothing, a slow API server would not be waited for.
    let asking = json!({NETWORKS: "lan"});
    let error = node.sandbox("gone", "some-uid", &asking).cni.must_fail("ADD");
    assert_eq!(error.msg, format!("pod {}/gone does not exist on the API server", node.name));
    API.create_pod(&node.name, "replaced", &node.name, &json!({}));
    let error = node.sandbox("replaced", "old-uid", &asking).cni.must_fail("ADD");
    assert!(error.msg.starts_with("expected pod UID \"old-uid\" but got"), "{error:?}");
    node.assert_clean();
}

#[test]
fn a_pod_that_is_replaced_during_its_add_is_undone_and_its_successor_gets_no_status() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in_network("slow");
    node.set_behaviour("slow.ADD.hangs", "");
    let pod = node.pod("p", "slow");
    std::thread::scope(|scope| {
        let add = scope.spawn(|| pod.cni.must_fail("ADD"));
        node.call("slow", "ADD");
        pod.delete_object();
        API.create_pod(&node.name, "p", &node.name, &json!({}));
        node.clear_behaviour("slow.ADD.hangs");
        assert!(add.join().unwrap().msg.contains("was deleted while its networks were added"));
    });
    assert_eq!(pod.status_text(), None);
    node.assert_clean();
}

#[test]
fn a_second_add_of_a_sandbox_is_refused_and_harms_nothing() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let pod = node.pod("p", "");
    pod.cni.add();
    assert!(pod.cni.must_fail("ADD").msg.starts_with(&format!("sandbox {} already has its networks", pod.id)));
    pod.cni.must("CHECK");
}

#[test]
fn the_shim_refuses_a_broken_or_oversized_config() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let cni = node.pod("p", "").cni;
    assert!(cni.clone().stdin("{").must_fail("ADD").msg.starts_with("invalid JSON"));
    assert!(cni.clone().with("padding", "x".repeat(4 << 20)).must_fail("ADD").msg.contains("limit of 4 MiB"));
    assert!(cni.clone().with("defaultNetworks", 7).must_fail("ADD").msg.starts_with("expected a list"));
    assert!(cni.args("").must_fail("ADD").msg.starts_with("CNI_ARGS must have K8S_POD_NAMESPACE"));
    node.assert_clean();
}

#[test]
fn the_daemon_refuses_a_config_that_it_cannot_honour() {
    let node = Node::new();
    let cases = [
        (json!({"connectionLimit": 0}), "\"connectionLimit\" must be 1 or more"),
        (json!({"cniVersion": "9.9.9"}), "cniVersion \"9.9.9\" is unknown"),
        (json!({"chrootDir": "/run/nowhere"}), "\"chrootDir\" /run/nowhere is not a folder"),
        (json!({"namespaceIsolation": "true"}), "(in \"namespaceIsolation\")"),
    ];
    for (keys, cause) in cases {
        let mut daemon = Daemon::start(node.daemon_command(&keys));
        assert_eq!(daemon.wait().code(), Some(1));
        assert!(daemon.log().contains(cause), "{}", daemon.log());
    }
}
