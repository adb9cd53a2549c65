//! Pods with one macvlan on host-local, all at once.

use std::time::Duration;

use braid_testkit::{ApiServer, in_parallel};

use super::memory;
use super::node::{Node, Pod};
use super::stack::Ipam;
use crate::report::{Figure, Row, Target};
use crate::times::Times;
use crate::{Bench, Side};

/// As many calls as the daemon runs at once.
const WIDTH: usize = 8;

pub(crate) fn run(bench: &Bench) {
    let (api, count) = (&ApiServer::start(), bench.scale(250));
    report_memory(bench, api, count);
    report_times(bench, api, count);
}

/// Sampling takes longer the more processes there are, so these bursts are not timed.
fn report_memory(bench: &Bench, api: &ApiServer, count: usize) {
    let measure = |side: Side<'_>, count| {
        let node = Node::new(api, side);
        let daemon = node.daemon(side);
        let [idle, idle_anonymous] = [daemon.resident_mib(), daemon.anonymous_mib()];
        let pods = node.pods(&node.networks(Ipam::HostLocal, 1), count);
        [idle, idle_anonymous, memory::peak_with_children(&daemon, || add_and_delete(&pods)).1].map(Figure::Mib)
    };
    let rounds = |count| Vec::from_iter((0..bench.scale(5)).map(|_| measure(bench.braid(), count)));
    let (small, large) = (rounds(count.div_ceil(10)), rounds(count));
    let peer = bench.upstream().map(|side| measure(side, count));
    let largest = |rounds: &[[Figure; 3]], at: usize| Figure::largest(rounds.iter().map(|round| round[at]));
    let row = |work: &str, at: usize| Row::new(work, (largest(&large, at), peer.map(|peer| peer[at])));
    row("The Multus daemon's memory, idle", 0).target(Target::AtMost(7.6)).print();
    row("… without its executable's pages", 1).print();
    row(&format!("… at its peak, with its children, as {count} pods come and go at once"), 2)
        .reference("a tenth as many", largest(&small, 2))
        .target(Target::AtMost(21.0))
        .print();
}

fn report_times(bench: &Bench, api: &ApiServer, count: usize) {
    let (side, few) = (bench.braid(), count.div_ceil(10));
    let (mut small, mut large, mut growth_alone) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..bench.scale(7) {
        // A small burst counts ten times, and so does its error. The machine's speed drifts, so they surround the large one.
        small.extend([(); 2].map(|()| through_multus(api, side, few)));
        large.push(through_multus(api, side, count));
        let [links_of_few, links] = [few, count].map(|count| links_alone(api, side, count, Ipam::Static).add.elapsed);
        growth_alone.push(links.saturating_sub(10 * links_of_few));
        small.extend([(); 2].map(|()| through_multus(api, side, few)));
    }
    let peer = bench.upstream().map(|side| through_multus(api, side, count));
    let medians = |time: fn(&Burst) -> Duration| [&small, &large].map(|bursts| median(bursts.iter().map(time)));
    let row = |work: &str, time: fn(&Burst) -> Duration| {
        Row::new(work, (medians(time)[1], peer.as_ref().map(|peer| time(peer).into())))
    };
    let [add, del]: [fn(&Burst) -> Duration; 2] = [|burst| burst.add.elapsed, |burst| burst.del.elapsed];

    let ten_small = 10 * medians(add)[0];
    row("… their ADDs", add).reference("a tenth as many", medians(add)[0]).print();
    row("… their ADDs, beside their links alone", add)
        .reference(
            "ten bursts of a tenth as many, plus the extra time that the links alone take in one large burst",
            ten_small + median(growth_alone),
        )
        .target(Target::WithinReference(1.05))
        .print();
    let growth = |time| medians(time)[1].saturating_sub(10 * medians(time)[0]);
    row("… their ADDs, beside the kernel's time", add)
        .reference(
            "ten bursts of a tenth as many, plus the extra time spent in the kernel during the large burst",
            ten_small + growth(|burst| burst.add.in_kernel),
        )
        .print();
    row("… their ADDs' time in the kernel's handling of packets", |burst| burst.add.on_packets)
        .reference("ten bursts of a tenth as many", 10 * medians(|burst| burst.add.on_packets)[0])
        .print();
    row("… their DELs", del)
        .reference("a tenth as many", medians(del)[0])
        .target(Target::WithinReference(10.0))
        .print();
    row("… their DELs, beside the plugins", del)
        .reference("the same plugins' DELs alone", links_alone(api, side, count, Ipam::HostLocal).del.elapsed)
        .print();
}

struct Burst {
    add: Times,
    del: Times,
}

fn add_and_delete(pods: &[Pod]) -> Burst {
    let [add, del] = ["ADD", "DEL"].map(|verb| Times::of(|| in_parallel(pods, pods.len(), |pod| pod.call.timed(verb))));
    Burst { add, del }
}

fn through_multus(api: &ApiServer, side: Side<'_>, count: usize) -> Burst {
    let node = Node::new(api, side);
    let _daemon = node.daemon(side);
    add_and_delete(&node.pods(&node.networks(Ipam::HostLocal, 1), count))
}

/// The same links with no daemon and no API server. With `static` addresses, only the kernel's share of this grows faster
/// than the number of pods: it passes each new interface's announcements to all the others.
fn links_alone(api: &ApiServer, side: Side<'_>, count: usize, ipam: Ipam) -> Burst {
    let node = Node::new(api, side);
    side.install(&node.host, "static");
    node.networks(Ipam::HostLocal, 1);
    let calls = |(n, sandbox)| {
        if ipam == Ipam::Static { node.static_delegates(sandbox, n) } else { node.delegates(sandbox, 1) }
    };
    let sandboxes = node.sandboxes(count);
    let pods = Vec::from_iter(sandboxes.iter().enumerate().map(calls));
    let add = Times::of(|| in_parallel(&pods, WIDTH, |calls| calls.iter().for_each(|call| drop(call.add()))));
    let del = Times::of(|| in_parallel(&pods, 4 * WIDTH, |calls| calls.iter().for_each(|call| call.del())));
    Burst { add, del }
}

fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}
