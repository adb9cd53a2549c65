//! Editing the annotation of a running pod.

use braid_testkit::{Daemon, wait_until};
use serde_json::{Value, json};

use crate::node::{API, NETWORKS, Node, Pod, create_namespace};

pub fn daemon(node: &Node, keys: &Value) -> Daemon {
    let mut command = node.daemon_command(keys);
    command.arg("--hot-plug");
    node.ready(Daemon::start(command))
}

pub fn edit(pod: &Pod, networks: &str, status_summary: &str) {
    pod.annotate(NETWORKS, networks);
    wait_until(status_summary, || pod.status_summary() == status_summary);
}

#[test]
fn each_edit_removes_and_adds_only_what_it_must() {
    let node = Node::new();
    let _daemon = daemon(&node, &json!({}));
    node.network("a", &node.macvlan(1));
    node.network("b", &node.macvlan(2));
    let pod = node.pod("p", "");
    pod.start();
    let index = |link: &str| pod.sandbox.ip(&format!("link show {link}"))[0]["ifindex"].clone();

    edit(&pod, "a", "primary@eth0 a@net1");
    let first = index("net1");
    edit(&pod, "a@net1,b@data", "primary@eth0 a@net1 b@data");
    assert_eq!((index("net1"), pod.sandbox.addresses("data")), (first, vec!["192.168.2.2/24".into()]));

    API.must("DELETE", &node.network_path("a"), None);
    edit(&pod, "b@net1,b@data", "primary@eth0 b@data b@net1");
    assert_eq!(pod.sandbox.addresses("net1"), ["192.168.2.3/24"]);
    pod.wait_for_event(&format!(
        "RemovedInterface: pod [{0}/p]: removed interface net1 from network: {0}/a",
        node.name
    ));

    edit(&pod, "b@net1", "primary@eth0 b@net1");
    assert_eq!((pod.sandbox.links(), node.leases().len()), (vec!["eth0".into(), "net1".into()], 3));
    pod.cni.del();
    node.assert_clean();
}

#[test]
fn a_failed_edit_is_reported_leaves_the_rest_alone_and_is_tried_again() {
    let node = Node::new();
    let private = format!("{}-private", node.name);
    create_namespace(&private);
    API.create_network(&private, "lan", &node.macvlan(9));
    node.network("everyone", &node.macvlan(1));
    node.network("a", &node.macvlan(2));
    let keys = json!({"namespaceIsolation": true, "multusNamespace": node.name, "defaultNetworks": ["everyone"]});
    let _daemon = daemon(&node, &keys);
    let pod = node.pod("p", "a");
    pod.start();
    let routes = pod.default_routes();

    let mistakes = [
        ("[{".to_owned(), "invalid JSON"),
        (format!("a,{private}/lan"), "namespace isolation enabled"),
        (r#"[{"name": "a"}, {"name": "a", "default-route": ["203.0.113.1"]}]"#.into(), "default-route 203.0.113.1"),
        ("a,late".into(), "cannot find a network-attachment-definition (late)"),
    ];
    for (networks, cause) in mistakes {
        pod.annotate(NETWORKS, &networks);
        pod.wait_for_event(&format!("Warning FailedAddingInterface: {cause}"));
        assert_eq!(pod.status_summary(), "primary@eth0 everyone@net1 a@net2");
    }
    assert_eq!((pod.sandbox.links().len(), pod.default_routes()), (3, routes));
    node.network("late", &node.macvlan(3));
    wait_until("the retry", || pod.status_summary() == "primary@eth0 everyone@net1 a@net2 late@net3");
    edit(&pod, "", "primary@eth0 everyone@net1");
}

/// Removing the annotation stands in for a restore of etcd to a snapshot from before the pod's ADD.
#[test]
fn a_running_pod_that_has_lost_its_network_status_gets_it_again() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let pod = node.pod("p", "lan");
    pod.start();
    let before = pod.status_summary();
    let removal = json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/network-status": null}}});
    for _ in 0..2 {
        API.must("PATCH", &pod.path(), Some(&removal));
        assert_eq!(pod.status_summary(), before);
    }
}

#[test]
fn an_edit_waits_for_a_daemon_with_hot_plug_and_survives_one_that_is_killed_midway() {
    let node = Node::new();
    node.stand_in_network("slow");
    node.set_behaviour("slow.ADD.hangs", "");
    let mut without = node.daemon(&json!({}));
    let pod = node.pod("p", "");
    pod.start();
    pod.annotate(NETWORKS, "slow");
    node.pod("later", "").start();
    without.terminate();
    assert_eq!(node.history(), "");

    let mut killed = daemon(&node, &json!({}));
    node.call("slow", "ADD");
    killed.kill();
    node.clear_behaviour("slow.ADD.hangs");
    let _daemon = daemon(&node, &json!({}));
    wait_until("the interface", || pod.status_summary() == "primary@eth0 slow@net1");
    assert_eq!(node.history(), "slow ADD, slow DEL, slow ADD");
}

#[test]
fn a_pod_on_the_hosts_network_is_told_that_it_gets_no_interface() {
    let node = Node::new();
    let _daemon = daemon(&node, &json!({}));
    let spec = json!({"nodeName": node.name, "hostNetwork": true, "containers": [{"name": "c", "image": "none"}]});
    let object = json!({"metadata": {"name": "p", "annotations": {NETWORKS: "lan"}}, "spec": spec});
    API.must("POST", &format!("/api/v1/namespaces/{}/pods", node.name), Some(&object));
    let pod = node.sandbox("p", "", &json!({}));
    pod.report_running("192.0.2.1");
    pod.wait_for_event("Warning InterfaceAddRejected");
}
