//! Addresses that an IPAMClaim holds. KubeVirt is a [stand-in](crate::vm).

use std::path::Path;
use std::process::Command;

use braid_testkit::{ApiServer, Daemon, Loss, in_parallel, project, tool, try_run, wait_until};
use serde_json::{Value, json};

use crate::scene::*;
use crate::site::*;
use crate::vm::{Vm, install_crd};

const FIRST: &str = "10.0.0.1";

fn dual_stack(storage: &str) -> Value {
    network(json!({"ipRanges": [{"range": RANGE}, {"range": "fd00::/64"}], "storage": storage}))
}

#[test]
fn both_addresses_last_through_migrations_and_a_stop_and_go_with_the_last_del_after_the_claim() {
    const BOTH: &str = "10.0.0.1/24 fd00::1/64";
    for config in ["auto", "per-address"].map(dual_stack) {
        let scene = Scene::new();
        let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
        let _agent = b.agent();
        let source = vm.pod("source", &b, &config);
        assert_eq!(add(&source.call), BOTH);
        assert_eq!(vm.status()["ips"], json!(["10.0.0.1/24", "fd00::1/64"]));
        assert_eq!(vm.condition(), "True SuccessfulAllocation");

        let failed = vm.migration_target("failed", &a, &config);
        assert_eq!(add(&failed.call), BOTH);
        failed.call.del();
        source.call.must("CHECK");
        let target = vm.migration_target("target", &a, &config);
        assert_eq!([add(&target.call), add(&target.call)], [BOTH; 2]);
        assert_eq!(
            (scene.attached("fd00--1"), text(&vm.status()["ownerPod"]["name"])),
            (vec!["source".into(), "target".into()], "target".into())
        );
        source.call.del();
        source.call.must_fail("CHECK");
        target.call.must("CHECK");
        target.call.del();

        assert_mentions(&scene.reconcile(&[]), &["2 held, 0 released"]);
        let stranger = scene.pod("stranger", &a, &config);
        assert_eq!(add(&stranger.call), "10.0.0.2/24 fd00::2/64");
        stranger.call.del();
        let restarted = vm.pod("restarted", &b, &config);
        assert_eq!(add(&restarted.call), BOTH);
        vm.delete_claim();
        assert_mentions(&scene.reconcile(&[]), &["2 held, 0 released"]);
        restarted.call.del();
        scene.assert_empty(&[&a, &b]);
    }
}

#[test]
fn a_claim_adds_two_requests_to_an_add_and_the_controller_frees_it_after_its_pods() {
    install_crd();
    let scene = Scene::new();
    let mut config = dual_stack("auto");
    config["ipam"]["network_name"] = scene.namespace.clone().into();
    config["ipam"]["ipRanges"] = json!([{"range": "10.71.0.0/24"}, {"range": "fd71::/64"}]);
    scene.define(&config);
    let (node, controller) = (scene.node("a"), scene.controller());
    for pool in ["10.71.0.0-24", "fd71---64"] {
        scene.wait_for_hint(&format!("{}-{pool}", scene.namespace), |hint| hint["mirrored"] == true);
    }
    let (relay, [running, stopped]) = (node.relay(), ["running", "stopped"].map(|name| Vm::new(&scene, name)));
    let _agent = node.agent();
    let ordinary = scene.running("ordinary", &node, &config);
    let pods = [running.pod("first", &node, &config), running.migration_target("second", &node, &config)];
    for (pod, verb) in pods.iter().zip(["POST", "PATCH"]) {
        relay.take_requests();
        pod.call.add();
        // The agent's audits only read, and may come at any time.
        let mut requests = relay.take_requests();
        requests.retain(|line| !line.starts_with("GET") || line.contains("ipamclaims"));
        let verbs = Vec::from_iter(requests.iter().map(|line| line.split(' ').next().unwrap()));
        assert_eq!(verbs, ["GET", verb, verb, "PATCH"], "{requests:?}");
    }
    let once = stopped.pod("once", &node, &config);
    once.call.add();
    once.call.del();
    ordinary.call.del();
    wait_until("the copies of both claims", || {
        let entries = scene.entries();
        entries.len() == 4 && entries.values().all(|id| id.starts_with("ipamclaim:"))
    });

    running.delete_claim();
    stopped.delete_claim();
    controller.wait_for_log("released fd71::3");
    controller.wait_for_log("released 10.71.0.3");
    assert_eq!(scene.reserved().len(), 2);
    pods.iter().for_each(|pod| pod.call.del());
    wait_until("the copies to go", || scene.entries().is_empty());
    scene.assert_empty(&[&node]);
}

