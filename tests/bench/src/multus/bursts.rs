//! Pods with one macvlan on host-local, all at once.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, in_parallel};
use nix::time::{ClockId, clock_gettime};

use super::memory;
use super::node::{Node, Pod};
use super::stack::Ipam;
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

/// As many calls as the daemon runs at once.
const WIDTH: usize = 8;
/// A small burst's time counts ten times, and so does its error.
const SMALL_BURSTS: usize = 3;
/// The places of a burst's two times.
const ADD: usize = 0;
const DEL: usize = 1;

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
    let rounds = |count| Vec::from_iter((0..bench.scale(3)).map(|_| measure(bench.braid(), count)));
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
    let side = bench.braid();
    let mut rounds = Vec::from_iter((0..bench.scale(7)).map(|_| Round::of(api, side, count)));
    let peer = bench.upstream().map(|side| through_multus(api, side, count));
    let row = |work: &str, time: Duration, verb: usize| Row::new(work, (time, peer.map(|peer| peer[verb].into())));
    let [[small_add, small_del], [large_add, large_del]] = [
        [ADD, DEL].map(|verb| median(rounds.iter().map(|round| round.small[verb]))),
        [ADD, DEL].map(|verb| median(rounds.iter().map(|round| round.large[verb]))),
    ];
    row("… their ADDs", large_add, ADD).reference("a tenth as many", small_add).print();
    // The machine's speed drifts, so a burst is compared only with the floor of its own round.
    let ratio = |round: &Round| round.large[ADD].div_duration_f64(round.floor);
    rounds.sort_by(|one, other| ratio(one).total_cmp(&ratio(other)));
    let middle = &rounds[rounds.len() / 2];
    eprintln!("each round's ADDs against its floor: {:.2?}", Vec::from_iter(rounds.iter().map(ratio)));
    row("… their ADDs, beside the floor, in the median round", middle.large[ADD], ADD)
        .reference("ten bursts of a tenth as many, plus the kernel's extra time for one large burst", middle.floor)
        .target(Target::WithinReference(1.05))
        .print();
    row("… their DELs", large_del, DEL)
        .reference("a tenth as many", small_del)
        .target(Target::WithinReference(10.0))
        .print();
    let alone = links_alone(api, side, count, Ipam::HostLocal, Duration::ZERO)[DEL];
    row("… their DELs, beside the plugins", large_del, DEL).reference("the same plugins' DELs alone", alone).print();
}

/// Bursts that are timed within seconds of each other.
struct Round {
    small: [Duration; 2],
    large: [Duration; 2],
    /// What the large burst's ADDs would take if only the kernel's work grew faster than the number of pods.
    floor: Duration,
}

impl Round {
    fn of(api: &ApiServer, side: Side<'_>, count: usize) -> Self {
        let few = count.div_ceil(10);
        let links = |count, other_work| links_alone(api, side, count, Ipam::Static, other_work)[ADD];
        let small = [(); SMALL_BURSTS].map(|()| through_multus(api, side, few));
        let small = [ADD, DEL].map(|verb| median(small.map(|burst| burst[verb])));
        let large = through_multus(api, side, count);

        // This much for each pod makes a small burst of links as slow as one through Multus.
        let processors = std::thread::available_parallelism().expect("a number of processors").get().min(WIDTH);
        let other_work = small[ADD].saturating_sub(links(few, Duration::ZERO)).mul_f64(processors as f64 / few as f64);
        let small_links = median([(); SMALL_BURSTS].map(|()| links(few, other_work)));
        let kernel_growth = links(count, other_work).saturating_sub(10 * small_links);
        Self { small, large, floor: 10 * small[ADD] + kernel_growth }
    }
}

/// How long all the ADDs take, and then all the DELs.
fn add_and_delete(pods: &[Pod]) -> [Duration; 2] {
    ["ADD", "DEL"].map(|verb| {
        let started = Instant::now();
        in_parallel(pods, pods.len(), |pod| pod.call.timed(verb));
        started.elapsed()
    })
}

fn through_multus(api: &ApiServer, side: Side<'_>, count: usize) -> [Duration; 2] {
    let node = Node::new(api, side);
    let _daemon = node.daemon(side);
    add_and_delete(&node.pods(&node.networks(Ipam::HostLocal, 1), count))
}

/// The ADDs and the DELs of the same links with no daemon and no API server. With `static` addresses, only the kernel's share
/// of this grows faster than the number of pods: it passes each new interface's announcements to all the others.
///
/// IPv6 sends most of those from timers, up to two seconds later, and a quicker burst would end before they are due. So
/// each pod also computes for `other_work`, which does not grow.
fn links_alone(api: &ApiServer, side: Side<'_>, count: usize, ipam: Ipam, other_work: Duration) -> [Duration; 2] {
    let node = Node::new(api, side);
    side.install(&node.host, "static");
    node.networks(Ipam::HostLocal, 1);
    let calls = |(n, sandbox)| {
        if ipam == Ipam::Static { node.static_delegates(sandbox, n) } else { node.delegates(sandbox, 1) }
    };
    let sandboxes = node.sandboxes(count);
    let pods = Vec::from_iter(sandboxes.iter().enumerate().map(calls));
    let started = Instant::now();
    in_parallel(&pods, WIDTH, |calls| {
        calls.iter().for_each(|call| drop(call.add()));
        compute_for(other_work);
    });
    let time = started.elapsed();
    in_parallel(&pods, 4 * WIDTH, |calls| calls.iter().for_each(|call| call.del()));
    [time, started.elapsed() - time]
}

fn compute_for(time: Duration) {
    let used = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("the thread's clock"));
    let until = used() + time;
    while used() < until {
        (0..1000).for_each(|step| _ = std::hint::black_box(step));
    }
}

fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}
