//! Records that name no node: upstream's, and those of networks with no reservations.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::wait_until;
use serde_json::{Value, json};

use crate::gate::pass_with;
use crate::scene::*;
use crate::silence::Silence;
use crate::site::*;

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

#[test]
fn a_record_with_no_pod_goes_after_the_grace_period_whole_or_in_part() {
    let (scene, _none) = (Scene::new(), Silence::none());
    let node = scene.node("a");
    scene.pod_object("pending", &node);
    let entries = json!({"1": scene.entry("a", "gone"), "2": scene.entry("b", "entry-only"),
        "4": scene.entry("c", "pending"), "5": {"id": "d", "podref": ""}, "6": scene.entry("", "no-id"),
        "7": scene.entry("e", "../../nodes?x"), "x": scene.entry("f", "no-offset")});
    scene.seed_pool(POOL, RANGE, entries);
    scene.seed_pool(
        "blue-fd00---64",
        "fd00::/64",
        json!({"1": scene.entry("g", "six"), "2": scene.entry("h", "pending")}),
    );
    scene.seed_pool("10.1.0.0-24", "10.1.0.8/24", json!({"1": scene.entry("i", "unmasked")}));
    for (name, pod) in [
        ("10.0.0.1", "gone"),
        ("10.0.0.3", "reservation-only"),
        ("10.0.0.4", "pending"),
        ("10.1.0.9", "unmasked"),
        ("blue-fd00--1", "six"),
        ("blue-fd00--2", "pending"),
        ("notes", "gone"),
    ] {
        scene.reserve(name, pod);
    }
    assert_mentions(&scene.reconcile(&[]), &["10 held, 0 released, 0 repaired, 7 waiting"]);
    assert_eq!(scene.notes().len(), 7);
    scene.date_notes("2999-01-01T00:00:00Z");
    let before = scene.objects();
    scene.reconcile(&[]);
    assert_eq!(scene.objects(), before, "a pass that has nothing new to say writes nothing");

    scene.date_notes(LONG_AGO);
    assert_mentions(&scene.reconcile(&[]), &["released 10.1.0.9: no pod has had it for 3 minutes", "7 released"]);
    assert_eq!(scene.reserved(), ["10.0.0.4", "blue-fd00--2", "notes"]);
    assert_eq!(scene.entries().into_values().collect::<String>(), "cdfh");
    assert_eq!(scene.notes(), []);
}

#[test]
fn a_pod_that_appears_ends_the_grace_period_even_during_the_pass_that_would_free_it() {
    let scene = Scene::new();
    let node = scene.node("a");
    scene.seed_pool(POOL, RANGE, json!({"1": scene.entry("a", "db-0")}));
    scene.reserve("10.0.0.1", "db-0");
    scene.reserve("10.0.0.2", "db-1");
    scene.reconcile(&[]);
    scene.date_notes(LONG_AGO);
    scene.pod_object("db-1", &node);
    pass_with(&scene, &["/api/v1/nodes?"], || drop(scene.pod_object("db-0", &node)));
    assert_eq!((scene.reserved().len(), scene.entries().len(), scene.notes()), (2, 1, vec![]));
}

#[test]
fn a_namesake_keeps_only_what_its_status_allows_and_a_finished_pod_nothing() {
    let scene = Scene::new();
    let node = scene.node("a");
    let pods = [("1", "db-0"), ("2", "db-0"), ("3", "job"), ("4", "no-status")];
    scene.seed_pool(POOL, RANGE, pods.iter().map(|(key, pod)| (*key, scene.entry(key, pod))).collect());
    pods.iter().for_each(|(key, pod)| scene.reserve(&format!("10.0.0.{key}"), pod));
    for (name, phase) in [("db-0", "Running"), ("job", "Succeeded"), ("no-status", "Running")] {
        scene.pod_object(name, &node);
        set_phase(&scene.pod_path(name), phase);
    }
    scene.set_status("db-0", "10.0.0.2");
    scene.reconcile(&[]);
    assert_eq!(scene.reserved(), ["10.0.0.1", "10.0.0.2", "10.0.0.4"]);
    scene.date_notes(LONG_AGO);
    scene.reconcile(&[]);
    assert_eq!(scene.reserved(), ["10.0.0.2", "10.0.0.4"]);
    assert_eq!(scene.entries().into_values().collect::<String>(), "24");
}

