//! The reference plugins, beside the node's own tools doing the same work.
//!
//! Addresses come from `static`, since `ip` allocates none. Braid, the tool and upstream take turns pod by pod, each on
//! a host of its own, so a slow moment of the machine falls on all three.

use std::process::Command;
use std::time::{Duration, Instant};

use braid_testkit::{Cni, Host, Sandbox, tool, try_run};
use serde_json::{Value, json};

use crate::report::{Figure, Row, Target};
use crate::{Bench, Side};

const PODS: usize = 60;

/// One kind of call, for the pod with a given number.
struct Work {
    name: &'static str,
    config: fn(usize) -> Value,
    tool: &'static str,
    by_tool: fn(&Sandbox, usize) -> Duration,
    target: Option<Target>,
}

const WORK: [Work; 4] = [
    Work {
        name: "bridge",
        config: |n| json!({"type": "bridge", "bridge": "br0", "ipam": fixed(n)}),
        tool: "ip -batch",
        by_tool: |pod, n| {
            plug(pod, n, &format!("link add port{n} up master br0 type veth peer name net1 netns {}", pod.name))
        },
        target: Some(Target::WithinReference(1.3)),
    },
    Work {
        name: "macvlan",
        config: |n| json!({"type": "macvlan", "master": "eth1", "ipam": fixed(n)}),
        tool: "ip -batch",
        by_tool: |pod, n| plug(pod, n, &format!("link add link eth1 name net1 netns {} type macvlan", pod.name)),
        target: Some(Target::WithinReference(1.3)),
    },
    Work {
        name: "portmap on iptables",
        config: |n| portmap("iptables", n),
        tool: "iptables-restore",
        by_tool: forward_with_iptables,
        target: Some(Target::TimesBetter(3.0)),
    },
    Work {
        name: "portmap on nftables",
        config: |n| portmap("nftables", n),
        tool: "nft",
        by_tool: forward_with_nft,
        target: None,
    },
];

pub fn run(bench: &Bench) {
    let count = bench.scale(PODS);
    for work in &WORK {
        let (ours, peer) = bench.both(|side| calls(side, work, count + 1));
        let bare = node().sandboxes("pod", count);
        let mut times = [const { Vec::new() }; 3];
        for (n, pod) in bare.iter().enumerate() {
            times[0].push(ours[n].cni.timed("ADD").1);
            times[1].push((work.by_tool)(pod, n));
            times[2].extend(peer.as_ref().map(|peer| peer[n].cni.timed("ADD").1));
        }
        let [braid, by_tool, upstream] = times;
        let figures = (Figure::median(braid), peer.as_ref().map(|_| Figure::median(upstream)));
        let row = Row::new(format!("ADD of {}", work.name), figures).reference(work.tool, Figure::median(by_tool));
        work.target.into_iter().fold(row, Row::target).print();

        let peaks = (ours[count].peak(), peer.as_ref().map(|peer| peer[count].peak()));
        Row::new(format!("Peak memory of an ADD of {}", work.name), peaks).target(Target::AtMost(5.0)).print();
    }
    keys_of_macvlan(bench.braid(), count);
}

/// What each of Braid's own keys adds to an ADD. Upstream has neither.
fn keys_of_macvlan(braid: Side<'_>, count: usize) {
    for (key, value) in [("nodeAccess", json!(true)), ("vlanId", json!(7))] {
        let work = format!("ADD of macvlan with `{key}`");
        if key == "vlanId" && node().try_sh("ip link add link eth1 name tagged type vlan id 7").is_err() {
            println!("| {work} | not measured: this kernel has no 802.1Q | | | | |");
            continue;
        }
        let [with, without] = [node(), node()].map(|host| {
            host.sh("ip address flush dev br0; ip address add 10.1.0.1/16 dev eth1");
            host.sandboxes("pod", count)
        });
        let call = |pod, n| {
            let config = json!({"type": "macvlan", "master": "eth1", "ipam": fixed(n)});
            Cni::new(pod, &config).with("cniVersion", "1.0.0").with("name", "net").path(&[braid.dir])
        };
        let pair =
            |n: usize| (call(&with[n], n).with(key, value.clone()).timed("ADD").1, call(&without[n], n).timed("ADD").1);
        let (with, without): (Vec<_>, Vec<_>) = (0..count).map(pair).unzip();
        let row = Row::new(work, (Figure::median(with), None)).reference("without the key", Figure::median(without));
        row.target(Target::AddsAtMost(Duration::from_millis(3))).print();
    }
}

