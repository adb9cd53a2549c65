//! `braid-controller` at work: hints, the mirrored IPPool, and when it gives its word.

use std::collections::BTreeSet;

use braid_testkit::{Cni, in_parallel, wait_until};
use serde_json::{Value, json};

use crate::site::*;

/// A site with a defined network, whose `network_name` is the namespace.
pub struct Mirrored {
    pub site: Site,
    pub config: Value,
    pub pool: String,
}

impl Mirrored {
    /// `range` lies in 10.0.0.0/16.
    pub fn new(range: &str) -> Self {
        let site = Site::new();
        let config = network(json!({"range": range, "network_name": site.namespace}));
        API.create_network(&site.namespace, "net", &config);
        let pool = format!("{}-10.0.0.0-{}", site.namespace, range.split_once('/').unwrap().1);
        Self { site, config, pool }
    }

    pub fn name(&self, address: &str) -> String {
        format!("{}-{address}", self.site.namespace)
    }

    /// Whether the node left the address's entry to the controller.
    pub fn is_mirrored(&self, address: &str) -> bool {
        let reservation = self.site.reservation(&self.name(address.split('/').next().unwrap())).unwrap();
        text(&reservation["metadata"]["annotations"]["whereabouts.braid/v1"]).contains(r#""mirrored":true"#)
    }

    #[track_caller]
    pub fn wait_for_entries(&self, sandboxes: &[&str]) {
        let expected = BTreeSet::from_iter(sandboxes.iter().map(|&name| name.to_owned()));
        wait_until(&format!("the entries {expected:?}"), || {
            BTreeSet::from_iter(self.site.entries().into_values()) == expected
        });
    }

    pub fn wait_until_mirrored(&self, mirrored: bool) -> Value {
        self.site.wait_for_hint(&self.pool, |hint| hint["mirrored"] == mirrored)
    }

    fn wait_for_reason(&self, words: &str) {
        wait_until(words, || {
            let lease = API.get(&format!("{}/braid-controller", self.site.leases())).unwrap_or_default();
            text(&lease["metadata"]["annotations"]["whereabouts.braid/reason"]).contains(words)
        });
    }
}

#[test]
fn an_add_is_one_create_and_a_del_one_delete_and_the_pool_follows() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (node, _controller) = (site.node("n"), site.controller());
    let (relay, pods) = (node.relay(), node.pods("p", 6, config));
    let _agent = node.agent();
    assert_eq!(add(&pods[0]), "10.0.0.1/24");
    let mut requests = relay.take_requests();
    assert!(
        !requests
            .iter()
            .any(|line| line.contains("ippools") || line.contains("watch=true") && !line.contains("leases")),
        "{requests:?}"
    );

    pods[1..].iter().for_each(|pod| drop(pod.add()));
    pods[..3].iter().for_each(Cni::del);
    requests = relay.take_requests();
    // The audit's listings come when they are due.
    requests.retain(|line| !line.starts_with("GET") || !line.contains(&format!("{RESERVATIONS}?")));
    let verbs = Vec::from_iter(requests.iter().map(|line| line.split(' ').next().unwrap()));
    assert_eq!(verbs.join(" "), "POST POST POST POST POST DELETE DELETE DELETE", "{requests:?}");
    scene.wait_for_entries(&["p3", "p4", "p5"]);
    assert_eq!(API.list(&site.path("ippools"))[0]["spec"]["allocations"]["4"], entry("p3", "p3"));
    pods[3].must("CHECK");
}

#[test]
fn explicit_storage_means_what_it_does_without_a_controller() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (node, _controller) = (site.node("n"), site.controller());
    let pods = ["pool", "auto"].map(|storage| {
        let mut config = config.clone();
        config["ipam"]["storage"] = storage.into();
        node.pod(storage, &config)
    });
    let mut per_address = config.clone();
    per_address["ipam"]["storage"] = "per-address".into();
    assert_eq!([&node.pod("none", &per_address), &pods[0]].map(|pod| scene.is_mirrored(&add(pod))), [false; 2]);
    assert_eq!(Vec::from_iter(site.entries().into_values()), ["pool"]);
    assert!(scene.is_mirrored(&add(&pods[1])));
    scene.wait_for_entries(&["pool", "auto"]);
}