#[test]
fn a_pod_that_inherited_an_address_from_upstream_keeps_it_when_the_marked_node_dies() {
    let scene = Scene::new();
    let (a, b) = (scene.node("a"), scene.node("b"));
    scene.running("db-0", &a, &plain()).force_delete();
    scene.pod_object("db-0", &b);
    scene.seed_pool(POOL, RANGE, json!({"1": scene.entry("heir", "db-0")}));
    taint_out_of_service(&a);
    scene.reconcile(&[]);
    assert_eq!(scene.reservation("10.0.0.1").unwrap()["spec"]["containerid"], "heir");
    assert_mentions(&scene.reconcile(&[]), &["1 held, 0 released, 0 repaired, 0 waiting"]);
    assert_eq!(scene.entries().into_values().collect::<String>(), "heir");
}

#[test]
fn the_agent_vouches_for_an_entry_whose_pod_is_gone_and_whose_sandbox_runs() {
    let (scene, _none) = (Scene::new(), Silence::none());
    let (node, [.., config]) = (scene.node("a"), each_storage(RANGE));
    scene.running("p", &node, &config).force_delete();
    scene.reconcile(&[]);
    scene.date_notes(LONG_AGO);
    assert_eq!(scene.notes().len(), 1);
    let _agent = node.agent();
    wait_until("the note to go", || scene.notes().is_empty());
    assert_mentions(&scene.reconcile(&[]), &["1 held, 0 released"]);
}

#[test]
fn an_entry_with_no_reservation_is_kept_while_a_node_cannot_vouch_for_it() {
    let scene = Scene::new();
    let (node, [.., config]) = (scene.node("a"), each_storage(RANGE));
    scene.running("p", &node, &config).force_delete();
    let pass = || {
        let _none = Silence::none();
        scene.reconcile(&[])
    };
    pass();
    scene.date_notes(LONG_AGO);
    let silence = Silence::of(&node);
    silence.end();
    assert_mentions(&scene.reconcile(&[]), &["1 held, 0 released", "waits 3 minutes"]);
    drop(silence);

    let silence = Silence::of(&node);
    assert_mentions(
        &scene.reconcile(&[]),
        &["1 held, 0 released", &format!("unreachable node, such as {}", node.name)],
    );
    drop(silence);
    assert_mentions(&pass(), &["1 held, 0 released"]);

    scene.date_notes(LONG_AGO);
    let _silence = Silence::of(&node);
    taint_out_of_service(&node);
    assert_mentions(&scene.reconcile(&[]), &["1 held, 1 released"]);
}

#[test]
fn the_end_of_a_namesake_does_not_free_the_entry_of_a_pod_that_was_deleted_by_force() {
    let (scene, _none) = (Scene::new(), Silence::none());
    let (alive, dead, [.., config]) = (scene.node("a"), scene.node("b"), each_storage(RANGE));
    for name in ["evicted", "finished"] {
        scene.running(name, &alive, &config).force_delete();
        scene.pod_object(name, &dead);
    }
    API.must("DELETE", &scene.pod_path("evicted"), None);
    set_phase(&scene.pod_path("finished"), "Succeeded");
    taint_out_of_service(&dead);
    assert_mentions(&scene.reconcile(&[]), &["2 held, 0 released, 0 repaired, 2 waiting"]);
    // No agent confirms them here.
    scene.date_notes(LONG_AGO);
    assert_mentions(&scene.reconcile(&[]), &["2 held, 2 released"]);
}

