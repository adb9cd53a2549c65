//! The daemon in a cluster with thousands of networks that its node does not use.

use std::ops::Range;

use braid_testkit::ApiServer;
use serde_json::json;

use super::node::Node;
use super::quiet_add;
use super::stack::{self, Ipam};
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

pub(crate) fn run(bench: &Bench) {
    let api = &ApiServer::start();
    let many = bench.scale(5000);
    let config = stack::macvlan("idle", "eth1", Ipam::Whereabouts, 0).to_string();
    let network = |n: usize| {
        let metadata = json!({"namespace": "default", "name": format!("idle-{n}"),
            "uid": format!("00000000-0000-4000-8000-{n:012}")});
        json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "metadata": metadata,
            "spec": {"config": config}})
    };
    let measure = |side: Side<'_>| {
        let node = Node::new(api, side);
        let start = Figure::median((0..5).map(|_| node.timed_daemon(side).1));
        let daemon = node.daemon(side);
        let pods = node.pods(&node.networks(Ipam::HostLocal, 1), bench.scale(20));
        [start, Figure::median(pods.iter().map(quiet_add)), Figure::Mib(daemon.peak_mib())]
    };
    let store = |numbers: Range<usize>| {
        api.store("network-attachment-definitions", numbers.map(network));
        // A current listing waits for the API server to learn of them, which the first daemon would otherwise do.
        api.must("GET", "/apis/k8s.cni.cncf.io/v1/network-attachment-definitions?limit=1", None);
    };
    store(0..many / 10);
    let tenth = measure(bench.braid());
    store(many / 10..many);
    let (ours, peer) = bench.both(measure);
    for (at, what) in
        ["The Multus daemon's start", "Pod ADD", "The Multus daemon's peak memory"].into_iter().enumerate()
    {
        Row::new(format!("{what}, {many} NADs"), (ours[at], peer.map(|peer| peer[at])))
            .reference("a tenth as many", tenth[at])
            .target(if at == 0 { Target::TimesBetter(2.0) } else { Target::WithinReference(10.0) })
            .print();
    }
}
