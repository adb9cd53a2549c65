//! What one pass frees and keeps of the addresses that Braid allocated.

use serde_json::{Value, json};

use crate::gate::pass_with;
use crate::scene::*;
use crate::silence::Silence;
use crate::site::*;

#[test]
fn a_finished_pod_is_freed_and_a_live_one_kept_in_every_storage_network_and_family() {
    for mut config in each_storage(RANGE) {
        config["ipam"]["ipRanges"] = json!([{"range": "fd00::/64"}]);
        config["ipam"]["network_name"] = "cafe-1".into();
        let scene = Scene::new();
        let node = scene.node("a");
        scene.pod("slow", &node, &config).call.add();
        scene.running("without-status", &node, &config);
        let before = (scene.reserved(), scene.entries());
        for (name, phase, last) in [("succeeded", "Succeeded", 3), ("failed", "Failed", 4)] {
            set_phase(&scene.running(name, &node, &config).path, phase);
            // With no reservation, only this ties an entry to the pod.
            if config["ipam"]["enable_overlapping_ranges"] == false {
                scene.set_status(name, &format!("10.0.0.{last} fd00::{last}"));
            }
        }
        let log = scene.reconcile(&[]);
        assert_mentions(&log, &["released 10.0.0.3: its pod has finished", "released fd00::4", "8 held, 4 released"]);
        assert_eq!((scene.reserved(), scene.entries()), before, "{config}");
    }
}

#[test]
fn a_deleted_pod_is_freed_only_once_its_node_is_declared_dead() {
    let scene = Scene::new();
    let nodes = ["up", "cut-off", "deleted", "out-of-service"].map(|name| scene.node(name));
    for (n, node) in nodes.iter().enumerate() {
        scene.running(&format!("present{n}"), node, &plain());
        scene.running(&format!("vanished{n}"), node, &plain()).force_delete();
        API.must("DELETE", &scene.running(&format!("terminating{n}"), node, &plain()).path, None);
    }
    let holders = || (1..=12).filter_map(|n| scene.reserved_for(&format!("10.0.0.{n}"))).collect::<Vec<_>>().join(" ");
    let [_, cut_off, deleted, out_of_service] = &nodes;
    let _silence = Silence::of(cut_off);
    assert_mentions(&scene.reconcile(&[]), &["12 held, 0 released", "unreachable since 2020-01-01T00:00:00Z"]);

    API.must("DELETE", &node_path(deleted), None);
    taint_out_of_service(out_of_service);
    assert_mentions(&scene.reconcile(&[]), &["no longer exists", "is out of service", "4 released"]);
    assert_eq!(holders(), "present0 vanished0 terminating0 present1 vanished1 terminating1 present2 present3");

    assert_mentions(&scene.reconcile(&["-unreachable-node-timeout=2000000h"]), &["0 released"]);
    scene.reconcile(&["-unreachable-node-timeout=30m"]);
    assert_eq!(holders(), "present0 vanished0 terminating0 present1 present2 present3");
    assert_eq!(scene.entries().len(), 6);
}

#[test]
fn of_a_pod_that_moved_the_stale_address_goes_and_the_live_one_stays() {
    let scene = Scene::new();
    let (a, b) = (scene.node("a"), scene.node("b"));
    scene.running("db-0", &a, &plain()).force_delete();
    let successor = scene.running("db-0", &b, &plain());
    scene.reconcile(&[]);
    assert_eq!(scene.reserved(), ["10.0.0.1", "10.0.0.2"]);
    taint_out_of_service(&a);
    scene.reconcile(&[]);
    assert_eq!(scene.entries().into_iter().collect::<Vec<_>>(), [(format!("{POOL}/2"), successor.sandbox.name)]);
    assert_eq!(scene.reserved(), ["10.0.0.2"]);
}

#[test]
fn a_static_pod_is_known_by_its_mirror() {
    let scene = Scene::new();
    let node = scene.node("a");
    API.create_pod(&scene.namespace, "static", &node.name, &json!({"kubernetes.io/config.mirror": "hash"}));
    scene.with_sandbox("static", "hash", &node, &plain()).call.add();
    taint_out_of_service(&node);
    assert_mentions(&scene.reconcile(&[]), &["1 held, 0 released, 0 repaired, 0 waiting"]);
}

