//! What a pod is told about its lease, on a real API server.

use braid_testkit::{ApiServer, wait_for, wait_until};
use serde_json::{Value, json};

use crate::lan::{Lan, address, mac};
use crate::server::{LONG_LEASE, LeaseTimes, OFTEN_RENEWED, Server};

#[test]
fn a_pod_is_told_once_that_its_lease_is_expiring_and_then_how_that_ended() {
    let api = ApiServer::start();
    let lan = Lan::on(api.host().sibling());
    let uid = api.create_pod("default", "web", "node1", &json!({}))["metadata"]["uid"].clone();
    let events = |reason: &str| -> Vec<Value> {
        let all = api.list("/api/v1/namespaces/default/events").into_iter();
        all.filter(|event| event["reason"] == reason).collect()
    };
    let message = |reason: &str, kind: &str| {
        let event = wait_for(reason, || events(reason).pop());
        assert_eq!((&event["involvedObject"]["uid"], &event["type"]), (&uid, &json!(kind)), "{event}");
        event["message"].as_str().unwrap().to_owned()
    };

    // Of two daemons, the one that reports did not see the ADD. Its credentials come late.
    let mut server = Server::dnsmasq(&lan.far, LeaseTimes { renew: 3, rebind: 5, ..LONG_LEASE }, &[]);
    let mut first = lan.daemon(&[]);
    let (pod, call) = lan.pod("web", json!({}));
    let args =
        format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web;K8S_POD_UID={}", uid.as_str().unwrap());
    let leased = address(&call.args(&args).add());
    server.lease(&leased);
    first.terminate();
    let daemon = lan.daemon(&["-resendmax=1s", "-kubeconfig=/run/kubeconfig"]);
    daemon.wait_for_log("pods get no events about their leases: cannot load kubeconfig /run/kubeconfig");
    lan.host.sh(&format!("ln -s {} /run/kubeconfig", api.kubeconfig().display()));
    lan.host.sh(&format!("ln -s {} /run/", api.ca_file().display()));
    daemon.wait_for_log("the lease is extended");

    // A slow machine may have missed a renewal by now, so only what follows is counted.
    let warnings = || daemon.log().matches("no DHCP server answers").count();
    server.process.terminate();
    let rebinds = lan.sent("rebind");
    wait_until("rebinding", || lan.sent("rebind") > rebinds + 2);
    let warned = warnings();
    let lease = format!("the lease of {leased} on net1 (network lan)");
    let expiring = message("DHCPLeaseExpiring", "Warning");
    assert!(expiring.starts_with(&format!("{lease} ends in 3")), "{expiring}");
    assert!(expiring.ends_with("check server 192.0.2.1"), "{expiring}");
    wait_until("more rebinding", || lan.sent("rebind") > rebinds + 4);
    assert_eq!(warnings(), warned);

    let mut server = Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]);
    assert_eq!(message("DHCPLeaseRenewed", "Normal"), format!("{lease} is granted again"));

    server.process.terminate();
    let mac = mac(&pod);
    let mut refuser =
        Server::dnsmasq(&lan.far, OFTEN_RENEWED, &["--dhcp-authoritative", &format!("--dhcp-host={mac},192.0.2.50")]);
    assert!(message("DHCPLeaseLost", "Warning").starts_with(&format!("{lease} was refused by the DHCP server")));
    assert!(!daemon.log().contains(ApiServer::TOKEN));

    // An event reaches a pod that has no lease yet.
    let uid = api.create_pod("default", "new", "node1", &json!({}))["metadata"]["uid"].clone();
    let squatter = crate::probes::squatter(&lan, "192.0.2.60/24");
    let (new, call) = lan.wired_pod("new", json!({"detectConflicts": true}));
    refuser.process.terminate();
    let reservation = format!("--dhcp-host={},192.0.2.60", crate::lan::mac(&new));
    let mut refuser = Server::dnsmasq(&lan.far, LONG_LEASE, &[&reservation, &format!("--dhcp-host={mac},ignore")]);
    call.args(&format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME=new;K8S_POD_UID={}", uid.as_str().unwrap())).add();
    let declined = wait_for("the event", || events("DHCPAddressDeclined").pop());
    assert_eq!(declined["involvedObject"]["uid"], uid);
    assert!(declined["message"].as_str().unwrap().contains(&crate::lan::mac(&squatter)), "{declined}");

    // With the API server gone, the lease goes on and only its event is lost.
    api.stop();
    refuser.process.terminate();
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &[&format!("--dhcp-host={mac},{leased}")]);
    wait_until("the address to return", || pod.addresses("net1") == [format!("{leased}/24")]);
    daemon.wait_for_log("record event DHCPLeaseRenewed on pod default/web");
}
