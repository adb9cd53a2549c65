//! Multus: a pod's ADD, what the shim and the daemon add to it, memory, growth, and pods on the local cluster.
//!
//! But for the local cluster, the benchmark plays the runtime. A time runs from the shim's start to its exit.

mod beside;
mod cluster_routes;
mod dead_network;
mod kubelets;
mod memory;
mod node;
mod repair;
mod stack;

use std::ops::Range;
use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, in_parallel};
use serde_json::json;

use self::node::{Node, Pod};
use self::stack::Ipam;
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

pub fn run(bench: &Bench) {
    {
        let api = &ApiServer::start();
        single_pods(bench, api);
        overhead(bench, api);
        cluster_routes::run(bench, api);
        bursts(bench, api);
        dead_network::run(bench, api);
        beside::run(bench, api);
        repair::run(bench, api);
        // Last, since every later daemon would watch them too.
        many_networks(bench, api);
    }
    kubelets::run(bench);
}

/// Gives the events of the last ADD, which no ADD waits for, time to go out.
fn let_settle() {
    std::thread::sleep(Duration::from_millis(50));
}

fn quiet_add(pod: &Pod) -> Duration {
    let_settle();
    pod.call.timed("ADD").1
}

fn single_pods(bench: &Bench, api: &ApiServer) {
    let count = bench.scale(20);
    let (ours, peer) = bench.both(|side| {
        let node = Node::new(api, side);
        let _daemons = (node.daemon(side), node.agent(side));
        let networks = node.networks(Ipam::Whereabouts, 4);
        [1, 4].map(|extra| {
            let pods = node.pods(&networks[..extra], count + 1);
            // The first makes the bridge, the pools and the connections.
            quiet_add(&pods[0]);
            let before = api.requests().len();
            let time = Figure::median(pods[1..].iter().map(quiet_add));
            [time, Figure::Count((api.requests().len() - before) as f64 / count as f64)]
        })
    });
    for (at, networks) in ["1 Whereabouts network", "4 Whereabouts networks"].into_iter().enumerate() {
        let both = |figure: usize| (ours[at][figure], peer.map(|peer| peer[at][figure]));
        Row::new(format!("Pod ADD, bridge and {networks}"), both(0)).target(Target::TimesBetter(2.5)).print();
        Row::new("… its API requests, with events", both(1)).print();
    }
}

/// Each ADD through Multus is paired with the same plugins' ADDs, called directly.
fn overhead(bench: &Bench, api: &ApiServer) {
    let count = bench.scale(60);
    let (ours, peer) = bench.both(|side| {
        let node = Node::new(api, side);
        let daemon = node.daemon(side);
        let networks = node.networks(Ipam::HostLocal, 1);
        (daemon, networks, node)
    });
    let installed = |side: Side<'_>| peer.as_ref().filter(|_| !side.is_braid).unwrap_or(&ours);
    for (extra, kind) in ["no extra network", "1 extra network"].into_iter().enumerate() {
        let mut floor = Vec::new();
        let added = bench.alternating(count, |side| {
            let (_, networks, node) = installed(side);
            let (pod, bare) = (node.pods(&networks[..extra], 1).remove(0), node.sandboxes(1).remove(0));
            let direct = node.delegates(&bare, extra);
            let_settle();
            let direct: Duration = direct.iter().map(|call| call.timed("ADD").1).sum();
            let added = quiet_add(&pod).saturating_sub(direct);
            let_settle();
            floor.push(pod.bare_status_write(api));
            added
        });
        Row::new(format!("Shim and daemon on top of the plugins, {kind}"), added)
            .reference("a write of the pod's status by way of kubectl proxy", Figure::median(floor))
            .target(Target::TimesBetter(3.0))
            .print();
    }
}

/// Pods with one macvlan on host-local, all at once.
struct Burst {
    idle: Figure,
    peak: Figure,
    add: Duration,
    del: Duration,
}

impl Burst {
    fn of(api: &ApiServer, side: Side<'_>, count: usize) -> Self {
        let node = Node::new(api, side);
        let daemon = node.daemon(side);
        let idle = Figure::Mib(daemon.resident_mib());
        let pods = node.pods(&node.networks(Ipam::HostLocal, 1), count);
        let all = |verb| {
            let started = Instant::now();
            in_parallel(&pods, count, |pod| pod.call.timed(verb));
            started.elapsed()
        };
        let ((add, del), peak) = memory::peak_with_children(&daemon, || (all("ADD"), all("DEL")));
        Self { idle, peak: Figure::Mib(peak), add, del }
    }
}

fn bursts(bench: &Bench, api: &ApiServer) {
    let count = bench.scale(250);
    // A small burst is over so soon that one of them says little.
    let tenths = [(); 5].map(|()| Burst::of(api, bench.braid(), count.div_ceil(10)));
    let (ours, peer) = bench.both(|side| Burst::of(api, side, count));
    let row = |work: &str, figure: fn(&Burst) -> Figure| Row::new(work, (figure(&ours), peer.as_ref().map(figure)));
    row("The Multus daemon's memory, idle", |burst| burst.idle).target(Target::AtMost(12.0)).print();
    row(&format!("… at its peak, with its children, as {count} pods come and go at once"), |burst| burst.peak)
        .reference("a tenth as many", tenths[0].peak)
        .target(Target::AtMost(50.0))
        .print();
    let times = [("… their ADDs", (|burst| burst.add) as fn(&Burst) -> Duration), ("… their DELs", |burst| burst.del)];
    for (work, time) in times {
        Row::new(work, (time(&ours), peer.as_ref().map(|peer| time(peer).into())))
            .reference("a tenth as many", Figure::median(tenths.iter().map(time)))
            .target(Target::WithinReference(10.0))
            .print();
    }
}

fn many_networks(bench: &Bench, api: &ApiServer) {
    let many = bench.scale(5000);
    let config = stack::macvlan("idle", "eth1", Ipam::Whereabouts, 0).to_string();
    let network = |n: usize| {
        let metadata = json!({"namespace": "default", "name": format!("idle-{n}"),
            "uid": format!("00000000-0000-4000-8000-{n:012}")});
        json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "metadata": metadata,
            "spec": {"config": config}})
    };
    let measure = |side: Side<'_>| {
        let node = Node::new(api, side);
        let started = Instant::now();
        let daemon = node.daemon(side);
        let start = Figure::from(started.elapsed());
        let pods = node.pods(&node.networks(Ipam::HostLocal, 1), bench.scale(20));
        [start, Figure::median(pods.iter().map(quiet_add)), Figure::Mib(daemon.peak_mib())]
    };
    let store = |numbers: Range<usize>| {
        api.store("network-attachment-definitions", numbers.map(network));
        // A current listing waits for the API server to learn of them, which the first daemon would otherwise do.
        api.must("GET", "/apis/k8s.cni.cncf.io/v1/network-attachment-definitions?limit=1", None);
    };
    store(0..many / 10);
    let tenth = measure(bench.braid());
    store(many / 10..many);
    let (ours, peer) = bench.both(measure);
    for (at, what) in
        ["The Multus daemon's start", "Pod ADD", "The Multus daemon's peak memory"].into_iter().enumerate()
    {
        Row::new(format!("{what}, {many} NADs"), (ours[at], peer.map(|peer| peer[at])))
            .reference("a tenth as many", tenth[at])
            .target(Target::WithinReference(10.0))
            .print();
    }
}
