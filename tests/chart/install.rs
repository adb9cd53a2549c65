//! The chart on a new cluster. Between them, these tests run every command and flag that it can render.

use std::collections::BTreeSet;

use braid_testkit::{Cluster, NODES, RELEASE, items, text};
use serde_json::{Value, json};

use crate::project::{self, values};
use crate::render::{CONTROLLER, Rendered, everything, render};
use crate::workload::{self, Pair};

const PRIMARY: &str = "10-bridge.conflist";

/// Every key of `config.cni_conf`, each with a value that works on the local cluster.
fn every_key() -> Value {
    json!({
        "confDir": "/etc/cni/net.d", "binDir": "/opt/cni/bin", "multusAutoconfigDir": "/etc/cni/net.d",
        "kubeconfig": "/etc/cni/net.d/multus.d/multus.kubeconfig", "additionalBinDir": "/opt/more",
        "readinessIndicatorFile": "/etc/machine-id", "multusBinFile": "/usr/src/multus-cni/bin/multus",
        "multusCniConfDir": "/host/etc/cni/multus/net.d", "logFile": "/var/log/multus.log", "multusConfFile": "auto",
        "masterCniFilename": PRIMARY, "cniVersion": "1.0.0", "globalNamespaces": "shared", "logLevel": "debug",
        "namespaceIsolation": true, "overrideNetworkName": true, "renameConfFile": true, "skipConfigWatch": true,
        "skipMultusBinaryCopy": false, "logToStderr": true, "cleanupConfigOnExit": true,
    })
}

fn every_value(thick: bool) -> Value {
    let mode: &[&str] = if thick { &["hot-plug"] } else { &[] };
    let more = json!({
        "thickPlugin": {"enabled": thick},
        "manifests": {"configMap": thick},
        "config": {"cni_conf": every_key()},
        "logFormat": "json",
        "repair": {"enabled": false},
        "dhcpDaemonSet": {"extraArgs": ["-broadcast"]},
        "whereabouts": {
            "reconciler": {"unreachableNodeTimeout": "30m"},
            "upstreamNodes": !thick,
            "nodeSliceController": {"enabled": !thick},
            // With one on each node, the upgrade from thin to thick has no spare node for the controller's port.
            "controller": {"replicas": NODES.len()},
        },
    });
    everything(&values(mode, &more))
}

