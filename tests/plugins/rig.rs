//! A node with a neighbour on its LAN, configs, and ways to send traffic.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use braid_testkit::{Cni, Host, Sandbox, wait_for, wait_until};
use serde_json::{Value, json};

pub const BACKENDS: [&str; 2] = ["iptables", "nftables"];

/// A host whose `eth1` (192.168.50.2, fd50::2) is cabled to the `eth0` of `lan` (192.168.50.1, fd50::1).
pub struct Node {
    pub host: Host,
    pub lan: Sandbox,
}

impl Node {
    pub fn new() -> Self {
        let host = Host::new();
        // A new namespace inherits IPv4 settings from the machine.
        host.sh("cd /proc/sys/net
            for setting in ipv4/ip_forward ipv4/conf/all/rp_filter ipv4/conf/default/rp_filter; do echo 0 >$setting; done
            ip netns add lan
            ip link add eth1 type veth peer name eth0 netns lan
            ip -batch - <<END
                address add 192.168.50.2/24 broadcast + dev eth1
                address add fd50::2/64 dev eth1 nodad
                link set eth1 up
END
            ip -netns lan -batch - <<END
                address add 192.168.50.1/24 dev eth0
                address add fd50::1/64 dev eth0 nodad
                link set eth0 up
END");
        Self { lan: Sandbox { host: host.clone(), name: "lan".into() }, host }
    }

    pub fn pod(&self, name: &str) -> Sandbox {
        self.host.sandbox(name)
    }
}

/// A config of network `net` at version 1.1.0, with further keys.
pub fn config(plugin: &str, keys: Value) -> Value {
    merged(json!({"cniVersion": "1.1.0", "name": "net", "type": plugin}), keys)
}

pub fn merged(mut base: Value, keys: Value) -> Value {
    base.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    base
}

/// host-local with a set for each subnet. Its first address is the subnet's second.
pub fn pool(subnets: &[&str]) -> Value {
    json!({"type": "host-local", "ranges": subnets.iter().map(|subnet| json!([{"subnet": subnet}])).collect::<Vec<_>>()})
}

pub fn static_ipam(addresses: &[&str]) -> Value {
    json!({"type": "static", "addresses": addresses.iter().map(|address| json!({"address": address})).collect::<Vec<_>>()})
}

/// A dual-stack bridge with the node as default gateway: 10.1.0.1 and fd01::1.
pub fn routed_bridge(keys: Value) -> Value {
    merged(config("bridge", json!({"isDefaultGateway": true, "ipam": pool(&["10.1.0.0/24", "fd01::/64"])})), keys)
}

/// Adds `config`, and returns the call with its result as `prevResult`, as a runtime keeps it for CHECK and DEL.
#[track_caller]
pub fn attach(pod: &Sandbox, config: &Value) -> (Cni, Value) {
    added(Cni::new(pod, config))
}

#[track_caller]
pub fn added(call: Cni) -> (Cni, Value) {
    let result = call.add();
    (call.with("prevResult", result.clone()), result)
}

/// Adds `config` after the plugin that gave `previous`.
#[track_caller]
pub fn chain(pod: &Sandbox, previous: &Value, config: &Value) -> (Cni, Value) {
    added(Cni::new(pod, config).with("prevResult", previous.clone()))
}

/// GC of a network, keeping `net1` of the named containers.
#[track_caller]
pub fn run_gc(host: &Host, config: &Value, keep: &[&str]) {
    let valid: Vec<_> = keep.iter().map(|id| json!({"containerID": id, "ifname": "net1"})).collect();
    Cni::on(host, config).with("cni.dev/valid-attachments", valid).must("GC");
}

#[track_caller]
pub fn assert_fails(call: &Cni, verb: &str, reason: &str) {
    let error = call.must_fail(verb);
    assert!(error.msg.contains(reason), "expected {reason:?} in {error:?}");
}

/// The addresses that host-local holds, as `network/address`.
pub fn reservations(host: &Host) -> Vec<String> {
    let mut files = host.files("/var/lib/cni/networks");
    files.retain(|file| !["/lock", "/.braid-owners", "/last_reserved_ip"].iter().any(|shared| file.contains(shared)));
    files
}

/// Every firewall rule of both back ends.
pub fn rules(host: &Host) -> String {
    host.sh("iptables-save; ip6tables-save; nft list ruleset 2>/dev/null")
}

/// A network namespace that traffic can start or end in.
pub trait Endpoint: Sync {
    fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T;
    fn shell(&self, script: &str) -> Result<String, String>;

    /// Sends one ping.
    fn pings(&self, address: &str) -> bool {
        self.shell(&format!("ping -c 1 -W 1 {address}")).is_ok()
    }

    /// Pings until there is an answer, since a gateway's own address may still be tentative.
    #[track_caller]
    fn reaches(&self, address: &str) {
        wait_until(&format!("an answer from {address}"), || self.pings(address));
    }

    /// Connects to `to` once, and returns the source address that `server` sees on `port`.
    fn try_connect(&self, to: &str, server: &impl Endpoint, port: u16) -> Option<IpAddr> {
        let listener = server.within(|| listen(port));
        let to: SocketAddr = to.parse().unwrap();
        let _client = self.within(|| TcpStream::connect_timeout(&to, Duration::from_secs(1))).ok()?;
        Some(listener.accept().unwrap().1.ip().to_canonical())
    }

    /// Connects to `to`, and returns the source address that `server` sees on `port`.
    #[track_caller]
    fn source_seen_by(&self, to: &str, server: &impl Endpoint, port: u16) -> String {
        wait_for(&format!("a connection to {to}"), || self.try_connect(to, server, port)).to_string()
    }
}

/// Another thread's child may hold an earlier listener for an instant, between its fork and its exec.
fn listen(port: u16) -> TcpListener {
    wait_for("the port to be free", || TcpListener::bind(("::", port)).ok())
}

impl Endpoint for Host {
    fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.enter(work)
    }

    fn shell(&self, script: &str) -> Result<String, String> {
        self.try_sh(script)
    }
}

impl Endpoint for Sandbox {
    fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.enter(work)
    }

    fn shell(&self, script: &str) -> Result<String, String> {
        self.try_sh(script)
    }
}
