//! Hosts that have the address which a server grants: `detectConflicts`, and the probe by itself.

use std::io::Read;
use std::net::IpAddr;

use std::time::Duration;

use braid_netlink::Namespace;
use braid_testkit::{Sandbox, wait_until};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::lan::{Lan, address, mac};
use crate::server::{LONG_LEASE, LeaseTimes, Server, Software, with_each_server};

with_each_server!(
    an_address_that_a_host_has_is_declined_and_the_pod_gets_another,
    a_host_that_answers_for_every_address_costs_no_address_and_hides_no_owner,
    a_host_that_answers_for_the_whole_pool_costs_four_addresses,
    a_host_that_answers_late_is_reported_and_its_address_is_declined_at_del,
);

const FIRST: &str = "192.0.2.100";

/// A host beside the server, with `net1`. Like a real one, it is not reached by way of the node.
fn bystander(lan: &Lan, name: &str) -> Sandbox {
    let host = lan.host.sandbox(name);
    lan.far.sh(&format!("ip link add link lan0 name net1 netns {name} type macvlan mode bridge"));
    host.sh("echo 0 >/proc/sys/net/ipv6/conf/net1/accept_ra; ip link set net1 up; ip link set lo up");
    host
}

/// A host that has `addresses`, which are separated by spaces.
pub fn squatter(lan: &Lan, addresses: &str) -> Sandbox {
    let host = bystander(lan, "squatter");
    for address in addresses.split(' ') {
        host.sh(&format!("ip address add {address} dev net1 {}", if address.contains(':') { "nodad" } else { "" }));
    }
    host
}

/// A stand-in for a firewall with proxy ARP. Linux's own `proxy_arp` answers no probe, but a local route does.
fn proxy(lan: &Lan, subnet: &str) -> Sandbox {
    let host = bystander(lan, "proxy");
    host.sh(&format!("ip route add local {subnet} dev lo"));
    host
}

/// Both servers then grant the lowest free address.
fn server(software: Software, lan: &Lan) -> Server {
    match software {
        Software::Dnsmasq => Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-sequential-ip"]),
        Software::Kea => Server::start(software, &lan.far, LONG_LEASE),
    }
}

fn wait_for_decline(server: &Server, address: &str) {
    let accepted = |line: &str| {
        line.contains(&format!(" {address} "))
            && (line.contains("DHCPDECLINE(") || line.contains("DHCP4_DECLINE_LEASE "))
    };
    wait_until(&format!("the DECLINE of {address}"), || server.process.log().lines().any(accepted));
}

fn an_address_that_a_host_has_is_declined_and_the_pod_gets_another(software: Software) {
    let lan = Lan::new();
    let (server, daemon, host) = (server(software, &lan), lan.daemon(&[]), squatter(&lan, &format!("{FIRST}/24")));
    let (pod, call) = lan.pod("web", json!({"detectConflicts": true}));
    let leased = address(&call.add());
    assert_ne!(leased, FIRST);
    assert_eq!(pod.addresses("net1"), [format!("{leased}/24")]);
    wait_for_decline(&server, FIRST);
    daemon.wait_for_log(&format!("{FIRST} on net1 (network lan) is declined, because {} has it", mac(&host)));
    call.del();
    server.wait_for_release(&leased);
}

fn a_host_that_answers_for_every_address_costs_no_address_and_hides_no_owner(software: Software) {
    let lan = Lan::new();
    let (_server, daemon, proxy) = (server(software, &lan), lan.daemon(&[]), proxy(&lan, "192.0.2.0/24"));
    let _owner = squatter(&lan, "192.0.2.101/24");
    let add = |name| address(&lan.pod(name, json!({"detectConflicts": true})).1.add());
    assert_eq!((add("first").as_str(), lan.sent("decline")), (FIRST, 0));
    daemon.wait_for_log(&format!("is used although {} answers for it", mac(&proxy)));
    assert_ne!(add("second"), "192.0.2.101");
    assert_eq!(lan.sent("decline"), 1);
}

