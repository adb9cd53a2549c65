//! Partial records and duplicates.

use serde_json::{Value, json};

use crate::gate::pass_with;
use crate::scene::*;
use crate::site::*;

/// A scene whose defined network, `10.N.0.0/24`, has a running pod that lacks the record `lost`.
fn lacking(n: u8, lost: &str) -> (Scene, Node, Pod, Value) {
    let (scene, range) = (Scene::new(), format!("10.{n}.0.0/24"));
    let (node, config) = (scene.node("a"), network(json!({"range": range})));
    scene.define(&config);
    let pod = scene.running("p", &node, &config);
    match lost {
        "reservation" => scene.unreserve(&format!("10.{n}.0.1")),
        _ => scene.seed_pool(&format!("10.{n}.0.0-24"), &range, json!({"1": null})),
    }
    (scene, node, pod, config)
}

#[test]
fn a_running_pods_missing_record_is_written_and_its_del_still_removes_both() {
    for lost in ["reservation", "entry"] {
        let (scene, node, pod, _) = lacking(20, lost);
        assert_mentions(&scene.reconcile(&[]), &["repaired 10.20.0.1", lost, "1 repaired"]);
        assert_eq!(scene.reserved_for("10.20.0.1").as_deref(), Some("p"));
        assert_eq!(scene.entries()["10.20.0.0-24/1"], pod.sandbox.name);
        assert_mentions(&scene.reconcile(&[]), &["1 held, 0 released, 0 repaired"]);
        pod.call.del();
        scene.assert_empty(&[&node]);
    }
}

#[test]
fn a_finished_pods_remaining_record_is_removed() {
    for lost in ["reservation", "entry"] {
        let (scene, _, pod, _) = lacking(21, lost);
        // A reservation names its pod. Only the status ties a lone entry to it.
        if lost == "reservation" {
            scene.set_status("p", "10.21.0.1");
        }
        set_phase(&pod.path, "Failed");
        scene.reconcile(&[]);
        scene.assert_empty(&[]);
    }
}

#[test]
fn a_repair_that_races_with_del_leaves_nothing() {
    for (lost, moment) in
        [("reservation", "POST"), ("reservation", "PATCH"), ("entry", "PATCH"), ("entry", "reservations/")]
    {
        let (scene, node, pod, _) = lacking(22, lost);
        let verb = if moment.ends_with('/') { "PATCH" } else { moment };
        assert_mentions(&pass_with(&scene, &[verb, moment], || pod.call.del()), &["0 repaired"]);
        scene.assert_empty(&[&node]);
    }
}

#[test]
fn a_storage_that_has_one_record_by_design_is_not_repaired_and_pools_with_no_reservations_may_overlap() {
    let scene = Scene::new();
    let (node, [_, per_address, pool_only]) = (scene.node("a"), each_storage("10.23.0.0/24"));
    let [.., wider] = each_storage("10.23.0.0/16");
    scene.define(&pool_only);
    scene.running("entry-only", &node, &pool_only);
    scene.running("same-address", &node, &wider);
    scene.running("reservation-only", &node, &per_address);
    scene.set_status("entry-only", "10.23.0.1");
    assert_mentions(&scene.reconcile(&[]), &["3 held, 0 released, 0 repaired, 0 waiting, 0 duplicated"]);
}

#[test]
fn a_one_address_range_with_upstreams_entry_and_no_reservation_serves_the_recreated_pod() {
    let scene = Scene::new();
    let (node, config) = (scene.node("a"), network(json!({"range": ONE})));
    scene.seed_pool(POOL, RANGE, json!({"1": scene.entry("before-the-upgrade", "app")}));
    assert_mentions(
        &scene.pod("other", &node, &config).call.must_fail("ADD").msg,
        &["10.0.0.1 is held by pod", "/app"],
    );
    assert_eq!(add(&scene.pod("app", &node, &config).call), "10.0.0.1/24");
    assert_eq!(scene.reserved_for("10.0.0.1").as_deref(), Some("app"));
}

#[test]
fn two_running_pods_with_one_address_each_get_an_event() {
    let (scene, node, _pod, config) = lacking(24, "entry");
    scene.unreserve("10.24.0.1");
    scene.running("q", &scene.node("b"), &config);
    scene.set_status("q", "10.24.0.1");
    assert_mentions(&scene.reconcile(&[]), &["0 duplicated"]);
    scene.set_status("p", "10.24.0.1");
    assert_mentions(&scene.reconcile(&[]), &["10.24.0.1 is in use by more than one pod", "1 duplicated"]);
    assert_mentions(&Scene::new().reconcile(&[]), &["0 held", "0 duplicated"]);
    let events = scene.events();
    assert_eq!(events.len(), 2);
    assert_mentions(&events[0], &["p DuplicateAddress: 10.24.0.1", "/q", "delete this pod"]);
    assert_mentions(&events[1], &["q DuplicateAddress: 10.24.0.1", "/p", &node.name, "delete that pod"]);
}

#[test]
fn an_entry_and_a_reservation_of_two_running_pods_are_a_duplicate_and_both_stay() {
    let (scene, _node, _pod, _) = lacking(25, "reservation");
    scene.pod_object("q", &scene.node("b"));
    set_phase(&scene.pod_path("q"), "Running");
    scene.reserve("10.25.0.1", "q");
    let before = scene.objects();
    assert_mentions(&scene.reconcile(&[]), &["2 held, 0 released, 0 repaired, 0 waiting, 1 duplicated"]);
    assert_eq!((scene.events().len(), scene.objects()), (2, before));
}
