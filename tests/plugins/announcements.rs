//! What a neighbour that remembers an address's earlier holder gets to hear. Other kinds of link are in `guest`.

use std::path::Path;

use braid_testkit::{Cni, Daemon, Sandbox, braid, braid_dir, go_plugins_dir, tool, wait_until};
use serde_json::{Value, json};

use crate::rig::{Node, assert_fails, attach, chain, config, merged, static_ipam};

const ADDRESSES: [&str; 2] = ["192.168.50.9", "fd50::9"];
const EARLIER_HOLDER: &str = "02:00:00:00:00:ee";

pub fn dual_stack() -> Value {
    static_ipam(&["192.168.50.9/24", "fd50::9/64"])
}

/// A host on the LAN. It sends nothing, so only an announcement can correct it.
pub struct Neighbour<'a> {
    host: &'a Sandbox,
    link: &'a str,
}

impl<'a> Neighbour<'a> {
    pub fn with_stale_entries(host: &'a Sandbox, link: &'a str) -> Self {
        // A change of carrier would flush them.
        wait_until("a carrier", || host.ip(&format!("link show {link}"))[0]["operstate"] == "UP");
        for address in ADDRESSES {
            host.sh(&format!("ip neighbour replace {address} lladdr {EARLIER_HOLDER} dev {link} nud stale"));
        }
        Self { host, link }
    }

    fn entries(&self) -> [Value; 2] {
        ADDRESSES
            .map(|address| self.host.ip(&format!("neighbour show {address} dev {}", self.link))[0]["lladdr"].clone())
    }

    #[track_caller]
    pub fn learns(&self, pod: &Sandbox) {
        let mac = &pod.ip("link show net1")[0]["address"];
        for (index, address) in ADDRESSES.iter().enumerate() {
            wait_until(&format!("the neighbour to learn who has {address}"), || self.entries()[index] == *mac);
        }
    }

    #[track_caller]
    pub fn heard_nothing(&self) {
        assert_eq!(self.entries(), [EARLIER_HOLDER; 2]);
    }
}

/// Makes the node's `eth1` a port of the bridge `switch`.
pub fn switch(node: &Node) {
    node.host.sh("ip link add switch up type bridge; ip address flush dev eth1; ip link set eth1 master switch");
}

/// A stand-in for `dhcp`, which sets the link up before it has an address for it.
pub fn link_raising_ipam(call: Cni, node: &Node) -> Cni {
    let script = r#"#!/bin/sh
cat >/dev/null
[ $CNI_COMMAND = ADD ] || exit 0
ip -netns $CNI_CONTAINERID link set $CNI_IFNAME up
echo '{"ips": [{"address": "192.168.50.9/24"}, {"address": "fd50::9/64"}]}'
"#;
    node.host.write("/run/bin/raising", script);
    call.with("ipam", json!({"type": "raising"})).path(&[braid_dir(), Path::new("/run/bin")])
}

#[test]
fn a_new_holder_is_announced_whether_or_not_ipam_has_set_the_link_up() {
    for plugin in ["bridge", "macvlan", "host-device"] {
        for raises_link in [false, true] {
            let node = Node::new();
            let pod = node.pod("pod");
            switch(&node);
            node.host.sh("ip link add spare type veth peer name port; ip link set port up master switch");
            let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
            let keys = json!({"bridge": "switch", "master": "switch", "device": "spare", "ipam": dual_stack()});
            let call = Cni::new(&pod, &config(plugin, keys));
            if raises_link { link_raising_ipam(call, &node) } else { call }.add();
            neighbour.learns(&pod);
        }
    }
}

/// The neighbour is not the server, which would learn the address from the exchange itself.
#[test]
fn an_address_from_a_dhcp_server_is_announced() {
    let node = Node::new();
    let (pod, server) = (node.pod("pod"), node.pod("server"));
    switch(&node);
    attach(&server, &config("bridge", json!({"bridge": "switch", "ipam": static_ipam(&["192.168.50.3/24"])})));
    let mut dnsmasq = server.command(tool("dnsmasq"));
    dnsmasq.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--leasefile-ro"]);
    dnsmasq.arg("--dhcp-range=192.168.50.9,192.168.50.9");
    let mut daemon = node.host.command(braid("dhcp"));
    daemon.arg("daemon");
    let (dnsmasq, daemon) = (Daemon::start(dnsmasq), Daemon::start(daemon));
    dnsmasq.wait_for_log("IP range");
    daemon.wait_for_log("serving");

    let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
    let (_, result) = attach(&pod, &config("macvlan", json!({"master": "switch", "ipam": {"type": "dhcp"}})));
    wait_until("the announcement", || neighbour.entries()[0] == result["interfaces"][0]["mac"]);
}

#[test]
fn a_mac_address_from_tuning_is_announced_whoever_made_the_link() {
    for adder in [braid_dir(), &go_plugins_dir()] {
        let node = Node::new();
        let pod = node.pod("pod");
        switch(&node);
        let bridge = config("bridge", json!({"cniVersion": "1.0.0", "bridge": "switch", "ipam": dual_stack()}));
        let result = Cni::new(&pod, &bridge).path(&[adder]).add();
        let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
        chain(&pod, &result, &config("tuning", json!({"cniVersion": "1.0.0", "mac": "02:00:00:00:00:07"})));
        neighbour.learns(&pod);
    }
}

/// A veth delivers a frame before the call that sent it returns.
#[test]
fn neither_a_failed_add_nor_a_del_draws_traffic_from_the_addresss_holder() {
    let node = Node::new();
    let pod = node.pod("pod");
    let network = |keys| config("macvlan", json!({"master": "eth1", "ipam": merged(dual_stack(), keys)}));
    let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
    let refused = network(json!({"routes": [{"dst": "10.9.0.0/16", "gw": "192.0.2.1"}]}));
    assert_fails(&Cni::new(&pod, &refused), "ADD", "Nexthop");
    neighbour.heard_nothing();

    let (macvlan, result) = attach(&pod, &network(json!({})));
    let (tuning, _) = chain(&pod, &result, &config("tuning", json!({"mac": "02:00:00:00:00:07"})));
    neighbour.learns(&pod);
    let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
    tuning.del();
    macvlan.del();
    neighbour.heard_nothing();
}