#[test]
fn the_cluster_tests_leave_out_no_key_and_no_flag() {
    let schema: Value = serde_json::from_str(&project::shell("cat charts/braid/values.schema.json")).unwrap();
    let keys = |map: &Value| map.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
    assert_eq!(keys(&every_key()), keys(&schema["properties"]["config"]["properties"]["cni_conf"]["properties"]));

    let all_values = [every_value(true), every_value(false), json!({}), json!({"nodeCleanup": true})];
    let rendered = all_values.map(|values| render(&values));
    let run: Vec<_> = rendered
        .iter()
        .flat_map(Rendered::containers)
        .flat_map(|container| items(&container["command"]).chain(items(&container["args"])))
        .filter_map(|word| text(word).split('=').next())
        .collect();
    let in_templates =
        project::shell(r#"grep -rhoE '(- -|, -|"--)[a-z-]+' charts/braid/templates | sed -E 's/^(- |, |")//'"#);
    assert!(in_templates.lines().count() > 10);
    for flag in in_templates.lines() {
        assert!(run.contains(&flag), "no cluster test runs {flag}");
    }
}

fn assert_namespaces_are_isolated(cluster: &Cluster, name: &str) {
    let pod = cluster.create_pod("default", name, "node1", "private/macvlan");
    pod.wait_for_event("namespace isolation");
    pod.delete();
}

fn assert_the_controller_assigns_node_slices(cluster: &Cluster) {
    let ipam = json!({"type": "whereabouts", "range": "10.64.0.0/24", "node_slice_size": "/27"});
    let network = json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": ipam});
    cluster.create_network("default", "sliced", &network);
    cluster.create_pod("default", "sliced", "node1", "sliced").wait_running();
    cluster.pod("default", "sliced").delete();
}

fn assert_no_call_was_forbidden(cluster: &Cluster) {
    let ours = "-lapp.kubernetes.io/part-of=braid";
    let logs = cluster.kubectl(&["logs", "-n", "kube-system", ours, "--tail=-1", "--all-containers"]);
    assert!(!logs.contains("forbidden"), "a call that the chart's RBAC does not allow:\n{logs}");
}

/// This also goes from thick back to thin. The primary's file is still renamed, so that key has to stay.
fn assert_multus_works_without_whereabouts_and_dhcp(cluster: &Cluster) {
    cluster.install(&json!({"thickPlugin": {"enabled": false}, "config": {"cni_conf": {"renameConfFile": true}}}));
    let workloads = cluster.kubectl(&["get", "daemonsets,deployments,cronjobs", "-n", "kube-system", "-oname"]);
    assert_eq!(workloads.trim(), format!("daemonset.apps/{RELEASE}\ndeployment.apps/{CONTROLLER}"));
    let ipam = json!({"type": "static", "addresses": [{"address": "192.168.50.9/24"}]});
    let network = json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": ipam});
    cluster.create_network("private", "fixed", &network);
    let pod = cluster.create_pod("default", "alone", "node1", "private/fixed");
    pod.wait_running().ping("net1", "192.168.50.1");
}

#[test]
fn every_value_works_in_both_modes_from_a_first_boot_on_tainted_nodes_without_a_primary() {
    let cluster = Cluster::start();
    cluster.import_braid();
    for node in NODES {
        cluster.on_node(node, &format!("mv /etc/cni/net.d/{PRIMARY} /root/"));
    }
    let taints = ["node-role.kubernetes.io/control-plane:NoSchedule", "node-role.kubernetes.io/etcd:NoExecute"];
    for (node, taint) in NODES.iter().zip(taints) {
        cluster.kubectl(&["taint", "node", node, taint]);
    }
    // A power cut leaves the DHCP daemon's socket behind.
    cluster.on_node("node1", "mkdir -p /run/cni; perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0); bind(S, pack_sockaddr_un(q(/run/cni/dhcp.sock))) or die'");
    cluster.kubectl(&["wait", "--for=condition=Ready=false", "--timeout=300s", "nodes", "--all"]);

    cluster.try_upgrade(&Cluster::chart(), &every_value(false), &[]).unwrap();
    for node in NODES {
        cluster.daemon_pod(RELEASE, node).wait_running();
    }
    cluster.reconcile("pass");
    for node in NODES {
        cluster.on_node(node, &format!("mv /root/{PRIMARY} /etc/cni/net.d/"));
    }
    cluster.wait_for_rollout();
    cluster.kubectl(&["taint", "node", "node2", &format!("{}-", taints[1])]);
    cluster.create_namespace("private");
    workload::create_network(&cluster, "private");
    workload::create_network(&cluster, "default");
    let thin = Pair::start(&cluster, "thin");
    assert_namespaces_are_isolated(&cluster, "trespasser-thin");
    assert_eq!(workload::restarted(&cluster), [""; 0]);
    workload::wait_for_controller_annotation(&cluster, "reason");
    assert_no_call_was_forbidden(&cluster);

    cluster.install(&every_value(true));
    workload::wait_for_controller_annotation(&cluster, "mirroring");
    assert_the_controller_assigns_node_slices(&cluster);
    let thick = Pair::start(&cluster, "thick");
    assert_namespaces_are_isolated(&cluster, "trespasser-thick");
    for node in NODES {
        cluster.on_node(node, "test -S /run/cni/dhcp.sock; test -s /var/log/multus.log; grep -q multus-shim /etc/cni/net.d/00-multus.conf*");
    }
    assert_eq!(workload::restarted(&cluster), [""; 0]);
    thin.delete();
    thick.delete();
    workload::wait_until_held(&cluster, 0);
    assert_no_call_was_forbidden(&cluster);
    crate::monitoring::assert_alerts_use_served_metrics(&cluster);
    assert_multus_works_without_whereabouts_and_dhcp(&cluster);
}

#[test]
fn each_installer_is_told_its_folder_on_the_node_unless_full_copies_are_asked_for() {
    for (thick, full_copies) in [(true, false), (false, false), (true, true), (false, true)] {
        let rendered = render(&everything(&json!({
            "thickPlugin": {"enabled": thick}, "dynamicNetworksController": {"enabled": thick},
            "cniplugins": {"fullCopies": full_copies},
            "config": {"cni_conf": {"binDir": "/opt/one/"}}, "whereabouts": {"cniConf": {"binDir": "/opt/two"}},
        })));
        let installs = |container: &&Value| items(&container["volumeMounts"]).any(|mount| mount["name"] == "cnibin");
        let variables = rendered.containers().filter(installs).flat_map(|container| items(&container["env"]));
        let mut told: Vec<_> =
            variables.filter(|each| each["name"] == "BRAID_NODE_BIN_DIR").map(|each| text(&each["value"])).collect();
        told.sort_unstable();
        assert_eq!(told, if full_copies { [""; 3] } else { ["/opt/one", "/opt/one", "/opt/two"] });
    }
}

#[test]
fn k3s_paths_work_in_thick_mode_and_outlast_an_upgrade_of_k3s() {
    let cluster = Cluster::start();
    let k3s = "/var/lib/rancher/k3s";
    for node in NODES {
        // As on k3s, the primary's plugins are absolute links into a folder that each upgrade replaces.
        cluster.on_node(
            node,
            &format!(
                "mkdir -p {k3s}/agent/etc/cni {k3s}/data/cni {k3s}/data/one
            mv /etc/cni/net.d {k3s}/agent/etc/cni/
            mv /opt/cni/bin {k3s}/data/one/
            ln -s {k3s}/data/one {k3s}/data/current
            ln -s {k3s}/data/current/bin/* {k3s}/data/cni/
            sed -i 's|/opt/cni/bin|{k3s}/data/cni|; s|/etc/cni/net.d|{k3s}/agent&|' /etc/containerd/config.toml"
            ),
        );
        cluster.stop_node(node);
        cluster.start_node(node);
    }
    cluster.import_braid();
    cluster.install(&values(&["k3s"], &json!({"cniplugins": {"skipcnis": "bridge,host-local"}})));
    workload::create_network(&cluster, "default");
    for node in NODES {
        cluster
            .on_node(node, &format!("cd {k3s}/data; mv one two; ln -sfn {k3s}/data/two current; test -L cni/bridge"));
        cluster.on_node(node, "test ! -e /opt/cni/bin/macvlan; test ! -e /etc/cni/net.d/00-multus.conf");
    }
    Pair::start(&cluster, "k3s").delete();
    workload::wait_until_held(&cluster, 0);
    assert_eq!(workload::primary_held(&cluster), 0);
}
