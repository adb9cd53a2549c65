//! `detect_conflicts`, on a link with a foreign host: another network namespace, whose kernel answers.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use braid_testkit::{Cni, Sandbox, wait_until};
use nix::sys::socket::{LinkAddr, MsgFlags, recvfrom, sendto};
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};

use crate::ownership::StatefulSet;
use crate::site::*;

const FOREIGN_MAC: &str = "02:00:00:00:00:ee";

struct Lan {
    site: Site,
    node: Node,
    foreign: Sandbox,
}

impl Lan {
    fn with_foreign(addresses: &[&str]) -> Self {
        let site = Site::new();
        let node = site.node("n");
        let (parent, foreign) = (&site.namespace, node.host.sandbox("foreign"));
        node.host.sh(&format!("ip link add {parent} up type veth peer lan0 address {FOREIGN_MAC} netns foreign"));
        foreign.sh("echo 0 >/proc/sys/net/ipv6/conf/lan0/accept_dad; ip link set lan0 up");
        addresses.iter().for_each(|address| _ = foreign.sh(&format!("ip address add {address} dev lan0")));
        wait_until("a carrier", || foreign.ip("link show lan0")[0]["operstate"] == "UP");
        Self { site, node, foreign }
    }

    fn macvlan(&self, mut ipam: Value) -> Value {
        ipam["detect_conflicts"] = true.into();
        let mut config = network(ipam);
        (config["type"], config["master"]) = ("macvlan".into(), self.site.namespace.as_str().into());
        config
    }

    fn pod(&self, name: &str, ipam: Value) -> Cni {
        self.node.tenant(name, &self.macvlan(ipam))
    }

    fn owner_of(&self, address: &str) -> Value {
        let reservation = self.site.reservation(address).unwrap();
        serde_json::from_str(&text(&reservation["metadata"]["annotations"]["whereabouts.braid/v1"])).unwrap()
    }

    fn let_expire(&self, address: &str) {
        let mut owner = self.owner_of(address);
        owner["setAside"]["until"] = "2000-01-01T00:00:00Z".into();
        let patch = json!({"metadata": {"annotations": {"whereabouts.braid/v1": owner.to_string()}}});
        API.must("PATCH", &format!("{}/{address}", self.site.path(RESERVATIONS)), Some(&patch));
    }
}

#[test]
fn an_address_that_is_answered_for_is_set_aside_for_every_node_and_the_pod_gets_another() {
    for (storage, has_agent) in [("auto", true), ("pool", false), ("per-address", true)] {
        let lan @ Lan { site, node, foreign } = &Lan::with_foreign(&["10.0.0.1/24", "fd00::1/64"]);
        let ipam = json!({"storage": storage, "ipRanges": [{"range": "10.0.0.0/24"}, {"range": "fd00::/126"}]});
        let _agent = has_agent.then(|| node.agent());
        let pod = lan.pod("p", ipam);
        let given = add(&pod);
        assert!(!given.starts_with("10.0.0.1/") && given.ends_with(" fd00::2/126"), "{given}");
        let events = site.events("AddressConflict").join("\n");
        assert_mentions(&events, &[FOREIGN_MAC, "has 10.0.0.1,", "has fd00::1,"]);
        assert_eq!(foreign.sh("ip neighbour show 10.0.0.1; ip neighbour show fd00::1"), "");
        pod.del();
        assert_eq!(site.reserved(), ["10.0.0.1", "fd00--1"]);
        assert_eq!(lan.owner_of("10.0.0.1")["setAside"]["mac"], FOREIGN_MAC);

        let unchecked = network(json!({"storage": storage, "range": "10.0.0.0/24"}));
        assert_eq!(add(&site.node("other").pod("q", &unchecked)), "10.0.0.2/24");
    }
}

#[test]
fn an_address_comes_back_when_its_time_is_over_and_until_then_a_full_range_names_the_host() {
    let lan @ Lan { site, node, foreign } = &Lan::with_foreign(&["10.0.0.1/24"]);
    let pod = lan.pod("p", json!({"range": "10.0.0.1-10.0.0.1/24"}));
    assert_mentions(&pod.must_fail("ADD").msg, &["is full", "10.0.0.1 is set aside", FOREIGN_MAC]);
    foreign.sh("ip address flush dev lan0");
    pod.must_fail("ADD");
    lan.let_expire("10.0.0.1");
    assert_eq!(add(&pod), "10.0.0.1/24");
    pod.del();
    site.assert_empty(&[node]);
}

#[test]
fn the_agent_frees_what_it_set_aside_when_the_time_is_over_and_not_when_the_pod_goes() {
    let lan @ Lan { site, node, .. } = &Lan::with_foreign(&["10.0.0.1/24", "10.0.0.2/24"]);
    let (_agent, pod) = (node.agent(), lan.pod("p", json!({"range": "10.0.0.1-10.0.0.3/24"})));
    assert_eq!(add(&pod), "10.0.0.3/24");
    pod.del();
    node.host.sh("ip netns delete p");
    lan.let_expire("10.0.0.1");
    wait_until("the sweep", || site.reserved() == ["10.0.0.2"]);
    assert_eq!(Vec::from_iter(site.entries().into_keys()), ["10.0.0.0-24/2"]);
}

#[test]
fn a_host_that_answers_for_every_address_costs_the_range_nothing() {
    let lan @ Lan { site, foreign, .. } = &Lan::with_foreign(&[]);
    foreign.sh("ip link set lo up; ip route add local 0.0.0.0/0 dev lo");
    assert_eq!(add(&lan.pod("p", json!({"range": "10.0.0.0/24"}))), "10.0.0.1/24");
    assert_eq!(site.reserved(), ["10.0.0.1"]);
    assert_mentions(&site.events("AddressNotChecked").concat(), &[FOREIGN_MAC, "every address"]);
}

