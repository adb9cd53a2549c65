//! What one node's token can do to another node's addresses, under the chart's policies.
//!
//! That the policies allow all that a node must do is shown by the other tests, whose nodes have such tokens.

use braid_testkit::wait_until;
use serde_json::{Value, json};

use crate::scene::*;
use crate::site::*;
use crate::vm::Vm;

const FIRST: &str = "10.0.0.1";
const OWNER: &str = "whereabouts.braid/v1";
const SUCCESSOR: &str = "whereabouts.braid/successor";
const ANOTHERS: &str = "the address is another node's";
const OWN_NAME: &str = "only in its own name";

/// Two nodes whose account has every verb in the namespace, so that only the policies stop them.
fn two_nodes() -> (Scene, Node, Node) {
    let scene = Scene::new();
    let roles = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{}/rolebindings", scene.namespace);
    let binding = json!({"metadata": {"name": "all"}, "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": AGENT, "namespace": NODES_NAMESPACE}]});
    API.must("POST", &roles, Some(&binding));
    scene.wait_until_nodes_may("deletecollection");
    // One name begins with the other.
    let (a, b) = (scene.node("ab"), scene.node("a"));
    (scene, a, b)
}

fn send(node: &Node, method: &str, path: &str, body: &Value) -> Result<(), String> {
    API.request_as(&node.token, method, path, body)
}

fn path_of(scene: &Scene, address: &str) -> String {
    format!("{}/{address}", scene.path(RESERVATIONS))
}

fn annotate(key: &str, value: impl Into<Value>) -> Value {
    let value: Value = value.into();
    json!({"metadata": {"annotations": {key: value}}})
}

fn annotation(scene: &Scene, key: &str) -> String {
    text(&scene.reservation(FIRST).unwrap()["metadata"]["annotations"][key])
}

/// The text of an owner, with another sandbox on `node`.
fn moved_to(node: &Node, stored: &str) -> String {
    let mut owner: Value = serde_json::from_str(stored).unwrap();
    (owner["node"], owner["holder"]["id"]) = (node.name.as_str().into(), "other".into());
    owner.to_string()
}

/// A reservation as it can be created again.
fn copy_of(scene: &Scene, name: &str) -> Value {
    let mut copy = scene.reservation(FIRST).unwrap();
    let metadata = copy["metadata"].take();
    copy["metadata"] = json!({"name": name, "labels": metadata["labels"], "annotations": metadata["annotations"]});
    copy
}

#[track_caller]
fn assert_refused(answer: Result<(), String>, cause: &str) {
    assert_mentions(
        &answer.expect_err(cause),
        &["ValidatingAdmissionPolicy 'braid-", cause, "nodeRestriction.enabled"],
    );
}

#[test]
fn a_node_cannot_take_change_or_delete_another_nodes_reservation() {
    let (scene, a, b) = two_nodes();
    let pod = scene.running("p", &a, &plain());
    let (path, before, stored) = (path_of(&scene, FIRST), scene.objects(), annotation(&scene, OWNER));
    let successor = moved_to(&b, &stored);
    for patch in [
        annotate(OWNER, moved_to(&b, &stored)),
        annotate(OWNER, Value::Null),
        annotate("whereabouts.braid/renumber", "now"),
        json!({"metadata": {"labels": {"whereabouts.braid/node": null}}}),
        json!({"metadata": {"labels": {"whereabouts.braid/ipam-claim": "x"}, "annotations": {SUCCESSOR: successor}}}),
        json!({"metadata": {"annotations": {SUCCESSOR: successor, OWNER: null}}}),
        json!({"spec": {"containerid": "set-aside-10.0.0.1"}, "metadata": {"annotations": {SUCCESSOR: successor}}}),
    ] {
        assert_refused(send(&b, "PATCH", &path, &patch), ANOTHERS);
    }
    let mut replaced = scene.reservation(FIRST).unwrap();
    replaced["spec"]["podref"] = "default/other".into();
    assert_refused(send(&b, "PUT", &path, &replaced), ANOTHERS);
    assert_refused(send(&b, "DELETE", &path, &json!({})), ANOTHERS);
    assert_refused(send(&b, "DELETE", &scene.path(RESERVATIONS), &json!({})), ANOTHERS);
    assert_eq!(scene.objects(), before);
    pod.call.del();
    scene.assert_empty(&[&a]);
}

