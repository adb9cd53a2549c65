//! The verbs when something is missing, repeated or late.

use braid_testkit::{Cni, braid, in_parallel, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::lan::{Lan, address, network};
use crate::server::{LONG_LEASE, Server};

#[test]
fn with_no_server_add_names_the_interface_and_what_was_sent_and_leaves_nothing() {
    let lan = Lan::new();
    let _daemon = lan.daemon(&["-resendtimeout=2s"]);
    let (pod, call) = lan.pod("web", json!({}));
    let error = call.with("mac", "02:00:00:00:00:42").must_fail("ADD");
    let expected = format!("no DHCP server answered {} DISCOVERs from 02:00:00:00:00:42 in 2s", lan.sent("discover"));
    assert!(error.msg.starts_with(&expected) && error.msg.contains("interface net1, network lan"), "{error:?}");
    assert_eq!((error.code, pod.links(), lan.records(), lan.leases("acquiring")), (11, vec![], vec![], 0));
    assert_eq!(lan.metric("call_duration_seconds_count{verb=\"ADD\",outcome=\"failure\"}"), 1);
}

#[test]
fn a_del_cancels_an_acquisition() {
    let lan = Lan::new();
    let _daemon = lan.daemon(&["-resendtimeout=1h"]);
    let (_pod, call) = lan.wired_pod("web", json!({}));
    let add = call.spawn("ADD");
    wait_until("the acquisition", || lan.leases("acquiring") == 1);
    call.del();
    let answer: Value = serde_json::from_slice(&add.wait_with_output().unwrap().stdout).unwrap();
    assert!(answer["msg"].as_str().unwrap().starts_with("a DEL cancelled"), "{answer}");
    assert_eq!((lan.leases("acquiring"), lan.records()), (0, vec![]));
}

#[test]
fn an_acquisition_ends_when_its_plugin_is_killed() {
    let lan = Lan::new();
    let _daemon = lan.daemon(&["-resendtimeout=1h"]);
    let mut add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    wait_until("the acquisition", || lan.leases("acquiring") == 1);
    add.kill().unwrap();
    add.wait().unwrap();
    wait_until("the acquisition to end", || lan.leases("acquiring") == 0);
}

#[test]
fn simultaneous_and_repeated_adds_share_one_exchange() {
    let lan = Lan::new();
    let (server, daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (_pod, call) = lan.wired_pod("web", json!({}));
    let results = in_parallel(&[(); 8], 8, |()| call.add());
    let repeated = call.add();
    assert!(results.iter().all(|result| *result == repeated));
    server.lease(&address(&repeated));
    assert_eq!(daemon.log().matches(": leased ").count(), 1);
}

#[test]
fn a_container_id_is_reused_only_once_its_old_interface_is_gone() {
    let lan = Lan::new();
    let (_server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (old, call) = lan.wired_pod("old", json!({}));
    call.add();
    let again = lan.wired_pod("new", json!({})).1.env("CNI_CONTAINERID", "old");
    assert!(again.must_fail("ADD").msg.contains("DEL that first"));
    old.destroy();
    again.add();
    assert_eq!((lan.records().len(), lan.leases("bound")), (1, 1));
}

#[test]
fn with_no_daemon_add_and_status_name_the_chart_value() {
    let lan = Lan::new();
    let (pod, call) = lan.pod("web", json!({}));
    let status = Cni::on(&lan.host, &network(json!({}))).with("cniVersion", "1.1.0").plugin("dhcp");
    for (error, code) in [(call.must_fail("ADD"), 11), (status.must_fail("STATUS"), 50)] {
        assert!(error.code == code && error.msg.contains("manifests.dhcpDaemonSet to true"), "{error:?}");
    }
    assert!(pod.links().is_empty());
    call.del();
    let _daemon = lan.daemon(&[]);
    status.must("STATUS");
}

#[test]
fn with_the_daemon_dead_del_releases_the_lease_itself() {
    let lan = Lan::new();
    let (server, mut daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    daemon.kill();
    call.del();
    server.wait_for_release(&leased);
    assert_eq!((lan.records(), pod.links()), (vec![], vec![]));
}

#[test]
fn a_del_whose_dhcp_plugin_is_killed_keeps_the_link_so_that_the_next_can_release() {
    let lan = Lan::new();
    let (server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    // A stand-in for the plugin.
    lan.host.write("/run/doomed/dhcp", "#!/bin/sh\nkill -KILL $$\n");
    let error = call.clone().env("CNI_PATH", "/run/doomed").plugin(braid("macvlan")).must_fail("DEL");
    assert!(error.msg.contains("SIGKILL"), "{error:?}");
    call.del();
    server.wait_for_release(&leased);
    assert_eq!((lan.records(), pod.links()), (vec![], vec![]));
}

#[test]
fn a_hung_daemon_does_not_block_del() {
    let lan = Lan::new();
    let (server, mut daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (_pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    daemon.signal(Signal::SIGSTOP);
    call.del();
    server.wait_for_release(&leased);
    assert!(lan.records().is_empty());
}

#[test]
fn del_succeeds_without_the_namespace_and_with_a_config_that_add_refuses() {
    let lan = Lan::new();
    let (_server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    call.add();
    pod.destroy();
    let call = call.plugin("dhcp").with("ipam", json!({"type": "dhcp", "request": "everything"}));
    assert!(call.must_fail("ADD").msg.contains("ipam.request"));
    call.env("CNI_NETNS", "").del();
    assert_eq!((lan.records(), lan.leases("bound")), (vec![], 0));
}

#[test]
fn add_names_an_interface_that_cannot_have_a_lease() {
    let lan = Lan::new();
    let _daemon = lan.daemon(&[]);
    let call = lan.pod("web", json!({})).1.plugin("dhcp");
    assert!(call.must_fail("ADD").msg.starts_with("interface \"net1\" does not exist"));
    assert!(call.ifname("lo").must_fail("ADD").msg.starts_with("interface \"lo\" is not an Ethernet"));
}

#[test]
fn an_add_whose_lease_cannot_be_recorded_fails_and_gives_it_back() {
    let lan = Lan::new();
    let (server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    lan.host.sh("mount -t tmpfs -o ro tmpfs /run/cni/dhcp.leases");
    let error = lan.wired_pod("web", json!({})).1.must_fail("ADD");
    assert!(error.code == 5 && error.msg.contains("/run/cni/dhcp.leases/"), "{error:?}");
    let ack = server.process.wait_for_log("DHCPACK");
    server.wait_for_release(ack.split(' ').find(|word| word.starts_with("192.0.2.")).unwrap());
}

#[test]
fn check_compares_the_lease_the_interface_and_the_result_and_never_acquires() {
    let lan = Lan::new();
    let (_server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (pod, call) = lan.pod("web", json!({}));
    let result = call.add();
    let check = call.plugin("dhcp").with("prevResult", result);
    check.must("CHECK");
    let other = check.clone().with("prevResult", json!({"ips": [{"address": "192.0.2.7/24"}]}));
    assert!(other.must_fail("CHECK").msg.contains("not in prevResult"));
    pod.sh("ip address flush dev net1");
    assert!(check.must_fail("CHECK").msg.contains("is missing"));
    check.del();
    assert_eq!((check.must_fail("CHECK").code, lan.records()), (3, vec![]));
}

#[test]
fn gc_releases_the_unlisted_leases_of_its_network_with_or_without_the_daemon() {
    let lan = Lan::new();
    let (server, mut daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let pods = [("kept", "lan"), ("first", "lan"), ("second", "lan"), ("elsewhere", "other")].map(|(name, network)| {
        let (pod, call) = lan.pod(name, json!({}));
        (address(&call.with("name", network).add()), pod)
    });
    let gc = |keep: &[&str]| {
        let valid: Vec<_> = keep.iter().map(|id| json!({"containerID": id, "ifname": "net1"})).collect();
        let call = Cni::on(&lan.host, &network(json!({}))).with("cniVersion", "1.1.0");
        call.with("cni.dev/valid-attachments", valid).must("GC");
        pods.each_ref().map(|(_, pod)| pod.addresses("net1").len())
    };
    assert_eq!(gc(&["kept", "second"]), [1, 0, 1, 1]);
    server.wait_for_release(&pods[1].0);
    daemon.terminate();
    assert_eq!(gc(&["kept"]), [1, 0, 0, 1]);
    server.wait_for_release(&pods[2].0);
    assert_eq!(lan.records().len(), 2);
}

#[test]
fn the_result_has_the_shape_of_each_cni_version() {
    let lan = Lan::new();
    let (_server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let (_pod, call) = lan.wired_pod("web", json!({}));
    let leased = call.add()["ips"][0]["address"].clone();
    for version in ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"] {
        let result = call.clone().with("cniVersion", version).add();
        let found = if version < "0.3" { &result["ip4"]["ip"] } else { &result["ips"][0]["address"] };
        assert_eq!((&result["cniVersion"], found), (&json!(version), &leased));
    }
}
