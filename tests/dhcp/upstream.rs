//! Beside the Go plugin and daemon, and in their place.

use std::path::Path;

use braid_testkit::{Sandbox, braid_dir, go_plugins_dir, tool, try_run, wait_until};
use serde_json::{Value, json};

use crate::lan::{Lan, address, network};
use crate::server::{LONG_LEASE, OFTEN_RENEWED, Server, Software, with_each_server};

with_each_server!(renewals_go_on_after_an_upgrade_from_the_go_daemon);

#[test]
fn either_plugin_gets_the_same_result_from_either_daemon() {
    let lan = Lan::new();
    let flags = ["--dhcp-option=121,10.16.0.0/12,192.0.2.5", "--dhcp-option-force=6,192.0.2.53"];
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &flags);
    let (_pod, own) = lan.wired_pod("web", json!({"request": [{"option": "121"}]}));
    let go = own.clone().path(&[&go_plugins_dir()]);
    let mut go_daemon = lan.go_daemon();
    let mut reference = go.add();
    // Older Go releases print an empty object.
    let without_dns =
        |result: &mut Value| assert!(result.as_object_mut().unwrap().remove("dns").is_none_or(|dns| dns == json!({})));
    without_dns(&mut reference);
    assert_eq!(reference["routes"], json!([{"dst": "10.16.0.0/12", "gw": "192.0.2.5"}]));
    assert_eq!(own.add(), reference);
    go_daemon.kill();

    let _daemon = lan.daemon(&[]);
    let mut result = go.add();
    without_dns(&mut result);
    assert_eq!((result, own.add()), (reference.clone(), reference));
}

#[test]
fn the_go_plugin_adds_checks_and_deletes_through_our_daemon() {
    let lan = Lan::new();
    let (server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &["--dhcp-option=6,192.0.2.53"]), lan.daemon(&[]));
    let call = lan.pod("web", json!({"useDNS": true})).1.path(&[&go_plugins_dir()]);
    let result = call.add();
    assert_eq!(call.clone().plugin("dhcp").add()["dns"], json!({"nameservers": ["192.0.2.53"]}));
    call.clone().with("prevResult", result.clone()).must("CHECK");
    call.del();
    server.wait_for_release(&address(&result));
    call.del();

    let error = call.with("ipam", json!({"type": "dhcp", "request": [{"option": "mtu"}]})).must_fail("ADD");
    assert!(error.msg.contains("ipam.request[0].option \"mtu\" is unknown"), "{error:?}");
}

#[test]
fn our_plugin_serves_every_verb_through_the_go_daemon() {
    let lan = Lan::new();
    let (_server, daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.go_daemon());
    let (pod, call) = lan.pod("web", json!({"suppress": ["gateway"]}));
    let call = call.with("cniVersion", "1.1.0");
    let result = call.add();
    assert_eq!((pod.addresses("net1").len(), result.get("routes")), (1, None));
    for verb in ["CHECK", "STATUS", "GC"] {
        call.clone().with("prevResult", result.clone()).must(verb);
    }
    call.del();
    daemon.wait_for_log("releasing lease");

    let error = call.clone().plugin("dhcp").must_fail("ADD");
    assert!(error.code == 999 && error.msg.contains("net1"), "{error:?}");
    let error = call.with("ipam", json!({"type": "dhcp", "clientID": "pod-uid"})).must_fail("ADD");
    assert!(error.code == 2 && error.msg.starts_with("ipam.clientID needs Braid's DHCP daemon"), "{error:?}");
}

/// Runs Go's own runtime library, which caches the result under /var/lib/cni.
pub fn cnitool(verb: &str, pod: &Sandbox, config: &Value, plugins: &Path) -> Value {
    let list = json!({"cniVersion": "1.0.0", "name": "lan", "plugins": [config]});
    pod.host.write("/etc/cni/net.d/lan.conflist", list.to_string());
    let mut command = pod.host.command(tool("cnitool"));
    command.args([verb, "lan", &pod.netns()]).env("CNI_PATH", plugins).env("CNI_IFNAME", "net1");
    command.env("CNI_ARGS", format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME={}", pod.name));
    serde_json::from_str(&try_run(&mut command, "").unwrap()).unwrap_or_default()
}

fn renewals_go_on_after_an_upgrade_from_the_go_daemon(software: Software) {
    let lan = Lan::new();
    let (server, mut go_daemon) = (Server::start(software, &lan.far, OFTEN_RENEWED), lan.go_daemon());
    // The Go daemon ignores `clientID`, so its leases are under the usual id all the same.
    let config =
        network(json!({"provide": [{"option": "host-name", "fromArg": "K8S_POD_NAME"}], "clientID": "pod-name"}));
    let pods = ["multus", "runtime", "dead", "flushed"].map(|name| lan.host.sandbox(name));
    let leased = pods.each_ref().map(|pod| {
        let leased = address(&cnitool("add", pod, &config, &go_plugins_dir()));
        lan.host.sh("cd /var/lib/cni; [ -d multus ] || { mkdir multus; mv results multus; }");
        leased
    });
    let before = server.lease(&leased[0]);
    go_daemon.kill();
    pods[2].destroy();
    pods[3].sh("ip address flush dev net1");

    let daemon = lan.daemon(&["-timeout=100s"]);
    assert_eq!(lan.records().len(), 2);
    wait_until("both leases to be renewed", || daemon.log().matches("the lease is extended").count() >= 4);
    server.wait_for_extension(&leased[0]);
    let after = server.lease(&leased[0]);
    assert_eq!((after.client_id, after.host_name.as_str(), lan.sent("discover")), (before.client_id, "multus", 0));
    assert_eq!(pods[0].addresses("net1"), [format!("{}/24", leased[0])]);
    cnitool("del", &pods[1], &config, braid_dir());
    server.wait_for_release(&leased[1]);
}

#[test]
fn an_adopted_address_is_kept_while_the_server_is_silent_and_regained_if_it_has_forgotten() {
    let lan = Lan::new();
    let (mut server, mut go_daemon) = (Server::start(Software::Kea, &lan.far, LONG_LEASE), lan.go_daemon());
    let pod = lan.host.sandbox("web");
    let leased = address(&cnitool("add", &pod, &network(json!({})), &go_plugins_dir()));
    go_daemon.kill();
    server.process.terminate();
    lan.host.sh("rm /var/lib/kea/*");

    // A daemon for other networks leaves this one alone.
    assert!(lan.daemon(&["-socketpath=/run/other.sock"]).wait_for_log("serving").contains("leases=0"));
    let _daemon = lan.daemon(&["-timeout=1s", "-resendmax=2s"]);
    wait_until("INIT-REBOOT to give up", || lan.sent("discover") > 0);
    assert_eq!((lan.leases("unconfirmed"), lan.metric("leases_near_expiry")), (1, 1));
    let server = Server::start(Software::Kea, &lan.far, LONG_LEASE);
    server.lease(&leased);
    wait_until("the confirmation", || lan.leases("bound") == 1);
    assert_eq!(pod.addresses("net1"), [format!("{leased}/24")]);
}
