//! The node's agent.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

use braid_testkit::{Cni, Loss, in_parallel, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::site::*;

fn twenty_agents_fill_a_range(storage: &str, size: u16) -> Site {
    let _alone = burst();
    let range = format!("10.0.0.1-10.0.{}.{}/22", size / 256, size % 256);
    let (site, config) = (Site::new(), network(json!({"range": range, "storage": storage})));
    twenty_agents_fill(&site, &config, size.into());
    site
}

/// The range has `size` addresses exactly.
pub fn twenty_agents_fill(site: &Site, config: &Value, size: usize) {
    let nodes: Vec<_> = (0..20).map(|n| site.node(&format!("n{n}"))).collect();
    let calls: Vec<_> = nodes.iter().map(|node| node.pod("shared", config)).collect();
    let _agents: Vec<_> = nodes.iter().map(Node::agent).collect();
    // One namespace serves all the sandboxes of a node: it is only looked at.
    let sandbox = |n: usize| {
        let args = format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME=p{n};K8S_POD_UID=u{n}");
        calls[n % 20].clone().env("CNI_CONTAINERID", &format!("c{n}")).args(&args)
    };
    let addresses: BTreeSet<_> =
        in_parallel(&(0..size).map(sandbox).collect::<Vec<_>>(), size / 5, add).into_iter().collect();
    assert_eq!((addresses.len(), site.reserved().len()), (size, size));
    assert_mentions(&sandbox(size).must_fail("ADD").msg, &["is full", &format!("all {size}")]);
}

/// The range is smaller, since each write takes the API server longer as the pool grows.
#[test]
fn twenty_agents_fill_a_range_exactly_with_pool_storage() {
    let entries = twenty_agents_fill_a_range("pool", 200).entries();
    assert_eq!(entries.into_values().collect::<BTreeSet<_>>().len(), 200);
}

#[test]
fn twenty_agents_fill_a_range_exactly_with_per_address_storage() {
    assert_eq!(twenty_agents_fill_a_range("per-address", 1000).entries().len(), 0);
}

#[test]
fn pods_with_sixteen_interfaces_on_one_range_get_an_address_for_each() {
    let (site, config) = (Site::new(), network(json!({"range": "10.0.0.0/24"})));
    let node = site.node("n");
    let _agent = node.agent();
    let interfaces = |pod: &Cni| Vec::from_iter((0..16).map(|n| pod.clone().ifname(&format!("net{n}"))));
    let pods = Vec::from_iter(node.pods("p", 4, &config).iter().map(interfaces));
    let addresses = in_parallel(&pods, 4, |calls| Vec::from_iter(calls.iter().map(add)));
    assert_eq!(BTreeSet::from_iter(addresses.concat()).len(), 64);
    in_parallel(&pods, 4, |calls| calls.iter().for_each(Cni::del));
    site.assert_empty(&[&node]);
}

#[test]
fn an_uncontended_add_or_del_takes_at_most_two_requests() {
    for config in each_storage("10.0.0.0/24") {
        let site = Site::new();
        let node = site.node("n");
        let relay = node.relay();
        let _agent = node.agent();
        let cost = |call: &Cni, verb| {
            relay.take_requests();
            call.must(verb);
            relay.take_requests().len()
        };
        // A watch that lags on a busy machine, or a sweep, adds a request now and then.
        let pods = node.pods("p", 9, &config);
        for verb in ["ADD", "DEL"] {
            let mut costs: Vec<_> = pods.iter().map(|call| cost(call, verb)).collect();
            costs.sort();
            assert!((1..=2).contains(&costs[4]), "{verb} cost {costs:?} with {config}");
        }
    }
}

#[test]
fn a_release_survives_the_agents_death_at_any_step() {
    let (site, config) = (Site::new(), network(json!({"range": "10.0.0.0/24"})));
    let node = site.node("n");
    let (relay, call) = (node.relay(), node.pod("p", &config));
    for step in 0..2 {
        let mut agent = node.agent();
        assert_eq!(add(&call), "10.0.0.1/24");
        relay.lose(step, Loss::Reply);
        std::thread::scope(|scope| {
            scope.spawn(|| call.del());
            wait_until("the lost reply", || relay.has_struck());
            agent.kill();
        });
        assert_eq!((site.reserved(), site.entries()), Default::default(), "step {step}");
    }
}

#[test]
fn the_writes_of_a_burst_are_merged_and_counted() {
    let (site, config) = (Site::new(), network(json!({"range": "10.0.0.0/24"})));
    let node = site.node("n");
    let mut agent = node.agent_with(&["--kubeconfig", KUBECONFIG, "--metrics-address=127.0.0.1:9632"], &[]);
    in_parallel(&node.pods("p", 50, &config), 50, add);
    let get = |path: &str| {
        let (mut stream, mut reply) =
            (node.host.enter(|| std::net::TcpStream::connect("127.0.0.1:9632")).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    let metrics = get("/metrics");
    let value = |name: &str| -> u64 {
        let line = metrics.lines().find_map(|line| line.strip_prefix(&format!("braid_whereabouts_{name} ")));
        line.unwrap_or_else(|| panic!("{name} is not in {metrics}")).parse().unwrap()
    };
    assert!(value("pool_writes_total") < value("pool_edits_total"), "{metrics}");
    assert_eq!((value(r#"pool_used{pool="10.0.0.0-24"}"#), value(r#"pool_size{pool="10.0.0.0-24"}"#)), (50, 254));
    assert_mentions(&get("/readyz"), &["200 OK"]);
    assert_eq!(node.host.path(format!("{STATE}/agent.sock")).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(agent.terminate().success());
}

#[test]
fn the_plugin_acts_alone_if_the_agent_is_stuck_or_serves_another_namespace() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let node = site.node("n");
    let mut agent = node.agent();
    node.host.write("/run/other.kubeconfig", elsewhere.node("n").host.read(KUBECONFIG).unwrap());
    let foreign = network(json!({"range": "10.0.0.0/24", "kubernetes": {"kubeconfig": "/run/other.kubeconfig"}}));
    node.pod("foreign", &foreign).add();
    assert_eq!((site.reserved().len(), elsewhere.reserved().len()), (0, 1));

    agent.signal(Signal::SIGSTOP);
    assert_eq!(add(&node.pod("p", &network(json!({"range": "10.0.0.0/24"})))), "10.0.0.1/24");
}
