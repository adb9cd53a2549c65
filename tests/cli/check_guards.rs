//! What `check` decides before it starts a pod. No kubelet runs.

use braid_testkit::{items, wait_for};
use serde_json::{Value, json};

use crate::allocator::{redefine, report_running, run};
use crate::scene::*;
use crate::site::*;

fn macvlan(ipam: Value) -> Value {
    json!({"cniVersion": "1.1.0", "type": "macvlan", "master": "eth21", "capabilities": {"ips": true}, "ipam": ipam})
}

fn probes(scene: &Scene) -> Vec<Value> {
    let path = format!("/api/v1/namespaces/{}/pods?labelSelector=app.kubernetes.io/name=braid-check", scene.namespace);
    items(&API.get(&path).unwrap()["items"]).cloned().collect()
}

#[test]
fn check_counts_a_probe_only_against_its_nodes_range_and_takes_no_address_that_is_spoken_for() {
    let scene = Scene::new();
    let nodes = ["a", "b", "b2"].map(|name| scene.node(name));
    for (node, shelf) in nodes.iter().zip(["a", "b", "b"]) {
        API.must("PATCH", &node_path(node), Some(&json!({"metadata": {"labels": {"shelf": shelf}}})));
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        API.must("PATCH", &format!("{}/status", node_path(node)), Some(&ready));
    }
    let [a, b, b2] = nodes.each_ref().map(|node| &node.name);
    let check = |flags: &str| run(&scene, &format!("check net --image probe --timeout 10m {flags}"));
    let shelf = |range: &str, name: &str| json!({"range": range, "nodeSelector": {"shelf": name}});
    let ranges = [shelf("10.21.0.0/30", "a"), shelf("10.21.1.0/30", "b")];
    scene.define(&macvlan(json!({"type": "whereabouts", "ipRanges": ranges})));
    check(&format!("--node {a},{b},{b2}")).exits(2).says("10.21.1.0/30 on shelf=b has 2 free, and 2 probes would");

    // The test stands in for whoever deletes the probes, which ends the check.
    std::thread::scope(|scope| {
        let running = scope.spawn(|| check(&format!("--node {a},{b}")));
        for probe in wait_for("both probes", || Some(probes(&scene)).filter(|pods| pods.len() == 2)) {
            assert_eq!(probe["spec"]["readinessGates"][0]["conditionType"], "check.braid/never-ready");
            force_delete(&scene.pod_path(&text(&probe["metadata"]["name"])));
        }
        running.join().unwrap().exits(1).says("its pod was deleted");
    });

    redefine(&scene, &macvlan(json!({"type": "whereabouts", "range": "10.21.2.0/24", "by_ordinal": true})));
    check(&format!("--node {a} --force")).exits(2).says("has by_ordinal");

    redefine(&scene, &macvlan(json!({"type": "static"})));
    scene.pod_object("nas", &nodes[1]);
    report_running(&scene, "nas", "10.21.3.7");
    check(&format!("--node {a} --address 10.21.3.7/24")).exits(2).says("/nas has 10.21.3.7; give --address free ones");
    assert_eq!(probes(&scene).len(), 0);
}
