//! Reservations, IPPools, NodeSlicePools and network-status.

use braid_testkit::{Daemon, wait_until};
use serde_json::{Value, json};

use super::node::*;
use super::state::{self, objects_file};
use super::{shape, versions};
use crate::release::Build::Current;

/// The parts of each kind of object that other nodes and other releases read.
const PARTS: [(&str, &[&str]); 4] = [
    (RESERVATIONS, &["/metadata/labels", "/metadata/annotations/whereabouts.braid~1v1", "/spec"]),
    (POOLS, &["/spec"]),
    (SLICES, &["/spec", "/status"]),
    (PODS, &["/metadata/annotations/k8s.v1.cni.cncf.io~1network-status"]),
];

#[test]
fn the_same_work_makes_objects_of_the_same_names_and_keys() {
    let versions = versions();
    let node = Node::new(Current);
    state::create_state(&node, Current);
    for (fixtures, (collection, pointers)) in versions.iter().flat_map(|each| PARTS.map(|parts| (each, parts))) {
        let parts = |objects: &[Value]| -> Value {
            let parts =
                |object: &Value| Value::from_iter(pointers.iter().map(|part| (*part, object.pointer(part).cloned())));
            objects.iter().map(|object| (object["metadata"]["name"].as_str().unwrap(), parts(object))).collect()
        };
        let pinned = parts(fixtures.json(&objects_file(collection)).as_array().unwrap());
        shape::assert_keeps(&parts(&API.list(collection)), &pinned, collection);
    }
}

#[test]
fn the_crds_accept_the_objects_whole() {
    for fixtures in versions() {
        let _node = Node::new(Current);
        for collection in [DEFINITIONS, RESERVATIONS, POOLS, SLICES] {
            for object in fixtures.json(&objects_file(collection)).as_array().unwrap() {
                let mut stored = API.must("POST", &format!("{collection}?fieldValidation=Strict"), Some(object));
                if stored["status"] != object["status"] {
                    stored["status"] = object["status"].clone();
                    let path = format!("{collection}/{}/status", object["metadata"]["name"].as_str().unwrap());
                    stored = API.must("PUT", &path, Some(&stored));
                }
                assert_eq!([&stored["spec"], &stored["status"]], [&object["spec"], &object["status"]]);
            }
        }
    }
}

#[test]
fn the_reconciler_keeps_what_is_in_use_and_frees_the_rest_once_its_owners_are_gone() {
    for fixtures in versions() {
        let node = state::restore(fixtures, Current);
        let before = (reservations(), pool_entries());
        node.run(Current, "ip-reconciler");
        assert_eq!((reservations(), pool_entries()), before);

        // Only the annotation says on which node a deleted pod was, and for which set an address is parked.
        for collection in [PODS, SETS, NODES] {
            API.must("DELETE", &format!("{collection}?gracePeriodSeconds=0"), None);
        }
        node.run(Current, "ip-reconciler");
        assert_eq!((reservations(), pool_entries()), Default::default());
    }
}

#[test]
fn the_controller_leaves_a_node_its_slice() {
    for fixtures in versions() {
        let node = state::restore(fixtures, Current);
        // Otherwise the addresses that the node holds would tell which slice is its own.
        for collection in [RESERVATIONS, POOLS] {
            API.must("DELETE", collection, None);
        }
        create_node("node2");
        let _controller = Daemon::start(node.command(Current, "node-slice-controller"));
        wait_until("a slice for node2", || slices().len() == 2);
        assert_eq!(json!(slices()), json!({"node1": "10.64.0.64/26", "node2": "10.64.0.0/26"}));
    }
}
