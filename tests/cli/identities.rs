//! Addresses that follow a virtual machine, a rack or a replica, and those that a foreign host has.
//!
//! The plugin is real. KubeVirt, Multus and the kubelet are stand-ins.

use braid_testkit::wait_until;
use serde_json::{Value, json};

use crate::allocator::{findings, redefine, report_running, run};
use crate::ranges::{holders, start};
use crate::scene::*;
use crate::site::*;
use crate::vm::Vm;

fn faults(scene: &Scene, checks: &[&str]) -> Vec<String> {
    findings(&run(scene, "doctor -o json"), checks)
}

/// The network `net` as a user would define it, for a plugin that the test calls with `config`.
fn on_a_link(config: &Value, master: &str) -> Value {
    json!({"cniVersion": "1.1.0", "name": "net", "type": "macvlan", "master": master, "ipam": config["ipam"]})
}

#[test]
fn an_ipam_claim_owns_its_address_through_a_migration_and_a_stop() {
    const ADDRESS: &str = "10.10.0.1";
    let (scene, config) = (Scene::new(), network(json!({"range": "10.10.0.0/24"})));
    let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::without_claim(&scene, "db"));
    let claim = format!("{}/db.lan", scene.namespace);
    let mut definition = on_a_link(&config, "eth10");
    scene.define(&definition);
    let source = vm.pod("source", &a, &config);
    run(&scene, "lint").exits(1).says(r#"set "allowPersistentIPs": true"#).says("1 finding in");
    definition["allowPersistentIPs"] = true.into();
    redefine(&scene, &definition);
    let missing = format!("IPAMClaim {claim} does not exist; create it");
    run(&scene, "lint").exits(1).says(&missing).says("1 finding in");
    run(&scene, "pod source").exits(1).says(&missing).says("net1,ipamclaim/db.lan Waiting");
    vm.create_claim();
    run(&scene, "lint").exits(0);

    let target = vm.migration_target("target", &b, &config);
    for (name, pod) in [("source", &source), ("target", &target)] {
        pod.call.add();
        scene.set_status(name, ADDRESS);
        let started = json!({"status": {"phase": "Running", "podIP": "10.42.0.5", "podIPs": [{"ip": "10.42.0.5"}]}});
        API.must("PATCH", &format!("{}/status", pod.path), Some(&started));
    }
    let of_addresses = || faults(&scene, &["duplicate", "unrecorded", "leak"]);
    let mut sharing = holders(&scene, ADDRESS);
    sharing.sort();
    assert_eq!(sharing, ["10.10.0.1 source InUse", "10.10.0.1 target InUse"]);
    run(&scene, &format!("who {ADDRESS}")).says(&format!("IPAMClaim: {claim}"));
    assert_eq!(of_addresses(), [""; 0]);
    let pool = run(&scene, "pools -o json").json()["items"][0].take();
    assert_eq!(json!([pool["used"], pool["ipamClaims"]]), json!([1, 1]));

    // A sandbox that is slow to go is no reason to take the address from the machine.
    target.call.del();
    [&source, &target].iter().for_each(|pod| pod.force_delete());
    assert_eq!(of_addresses(), [""; 0]);
    source.call.del();
    run(&scene, "who net").exits(0).says("Persistent").says(&format!("ipamclaim/{claim}"));
    assert_eq!(of_addresses(), [""; 0]);
    run(&scene, &format!("release {ADDRESS}")).exits(1).says(&format!("is held by IPAMClaim {claim}"));

    vm.delete_claim();
    let [leak] = <[String; 1]>::try_from(of_addresses()).unwrap();
    run(&scene, leak.rsplit_once("| kubectl braid ").unwrap().1).exits(0).says("Released");
    assert_eq!(scene.reserved(), [""; 0]);
}

