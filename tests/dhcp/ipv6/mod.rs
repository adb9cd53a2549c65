//! `families`: SLAAC and DHCPv6, against dnsmasq, and Kea with radvd.

mod network;
mod packets;

use braid_testkit::{Cni, Sandbox, go_plugins_dir, wait_until};
use serde_json::{Value, json};

use crate::lan::{Lan, address, mac};
use crate::probes::squatter;
use crate::server::{LONG_LEASE, LeaseTimes, Software, with_each_server};
use network::{FIRST, ROUTER, Server, dnsmasq, ipv6_only, kea, managed_router, radvd, with_ipv6};

with_each_server!(
    a_lease_is_in_the_result_and_is_released_by_del_with_or_without_the_daemon,
    an_address_that_a_host_has_is_declined,
    a_full_pool_is_named_in_the_error,
);

const LAST: &str = "2001:db8::1ff";
const SLAAC: &str = "--dhcp-range=2001:db8::,ra-only,64";
const TWO_PREFIXES: &str = "prefix 2001:db8::/64 {}; prefix fd00::/64 {};";
const IPV4: &str = "--dhcp-range=192.0.2.100,192.0.2.199,255.255.255.0,1h";
const MAC: &str = "02:00:00:00:00:09";
const FROM_MAC: &str = "2001:db8::ff:fe00:9";

fn lan() -> Lan {
    with_ipv6(Lan::new())
}

fn default_routes(pod: &Sandbox) -> String {
    pod.sh("ip -6 route show default")
}

/// The pod has these addresses and no other, and can use them at once.
#[track_caller]
fn assert_connected(pod: &Sandbox, result: &Value) {
    let listed: Vec<_> = result["ips"].as_array().unwrap().iter().map(|ip| ip["address"].as_str().unwrap()).collect();
    assert_eq!(pod.addresses("net1"), listed);
    assert_eq!(pod.sh("ip -6 address show tentative"), "");
    pod.sh("ping -6 -c1 -w60 2001:db8::1");
}

#[test]
fn slaac_gives_the_address_prefix_and_router_and_a_default_route_only_on_request() {
    let lan = lan();
    let advertised = "AdvLinkMTU 1400; prefix 2001:db8::/64 {}; route 2001:db8:9::/48 {}; route ::/0 {};
        RDNSS 2001:db8::53 {}; DNSSL lan.test {};";
    let _running = (radvd(&lan.far, advertised), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({"families": ["ipv6"], "useDNS": true}));
    let call = call.with("mac", MAC);
    let result = call.add();
    assert_eq!(result["ips"], json!([{"interface": 0, "address": format!("{FROM_MAC}/64"), "gateway": ROUTER}]));
    assert_eq!(result["routes"], json!([{"dst": "2001:db8:9::/48", "gw": ROUTER}]));
    assert_eq!(result["dns"], json!({"nameservers": ["2001:db8::53"], "search": ["lan.test"]}));
    // By this the kernel has read an advertisement too.
    wait_until("the MTU", || pod.sh("cat /proc/sys/net/ipv6/conf/net1/mtu").trim() == "1400");
    assert_connected(&pod, &result);
    assert_eq!(default_routes(&pod), "");
    call.clone().with("prevResult", result).must("CHECK");
    call.del();
    assert_eq!(lan.records(), [""; 0]);

    let (pod, call) = lan.pod("routed", json!({"families": ["ipv6"], "routes": [{"dst": "::/0"}], "priority": 50}));
    call.add();
    assert!(default_routes(&pod).starts_with("default via fe80::1 dev net1 metric 50 "), "{}", default_routes(&pod));
}

/// Gives a pod both families through `plugin`.
fn assert_dual_stack(lan: &Lan, name: &str, plugin: impl FnOnce(Cni) -> Cni) -> (Sandbox, Cni, Value) {
    let (pod, call) = lan.pod(name, json!({"families": ["ipv4", "ipv6"]}));
    let call = plugin(call);
    let result = call.add();
    assert!(address(&result).starts_with("192.0.2.1"), "{result}");
    assert!(result["ips"][1]["address"].as_str().unwrap().starts_with("2001:db8:"), "{result}");
    assert_connected(&pod, &result);
    (pod, call, result)
}

#[test]
fn both_families_work_on_a_bridge_a_moved_device_and_under_upstreams_plugin() {
    type Plugin = fn(Cni) -> Cni;
    let cases: [(fn() -> Lan, Plugin); 3] = [
        (Lan::bridged, |call| {
            call.plugin("bridge").with("type", "bridge").with("bridge", "br0").with("hairpinMode", true)
        }),
        (Lan::new, |call| call.plugin("host-device").with("type", "host-device").with("device", "eth1")),
        (Lan::new, |call| call.plugin(go_plugins_dir().join("macvlan"))),
    ];
    for (lan, plugin) in cases {
        let lan = with_ipv6(lan());
        let _running = (dnsmasq(&lan.far, &[SLAAC, IPV4]), lan.daemon(&[]));
        let (pod, call, _) = assert_dual_stack(&lan, "web", plugin);
        assert_eq!((lan.records().len(), lan.leases("bound"), default_routes(&pod)), (2, 2, String::new()));
        call.del();
        assert_eq!(lan.records(), [""; 0]);
    }
}

