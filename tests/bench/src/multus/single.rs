//! One pod's ADD at a time, and what the shim and the daemon add to it.

use std::cell::RefCell;
use std::time::Duration;

use braid_testkit::ApiServer;

use super::node::Node;
use super::stack::Ipam;
use super::{let_settle, quiet_add};
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side, floor};

const EXTRA_NETWORKS: [usize; 2] = [1, 4];

pub(crate) fn run(bench: &Bench) {
    single_pods(bench);
    overhead(bench, &ApiServer::start());
}

/// Each side has an API server of its own, since Braid's nodes write more where they see upstream at work.
fn single_pods(bench: &Bench) {
    let count = bench.scale(40);
    let apis = bench.both(|_| ApiServer::start());
    let nodes = bench.both(|side| {
        let node = Node::new(side.of(&apis), side);
        let networks = node.networks(Ipam::Whereabouts, 4);
        let daemons = (node.daemon(side), node.agent(side), node.controller(side, networks.len()));
        (daemons, networks, node)
    });
    let floors = floors(bench.braid(), &ApiServer::start(), count);
    let rows = [("1 Whereabouts network", 5.0), ("4 Whereabouts networks", 6.0)];
    for (((networks, times), extra), floor) in rows.into_iter().zip(EXTRA_NETWORKS).zip(floors) {
        let pods = bench.both(|side| {
            let (_, networks, node) = side.of(&nodes);
            let mut pods = node.pods(&networks[..extra], count + 1).into_iter();
            // The first makes the bridge, the pools and the connections.
            quiet_add(&pods.next().expect("a pod"));
            let_settle();
            (RefCell::new(pods), side.of(&apis).requests().len())
        });
        let add = |side: Side<'_>| quiet_add(&side.of(&pods).0.borrow_mut().next().expect("a pod"));
        Row::new(format!("Pod ADD, bridge and {networks}"), bench.alternating(count, add))
            .reference("its links and API writes alone", floor)
            .target(Target::TimesBetter(times))
            .print();
        let_settle();
        let requests = bench.both(|side| Figure::each(side.of(&apis).requests().len() - side.of(&pods).1, count));
        Row::new("… its API requests, with events", requests).print();
    }
}

/// With no Multus and no allocator: each link with a `static` address, a bare create for each extra network, and the status.
fn floors(side: Side<'_>, api: &ApiServer, count: usize) -> [Figure; 2] {
    let node = Node::new(api, side);
    side.install(&node.host, "static");
    let _daemon = node.daemon(side);
    node.networks(Ipam::HostLocal, 4);
    let mut creates = floor::bare_creates(api, &node.name, count * EXTRA_NETWORKS.iter().sum::<usize>()).into_iter();
    let mut number = 0;
    EXTRA_NETWORKS.map(|extra| {
        Figure::median(node.pods(&[], count).iter().map(|pod| {
            number += 1;
            let calls = node.static_delegates(&pod.sandbox, number);
            let_settle();
            let links: Duration = calls[..=extra].iter().map(|call| call.timed("ADD").1).sum();
            links + creates.by_ref().take(extra).sum::<Duration>() + pod.bare_status_write(api)
        }))
    })
}

/// Each ADD through Multus is paired with the same plugins' ADDs, called directly.
fn overhead(bench: &Bench, api: &ApiServer) {
    let count = bench.scale(60);
    let nodes = bench.both(|side| {
        let node = Node::new(api, side);
        let daemon = node.daemon(side);
        let networks = node.networks(Ipam::HostLocal, 1);
        (daemon, networks, node)
    });
    for (extra, kind) in ["no extra network", "1 extra network"].into_iter().enumerate() {
        let mut floor = Vec::new();
        let added = bench.alternating(count, |side| {
            let (_, networks, node) = side.of(&nodes);
            let (pod, bare) = (node.pods(&networks[..extra], 1).remove(0), node.sandboxes(1).remove(0));
            let direct = node.delegates(&bare, extra);
            let_settle();
            let direct: Duration = direct.iter().map(|call| call.timed("ADD").1).sum();
            let added = quiet_add(&pod).saturating_sub(direct);
            let_settle();
            floor.push(pod.bare_status_write(api));
            added
        });
        Row::new(format!("Shim and daemon on top of the plugins, {kind}"), added)
            .reference("a write of the pod's status by way of kubectl proxy", Figure::median(floor))
            .target(Target::TimesBetter(3.0))
            .print();
    }
}
