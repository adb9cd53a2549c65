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

/// The ADDs and the DELs of the same links with no daemon, no API server and `static` addresses. Only the kernel's share
/// of this grows faster than the number of pods: it passes each new interface's announcements to all the others.
fn links_alone(api: &ApiServer, side: Side<'_>, count: usize) -> [Duration; 2] {
    let node = Node::new(api, side);
    node.host.install(&side.dir.join("static"));
    node.networks(Ipam::HostLocal, 1);
    let sandboxes = node.sandboxes(count);
    let pods = Vec::from_iter(sandboxes.iter().enumerate().map(|(n, sandbox)| node.static_delegates(sandbox, n)));
    let started = Instant::now();
    in_parallel(&pods, WIDTH, |calls| calls.iter().for_each(|call| drop(call.add())));
    let time = started.elapsed();
    in_parallel(&pods, 4 * WIDTH, |calls| calls.iter().for_each(|call| call.del()));
    [time, started.elapsed() - time]
}

fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}

pub(crate) fn run(bench: &Bench) {
    let (api, side, count) = (&ApiServer::start(), bench.braid(), bench.scale(250));
    let (mut small, mut large, mut growth, mut bare_dels) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..bench.scale(5) {
        small.push(Burst::of(api, side, count.div_ceil(10)));
        let [few, _] = links_alone(api, side, count.div_ceil(10));
        large.push(Burst::of(api, side, count));
        let [adds, dels] = links_alone(api, side, count);
        growth.push(adds.saturating_sub(10 * few));
        bare_dels.push(dels);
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
            10 * tenth + median(growth),
        )
        .target(Target::WithinReference(1.05))
        .print();
    let (dels, tenth) = time("… their DELs", |burst| burst.del);
    dels.reference("a tenth as many", tenth).target(Target::WithinReference(10.0)).print();
    time("… their DELs, beside the floor", |burst| burst.del)
        .0
        .reference("the links' DELs alone", median(bare_dels))
        .print();
}
