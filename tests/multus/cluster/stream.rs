//! Pods come and go on one node while its daemon is killed, stopped and upgraded, and while it reboots.
//!
//! The first thing that each container does is to note its own interfaces on the node's disk, so no start goes unseen.

use std::sync::atomic::{AtomicBool, Ordering};

use braid_testkit::{Cluster, RELEASE};
use serde_json::{Value, json};

use super::{apply_all, delete_pods_without_trace, macvlan, values};

const NAMESPACE: &str = "stream";
const NODE: &str = "node1";
const STARTS: &str = "/var/log/stream";
/// Far more than the faults take.
const MAX_ROUNDS: usize = 1000;

/// A pod whose name starts with `asking` wants two extra networks, and any other wants none.
fn manifest(name: &str) -> Value {
    let networks = if name.starts_with("asking") { "pooled,local" } else { "" };
    let mut pod = Cluster::pod_manifest(NAMESPACE, name, NODE, networks);
    let script = "echo $HOSTNAME $(ip -o -4 address show scope global | awk '{print $2}') >>/starts/all
        trap exit TERM; sleep 2147483647 & wait";
    // Kubernetes would take `$(` for the start of a variable's name.
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script.replace("$(", "$$(")]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "starts", "mountPath": "/starts"}]);
    pod["spec"]["volumes"] = json!([{"name": "starts", "hostPath": {"path": STARTS, "type": "DirectoryOrCreate"}}]);
    pod
}

/// Each start of a container so far, as its pod and its interfaces.
fn starts(cluster: &Cluster) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(cluster.node_path(NODE, STARTS).join("all")).unwrap_or_default();
    let split = |line: &str| line.split_once(' ').map_or((line.into(), String::new()), |(a, b)| (a.into(), b.into()));
    text.lines().map(split).collect()
}

fn count_starts(cluster: &Cluster, name: &str) -> usize {
    starts(cluster).iter().filter(|(pod, _)| pod == name).count()
}

fn wait_started(cluster: &Cluster, name: &str) {
    cluster.wait(&format!("pod {name} to start"), || (count_starts(cluster, name) > 0).then_some(()));
}

/// Creates a plain pod and an asking one, and waits for the plain one.
fn create_pair(cluster: &Cluster, suffix: impl std::fmt::Display) {
    apply_all(cluster, ["asking", "plain"].map(|kind| manifest(&format!("{kind}-{suffix}"))));
    wait_started(cluster, &format!("plain-{suffix}"));
}

/// Ends the stream when the faults are over, even if one of them failed the test.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// No pod runs short of a network, plain pods keep starting, and nothing leaks.
pub fn under_faults(cluster: &Cluster) {
    cluster.create_namespace(NAMESPACE);
    cluster.create_network(NAMESPACE, "pooled", &macvlan(&json!({"type": "whereabouts", "range": "10.2.1.0/24"})));
    cluster.create_network(NAMESPACE, "local", &macvlan(&json!({"type": "host-local", "subnet": "10.2.2.0/24"})));
    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in (1..MAX_ROUNDS).take_while(|_| !stopped.load(Ordering::Relaxed)) {
                create_pair(cluster, round);
                let [asking, plain] = ["asking", "plain"].map(|kind| format!("{kind}-{}", round - 1));
                cluster.kubectl(&[
                    "delete",
                    "pod",
                    "-n",
                    NAMESPACE,
                    &asking,
                    &plain,
                    "--wait=false",
                    "--ignore-not-found",
                ]);
            }
        });
        let _stop = Stop(&stopped);
        wait_started(cluster, "plain-1");
        kill(cluster);
        stop(cluster);
        upgrade(cluster);
        reboot(cluster);
    });
    delete_pods_without_trace(cluster, NAMESPACE);
    for (pod, interfaces) in starts(cluster) {
        assert_eq!(interfaces, if pod.starts_with("asking") { "eth0 net1 net2" } else { "eth0" }, "{pod}");
    }
}

fn kill(cluster: &Cluster) {
    let daemon = cluster.daemon_pod(RELEASE, NODE).object().unwrap();
    let container = daemon["status"]["containerStatuses"][0]["containerID"].as_str().unwrap();
    let container = container.trim_start_matches("containerd://");
    cluster.on_node(NODE, &format!("ctr -n k8s.io tasks kill --signal KILL {container}"));
    create_pair(cluster, "killed");
    wait_started(cluster, "asking-killed");
}

fn stop(cluster: &Cluster) {
    cluster.kubectl(&["delete", "daemonset", "-n", "kube-system", RELEASE, "--cascade=foreground", "--timeout=300s"]);
    create_pair(cluster, "stopped");
    cluster.kubectl(&["delete", "pod", "-n", NAMESPACE, "asking-killed", "plain-killed", "--timeout=300s"]);
    assert_eq!(count_starts(cluster, "asking-stopped"), 0);
    cluster.install(&values());
    wait_started(cluster, "asking-stopped");
    let plain = cluster.pod(NAMESPACE, "plain-stopped");
    cluster.wait("the status that the shim left for later", || plain.network_status()[0]["default"].as_bool());
}

/// The new daemon serves one call at a time, which must not starve six pods that come at once.
fn upgrade(cluster: &Cluster) {
    let mut values = values();
    values["config"]["daemon_conf"] = json!({"connectionLimit": 1, "cniVersion": "0.4.0"});
    cluster.install(&values);
    let names = [1, 2, 3, 4, 5, 6].map(|n| format!("asking-limited-{n}"));
    apply_all(cluster, names.iter().map(|name| manifest(name)));
    names.iter().for_each(|name| wait_started(cluster, name));
}

fn reboot(cluster: &Cluster) {
    cluster.stop_node(NODE);
    cluster.start_node(NODE);
    create_pair(cluster, "rebooted");
    wait_started(cluster, "asking-rebooted");
    let again = |name: &&str| count_starts(cluster, name) > 1;
    cluster.wait("the pods from before to start again", || {
        ["asking-stopped", "plain-stopped"].iter().all(again).then_some(())
    });
}
