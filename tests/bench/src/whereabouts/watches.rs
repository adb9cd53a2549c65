//! Whether the watch events that a pod causes grow with the number of agents.

use std::time::Instant;

use braid_testkit::{ApiServer, in_parallel};

use super::site::{Node, Site, Storage};
use super::traffic::Traffic;
use crate::Bench;
use crate::report::{Figure, Row, Target};

/// The controller's limits: five hints a second while a range runs out, and a renewal of its Lease every five seconds.
const LEASE_WRITES_A_SECOND: f64 = 5.2;

struct Events {
    for_each_pod: Figure,
    of_leases_to_each_watcher_a_second: Figure,
}

/// Pods come and go on agents that all use the range.
fn events(bench: &Bench, api: &ApiServer, agents: usize, pods: usize) -> Events {
    let (site, braid) = (Site::new(api, Storage::Auto), bench.braid());
    let (_controller, nodes) = (site.controller(braid), site.nodes(braid, agents));
    let _agents = in_parallel(&nodes, 4, Node::agent);
    site.warm_up(&nodes);
    let calls = Vec::from_iter((0..pods).map(|pod| nodes[pod % agents].pod(pod)));
    let started = Instant::now();
    let ((), traffic) = Traffic::during(api, || {
        for verb in ["ADD", "DEL"] {
            in_parallel(&calls, 4, |call| call.timed(verb));
            site.settle();
        }
    });
    assert!(traffic.record_events >= 2 * pods, "the metrics lack the events that the controller was sent");
    // The controller watches the Leases too.
    let watcher_seconds = (agents + 1) as f64 * started.elapsed().as_secs_f64();
    Events {
        for_each_pod: Figure::each(traffic.record_events, pods),
        of_leases_to_each_watcher_a_second: Figure::Count(traffic.lease_events as f64 / watcher_seconds),
    }
}

pub(crate) fn run(bench: &Bench) {
    let (api, agents, pods) = (&ApiServer::start(), bench.scale(100), bench.scale(500));
    let [few, many] = [agents / 10, agents].map(|agents| events(bench, api, agents, pods));
    Row::new(format!("Watch events for each pod that comes and goes, {agents} agents"), (many.for_each_pod, None))
        .reference("a tenth as many agents", few.for_each_pod)
        .target(Target::WithinReference(1.5))
        .print();
    let work = "… apart from those of the hint and the controller's Lease: to each watcher, a second";
    Row::new(work, (many.of_leases_to_each_watcher_a_second, None))
        .reference("a tenth as many agents", few.of_leases_to_each_watcher_a_second)
        .target(Target::AtMost(LEASE_WRITES_A_SECOND))
        .print();
}
