//! The primary CNI, and the runtime's config that follows from it.
//!
//! Calico, Cilium and Flannel themselves are not run: stand-ins get configs of their shape and answer as they do.

use std::os::unix::fs::PermissionsExt;

use braid_testkit::{Daemon, wait_until};
use serde_json::{Value, json};

use crate::node::{CONF, Node, PRIMARY};

struct Primary {
    file: &'static str,
    name: &'static str,
    /// The first plugin, and those after it.
    plugin: Value,
    chained: &'static [&'static str],
    /// A jq filter that must hold of what the first plugin is given.
    insists: &'static str,
    result: Value,
    status: Value,
}

fn primaries() -> [Primary; 4] {
    let calico = |ipam: Value| {
        json!({"type": "calico", "log_level": "info", "datastore_type": "kubernetes", "nodename": "node", "mtu": 1450,
            "ipam": ipam, "policy": {"type": "k8s"}, "kubernetes": {"kubeconfig": "/etc/cni/net.d/calico-kubeconfig"}})
    };
    let pair = json!([{"name": "veth0", "mac": "02:00:00:00:00:01"},
        {"name": "eth0", "mac": "02:00:00:00:00:02", "sandbox": "/proc/1/ns/net"}]);
    let routed = json!({"interfaces": pair, "ips": [{"address": "10.42.0.5/24", "gateway": "10.42.0.1", "interface": 1}],
        "routes": [{"dst": "10.42.0.0/16"}, {"dst": "0.0.0.0/0", "gw": "10.42.0.1"}]});
    let entry = json!({"interface": "eth0", "ips": ["10.42.0.5"], "mac": "02:00:00:00:00:02", "default": true, "dns": {},
        "gateway": ["10.42.0.1"]});
    let calico_needs = ".kubernetes.kubeconfig and .ipam.type and .nodename";
    [
        Primary {
            file: "10-canal.conflist",
            name: "k8s-pod-network",
            plugin: calico(json!({"type": "host-local", "ranges": [[{"subnet": "usePodCidr"}]]})),
            chained: &["portmap", "bandwidth"],
            insists: calico_needs,
            result: json!({"interfaces": [{"name": "cali0"}], "ips": [{"address": "10.42.0.5/32"}]}),
            status: json!({"ips": ["10.42.0.5"], "default": true, "dns": {}}),
        },
        Primary {
            file: "10-calico.conflist",
            name: "k8s-pod-network",
            plugin: calico(json!({"type": "calico-ipam", "assign_ipv4": "true"})),
            chained: &["bandwidth", "portmap"],
            insists: calico_needs,
            result: json!({"interfaces": pair, "ips": [{"address": "10.42.0.5/32"}]}),
            status: json!({"interface": "eth0", "ips": ["10.42.0.5"], "mac": "02:00:00:00:00:02", "default": true, "dns": {}}),
        },
        Primary {
            file: "05-cilium.conflist",
            name: "portmap",
            plugin: json!({"type": "cilium-cni", "enable-debug": false, "log-file": "/var/run/cilium/cilium-cni.log"}),
            chained: &["portmap"],
            insists: r#"env.CNI_COMMAND != "ADD" or .prevResult == null"#,
            result: routed.clone(),
            status: entry.clone(),
        },
        Primary {
            file: "10-flannel.conflist",
            name: "cbr0",
            plugin: json!({"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}}),
            chained: &["portmap", "bandwidth"],
            insists: ".delegate.isDefaultGateway",
            result: routed,
            status: entry,
        },
    ]
}

#[test]
fn stand_ins_for_rke2s_primaries_get_their_whole_config_and_give_the_right_status() {
    for Primary { file, name, plugin, chained, insists, result, mut status } in primaries() {
        let node = Node::new();
        let kind = plugin["type"].as_str().unwrap();
        let capability = |kind: &str| if kind == "portmap" { "portMappings" } else { "bandwidth" };
        let rest = chained.iter().map(|kind| json!({"type": kind, "capabilities": {capability(kind): true}}));
        let plugins: Vec<_> = [plugin.clone()].into_iter().chain(rest).collect();
        chained.iter().chain([&kind]).for_each(|kind| drop(node.stand_in(kind)));
        node.set_behaviour(&format!("{kind}.insists"), insists);
        node.set_behaviour(&format!("{kind}.result"), result);
        let config = json!({"name": name, "cniVersion": "0.3.1", "plugins": plugins});
        node.host.write(&format!("/etc/cni/net.d/{file}"), config.to_string());
        let _daemon = node.daemon(&json!({}));
        assert!(chained.iter().all(|kind| node.runtime_config()["capabilities"][capability(kind)] == true));

        let pod = node.pod("p", "");
        let ports = json!({"portMappings": [{"HostPort": 80, "ContainerPort": 8080, "Protocol": "tcp", "HostIP": ""}]});
        pod.cni.clone().with("runtimeConfig", ports).add();
        status["name"] = name.into();
        assert_eq!(pod.status(), json!([status]), "{file}");
        pod.cni.del();

        let mut whole = plugin.clone();
        (whole["name"], whole["cniVersion"]) = (name.into(), "0.3.1".into());
        for verb in ["ADD", "DEL"] {
            assert_eq!(node.call(kind, verb)["input"], whole, "{file} {verb}");
            let ports = &node.call("portmap", verb)["input"]["runtimeConfig"]["portMappings"];
            assert_eq!(*ports, json!([{"hostPort": 80, "containerPort": 8080, "protocol": "tcp"}]));
        }
    }
}

#[test]
fn the_daemon_waits_for_a_late_primary_follows_it_and_keeps_the_last_good_config() {
    let node = Node::new();
    node.host.sh(&format!("rm {PRIMARY}"));
    let mut daemon = Daemon::start(node.daemon_command(&json!({"overrideNetworkName": true, "cniVersion": "0.4.0"})));
    node.wait_unready("waiting for the primary CNI to write its config");
    assert_eq!((node.probe("/healthz").unwrap().0, node.host.read(CONF)), (200, None));

    let mut primary = node.bridge_primary();
    node.host.write(PRIMARY, primary.to_string());
    node.wait_for_metric("braid_multus_ready 1");
    let expected = json!({"cniVersion": "0.4.0", "name": "primary", "type": "multus-shim", "clusterNetwork": PRIMARY,
        "capabilities": {"io.kubernetes.cri.pod-annotations": true}, "overrideNetworkName": true});
    assert_eq!(node.runtime_config(), expected);
    assert_eq!(node.host.path(CONF).metadata().unwrap().permissions().mode() & 0o777, 0o600);

    node.host.write(PRIMARY, "");
    node.wait_unready("invalid JSON");
    node.host.sh(&format!("rm {PRIMARY}"));
    node.host.write("/etc/cni/net.d/87-leftover.conf", r#"{"name": "leftover", "type": "bridge"}"#);
    node.wait_unready(&format!("waiting for the primary CNI's config {PRIMARY}"));
    assert_eq!(node.runtime_config(), expected);
    assert_eq!(node.pod("p", "").cni.must_fail("ADD").code, 11);

    primary["plugins"][0]["capabilities"] = json!({"mac": true, "ips": false});
    node.host.write(PRIMARY, primary.to_string());
    let capabilities = json!({"mac": true, "io.kubernetes.cri.pod-annotations": true});
    wait_until("the new capability", || node.runtime_config()["capabilities"] == capabilities);
    assert!(daemon.exited().is_none());
}

#[test]
fn another_multus_config_is_never_the_primary_and_one_that_shadows_ours_is_reported() {
    let node = Node::new();
    let old = json!({"cniVersion": "1.0.0", "name": "old", "plugins": [{"type": "multus"}]}).to_string();
    for file in ["00-multus.conflist", "05-by-hand.conflist"] {
        node.host.write(&format!("/etc/cni/net.d/{file}"), &old);
    }
    let _daemon = node.daemon(&json!({}));
    assert_eq!(node.runtime_config()["clusterNetwork"], PRIMARY);
    assert_eq!(node.host.files("/etc/cni/net.d"), ["00-multus.conf", "05-by-hand.conflist", "10-primary.conflist"]);
    node.host.write("/etc/cni/net.d/00-early.conflist", &old);
    node.wait_unready("00-early.conflist sorts before the Multus config");
}

#[test]
fn ciliums_renaming_of_the_config_is_reported_by_the_settings_name_and_not_fought() {
    let node = Node::new();
    let daemon = node.daemon(&json!({}));
    node.host.sh(&format!("mv {CONF} {CONF}.cilium_bak"));
    node.wait_unready("cni.exclusive=false");
    daemon.wait_for_log("cni.exclusive=false");
    node.wait_for_metric("braid_multus_ready 0");
    assert_eq!(node.host.read(CONF), None);
    node.host.sh(&format!("rm {CONF}.cilium_bak"));
    node.wait_for_metric("braid_multus_ready 1");
    assert!(node.host.read(CONF).is_some());
}

#[test]
fn an_add_waits_for_the_readiness_file_behind_a_config_that_is_already_in_place() {
    let node = Node::new();
    let _daemon = Daemon::start(node.daemon_command(&json!({"readinessindicatorfile": "/run/primary-ready"})));
    node.wait_unready("/run/primary-ready does not exist yet");
    let pod = node.pod("p", "");
    let status = pod.cni.clone().with("cniVersion", "1.1.0");
    assert_eq!(status.must_fail("STATUS").code, 50);
    std::thread::scope(|scope| {
        let add = scope.spawn(|| pod.cni.add());
        node.wait_for_metric(r#"multus_server_request_total{handler="/healthz",code="200",method="post"} 2"#);
        node.pod("other", "").cni.del();
        assert!(!add.is_finished() && pod.sandbox.links().is_empty());
        node.host.write("/run/primary-ready", "");
    });
    status.must("STATUS");
}

#[test]
fn a_named_primary_can_be_renamed_out_of_the_runtimes_sight_and_run_at_a_forced_version() {
    let node = Node::new();
    let mut config = node.stand_in("chosen");
    config["name"] = "chosen".into();
    node.host.write("/etc/cni/net.d/20-chosen.conf", config.to_string());
    let keys = json!({"multusMasterCNI": "20-chosen.conf", "renameConfFile": true, "cniVersion": "0.3.1",
        "forceCNIVersion": true});
    node.daemon(&keys).terminate();
    let _daemon = node.daemon(&keys);
    assert_eq!(node.host.files("/etc/cni/net.d"), ["00-multus.conf", "10-primary.conflist", "20-chosen.conf.old"]);
    node.pod("p", "").cni.add();
    assert_eq!(node.call("chosen", "ADD")["input"]["cniVersion"], "0.3.1");
}

#[test]
fn an_operators_own_config_is_installed_with_what_the_shim_needs_to_act_alone() {
    let node = Node::new();
    node.network("main", &node.macvlan(1));
    let own = json!({"cniVersion": "1.0.0", "name": "own", "plugins": [
        {"type": "multus-shim", "clusterNetwork": "main", "multusNamespace": node.name}]});
    node.host.write("/run/01-own.conflist", own.to_string());
    let mut daemon =
        node.daemon(&json!({"multusConfigFile": "/run/01-own.conflist", "cniDir": "/var/lib/cni/elsewhere"}));
    let (served, alone) = (node.pod("served", ""), node.pod("alone", ""));
    served.cni.add();
    assert_eq!(served.status_summary(), "main@eth0");
    daemon.kill();
    alone.cni.add();
    served.cni.del();
    assert_eq!(node.leases(), ["main/192.168.1.3"]);
    assert_eq!(node.host.read(&format!("/var/lib/cni/elsewhere/{}", served.id)), None);
}