struct Call {
    cni: Cni,
    host: Host,
    executable: String,
}

impl Call {
    /// The most that the plugin, or any program that it ran, had resident.
    fn peak(&self) -> Figure {
        // The kernel's figure starts from the parent's, so the parent must be a small program and not this one.
        let script = format!("#!/bin/sh\nexec {:?} -f %M -o /run/peak {:?}\n", tool("time"), self.executable);
        self.host.write("/run/measure", script);
        self.cni.clone().plugin("/run/measure").add();
        let kib: f64 = self.host.read("/run/peak").and_then(|text| text.trim().parse().ok()).expect("a figure");
        Figure::Mib(kib / 1024.0)
    }
}

fn calls(side: Side<'_>, work: &Work, count: usize) -> Vec<Call> {
    let host = node();
    let call = |(n, pod): (usize, &Sandbox)| {
        let config = (work.config)(n);
        let executable = side.dir.join(config["type"].as_str().expect("a type")).display().to_string();
        let cni = Cni::new(pod, &config).with("cniVersion", "1.0.0").with("name", "net").path(&[side.dir]);
        Call { cni, host: host.clone(), executable }
    };
    host.sandboxes("pod", count).iter().enumerate().map(call).collect()
}

fn node() -> Host {
    let host = Host::new();
    host.sh("ip link add eth1 up type veth peer name switch; ip link set switch up
        ip link add br0 up type bridge; ip address add 10.1.0.1/16 dev br0");
    host
}

fn address(n: usize) -> String {
    format!("10.1.1.{n}")
}

fn fixed(n: usize) -> Value {
    let addresses = json!([{"address": format!("{}/16", address(n)), "gateway": "10.1.0.1"}]);
    json!({"type": "static", "addresses": addresses, "routes": [{"dst": "0.0.0.0/0"}]})
}

fn portmap(backend: &str, n: usize) -> Value {
    json!({
        "type": "portmap",
        "backend": backend,
        "runtimeConfig": {"portMappings": [{"hostPort": 8000 + n, "containerPort": 80, "protocol": "tcp"}]},
        "prevResult": {"ips": [{"address": format!("{}/16", address(n))}]},
    })
}

/// Runs a tool in the calling thread's namespaces.
fn time(name: &str, args: &[&str], input: &str) -> Duration {
    let mut command = Command::new(tool(name));
    let start = Instant::now();
    try_run(command.args(args), input).unwrap_or_else(|error| panic!("{name} failed with {error}"));
    start.elapsed()
}

/// One `ip` makes the link, and a second, which is started in the pod, configures it.
fn plug(pod: &Sandbox, n: usize, create: &str) -> Duration {
    let batch = |commands: &str| time("ip", &["-batch", "-"], commands);
    let configure =
        format!("address add {}/16 dev net1\nlink set net1 up\nroute add default via 10.1.0.1\n", address(n));
    pod.host.enter(|| batch(create)) + pod.enter(|| batch(&configure))
}

fn forward_with_iptables(pod: &Sandbox, n: usize) -> Duration {
    let (port, address) = (8000 + n, address(n));
    let rules = format!(
        "*nat\n:POD{n} - [0:0]
-A POD{n} -s 10.1.0.0/16 -p tcp --dport {port} -j MARK --set-xmark 0x2000/0x2000
-A POD{n} -s 127.0.0.1 -p tcp --dport {port} -j MARK --set-xmark 0x2000/0x2000
-A POD{n} -p tcp --dport {port} -j DNAT --to-destination {address}:80
-A PREROUTING -p tcp -m comment --comment pod{n} -m multiport --dports {port} -j POD{n}
COMMIT\n"
    );
    pod.host.enter(|| time("iptables-restore", &["--noflush"], &rules))
}

fn forward_with_nft(pod: &Sandbox, n: usize) -> Duration {
    let (port, address) = (8000 + n, address(n));
    if n == 0 {
        pod.host.sh("nft 'add table ip ports; add chain ip ports in { type nat hook prerouting priority -100; }
            add chain ip ports out { type nat hook postrouting priority 100; }'");
    }
    let rules = format!(
        "add rule ip ports in tcp dport {port} dnat to {address}:80
        add rule ip ports out ip saddr {address} ip daddr {address} masquerade
        add rule ip ports out ip saddr 127.0.0.1 ip daddr {address} masquerade\n"
    );
    pod.host.enter(|| time("nft", &["-f", "/dev/stdin"], &rules))
}
