//! The same configs through the Go plugins and ours.
//!
//! `BRAID_GO_PLUGINS` chooses the Go release. Cases that it predates are named on stderr and left out.

use std::path::Path;
use std::sync::LazyLock;

use braid_testkit::{Cni, Host, Sandbox, braid_dir, go_plugins_dir, tool, try_run};
use serde_json::{Value, json};

use crate::rig::{Endpoint, Node, config, merged, pool, reservations, routed_bridge, static_ipam};
use crate::snapshot::{Snapshot, mask};

const ALL_VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// Whether the Go plugins speak CNI 1.1.0, which came in the same release as their nftables back ends.
pub static GO_IS_RECENT: LazyLock<bool> = LazyLock::new(|| {
    let mut version = std::process::Command::new(go_plugins_dir().join("bridge"));
    try_run(version.env("CNI_COMMAND", "VERSION"), "").unwrap().contains("1.1.0")
});

pub struct Case {
    /// A list of plugins, run in order.
    pub plugins: Vec<Value>,
    pub version: &'static str,
    pub snapshot: fn(&Sandbox) -> Snapshot,
}

struct Run {
    pod: Sandbox,
    result: Value,
}

impl Case {
    pub fn new(plugins: &[Value]) -> Self {
        Self { plugins: plugins.to_vec(), version: "1.0.0", snapshot: Snapshot::of_all }
    }

    fn call(&self, pod: &Sandbox, plugin: &Value, side: &Path, previous: &Value) -> Cni {
        Cni::new(pod, plugin).path(&[side]).with("cniVersion", self.version).with("prevResult", previous.clone())
    }

    fn add(&self, side: &Path) -> Run {
        let pod = Node::new().pod("pod");
        let result =
            self.plugins.iter().fold(Value::Null, |result, plugin| self.call(&pod, plugin, side, &result).add());
        Run { pod, result }
    }

    fn each(&self, verb: &str, run: &Run, side: &Path) {
        self.plugins.iter().rev().for_each(|plugin| drop(self.call(&run.pod, plugin, side, &run.result).must(verb)));
    }

    /// Both sides give the same result and state. Ours CHECKs Go's work, and each then DELs the other's.
    #[track_caller]
    pub fn compare(&self) {
        let what = format!("{} at {}", json!(self.plugins), self.version);
        let (go_dir, our_dir) = (go_plugins_dir(), braid_dir());
        let (go, ours) = (self.add(&go_dir), self.add(our_dir));
        assert_eq!(comparable(&ours.result), comparable(&go.result), "the result of {what}");
        // Old releases gave veths no queue length in the pod either.
        let state = |run: &Run| (self.snapshot)(&run.pod).without(if *GO_IS_RECENT { &[] } else { &["txqlen"] });
        state(&ours).assert_same(&state(&go), &format!("after ADD of {what}"));
        if self.version >= "0.4.0" {
            self.each("CHECK", &go, our_dir);
        }
        self.each("DEL", &go, our_dir);
        self.each("DEL", &ours, &go_dir);
        state(&go).assert_same(&state(&ours), &format!("after DEL of {what}"));
        assert_eq!(ours.pod.links(), [""; 0], "{what}");
        assert_eq!(reservations(&ours.pod.host), [""; 0], "{what}");
    }

    #[track_caller]
    pub fn compare_if_recent(&self) {
        if *GO_IS_RECENT {
            self.compare();
        } else {
            eprintln!("these Go plugins predate {}", json!(self.plugins));
        }
    }
}

/// Old releases print an empty `dns` at every version.
pub fn comparable(result: &Value) -> Value {
    let mut result: Value = serde_json::from_str(&mask(&result.to_string())).unwrap();
    if !*GO_IS_RECENT && result["dns"] == json!({}) {
        result.as_object_mut().unwrap().remove("dns");
    }
    result
}

fn routed_pool() -> Value {
    let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "172.16.0.0/12", "gw": "10.1.0.9"}, {"dst": "fd99::/32"}]);
    merged(pool(&["10.1.0.0/24", "fd01::/64"]), json!({"routes": routes}))
}

fn ports() -> Value {
    let mut mappings: Vec<_> =
        (0..17).map(|n| json!({"HostPort": 8000 + n, "ContainerPort": 80, "Protocol": "tcp"})).collect();
    mappings.push(json!({"hostPort": 53, "containerPort": 5353, "protocol": "udp", "hostIP": "192.168.50.2"}));
    mappings.push(json!({"hostPort": 54, "containerPort": 5353, "protocol": "udp", "hostIP": "::"}));
    json!({"portMappings": mappings})
}