#[test]
fn the_sweep_and_the_reconciler_remove_only_the_attachments_of_dead_sandboxes() {
    let (scene, config) = (Scene::new(), network(json!({"range": "10.72.0.0/24"})));
    let ([a, b], vm, address) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"), "10.72.0.1");
    scene.define(&config);
    let pods = [("source", &a), ("target", &b), ("lost", &b)].map(|(name, node)| {
        let pod = vm.pod(name, node, &config);
        assert_eq!(pod.attach(), "10.72.0.1/24");
        scene.set_status(name, address);
        pod
    });
    let [source, target, lost] = &pods;
    assert_mentions(&scene.reconcile(&[]), &["1 held, 0 released, 0 repaired, 0 waiting, 0 duplicated"]);
    lost.sandbox.destroy();
    lost.force_delete();
    vm.set_ips(&[]);
    scene.unreserve(address);
    let mut agents = [a.agent(), b.agent()];
    wait_until("the reservation and the status to be written again", || {
        scene.attached(address) == ["source", "target"] && vm.status()["ips"] == json!(["10.72.0.1/24"])
    });
    wait_until("the lost sandbox's record to go", || b.state_files().len() == 1);
    agents.iter_mut().for_each(|agent| _ = agent.terminate());
    assert_eq!([source.interface().0, target.interface().0], [true; 2]);
    assert!(
        scene.events().iter().all(|event| event.starts_with("lost IPAddressGarbageCollected")),
        "{:?}",
        scene.events()
    );

    // A pod that has the address without the claim is a duplicate.
    scene.pod_object("intruder", &a);
    set_phase(&scene.pod_path("intruder"), "Running");
    scene.set_status("intruder", address);
    set_phase(&source.path, "Succeeded");
    assert_mentions(&scene.reconcile(&[]), &["detached from 10.72.0.1: its pod has finished", "1 duplicated"]);
    assert_eq!(scene.attached(address), ["target"]);
    force_delete(&scene.pod_path("intruder"));

    vm.delete_claim();
    target.force_delete();
    assert_mentions(&scene.reconcile(&[]), &["may still run on node", "0 released"]);
    taint_out_of_service(&b);
    assert_mentions(&scene.reconcile(&[]), &["released 10.72.0.1: no pod has it"]);
    scene.assert_empty(&[]);
}

#[test]
fn a_node_that_lost_its_disk_detaches_its_own_dead_sandbox_and_no_other_nodes() {
    let (scene, config) = (Scene::new(), network(json!({"range": ONE})));
    let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
    let pods = [vm.pod("source", &a, &config), vm.pod("target", &b, &config)];
    for pod in &pods {
        pod.call.add();
        pod.sandbox.destroy();
    }
    b.host.sh(&format!("rm -r {STATE}"));
    // An ADD that finds its range full sweeps the node.
    let error = scene.pod("stranger", &b, &config).call.must_fail("ADD");
    assert_mentions(&error.msg, &["is held by IPAMClaim", "/db.lan"]);
    assert_eq!(scene.attached(FIRST), ["source"]);
}

#[test]
fn a_pod_waits_for_its_claim_and_two_first_adds_agree() {
    for range in [RANGE, ONE] {
        let (scene, config) = (Scene::new(), network(json!({"range": range})));
        let (nodes, vm) = (["a", "b"].map(|name| scene.node(name)), Vm::without_claim(&scene, "db"));
        let pods = [vm.pod("one", &nodes[0], &config), vm.pod("two", &nodes[1], &config)];
        if range == RANGE {
            let error = pods[0].call.must_fail("ADD");
            assert_eq!(error.code, 11);
            assert_mentions(&error.msg, &["IPAMClaim", "db.lan does not exist yet"]);
            scene.assert_empty(&[&nodes[0]]);
        }
        vm.create_claim();
        let addresses = in_parallel(&pods, 2, |pod| add(&pod.call));
        assert_eq!((&addresses[0], vm.status()["ips"].take()), (&addresses[1], json!([addresses[0]])));
        let reserved = scene.reserved();
        assert_eq!((reserved.len(), scene.entries().len()), (1, 1));
        assert_eq!(scene.attached(&reserved[0]), ["one", "two"]);
    }
}