#[test]
fn an_address_is_free_for_any_node_as_soon_as_del_returns_even_if_the_hint_and_the_pool_say_otherwise() {
    // The second is too large to be tried one by one.
    for (range, size) in [("10.0.0.1-10.0.0.1/24", 1), ("10.0.0.1-10.0.0.20/24", 20)] {
        let scene @ Mirrored { site, config, pool } = &Mirrored::new(range);
        let (nodes, _controller) = ([site.node("a"), site.node("b"), site.node("alone")], site.controller());
        let _agents = [nodes[0].agent(), nodes[1].agent()];
        let mut holder = in_parallel(&nodes[0].pods("first", size, config), 4, |pod| (add(pod), pod.clone())).remove(0);
        site.wait_for_hint(pool, |hint| hint["free"] == "");
        wait_until("the entries", || site.entries().len() == size);
        for n in 1..7 {
            let next = nodes[n % 3].pod(&format!("p{n}"), config);
            assert_mentions(&next.must_fail("ADD").msg, &["is full"]);
            holder.1.del();
            assert_eq!(add(&next), holder.0);
            assert!(scene.is_mirrored(&holder.0));
            holder.1 = next;
        }
    }
}

#[test]
fn a_wrong_hint_costs_refused_creates_and_no_duplicate() {
    let scene @ Mirrored { site, config, pool } = &Mirrored::new("10.0.0.0/26");
    let (one, two, mut controller) = (site.node("one"), site.node("two"), site.controller());
    let mut addresses = BTreeSet::from_iter(one.pods("p", 20, config).iter().map(add));
    let mut hint = site.wait_for_hint(pool, |hint| hint["held"] == 20);
    controller.kill();
    let lease = text(
        &API.list(&format!("{}?labelSelector={HINT}", site.leases()))
            .into_iter()
            .find(|lease| text(&lease["metadata"]["annotations"][HINT]).contains(pool))
            .unwrap()["metadata"]["name"],
    );
    for (n, free) in ["1 20", "", "9999 5", "nonsense"].into_iter().enumerate() {
        hint["free"] = free.into();
        API.must(
            "PATCH",
            &format!("{}/{lease}", site.leases()),
            Some(&json!({"metadata": {"annotations": {HINT: hint.to_string()}}})),
        );
        let address = add(&two.pod(&format!("q{n}"), config));
        assert!(addresses.insert(address.clone()) && (n > 0 || scene.is_mirrored(&address)), "{free:?}");
    }
}

#[test]
fn twenty_agents_fill_a_mirrored_range_exactly() {
    let _alone = burst();
    let Mirrored { site, config, .. } = &Mirrored::new("10.0.0.1-10.0.3.232/22");
    let _controller = site.controller();
    crate::agent::twenty_agents_fill(site, config, 1000);
    wait_until("the entries", || site.entries().len() == 1000);
}