/// A running pod as upstream's Multus leaves it on the node: an interface, and libcni's cached result.
fn upstreams_pod(scene: &Scene, node: &Node, name: &str, address: &str, config: &Value) -> Pod {
    let uid = scene.pod_object(name, node);
    let pod = scene.with_sandbox(name, &uid, node, config);
    pod.plug(address);
    let id = &pod.sandbox.name;
    let cached = json!({"kind": "cniCacheV1", "containerId": id, "config": BASE64.encode(config.to_string()),
        "ifName": "net1", "networkName": "net", "netns": pod.sandbox.netns(),
        "cniArgs": [["K8S_POD_NAMESPACE", scene.namespace], ["K8S_POD_NAME", name], ["K8S_POD_UID", uid]],
        "result": {"cniVersion": "1.1.0", "ips": [{"address": address}]}});
    node.host.write(&format!("/var/lib/cni/multus/results/net-{id}-net1"), cached.to_string());
    pod
}

#[test]
fn the_agent_adopts_its_nodes_live_sandboxes_completes_their_records_and_later_frees_them() {
    let scene = Scene::new();
    let node = scene.node("a");
    let names = ["whole", "entry-only", "reservation-only", "unrecorded", "dead"];
    let pods: Vec<_> = (1..)
        .zip(names)
        .map(|(n, name)| upstreams_pod(&scene, &node, name, &format!("10.0.0.{n}/24"), &plain()))
        .collect();
    let entry = |n: usize| scene.entry(&pods[n].sandbox.name, names[n]);
    scene.seed_pool(
        POOL,
        RANGE,
        json!({"1": entry(0), "2": entry(1), "5": entry(4), "6": scene.entry("x", "elsewhere")}),
    );
    for (name, pod) in
        [("10.0.0.1", "whole"), ("10.0.0.3", "reservation-only"), ("10.0.0.5", "dead"), ("10.0.0.6", "elsewhere")]
    {
        scene.reserve(name, pod);
    }
    pods[4].sandbox.destroy();

    let agent = node.agent();
    wait_until("four adoptions", || agent.log().matches("adopted 10.0.0.").count() == 4);
    let has_owner =
        |name: &&String| !scene.reservation(name).unwrap()["metadata"]["labels"]["whereabouts.braid/node"].is_null();
    assert_eq!(
        scene.reserved().iter().filter(has_owner).collect::<Vec<_>>(),
        ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]
    );
    assert_eq!(scene.entries().len(), 6);

    pods[0].force_delete();
    assert_mentions(&scene.reconcile(&[]), &["keeping 10.0.0.1: its pod is gone, but its sandbox may still run"]);
    pods[1].call.del();
    pods[..4].iter().for_each(|pod| pod.sandbox.destroy());
    wait_until("the sweep", || node.state_files().is_empty());
    assert_eq!((scene.reserved(), scene.entries().len()), (vec!["10.0.0.5".to_owned(), "10.0.0.6".to_owned()], 2));
}

#[test]
fn a_duplicate_from_upstreams_time_is_reported_on_both_pods_and_no_interface_is_touched() {
    let scene = Scene::new();
    let node = scene.node("a");
    let ours = upstreams_pod(&scene, &node, "ours", "10.0.0.1/24", &plain());
    scene.running("theirs", &scene.node("b"), &plain());
    let before = scene.objects();
    let _agent = node.agent();
    wait_until("both events", || scene.events().len() == 2);
    assert_mentions(&scene.events()[0], &["ours DuplicateAddress: 10.0.0.1", "/theirs"]);
    assert_mentions(&scene.events()[1], &["theirs DuplicateAddress: 10.0.0.1", "/ours"]);
    assert_eq!((ours.interface(), scene.objects()), ((true, vec!["10.0.0.1/24".to_owned()]), before));
}

#[test]
fn a_sandbox_whose_record_was_lost_is_adopted_as_an_attachment_of_its_ipam_claim() {
    let scene = Scene::new();
    let (node, vm) = (scene.node("a"), crate::vm::Vm::new(&scene, "db"));
    let pod = upstreams_pod(&scene, &node, "launcher", "10.0.0.1/24", &plain());
    pod.call.clone().with("ipamClaim", json!({"name": vm.name})).add();
    node.host.sh(&format!("rm -r {STATE}"));
    let agent = node.agent();
    agent.wait_for_log("adopted 10.0.0.1");
    pod.call.del();
    assert_eq!(
        (scene.reserved(), scene.attached("10.0.0.1"), scene.events()),
        (vec!["10.0.0.1".to_owned()], vec![], vec![])
    );
}
