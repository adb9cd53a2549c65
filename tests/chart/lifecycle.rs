//! A release that is interrupted, replaced and removed under running pods, installed from the release files alone.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use braid_testkit::{Cluster, NODES, RELEASE};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::project::{VERSION, shell, values};
use crate::workload::{self, Pair};

fn upgrade(cluster: &Cluster, chart: &Path, values: &Value) {
    cluster.try_upgrade(chart, values, &[]).unwrap();
    cluster.wait_for_rollout();
}

/// The upgrade names an image that does not exist, so Helm is still waiting whenever it is killed.
fn kill_helm_in_mid_upgrade(cluster: &Cluster, chart: &Path) {
    let absent = "--set=whereabouts.enabled=true,whereabouts.image.tag=absent,whereabouts.image.pullPolicy=Never";
    let mut helm = cluster.fabric_command(&["helm", "upgrade", "-n", "kube-system", "--wait", absent, RELEASE]);
    let mut helm = helm.arg(chart).stderr(Stdio::null()).process_group(0).spawn().unwrap();
    cluster.wait("the upgrade to reach a node", || {
        cluster.kubectl(&["get", "pods", "-n", "kube-system", "-o", "json"]).contains(":absent").then_some(())
    });
    killpg(Pid::from_raw(helm.id().cast_signed()), Signal::SIGKILL).unwrap();
    helm.wait().unwrap();
    assert!(cluster.helm(&["status", RELEASE]).contains("STATUS: pending-upgrade"));
}

fn plain_pods_come_and_go(cluster: &Cluster, name: &str) {
    let held = workload::primary_held(cluster);
    let pod = cluster.create_pod("default", name, "node1", "");
    pod.wait_running().ping("eth0", "10.10.0.12");
    pod.delete();
    assert_eq!(workload::primary_held(cluster), held);
}

fn wait_for_no_system_pods(cluster: &Cluster) {
    cluster.wait("the release's pods to go", || {
        cluster.kubectl(&["get", "pods", "-n", "kube-system", "-oname"]).is_empty().then_some(())
    });
}

#[test]
fn pods_outlive_a_killed_helm_mixed_versions_and_an_uninstall_and_the_cleanup_leaves_only_the_primary() {
    let cluster = Cluster::start();
    let dist = cluster.scratch();
    crate::dist::make_dist(&dist, &braid_testkit::built(), "");
    for node in NODES {
        std::fs::copy(dist.join("braid-images.tar"), cluster.node_path(node, "/root/images.tar")).unwrap();
        cluster.on_node(node, "ctr -n k8s.io images import /root/images.tar");
    }
    let chart = dist.join(format!("braid-{VERSION}.tgz"));
    let usual = values(&["whereabouts"], &json!({}));
    upgrade(&cluster, &chart, &usual);
    workload::create_network(&cluster, "default");
    let kept = Pair::start(&cluster, "kept").keep_pinging();
    let doomed = Pair::start(&cluster, "doomed");

    kill_helm_in_mid_upgrade(&cluster, &chart);
    cluster.helm(&["rollback", RELEASE]);

    // Servers in a half-finished RKE2 upgrade apply their own chart versions in turn.
    shell(&format!("helm package charts/braid --version 99.0.0 --app-version 99.0.0 -d {}", dist.display()));
    let image = json!({"image": {"tag": VERSION}});
    let same_images =
        values(&["whereabouts"], &json!({"thickPlugin": image, "cniplugins": image, "whereabouts": image}));
    upgrade(&cluster, &dist.join("braid-99.0.0.tgz"), &same_images);
    for daemon in [RELEASE, "rke2-multus-rke2-whereabouts"] {
        let logs = cluster.daemon_pod(daemon, "node1").logs();
        assert!(logs.lines().any(|line| line.contains("99.0.0") && line.contains(VERSION)), "{logs}");
    }
    upgrade(&cluster, &chart, &usual);
    kept.assert_undisturbed();

    workload::wait_until_held(&cluster, 4);
    cluster.helm(&["uninstall", RELEASE]);
    wait_for_no_system_pods(&cluster);
    assert_eq!(workload::held(&cluster), (4, 4));
    plain_pods_come_and_go(&cluster, "uninstalled");
    doomed.delete();
    assert_eq!(workload::primary_held(&cluster), 2);

    upgrade(&cluster, &chart, &usual);
    workload::wait_until_held(&cluster, 2);
    kept.assert_undisturbed();
    kept.delete();
    workload::wait_until_held(&cluster, 0);

    // A stand-in for the link that `nodeAccess` leaves when a pod's DEL never comes.
    cluster.on_node("node1", "ip link add link eth1 name braid-left group 0x62726169 type macvlan");
    upgrade(&cluster, &chart, &values(&["whereabouts"], &json!({"nodeCleanup": true})));
    assert!(!cluster.on_node("node1", "ip -brief link").contains("braid-left"));
    cluster.helm(&["uninstall", RELEASE]);
    wait_for_no_system_pods(&cluster);
    for node in NODES {
        let left =
            cluster.on_node(node, "echo $(ls -A /etc/cni/net.d) $(ls /opt/cni/bin) $(ls -A /opt/cni/bin/.braid)");
        assert_eq!(left.trim(), format!("10-bridge.conflist{}", " bridge host-local loopback portmap".repeat(2)));
    }
    plain_pods_come_and_go(&cluster, "cleaned");
    assert_eq!((workload::held(&cluster), workload::primary_held(&cluster)), ((0, 0), 0));
}
