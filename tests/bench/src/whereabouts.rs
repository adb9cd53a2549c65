//! Address allocation: single calls, bursts, and how the cost follows the number of addresses held.
//!
//! Each measurement has a namespace of its own on one real API server. A time runs from the plugin's start to its exit.

mod beside;
mod site;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Daemon, in_parallel};

pub(crate) use self::site::start_agent;
use self::site::{Node, Site, Storage, add};
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

pub fn run(bench: &Bench) {
    let api = &ApiServer::start();
    single_calls(bench, api);
    let empty = per_address_growth(bench, api, 0);
    bursts(bench, api);
    beside::run(bench, api);
    // Last, since these leave the server with much to keep.
    many_held(bench, api, &empty);
}

/// ADDs and then their DELs, one at a time.
struct Series {
    add: Cost,
    del: Cost,
}

/// Of one call.
struct Cost {
    time: Figure,
    requests: Figure,
}

impl Series {
    /// The first call is left out: it makes the pool and the connection.
    fn of(api: &ApiServer, node: &Node<'_>, count: usize) -> Self {
        add(&node.pod(0));
        let cost = |verb| {
            let before = api.requests().len();
            let time = Figure::median((1..=count).map(|pod| node.pod(pod).timed(verb).1));
            Cost { time, requests: Figure::Count((api.requests().len() - before) as f64 / count as f64) }
        };
        Self { add: cost("ADD"), del: cost("DEL") }
    }

    fn with_held(api: &ApiServer, side: Side<'_>, storage: Storage, held: usize, count: usize) -> Self {
        let site = Site::new(api, storage);
        site.hold(side, 1..=held);
        let node = site.node(side, "node");
        let _agent = node.agent();
        Self::of(api, &node, count)
    }
}

fn single_calls(bench: &Bench, api: &ApiServer) {
    let (count, braid) = (bench.scale(40), bench.braid());
    let floor = Figure::median(Site::new(api, Storage::Pool).bare_creates(bench.scale(200)));
    let (pool, peer) = bench.both(|side| Series::with_held(api, side, Storage::Pool, 0, count));
    let per_address = Series::with_held(api, braid, Storage::PerAddress, 0, count);
    let alone = Series::of(api, &Site::new(api, Storage::Pool).node(braid, "node"), count);
    for (how, ours, served) in [
        ("pool storage", pool, true),
        ("per-address storage", per_address, true),
        ("pool storage, no agent", alone, false),
    ] {
        let (theirs_add, theirs_del) = peer.as_ref().map(|peer| (&peer.add, &peer.del)).unzip();
        for (verb, ours, theirs) in [("ADD", ours.add, theirs_add), ("DEL", ours.del, theirs_del)] {
            Row::new(format!("Whereabouts {verb}, empty range, {how}"), (ours.time, theirs.map(|cost| cost.time)))
                .reference("a bare API create", floor)
                .print();
            let row = Row::new("… its API requests", (ours.requests, theirs.map(|cost| cost.requests)));
            if served && verb == "ADD" { row.target(Target::AtMost(2.0)) } else { row }.print();
        }
    }
}

/// Of a whole burst.
struct Burst {
    time: Duration,
    server_cpu: Duration,
    requests: usize,
    /// For the DELs of the same pods, if they were run.
    release: Option<Duration>,
}

impl Burst {
    fn of(bench: &Bench, api: &ApiServer, side: Side<'_>, storage: Storage, nodes: usize, held: usize) -> Self {
        let site = Site::new(api, storage);
        site.hold(side, 1..=held);
        let nodes = site.nodes(side, nodes);
        let _agents = in_parallel(&nodes, 4, Node::agent);
        let calls = Vec::from_iter((0..bench.scale(100)).map(|pod| nodes[pod % nodes.len()].pod(pod)));
        let (requests, cpu, started) = (api.requests().len(), api.cpu_time(), Instant::now());
        let addresses = in_parallel(&calls, bench.scale(50), |call| add(call).0);
        let (time, server_cpu) = (started.elapsed(), api.cpu_time() - cpu);
        assert_eq!(BTreeSet::from_iter(addresses).len(), calls.len(), "an address was issued twice");
        let (requests, started) = (api.requests().len() - requests, Instant::now());
        // Once is enough: where the nodes are most in each other's way, at the size that upstream gets through soonest.
        let release = (nodes.len() > 1 && held == 0).then(|| {
            in_parallel(&calls, bench.scale(50), |call| call.timed("DEL"));
            started.elapsed()
        });
        Self { time, server_cpu, requests, release }
    }
}

