//! Many pods at once, from one node and from many.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, in_parallel};

use super::site::{Node, Site, Storage, add};
use super::traffic::Traffic;
use crate::call::Call;
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

/// Of a whole burst of ADDs.
pub(super) struct Burst {
    pub(super) time: Duration,
    server_cpu: Duration,
    pub(super) traffic: Traffic,
    calls: Vec<Call>,
}

impl Burst {
    pub(super) fn of(bench: &Bench, api: &ApiServer, nodes: &[Node<'_>], pods: usize) -> Self {
        let calls = Vec::from_iter((0..pods).map(|pod| nodes[pod % nodes.len()].pod(pod)));
        let ((time, server_cpu), traffic) = Traffic::during(api, || {
            let (cpu, started) = (api.cpu_time(), Instant::now());
            let addresses = in_parallel(&calls, width(bench), |call| add(call).0);
            let cost = (started.elapsed(), api.cpu_time() - cpu);
            assert_eq!(BTreeSet::from_iter(addresses).len(), pods, "an address was issued twice");
            cost
        });
        Self { time, server_cpu, traffic, calls }
    }

    pub(super) fn requests_for_each_add(&self) -> Figure {
        Figure::each(self.traffic.node_requests.len(), self.calls.len())
    }

    fn delete_all(&self, bench: &Bench) -> Duration {
        let started = Instant::now();
        in_parallel(&self.calls, width(bench), |call| call.timed("DEL"));
        started.elapsed()
    }
}

pub(super) fn width(bench: &Bench) -> usize {
    bench.scale(50)
}

#[derive(Clone, Copy)]
struct Scenario {
    nodes: usize,
    held: usize,
    storage: Storage,
    /// Whether the agents have used the range before.
    is_warm: bool,
    with_dels: bool,
}

/// The burst, and the time of its pods' DELs.
type Outcome = (Burst, Option<Duration>);

impl Scenario {
    fn run(self, bench: &Bench, api: &ApiServer, side: Side<'_>) -> Outcome {
        let site = Site::new(api, self.storage);
        site.hold(side, 1..=self.held);
        let (_controller, nodes) = (site.controller(side), site.nodes(side, self.nodes));
        let _agents = in_parallel(&nodes, 4, Node::agent);
        // Upstream keeps nothing between calls.
        if self.is_warm && side.is_braid {
            site.warm_up(&nodes);
        }
        let burst = Burst::of(bench, api, &nodes, bench.scale(100));
        let dels = self.with_dels.then(|| burst.delete_all(bench));
        (burst, dels)
    }

    fn median_of_three(self, bench: &Bench, api: &ApiServer) -> Outcome {
        let mut runs = Vec::from_iter((0..bench.scale(3)).map(|_| self.run(bench, api, bench.braid())));
        runs.sort_by_key(|(burst, _)| burst.time);
        runs.swap_remove(runs.len() / 2)
    }
}

pub(crate) fn run(bench: &Bench) {
    let (api, fleet, many) = (&ApiServer::start(), bench.scale(20), bench.scale(1000));
    for (nodes, held, target) in [(1, 0, 10.0), (1, many, 20.0), (fleet, 0, 15.0), (fleet, many, 60.0)] {
        // The DELs once: where the nodes are most in each other's way, at the size that upstream gets through soonest.
        let usual = Scenario { nodes, held, storage: Storage::Auto, is_warm: true, with_dels: nodes > 1 && held == 0 };
        // Upstream takes long enough for one run to be steady.
        let (peer, peer_dels) = bench.upstream().map(|side| usual.run(bench, api, side)).unzip();
        let times = |ours: &Burst| (ours.time, peer.as_ref().map(|peer| peer.time.into()));
        let requests = |ours: &Burst| (ours.requests_for_each_add(), peer.as_ref().map(Burst::requests_for_each_add));

        let (ours, dels) = usual.median_of_three(bench, api);
        let from = if nodes == 1 { "one node".to_owned() } else { format!("{nodes} nodes") };
        let work = format!("{} ADDs from {from}, {} at a time, {held} held", bench.scale(100), width(bench));
        Row::new(work, times(&ours))
            .reference("the API server's and etcd's CPU time", ours.server_cpu)
            .target(Target::TimesBetter(target))
            .print();
        Row::new("… the nodes' API requests for each ADD", requests(&ours)).target(Target::AtMost(1.3)).print();
        let by_controller = Figure::each(ours.traffic.controller_requests.len(), ours.calls.len());
        Row::new("… the controller's", (by_controller, None)).print();
        if let Some(time) = dels {
            Row::new("… their DELs", (time, peer_dels.flatten().map(Figure::from))).print();
        }
        if nodes == 1 {
            continue;
        }
        let usual = Scenario { with_dels: false, ..usual };
        for (how, scenario) in [
            ("on agents that have not used the range", Scenario { is_warm: false, ..usual }),
            ("with pool storage", Scenario { storage: Storage::Pool, ..usual }),
            ("with per-address storage", Scenario { storage: Storage::PerAddress, ..usual }),
        ] {
            let (ours, _) = scenario.run(bench, api, bench.braid());
            Row::new(format!("… the same {how}"), times(&ours)).print();
            Row::new("… … the nodes' API requests for each ADD", requests(&ours)).print();
        }
    }
}