#[test]
fn a_node_reserves_only_in_its_own_name_and_leaves_nothing_that_deletes_the_reservation_later() {
    let (scene, a, b) = two_nodes();
    scene.running("p", &a, &plain());
    let (theirs, mut copy) = (annotation(&scene, OWNER), copy_of(&scene, "10.0.0.2"));
    let decoy = format!(r#"{{"decoy":{{"node":"{}"}},{}"#, b.name, &theirs[1..]);
    for owner in [theirs.clone(), decoy, theirs.replace("\"node\"", r#""n\u006fde""#)] {
        copy["metadata"]["annotations"][OWNER] = owner.into();
        assert_refused(send(&b, "POST", &scene.path(RESERVATIONS), &copy), OWN_NAME);
    }
    copy["metadata"]["annotations"][OWNER] = moved_to(&b, &theirs).into();
    send(&b, "POST", &scene.path(RESERVATIONS), &copy).unwrap();
    let reference = json!({"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "gone"});
    for patch in [
        annotate(OWNER, theirs.as_str()),
        annotate(SUCCESSOR, theirs.as_str()),
        json!({"metadata": {"ownerReferences": [reference]}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
    ] {
        assert_refused(send(&b, "PATCH", &path_of(&scene, "10.0.0.2"), &patch), OWN_NAME);
    }
}

#[test]
fn an_add_under_a_wrong_node_name_names_the_policy_and_the_cause_and_leaves_nothing() {
    let (scene, a, b) = two_nodes();
    a.point_at(braid_testkit::ApiServer::URL, &b.token);
    let refusal = scene.pod("p", &a, &plain()).call.must_fail("ADD").msg;
    assert_mentions(&refusal, &["'braid-own-reservations'", "only in its own name", "NODENAME"]);
    scene.assert_empty(&[&a]);
}

#[test]
fn a_namesake_with_no_uid_on_another_node_keeps_its_address() {
    let (_scene, a, b) = two_nodes();
    let config = network(json!({"range": RANGE, "storage": "pool"}));
    let calls = [(&a, "first"), (&b, "second")].map(|(node, sandbox)| node.sandbox_of(sandbox, "p", "", &config));
    assert_eq!(calls.each_ref().map(add), ["10.0.0.1/24", "10.0.0.2/24"]);
    calls.iter().for_each(|call| drop(call.must("CHECK")));
}

#[test]
fn a_node_can_join_an_ipam_claims_address_but_not_remove_another_nodes_pod_from_it() {
    let (scene, a, b) = two_nodes();
    let vm = Vm::new(&scene, "db");
    let (source, target) = (vm.pod("source", &a, &plain()), vm.migration_target("target", &b, &plain()));
    source.attach();
    let annotations = scene.reservation(FIRST).unwrap()["metadata"]["annotations"].take();
    let attachment = annotations.as_object().unwrap().keys().find(|key| key.starts_with("attachment.")).unwrap();
    target.attach();
    let (path, stored) = (path_of(&scene, FIRST), annotation(&scene, OWNER));
    for patch in [
        annotate(attachment, Value::Null),
        annotate(attachment, moved_to(&b, &annotation(&scene, attachment))),
        annotate(OWNER, moved_to(&b, &stored)),
        annotate(OWNER, stored.replace("db.lan", "other.lan")),
        json!({"metadata": {"labels": {"whereabouts.braid/ipam-claim": null}}}),
    ] {
        assert_refused(send(&b, "PATCH", &path, &patch), ANOTHERS);
    }
    target.call.del();
    assert_refused(send(&b, "DELETE", &path, &json!({})), ANOTHERS);

    // The policy cannot tell whether the rest of the text parses, and any node writes the status.
    send(&b, "PATCH", &path, &annotate(OWNER, format!("{stored}}}"))).unwrap();
    send(&b, "PATCH", &format!("{}/status", vm.path()), &json!({"status": {"ips": []}})).unwrap();
    scene.reconcile(&[]);
    assert_eq!(scene.attached(FIRST), ["source"]);
    let _agent = a.agent();
    wait_until("the audit", || annotation(&scene, OWNER) == stored && vm.status()["ips"] == json!(["10.0.0.1/24"]));
}

#[test]
fn neither_an_entry_nor_a_successor_costs_a_running_pod_its_address() {
    let (scene, a, b) = two_nodes();
    let pod = scene.pod("p", &a, &plain());
    pod.attach();
    scene.pod_object("later", &b);
    set_phase(&scene.pod_path("later"), "Running");
    scene.set_status("later", FIRST);
    let successor = annotate(SUCCESSOR, moved_to(&b, &annotation(&scene, OWNER)));
    send(&b, "PATCH", &path_of(&scene, FIRST), &successor).unwrap();
    let agent = a.agent();
    wait_until("the successor to be removed", || annotation(&scene, SUCCESSOR).is_empty());
    drop(agent);

    let entry = json!({"spec": {"allocations": {"1": scene.entry("other", "later")}}});
    send(&b, "PATCH", &format!("{}/{POOL}", scene.path("ippools")), &entry).unwrap();
    let _agent = a.agent();
    wait_until("both events", || scene.events().len() == 2);
    assert_mentions(&scene.events()[1], &["p DuplicateAddress", "/later"]);
    assert_eq!((pod.interface().0, scene.reserved_for(FIRST).unwrap().as_str()), (true, "p"));
}

#[test]
fn a_node_writes_the_entries_of_the_largest_pool_and_nothing_else_of_it() {
    let (scene, a, _) = two_nodes();
    let entries: Value = (2..11_002).map(|offset| (offset.to_string(), entry("id", "pod"))).collect();
    scene.seed_pool("10.0.0.0-16", "10.0.0.0/16", entries);
    let pod = scene.running("p", &a, &network(json!({"range": "10.0.0.0/16", "storage": "pool"})));
    assert_eq!(scene.entries()["10.0.0.0-16/1"], pod.sandbox.name);
    API.must("DELETE", &scene.path("ippools"), None);

    scene.seed_pool(POOL, RANGE, json!({}));
    let (path, cause) = (format!("{}/{POOL}", scene.path("ippools")), "may write an IPPool's entries");
    for patch in [
        json!({"spec": {"range": "10.0.0.0/8"}}),
        annotate("whereabouts.braid/copies", "AAAA"),
        annotate("absent.whereabouts.braid/0123456789abcdef", "2020-01-01T00:00:00Z"),
        json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "gone"}]}}),
    ] {
        assert_refused(send(&a, "PATCH", &path, &patch), cause);
    }
    assert_refused(send(&a, "DELETE", &path, &json!({})), cause);
    assert_refused(send(&a, "DELETE", &scene.path("ippools"), &json!({})), cause);
}

/// These requests stand in for upstream's plugin and reconciler, which share the account.
#[test]
fn upstreams_reservations_are_any_nodes_until_one_adopts_them() {
    let (scene, a, b) = two_nodes();
    let pod = scene.pod("p", &a, &plain());
    let reservation = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "OverlappingRangeIPReservation",
        "metadata": {"name": FIRST}, "spec": {"podref": format!("{}/p", scene.namespace), "ifname": "net1"}});
    let pool = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "IPPool", "metadata": {"name": POOL},
        "spec": {"range": RANGE, "allocations": {}}});
    send(&b, "POST", &scene.path("ippools"), &pool).unwrap();
    let entry = json!([{"op": "add", "path": "/spec/allocations/1", "value": scene.entry("earlier", "p")}]);
    send(&b, "PATCH", &format!("{}/{POOL}", scene.path("ippools")), &entry).unwrap();
    send(&b, "POST", &scene.path(RESERVATIONS), &reservation).unwrap();
    send(&a, "DELETE", &path_of(&scene, FIRST), &json!({})).unwrap();
    send(&b, "POST", &scene.path(RESERVATIONS), &reservation).unwrap();

    assert_eq!(add(&pod.call), "10.0.0.1/24");
    assert_refused(send(&b, "DELETE", &path_of(&scene, FIRST), &json!({})), ANOTHERS);
    // As upstream's DEL does once the node has been rolled back.
    send(&a, "DELETE", &path_of(&scene, FIRST), &json!({})).unwrap();
}

