//! Deadlines, a full disk, and what one network or definition can cost the others.

use std::time::Duration;

use braid_testkit::{Cni, Daemon, Loss, braid, wait_until};
use nix::sys::signal::Signal;
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket};
use nix::time::{ClockId, clock_gettime};
use serde_json::json;

use crate::site::*;

/// The call as Multus makes it when it will kill the plugin soon after `seconds`.
fn within(seconds: u64, call: &Cni) -> Cni {
    let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap());
    call.clone().env("BRAID_PLUGIN_DEADLINE", &(now + Duration::from_secs(seconds)).as_millis().to_string())
}

#[test]
fn a_call_that_runs_out_of_time_says_what_it_was_waiting_for_and_del_frees_the_rest() {
    for with_agent in [false, true] {
        let site = Site::new();
        let node = site.node("n");
        let (relay, call) = (node.relay(), node.pod("p", &network(json!({"range": "10.0.0.0/24"}))));
        let _agent = with_agent.then(|| node.agent());
        relay.turn_away_once("POST", 429, 12);
        let error = within(8, &call).must_fail("ADD");
        assert_eq!(error.code, 11);
        assert_mentions(&error.msg, &["overloaded", "create reservation 10.0.0.1"]);
        call.del();
        site.assert_empty(&[&node]);
    }
}

#[test]
fn an_agent_that_stops_in_a_call_is_named_by_the_deadline() {
    let site = Site::new();
    let node = site.node("n");
    let (relay, call) = (node.relay(), node.pod("p", &network(json!({"range": "10.0.0.0/24"}))));
    let mut agent = node.agent();
    relay.lose(0, Loss::Request);
    std::thread::scope(|scope| {
        let adding = scope.spawn(|| within(8, &call).must_fail("ADD"));
        wait_until("the agent's request", || relay.has_struck());
        agent.signal(Signal::SIGSTOP);
        assert_mentions(&adding.join().unwrap().msg, &["timed out", "Whereabouts agent"]);
    });
}

#[test]
fn the_plugin_acts_alone_when_the_agents_socket_accepts_no_more() {
    let site = Site::new();
    let node = site.node("n");
    node.host.sh(&format!("mkdir -p {STATE}"));
    let _sockets = node.host.enter(|| {
        let (path, kind) = (format!("{STATE}/agent.sock"), SockType::Stream);
        let listener = socket(AddressFamily::Unix, kind, SockFlag::SOCK_CLOEXEC, None).unwrap();
        bind(std::os::fd::AsRawFd::as_raw_fd(&listener), &UnixAddr::new(path.as_str()).unwrap()).unwrap();
        listen(&listener, Backlog::new(0).unwrap()).unwrap();
        (listener, std::os::unix::net::UnixStream::connect(path).unwrap())
    });
    let mut plugin = node.pod("p", &network(json!({"range": "10.0.0.0/24"}))).spawn("ADD");
    assert!(braid_testkit::wait_for("the plugin's answer", || plugin.try_wait().unwrap()).success());
    assert_eq!(site.reserved(), ["10.0.0.1"]);
}

#[test]
fn a_network_whose_requests_hang_does_not_hold_up_another() {
    let site = Site::new();
    let node = site.node("n");
    let (relay, _burst) = (node.relay(), burst());
    // As many as the agent has requests in flight for one network.
    let stuck = node.pods("stuck", 16, &network(json!({"range": "10.1.0.0/24", "sticky": true})));
    let healthy = node.pod("healthy", &network(json!({"range": "10.0.0.0/24"})));
    let _agent = node.agent();
    relay.swallow("/pods/stuck");
    let mut plugins: Vec<_> = stuck.iter().map(|call| call.spawn("ADD")).collect();
    wait_until("their requests", || relay.swallowed() >= stuck.len());
    assert_eq!(add(&healthy), "10.0.0.1/24");
    assert_eq!(relay.abandoned(), 0, "the healthy network waited for a stuck request to be given up");
    for plugin in &mut plugins {
        plugin.kill().unwrap();
        plugin.wait().unwrap();
    }
}

#[test]
fn del_needs_no_free_inode_or_block_even_to_queue_its_release() {
    for with_agent in [false, true] {
        let site = Site::new();
        let node = site.node("n");
        node.host.sh(&format!("mkdir -p {STATE}; mount -t tmpfs -o size=64k,nr_inodes=16 tmpfs {STATE}"));
        let fill_disk = || {
            node.host.sh(&format!("cd {STATE}; cat /dev/zero >>blocks || true; while mktemp -p .; do :; done"));
        };
        let (relay, pods) = (node.relay(), node.pods("p", 2, &network(json!({"range": "10.0.0.0/24"}))));
        let _agent = with_agent.then(|| node.agent());
        pods.iter().for_each(|pod| drop(pod.add()));
        fill_disk();
        pods[0].del();
        assert_eq!(site.reserved(), ["10.0.0.2"]);

        fill_disk();
        relay.set_down(true);
        assert_mentions(&pods[1].run("DEL").stderr, &["the release is queued"]);
        relay.set_down(false);
        wait_until("the queued release", || pods[0].run("DEL").answer.is_ok() && node.state_files().is_empty());
        site.assert_empty(&[&node]);
    }
}

#[test]
fn large_definitions_cost_the_agent_and_the_slice_controller_little_more_than_their_text() {
    let site = Site::new();
    let node = site.node("n");
    let config = |storage: &str| network(json!({"range": "10.0.0.0/24", "network_name": "lean", "storage": storage}));
    node.pod("p", &config("per-address")).add();
    let mut large = network(json!({"range": "10.7.0.0/24"}));
    large["padding"] = vec![0; 500_000].into();
    let names = ["large0", "large1", "large2"];
    names.iter().for_each(|name| drop(API.create_network(&site.namespace, name, &large)));
    API.create_network(&site.namespace, "net", &config("pool"));
    API.create_network(
        &site.namespace,
        "sliced",
        &network(json!({"range": "10.8.0.0/16", "network_name": "lean-sliced", "node_slice_size": "/24"})),
    );

    let agent = node.agent();
    let kubeconfig = API.kubeconfig_with(&site.namespace, &site.token_of("controller"));
    let mut command = node.host.command(braid("node-slice-controller"));
    command.arg("-kubeconfig").arg(kubeconfig).env("WHEREABOUTS_NAMESPACE", &site.namespace);
    let controller = Daemon::start(command);
    wait_until("the agent to have read them all", || site.entries().len() == 1);
    controller.wait_for_log("wrote NodeSlicePool lean-sliced");
    let definitions = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions", site.namespace);
    API.must("DELETE", &definitions, None);
    // One of them, parsed, takes 36 MiB.
    for program in [agent, controller] {
        let executable = program.resident_mib() - program.anonymous_mib();
        assert!(program.peak_mib() - executable < 30.0, "{} MiB, {executable} of them its code", program.peak_mib());
    }
}