#[test]
fn an_add_that_is_killed_before_it_writes_the_status_leaks_nothing() {
    let (scene, config) = (Scene::new(), plain());
    let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
    let (relay, killed) = (a.relay(), vm.pod("killed", &a, &config));
    relay.swallow("/status");
    let mut plugin = killed.call.spawn("ADD");
    wait_until("the status to be on its way", || relay.swallowed() > 0);
    plugin.kill().unwrap();
    plugin.wait().unwrap();
    assert_eq!((scene.attached(FIRST), vm.status()), (vec!["killed".to_owned()], Value::Null));

    let next = vm.pod("next", &b, &config);
    assert_eq!(add(&next.call), "10.0.0.2/24");
    // The sandbox's second try follows the status, and gives its first address up.
    a.point_at(ApiServer::URL, &a.token);
    assert_eq!(add(&killed.call), "10.0.0.2/24");
    assert_eq!((scene.reserved(), scene.entries().len()), (vec!["10.0.0.2".to_owned()], 1));
}

#[test]
fn a_connection_that_breaks_at_any_request_of_an_add_leaves_one_reservation() {
    let (scene, config) = (Scene::new(), plain());
    let node = scene.node("a");
    let relay = node.relay();
    for earlier in 0.. {
        let vm = Vm::new(&scene, &format!("vm{earlier}"));
        let pod = vm.pod(&format!("pod{earlier}"), &node, &config);
        relay.lose(earlier, Loss::Connection);
        let _first_try = pod.call.run("ADD");
        let has_struck = relay.has_struck();
        relay.lose(usize::MAX, Loss::Connection);
        assert_eq!(add(&pod.call), "10.0.0.1/24", "after {earlier} requests");
        assert_eq!((scene.reserved(), vm.status()["ips"].take()), (vec![FIRST.to_owned()], json!(["10.0.0.1/24"])));
        vm.delete_claim();
        pod.call.del();
        scene.assert_empty(&[&node]);
        if !has_struck {
            return assert!(earlier > 3);
        }
    }
}

#[test]
fn a_claim_made_again_is_another_and_its_restored_status_is_only_a_request() {
    let (scene, config) = (Scene::new(), plain());
    let (node, vm) = (scene.node("a"), Vm::new(&scene, "db"));
    let old = vm.pod("old", &node, &config);
    old.call.add();
    vm.delete_claim();
    vm.create_claim();
    let error = vm.migration_target("target", &node, &config).call.must_fail("ADD");
    assert_mentions(&error.msg, &["has no addresses", "restart the VM"]);

    vm.set_ips(&["10.0.0.1/24"]);
    let new = vm.pod("new", &node, &config);
    assert_mentions(&new.call.must_fail("ADD").msg, &["status.ips", "10.0.0.1 is held by IPAMClaim"]);
    assert_eq!((vm.condition(), vm.status()["ips"].take()), ("False IPAddressConflict".into(), json!(["10.0.0.1/24"])));
    assert_eq!(scene.attached(FIRST), ["old"]);
    old.call.del();
    assert_eq!((add(&new.call), vm.condition()), ("10.0.0.1/24".into(), "True SuccessfulAllocation".into()));

    // Nothing has freed the stopped VM's address when its claim comes back.
    new.call.del();
    vm.delete_claim();
    vm.create_claim();
    vm.set_ips(&["10.0.0.1/24", "nonsense", "192.0.2.1/24"]);
    assert_eq!(add(&vm.pod("newest", &node, &config).call), "10.0.0.1/24");
    assert_eq!((scene.attached(FIRST), vm.status()["ips"].take()), (vec!["newest".to_owned()], json!(["10.0.0.1/24"])));

    let late = Vm::new(&scene, "late");
    let full = network(json!({"ipRanges": [{"range": "fd00::/64"}, {"range": ONE}]}));
    late.pod("late", &node, &full).call.must_fail("ADD");
    assert_eq!((late.condition(), late.status()["ips"].take()), ("False SubnetExhausted".into(), json!([])));
    assert_eq!(scene.reserved(), [FIRST]);
}