fn bursts(bench: &Bench, api: &ApiServer) {
    let (braid, many) = (bench.braid(), bench.scale(1000));
    let fleet = bench.scale(20);
    // Each with its targets for pool storage and for per-address storage.
    for (nodes, held, targets) in
        [(1, 0, [10.0, 10.0]), (1, many, [20.0, 20.0]), (fleet, 0, [3.0, 10.0]), (fleet, many, [3.0, 10.0])]
    {
        // Upstream takes long enough for one run to be steady.
        let peer = bench.upstream().map(|side| Burst::of(bench, api, side, Storage::Pool, nodes, held));
        for ((storage, name), target) in
            [(Storage::Pool, "pool"), (Storage::PerAddress, "per-address")].into_iter().zip(targets)
        {
            // So does a fleet on a large pool.
            let repeats = if nodes > 1 && held > 0 && storage == Storage::Pool { 1 } else { bench.scale(3) };
            let mut runs = Vec::from_iter((0..repeats).map(|_| Burst::of(bench, api, braid, storage, nodes, held)));
            runs.sort_by_key(|burst| burst.time);
            let ours = &runs[runs.len() / 2];
            let both = |figure: fn(&Burst) -> Figure| (figure(ours), peer.as_ref().map(figure));
            let (calls, width) = (bench.scale(100), bench.scale(50));
            let from = if nodes == 1 { "one node".to_owned() } else { format!("{nodes} nodes") };
            let work = format!("{calls} ADDs from {from}, {width} at a time, {held} held, {name} storage");
            Row::new(work, both(|burst| burst.time.into()))
                .reference("the API server's and etcd's CPU time", ours.server_cpu)
                .target(Target::TimesBetter(target))
                .print();
            Row::new("… their API requests", both(|burst| Figure::Count(burst.requests as f64))).print();
            if let Some(time) = ours.release {
                Row::new("… their DELs", (time, peer.as_ref().and_then(|peer| peer.release).map(Figure::from))).print();
            }
        }
    }
}

/// What an agent with per-address storage costs at one size.
struct Growth {
    series: Series,
    start: Duration,
    memory: Figure,
}

fn per_address_growth(bench: &Bench, api: &ApiServer, held: usize) -> Growth {
    let (site, braid) = (Site::new(api, Storage::PerAddress), bench.braid());
    // The agent keeps runs of addresses, so a gap after each is its worst case.
    site.hold(braid, (1..).step_by(2).take(held));
    let (node, started) = (site.node(braid, "node"), Instant::now());
    let agent = node.agent();
    let start = started.elapsed();
    let series = Series::of(api, &node, bench.scale(200));
    Growth { series, start, memory: Figure::Mib(agent.as_ref().map(Daemon::peak_mib).expect("Braid has an agent")) }
}

fn many_held(bench: &Bench, api: &ApiServer, empty: &Growth) {
    let (few, many) = (bench.scale(5000), bench.scale(50_000));
    let (pool, peer) = bench.both(|side| Series::with_held(api, side, Storage::Pool, few, bench.scale(5)).add.time);
    Row::new(format!("Whereabouts ADD, {few} held, pool storage"), (pool, peer)).print();
    let small = per_address_growth(bench, api, few);
    Row::new(format!("Whereabouts ADD, {few} held, per-address storage"), (small.series.add.time, peer))
        .target(Target::TimesBetter(100.0))
        .print();

    let large = per_address_growth(bench, api, many);
    let row =
        |what: &str, figure: Figure| Row::new(format!("{what}, {many} held, per-address storage"), (figure, None));
    row("Whereabouts ADD", large.series.add.time)
        .reference("an empty range", empty.series.add.time)
        .target(Target::WithinReference(1.5))
        .print();
    for (what, large, small) in [
        ("Whereabouts DEL", large.series.del.time, small.series.del.time),
        ("The agent's start", large.start.into(), small.start.into()),
    ] {
        row(what, large).reference("a tenth as many", small).target(Target::WithinReference(10.0)).print();
    }
    row("The agent's peak memory", large.memory)
        .reference("a tenth as many", small.memory)
        .target(Target::AtMost(30.0))
        .print();
}
