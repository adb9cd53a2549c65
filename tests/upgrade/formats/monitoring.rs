//! The events that pods get and the series that the daemons serve, after one of each thing that can befall a pod.

use std::collections::BTreeSet;

use braid_testkit::{Daemon, text, wait_until};
use serde_json::{Value, json};

use super::files::{THIN_PORT, start_thin_mode};
use super::node::*;
use super::{Fixtures, state, versions};
use crate::release::Build::{self, Current, LastRelease};
use crate::wait::wait_for_equal;

/// Each as `TYPE REASON SOURCE`.
fn events() -> BTreeSet<String> {
    let line = |event: &Value| [&event["type"], &event["reason"], &event["source"]["component"]].map(text).join(" ");
    API.list(EVENTS).iter().map(line).collect()
}

fn wait_for_event(reason: &str) {
    wait_until(&format!("the event {reason}"), || API.list(EVENTS).iter().any(|event| event["reason"] == reason));
}

/// Each family's type and each series, after its daemon's name. The buckets' bounds and the version are left out.
fn series(node: &Node) -> BTreeSet<String> {
    let daemons = Service::ALL.map(|service| (service.name(), service.port()));
    let mut found = BTreeSet::new();
    for (daemon, port) in daemons.into_iter().chain([("thin", THIN_PORT)]) {
        for line in node.get(port, "/metrics").unwrap().lines() {
            let series = match line.strip_prefix("# ") {
                Some(comment) if comment.starts_with("TYPE ") => comment.to_owned(),
                Some(_) => continue,
                None => with_sorted_labels(line.rsplit_once(' ').unwrap().0),
            };
            found.insert(format!("{daemon}: {series}"));
        }
    }
    found
}

fn with_sorted_labels(series: &str) -> String {
    let Some((name, labels)) = series.trim_end_matches('}').split_once('{') else { return series.to_owned() };
    let labels = labels.split(',').map(|label| match label.split_once('=') {
        Some((name @ ("le" | "version"), _)) => name,
        _ => label,
    });
    format!("{name}{{{}}}", Vec::from_iter(BTreeSet::from_iter(labels)).join(","))
}

/// Gives the daemons, which are still running.
fn cause_everything(node: &Node, build: Build) -> Vec<Daemon> {
    state::set_up(node, build);
    let multus = node.start_with(build, Service::Multus, "--hot-plug");
    let daemons = [multus, cause_address_events(node, build), cause_lease_events(node, build)];
    cause_interface_events(node);
    let thin = start_thin_mode(node, build, "--cni-conf-dir=/opt/cni");
    daemons.into_iter().chain([thin]).collect()
}

fn cause_address_events(node: &Node, build: Build) -> Daemon {
    // With no agent to notice, a running pod's address is given to another. A node never does that to an address in its
    // own records, so those are set aside meanwhile.
    let records = "/var/lib/cni/whereabouts/records";
    node.host.sh("mkdir /run/aside");
    for pod in ["loser", "winner"] {
        API.must("DELETE", RESERVATIONS, None);
        API.must("DELETE", POOLS, None);
        create_pod(pod, "pool");
        node.start_pod(pod);
        node.host.sh(&format!("mv {records}/*.json /run/aside"));
    }
    node.host.sh(&format!("mv /run/aside/* {records}"));
    let agent = node.start(build, Service::Whereabouts);
    ["AddressLost", "DuplicateAddress"].into_iter().for_each(wait_for_event);
    for pod in ["crashed", "ended"] {
        create_pod(pod, "pool");
        node.start_pod(pod);
    }
    node.call("ended").del();
    node.sandbox("crashed").destroy();
    wait_for_event("IPAddressGarbageCollected");
    agent
}

fn cause_lease_events(node: &Node, build: Build) -> Daemon {
    let rebind_soon = "--dhcp-option=option:T2,6";
    let (server, daemon) = (node.dhcp_server(&[rebind_soon]), node.start(build, Service::Dhcp));
    for pod in ["leaving", "leasing"] {
        create_pod(pod, "dhcp");
        node.start_pod(pod);
    }
    node.call("leaving").del();
    wait_until("a renewal", || node.get(Service::Dhcp.port(), "/metrics").unwrap().contains(r#"type="renew""#));
    drop(server);
    wait_for_event("DHCPLeaseExpiring");
    let server = node.dhcp_server(&[]);
    wait_for_event("DHCPLeaseRenewed");
    drop(server);
    let mac = node.sandbox("leasing").ip("link show net1")[0]["address"].take();
    let _refuser = node.dhcp_server(&["--dhcp-authoritative", &format!("--dhcp-host={},192.0.2.50", text(&mac))]);
    wait_for_event("DHCPLeaseLost");
    daemon
}

fn cause_interface_events(node: &Node) {
    create_pod("lost", "absent");
    node.call("lost").must_fail("ADD");
    create_pod("edited", "misspelt");
    node.start_pod("edited");
    for (networks, reason) in [("local", "RemovedInterface"), ("local,absent", "FailedAddingInterface")] {
        API.must("PATCH", &format!("{PODS}/edited"), Some(&json!({"metadata": {"annotations": {NETWORKS: networks}}})));
        wait_for_event(reason);
        wait_until("the new interface", || {
            node.host.files("/var/lib/cni/networks/local").contains(&"10.65.0.2".into())
        });
    }
    create_pod("bypassed", "local");
    report_running("bypassed", "10.42.0.200");
    let spec = json!({"nodeName": "node1", "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]});
    API.must(
        "POST",
        PODS,
        Some(&json!({"metadata": {"name": "host", "annotations": {NETWORKS: "local"}}, "spec": spec})),
    );
    report_running("host", "192.0.2.2");
    node.host.sh("rm /opt/cni/bin/host-local");
    node.call("edited").must_fail("DEL");
    ["NoNetworkFound", "SuspectNetworkConfig", "NetworksMissing", "InterfaceAddRejected", "FailedRemovingInterface"]
        .into_iter()
        .for_each(wait_for_event);
}

pub fn capture(fixtures: &Fixtures) {
    let node = Node::new(LastRelease);
    let _daemons = cause_everything(&node, LastRelease);
    fixtures.write_lines("events.txt", events());
    fixtures.write_lines("metrics.txt", series(&node));
}

#[test]
fn each_event_is_raised_and_each_series_is_served() {
    let versions = versions();
    let node = Node::new(Current);
    let _daemons = cause_everything(&node, Current);
    for fixtures in versions {
        let pinned = fixtures.text("events.txt") + &fixtures.text("metrics.txt");
        wait_for_equal("the events and series that are missing", &Vec::new(), || {
            let found = &events() | &series(&node);
            pinned.lines().filter(|line| !found.contains(*line)).collect()
        });
    }
}
