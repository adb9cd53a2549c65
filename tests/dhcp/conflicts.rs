//! A server that has lost its leases, and offers the address of a pod on this node.

use braid_testkit::{Cni, wait_until};
use serde_json::json;

use crate::lan::{Lan, address, mac};
use crate::server::{LONG_LEASE, Server, Software};
use crate::stand_in::{DECLINE, LONG_REPLY_TIMEOUT, MASK, StandIn, answer};

#[test]
fn the_address_is_declined_on_its_own_network_and_on_another_of_the_same_segment() {
    for network in ["lan", "other"] {
        let lan = Lan::new();
        let (first, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-sequential-ip"]), lan.daemon(&[]));
        let (owner, call) = lan.pod("owner", json!({}));
        let taken = address(&call.add());
        first.lose_leases();

        let server = Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-sequential-ip"]);
        assert_ne!(address(&lan.pod("new", json!({})).1.with("name", network).add()), taken, "{network}");
        server.process.wait_for_log(&format!("DHCPDECLINE(lan0) {taken} "));
        assert_eq!(owner.addresses("net1"), [format!("{taken}/24")]);
        // dnsmasq wrote the new pod's MAC into its ARP table, to send it the offer.
        wait_until("the owner's announcement", || lan.neighbour(&taken) == mac(&owner));
    }
}

/// After a DECLINE, Kea would keep the address from its owner too, for a day.
#[test]
fn a_server_that_can_learn_the_owners_lease_again_is_told_of_it_first() {
    let lan = Lan::new();
    let (first, _daemon) = (Server::start(Software::Kea, &lan.far, LONG_LEASE), lan.daemon(&[]));
    let (_owner, call) = lan.pod("owner", json!({}));
    let taken = address(&call.add());
    first.lose_leases();

    let server = Server::start(Software::Kea, &lan.far, LONG_LEASE);
    assert_ne!(address(&lan.pod("new", json!({})).1.add()), taken);
    assert_eq!((server.lease(&taken).client_id, lan.sent("decline")), (b"\0owner/lan/net1".to_vec(), 0));
}

#[test]
fn a_server_that_grants_nothing_else_is_named_in_the_error() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT, "-resendtimeout=6s"]));
    let add = |name| {
        let add = lan.pod(name, json!({})).1.spawn("ADD");
        server.grant(name, 9, MASK);
        answer(add)
    };
    assert_eq!(address(&add("owner")), "192.0.2.9");
    let error = add("new");
    let expected = "DHCP server 192.0.2.1 granted 192.0.2.9, which another pod on this node has";
    assert!(error["msg"].as_str().is_some_and(|message| message.starts_with(expected)), "{error}");
    let decline = server.next(DECLINE);
    let expected: [(u8, &[u8]); 4] =
        [(50, &[192, 0, 2, 9]), (53, &[4]), (54, &[192, 0, 2, 1]), (61, b"\0new/lan/net1")];
    assert_eq!(decline.options(), expected.map(|(code, value)| (code, value.to_vec())).into());
    assert_eq!((&decline.0[8..16], lan.records().len()), (&[0; 8][..], 1));
}

#[test]
fn the_address_is_accepted_on_a_separate_network_or_once_its_sandbox_is_gone() {
    let lan = Lan::new();
    let elsewhere = lan.host.sandbox("elsewhere");
    lan.host.sh("ip link add eth2 up type veth peer name lan0 netns elsewhere");
    elsewhere.sh("ip address add 192.0.2.1/24 dev lan0; ip link set lan0 up");
    let (first, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-sequential-ip"]), lan.daemon(&[]));
    let (owner, call) = lan.pod("owner", json!({}));
    let taken = address(&call.add());
    first.lose_leases();

    let granted = |place, call: Cni| {
        let server = Server::dnsmasq(place, LONG_LEASE, &["--dhcp-sequential-ip"]);
        let leased = address(&call.add());
        server.lose_leases();
        leased
    };
    // Two tenants may well give their networks one name.
    for network in ["other", "lan"] {
        let (apart, call) = lan.pod(&format!("apart-{network}"), json!({}));
        assert_eq!(granted(&elsewhere, call.with("name", network).with("master", "eth2")), taken, "{network}");
        apart.sh("ip link delete net1");
    }
    owner.destroy();
    assert_eq!(granted(&lan.far, lan.pod("heir", json!({})).1), taken);
    assert_eq!(lan.sent("decline"), 0);
}