#[test]
fn an_allocation_at_any_point_of_a_pass_is_kept() {
    for moment in ["/ippools?", "/overlappingrangeipreservations?", "/api/v1/pods?", "/api/v1/nodes?"] {
        let scene = Scene::new();
        let node = scene.node("a");
        taint_out_of_service(&node);
        pass_with(&scene, &[moment], || drop(scene.running("new", &node, &plain())));
        assert_eq!((scene.reserved(), scene.entries().len()), (vec!["10.0.0.1".to_owned()], 1), "{moment}");
        assert_eq!(add(&scene.pod("next", &node, &plain()).call), "10.0.0.2/24");
    }
}

#[test]
fn an_address_that_changes_hands_at_any_point_of_its_release_stays_with_its_new_holder() {
    for moment in [["GET", "/pods/old"], ["GET", "reservations/10.0.0.1"], ["PATCH", POOL], ["DELETE", "10.0.0.1"]] {
        let scene = Scene::new();
        let node = scene.node("a");
        let (old, new) = (scene.running("old", &node, &plain()), scene.pod("new", &node, &plain()));
        set_phase(&old.path, "Succeeded");
        let log = pass_with(&scene, &moment, || {
            old.call.del();
            assert_eq!(add(&new.call), "10.0.0.1/24");
        });
        assert_mentions(&log, &["its records changed", "0 released"]);
        assert_eq!(scene.reserved_for("10.0.0.1").as_deref(), Some("new"), "{moment:?}");
        assert_eq!(scene.entries()[&format!("{POOL}/1")], new.sandbox.name);
    }
}

#[test]
fn a_node_that_is_back_in_service_by_the_second_look_keeps_its_addresses() {
    let scene = Scene::new();
    let node = scene.node("a");
    scene.running("p", &node, &plain()).force_delete();
    taint_out_of_service(&node);
    let restore = || drop(API.must("PATCH", &node_path(&node), Some(&json!({"spec": {"taints": null}}))));
    assert_mentions(&pass_with(&scene, &["/pods/p"], restore), &["keeping 10.0.0.1", "0 released"]);
    assert_eq!(scene.reserved(), ["10.0.0.1"]);
}

#[test]
fn a_dead_nodes_late_del_never_touches_the_newer_holder() {
    for config in each_storage(ONE).into_iter().take(2) {
        let scene = Scene::new();
        let (a, b) = (scene.node("a"), scene.node("b"));
        let old = scene.running("db-0", &a, &config);
        old.force_delete();
        let new = scene.pod("db-0", &b, &config);
        let holder = format!("held by pod {}/db-0 on node {}", scene.namespace, a.name);
        assert_mentions(&new.call.must_fail("ADD").msg, &[&holder, "kubectl braid who"]);
        API.must("DELETE", &node_path(&a), None);
        scene.reconcile(&[]);
        assert_eq!(add(&new.call), "10.0.0.1/24");
        let before = scene.objects();
        // With its record, and then without.
        old.call.del();
        old.call.del();
        assert_eq!(scene.objects(), before);
    }
}

#[test]
fn a_sticky_address_outlives_its_pod_and_its_node_but_not_its_place_in_the_set() {
    let scene = Scene::new();
    let sets = format!("/apis/apps/v1/namespaces/{}/statefulsets", scene.namespace);
    let template =
        json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
    let set = json!({"metadata": {"name": "db"},
        "spec": {"replicas": 2, "selector": {"matchLabels": {"a": "b"}}, "template": template}});
    let set: Value = API.must("POST", &sets, Some(&set));
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "controller": true,
        "uid": set["metadata"]["uid"]});
    let (a, b, config) = (scene.node("a"), scene.node("b"), network(json!({"range": RANGE, "sticky": true})));
    let start = |name, node| {
        let pod = scene.pod(name, node, &config);
        API.must("PATCH", &pod.path, Some(&json!({"metadata": {"ownerReferences": [owner]}})));
        (add(&pod.call), pod)
    };
    for name in ["db-0", "db-1"] {
        start(name, &a).1.force_delete();
    }
    taint_out_of_service(&a);
    assert_mentions(&scene.reconcile(&[]), &["parked 10.0.0.1", "parked 10.0.0.2"]);
    assert_mentions(&scene.reconcile(&[]), &["2 held, 0 released, 0 repaired, 0 waiting"]);
    assert_eq!(add(&scene.pod("other", &b, &config).call), "10.0.0.3/24");
    assert_eq!(start("db-0", &b).0, "10.0.0.1/24");

    API.must("PATCH", &format!("{sets}/db"), Some(&json!({"spec": {"replicas": 1}})));
    assert_mentions(&scene.reconcile(&[]), &["released 10.0.0.2: it was sticky"]);
    assert_eq!((scene.reserved(), scene.entries().len()), (vec!["10.0.0.1".to_owned(), "10.0.0.3".to_owned()], 2));
}
