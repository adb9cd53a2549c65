//! `by_ordinal`: a replica's address follows from its number.

use serde_json::json;

use crate::ownership::StatefulSet;
use crate::site::*;

#[test]
fn a_replica_gets_the_address_at_its_position_in_any_order_and_on_any_node() {
    for storage in [json!({}), json!({"sticky": true}), json!({"enable_overlapping_ranges": false})] {
        let mut config = network(storage);
        config["ipam"]["by_ordinal"] = true.into();
        config["ipam"]["gateway"] = "10.0.0.1".into();
        config["ipam"]["ipRanges"] =
            json!([{"range": "10.0.0.0/24", "exclude": ["10.0.0.3/32"]}, {"range": "fd00::10-fd00::20/64"}]);
        let site = Site::new();
        let (one, two, set) = (site.node("one"), site.node("two"), StatefulSet::create(&site));
        let _agent = two.agent();
        let (first, zero) = (set.pod("db-1", &one, "first", &config), set.pod("db-0", &two, "zero", &config));
        assert_eq!([add(&first), add(&zero)], ["10.0.0.4/24 fd00::11/64", "10.0.0.2/24 fd00::10/64"]);

        let moved = set.pod("db-1", &two, "moved", &config);
        assert_mentions(&moved.must_fail("ADD").msg, &["10.0.0.4", "/db-1"]);
        moved.del();
        first.del();
        assert_eq!(add(&moved), "10.0.0.4/24 fd00::11/64");
        moved.must("CHECK");
    }
}

#[test]
fn a_pod_that_cannot_have_an_address_by_ordinal_is_told_why_and_leaves_nothing() {
    let (site, config) = (Site::new(), network(json!({"range": "10.0.0.1-10.0.0.3/24", "by_ordinal": true})));
    let (node, set) = (site.node("n"), StatefulSet::create(&site));
    API.create_pod(&site.namespace, "web-2", "n", &json!({}));
    let sliced = network(json!({"range": "10.0.0.0/24", "by_ordinal": true, "node_slice_size": "/28"}));
    for (call, words) in [
        (node.tenant("web-2", &config), ["by_ordinal", "web-2 has no ordinal"]),
        (set.pod("db-3", &node, "a", &config), ["by_ordinal has no address for ordinal 3", "has 3"]),
        (
            set.pod("db-0", &node, "b", &config).with("runtimeConfig", json!({"ips": ["10.0.0.2"]})),
            ["by_ordinal", "\"ips\""],
        ),
        (set.pod("db-1", &node, "c", &sliced), ["by_ordinal", "node_slice_size"]),
    ] {
        assert_mentions(&call.must_fail("ADD").msg, &words);
    }
    site.assert_empty(&[&node]);

    assert_eq!(add(&node.pod("stranger", &network(json!({"range": "10.0.0.0/24"})))), "10.0.0.1/24");
    let refused = set.pod("db-0", &node, "d", &config).must_fail("ADD");
    assert_mentions(&refused.msg, &["by_ordinal gives replica 0", "10.0.0.1", "default/stranger"]);
}
