//! Upgrades from upstream's chart and back. fixtures/rke2-multus stands in for that chart.

use std::collections::BTreeSet;
use std::path::PathBuf;

use braid_testkit::{Cluster, NODES, RELEASE, items};
use serde_json::{Value, json};

use crate::project::{self, VERSION};
use crate::render::{DHCP, WHEREABOUTS, everything};
use crate::workload::{self, Pair};

fn upstream() -> PathBuf {
    project::path("tests/chart/fixtures/rke2-multus")
}

fn crd(name: &str) -> String {
    std::fs::read_to_string(Cluster::chart().join(format!("files/crds/{name}.yaml"))).unwrap()
}

/// As upstream had it before v4.2.410: Helm deletes it with the release.
fn unprotected(crd: &str) -> String {
    crd.replace("  annotations:\n    helm.sh/resource-policy: keep\n", "")
}

fn crd_uids(cluster: &Cluster) -> Vec<Value> {
    items(&cluster.get(&["crd"])["items"]).map(|crd| crd["metadata"]["uid"].clone()).collect()
}

fn agent_may_take_leases(cluster: &Cluster) -> bool {
    let agent = "--as=system:serviceaccount:kube-system:rke2-multus-rke2-whereabouts";
    cluster.try_kubectl(&["auth", "can-i", "update", "leases", "-n", "kube-system", agent]).is_ok()
}

fn wait_for_config(cluster: &Cluster, plugin: &str) {
    let script =
        format!("cd /etc/cni/net.d; grep -q '\"{plugin}\"' \"$(ls | head -n1)\"; test -x /opt/cni/bin/whereabouts");
    for node in NODES {
        cluster.wait(&format!("{plugin} to come first on {node}"), || cluster.try_on_node(node, &script).ok());
    }
}

fn assert_kubectl_logs_reaches_each_daemon(cluster: &Cluster) {
    for daemon_set in [RELEASE, DHCP, WHEREABOUTS] {
        let target = format!("daemonset/{daemon_set}");
        let own = NODES.map(|node| cluster.daemon_pod(daemon_set, node).name);
        // These are all the pods that kubectl chooses from. Those of a deleted DaemonSet take a moment to go.
        cluster.wait(&format!("kubectl logs {target} to reach only its own pods"), || {
            let logs = cluster.try_kubectl(&["logs", "-n", "kube-system", &target, "--all-pods", "--tail=1"]).ok()?;
            let reached: BTreeSet<_> = logs.lines().filter_map(|line| line.split('/').nth(1)).collect();
            (reached == own.iter().map(String::as_str).collect()).then_some(())
        });
    }
}

fn prepare_for_rollback_as_documented(cluster: &Cluster) {
    cluster.install(&everything(&json!({"whereabouts": {"upstreamNodes": true}})));
    let script = project::documented_block("migration.md", "whereabouts\\.braid/reason");
    cluster.on_fabric(&script);
    for node in NODES {
        let filled = "curl -fsS http://127.0.0.1:9632/metrics | grep -x 'braid_whereabouts_unfilled_attachments 0'";
        cluster.wait(&format!("the pool entries of {node}"), || cluster.try_on_node(node, filled).ok());
    }
}

#[test]
fn pods_keep_their_addresses_through_an_upgrade_from_upstream_and_a_rollback() {
    let cluster = Cluster::start();
    cluster.import_braid();
    // The oldest layout: the release owns an unprotected NAD CRD, and no release owns the others.
    cluster.apply(&crd("ippools"));
    cluster.apply(&crd("overlappingrangeipreservations"));
    let old = json!({"tag": VERSION, "crds": [unprotected(&crd("network-attachment-definitions"))]});
    cluster.try_upgrade(&upstream(), &old, &[]).unwrap();
    cluster.wait_for_rollout();
    wait_for_config(&cluster, "multus");
    workload::create_network(&cluster, "default");
    let before = Pair::start(&cluster, "before").keep_pinging();
    let doomed = Pair::start(&cluster, "doomed");
    let crds = crd_uids(&cluster);

    cluster.install(&everything(&json!({})));
    wait_for_config(&cluster, "multus-shim");
    assert!(agent_may_take_leases(&cluster), "upstream's nodes need the lease until they have rolled");
    let deployments = cluster.kubectl(&["get", "deployments", "-n", "kube-system", "-o", "name"]);
    assert!(!deployments.contains("reconciler"), "upstream's reconciler frees live addresses");
    assert_kubectl_logs_reaches_each_daemon(&cluster);
    let between = Pair::start(&cluster, "between");
    doomed.delete();
    workload::wait_until_held(&cluster, 4);
    cluster.install(&everything(&json!({})));
    cluster.wait("the wider permissions to be withdrawn", || (!agent_may_take_leases(&cluster)).then_some(()));

    // These pods' addresses reach the pool only by way of the controller.
    workload::wait_for_controller_annotation(&cluster, "mirroring");
    let mirrored = Pair::start(&cluster, "mirrored");

    prepare_for_rollback_as_documented(&cluster);
    cluster.helm(&["rollback", RELEASE, "1"]);
    cluster.wait_for_rollout();
    wait_for_config(&cluster, "multus");
    let after = Pair::start(&cluster, "after");
    assert_eq!(workload::held(&cluster), (8, 8));
    for pair in [before, between, mirrored, after] {
        pair.assert_undisturbed();
        pair.delete();
    }
    assert_eq!((workload::held(&cluster), workload::primary_held(&cluster)), ((0, 0), 0));
    assert!(crds.iter().all(|uid| crd_uids(&cluster).contains(uid)));
}

#[test]
fn networks_outlive_a_takeover_from_each_crd_layout_a_failed_release_and_a_reinstall() {
    let cluster = Cluster::start();
    let names = ["network-attachment-definitions", "ippools", "overlappingrangeipreservations", "nodeslicepools"];
    let all = names.map(crd);
    let no_pods = json!({"manifests": {"daemonSet": false}, "whereabouts": {"controller": {"enabled": false}}});
    let install_upstream = |release: &str, crds: &[String]| {
        let file = cluster.scratch().join("values.json");
        std::fs::write(&file, json!({"workloads": false, "crds": crds}).to_string()).unwrap();
        cluster.helm(&["install", release, upstream().to_str().unwrap(), "-f", file.to_str().unwrap()]);
    };
    for layout in ["in the main release", "in rke2-multus-crd"] {
        if layout == "in the main release" {
            cluster.apply(&all[1..].join("---\n"));
            install_upstream(RELEASE, &[unprotected(&all[0])]);
        } else {
            cluster.kubectl(&["delete", "crd", "--all"]);
            install_upstream("rke2-multus-crd", &all);
            install_upstream(RELEASE, &[]);
        }
        workload::create_network(&cluster, "default");
        let crds = crd_uids(&cluster);

        cluster.install(&no_pods);
        // The API server refuses this name, so the release fails; RKE2 then uninstalls and installs it.
        let refused =
            project::values(&[], &json!({"manifests": {"daemonSet": false}, "serviceAccount": {"name": "No_Good"}}));
        cluster.try_upgrade(&Cluster::chart(), &refused, &[]).unwrap_err();
        assert!(cluster.helm(&["status", RELEASE]).contains("STATUS: failed"));
        cluster.helm(&["uninstall", RELEASE]);
        cluster.install(&no_pods);
        cluster.helm(&["uninstall", RELEASE]);

        assert_eq!(crd_uids(&cluster), crds, "{layout}");
        cluster.kubectl(&["get", "net-attach-def", "macvlan"]);
    }
}