#[test]
fn bridge_and_macvlan_agree_at_every_version() {
    let dns = json!({"nameservers": ["10.1.0.53"], "search": ["example.org"]});
    let ipv4 = merged(pool(&["10.1.0.0/24"]), json!({"routes": [{"dst": "0.0.0.0/0"}]}));
    for version in ALL_VERSIONS.into_iter().filter(|version| *version < "1.1.0" || *GO_IS_RECENT) {
        for plugin in [
            config("bridge", json!({"isGateway": true, "dns": dns, "ipam": routed_pool()})),
            config("macvlan", json!({"master": "eth1", "ipam": ipv4})),
        ] {
            Case { version, ..Case::new(&[plugin]) }.compare();
        }
    }
}

#[test]
fn bridges_agree() {
    let mac = json!({"mac": "02:00:00:00:00:07"});
    for keys in [
        json!({"bridge": "br7", "mtu": 1400, "hairpinMode": true, "ipMasq": true}),
        json!({"promiscMode": true, "macspoofchk": true, "runtimeConfig": mac}),
        json!({"ipam": static_ipam(&["10.1.0.9/24"]), "args": {"cni": mac}}),
        json!({"ipam": {}}),
    ] {
        Case::new(&[routed_bridge(keys)]).compare();
    }
    for keys in [
        json!({"ipMasq": true, "ipMasqBackend": "nftables", "portIsolation": true}),
        json!({"ipam": {}, "disableContainerInterface": true}),
        json!({"ipam": merged(pool(&["10.1.0.0/24"]), json!({"routes": [{"dst": "10.9.0.0/16", "priority": 7, "table": 9}]}))}),
    ] {
        Case::new(&[routed_bridge(keys)]).compare_if_recent();
    }
}

#[test]
fn the_other_links_agree() {
    let ipam = pool(&["10.1.0.0/24"]);
    for plugin in [
        config("macvlan", json!({"master": "eth1", "mode": "vepa", "mtu": 1300, "ipam": routed_pool()})),
        config("macvlan", json!({"master": "eth1", "mode": "private", "mac": "0200.0000.0007"})),
        config(
            "ptp",
            json!({"mtu": 1400, "ipMasq": true, "ipam": merged(ipam.clone(), json!({"routes": [{"dst": "0.0.0.0/0"}]}))}),
        ),
        config("ptp", json!({"ipam": pool(&["fd01::/64"])})),
        config("loopback", json!({})),
        config("tap", json!({"mac": "02:00:00:00:00:07", "mtu": 1400, "owner": 107, "ipam": ipam})),
        config("tap", json!({"owner": 107, "group": 108, "multiQueue": true})),
        config("tap", json!({"owner": 107, "group": 108})),
    ] {
        Case::new(&[plugin]).compare();
    }
    Case::new(&[config("macvlan", json!({"master": "eth1", "bcqueuelen": 2000}))]).compare_if_recent();
    // Old releases leave the alias on the link that they return.
    let snapshot = |pod: &Sandbox| {
        Snapshot::of_all(pod).without(if *GO_IS_RECENT { &[] } else { &["node: link \"eth1\" ifalias"] })
    };
    Case { snapshot, ..Case::new(&[config("host-device", json!({"device": "eth1", "ipam": ipam}))]) }.compare();
}

#[test]
fn host_ports_agree() {
    let after_bridge =
        |keys| [routed_bridge(json!({})), merged(config("portmap", keys), json!({"runtimeConfig": ports()}))];
    Case::new(&after_bridge(json!({}))).compare();
    Case::new(&after_bridge(json!({"markMasqBit": 5, "conditionsV4": ["!", "-d", "192.0.2.0/24"]}))).compare();
    Case::new(&after_bridge(json!({"snat": false}))).compare();
    Case::new(&after_bridge(json!({"masqAll": true}))).compare_if_recent();
    Case::new(&after_bridge(json!({"backend": "nftables"}))).compare_if_recent();
}

#[test]
fn the_other_chained_plugins_agree() {
    let limits =
        json!({"ingressRate": 8_000_000, "ingressBurst": 400_000, "egressRate": 3_000_000, "egressBurst": 250_000});
    let tuning = json!({"mac": "02:00:00:00:00:07", "mtu": 1300, "promisc": true, "allmulti": true});
    for plugin in [
        config("bandwidth", limits),
        config("tuning", tuning),
        config("sbr", json!({})),
        config("firewall", json!({"backend": "iptables", "iptablesAdminChainName": "SITE"})),
    ] {
        Case::new(&[routed_bridge(json!({})), plugin]).compare();
    }
    for plugin in [
        config("sbr", json!({"table": 77})),
        config("firewall", json!({"backend": "iptables", "ingressPolicy": "same-bridge"})),
        config("firewall", json!({"backend": "iptables", "ingressPolicy": "isolated"})),
    ] {
        Case::new(&[routed_bridge(json!({})), plugin]).compare_if_recent();
    }
}

