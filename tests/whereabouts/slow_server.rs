//! An API server that falls silent, or that asks its clients to wait.

use std::time::{Duration, Instant};

use braid_testkit::{Tunnel, wait_until};
use serde_json::json;

use crate::site::*;

#[test]
fn a_watch_whose_connection_stays_open_and_carries_nothing_is_noticed_and_replaced() {
    let site = Site::new();
    let node = site.node("n");
    let tunnel = Tunnel::to(&API);
    node.point_at(&tunnel.url, &node.token);
    let config = network(json!({"range": "10.0.0.0/24", "storage": "per-address"}));
    let agent = node.agent();
    assert_eq!(add(&node.pod("p", &config)), "10.0.0.1/24");

    tunnel.freeze_open_connections();
    agent.wait_for_log("the watch on leases failed");
    API.must("DELETE", &format!("{}/10.0.0.1", site.path(RESERVATIONS)), None);
    wait_until("the agent to see the loss and repair it", || site.reservation("10.0.0.1").is_some());
}

#[test]
fn a_request_that_is_turned_away_is_repeated_when_the_server_says_and_no_sooner() {
    // The second is longer than a silent server is given.
    for (status, seconds) in [(503, 2), (429, 9)] {
        let site = Site::new();
        let node = site.node("n");
        let (relay, call) = (node.relay(), node.pod("p", &network(json!({"range": "10.0.0.0/24"}))));
        relay.turn_away_once("POST", status, seconds);
        let started = Instant::now();
        assert_eq!(add(&call), "10.0.0.1/24");
        assert!(started.elapsed() >= Duration::from_secs(seconds), "{status}");
    }
}
