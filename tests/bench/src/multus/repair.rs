//! The time from a parent link's return until a full node's pods have their interfaces again.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, in_parallel, wait_until};

use super::node::Node;
use super::stack::Ipam;
use crate::Bench;
use crate::report::{Row, Target};

pub(crate) fn run(bench: &Bench) {
    let api = &ApiServer::start();
    let (side, count) = (bench.braid(), bench.scale(110));
    let node = Node::new(api, side);
    side.install(&node.host, "static");
    let (daemon, _agent) = (node.daemon(side), node.agent(side));
    let pods = node.pods(&node.networks(Ipam::Whereabouts, 1), count);
    let _controller = node.controller(side, 1);
    in_parallel(&pods, 8, |pod| pod.call.timed("ADD"));
    let addresses = || Vec::from_iter(pods.iter().map(|pod| pod.sandbox.addresses("net1")));
    let (before, parent) = (addresses(), &node.name);

    node.host.sh(&format!("ip link delete {parent}"));
    wait_until("the daemon to miss the link", || daemon.log().matches("went with its parent link").count() >= count);
    // The events and annotations of the break are not the repair's work.
    std::thread::sleep(Duration::from_secs(3));
    let started = Instant::now();
    node.host.sh(&format!("ip link add {parent} up type veth peer name far-{parent}; ip link set far-{parent} up"));
    wait_until("the repairs", || daemon.log().matches(": repaired ").count() >= count);
    let time = started.elapsed();
    assert_eq!(addresses(), before);
    Row::new(format!("Repair of {count} pods on Whereabouts, from their parent link's return"), (time, None))
        .target(Target::AtMostMillis(5000.0))
        .print();
}
