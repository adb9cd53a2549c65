//! `pod`, `doctor` and `status` agree on a pod that runs with a fault.
//!
//! The test stands in for the daemons, with the events that they raise, and for the kubelet.

use serde_json::json;

use crate::allocator::{findings, report_running, run};
use crate::scene::*;
use crate::site::*;

#[test]
fn no_command_calls_a_pod_well_while_its_node_has_said_otherwise() {
    let scene = Scene::new();
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    scene.define(&json!({"cniVersion": "1.1.0", "type": "macvlan", "master": "eth22", "ipam": {"type": "dhcp"}}));
    let uid = scene.pod_object("web", &node);
    report_running(&scene, "web", "10.22.0.5");
    let mut count = 0;
    let mut raise = |kind: &str, reason: &str, message: &str| {
        count += 1;
        let event = json!({"metadata": {"name": format!("web.{count}")}, "type": kind, "reason": reason, "message": message,
            "involvedObject": {"kind": "Pod", "namespace": namespace, "name": "web", "uid": uid}});
        API.must("POST", &format!("/api/v1/namespaces/{namespace}/events"), Some(&event));
    };
    let kubectl = |words: &str| API.kubectl(&Vec::from_iter(words.split(' ').chain(["-n", namespace.as_str()])));
    kubectl("create role tenant --verb=list --resource=pods,events,network-attachment-definitions.k8s.cni.cncf.io");
    kubectl("create rolebinding tenant --role=tenant --user=lodger");
    braid_testkit::wait_until("the tenant's rights", || run(&scene, "status --as lodger").status == 0);
    let all_say = |state: &str| {
        let is_well = state == "Attached";
        run(&scene, "pod web").exits((!is_well).into()).says(state);
        run(&scene, "status --as lodger").exits((!is_well).into());
        assert_eq!(run(&scene, "status").out.contains(&format!("{namespace}/web")), !is_well);
    };
    let degraded = || findings(&run(&scene, "doctor -o json"), &["degraded-network"]).join("\n");

    raise("Warning", "DHCPLeaseLost", "the lease of 10.22.0.5 on net1 (network net) expired");
    all_say("Broken");
    raise("Normal", "DHCPLeaseRenewed", "the lease of 10.22.0.5 on net1 (network net) is granted again");
    raise("Warning", "InterfaceBroken", "nodeAccess on net1 of network net is not restored: no route");
    all_say("Degraded");
    let found = degraded();
    assert!(found.contains("no route") && !found.contains("delete"), "{found}");
    raise("Normal", "NodeAccessRestored", "nodeAccess on net1 of network net is restored");

    scene.pod_object("twin", &node);
    report_running(&scene, "twin", "10.22.0.5");
    raise(
        "Warning",
        "DuplicateAddress",
        &format!("10.22.0.5 is also in use by pod {namespace}/twin on node a; delete that pod"),
    );
    all_say("Degraded");
    force_delete(&scene.pod_path("twin"));
    all_say("Attached");

    raise("Warning", "DHCPAddressConflict", "10.22.0.5 on net1 (network net) is also used by 02:00:00:00:00:ee");
    assert_mentions(&degraded(), &["02:00:00:00:00:ee", "Move the other host"]);

    // After a reboot, network-status is still there.
    let rebooted = json!({"status": {"podIP": null, "podIPs": null}});
    API.must("PATCH", &format!("{}/status", scene.pod_path("web")), Some(&rebooted));
    raise("Warning", "FailedCreatePodSandBox", "master \"eth22\" does not exist");
    all_say("Waiting");
}
