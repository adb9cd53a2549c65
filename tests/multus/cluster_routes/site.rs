//! A node with a network of its own and the real kube-proxy, between two routers.
//!
//! ```text
//! CLIENT, REMOTE_POD ── cluster ──out0── node ──upN── lan ── INTERNET
//! ```
//!
//! The LAN's router knows no way to the cluster, so a packet that takes the wrong interface is lost.

use std::io::copy;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use braid_testkit::{Daemon, Host, Sandbox, braid, tool, wait_until};
use serde_json::{Value, json};

use crate::node::{API, Node};

/// An address of each family, IPv4 first.
pub type Addresses = [&'static str; 2];

pub const NODE: Addresses = ["10.10.0.11", "fd00:10::11"];
/// Stands in for a pod on another node: the endpoint of the cluster's Services.
pub const REMOTE_POD: Addresses = ["10.42.9.5", "fd00:42:9::5"];
/// Beyond the router on the cluster's side.
pub const CLIENT: Addresses = ["198.51.100.7", "2001:db8:1::7"];
pub const LAN_ROUTER: Addresses = ["192.168.50.1", "fd00:50::1"];
/// Beyond the LAN's router.
pub const INTERNET: Addresses = ["203.0.113.9", "2001:db8:2::9"];
pub const NODE_LOCAL_DNS: &str = "169.254.20.10";
pub const CLUSTER_CIDR: &str = "10.42.0.0/16,fd00:42::/32";
pub const PORT: u16 = 8080;
const TIMEOUT: Duration = Duration::from_millis(500);

pub struct Site {
    pub node: Node,
    pub cluster: Sandbox,
    pub lan: Sandbox,
    _servers: Vec<Daemon>,
}

impl Site {
    pub fn start() -> Self {
        let node = Node::on(Host::new());
        let (host, n) = (&node.host, node.number);
        forward_to_api_server(host);
        host.install(&braid("dhcp"));
        for name in ["like-calico", "like-cilium"] {
            host.write(&format!("/opt/cni/bin/{name}"), include_str!("../fixtures/routed-primary.sh"));
        }
        let [cluster, lan] = ["cluster", "lan"].map(|name| host.sandbox(name));
        host.sh(&format!(
            "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
             ip link add out0 up type veth peer name in0 netns cluster
             ip link set far{n} netns lan name in0
             ip address add {}/24 dev out0; ip address add {}/64 dev out0 nodad; ip address add {NODE_LOCAL_DNS} dev lo
             ip route add default via 10.10.0.1; ip route add default via fd00:10::1",
            NODE[0], NODE[1]
        ));
        set_up_router(&cluster, ["10.10.0.1", "fd00:10::1"], &[CLIENT, REMOTE_POD]);
        set_up_router(&lan, LAN_ROUTER, &[INTERNET]);
        cluster.sh(&format!("ip route add 10.42.0.0/16 via {}; ip route add fd00:42::/32 via {}", NODE[0], NODE[1]));

        let addresses = NODE.map(|address| json!({"type": "InternalIP", "address": address}));
        let object = json!({"metadata": {"name": node.name}, "status": {"addresses": addresses}});
        API.must("POST", "/api/v1/nodes", Some(&object));
        let mut kube_proxy = host.command(tool("kube-proxy"));
        kube_proxy.arg("--kubeconfig").arg(API.kubeconfig());
        kube_proxy.args(["--hostname-override", &node.name, "--proxy-mode=nftables", "--cluster-cidr", CLUSTER_CIDR]);
        kube_proxy.args(["--conntrack-max-per-core=0", "--oom-score-adj=0"]);
        let mut dhcp = host.command(braid("dhcp"));
        dhcp.arg("daemon");
        let dns_at = |addresses: &str| format!("--listen-address={addresses} --address=/cluster.local/192.0.2.53");
        let servers = [
            kube_proxy,
            dhcp,
            dnsmasq(cluster.command(tool("dnsmasq")), &dns_at(&REMOTE_POD.join(","))),
            dnsmasq(host.command(tool("dnsmasq")), &dns_at(NODE_LOCAL_DNS)),
            dnsmasq(lan.command(tool("dnsmasq")), "--port=0 --no-ping --dhcp-range=192.168.50.200,192.168.50.250,1h"),
        ];
        let _servers = servers.map(Daemon::start).into();
        wait_until("the DHCP daemon", || host.path("/run/cni/dhcp.sock").exists());
        Self { node, cluster, lan, _servers }
    }

    /// Creates a dual-stack Service with `spec` added and one endpoint in each family, and returns it.
    pub fn service(&self, name: &str, spec: &Value, (protocol, port): (&str, u16), endpoints: &[String]) -> Value {
        let (namespace, ports) = (&self.node.name, json!([{"protocol": protocol, "port": port}]));
        for (family, address) in ["IPv4", "IPv6"].iter().zip(endpoints) {
            let metadata = json!({"generateName": name, "labels": {"kubernetes.io/service-name": name}});
            let slice = json!({"metadata": metadata, "addressType": family, "ports": ports,
                "endpoints": [{"addresses": [address], "nodeName": self.node.name}]});
            API.must("POST", &format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"), Some(&slice));
        }
        let mut service = json!({"metadata": {"name": name}, "spec": spec});
        (service["spec"]["ipFamilyPolicy"], service["spec"]["ports"]) = ("RequireDualStack".into(), ports);
        let path = format!("/api/v1/namespaces/{namespace}/services");
        // The server's allocator learns of a new ServiceCIDR a moment after it was created.
        braid_testkit::wait_for(&format!("Service {name}"), || {
            let (status, reply) = API.request("POST", &path, Some(&service));
            (status == 201).then(|| reply.clone()).or_else(|| {
                eprintln!("{reply}");
                None
            })
        })
    }
}

fn set_up_router(router: &Sandbox, [v4, v6]: Addresses, beyond: &[Addresses]) {
    let hosts: String = beyond.iter().flatten().map(|host| format!("ip address add {host} dev lo\n")).collect();
    router.sh(&format!(
        "sysctl -qw net.ipv6.conf.in0.accept_dad=0; ip link set lo up; ip link set in0 up
         ip address add {v4}/24 dev in0; ip address add {v6}/64 dev in0 nodad\n{hosts}"
    ));
}

fn dnsmasq(mut command: Command, flags: &str) -> Command {
    command.args(["--no-daemon", "--conf-file=/dev/null", "--leasefile-ro", "--no-resolv", "--bind-interfaces"]);
    command.args(flags.split(' '));
    command
}

/// Makes the shared API server answer on the loopback of `host` too.
fn forward_to_api_server(host: &Host) {
    const ADDRESS: &str = "127.0.0.1:6443";
    let listener = host.enter(|| TcpListener::bind(ADDRESS)).unwrap();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = API.host().enter(|| TcpStream::connect(ADDRESS)).unwrap();
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                // Either side may hang up at any time.
                std::thread::spawn(move || drop((copy(&mut from, &mut to), to.shutdown(Shutdown::Both))));
            }
        }
    });
}

