//! `pod`, `doctor` and `who` on running pods that lose an address, with the real daemons and a real DHCP server.
//!
//! The test stands in for Multus and the kubelet.

use braid_testkit::{wait_for, wait_until};
use serde_json::json;

use crate::allocator::{findings, report_running, run};
use crate::lan::{self, Lan};
use crate::scene::*;
use crate::server::{LONG_LEASE, LeaseTimes, Server};
use crate::site::*;

fn faults(scene: &Scene) -> String {
    findings(&run(scene, "doctor -o json"), &["broken-network", "expiring-lease"]).join("\n")
}

#[track_caller]
fn wait_for_state(scene: &Scene, pod: &str, state: &str) {
    wait_until(state, || run(scene, &format!("pod {pod} -o json")).json()["networks"][0]["state"] == state);
}

#[test]
fn a_pod_is_broken_for_as_long_as_its_lease_is_lost() {
    let (scene, lan) = (Scene::new(), Lan::on(API.host().sibling()));
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    let times = LeaseTimes { renew: 3, rebind: 5, ..LONG_LEASE };
    let mut server = Server::dnsmasq(&lan.far, times, &[]);
    let start_daemon = || lan.daemon(&["-resendmax=1s", &format!("-kubeconfig={}", API.kubeconfig().display())]);
    let mut daemon = start_daemon();
    scene.define(&lan::network(json!({})));
    let start_pod = |sandbox: &str| {
        let (uid, (sandbox, call)) = (scene.pod_object("web", &node), lan.pod(sandbox, json!({})));
        let call =
            call.args(&format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME=web;K8S_POD_UID={uid}"));
        let address = lan::address(&call.add());
        report_running(&scene, "web", &address);
        (sandbox, call, address)
    };
    let (sandbox, call, leased) = start_pod("first");
    run(&scene, &format!("who {leased}")).exits(0).says(&format!("Pod: {namespace}/web")).says("come from dhcp");
    run(&scene, "who net").exits(0).says(&format!("{leased} {namespace}/web {} {namespace}/net Reported", node.name));

    server.process.terminate();
    let expiring = wait_for("the warning", || Some(faults(&scene)).filter(|found| !found.is_empty()));
    assert_mentions(&expiring, &["may lose an address", "leave the pod running"]);
    assert!(!expiring.contains("delete"), "{expiring}");
    run(&scene, "pod web").exits(0).says("Attached").says(&format!("Warning: the lease of {leased}"));

    let serve = |address: &str| {
        let reservation = format!("--dhcp-host={},{address}", lan::mac(&sandbox));
        Server::dnsmasq(&lan.far, times, &["--dhcp-authoritative", &reservation])
    };
    let mut server = serve("192.0.2.50");
    wait_for_state(&scene, "web", "Broken");
    assert_eq!(sandbox.addresses("net1"), [""; 0]);
    run(&scene, "pod web").exits(1).says(&format!("Problem: the lease of {leased} on net1"));
    assert_mentions(&faults(&scene), &["is cut off", "Check the DHCP server", "has no controller"]);

    // Events expire. A daemon that starts repeats the loss at once, as a running one does from time to time.
    daemon.terminate();
    API.must("DELETE", &format!("/api/v1/namespaces/{namespace}/events"), None);
    let _daemon = start_daemon();
    wait_for_state(&scene, "web", "Broken");

    // The first remedy: a server that grants the address.
    server.process.terminate();
    let mut server = serve(&leased);
    wait_for_state(&scene, "web", "Attached");
    assert_eq!(sandbox.addresses("net1"), [format!("{leased}/24")]);
    wait_until("no finding", || faults(&scene).is_empty());

    // The second: another pod, which the first one's events do not concern.
    server.process.terminate();
    let _server = serve("192.0.2.50");
    wait_for_state(&scene, "web", "Broken");
    assert!(faults(&scene).ends_with(&format!("kubectl delete pod -n {namespace} web")));
    call.del();
    force_delete(&scene.pod_path("web"));
    let _second = start_pod("second");
    run(&scene, "pod web").exits(0).says("Attached");
    assert!(!faults(&scene).contains("cut off"));
}

#[test]
fn a_pod_whose_interface_whereabouts_took_down_is_broken() {
    let (scene, config) = (Scene::new(), network(json!({"range": "10.5.0.0/24"})));
    let (a, b) = (scene.node("a"), scene.node("b"));
    scene.define(&config);
    let start = |name: &str, node: &Node| {
        let pod = scene.pod(name, node, &config);
        let address = pod.attach().trim_end_matches("/24").to_owned();
        report_running(&scene, name, &address);
        (pod, address)
    };
    let (loser, address) = start("loser", &a);
    run(&scene, &format!("release --force {address}")).exits(0);
    let (_winner, reissued) = start("winner", &b);
    assert_eq!(reissued, address);

    let _agent = a.agent();
    wait_for_state(&scene, "loser", "Broken");
    assert_eq!(loser.interface(), (false, vec![]));
    run(&scene, "pod winner").exits(0).says("Attached");
    let all = || findings(&run(&scene, "doctor -o json"), &["broken-network", "duplicate"]);
    let delete = format!("kubectl delete pod -n {} loser", scene.namespace);
    assert!(matches!(&all()[..], [one, other] if one.ends_with(&delete) && other.ends_with(&delete)), "{:?}", all());
    loser.call.del();
    loser.force_delete();
    assert_ne!(start("loser", &a).1, address);
    assert_eq!(all(), [""; 0]);
}
