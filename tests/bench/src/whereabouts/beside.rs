//! A check rather than a race: Braid and upstream's real plugin share one pool, and each releases the other's addresses.

use std::collections::BTreeSet;

use braid_testkit::{ApiServer, in_parallel};

use super::site::{Site, Storage, add};
use crate::Bench;
use crate::report::Row;

const AT_ONCE: usize = 6;

pub(crate) fn run(bench: &Bench) {
    let (ours, Some(theirs)) = (bench.braid(), bench.upstream()) else { return };
    let api = &ApiServer::start();
    // Default settings. The controller is told of upstream, as it would see its pods in a cluster.
    let site = Site::new(api, Storage::Auto);
    let _controller = site.start_controller(ours, &["--upstream-nodes"]);
    let nodes = [(ours, "served"), (theirs, "theirs"), (ours, "alone"), (theirs, "theirs-too")];
    let lots = [1, 2].map(|lot| nodes.map(|(side, name)| site.node(side, &format!("{name}-{lot}"))));
    let count = bench.scale(40);
    let call = |pod: usize, shift: usize| lots[pod / count][(pod + shift) % nodes.len()].pod(pod);
    let allocate = |&pod: &usize| add(&call(pod, 0)).0;
    let release = |&pod: &usize| drop(call(pod, 1).timed("DEL"));
    let (first, second) = (Vec::from_iter(0..count), Vec::from_iter(count..2 * count));
    let duplicates = |addresses: Vec<String>| count - BTreeSet::from_iter(addresses).len();

    // A lot's agent stops before upstream frees its pods, as in a rollback. It would claim their addresses again,
    // since their namespace lives on.
    let agent = lots[0][0].agent();
    let mut faults = duplicates(in_parallel(&first, AT_ONCE, allocate));
    drop(agent);
    let agent = lots[1][0].agent();
    assert_eq!(site.records(), (count, count), "every address has both records");
    // The second lot race for the addresses that the first is giving up.
    let addresses = std::thread::scope(|scope| {
        scope.spawn(|| in_parallel(&first, AT_ONCE / 2, release));
        in_parallel(&second, AT_ONCE / 2, allocate)
    });
    faults += duplicates(addresses);
    assert_eq!(site.records(), (count, count), "the second lot's records are whole, and the first lot's are gone");
    drop(agent);
    in_parallel(&second, AT_ONCE, release);
    let (reservations, entries) = site.records();

    let work =
        format!("Duplicates and leftovers when {} pods of both share a pool and each frees the other's", 2 * count);
    Row::print_check(&work, faults + reservations + entries);
}