/// A TCP server on every address of a namespace, in both families.
pub struct Server(TcpListener);

impl Server {
    pub fn start(namespace: &Sandbox) -> Self {
        let listener = namespace.enter(|| TcpListener::bind(("::", PORT))).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    /// Connects from `client`, bound to `source` if there is one, and gives the address that this server sees.
    pub fn reached_from(&self, client: &Sandbox, source: Option<&str>, to: &str, port: u16) -> Option<String> {
        let to = SocketAddr::new(to.parse().unwrap(), port);
        while self.0.accept().is_ok() {}
        let _connection = client.enter(|| {
            let socket = socket2::Socket::new(socket2::Domain::for_address(to), socket2::Type::STREAM, None).unwrap();
            if let Some(source) = source {
                socket.bind(&SocketAddr::new(source.parse().unwrap(), 0).into()).unwrap();
            }
            socket.connect_timeout(&to.into(), TIMEOUT).ok().map(|()| socket)
        })?;
        let (_, peer) = braid_testkit::wait_for("the connection to arrive", || self.0.accept().ok());
        Some(peer.ip().to_canonical().to_string())
    }
}

/// Whether the DNS server at `server` answers a query from `pod` for a.cluster.local.
pub fn resolves(pod: &Sandbox, server: &str) -> bool {
    const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x07cluster\x05local\0\0\x01\0\x01";
    let (server, mut answer) = (server.parse::<IpAddr>().unwrap(), [0; 512]);
    let length = pod.enter(|| {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.connect((server, 53))?;
        socket.send(QUERY).and_then(|_| socket.recv(&mut answer))
    });
    length.is_ok_and(|length| answer[..length].ends_with(&[192, 0, 2, 53]))
}