#[test]
fn an_address_that_is_set_aside_names_its_host_and_is_a_finding_until_it_is_excluded() {
    const MAC: &str = "02:00:00:00:00:ee";
    let scene = Scene::new();
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    let foreign = node.host.sandbox("foreign");
    node.host.sh(&format!("ip link add {namespace} up type veth peer lan0 address {MAC} netns foreign"));
    foreign.sh("ip link set lan0 up; ip address add 10.11.0.1/24 dev lan0");
    wait_until("a carrier", || foreign.ip("link show lan0")[0]["operstate"] == "UP");
    let mut config = on_a_link(&network(json!({"range": "10.11.0.0/24", "detect_conflicts": true})), namespace);
    scene.define(&config);
    let (_pod, address) = start(&scene, "web", &node, &config);
    assert_ne!(address, "10.11.0.1");

    run(&scene, "who 10.11.0.1").exits(0).says(&format!("host {MAC} answered for it"));
    run(&scene, "who net").says("SetAside").says(&format!("host/{MAC}"));
    assert_eq!(run(&scene, "pools -o json").json()["items"][0]["setAside"], 1);
    let [found] = <[String; 1]>::try_from(faults(&scene, &["foreign-host", "leak"])).unwrap();
    assert_mentions(&found, &[MAC, "\"exclude\"", &format!("kubectl edit net-attach-def -n {namespace} net")]);
    config["ipam"]["exclude"] = json!(["10.11.0.1"]);
    redefine(&scene, &config);
    assert_eq!(faults(&scene, &["foreign-host", "leak"]), [""; 0]);
    run(&scene, "release 10.11.0.1").exits(0).says(&format!("Released 10.11.0.1 from host {MAC}."));
}

#[test]
fn doctor_finds_a_node_with_no_range_and_a_pod_whose_node_has_left_its_own() {
    let scene = Scene::new();
    let rack = |subnet: &str, name: &str| json!({"range": subnet, "nodeSelector": {"rack": name}});
    let config = network(json!({"ipRanges": [rack("10.12.0.0/24", "a"), rack("10.12.1.0/24", "b")]}));
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    scene.define(&config);
    let label =
        |rack: &str| API.must("PATCH", &node_path(&node), Some(&json!({"metadata": {"labels": {"rack": rack}}})));
    // The other tests' nodes have no rack.
    let about_the_node = || {
        let all = faults(&scene, &["node-range"]).into_iter();
        all.filter(|found| found.contains(&node.name)).collect::<Vec<_>>().join("\n")
    };
    assert_mentions(&about_the_node(), &[&format!("no range of network {namespace}/net applies"), "such as rack=a"]);
    label("a");
    let (pod, _) = start(&scene, "web", &node, &config);
    assert_eq!(about_the_node(), "");
    run(&scene, "pools").says(&format!("10.12.0.0/24 on rack=a {namespace}/net 1 253")).says("10.12.1.0/24 on rack=b");

    label("b");
    assert_mentions(&about_the_node(), &["/web has 10.12.0.1", "no longer has the labels rack=a"]);
    label("a");
    assert_eq!(about_the_node(), "");
    label("b");
    pod.call.del();
    pod.force_delete();
    assert_eq!(start(&scene, "web", &node, &config).1, "10.12.1.1");
    assert_eq!(about_the_node(), "");
}

#[test]
fn a_range_by_ordinal_may_be_full_and_a_pod_with_no_ordinal_is_told_so() {
    let (scene, config) = (Scene::new(), network(json!({"range": "10.13.0.1-10.13.0.2/24", "by_ordinal": true})));
    let node = scene.node("a");
    scene.define(&on_a_link(&config, "eth13"));
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true});
    let _replicas = ["db-0", "db-1"].map(|name| {
        let pod = scene.pod(name, &node, &config);
        API.must("PATCH", &pod.path, Some(&json!({"metadata": {"ownerReferences": [owner]}})));
        report_running(&scene, name, add(&pod.call).trim_end_matches("/24"));
        pod
    });
    run(&scene, "pools").says("100%");
    assert!(!run(&scene, "status").says("100%").out.contains("no address is free"));
    assert_eq!(faults(&scene, &["nearly-full"]), [""; 0]);
    run(&scene, "lint").exits(0);

    API.create_pod(&scene.namespace, "web-0", &node.name, &json!({"k8s.v1.cni.cncf.io/networks": "net"}));
    for command in ["lint", "pod web-0"] {
        run(&scene, command).exits(1).says("needs a StatefulSet's replica");
    }
}
