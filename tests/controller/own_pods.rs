//! What the Multus token of one node can do to pods, under the chart's roles and policy.

use braid_testkit::wait_until;
use serde_json::{Value, json};

use crate::site::{API, OWN, Site};

const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

/// A pod on node1 whose sandbox is being made, and the token of that node.
struct Scene {
    site: Site,
    path: String,
    token: String,
}

impl Scene {
    fn new(namespace: &'static str, annotations: &Value) -> Self {
        let site = Site::new(namespace);
        API.create_pod(namespace, "web", "node1", annotations);
        let path = site.path("pods", "web/status");
        let container = json!({"name": "main", "image": "none", "imageID": "", "ready": false, "restartCount": 0,
            "state": {"waiting": {"reason": "ContainerCreating"}}, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
        let status = json!({"hostIP": "192.0.2.1", "hostIPs": [{"ip": "192.0.2.1"}], "containerStatuses": [container],
            "conditions": [{"type": "Ready", "status": "False", "observedGeneration": 1}]});
        API.must("PATCH", &path, Some(&json!({"status": status})));
        let (stranger, patch) = (API.pod_token(OWN, "multus", "node2"), annotate(STATUS, "[]".into()));
        wait_until("the policy to keep node2 from the pod", || {
            let answer = API.request_as(&stranger, "PATCH", &format!("{path}?dryRun=All"), &patch);
            answer.is_err_and(|refusal| refusal.contains("only the pods of the node that its token was issued for"))
        });
        Self { site, path, token: API.pod_token(OWN, "multus", "node1") }
    }

    fn patch(&self, patch: &Value) -> Result<(), String> {
        API.request_as(&self.token, "PATCH", &self.path, patch)
    }

    /// Reads the pod, and sends all of it back with a new network-status, as upstream's Multus does.
    fn update(&self, edit: impl Fn(&mut Value)) -> Result<(), String> {
        let mut pod = API.get(&self.path).unwrap();
        pod["metadata"]["annotations"][STATUS] = pod["metadata"]["resourceVersion"].clone();
        edit(&mut pod);
        API.request_as(&self.token, "PUT", &self.path, &pod)
    }
}

fn annotate(key: &str, value: Value) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn remove(pod: &mut Value, pointer: &str) {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    pod.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(key).unwrap();
}

#[track_caller]
fn assert_refused(answer: Result<(), String>, cause: &str) {
    let refusal = answer.expect_err(cause);
    for words in ["'braid-own-pods'", cause, "nodeRestriction.enabled=false"] {
        assert!(refusal.contains(words), "{refusal} lacks {words}");
    }
}

#[test]
fn a_node_writes_only_our_annotations_and_only_on_its_own_pods() {
    let scene = Scene::new("own-pods", &json!({"theirs": "text"}));
    for key in [STATUS, "multus.braid/broken-interfaces"] {
        [json!("first"), json!("second"), Value::Null]
            .into_iter()
            .for_each(|value| scene.patch(&annotate(key, value)).unwrap());
    }
    let before = API.get(&scene.path);
    for patch in [
        annotate("theirs", "changed".into()),
        annotate("theirs", Value::Null),
        annotate("k8s.v1.cni.cncf.io/networks", "other".into()),
        json!({"metadata": {"annotations": {"theirs": null, "another": "text"}}}),
        json!({"metadata": {"labels": {"app": "db"}}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
    ] {
        assert_refused(scene.patch(&patch), "only a pod's annotations");
    }
    for status in [
        json!({"phase": "Failed"}),
        json!({"podIP": "192.0.2.9"}),
        json!({"conditions": [{"type": "Ready", "status": "True"}]}),
        json!({"conditions": []}),
    ] {
        assert_refused(scene.patch(&json!({"status": status})), "a pod's status");
    }
    assert_eq!(API.get(&scene.path), before);

    for (name, node) in [("elsewhere", "node10"), ("unscheduled", "")] {
        let pod = API.create_pod(scene.site.namespace, name, node, &json!({}));
        let path = scene.site.path("pods", &format!("{name}/status"));
        assert_refused(API.request_as(&scene.token, "PUT", &path, &pod), "only the pods of the node");
    }
    let unbound = API.kubectl(&["create", "token", "--namespace", OWN, "multus"]);
    API.request_as(unbound.trim(), "PATCH", &scene.path, &annotate(STATUS, "[]".into())).unwrap();
}

#[test]
fn upstreams_update_may_lose_the_fields_that_its_client_is_too_old_for_and_no_others() {
    let scene = Scene::new("old-client", &json!({}));
    scene.update(|_| ()).unwrap();
    for pointer in ["/status/conditions", "/status/containerStatuses/0/state", "/status/conditions/0/status"] {
        assert_refused(scene.update(|pod| remove(pod, pointer)), "a pod's status");
    }
    let newer =
        ["/status/hostIPs", "/status/containerStatuses/0/volumeMounts", "/status/conditions/0/observedGeneration"];
    scene.update(|pod| newer.iter().for_each(|pointer| remove(pod, pointer))).unwrap();
}

#[test]
fn a_pod_with_too_many_annotations_to_compare_gets_its_status_and_no_other() {
    let annotations: Value = (0..2_000).map(|n| (format!("{n:x}"), "")).collect();
    let scene = Scene::new("many-annotations", &annotations);
    scene.patch(&annotate(STATUS, "[]".into())).unwrap();
    assert_refused(scene.patch(&annotate("another", "text".into())), "only a pod's annotations");
}
