//! What the reference plugins keep on a node: files, links and firewall rules.

use std::collections::BTreeSet;

use braid_testkit::{Cni, Host, Sandbox, items, text};
use serde_json::{Value, json};

use super::{Fixtures, links, versions};
use crate::release::Build::{self, Current, LastRelease};

const POD: &str = "pinned-pod";
const SAVE_IPTABLES: &str = "iptables-save | grep -v '^#'";
const SAVE_NFTABLES: &str = "nft list tables | grep -E 'cni_|bridge' | while read -r table; do nft list $table; done";

/// Each attachment's interface, network and plugins. The second on one network gets names that only the files tell.
fn attachments() -> [(&'static str, &'static str, Value); 4] {
    let host_local = |subnet: &str| json!({"type": "host-local", "subnet": subnet});
    let portmap = |backend: &str, port: u16| {
        let mappings = json!([{"hostPort": port, "containerPort": 80, "protocol": "tcp"}]);
        json!({"type": "portmap", "backend": backend, "runtimeConfig": {"portMappings": mappings}})
    };
    let bridged = |port| {
        json!([
            {"type": "bridge", "isGateway": true, "ipMasq": true, "ipMasqBackend": "iptables", "ipam": host_local("10.71.0.0/24")},
            portmap("iptables", port),
            {"type": "bandwidth", "egressRate": 1_000_000, "egressBurst": 1_000_000},
            {"type": "firewall", "backend": "iptables"},
        ])
    };
    let routed = json!([{"type": "ptp", "ipMasq": true, "ipMasqBackend": "nftables", "ipam": host_local("10.72.0.0/24")},
        portmap("nftables", 8003)]);
    let lent = json!([{"type": "host-device", "device": "spare"}, {"type": "tuning", "mtu": 1300}]);
    [
        ("net1", "bridged", bridged(8001)),
        ("net2", "bridged", bridged(8002)),
        ("net3", "routed", routed),
        ("net4", "lent", lent),
    ]
}

/// Runs every ADD, and gives each plugin's interface and config as a runtime keeps them for DEL.
fn add_all(pod: &Sandbox, build: Build) -> Value {
    pod.host.sh("ip link add spare type veth peer name far-end");
    let mut calls = Vec::new();
    for (interface, network, plugins) in attachments() {
        let (mut result, first) = (Value::Null, calls.len());
        for mut config in items(&plugins).cloned() {
            (config["cniVersion"], config["name"], config["prevResult"]) = ("1.1.0".into(), network.into(), result);
            result = Cni::new(pod, &config).path(&[&build.bin()]).ifname(interface).add();
            calls.push(json!({"interface": interface, "config": config}));
        }
        calls[first..].iter_mut().for_each(|call| call["config"]["prevResult"] = result.clone());
    }
    calls.into()
}

/// The node's files, links and rules that belong to the pod.
fn traces(host: &Host) -> BTreeSet<String> {
    let listing = host.sh(&format!(
        r"find /var/lib/cni /run/cni -type f ! -name '*lock' ! -name 'last_reserved*' ! -name .braid-owners
        ls /sys/class/net | grep -E '^(veth|bwp)' || true
        ({SAVE_IPTABLES}; {SAVE_NFTABLES}) | grep -E '{POD}|[0-9a-f]{{16}}|10\.7[12]\.0\.[2-9]' || true"
    ));
    listing.lines().map(|line| line.trim().to_owned()).collect()
}

pub fn capture(fixtures: &Fixtures) {
    let pod = Host::new().sandbox(POD);
    fixtures.write_json("plugins/calls.json", &add_all(&pod, LastRelease));
    fixtures.save_tree("plugins/files", &pod.host, "/var/lib/cni /run/cni", |content| content);
    let [in_pod, on_node] = [pod.ip("address"), pod.host.ip("address")].map(|shown| links::describe(&shown));
    fixtures.write_json("plugins/links.json", &json!({"pod": in_pod, "node": on_node}));
    fixtures.write("plugins/iptables.rules", pod.host.sh(SAVE_IPTABLES));
    fixtures.write("plugins/nftables.rules", pod.host.sh(SAVE_NFTABLES));
    assert_eq!(traces(&restore(fixtures).host), traces(&pod.host), "the fixtures do not bring everything back");
}

fn restore(fixtures: &Fixtures) -> Sandbox {
    let (pod, links) = (Host::new().sandbox(POD), fixtures.json("plugins/links.json"));
    links::restore(&pod, &links["pod"], &links["node"]);
    fixtures.restore_tree("plugins/files", &pod.host, |content| content);
    for (file, load) in [("iptables.rules", "iptables-restore"), ("nftables.rules", "nft -f")] {
        pod.host.write("/run/rules", fixtures.bytes(&format!("plugins/{file}")));
        pod.host.sh(&format!("{load} /run/rules"));
    }
    pod
}

fn delete_all(pod: &Sandbox, calls: &Value, build: Build) {
    assert!(!traces(&pod.host).is_empty());
    for call in calls.as_array().unwrap().iter().rev() {
        Cni::new(pod, &call["config"]).path(&[&build.bin()]).ifname(text(&call["interface"])).del();
    }
    assert_eq!((traces(&pod.host), pod.links()), Default::default());
    assert_eq!(pod.host.ip("link show spare")[0]["mtu"], 1500, "the lent link should be back as it was");
}

fn collect_all(pod: &Sandbox, calls: &Value, build: Build) {
    pod.sh("for link in net1 net2 net3 net4; do ip link delete $link; done");
    pod.destroy();
    assert!(!traces(&pod.host).is_empty());
    for call in items(calls) {
        let call = Cni::on(&pod.host, &call["config"]).path(&[&build.bin()]).with("prevResult", Value::Null);
        call.with("runtimeConfig", Value::Null).with("cni.dev/valid-attachments", json!([])).must("GC");
    }
    assert_eq!(traces(&pod.host), BTreeSet::new());
}

#[test]
fn del_and_gc_each_remove_all_that_the_plugins_left() {
    for fixtures in versions() {
        for remove in [delete_all, collect_all] {
            remove(&restore(fixtures), &fixtures.json("plugins/calls.json"), Current);
        }
    }
}

#[test]
fn the_last_release_removes_all_that_this_builds_plugins_leave() {
    for remove in [delete_all, collect_all] {
        let pod = Host::new().sandbox(POD);
        remove(&pod, &add_all(&pod, Current), LastRelease);
    }
}
