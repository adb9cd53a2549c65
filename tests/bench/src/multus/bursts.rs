//! Pods with one macvlan on host-local, all at once.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, in_parallel};

use super::memory;
use super::node::Node;
use super::stack::Ipam;
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

/// As many calls as the daemon runs at once.
const WIDTH: usize = 8;

struct Burst {
    idle: Figure,
    idle_anonymous: Figure,
    peak: Figure,
    add: Duration,
    del: Duration,
}

impl Burst {
    fn of(api: &ApiServer, side: Side<'_>, count: usize) -> Self {
        let node = Node::new(api, side);
        let daemon = node.daemon(side);
        let [idle, idle_anonymous] = [daemon.resident_mib(), daemon.anonymous_mib()].map(Figure::Mib);
        let pods = node.pods(&node.networks(Ipam::HostLocal, 1), count);
        let all = |verb| {
            let started = Instant::now();
            in_parallel(&pods, count, |pod| pod.call.timed(verb));
            started.elapsed()
        };
        let ((add, del), peak) = memory::peak_with_children(&daemon, || (all("ADD"), all("DEL")));
        Self { idle, idle_anonymous, peak: Figure::Mib(peak), add, del }
    }
}

/// The ADDs and the DELs of the same links with no daemon and no API server. With `static` addresses, only the kernel's share
/// of this grows faster than the number of pods: it passes each new interface's announcements to all the others.
fn links_alone(api: &ApiServer, side: Side<'_>, count: usize, ipam: Ipam) -> [Duration; 2] {
    let node = Node::new(api, side);
    node.host.install(&side.dir.join("static"));
    node.networks(Ipam::HostLocal, 1);
    let calls = |(n, sandbox)| {
        if ipam == Ipam::Static { node.static_delegates(sandbox, n) } else { node.delegates(sandbox, 1) }
    };
    let sandboxes = node.sandboxes(count);
    let pods = Vec::from_iter(sandboxes.iter().enumerate().map(calls));
    let started = Instant::now();
    in_parallel(&pods, WIDTH, |calls| calls.iter().for_each(|call| drop(call.add())));
    let time = started.elapsed();
    in_parallel(&pods, 4 * WIDTH, |calls| calls.iter().for_each(|call| call.del()));
    [time, started.elapsed() - time]
}

/// How much longer the links' ADDs take in one burst than in ten, and how long their DELs take.
fn growth_alone(api: &ApiServer, side: Side<'_>, count: usize, ipam: Ipam) -> [Duration; 2] {
    let ([few, _], [adds, dels]) =
        (links_alone(api, side, count.div_ceil(10), ipam), links_alone(api, side, count, ipam));
    [adds.saturating_sub(10 * few), dels]
}

fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}

pub(crate) fn run(bench: &Bench) {
    let (api, side, count) = (&ApiServer::start(), bench.braid(), bench.scale(250));
    let (mut small, mut large, mut with_static, mut with_host_local) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..bench.scale(5) {
        small.push(Burst::of(api, side, count.div_ceil(10)));
        large.push(Burst::of(api, side, count));
        with_static.push(growth_alone(api, side, count, Ipam::Static));
        with_host_local.push(growth_alone(api, side, count, Ipam::HostLocal));
    }
    let peer = bench.upstream().map(|side| Burst::of(api, side, count));
    let memory = |work: &str, figure: fn(&Burst) -> Figure| {
        Row::new(work, (Figure::largest(large.iter().map(figure)), peer.as_ref().map(figure)))
    };
    memory("The Multus daemon's memory, idle", |burst| burst.idle).target(Target::AtMost(7.6)).print();
    memory("… without its executable's pages", |burst| burst.idle_anonymous).print();
    memory(&format!("… at its peak, with its children, as {count} pods come and go at once"), |burst| burst.peak)
        .reference("a tenth as many", Figure::largest(small.iter().map(|burst| burst.peak)))
        .target(Target::AtMost(21.0))
        .print();
    let time = |work: &str, time: fn(&Burst) -> Duration| {
        let row = Row::new(work, (median(large.iter().map(time)), peer.as_ref().map(|peer| time(peer).into())));
        (row, median(small.iter().map(time)))
    };
    let (adds, tenth) = time("… their ADDs", |burst| burst.add);
    adds.reference("a tenth as many", tenth).print();
    time("… their ADDs, beside the floor", |burst| burst.add)
        .0
        .reference(
            "ten bursts of a tenth as many, plus the kernel's extra time for one large burst",
            10 * tenth + median(with_static.iter().map(|[growth, _]| *growth)),
        )
        .target(Target::WithinReference(1.05))
        .print();
    time("… their ADDs, beside the plugins", |burst| burst.add)
        .0
        .reference(
            "the same with `host-local`'s extra time too",
            10 * tenth + median(with_host_local.iter().map(|[growth, _]| *growth)),
        )
        .print();
    let (dels, tenth) = time("… their DELs", |burst| burst.del);
    dels.reference("a tenth as many", tenth).target(Target::WithinReference(10.0)).print();
    time("… their DELs, beside the plugins", |burst| burst.del)
        .0
        .reference("the same plugins' DELs alone", median(with_host_local.iter().map(|[_, dels]| *dels)))
        .print();
}