#[test]
fn a_second_prefix_is_on_the_link_and_does_not_fail_upstreams_plugin() {
    let lan = lan();
    let _running = (radvd(&lan.far, TWO_PREFIXES), lan.daemon(&[]));
    let (pod, call) = lan.pod("ours", ipv6_only());
    let result = call.add();
    assert_eq!(result["routes"], json!([{"dst": "fd00::/64", "scope": 253}]));
    assert!(pod.sh("ip -6 route show fd00::/64").starts_with("fd00::/64 dev net1 "));
    call.with("prevResult", result).must("CHECK");

    let (pod, call) = lan.pod("upstreams", ipv6_only());
    call.plugin(go_plugins_dir().join("macvlan")).add();
    assert!(pod.sh("ip -6 route show fd00::/64").contains(" dev net1 "));
}

/// For the guest kernel, which has these kinds of link.
pub fn on_ipvlan_and_vlan() {
    for range in [SLAAC, &format!("--dhcp-range={FIRST},{LAST},64,1h")] {
        let lan = lan();
        lan.host.write("/etc/passwd", "root:x:0:0::/:\nnobody:x:65534:65534::/:\n");
        let _running = (dnsmasq(&lan.far, &[range, IPV4]), lan.daemon(&[]));
        let ipvlan = |call: Cni| call.plugin("ipvlan").with("type", "ipvlan");
        let [first, second] = ["first", "second"].map(|name| assert_dual_stack(&lan, name, ipvlan).2);
        assert_ne!(first["ips"][1]["address"], second["ips"][1]["address"]);
    }
    let lan = lan();
    lan.host.write("/etc/passwd", "root:x:0:0::/:\nnobody:x:65534:65534::/:\n");
    lan.far.sh("ip address flush dev lan0; ip link add link lan0 name lan7 up type vlan id 7
        ip address add 192.0.2.1/24 dev lan7; ip address add fe80::7/64 dev lan7 nodad
        ip address add 2001:db8::1/64 dev lan7 nodad");
    let _running = (dnsmasq(&lan.far, &[SLAAC, IPV4]), lan.daemon(&[]));
    assert_dual_stack(&lan, "tagged", |call| call.plugin("vlan").with("type", "vlan").with("vlanId", 7));
}

#[test]
fn what_the_kernel_configured_on_a_link_that_was_up_makes_way() {
    let lan = lan();
    let _running = (radvd(&lan.far, TWO_PREFIXES), lan.daemon(&[]));
    let (pod, call) = lan.wired_pod("web", ipv6_only());
    pod.sh(&format!("ip link set net1 address {MAC} up"));
    wait_until("the kernel's SLAAC", || pod.addresses("net1").len() == 2 && !default_routes(&pod).is_empty());
    assert_eq!(address(&call.add()), FROM_MAC);
    assert_eq!((pod.addresses("net1"), default_routes(&pod)), (vec![], String::new()));
}

#[test]
fn a_slaac_address_that_a_host_has_is_replaced() {
    let lan = lan();
    let (_router, daemon, host) =
        (dnsmasq(&lan.far, &[SLAAC]), lan.daemon(&[]), squatter(&lan, &format!("{FROM_MAC}/64")));
    let (pod, call) = lan.pod("web", ipv6_only());
    let result = call.with("mac", MAC).add();
    assert_ne!(address(&result), FROM_MAC);
    assert_connected(&pod, &result);
    daemon.wait_for_log(&format!("{FROM_MAC} on net1 (network lan) is declined, because {} has it", mac(&host)));
}

#[test]
fn a_changed_prefix_is_reported_and_its_address_goes_at_its_end_and_returns_with_it() {
    let lan = lan();
    let router = |net| radvd(&lan.far, &format!("prefix {net} {{ AdvValidLifetime 20; AdvPreferredLifetime 8; }};"));
    let (mut old, mut first) = (router("2001:db8::/64"), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", ipv6_only());
    let result = call.with("mac", MAC).add();
    first.kill();
    old.kill();
    let (mut new, daemon) = (router("2001:db8:1::/64"), lan.daemon(&["-resendmax=1s"]));
    daemon.wait_for_log(&format!("{FROM_MAC} on net1 (network lan) is stale"));
    wait_until("the address to go, and no other to come", || pod.addresses("net1").is_empty());
    new.kill();
    let _old = router("2001:db8::/64");
    daemon.wait_for_log("(network lan) is granted again");
    assert_connected(&pod, &result);
}

fn a_lease_is_in_the_result_and_is_released_by_del_with_or_without_the_daemon(software: Software) {
    let lan = lan();
    let (server, mut daemon) = (Server::start(software, &lan.far, LAST), lan.daemon(&[]));
    let [first, second] = ["first", "second"].map(|name| {
        let (pod, call) = lan.pod(name, json!({"families": ["ipv6"], "useDNS": true, "sendHostname": true}));
        let result = call.add();
        assert_eq!(
            (&result["ips"][0]["gateway"], &result["dns"]["nameservers"]),
            (&json!(ROUTER), &json!(["2001:db8::53"]))
        );
        assert_connected(&pod, &result);
        assert_eq!(default_routes(&pod), "");
        server.wait_for_lease(&address(&result), true);
        (call, address(&result))
    });
    assert!(first.1 == FIRST && second.1 != FIRST, "{} and {}", first.1, second.1);
    assert_eq!(lan.sent("request") == 0, software == Software::Dnsmasq, "Rapid Commit saves the Request");
    first.0.del();
    server.wait_for_lease(&first.1, false);
    daemon.kill();
    second.0.del();
    server.wait_for_lease(&second.1, false);
    assert_eq!(lan.records(), [""; 0]);
}

fn an_address_that_a_host_has_is_declined(software: Software) {
    let lan = lan();
    let (server, _daemon) = (Server::start(software, &lan.far, LAST), lan.daemon(&[]));
    let (_pod, call) = lan.pod("web", ipv6_only());
    let mut taken = FIRST.to_owned();
    // dnsmasq derives the address from the DUID.
    if software == Software::Dnsmasq {
        taken = address(&call.add());
        call.del();
    }
    let _host = squatter(&lan, &format!("{taken}/64"));
    assert_ne!(address(&call.add()), taken);
    server.process.wait_for_log(if software == Software::Kea { "DHCP6_DECLINE_LEASE " } else { "DHCPDECLINE(" });
}

fn a_full_pool_is_named_in_the_error(software: Software) {
    let lan = lan();
    let (_server, mut first) = (Server::start(software, &lan.far, FIRST), lan.daemon(&[]));
    lan.pod("first", json!({"families": ["ipv6"], "sendHostname": true})).1.add();
    first.terminate();
    let _daemon = lan.daemon(&["-resendtimeout=6s"]);
    let error = lan.pod("second", ipv6_only()).1.must_fail("ADD");
    assert!(error.code == 11 && error.msg.starts_with("DHCPv6 server fe80::1 has no free address"), "{error:?}");
}

#[test]
fn a_family_that_fails_says_what_is_missing_and_undoes_the_other() {
    let lan = lan();
    let server = crate::server::Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-sequential-ip"]);
    let _daemon = lan.daemon(&["-resendtimeout=5s"]);
    let fail = |name, expected: &str| {
        // The IPAM plugin alone, so that no DEL follows.
        let error = lan.wired_pod(name, json!({"families": ["ipv4", "ipv6"]})).1.must_fail("ADD");
        assert!(error.code == 11 && error.msg.starts_with(expected), "{error:?}");
        assert_eq!(lan.records(), [""; 0]);
    };
    fail("first", "no IPv6 router answered");
    server.wait_for_release("192.0.2.100");
    let _router = managed_router(&lan.far);
    fail("second", "no DHCPv6 server answered");

    drop(server);
    let server = kea(&lan.far, LONG_LEASE, LAST);
    fail("third", "no DHCP server answered");
    server.wait_for_log("DHCP6_RELEASE_NA ");
}

#[test]
fn a_lease_outlives_the_daemon_and_is_renewed_rebound_lost_and_regained() {
    let lan = lan();
    let times = LeaseTimes { renew: 2, rebind: 4, lease: 8 };
    let (_router, mut server, mut first) = (managed_router(&lan.far), kea(&lan.far, times, LAST), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({"families": ["ipv6"], "routes": [{"dst": "::/0"}]}));
    let result = call.add();
    let routes = default_routes(&pod);
    first.kill();
    let daemon = lan.daemon(&["-resendmax=1s"]);
    daemon.wait_for_log("the lease is extended");

    server.terminate();
    daemon.wait_for_log(&format!("the lease of {FIRST} on net1 (network lan) expired"));
    assert!(lan.sent("rebind") > 0 && pod.addresses("net1").is_empty());
    assert_eq!(default_routes(&pod), "");
    assert!(call.clone().with("prevResult", result.clone()).must_fail("CHECK").msg.contains("expired or was refused"));

    lan.far.sh(&format!("ip neighbour replace {FIRST} lladdr 02:00:00:00:00:99 dev lan0 nud stale"));
    let _server = kea(&lan.far, LONG_LEASE, LAST);
    wait_until("the announcement", || lan.neighbour(FIRST) == mac(&pod));
    assert_connected(&pod, &result);
    assert_eq!(default_routes(&pod), routes);
}

#[test]
fn a_plugin_or_daemon_that_does_not_know_the_key_is_refused() {
    let lan = lan();
    let (_pod, call) = lan.wired_pod("web", ipv6_only());
    let mut daemon = lan.daemon(&[]);
    let error = call.clone().plugin(go_plugins_dir().join("dhcp")).must_fail("ADD");
    assert!(error.msg.contains("the dhcp plugin on this node does not know ipam.families"), "{error:?}");
    daemon.terminate();
    lan.host.sh("rm -f /run/cni/dhcp.sock");
    let _daemon = lan.go_daemon();
    assert!(call.must_fail("ADD").msg.contains("does not know ipam.families; upgrade it"));
}