#[test]
fn an_address_that_the_pod_must_have_fails_its_add_and_is_not_replaced() {
    let lan @ Lan { site, node, foreign } = &Lan::with_foreign(&["10.0.0.9/24"]);
    let asking = lan.pod("asking", json!({"range": "10.0.0.0/24", "reserve_requested_ips": true}));
    let refused = asking.with("runtimeConfig", json!({"ips": ["10.0.0.9"]})).must_fail("ADD");
    assert_mentions(&refused.msg, &["must have 10.0.0.9", FOREIGN_MAC]);
    site.assert_empty(&[node]);

    let (set, sticky) = (StatefulSet::create(site), lan.macvlan(json!({"range": "10.0.0.0/24", "sticky": true})));
    let first = set.pod("db-0", node, "first", &sticky);
    assert_eq!(add(&first), "10.0.0.1/24");
    first.del();
    foreign.sh("ip address add 10.0.0.1/24 dev lan0");
    let second = set.pod("db-0", node, "second", &sticky);
    assert_mentions(&second.must_fail("ADD").msg, &["must have 10.0.0.1", FOREIGN_MAC]);
    foreign.sh("ip address flush dev lan0");
    assert_eq!(add(&second), "10.0.0.1/24");
}

#[test]
fn a_pod_with_no_link_to_probe_on_starts_with_a_warning_and_a_network_with_no_reservations_is_refused() {
    let (site, mut config) = (Site::new(), network(json!({"range": "10.0.0.0/24", "detect_conflicts": true})));
    let node = site.node("n");
    assert_eq!(add(&node.tenant("p", &config)), "10.0.0.1/24");
    assert_mentions(&site.events("AddressNotChecked").concat(), &["net1", "10.0.0.1"]);
    config["ipam"]["enable_overlapping_ranges"] = false.into();
    assert_mentions(&node.pod("q", &config).must_fail("ADD").msg, &["detect_conflicts", "enable_overlapping_ranges"]);
}

/// A stand-in for a slow host: it answers each ARP request for 10.0.0.1 after 600 ms, until `stop` is set.
fn answer_late(foreign: &Sandbox, stop: &AtomicBool) {
    foreign.enter(|| {
        let arp = Protocol::from(i32::from(0x0806_u16.to_be()));
        let (socket, mut due) = (Socket::new(Domain::PACKET, Type::RAW, Some(arp)).unwrap(), VecDeque::new());
        socket.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        let (own, started) = ([2, 0, 0, 0, 0, 0xee], Instant::now());
        while !stop.load(Ordering::Relaxed) && started.elapsed() < Duration::from_secs(120) {
            let mut frame = [0; 42];
            if let Ok((_, Some(link))) = recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut frame)
                && frame[21] == 1
                && frame[38..] == [10, 0, 0, 1]
            {
                let asker = &frame[6..12];
                let reply = [asker, &own, &frame[12..21], &[2], &own, &frame[38..], &frame[22..32]].concat();
                due.push_back((Instant::now() + Duration::from_millis(600), reply, link));
            }
            while let Some((_, reply, link)) = due.pop_front_if(|(at, ..)| *at < Instant::now()) {
                sendto(socket.as_raw_fd(), &reply, &link, MsgFlags::empty()).unwrap();
            }
        }
    });
}

#[test]
fn a_host_that_answers_late_is_named_in_an_event_and_the_pod_keeps_running() {
    let (lan @ Lan { site, node, foreign }, stop) = (&Lan::with_foreign(&[]), AtomicBool::new(false));
    let (_agent, pod) = (node.agent(), lan.pod("p", json!({"range": "10.0.0.0/24"})));
    std::thread::scope(|scope| {
        scope.spawn(|| answer_late(foreign, &stop));
        assert_eq!(add(&pod), "10.0.0.1/24");
        // The pod's own second interface answers at once, and is no other host.
        pod.clone().ifname("net2").with("name", "second").with("ipam", json!({})).add();
        wait_until("the event", || site.events("DuplicateAddress").concat().contains(FOREIGN_MAC));
        stop.store(true, Ordering::Relaxed);
    });
    let [event] = site.events("DuplicateAddress").try_into().unwrap();
    assert_mentions(&event, &["10.0.0.1 of net1"]);
    assert_eq!(site.reserved(), ["10.0.0.1"]);
}

#[test]
fn an_add_that_fails_for_its_sticky_address_parks_no_other_foreign_one() {
    let lan @ Lan { site, node, foreign } = &Lan::with_foreign(&["10.1.0.1/24"]);
    let (set, mut config) = (StatefulSet::create(site), lan.macvlan(json!({"range": "10.0.0.0/24", "sticky": true})));
    let first = set.pod("db-0", node, "first", &config);
    first.add();
    first.del();
    foreign.sh("ip address add 10.0.0.1/24 dev lan0");
    config["ipam"]["ipRanges"] = json!([{"range": "10.1.0.0/24"}]);
    let second = set.pod("db-0", node, "second", &config);
    assert_mentions(&second.must_fail("ADD").msg, &["must have 10.0.0.1"]);
    foreign.sh("ip address delete 10.0.0.1/24 dev lan0");
    assert_eq!(add(&second), "10.0.0.1/24 10.1.0.2/24");
}
