//! Two NetworkAttachmentDefinitions whose ranges overlap, on nodes that have only the chart's permissions.
//!
//! A network with no reservations reads its own definition, to tell a neighbour's pool from one that it has left behind.

use braid_testkit::ApiServer;
use serde_json::json;

use crate::site::*;

#[test]
fn a_network_skips_its_neighbours_address_only_if_it_uses_reservations() {
    let site = Site::new();
    let (nodes, token) = (["a", "b"].map(|name| site.node(name)), site.token_of("agent"));
    nodes.iter().for_each(|node| node.point_at(ApiServer::URL, &token));
    let _agent = nodes[0].agent();
    let define = |name: &str, range: &str, uses_reservations: bool| {
        let mut config = network(json!({"range": range, "enable_overlapping_ranges": uses_reservations}));
        config["name"] = name.into();
        API.create_network(&site.namespace, name, &config);
        config
    };
    let wide = define("wide", "10.148.0.0/16", true);
    let neighbours = [
        (define("reserving", "10.148.0.0/17", true), "10.148.0.2/17"),
        (define("independent", "10.148.0.0/18", false), "10.148.0.1/18"),
    ];
    let first = nodes[0].tenant("first", &wide);
    assert_eq!(add(&first), "10.148.0.1/16");

    for node in &nodes {
        for (config, expected) in &neighbours {
            let second = node.tenant(&format!("{}-on-{}", text(&config["name"]), node.name), config);
            assert_eq!(add(&second), *expected, "on node {}", node.name);
            second.del();
        }
    }
    first.del();
    site.assert_empty(&nodes.each_ref());
}
