//! The counts from which the API server's load can be estimated: for an ADD, for a DEL, and at rest.

use std::time::Duration;

use braid_testkit::{ApiServer, in_parallel};

use super::site::{Node, Site, Storage};
use super::traffic::{Traffic, kinds};
use crate::Bench;
use crate::report::{Figure, Row};

const AGENTS: usize = 10;
/// Pods come and go at a steady pace, since the controller's writes follow time and not pods.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn run(bench: &Bench) {
    let (api, braid, pods) = (&ApiServer::start(), bench.braid(), bench.scale(100));
    let site = Site::new(api, Storage::Auto);
    let (_controller, nodes) = (site.controller(braid), site.nodes(braid, AGENTS));
    let _agents = in_parallel(&nodes, 4, Node::agent);
    site.warm_up(&nodes);
    let print =
        |work: String, total: usize, among: f64| Row::new(work, (Figure::Count(total as f64 / among), None)).print();

    for verb in ["ADD", "DEL"] {
        let ((), traffic) = Traffic::during(api, || {
            for pod in 0..pods {
                nodes[pod % AGENTS].pod(pod).timed(verb);
                std::thread::sleep(PAUSE);
            }
            site.settle();
        });
        let (of_nodes, of_controller, pods) = (&traffic.node_requests, &traffic.controller_requests, pods as f64);
        let work = format!("{pods} {verb}s from {AGENTS} nodes, {PAUSE:?} apart: the nodes' requests for each");
        print(format!("{work} (in all: {})", kinds(of_nodes)), of_nodes.len(), pods);
        print(format!("… the controller's (in all: {})", kinds(of_controller)), of_controller.len(), pods);
        print("… watch events about reservations and pools".into(), traffic.record_events, pods);
        print("… watch events about the hint and the controller's Lease".into(), traffic.lease_events, pods);
    }

    let seconds = bench.scale(60) as u64;
    let ((), traffic) = Traffic::during(api, || std::thread::sleep(Duration::from_secs(seconds)));
    let (of_nodes, of_controller) = (&traffic.node_requests, &traffic.controller_requests);
    let minutes = seconds as f64 / 60.0;
    let work = format!("{AGENTS} idle agents with a pod each, for {seconds} s: requests of each, a minute");
    print(format!("{work} (in all: {})", kinds(of_nodes)), of_nodes.len(), minutes * AGENTS as f64);
    let work = format!("… the idle controller's requests, a minute (in all: {})", kinds(of_controller));
    print(work, of_controller.len(), minutes);
    let events = traffic.record_events + traffic.lease_events;
    print(
        "… watch events to each of the agents and the controller, a minute".into(),
        events,
        minutes * (AGENTS + 1) as f64,
    );
}
