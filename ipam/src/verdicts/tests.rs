//! What verdicts rest on: the records, the summaries of pods and nodes, and the networks' definitions.

use std::net::IpAddr;
use std::sync::Arc;

use braid_cluster::{NetworkStatus, Node, NodeState, OUT_OF_SERVICE, Phase};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::names::PoolId;
use crate::protocol::{Holder, IpamClaimId, Mode, Version};
use crate::store::ownership::Ownership;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn pool(network_name: &str, slice_of: Option<&str>, subnet: &str) -> PoolId {
    PoolId { network_name: network_name.into(), slice_of: slice_of.map(Into::into), subnet: subnet.parse().unwrap() }
}

/// A pool entry with no reservation.
fn entry(ifname: &str) -> Held {
    Held {
        address: ip("10.0.0.1"),
        network_name: "blue".into(),
        pool: None,
        holder: Holder { id: "sandbox".into(), podref: "shop/db-0".into(), ifname: ifname.into() },
        in_pool: true,
        is_copy: false,
        reservation: None,
        absent_since: None,
    }
}

fn reserved(pod_uid: &str, node: &str, attachments: &[Held]) -> Held {
    let (pod_uid, node, attachments) = (pod_uid.into(), node.into(), attachments.into());
    let owner = Some(Owner { pod_uid, node, mode: Mode::Pool, stateful_set: None, attachments, set_aside: None });
    let version = Version { uid: "r".into(), resource_version: "1".into() };
    Held { reservation: Some(Reserved { version, created: at(0), owner }), ..entry("net1") }
}

fn running_pod(node: &str, statuses: Value) -> PodSummary {
    let pod = json!({"metadata": {"uid": "u"}, "spec": {"nodeName": node}, "status": {"phase": "Running"}});
    PodSummary::of(&serde_json::from_value(pod).unwrap(), &NetworkStatus::parse(&statuses.to_string()))
}

/// The definition `shop/net`, with these keys besides a range of 10.0.0.0/16.
fn define(keys: Value) -> Vec<Definition> {
    let mut ipam = json!({"type": "whereabouts", "range": "10.0.0.0/16"});
    ipam.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    Definition::all_in("shop", "net", &json!({"type": "macvlan", "ipam": ipam}).to_string(), None)
}

#[test]
fn an_ipam_claims_users_are_its_attachments_and_any_other_holder_is_its_own() {
    let id = IpamClaimId { namespace: "shop".into(), name: "db".into(), uid: "one".into() };
    let pods = [entry("net1"), entry("net2")];
    for attachments in [&pods[..], &[]] {
        let held = Held { holder: id.holder(), ..reserved("one", "", attachments) };
        assert_eq!((held.ipam_claim().as_ref(), held.pod_name(), held.node()), (Some(&id), None, None));
        assert!(held.users().eq(attachments));
    }
    assert!(pods[0].users().eq(&pods[..1]));
    assert_eq!((pods[0].pod_name(), pods[0].key()), (Some(("shop", "db-0")), ("blue", ip("10.0.0.1"))));
}

#[test]
fn a_record_with_half_a_pods_name_names_no_pod() {
    for podref in ["shop/", "/db-0", "db-0"] {
        let holder = Holder { podref: podref.into(), ..Holder::default() };
        assert_eq!(Held { holder, ..entry("") }.pod_name(), None, "{podref}");
    }
}

#[test]
fn records_are_repaired_under_their_own_network_name_whatever_their_pools_name_suggests() {
    for (found, expected) in [(None, "10.0.0.1/32"), (Some(pool("blue-a", None, "10.0.0.0/24")), "10.0.0.0/24")] {
        let held = Held { pool: found.map(Arc::new), ..entry("net1") };
        assert_eq!(held.bare_owner(), Ownership::bare(held.holder.clone(), pool("blue", None, expected)));
    }
}

#[test]
fn a_pod_disowns_an_address_only_if_its_status_leaves_no_interface_that_could_have_it() {
    let other = json!({"interface": "eth0", "ips": ["10.9.0.1"]});
    for (statuses, ifname, expected) in [
        (json!([]), "net1", false),
        (json!([other]), "net1", true),
        (json!([other, {"interface": "net2", "ips": ["10.0.0.1"]}]), "net1", false),
        (json!([other, {"interface": "net2"}]), "net1", true),
        (json!([other, {"interface": "net1"}]), "net1", false),
        (json!([other, {"interface": "net2"}]), "", false),
        (json!([other, {"name": "dpdk"}]), "net1", false),
    ] {
        assert_eq!(running_pod("a", statuses.clone()).disowns(&entry(ifname)), expected, "{statuses} {ifname}");
    }
}

#[test]
fn only_a_running_pod_that_is_not_being_deleted_is_settled() {
    let pods = [(Phase::Running, false), (Phase::Running, true), (Phase::Starting, false), (Phase::Finished, false)];
    let is_settled = |(phase, terminating)| PodSummary { phase, terminating, ..PodSummary::default() }.is_settled();
    assert_eq!(pods.map(is_settled), [true, false, false, false]);
}

#[test]
fn the_holders_own_scheduled_pod_names_its_node_and_otherwise_the_record_does() {
    for (uid, pods_node, expected) in [("u", "a", "a"), ("u", "", "guessed"), ("earlier", "a", "guessed")] {
        assert_eq!(node_of(&reserved(uid, "guessed", &[]), Some(&running_pod(pods_node, json!([])))), Some(expected));
    }
}

