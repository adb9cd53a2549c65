//! What a network needs of its pods: a request for its device, and a MAC of their own.

use serde_json::{Value, json};

use crate::allocator::{findings, report_running, run};
use crate::scene::*;
use crate::site::*;

const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";

fn create_pod(scene: &Scene, name: &str, mut metadata: Value, limits: &Value) {
    metadata["name"] = name.into();
    let spec =
        json!({"nodeName": name, "containers": [{"name": "c", "image": "none", "resources": {"limits": limits}}]});
    let pods = format!("/api/v1/namespaces/{}/pods", scene.namespace);
    API.must("POST", &pods, Some(&json!({"metadata": metadata, "spec": spec})));
}

#[test]
fn lint_and_pod_name_the_request_that_a_pod_lacks() {
    let scene = Scene::new();
    scene.define(&json!({"type": "sriov", "capabilities": {"deviceID": true}}));
    let path = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions/net", scene.namespace);
    let annotations = json!({"k8s.v1.cni.cncf.io/resourceName": "example.com/vf"});
    API.must("PATCH", &path, Some(&json!({"metadata": {"annotations": annotations}})));
    let asking = json!({"annotations": {NETWORKS: "net,net"}});
    create_pod(&scene, "web", asking.clone(), &json!({"example.com/vf": 1}));
    let remedy = r#"requests 1 of the 2 that its networks need; set "example.com/vf": 2 in a container's"#;
    run(&scene, "lint").exits(1).says(remedy);
    run(&scene, "pod web").exits(1).says("Problem: network").says(remedy);

    force_delete(&scene.pod_path("web"));
    create_pod(&scene, "web", asking, &json!({"example.com/vf": 2}));
    run(&scene, "lint").exits(0);
    assert_eq!(run(&scene, "pod web -o json").json()["problem"], Value::Null);

    let naming = json!({"annotations": {NETWORKS: r#"[{"name": "net", "deviceID": "0000:01:00.1"}]"#}});
    create_pod(&scene, "db", naming, &json!({}));
    run(&scene, "lint").exits(0);
}

#[test]
fn a_pod_with_a_claim_needs_no_request_and_its_drivers_failure_is_shown() {
    let scene = Scene::new();
    scene.define(&json!({"type": "sriov"}));
    let path = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions/net", scene.namespace);
    let annotations = json!({"k8s.v1.cni.cncf.io/resourceName": "example.com/vf"});
    API.must("PATCH", &path, Some(&json!({"metadata": {"annotations": annotations}})));
    let spec = json!({"nodeName": "a", "containers": [{"name": "c", "image": "none"}],
        "resourceClaims": [{"name": "vf", "resourceClaimName": "vf"}]});
    let pod = json!({"metadata": {"name": "web", "annotations": {NETWORKS: "net"}}, "spec": spec});
    let pod = API.must("POST", &format!("/api/v1/namespaces/{}/pods", scene.namespace), Some(&pod));
    run(&scene, "lint").exits(0);
    assert_eq!(run(&scene, "pod web -o json").json()["problem"], Value::Null);

    // What the kubelet would report.
    let message = "Failed to prepare dynamic resources: the driver is not registered";
    let event = json!({"metadata": {"name": "web"}, "type": "Warning", "reason": "FailedPrepareDynamicResources",
        "message": message, "source": {"component": "kubelet"},
        "involvedObject": {"kind": "Pod", "namespace": scene.namespace, "name": "web", "uid": pod["metadata"]["uid"]}});
    API.must("POST", &format!("/api/v1/namespaces/{}/events", scene.namespace), Some(&event));
    run(&scene, "pod web").exits(1).says(message);
    run(&scene, "doctor").exits(1).says(&format!("cannot start: {message}"));
}

#[test]
fn one_mac_on_two_pods_is_a_finding_unless_they_run_one_virtual_machine() {
    const MAC: &str = "02:00:00:00:00:07";
    let scene = Scene::new();
    scene.define(&json!({"type": "macvlan", "master": "eth9"}));
    let start = |name: &str, machine: Option<&str>, mac: &str| {
        let owner = |uid| json!([{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": uid, "uid": uid, "controller": true}]);
        let annotations = machine.map(|name| json!({"kubevirt.io/domain": name}));
        create_pod(
            &scene,
            name,
            json!({"ownerReferences": machine.map(owner), "annotations": annotations}),
            &json!({}),
        );
        report_running(&scene, name, "192.0.2.9");
        let status = json!([{"name": format!("{}/net", scene.namespace), "interface": "net1", "mac": mac}]);
        let annotations = json!({NETWORKS: json!([{"name": "net", "mac": mac}]).to_string(),
            "k8s.v1.cni.cncf.io/network-status": status.to_string()});
        API.must("PATCH", &scene.pod_path(name), Some(&json!({"metadata": {"annotations": annotations}})));
    };
    let duplicates = || findings(&run(&scene, "doctor -o json"), &["duplicate"]).join("\n");
    ["source", "target"].into_iter().for_each(|name| start(name, Some("vm"), MAC));
    run(&scene, "lint").exits(0);
    assert_eq!(duplicates(), "");

    start("web", None, MAC);
    run(&scene, "lint").exits(1).says(&format!("/source also has MAC {MAC} on network")).says("1 finding in");
    let found = duplicates();
    assert_mentions(&found, &[MAC, "Give each pod its own", "/web has no controller"]);
    assert!(found.ends_with(&format!(": | kubectl delete pod -n {} web", scene.namespace)), "{found}");
    force_delete(&scene.pod_path("web"));
    start("web", None, "02:00:00:00:00:08");
    run(&scene, "lint").exits(0);
    assert_eq!(duplicates(), "");
}
