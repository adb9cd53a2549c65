//! What `detect_conflicts` adds to the ADD of a macvlan, on a link where nobody answers.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Cni, in_parallel};

use super::site::{Site, Storage};
use crate::Bench;
use crate::report::{Figure, Row, Target};

pub(crate) fn run(bench: &Bench) {
    let (api, braid) = (&ApiServer::start(), bench.braid());
    let site = Site::new(api, Storage::Auto);
    let (_controller, node) = (site.controller(braid), site.node(braid, "node"));
    let _agent = node.agent();
    node.host.sh("ip link add parent up type veth peer lan; ip link set lan up");
    let sandboxes = node.host.sandboxes("pod", bench.scale(50));
    let time = |detect: bool, pods: usize| {
        let mut config = site.config.clone();
        (config["type"], config["master"]) = ("macvlan".into(), "parent".into());
        config["ipam"]["detect_conflicts"] = detect.into();
        let calls = Vec::from_iter(sandboxes[..pods].iter().map(|pod| Cni::new(pod, &config).path(&[braid.dir])));
        let started = Instant::now();
        in_parallel(&calls, pods, Cni::add);
        let took = started.elapsed();
        in_parallel(&calls, pods, Cni::del);
        took
    };
    let median = |detect, pods, rounds| Figure::median((0..bench.scale(rounds)).map(|_| time(detect, pods)));
    let (one, burst) = (median(true, 1, 20), sandboxes.len());
    Row::new("ADD of macvlan with detect_conflicts", (one, None))
        .reference("without", median(false, 1, 20))
        .target(Target::AddsAtMost(Duration::from_millis(120)))
        .print();
    let (with, without) = (median(true, burst, 5), median(false, burst, 5));
    Row::new(format!("… {burst} at once"), (with, None))
        .reference("one", one)
        .target(Target::WithinReference(2.0))
        .print();
    Row::new(format!("… {burst} at once, beside as many with no probe"), (with, None))
        .reference("without", without)
        .target(Target::AddsAtMost(Duration::from_millis(240)))
        .print();
}
