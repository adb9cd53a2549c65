//! The dhcp plugin and its daemon, against dnsmasq. Interfaces are made beforehand, so only DHCP is timed.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use braid_testkit::{Cni, Daemon, Host, in_parallel, tool, try_run, wait_until};
use serde_json::{Value, json};

use crate::report::{Figure, Row, Target};
use crate::{BIN, Bench, Side};

const LEASE_FILE: &str = "/run/dnsmasq.leases";
const SLAAC: &str = "--dhcp-range=2001:db8::,ra-only,64";
const DHCPV6: &str = "--dhcp-range=2001:db8::1:0,2001:db8::1:ffff,64,1h";

pub fn run(bench: &Bench) {
    let count = bench.scale(50);
    let (ours, peer) = bench.both(|side| one_at_a_time(side, count));
    let row = |work: &str, index: usize| Row::new(work, (ours[index], peer.map(|peer| peer[index])));
    row("DHCP ADD", 0).print();
    row("DHCP DEL", 1).print();
    row(&format!("Leases that the server still holds after {count} DELs"), 2).target(Target::AtMost(0.0)).print();

    let rounds = bench.scale(11);
    Row::new(
        format!("{count} simultaneous DHCP ADDs"),
        bench.alternating(rounds, |side| Lan::new(side, count).burst()),
    )
    .reference("as many starts of the plugin", Figure::median((0..rounds).map(|_| starts(bench.braid(), count))))
    .target(Target::TimesBetter(3.5))
    .print();

    let count = bench.scale(500);
    let (ours, peer) = bench.both(|side| Lan::new(side, count).at_rest());
    let row = |work: String, index: usize| Row::new(work, (ours[index], peer.map(|peer| peer[index])));
    row(format!("DHCP daemon's memory with {count} leases"), 0).target(Target::AtMost(15.0)).print();
    row("… without its executable's pages".to_owned(), 2).print();
    row(format!("DHCP daemon's threads with {count} leases"), 1).print();

    probes_and_ipv6(bench);
}

/// What upstream does not have.
fn probes_and_ipv6(bench: &Bench) {
    let (side, count) = (bench.braid(), bench.scale(50));
    let single = |ipam: &Value, ipv6| {
        let lan = Lan::with(side, count, ipam, ipv6);
        Figure::median(lan.calls.iter().map(|call| call.timed("ADD").1))
    };
    let ipv6_only = json!({"type": "dhcp", "families": ["ipv6"]});
    let cases = [
        ("DHCP ADD with a probe", json!({"type": "dhcp", "detectConflicts": true}), None, None),
        ("SLAAC ADD", ipv6_only.clone(), Some(SLAAC), Some(1500.0)),
        ("DHCPv6 ADD", ipv6_only, Some(DHCPV6), Some(2500.0)),
    ];
    for (work, ipam, ipv6, limit) in cases {
        let one = single(&ipam, ipv6);
        let row = Row::new(work, (one, None));
        match limit {
            Some(limit) => row.target(Target::AtMostMillis(limit)),
            None => row
                .reference("with none", single(&json!({"type": "dhcp"}), None))
                .target(Target::AddsAtMost(Duration::from_millis(120))),
        }
        .print();
        let bursts = (0..bench.scale(5)).map(|_| Lan::with(side, count, &ipam, ipv6).burst());
        Row::new(format!("{work}, {count} at once"), (Figure::median(bursts), None))
            .reference("one", one)
            .target(Target::WithinReference(2.0))
            .print();
    }

    let count = bench.scale(500);
    let lan = Lan::with(side, count, &json!({"type": "dhcp", "families": ["ipv4", "ipv6"]}), Some(DHCPV6));
    let [memory, threads, _] = lan.at_rest();
    let row =
        |what: &str, figure| Row::new(format!("DHCP daemon's {what} with {count} dual-stack leases"), (figure, None));
    row("memory", memory).target(Target::AtMost(15.0)).print();
    row("threads", threads).target(Target::AtMost(1.0)).print();
}

/// The median ADD, the median DEL, and the leases that the server has left.
fn one_at_a_time(side: Side<'_>, count: usize) -> [Figure; 3] {
    let lan = Lan::new(side, count);
    let each = |verb| Figure::median(lan.calls.iter().map(|call| call.timed(verb).1));
    let (add, del) = (each("ADD"), each("DEL"));
    // The server answers in order, so one more lease shows that it has dealt with every RELEASE.
    let last = lan.calls[0].clone().env("CNI_CONTAINERID", "last");
    let address = last.add()["ips"][0]["address"].as_str().expect("an address").replace("/16", " ");
    let leases = || lan.host.read(LEASE_FILE).unwrap_or_default();
    let left = braid_testkit::wait_for("the last lease", || {
        // "last/" in the client id.
        Some(leases()).filter(|text| text.contains(&address) && text.contains("6c:61:73:74:2f") && text.ends_with('\n'))
    });
    [add, del, Figure::Count((left.lines().count() - 1) as f64)]
}