#[test]
fn the_ipam_plugins_agree_on_requests_and_refusals() {
    let sets = json!([[{"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.10", "gateway": "10.1.0.10"}], [{"subnet": "fd01::/64"}]]);
    let local =
        config("macvlan", json!({"ipam": {"type": "host-local", "ranges": sets, "resolvConf": "/etc/pods.conf"}}));
    let listed = json!({"type": "static", "addresses": [{"address": "10.2.0.2/24", "gateway": "10.2.0.1"}], "dns": {"domain": "a"}});
    let listed = config("macvlan", json!({"ipam": listed}));
    let cases = [
        (&local, "", json!({})),
        (&local, "IP=10.1.0.77", json!({"runtimeConfig": {"ips": ["fd01::77/64"]}})),
        (
            &local,
            "",
            json!({"args": {"cni": {"ips": ["10.1.0.78"]}}, "runtimeConfig": {"ipRanges": [[{"Subnet": "10.3.0.0/24"}]]}}),
        ),
        (&local, "IP=10.1.0.10", json!({})),
        (&local, "IP=10.9.0.1", json!({})),
        (&local, "OTHER=1", json!({})),
        (&local, "", json!({"cniVersion": "0.2.0"})),
        (&listed, "IP=10.3.0.2/24,fd03::2/64;GATEWAY=fd03::1,10.2.0.9", json!({})),
        (&listed, "IP=10.3.0.2/24", json!({"args": {"cni": {"ips": ["10.4.0.2/24"]}}})),
        (&listed, "", json!({"args": {"cni": {"ips": ["10.4.0.2/24"]}}, "runtimeConfig": {"ips": ["10.5.0.2/24"]}})),
        (&listed, "IP=10.3.0.2", json!({})),
        (&listed, "IP=10.3.0.2/24", json!({"cniVersion": "0.2.0"})),
    ];
    let pod = Host::new().sandbox("pod");
    pod.host.write("/etc/pods.conf", "# comment\nnameserver 10.0.0.53\nsearch a b\ndomain c\noptions ndots:2 rotate\n");
    for (base, args, keys) in cases {
        let config = merged(merged(base.clone(), json!({"cniVersion": "0.4.0"})), keys);
        let answer = |side: &Path| {
            pod.host.sh("rm -rf /var/lib/cni/networks");
            let call =
                Cni::new(&pod, &config).plugin(config["ipam"]["type"].as_str().unwrap()).path(&[side]).args(args);
            (call.run("ADD").answer.ok(), reservations(&pod.host))
        };
        assert_eq!(answer(braid_dir()), answer(&go_plugins_dir()), "{args} {config}");
    }
}

#[test]
fn the_go_cnitool_drives_a_list_of_our_plugins() {
    let node = Node::new();
    let pod = node.pod("pod");
    let plugins = json!([
        {"type": "bridge", "isDefaultGateway": true, "ipam": pool(&["10.1.0.0/24", "fd01::/64"])},
        {"type": "tuning", "mtu": 1400},
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]);
    let lan = json!([{"type": "macvlan", "master": "eth1", "ipam": static_ipam(&["192.168.50.9/24", "fd50::9/64"])}]);
    for (name, plugins) in [("main", plugins), ("lan", lan), ("lo", json!([{"type": "loopback"}]))] {
        let list = json!({"cniVersion": "1.0.0", "name": name, "plugins": plugins});
        node.host.write(&format!("/etc/cni/net.d/{name}.conflist"), list.to_string());
    }
    let cnitool = |verb| {
        for (name, ifname) in [("lo", "lo"), ("main", "eth0"), ("lan", "net1")] {
            let mut command = node.host.command(tool("cnitool"));
            command.args([verb, name, &pod.netns()]).env("CNI_PATH", braid_dir()).env("CNI_IFNAME", ifname);
            command.env("CAP_ARGS", r#"{"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp"}]}"#);
            try_run(&mut command, "").unwrap();
        }
    };
    cnitool("add");
    cnitool("check");
    ["127.0.0.1", "10.1.0.1", "fd01::1", "192.168.50.1", "fd50::1"]
        .into_iter()
        .for_each(|address| pod.reaches(address));
    assert_eq!(node.host.source_seen_by("10.1.0.1:8080", &pod, 80), "10.1.0.1");
    cnitool("del");
    assert_eq!((pod.links(), reservations(&node.host)), (vec![], vec![]));
}