#[test]
fn each_sign_of_upstream_keeps_nodes_writing_the_pool_themselves() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let node = site.node("n");
    let is_mirrored = |pod: &str| scene.is_mirrored(&add(&node.pod(pod, config)));
    let mut flagged = site.controller_with(&["--upstream-nodes"]);
    scene.wait_for_reason("upstreamNodes");
    assert!(!is_mirrored("flag"));
    assert!(flagged.terminate().success());

    let pods = format!("/api/v1/namespaces/{}/pods", site.namespace);
    let create_pod = |name: &str, labels: Value| {
        let pod = json!({"metadata": {"name": name, "labels": labels}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
        API.must("POST", &pods, Some(&pod));
    };
    create_pod("ours", json!({"name": "whereabouts", "app.kubernetes.io/part-of": "braid"}));
    let old = json!({"metadata": {"name": "whereabouts"}, "spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}});
    API.must("POST", &site.leases(), Some(&old));
    let controller = site.controller();
    assert!(is_mirrored("quiet"));

    create_pod("theirs", json!({"name": "whereabouts"}));
    scene.wait_for_reason("pod theirs runs upstream");
    assert!(!is_mirrored("pod"));
    API.must("DELETE", &format!("{pods}/theirs"), None);
    wait_until("the promise", || controller.log().matches("mirroring IPPools").count() == 2);

    API.must(
        "PATCH",
        &format!("{}/whereabouts", site.leases()),
        Some(&json!({"spec": {"holderIdentity": "default/x"}})),
    );
    scene.wait_for_reason("has used its Lease");
    assert!(!is_mirrored("lease"));
    scene.wait_for_entries(&["flag", "quiet", "pod", "lease"]);
}

#[test]
fn entries_get_reservations_before_their_pool_is_mirrored_and_a_namesake_still_inherits() {
    let scene @ Mirrored { site, config, pool } = &Mirrored::new("10.0.0.0/24");
    site.seed_pool(pool, "10.0.0.0/24", json!({"1": entry("x", "x"), "7": entry("old", "db-0")}));
    site.seed_pool(&scene.name("10.0.0.0-16"), "10.0.0.0/16", json!({"2": entry("y", "y")}));
    let (node, _controller) = (site.node("n"), site.controller());
    scene.wait_until_mirrored(true);
    assert_eq!(site.reserved(), ["10.0.0.1", "10.0.0.2", "10.0.0.7"].map(|address| scene.name(address)));
    let _agent = node.agent();
    assert_eq!(add(&node.pod("p", config)), "10.0.0.3/24");
    assert!(scene.is_mirrored("10.0.0.3"));

    site.wait_for_hint(pool, |hint| hint["inheritable"] != "");
    let heir = node.sandbox_of("new", "db-0", "uid", config);
    assert_eq!(add(&heir), "10.0.0.7/24");
    heir.del();
    node.pod("x", config).del();
    scene.wait_for_entries(&["p", "y"]);
    assert_eq!(site.reserved().len(), 2);
}

#[test]
fn a_pool_that_another_network_writes_without_reservations_is_not_mirrored_until_its_entries_have_them() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (node, _controller, mut pool_only) = (site.node("n"), site.controller(), config.clone());
    pool_only["ipam"]["enable_overlapping_ranges"] = false.into();
    API.create_network(&site.namespace, "alone", &pool_only);
    assert_mentions(&text(&scene.wait_until_mirrored(false)["condition"]), &["/alone", "enable_overlapping_ranges"]);
    let without = node.pod("a", &pool_only);
    assert_eq!([add(&without), add(&node.pod("b", config))], ["10.0.0.1/24", "10.0.0.2/24"]);
    assert_eq!(site.reserved(), [scene.name("10.0.0.2")]);

    let nads = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions", site.namespace);
    API.must("DELETE", &format!("{nads}/alone"), None);
    scene.wait_until_mirrored(true);
    assert_eq!(site.reserved().len(), 2);
    without.del();
    assert_eq!(site.reserved(), [scene.name("10.0.0.2")]);
}

/// Long names bring the pool to etcd's limit with few entries.
#[test]
fn a_pool_that_is_too_large_stops_being_written_says_so_and_fails_no_add() {
    let scene @ Mirrored { site, config, pool } = &Mirrored::new("10.0.0.0/24");
    let (node, mut controller) = (site.node("n"), site.controller());
    let pod = |n: usize| node.sandbox_of(&format!("p{n}"), &format!("{n}{}", "p".repeat(100_000)), "uid", config);
    let pods = Vec::from_iter((0..16).map(pod));
    pods.iter().for_each(|pod| drop(pod.add()));
    let annotation = || {
        let stored = API.get(&format!("{}/{pool}", site.path("ippools"))).unwrap_or_default();
        text(&stored["metadata"]["annotations"]["whereabouts.braid/incomplete"])
    };
    let hint = site.wait_for_hint(pool, |hint| hint["tooLarge"] == true);
    for said in [text(&hint["condition"]), annotation()] {
        assert_mentions(&said, &["rollback to upstream is not possible"]);
    }
    assert!(controller.terminate().success());
    assert!(scene.is_mirrored(&add(&node.pod("while-away", config))));

    let _controller = site.controller();
    pods[1..].iter().for_each(Cni::del);
    scene.wait_for_entries(&["p0", "while-away"]);
    assert_eq!(annotation(), "");
}

#[test]
fn a_hint_goes_with_the_last_thing_that_names_its_pool_and_slices_start_with_their_first_network() {
    let scene @ Mirrored { site, config, pool } = &Mirrored::new("10.0.0.0/24");
    let controller = site.controller_with(&["--node-slices"]);
    controller.wait_for_log("mirroring IPPools");
    let last = site.node("n").pod("last", config);
    last.add();
    scene.wait_for_entries(&["last"]);
    last.del();
    let nads = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions", site.namespace);
    API.must("DELETE", &format!("{nads}/net"), None);
    scene.wait_for_entries(&[]);
    API.must("DELETE", &site.path("ippools"), None);
    wait_until("the hint to go", || !json!(API.list(&site.leases())).to_string().contains(pool));

    let name = format!("{}-sliced", site.namespace);
    API.create_network(
        &site.namespace,
        "sliced",
        &network(json!({"range": "10.1.0.0/16", "network_name": name, "node_slice_size": "/24"})),
    );
    wait_until("the NodeSlicePool", || API.get(&format!("{}/{name}", site.path("nodeslicepools"))).is_some());
    API.must("DELETE", &nads, None);
}