/// Putting the old reservation back stands in for a restore of etcd.
#[test]
fn a_reservation_that_came_back_is_handed_to_the_live_sandbox_and_to_no_other() {
    for (old_is_vm, new_is_vm) in [(false, false), (true, false), (false, true)] {
        let (scene, config) = (Scene::new(), network(json!({"range": ONE, "storage": "per-address"})));
        let (a, b, vm) = (scene.node("a"), scene.node("b"), Vm::new(&scene, "db"));
        let pod = |name, node, is_vm| if is_vm { vm.pod(name, node, &config) } else { scene.pod(name, node, &config) };
        let (old, new) = (pod("old", &a, old_is_vm), pod("new", &b, new_is_vm));
        old.attach();
        let snapshot = copy_of(&scene, FIRST);
        old.call.del();
        old.sandbox.destroy();
        API.request("DELETE", &path_of(&scene, FIRST), None);
        new.attach();
        scene.unreserve(FIRST);
        API.must("POST", &scene.path(RESERVATIONS), Some(&snapshot));

        let agent = b.agent();
        agent.wait_for_log(&format!("reserved on node {}, which is asked to hand it over", a.name));
        assert_eq!(scene.reservation(FIRST).unwrap()["spec"], snapshot["spec"]);
        // The old pod's object is back too, so its kubelet starts it again. Its full range makes the node sweep.
        let uid = text(&API.get(&old.path).unwrap()["metadata"]["uid"]);
        let args = format!("K8S_POD_NAMESPACE={};K8S_POD_NAME=old;K8S_POD_UID={uid}", scene.namespace);
        let again = if old_is_vm { pod("again", &a, true).call } else { a.pod("again", &config).args(&args) };
        assert_mentions(&again.must_fail("ADD").msg, &["10.0.0.1 is held by"]);
        old.call.del();
        new.call.must("CHECK");
        assert_eq!((annotation(&scene, SUCCESSOR).as_str(), new.interface().0), ("", true));
        assert_refused(send(&a, "DELETE", &path_of(&scene, FIRST), &json!({})), ANOTHERS);
    }
}