#[test]
fn an_edit_of_the_network_keeps_a_valid_address_and_replaces_an_invalid_one_once_the_vm_has_stopped() {
    let scene = Scene::new();
    let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
    let run = |name: &str, ipam: Value| {
        let pod = vm.pod(name, &a, &network(ipam));
        let address = add(&pod.call);
        pod.call.del();
        format!("{address} {:?} {:?}", scene.reserved(), Vec::from_iter(scene.entries().into_keys()))
    };
    assert_eq!(run("first", json!({"range": RANGE})), r#"10.0.0.1/24 ["10.0.0.1"] ["10.0.0.0-24/1"]"#);
    assert_eq!(run("widened", json!({"range": "10.0.0.0/23"})), r#"10.0.0.1/23 ["10.0.0.1"] ["10.0.0.0-23/1"]"#);
    let named = json!({"range": "10.0.0.0/23", "network_name": "blue"});
    assert_eq!(run("named", named.clone()), r#"10.0.0.1/23 ["blue-10.0.0.1"] ["blue-10.0.0.0-23/1"]"#);

    let source = vm.pod("source", &a, &network(named));
    source.call.add();
    let moved = network(json!({"range": "10.0.8.0/24", "network_name": "blue"}));
    assert_mentions(
        &vm.migration_target("refused", &b, &moved).call.must_fail("ADD").msg,
        &["running pod with 10.0.0.1"],
    );
    let excluded = json!({"range": "10.0.0.0/23", "network_name": "blue", "exclude": ["10.0.0.1"]});
    let target = vm.migration_target("target", &b, &network(excluded.clone()));
    assert_eq!(add(&target.call), "10.0.0.1/23");
    [source, target].iter().for_each(|pod| pod.call.del());
    assert_eq!(run("excluded", excluded), r#"10.0.0.2/23 ["blue-10.0.0.2"] ["blue-10.0.0.0-23/2"]"#);
    assert_eq!(vm.status()["ips"], json!(["10.0.0.2/23"]));
}

#[test]
fn a_running_pod_takes_its_address_back_from_a_stopped_vms_record_and_yields_to_a_running_vm() {
    for vm_runs in [false, true] {
        let (scene, config) = (Scene::new(), network(json!({"range": ONE, "storage": "per-address"})));
        let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
        let ordinary = scene.pod("ordinary", &a, &config);
        ordinary.attach();
        ordinary
            .sandbox
            .sh("ip link add k6t-net1 type bridge; ip link add net1-nic up master k6t-net1 type veth peer peer2");
        scene.unreserve(FIRST);
        let launcher = vm.pod("launcher", &b, &config);
        launcher.attach();
        if !vm_runs {
            launcher.call.del();
        }
        let _agent = a.agent();
        if vm_runs {
            wait_until("the events", || scene.events().len() == 2);
            assert_mentions(&scene.events()[1], &["ordinary AddressLost", "/launcher"]);
            assert_eq!(scene.attached(FIRST), ["launcher"]);
        } else {
            wait_until("the takeover", || scene.reserved_for(FIRST).as_deref() == Some("ordinary"));
        }
        let guest_can_send = ordinary.sandbox.sh("ip link show up").contains("net1-nic@");
        assert_eq!([ordinary.interface().0, guest_can_send], [!vm_runs; 2]);
    }
}

#[test]
fn a_reference_that_cannot_be_honoured_is_refused_with_its_cause_and_leaves_nothing() {
    let (scene, elsewhere) = (Scene::new(), Scene::new());
    let (node, vm, other_tenant) = (scene.node("a"), Vm::new(&scene, "db"), Vm::new(&elsewhere, "theirs"));
    let with = |key: &str, value: Value| network(json!({"range": RANGE, key: value}));
    let pod = vm.pod("pod", &node, &plain());
    let reference = |name: &str| pod.call.clone().with("ipamClaim", json!({"name": name}));
    for (call, words) in [
        (
            vm.pod("sliced", &node, &with("node_slice_size", "/26".into())).call,
            ["ipam-claim-reference", "node_slice_size"],
        ),
        (
            vm.pod("bare", &node, &with("enable_overlapping_ranges", false.into())).call,
            ["ipam-claim-reference", "enable_overlapping_ranges"],
        ),
        (pod.call.clone().with("runtimeConfig", json!({"ips": ["10.0.0.9/24"]})), ["ipam-claim-reference", "\"ips\""]),
        (
            reference(&format!("../../{}/ipamclaims/{}", elsewhere.namespace, other_tenant.name)),
            ["is not the name", "namespace"],
        ),
        (reference(&other_tenant.name), ["theirs.lan", "does not exist"]),
        (vm.pod("db-0", &node, &with("by_ordinal", true.into())).call, ["ipam-claim-reference", "by_ordinal"]),
        (pod.call.clone().with("name", "other"), ["spec.network", "\"other\""]),
    ] {
        assert_mentions(&call.must_fail("ADD").msg, &words);
        call.del();
        scene.assert_empty(&[&node]);
    }
    pod.call.add();
    assert_mentions(&pod.call.clone().ifname("net2").must_fail("ADD").msg, &["interface net1", "a claim of its own"]);
    assert_eq!((scene.attached(FIRST), other_tenant.status()), (vec!["pod".to_owned()], Value::Null));
}

#[test]
fn under_upstreams_multus_the_plugin_reads_the_pods_item_if_the_network_has_opted_in() {
    let scene = Scene::new();
    let (node, vm) = (scene.node("a"), Vm::new(&scene, "db"));
    let call = |name: &str| scene.with_sandbox(name, &vm.pod_object(name, &node), &node, &plain()).call;
    let opted_in = |name: &str| call(name).with("allowPersistentIPs", true);
    assert_eq!([add(&opted_in("one")), add(&opted_in("two"))], ["10.0.0.1/24"; 2]);
    assert_eq!(add(&call("not-opted-in")), "10.0.0.2/24");
    assert_eq!(add(&opted_in("told-of-none").with("ipamClaim", json!({}))), "10.0.0.3/24");
}

#[test]
fn the_last_release_neither_drops_a_claim_nor_frees_its_address_nor_takes_its_pods_down() {
    let folder = try_run(Command::new(project().join("scripts/last-release.sh")).arg("--cached"), "").unwrap();
    let (old, scene) = (Path::new(folder.trim_end()).join("bin"), Scene::new());
    let (node, vm, config) = (scene.node("a"), Vm::new(&scene, "db"), plain());
    let start_old_agent = || {
        let mut command = node.host.command(old.join("ip-control-loop"));
        command.args(["-kubeconfig", KUBECONFIG, "-metrics-address="]);
        command.env("NODENAME", &node.name).env("CNI_CONF_DIR", "/etc/cni/net.d");
        let agent = Daemon::start(command);
        agent.wait_for_log("serving the plugin");
        agent
    };
    let mut agent = start_old_agent();
    let pods = ["source", "target", "failed"].map(|name| vm.pod(name, &node, &config));
    assert_eq!(pods.each_ref().map(Pod::attach), ["10.0.0.1/24"; 3]);
    let [source, target, failed] = &pods;
    failed.call.del();
    assert_eq!(scene.attached(FIRST), ["source", "target"]);

    // The repair of an ordinary pod's reservation shows that the agent has made an audit.
    let ordinary = scene.running("ordinary", &node, &config);
    agent.terminate();
    scene.unreserve("10.0.0.2");
    let mut agent = start_old_agent();
    wait_until("the audit", || scene.reservation("10.0.0.2").is_some());
    for pod in [source, &ordinary] {
        pod.call.clone().path(&[&old]).del();
        pod.force_delete();
    }
    let mut reconciler = API.host().command(old.join("ip-reconciler"));
    reconciler.env("WHEREABOUTS_NAMESPACE", &scene.namespace).arg("-kubeconfig").arg(scene.kubeconfig());
    assert_mentions(&run(reconciler).log, &["1 held, 0 released", "0 waiting"]);
    assert_eq!((scene.reserved(), target.interface().0, scene.events()), (vec![FIRST.to_owned()], true, vec![]));

    // The next upgrade removes the attachment that the old DEL left.
    agent.terminate();
    source.sandbox.destroy();
    target.call.del();
    vm.delete_claim();
    scene.pod("stranger", &node, &network(json!({"range": ONE}))).attach();
    assert_eq!(scene.reserved_for(FIRST).as_deref(), Some("stranger"));
}

#[test]
fn only_a_claims_first_addresses_are_probed_so_its_own_guest_is_no_conflict() {
    let scene = Scene::new();
    let (node, vm, parent) = (scene.node("a"), Vm::new(&scene, "db"), &scene.namespace);
    let foreign = node.host.sandbox("foreign");
    node.host.sh(&format!("ip link add {parent} up type veth peer lan0 netns foreign"));
    foreign.sh("ip link set lan0 up; ip address add 10.0.0.1/24 dev lan0");
    wait_until("a carrier", || foreign.ip("link show lan0")[0]["operstate"] == "UP");
    let ranges = json!([{"range": "10.9.0.0/24"}, {"range": RANGE}]);
    let mut config = network(json!({"ipRanges": ranges, "detect_conflicts": true}));
    (config["type"], config["master"]) = ("macvlan".into(), parent.as_str().into());
    let pods = [vm.pod("source", &node, &config), vm.migration_target("target", &node, &config)];
    assert_eq!(pods.each_ref().map(|pod| add(&pod.call)), ["10.9.0.1/24 10.0.0.2/24"; 2]);
    assert_eq!(scene.reserved(), [FIRST, "10.0.0.2", "10.9.0.1"]);
    assert_eq!([scene.attached(FIRST), scene.attached("10.0.0.2")], [vec![], vec!["source", "target"]]);

    // The guest answers for its own address, and a foreign host for the first of a range that is added.
    foreign.sh("ip address add 10.0.0.2/24 dev lan0; ip address add 10.8.0.1/24 dev lan0");
    pods.iter().for_each(|pod| pod.call.del());
    config["ipam"]["range"] = "10.8.0.0/24".into();
    let restarted = vm.pod("restarted", &node, &config);
    assert_eq!(add(&restarted.call), "10.8.0.2/24 10.9.0.1/24 10.0.0.2/24");
    restarted.call.del();

    foreign.sh("ip address add 10.0.0.77/24 dev lan0");
    vm.set_ips(&["10.8.0.2/24", "10.9.0.1/24", "10.0.0.77/24"]);
    let renumbered = vm.pod("renumbered", &node, &config);
    for _ in 0..2 {
        assert_mentions(&renumbered.call.must_fail("ADD").msg, &["must have 10.0.0.77"]);
    }
    assert_eq!((vm.condition(), scene.reservation("10.0.0.77")), ("False IPAddressConflict".into(), None));
}

#[test]
fn a_migration_may_bring_a_new_interface_but_not_replace_an_address_that_the_source_has_without_the_claim() {
    for had_address in [false, true] {
        let (scene, config) = (Scene::new(), plain());
        let ([a, b], vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
        if had_address {
            let earlier = vm.pod("earlier", &a, &config);
            earlier.call.add();
            earlier.call.del();
        }
        let [source, neighbour] =
            [("source", "db"), ("neighbour", "web")].map(|(name, of)| Vm::adopt(scene.running(name, &a, &config), of));
        let (target, reserved) = (Vm::adopt(vm.migration_target("target", &b, &config), "db"), scene.reserved());
        assert_mentions(&target.call.must_fail("ADD").msg, &["migration's source", "restart the VM"]);
        assert_eq!((scene.reserved(), scene.attached(FIRST)), (reserved, vec![]));

        // Now the source has only another interface.
        source.call.del();
        source.call.clone().ifname("net2").add();
        let address = add(&target.call);
        assert_eq!((address == "10.0.0.1/24", vm.status()["ips"].take()), (had_address, json!([address])));
        neighbour.call.must("CHECK");
    }
}

#[test]
fn a_repeated_add_after_an_edit_never_frees_the_address_that_the_pod_has() {
    let scene = Scene::new();
    let (node, vm) = (scene.node("a"), Vm::new(&scene, "db"));
    API.must("PATCH", &node_path(&node), Some(&json!({"metadata": {"labels": {"rack": "r"}}})));
    let rack = |range: &str, exclude: &[&str]| {
        network(json!({"ipRanges": [{"range": range, "exclude": exclude, "nodeSelector": {"rack": "r"}}]}))
    };
    let pod = vm.pod("pod", &node, &rack(RANGE, &[]));
    let edited = |mut config: Value| pod.call.clone().with("ipam", config["ipam"].take());
    assert_eq!([add(&pod.call), add(&edited(rack(RANGE, &[FIRST])))], ["10.0.0.1/24"; 2]);
    assert_mentions(&edited(rack("10.0.8.0/24", &[])).must_fail("ADD").msg, &["running pod with 10.0.0.1"]);
    assert_eq!((scene.attached(FIRST), vm.status()["ips"].take()), (vec!["pod".to_owned()], json!(["10.0.0.1/24"])));
    pod.call.del();
    assert_eq!(scene.reserved(), [FIRST]);
}

#[test]
fn a_vm_cannot_migrate_to_a_node_with_other_ranges_and_gets_a_new_address_when_it_starts_there() {
    let scene = Scene::new();
    let (nodes, vm) = (["a", "b"].map(|name| scene.node(name)), Vm::new(&scene, "db"));
    for node in &nodes {
        API.must("PATCH", &node_path(node), Some(&json!({"metadata": {"labels": {"rack": node.name}}})));
    }
    let range = |n: usize| json!({"range": format!("10.{n}.0.0/24"), "nodeSelector": {"rack": nodes[n].name}});
    let config = network(json!({"ipRanges": [range(0), range(1)]}));
    let source = vm.pod("source", &nodes[0], &config);
    source.call.add();
    assert_mentions(
        &vm.migration_target("target", &nodes[1], &config).call.must_fail("ADD").msg,
        &[FIRST, "on this node"],
    );
    assert_eq!(scene.reserved(), [FIRST]);
    source.call.del();
    assert_eq!(add(&vm.pod("restarted", &nodes[1], &config).call), "10.1.0.1/24");
    assert_eq!(scene.reserved(), ["10.1.0.1"]);
}

#[test]
fn the_chart_has_the_crd_only_when_asked_and_while_it_is_absent_or_its_own() {
    const CRD: &str = "ipamclaims.k8s.cni.cncf.io";
    install_crd();
    let has_crd = |flags: &[&str]| {
        let mut helm = API.host().command(tool("helm"));
        helm.env("KUBECONFIG", API.kubeconfig()).args(["template", "braid", "-n", "kube-system"]);
        try_run(helm.arg(project().join("charts/braid")).args(flags), "").unwrap().contains(&format!("name: {CRD}"))
    };
    let on_the_server = ["--set=whereabouts.ipamClaimCRD=true", "--dry-run=server"];
    assert_eq!([has_crd(&[]), has_crd(&on_the_server[..1]), has_crd(&on_the_server)], [false, true, false]);
    API.kubectl(&[
        "annotate",
        "crd",
        CRD,
        "meta.helm.sh/release-name=braid",
        "meta.helm.sh/release-namespace=kube-system",
    ]);
    API.kubectl(&["label", "crd", CRD, "app.kubernetes.io/managed-by=Helm"]);
    assert!(has_crd(&on_the_server));
}

#[test]
fn the_examples_network_gives_a_restarted_vm_its_address_on_a_bridge() {
    let (_, rest) = include_str!("../../examples/kubevirt-vm.yaml").split_once("config: |").unwrap();
    let config: Value = serde_json::from_str(rest.split_once("---").unwrap().0).unwrap();
    let scene = Scene::new();
    let (node, vm) = (scene.node("a"), Vm::new(&scene, "db"));
    API.must("PATCH", &vm.path(), Some(&json!({"spec": {"network": config["name"]}})));
    for name in ["first", "second"] {
        let pod = vm.pod(name, &node, &config);
        pod.call.add();
        assert_eq!(pod.sandbox.addresses("net1")[0], "192.168.63.10/24");
        pod.call.del();
        assert_eq!(scene.reserved(), ["192.168.63.10"]);
    }
}
