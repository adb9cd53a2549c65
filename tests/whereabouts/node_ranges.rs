//! `ipRanges[].nodeSelector`: ranges that apply to only some nodes.

use braid_testkit::wait_for;
use serde_json::{Value, json};

use crate::ownership::StatefulSet;
use crate::site::*;

fn racks() -> Value {
    network(json!({"ipRanges": [
        {"range": "10.1.0.0/24", "nodeSelector": {"example.com/Rack": "a"}},
        {"range": "10.2.0.0/24", "nodeSelector": {"example.com/Rack": "b", "fast": "yes"}}]}))
}

/// A node with its Node object.
fn node_in(site: &Site, rack: &str) -> Node {
    let name = format!("{}-{rack}", site.namespace);
    let labels = json!({"example.com/Rack": rack, "fast": "yes"});
    API.must("POST", "/api/v1/nodes", Some(&json!({"metadata": {"name": name, "labels": labels}})));
    site.node(&name)
}

fn relabel(node: &Node, labels: Value) {
    API.must("PATCH", &format!("/api/v1/nodes/{}", node.name), Some(&json!({"metadata": {"labels": labels}})));
}

#[test]
fn a_node_issues_from_the_ranges_that_match_all_its_labels_and_from_those_with_no_selector() {
    let _turn = no_nodes();
    let (site, mut config) = (Site::new(), racks());
    let [a, b, c] = ["a", "b", "c"].map(|rack| node_in(&site, rack));
    let _agent = b.agent();
    let mut calls = vec![a.pod("a", &config), b.pod("b", &config)];
    assert_eq!([add(&calls[0]), add(&calls[1])], ["10.1.0.1/24", "10.2.0.1/24"]);

    relabel(&b, json!({"fast": null}));
    for node in [&b, &c] {
        let refused = node.pod("refused", &config).must_fail("ADD");
        assert_mentions(&refused.msg, &["no nodeSelector", &node.name, "example.com/Rack=a"]);
    }
    config["ipam"]["reserve_requested_ips"] = true.into();
    let elsewhere = a.pod("elsewhere", &config).with("runtimeConfig", json!({"ips": ["10.2.0.9"]}));
    assert_mentions(&elsewhere.must_fail("ADD").msg, &["10.2.0.9", "example.com/Rack=b,fast=yes", &a.name]);

    config["ipam"]["range"] = "fd00::/64".into();
    calls.extend([a.pod("both", &config), c.pod("common", &config)]);
    assert_eq!([add(&calls[2]), add(&calls[3])], ["fd00::1/64 10.1.0.2/24", "fd00::2/64"]);
    for call in calls {
        call.must("CHECK");
        call.del();
    }
    site.assert_empty(&[&a, &b, &c]);
}

#[test]
fn when_labels_change_running_pods_keep_their_addresses_and_are_told_and_new_pods_follow_the_labels() {
    let _turn = no_nodes();
    let (site, config) = (Site::new(), racks());
    let node = node_in(&site, "a");
    let (_agent, running) = (node.agent(), node.tenant("running", &config));
    assert_eq!(add(&running), "10.1.0.1/24");

    relabel(&node, json!({"example.com/Rack": "b"}));
    let later = node.tenant("later", &config);
    assert_eq!([add(&later), add(&running)], ["10.2.0.1/24", "10.1.0.1/24"]);
    let events = wait_for("the event", || Some(site.events("NodeLeftRange")).filter(|events| !events.is_empty()));
    assert_eq!(events.len(), 1);
    assert_mentions(&events[0], &["net1 keeps 10.1.0.1", "example.com/Rack=a", "10.1.0.0/24"]);
    for call in [running, later] {
        call.must("CHECK");
        call.del();
    }
    site.assert_empty(&[&node]);
}

#[test]
fn a_sticky_address_is_replaced_and_freed_when_its_pod_moves_to_another_rack() {
    let _turn = no_nodes();
    let (site, mut config) = (Site::new(), racks());
    config["ipam"]["sticky"] = true.into();
    let (a, b, set) = (node_in(&site, "a"), node_in(&site, "b"), StatefulSet::create(&site));
    let first = set.pod("db-0", &a, "first", &config);
    assert_eq!(add(&first), "10.1.0.1/24");
    first.del();
    assert_eq!(add(&set.pod("db-0", &b, "second", &config)), "10.2.0.1/24");
    assert_eq!(site.reserved(), ["10.2.0.1"]);
}

#[test]
fn one_range_that_is_listed_for_two_racks_gives_a_pod_one_address() {
    let _turn = no_nodes();
    let range = |rack: &str| json!({"range": "10.1.0.0/24", "nodeSelector": {"example.com/Rack": rack}});
    let config = network(json!({"ipRanges": [range("a"), range("b")], "reserve_requested_ips": true}));
    let site = Site::new();
    let node = node_in(&site, "b");
    let asking = node.pod("asking", &config).with("runtimeConfig", json!({"ips": ["10.1.0.9"]}));
    for (call, address) in [(node.pod("any", &config), "10.1.0.1/24"), (asking, "10.1.0.9/24")] {
        assert_eq!([add(&call), add(&call)], [address; 2]);
        call.must("CHECK");
        call.del();
    }
    site.assert_empty(&[&node]);
}