/// The floor of a burst: the same calls, but only asking for the plugin's versions.
fn starts(side: Side<'_>, count: usize) -> Duration {
    Cni::run_at_once(&Lan::new(side, count).calls, "VERSION").1
}

/// A node with a daemon and some pods, each with a macvlan on a link that leads to the server.
struct Lan {
    calls: Vec<Cni>,
    daemon: Daemon,
    _server: Daemon,
    host: Host,
}

impl Lan {
    fn new(side: Side<'_>, count: usize) -> Self {
        Self::with(side, count, &json!({"type": "dhcp"}), None)
    }

    /// With `ipv6` as a further range, the server is an IPv6 router too.
    fn with(side: Side<'_>, count: usize, ipam: &Value, ipv6: Option<&str>) -> Self {
        let host = Host::new();
        let far = host.sandbox("far");
        host.sh("ip link add eth1 up type veth peer name lan0 netns far
            ip -n far address add 10.9.0.1/16 dev lan0
            ip -n far link set lan0 up");
        let mut server = far.command(tool("dnsmasq"));
        server.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--dhcp-authoritative"]);
        server.args(["--quiet-dhcp", "--dhcp-range=10.9.1.0,10.9.8.255,1h", &format!("--dhcp-leasefile={LEASE_FILE}")]);
        if let Some(range) = ipv6 {
            far.sh("ip address add fe80::1/64 dev lan0 nodad; ip address add 2001:db8::1/64 dev lan0 nodad");
            wait_until("the router's addresses", || far.sh("ip -6 address show tentative").is_empty());
            server.args(["--enable-ra", "--dhcp-lease-max=2000", range]);
        }
        let server = Daemon::start(server);
        server.wait_for_log("IP range");

        let pods = host.sandboxes("pod", count);
        let link = |name| format!("link add link eth1 name net1 netns {name} type macvlan mode bridge\n");
        let batch: String = pods.iter().map(|pod| link(&pod.name)).collect();
        try_run(host.command("ip").args(["-batch", "-"]), &batch).expect("the interfaces are made");
        wait_until("a carrier", || host.ip("link show eth1")[0]["operstate"] == "UP");

        let mut daemon = host.command(side.dir.join("dhcp"));
        daemon.arg("daemon");
        if side.is_braid {
            // As in the chart, with a metrics port and a client for events. Healthy leases never use the client.
            host.write("/run/kubeconfig", kubeconfig(&host).to_string());
            daemon.args(["-metrics-address=127.0.0.1:9633", "-kubeconfig=/run/kubeconfig"]);
        }
        let daemon = Daemon::start(daemon);
        wait_until("the daemon", || UnixStream::connect(host.path("/run/cni/dhcp.sock")).is_ok());

        side.install(&host, "dhcp");
        let network = json!({"cniVersion": "1.0.0", "name": "lan", "type": "macvlan", "ipam": ipam});
        let calls = pods.iter().map(|pod| Cni::new(pod, &network).plugin("dhcp").path(&[BIN.as_ref()])).collect();
        Self { calls, daemon, _server: server, host }
    }

    /// The daemon's resident memory, its threads and its anonymous memory, once every pod has its leases.
    fn at_rest(&self) -> [Figure; 3] {
        self.check_addresses(&in_parallel(&self.calls, 8, Cni::add));
        // Probes, and the threads that were started for the ADDs, are given time to end.
        std::thread::sleep(Duration::from_secs(5));
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.daemon.id())).expect("the daemon runs").count();
        [
            Figure::Mib(self.daemon.resident_mib()),
            Figure::Count(threads as f64),
            Figure::Mib(self.daemon.anonymous_mib()),
        ]
    }

    /// How long it takes to give every pod a lease, all at once.
    fn burst(&self) -> Duration {
        let (outcomes, took) = Cni::run_at_once(&self.calls, "ADD");
        self.check_addresses(&Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.answer.expect("a lease"))));
        took
    }

    fn check_addresses(&self, results: &[Value]) {
        let addresses: BTreeSet<_> = results.iter().filter_map(|result| result["ips"][0]["address"].as_str()).collect();
        assert_eq!(addresses.len(), self.calls.len(), "each pod has an address of its own");
    }
}

fn kubeconfig(host: &Host) -> Value {
    host.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca \
        -keyout /run/ca.key -out /run/ca.crt");
    json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "/run/ca.crt"}}],
    })
}
