//! Who gets an address back, and who does not.

use braid_testkit::Cni;
use serde_json::{Value, json};

use crate::site::*;

#[test]
fn a_pods_next_sandbox_gets_its_address_back_and_the_late_del_leaves_it_alone() {
    for config in each_storage("10.0.0.0/24") {
        let site = Site::new();
        let node = site.node("n");
        let [old, new] = ["old", "new"].map(|sandbox| node.sandbox_of(sandbox, "p", "uid", &config));
        assert_eq!([add(&old), add(&new)], ["10.0.0.1/24"; 2]);
        old.del();
        old.del();
        new.must("CHECK");
        assert_eq!(add(&new.clone().ifname("net2")), "10.0.0.2/24");
        new.del();
        new.ifname("net2").del();
        site.assert_empty(&[&node]);
    }
}

#[test]
fn a_new_pod_with_an_old_name_does_not_share_the_address_of_a_sandbox_that_may_live() {
    for config in each_storage("10.0.0.0/24") {
        let site = Site::new();
        let (one, two) = (site.node("one"), site.node("two"));
        let pods =
            [(&one, "a"), (&two, "b"), (&one, "c")].map(|(node, uid)| node.sandbox_of(uid, "db-0", uid, &config));
        assert_eq!(pods.each_ref().map(add), ["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"], "{config}");
        pods[0].del();
        pods[1].must("CHECK");
    }
}

#[test]
fn the_late_del_of_a_node_that_was_given_up_leaves_the_reissued_address_alone() {
    for config in each_storage("10.0.0.5-10.0.0.5/24") {
        let site = Site::new();
        let (dead, other) = (site.node("dead"), site.node("other"));
        let (old, new) = (dead.sandbox_of("old", "db-0", "a", &config), other.sandbox_of("new", "db-0", "b", &config));
        old.add();
        for plural in [RESERVATIONS, "ippools"] {
            API.must("DELETE", &site.path(plural), None);
        }
        assert_eq!(add(&new), "10.0.0.5/24");
        old.del();
        new.must("CHECK");
        new.del();
        site.assert_empty(&[&dead, &other]);
    }
}

#[test]
fn a_full_range_takes_back_the_address_of_a_sandbox_that_is_gone_from_this_node() {
    let site = Site::new();
    let (node, config) = (site.node("n"), network(json!({"range": "10.0.0.5-10.0.0.5/24"})));
    let (lost, next) = (node.host.sandbox("lost"), node.pod("next", &config));
    Cni::new(&lost, &config).add();
    next.must_fail("ADD");
    lost.destroy();
    assert_eq!(add(&next), "10.0.0.5/24");
}

/// The objects alone: no controller runs here.
pub struct StatefulSet {
    path: String,
    uid: Value,
    namespace: String,
}

impl StatefulSet {
    pub fn create(site: &Site) -> Self {
        let labels = json!({"app": "db"});
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
        let spec =
            json!({"replicas": 2, "serviceName": "db", "selector": {"matchLabels": labels}, "template": template});
        let sets = format!("/apis/apps/v1/namespaces/{}/statefulsets", site.namespace);
        let uid =
            API.must("POST", &sets, Some(&json!({"metadata": {"name": "db"}, "spec": spec})))["metadata"]["uid"].take();
        Self { path: format!("{sets}/db"), uid, namespace: site.namespace.clone() }
    }

    /// Replaces the pod of that name, and gives the call for its sandbox on `node`.
    pub fn pod(&self, name: &str, node: &Node, sandbox: &str, config: &Value) -> Cni {
        let pods = format!("/api/v1/namespaces/{}/pods", self.namespace);
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": self.uid, "controller": true});
        let pod = json!({"metadata": {"name": name, "ownerReferences": [owner]}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
        API.request("DELETE", &format!("{pods}/{name}"), None);
        let uid = text(&API.must("POST", &pods, Some(&pod))["metadata"]["uid"]);
        node.pod(sandbox, config).args(&format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={name};K8S_POD_UID={uid}",
            self.namespace
        ))
    }
}

#[test]
fn a_parked_address_goes_to_the_next_pod_and_is_then_freed_if_the_network_is_no_longer_sticky() {
    let (site, config) = (Site::new(), |sticky| network(json!({"range": "10.0.0.0/24", "sticky": sticky})));
    let (node, set) = (site.node("n"), StatefulSet::create(&site));
    for (sandbox, sticky) in [("first", true), ("second", false)] {
        let call = set.pod("db-0", &node, sandbox, &config(sticky));
        assert_eq!(add(&call), "10.0.0.1/24");
        call.del();
    }
    site.assert_empty(&[&node]);
}

#[test]
fn a_sticky_address_follows_its_pod_until_the_ordinal_or_the_set_is_gone() {
    for storage in ["pool", "per-address"] {
        let (site, config) =
            (Site::new(), network(json!({"range": "10.0.0.0/24", "sticky": true, "storage": storage})));
        let (one, two, set) = (site.node("one"), site.node("two"), StatefulSet::create(&site));
        let _agent = two.agent();
        let (zero, first) = (set.pod("db-0", &one, "zero", &config), set.pod("db-1", &one, "first", &config));
        assert_eq!([add(&zero), add(&first)], ["10.0.0.1/24", "10.0.0.2/24"]);

        first.del();
        let stranger = one.pod("stranger", &config);
        assert_eq!(add(&stranger), "10.0.0.3/24");
        stranger.del();
        let second = set.pod("db-1", &two, "second", &config);
        assert_eq!(add(&second), "10.0.0.2/24");
        first.del();
        second.must("CHECK");

        let third = set.pod("db-1", &one, "third", &config);
        let waiting = third.must_fail("ADD");
        assert_eq!(waiting.code, 11);
        assert_mentions(&waiting.msg, &["10.0.0.2", "db-1 on node two"]);
        third.del();
        second.del();
        assert_eq!(add(&third), "10.0.0.2/24");

        API.must("PATCH", &set.path, Some(&json!({"spec": {"replicas": 1}})));
        third.del();
        assert_eq!(site.reserved(), ["10.0.0.1"]);
        API.must("DELETE", &set.path, None);
        zero.del();
        site.assert_empty(&[&one, &two]);
    }
}
