//! The life of a lease, as the server sees it.

use braid_testkit::{Cni, Daemon, in_parallel, wait_until};
use serde_json::json;

use crate::lan::{Lan, address, mac, network, routes};
use crate::server::{LONG_LEASE, LeaseTimes, OFTEN_RENEWED, Server, Software, with_each_server};

with_each_server!(
    a_lease_is_acquired_renewed_by_unicast_and_released,
    a_lease_is_rebound_when_its_server_has_moved,
    the_release_reaches_the_server_under_bridge,
    renewals_go_on_after_kill_9,
);

fn a_lease_is_acquired_renewed_by_unicast_and_released(software: Software) {
    let lan = Lan::new();
    let (server, _daemon) = (Server::start(software, &lan.far, OFTEN_RENEWED), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    let result = call.add();
    let leased = address(&result);
    assert_eq!(lan.records().len(), 1);
    assert_eq!(pod.addresses("net1"), [format!("{leased}/24")]);
    assert_eq!(result["ips"][0]["gateway"], "192.0.2.1");
    assert_eq!(result["routes"], json!([{"dst": "0.0.0.0/0", "gw": "192.0.2.1"}]));
    assert_eq!(server.lease(&leased).client_id, b"\0web/lan/net1");

    lan.far.sh(&format!(
        "nft 'add table ip t; add chain ip t in {{ type filter hook input priority 0; }}
        add rule ip t in meta pkttype host ip saddr {leased} ip daddr 192.0.2.1 udp dport 67 counter'"
    ));
    // Neither the pod's firewall nor its routes are in the client's way.
    pod.sh("ip route flush dev net1
        nft 'add table ip t; add chain ip t in { type filter hook input priority 0; policy drop; }
        add chain ip t out { type filter hook output priority 0; policy drop; }'");
    wait_until("a unicast renewal", || !lan.far.sh("nft list table ip t").contains("packets 0 "));
    server.wait_for_extension(&leased);
    wait_until("the renewal's ACK", || lan.metric("messages_received_total{type=\"ack\"}") > 1);

    call.del();
    server.wait_for_release(&leased);
    assert_eq!((lan.records(), pod.links()), (vec![], vec![]));
    call.del();
}

fn a_lease_is_rebound_when_its_server_has_moved(software: Software) {
    let (lan, times) = (Lan::new(), LeaseTimes { renew: 3, rebind: 5, ..LONG_LEASE });
    let (mut server, _daemon) = (Server::start(software, &lan.far, times), lan.daemon(&["-resendmax=1s"]));
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    server.lease(&leased);
    lan.far.sh("ip address flush dev lan0");
    server.process.terminate();
    wait_until("the warning of a near expiry", || lan.metric("leases_near_expiry") == 1);
    assert_eq!(lan.leases("rebinding"), 1);

    lan.far.sh("ip address add 192.0.2.2/24 dev lan0");
    let server = Server::start(software, &lan.far, LONG_LEASE);
    wait_until("the lease to be rebound", || lan.leases("bound") == 1);
    assert!(server.process.log().contains(&leased));
    assert_eq!((lan.metric("leases_near_expiry"), pod.addresses("net1")), (0, vec![format!("{leased}/24")]));
    call.del();
    server.wait_for_release(&leased);
}

fn the_release_reaches_the_server_under_bridge(software: Software) {
    let lan = Lan::bridged();
    let (server, _daemon) = (Server::start(software, &lan.far, LONG_LEASE), lan.daemon(&[]));
    let (_pod, call) = lan.bridged_pod("web");
    let leased = address(&call.add());
    server.lease(&leased);
    call.del();
    server.wait_for_release(&leased);
}

fn renewals_go_on_after_kill_9(software: Software) {
    let lan = Lan::new();
    let (server, mut first) = (Server::start(software, &lan.far, OFTEN_RENEWED), lan.daemon(&[]));
    let (_pod, call) = lan.pod("web", json!({}));
    let result = call.add();
    let leased = address(&result);
    first.kill();

    let second = lan.daemon(&[]);
    second.wait_for_log("the lease is extended");
    server.wait_for_extension(&leased);
    assert_eq!(lan.sent("discover"), 0);
    call.clone().with("prevResult", result).must("CHECK");
    call.del();
    server.wait_for_release(&leased);
}

#[test]
fn an_expired_address_leaves_the_interface_and_returns_with_its_routes() {
    let lan = Lan::new();
    let (mut server, mut daemon) =
        (Server::start(Software::Kea, &lan.far, OFTEN_RENEWED), lan.daemon(&["-resendmax=1s"]));
    let (pod, call) = lan.pod("web", json!({}));
    let result = call.add();
    let (leased, check) = (address(&result), call.plugin("dhcp").with("prevResult", result));
    pod.sh("ip route del default
        ip route add 198.51.100.1 dev net1
        ip route add 203.0.113.0/24 via 198.51.100.1 table 100 metric 7 mtu 1400");
    let before = routes(&pod);

    // Only now does the lease become short, so that a slow machine cannot lose it too early.
    server.process.terminate();
    let mut server = Server::start(Software::Kea, &lan.far, LeaseTimes { renew: 1, rebind: 2, lease: 4 });
    wait_until("a short lease", || (1..=4).any(|left| daemon.log().contains(&format!("extended for {left}s"))));
    server.process.terminate();
    wait_until("the address to go", || pod.addresses("net1").is_empty() && lan.leases("lost") == 1);
    assert_ne!(lan.metric("leases_lost_total{reason=\"expired\"}"), 0);
    assert!(check.must_fail("CHECK").msg.starts_with(&format!("the lease on {leased}/24 expired or was refused")));
    assert!(check.must_fail("ADD").msg.contains("recreate the pod"));

    daemon.kill();
    let daemon = lan.daemon(&["-resendmax=1s"]);
    let _server = Server::start(Software::Kea, &lan.far, LONG_LEASE);
    daemon.wait_for_log("is back on the interface");
    assert_eq!((pod.addresses("net1"), routes(&pod)), (vec![format!("{leased}/24")], before));
    check.must("CHECK");
}

#[test]
fn a_lease_that_ran_out_while_the_daemon_was_down_is_confirmed_by_init_reboot() {
    let lan = Lan::new();
    let (server, mut first) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    first.terminate();
    lan.host.sh(r#"sed -i -E 's/"secs":[0-9]+/"secs":0/g' /run/cni/dhcp.leases/*.json"#);

    let second = lan.daemon(&["-timeout=100s"]);
    second.wait_for_log("the lease is extended");
    assert!(lan.sent("reboot") > 0 && lan.sent("discover") == 0);
    assert!(server.process.log().matches(&format!("DHCPACK(lan0) {leased} ")).count() > 1);
    assert_eq!(pod.addresses("net1"), [format!("{leased}/24")]);
}

#[test]
fn a_nak_takes_the_address_off_at_once_and_no_other_is_taken() {
    let lan = Lan::new();
    let (mut server, daemon) = (Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]), lan.daemon(&["-resendmax=1s"]));
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    server.process.terminate();
    let mac = mac(&pod);
    let server =
        Server::dnsmasq(&lan.far, OFTEN_RENEWED, &["--dhcp-authoritative", &format!("--dhcp-host={mac},192.0.2.50")]);

    assert!(server.process.wait_for_log("DHCPNAK").contains(&leased));
    daemon.wait_for_log("was refused by the DHCP server");
    wait_until("repeated offers", || server.process.log().matches("DHCPOFFER(lan0) 192.0.2.50 ").count() > 1);
    assert!(pod.addresses("net1").is_empty() && !server.process.log().contains("DHCPACK"));
    assert_eq!(lan.metric("leases_lost_total{reason=\"refused\"}"), 1);
    call.del();
    assert!(lan.records().is_empty());
}

#[test]
fn a_lease_is_renewed_while_a_process_holds_a_namespace_that_has_lost_its_name() {
    let lan = Lan::new();
    let (server, _daemon) = (Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    let mut container = lan.host.command("nsenter");
    container.arg(format!("--net={}", pod.netns())).args(["sh", "-c", "echo running; exec sleep 600"]);
    let mut container = Daemon::start(container);
    container.wait_for_log("running");
    pod.destroy();
    // The first may have been on its way.
    server.wait_for_extension(&leased);
    server.wait_for_extension(&leased);

    container.kill();
    wait_until("the lease to be forgotten", || lan.records().is_empty());
}

#[test]
fn a_lease_follows_its_interface_through_a_new_name_and_mac() {
    let lan = Lan::new();
    let (server, daemon) = (Server::start(Software::Kea, &lan.far, OFTEN_RENEWED), lan.daemon(&[]));
    let (pod, call) = lan.wired_pod("web", json!({}));
    let leased = address(&call.add());
    pod.sh("ip link set net1 down; ip link set net1 name data address 02:00:00:00:00:77; ip link set data up");
    let extensions = || daemon.log().matches("the lease is extended").count();
    let before = extensions();
    wait_until("two more renewals", || extensions() > before + 1);
    server.process.wait_for_log("02:00:00:00:00:77");
    call.del();
    server.wait_for_release(&leased);
}

#[test]
fn a_burst_of_pods_gets_distinct_addresses_and_at_rest_costs_no_thread_socket_or_namespace() {
    let lan = Lan::bridged();
    // Offering the lowest free address to everybody makes the server refuse most first requests.
    let (_server, daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-sequential-ip"]), lan.daemon(&[]));
    let pods = lan.host.sandboxes("pod", 30);
    let add = |pod: &_| {
        Cni::new(pod, &network(json!({}))).plugin("bridge").with("type", "bridge").with("bridge", "br0").add()
    };
    let leased: std::collections::BTreeSet<_> = in_parallel(&pods, 30, add).iter().map(address).collect();
    assert_eq!((leased.len(), lan.leases("bound"), lan.records().len()), (30, 30, 30));

    let count = |what| std::fs::read_dir(format!("/proc/{}/{what}", daemon.id())).unwrap().count();
    wait_until("the daemon to rest", || count("task") == 1 && count("fd") < 20);
    pods.iter().for_each(|pod| pod.destroy());
    wait_until("the namespaces to end", || lan.host.ip("link show master br0").as_array().unwrap().len() == 1);
}
