//! Whether a node's costs follow the number of addresses that the cluster holds, and what the controller pays for them.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Daemon};

use super::single::Series;
use super::site::{Site, Storage, add};
use crate::Bench;
use crate::report::{Figure, Row, Target};

/// At one size.
struct Costs {
    series: Series,
    agent_start: Figure,
    agent_memory: Figure,
    controller_start: Duration,
    controller_memory: Figure,
}

impl Costs {
    fn with_held(bench: &Bench, api: &ApiServer, held: usize) -> Self {
        let (site, braid) = (Site::new(api, Storage::Auto), bench.braid());
        // A gap after each address is the worst case for a summary of the free ones.
        site.hold(braid, (1..).step_by(2).take(held));
        let started = Instant::now();
        let controller = site.controller(braid);
        let controller_start = started.elapsed();

        // Each start but the first finds live pods on the node. It lasts until an ADD, so that no work can hide after it.
        let node = site.node(braid, "node");
        let agent_start = Figure::median((0..9).map(|restart| {
            let started = Instant::now();
            let _agent = node.agent();
            add(&node.pod(1_000_000 + restart));
            started.elapsed()
        }));
        let agent = node.agent();
        let series = Series::of(api, &node, bench.scale(200));
        site.settle();
        let peak = |daemon: Option<Daemon>| Figure::Mib(daemon.expect("Braid has this daemon").peak_mib());
        Self { series, agent_start, agent_memory: peak(agent), controller_start, controller_memory: peak(controller) }
    }
}

pub(crate) fn run(bench: &Bench) {
    let (api, held) = (&ApiServer::start(), bench.scale(250_000));
    // A new API server is slow at first, which would flatter the large range.
    let [_, empty, large] = [0, 0, held].map(|held| Costs::with_held(bench, api, held));
    let row = |what: &str, figure: fn(&Costs) -> Figure| {
        Row::new(format!("{what}, {held} held"), (figure(&large), None)).reference("an empty range", figure(&empty))
    };
    let steady = Target::WithinReference(1.5);
    row("Whereabouts ADD", |costs| costs.series.add.time).target(steady).print();
    row("Whereabouts DEL", |costs| costs.series.del.time).print();
    row("The agent's start, to the end of its first ADD", |costs| costs.agent_start).target(steady).print();
    row("The agent's peak memory", |costs| costs.agent_memory).target(steady).print();
    row("The controller's start, to its first hint", |costs| costs.controller_start.into()).print();
    row("The controller's peak memory", |costs| costs.controller_memory).target(Target::AtMost(100.0)).print();
}
