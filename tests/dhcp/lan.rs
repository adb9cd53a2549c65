//! A node whose `eth1` leads to a namespace for a DHCP server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Command;

use braid_testkit::{Cni, Daemon, Host, Sandbox, braid, go_plugins_dir, wait_until};
use serde_json::{Value, json};

pub const SOCKET: &str = "/run/cni/dhcp.sock";

pub struct Lan {
    pub host: Host,
    /// The other end of the link: `lan0`, 192.0.2.1/24.
    pub far: Sandbox,
}

impl Lan {
    pub fn new() -> Self {
        Self::on(Host::new())
    }

    pub fn on(host: Host) -> Self {
        let far = host.sandbox("far");
        host.sh("ip link add eth1 up type veth peer name lan0 netns far
            ip -n far address add 192.0.2.1/24 dev lan0
            ip -n far link set lan0 up");
        wait_until("a carrier", || [host.ip("link show eth1"), far.ip("link show lan0")].iter().all(is_up));
        Self { host, far }
    }

    pub fn daemon_command(&self, flags: &[&str]) -> Command {
        let mut command = self.host.command(braid("dhcp"));
        command.args(["daemon", "-metrics-address=127.0.0.1:9633", "-log-level=debug"]).args(flags);
        command
    }

    /// Braid's daemon, once it has resumed its leases.
    pub fn daemon(&self, flags: &[&str]) -> Daemon {
        start_serving(self.daemon_command(flags))
    }

    pub fn go_daemon(&self) -> Daemon {
        let mut command = self.host.command(go_plugins_dir().join("dhcp"));
        command.arg("daemon");
        let daemon = Daemon::start(command);
        wait_until("the Go daemon", || UnixStream::connect(self.host.path(SOCKET)).is_ok());
        daemon
    }

    /// A new pod, and the call that gives it a macvlan interface.
    pub fn pod(&self, name: &str, ipam: Value) -> (Sandbox, Cni) {
        let pod = self.host.sandbox(name);
        let call = Cni::new(&pod, &network(ipam));
        (pod, call)
    }

    /// Puts `eth1` in the bridge `br0`.
    pub fn bridged() -> Self {
        let lan = Self::new();
        lan.host.sh("ip link add br0 up type bridge; ip link set eth1 master br0");
        lan
    }

    /// A new pod, and the call that connects it to `br0`.
    pub fn bridged_pod(&self, name: &str) -> (Sandbox, Cni) {
        let (pod, call) = self.pod(name, json!({}));
        (pod, call.plugin("bridge").with("type", "bridge").with("bridge", "br0"))
    }

    /// The MAC that the far end has for `address`.
    pub fn neighbour(&self, address: &str) -> Value {
        self.far.ip(&format!("neighbour show {address}"))[0]["lladdr"].clone()
    }

    /// A new pod that has its interface already, and the call to the dhcp plugin alone.
    pub fn wired_pod(&self, name: &str, ipam: Value) -> (Sandbox, Cni) {
        let (pod, call) = self.pod(name, ipam);
        self.host.sh(&format!("ip link add link eth1 name net1 netns {name} type macvlan mode bridge"));
        (pod, call.plugin("dhcp"))
    }

    pub fn records(&self) -> Vec<String> {
        self.host.files("/run/cni/dhcp.leases").into_iter().filter(|name| !name.starts_with('.')).collect()
    }

    pub fn get(&self, path: &str) -> String {
        let mut stream = self.host.enter(|| TcpStream::connect("127.0.0.1:9633")).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }

    /// The value of `braid_dhcp_SERIES`; zero if it is not listed.
    pub fn metric(&self, series: &str) -> u64 {
        let prefix = format!("braid_dhcp_{series} ");
        self.get("/metrics").lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap_or(0)
    }

    pub fn leases(&self, state: &str) -> u64 {
        self.metric(&format!("leases{{state=\"{state}\"}}"))
    }

    pub fn sent(&self, kind: &str) -> u64 {
        self.metric(&format!("messages_sent_total{{type=\"{kind}\"}}"))
    }
}

/// Starts Braid's daemon, and waits until it has resumed its leases.
pub fn start_serving(command: Command) -> Daemon {
    let mut daemon = Daemon::start(command);
    wait_until("the daemon to start", || {
        assert_eq!(daemon.exited(), None);
        daemon.log().contains("INFO serving")
    });
    daemon
}

fn is_up(link: &Value) -> bool {
    link[0]["operstate"] == "UP"
}

pub fn network(mut ipam: Value) -> Value {
    ipam["type"] = "dhcp".into();
    json!({"cniVersion": "1.0.0", "name": "lan", "type": "macvlan", "master": "eth1", "ipam": ipam})
}

/// The address in a result, without its prefix length.
pub fn address(result: &Value) -> String {
    result["ips"][0]["address"].as_str().unwrap().split('/').next().unwrap().to_owned()
}

/// The MAC of `net1`.
pub fn mac(pod: &Sandbox) -> String {
    pod.ip("link show net1")[0]["address"].as_str().unwrap().to_owned()
}

/// The IPv4 routes through `net1`, in all tables but the local one.
pub fn routes(pod: &Sandbox) -> Vec<String> {
    let listing = pod.sh("ip -4 route show table all dev net1");
    listing.lines().filter(|line| !line.contains("table local")).map(|line| line.trim().to_owned()).collect()
}
