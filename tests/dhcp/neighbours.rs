//! What the daemon's frames teach the other hosts on the link.

use braid_testkit::{Daemon, Sandbox, go_plugins_dir, wait_until};
use serde_json::json;

use crate::lan::{Lan, address, mac, network};
use crate::server::{LONG_LEASE, LeaseTimes, OFTEN_RENEWED, Server, Software, with_each_server};
use crate::upstream::cnitool;

with_each_server!(a_guests_lease_is_kept_without_drawing_its_traffic_away);

const PORT_MAC: &str = "02:00:00:00:00:99";

/// A stand-in for KubeVirt's bridge binding. `net1` becomes a port of a bridge, under another name and MAC, and a link
/// that leads nowhere gets its name and address. The guest is a namespace with the address and the original MAC.
fn hand_to_guest(pod: &Sandbox, leased: &str) -> Sandbox {
    let (guest, mac) = (pod.host.sandbox("guest"), mac(pod));
    pod.sh(&format!(
        "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
        ip link set net1 down; ip address flush dev net1
        ip link add k6t-net1 up type bridge
        ip link set net1 name net1-nic address {PORT_MAC} master k6t-net1 up
        ip link set net1-nic type bridge_slave learning off
        ip link add tap1 up master k6t-net1 type veth peer name eth0 address {mac} netns guest
        ip link add net1 type bridge; ip address add {leased}/24 dev net1"
    ));
    guest.sh(&format!("ip address add {leased}/24 dev eth0; ip link set eth0 up"));
    guest
}

/// Logs every change to the far end's neighbour table.
fn watch_neighbours(lan: &Lan) -> Daemon {
    let mut monitor = lan.far.command("ip");
    monitor.args(["-4", "monitor", "neigh"]);
    let monitor = Daemon::start(monitor);
    wait_until("the monitor", || {
        lan.far.sh(
            "ip neighbour add 192.0.2.250 lladdr 02:00:00:00:00:01 dev lan0; ip neighbour del 192.0.2.250 dev lan0",
        );
        monitor.log().contains("192.0.2.250")
    });
    monitor
}

fn wait_for_extensions(daemon: &Daemon, count: usize) {
    let extensions = || daemon.log().matches("the lease is extended").count();
    let before = extensions();
    wait_until("the lease to be extended", || extensions() >= before + count);
}

fn a_guests_lease_is_kept_without_drawing_its_traffic_away(software: Software) {
    let lan = Lan::bridged();
    let (server, mut daemon) = (Server::start(software, &lan.far, OFTEN_RENEWED), lan.daemon(&[]));
    let (pod, call) = lan.bridged_pod("vm");
    let leased = address(&call.add());
    let guest_mac = mac(&pod);
    let guest = hand_to_guest(&pod, &leased);
    let neighbours = watch_neighbours(&lan);
    wait_for_extensions(&daemon, 2);

    // A lease that ran out while the daemon was down is confirmed from 0.0.0.0.
    daemon.terminate();
    lan.host.sh(r#"sed -i -E 's/"secs":[0-9]+/"secs":0/g' /run/cni/dhcp.leases/*.json"#);
    lan.daemon(&["-timeout=100s"]).wait_for_log("the lease is extended");
    assert!(!neighbours.log().contains(PORT_MAC), "{}", neighbours.log());
    assert!(!server.process.log().contains(PORT_MAC), "the server's reservations are for the guest's MAC");

    // The guest migrates, so a frame from its MAC would now mislead the switches.
    guest.sh("ip link set eth0 down");
    lan.far.sh(&format!(
        "nft 'add table netdev t; add chain netdev t in {{ type filter hook ingress device lan0 priority 0; }}
        add rule netdev t in ether saddr {guest_mac} counter'"
    ));
    call.plugin("dhcp").del();
    server.wait_for_release(&leased);
    assert!(lan.far.sh("nft list table netdev t").contains("packets 0 "));
    assert!(!neighbours.log().contains(PORT_MAC), "{}", neighbours.log());
}

#[test]
fn a_guests_lease_is_adopted_on_the_real_link_and_not_on_the_dummy() {
    let lan = Lan::bridged();
    let (_server, mut go_daemon) = (Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]), lan.go_daemon());
    let (pod, mut config) = (lan.host.sandbox("vm"), network(json!({})));
    (config["type"], config["bridge"]) = ("bridge".into(), "br0".into());
    let leased = address(&cnitool("add", &pod, &config, &go_plugins_dir()));
    go_daemon.kill();
    let _guest = hand_to_guest(&pod, &leased);

    let neighbours = watch_neighbours(&lan);
    wait_for_extensions(&lan.daemon(&["-timeout=100s"]), 2);
    assert!(!neighbours.log().contains(PORT_MAC), "{}", neighbours.log());
}

#[test]
fn an_address_that_is_put_back_is_announced() {
    let lan = Lan::new();
    let mut server = Server::start(Software::Kea, &lan.far, LeaseTimes { renew: 1, rebind: 2, lease: 4 });
    let daemon = lan.daemon(&["-resendmax=1s"]);
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    server.process.terminate();
    wait_until("the address to go", || pod.addresses("net1").is_empty());

    // Another host had it meanwhile. The pod's kernel must not correct the entry by chance, with an ARP request.
    lan.far.sh(&format!("ip neighbour replace {leased} lladdr {PORT_MAC} dev lan0 nud stale"));
    pod.sh("ip link set net1 arp off");
    let _server = Server::start(Software::Kea, &lan.far, LONG_LEASE);
    daemon.wait_for_log("is back on the interface");
    wait_until("the announcement", || lan.neighbour(&leased) == mac(&pod));
}
