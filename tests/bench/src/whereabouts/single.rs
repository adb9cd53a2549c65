//! One call at a time, in an empty range and in one with thousands of addresses held.

use braid_testkit::ApiServer;

use super::site::{Node, Site, Storage, add};
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

/// ADDs and then their DELs, one at a time.
pub(super) struct Series {
    pub(super) add: Cost,
    pub(super) del: Cost,
}

/// Of one call.
pub(super) struct Cost {
    pub(super) time: Figure,
    requests: Figure,
}

impl Series {
    /// The first call is left out: it opens the connection and reads the hint.
    pub(super) fn of(api: &ApiServer, node: &Node<'_>, count: usize) -> Self {
        add(&node.pod(0));
        let cost = |verb| {
            let before = api.requests().len();
            let time = Figure::median((1..=count).map(|pod| node.pod(pod).timed(verb).1));
            Cost { time, requests: Figure::each(api.requests().len() - before, count) }
        };
        Self { add: cost("ADD"), del: cost("DEL") }
    }

    fn with_held(api: &ApiServer, side: Side<'_>, storage: Storage, held: usize, count: usize) -> Self {
        let site = Site::new(api, storage);
        site.hold(side, 1..=held);
        let (_controller, node) = (site.controller(side), site.node(side, "node"));
        let _agent = node.agent();
        Self::of(api, &node, count)
    }

    fn without_agent(api: &ApiServer, side: Side<'_>, count: usize) -> Self {
        let site = Site::new(api, Storage::Auto);
        let _controller = site.controller(side);
        Self::of(api, &site.node(side, "node"), count)
    }

    fn without_controller(api: &ApiServer, side: Side<'_>, count: usize) -> Self {
        let site = Site::new(api, Storage::Auto);
        let node = site.node(side, "node");
        let _agent = node.agent();
        Self::of(api, &node, count)
    }
}

pub(crate) fn run(bench: &Bench) {
    let api = &ApiServer::start();
    empty_range(bench, api);
    many_held(bench, api);
}

fn empty_range(bench: &Bench, api: &ApiServer) {
    let (count, braid) = (bench.scale(40), bench.braid());
    let floor = Figure::median(crate::floor::bare_creates(api, "default", bench.scale(200)));
    let peer = bench.upstream().map(|side| Series::with_held(api, side, Storage::Auto, 0, count));
    let (theirs_add, theirs_del) = peer.as_ref().map(|peer| (&peer.add, &peer.del)).unzip();
    let print = |how: &str, ours: Series| {
        for (verb, ours, theirs) in [("ADD", ours.add, theirs_add), ("DEL", ours.del, theirs_del)] {
            Row::new(format!("Whereabouts {verb}, empty range, {how}"), (ours.time, theirs.map(|cost| cost.time)))
                .reference("a bare API create", floor)
                .print();
            Row::new("… its API requests", (ours.requests, theirs.map(|cost| cost.requests))).print();
        }
    };
    for storage in [Storage::Auto, Storage::Pool, Storage::PerAddress] {
        print(storage.describe(), Series::with_held(api, braid, storage, 0, count));
    }
    print("no agent", Series::without_agent(api, braid, count));
    print("no controller", Series::without_controller(api, braid, count));
}

fn many_held(bench: &Bench, api: &ApiServer) {
    let held = bench.scale(5000);
    let time = |side, storage, count| Series::with_held(api, side, storage, held, bench.scale(count)).add.time;
    let peer = bench.upstream().map(|side| time(side, Storage::Auto, 5));
    // Enough calls that some meet the controller's writes of the pool.
    for (storage, count) in [(Storage::Auto, 500), (Storage::Pool, 5), (Storage::PerAddress, 200)] {
        let work = format!("Whereabouts ADD, {held} held, {}", storage.describe());
        let row = Row::new(work, (time(bench.braid(), storage, count), peer));
        if storage == Storage::Auto { row.target(Target::TimesBetter(200.0)) } else { row }.print();
    }
}