fn a_host_that_answers_for_the_whole_pool_costs_four_addresses(software: Software) {
    let lan = Lan::new();
    let (_server, _daemon, host) = (server(software, &lan), lan.daemon(&[]), proxy(&lan, "192.0.2.96/27"));
    for name in ["first", "second"] {
        let error = lan.pod(name, json!({"detectConflicts": true})).1.must_fail("ADD");
        assert!(error.msg.starts_with(&format!("{} answers for 192.0.2.1", mac(&host))), "{error:?}");
    }
    assert_eq!((lan.sent("decline"), lan.sent("release"), lan.records()), (4, 2, vec![]));
}

fn a_host_that_answers_late_is_reported_and_its_address_is_declined_at_del(software: Software) {
    let lan = Lan::new();
    let (server, mut daemon, host) = (server(software, &lan), lan.daemon(&[]), bystander(&lan, "slow"));
    let (host_mac, index) = (mac(&host), host.ip("link show net1")[0]["ifindex"].as_u64().unwrap());
    let socket = host.enter(|| Socket::new(Domain::PACKET, Type::RAW, None)).unwrap();
    braid_probe::sys::bind_to_link(&socket, index.try_into().unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let (_pod, call) = lan.wired_pod("web", json!({"detectConflicts": true}));
    assert_eq!(address(&call.add()), FIRST);

    // The answer to the probe, which has waited in the socket. The daemon stands still, so that it finds it in time.
    daemon.signal(nix::sys::signal::Signal::SIGSTOP);
    let mut frames = std::iter::repeat_with(|| {
        let mut frame = [0; 42];
        (&socket).read(&mut frame).map(|_| frame).unwrap()
    });
    let probe = frames.by_ref().take(1000).find(|frame| frame[12..14] == [8, 6] && frame[28..32] == [0; 4]).unwrap();
    let own: Vec<_> = host_mac.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    socket.send(&[&probe[6..12], &own, &probe[12..21], &[2], &own, &probe[38..], &probe[22..32]].concat()).unwrap();
    daemon.signal(nix::sys::signal::Signal::SIGCONT);

    daemon.wait_for_log(&format!("{FIRST} on net1 (network lan) is also used by {host_mac}"));
    assert_eq!((lan.leases("bound"), lan.sent("decline")), (1, 0));
    call.del();
    wait_for_decline(&server, FIRST);
}

#[test]
fn without_the_key_nothing_is_probed() {
    let lan = Lan::new();
    let _running = (server(Software::Dnsmasq, &lan), lan.daemon(&[]), squatter(&lan, &format!("{FIRST}/24")));
    assert_eq!(address(&lan.pod("web", json!({})).1.add()), FIRST);
}

#[test]
fn a_lost_address_is_not_put_back_while_a_host_has_it() {
    let lan = Lan::new();
    let mut server = Server::start(Software::Kea, &lan.far, LeaseTimes { renew: 1, rebind: 2, lease: 4 });
    let mut first = lan.daemon(&[]);
    let (pod, call) = lan.pod("web", json!({"detectConflicts": true}));
    let leased = format!("{}/24", address(&call.add()));
    server.process.terminate();
    first.wait_for_log("expired: the address is off the interface");
    first.terminate();

    let host = squatter(&lan, &leased);
    let (_server, daemon) = (Server::start(Software::Kea, &lan.far, LONG_LEASE), lan.daemon(&["-resendmax=1s"]));
    daemon.wait_for_log(&format!("stays off the interface while {} has it", mac(&host)));
    daemon.wait_for_log("is still lost");
    assert_eq!((pod.addresses("net1"), lan.sent("decline")), (vec![], 0));
    host.sh("ip address flush dev net1");
    wait_until("the address to return", || pod.addresses("net1") == [leased.clone()]);
}

/// Each conflict as `ADDRESS MAC`, sorted.
fn probe(pod: &Sandbox, addresses: &[&str]) -> Vec<String> {
    let addresses: Vec<_> = addresses.iter().map(|address| address.parse::<IpAddr>().unwrap().into()).collect();
    let conflicts = pod.host.enter(|| braid_probe::probe(&Namespace::open(pod.netns())?, "net1", &addresses)).unwrap();
    assert!(conflicts.iter().all(|conflict| !conflict.answers_for_every_address), "{conflicts:?}");
    let mut found: Vec<_> = conflicts.iter().map(|conflict| format!("{} {}", conflict.address, conflict.mac)).collect();
    found.sort();
    found
}

/// Probes from the link that `make` puts in a new pod called `name`, for two free addresses and two of the far end's.
pub fn assert_probe_finds_the_far_end(lan: &Lan, name: &str, make: &str) -> Sandbox {
    lan.far.sh("ip address replace 2001:db8::1/64 dev lan0 nodad");
    let (pod, far) = (lan.host.sandbox(name), lan.far.ip("link show lan0")[0]["address"].take());
    lan.host.sh(make);
    let expected = ["192.0.2.1", "2001:db8::1"].map(|address| format!("{address} {}", far.as_str().unwrap()));
    assert_eq!(probe(&pod, &["192.0.2.1", "192.0.2.9", "2001:db8::1", "2001:db8::9"]), expected, "{name}");
    assert_eq!(pod.sh("ip link show dev net1 up"), "", "{name} is down again");
    let learnt = lan.far.sh("ip neighbour show");
    assert!(!learnt.contains("192.0.2.") && !learnt.contains("2001:db8:"), "{name}: {learnt}");
    pod
}

/// For the guest kernel, which has these kinds of link.
pub fn probe_from_ipvlan_and_vlan() {
    let lan = Lan::new();
    let make = |name, mode| format!("ip link add link eth1 name net1 netns {name} type ipvlan mode {mode}");
    assert_probe_finds_the_far_end(&lan, "routed", &make("routed", "l3")).sh("ip link delete net1");
    let sibling = assert_probe_finds_the_far_end(&lan, "sibling", &make("sibling", "l2"));
    let pod = assert_probe_finds_the_far_end(&lan, "web", &make("web", "l2"));
    sibling
        .sh("ip link set net1 up; ip address add 192.0.2.7/24 dev net1; ip address add 2001:db8::7/64 dev net1 nodad");
    let expected = ["192.0.2.7", "2001:db8::7"].map(|address| format!("{address} {}", mac(&sibling)));
    assert_eq!(probe(&pod, &["192.0.2.7", "2001:db8::7"]), expected);

    let tagged = lan.host.sandbox("tagged");
    lan.far.sh("ip link add link lan0 name lan7 up type vlan id 7; ip address add 198.51.100.1/24 dev lan7");
    lan.host.sh("ip link add link eth1 name net1 netns tagged type vlan id 7");
    assert_eq!(probe(&tagged, &["198.51.100.1", "198.51.100.2"]).len(), 1);
}

#[test]
fn the_probe_finds_owners_in_both_families_and_leaves_no_trace() {
    let lan = Lan::new();
    let pod = assert_probe_finds_the_far_end(&lan, "child", "ip link add link eth1 name net1 netns child type macvlan");
    lan.host.sh("ip address add 192.0.2.2/24 dev eth1");
    assert_eq!(probe(&pod, &["192.0.2.2"]).len(), 1, "the node's own address, which a macvlan cannot hear");
    pod.sh("echo 1 >/proc/sys/net/ipv6/conf/net1/disable_ipv6");
    assert_eq!(probe(&pod, &["2001:db8::1"]).len(), 1, "with IPv6 turned off");

    assert_probe_finds_the_far_end(&Lan::new(), "moved", "ip link set eth1 netns moved name net1");

    let hairpin = "ip link add port up master br0 type veth peer name net1 netns bridged
        ip link set port type bridge_slave hairpin on";
    let pod = assert_probe_finds_the_far_end(&Lan::bridged(), "bridged", hairpin);
    pod.sh("ip link set net1 up; ip address add 192.0.2.9/24 dev net1");
    assert_eq!(probe(&pod, &["192.0.2.9"]), [""; 0], "its own answer comes back");
    assert_ne!(pod.sh("ip link show dev net1 up"), "");
}