#[test]
fn reachability_keeps_the_latest_loss_and_return_among_the_nodes_in_service() {
    let mut reachability = Reachability::default();
    for (name, ready, since, taint) in [
        ("a", "Unknown", 20, ""),
        ("b", "Unknown", 10, ""),
        ("c", "True", 40, ""),
        ("d", "True", 30, ""),
        ("e", "Unknown", 50, OUT_OF_SERVICE),
    ] {
        let status = json!({"conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": at(since)}]});
        let node = json!({"metadata": {"name": name}, "spec": {"taints": [{"key": taint}]}, "status": status});
        reachability.note(&serde_json::from_value::<Node>(node).unwrap());
    }
    assert_eq!((reachability.unreachable, reachability.last_return), (Some((at(20), "a".into())), Some(at(40))));
}

#[test]
fn a_terminating_pod_is_told_from_one_that_is_gone_and_outranks_it_among_attachments() {
    let pod = PodSummary { terminating: true, ..running_pod("a", json!([])) };
    let (node, reachability) = (Some(NodeState::Reporting), &Reachability::default());
    let [terminating, gone] = [Some(&pod), None].map(|pod| {
        Verdict::of(&reserved("u", "a", &[]), Evidence { pod, node, reachability, wanted: false }, None, at(0))
    });
    assert_eq!([&terminating, &gone], [&Verdict::Terminating, &Verdict::AwaitingNode { node: "a".into() }]);
    assert_eq!(Verdict::of_ipam_claim([terminating, gone], true), Verdict::Terminating);
    assert_eq!(Verdict::of_ipam_claim([Verdict::InUse, Verdict::Terminating], true), Verdict::InUse);
}

#[test]
fn a_terminating_pod_keeps_a_record_that_names_no_node_even_if_it_names_none_itself() {
    let pod = PodSummary { terminating: true, ..running_pod("", json!([])) };
    let evidence = Evidence { pod: Some(&pod), node: None, reachability: &Reachability::default(), wanted: false };
    let held = Held { absent_since: Some(at(0)), ..entry("net1") };
    assert_eq!(Verdict::of(&held, evidence, None, at(999)), Verdict::Terminating);
}

#[test]
fn a_reason_gives_the_grace_period_in_minutes_and_says_which_record_was_missing() {
    assert_eq!(Verdict::Abandoned.to_string(), "no pod has had it for 3 minutes");
    assert!(
        Gap::Entry.to_string().ends_with("no pool entry") && Gap::Reservation.to_string().ends_with("no reservation")
    );
}

#[test]
fn a_definition_uses_its_own_range_or_the_slices_of_it_under_its_own_network_name() {
    let [whole, sliced] = [json!({}), json!({"node_slice_size": "/24"})].map(|keys| define(keys).remove(0));
    for (pool, expected) in [
        (pool("", None, "10.0.0.0/16"), [true, false]),
        (pool("blue", None, "10.0.0.0/16"), [false, false]),
        (pool("", None, "10.0.3.0/24"), [false, false]),
        (pool("", Some("a"), "10.0.3.0/24"), [false, true]),
        (pool("", Some("a"), "10.1.3.0/24"), [false, false]),
    ] {
        assert_eq!([whole.uses(&pool), sliced.uses(&pool)], expected, "{pool:?}");
    }
    assert_eq!(whole.name, "shop/net");
    assert_eq!(["10.0.3.1", "10.1.3.1"].map(|text| whole.subnet_of(ip(text))), ["10.0.0.0/16".parse().ok(), None]);
}

#[test]
fn a_pool_goes_with_reservations_only_if_all_the_definitions_that_use_it_agree() {
    let [with, without, unrelated] =
        &[json!({}), json!({"enable_overlapping_ranges": false}), json!({"network_name": "blue"})].map(define);
    for (definitions, expected) in [
        ([with, with], Some(true)),
        ([without, unrelated], Some(false)),
        ([with, without], None),
        ([unrelated, unrelated], None),
    ] {
        let definitions = definitions.map(Vec::as_slice).concat();
        assert_eq!(uses_reservations(&definitions, &pool("", None, "10.0.0.0/16")), expected);
    }
}

#[test]
fn upstreams_reservation_stands_for_the_256_addresses_around_it_and_is_defined_by_any_range_among_them() {
    let origin = Origin::of_reservation("", ip("10.0.3.9"), None, "shop/db-0");
    assert_eq!((&origin.pool, origin.names_pool), (&pool("", None, "10.0.3.0/24"), false));
    for (range, expected) in [
        ("10.0.0.0/16", Source::OwnNamespace(None)),
        ("10.0.3.0/28", Source::OwnNamespace(None)),
        ("10.0.4.0/24", Source::Undefined(None)),
    ] {
        assert_eq!(origin.defined_by(&define(json!({"range": range}))), expected, "{range}");
    }
}

#[test]
fn an_ipam_claims_reservation_is_of_the_claims_namespace() {
    let id = IpamClaimId { namespace: "shop".into(), name: "db".into(), uid: "one".into() };
    let owner = Ownership { network: "net".into(), ..Ownership::bare(id.holder(), pool("", None, "10.0.0.0/16")) };
    let origin = Origin::of_reservation("", ip("10.0.3.9"), Some(&owner), "");
    assert_eq!(origin.defined_by(&define(json!({}))), Source::OwnNamespace(Some("net")));
}
