//! With real kubelets, the chart's agent and the chart's CronJob.

use braid_testkit::{BUSYBOX, Cluster, ClusterPod, NODES, SharedCluster};
use serde_json::{Value, json};

use crate::site::{RESERVATIONS, assert_mentions, text};

const AGENT: &str = "rke2-multus-rke2-whereabouts";
/// A stand-in for a runtime that loses the DEL: macvlan, with that verb left out.
const LOSSY: &str = "macvlan-without-del";

/// The cluster with a namespace that has the network `net`. A node with the label `no-agent` has no agent.
fn cluster(namespace: &str, plugin: &str, range: &str) -> SharedCluster {
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "no-agent", "operator": "DoesNotExist"}]}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
    let cluster = Cluster::exclusive(&json!({"rke2-whereabouts": {"enabled": true, "affinity": affinity}}));
    let script = r#"'#!/bin/sh' '[ "$CNI_COMMAND" = DEL ] || exec /opt/cni/bin/macvlan'"#;
    cluster.on_node(
        "node2",
        &format!("cd /opt/cni/bin; printf '%s\\n' {script} >lossy; chmod +x lossy; mv lossy {LOSSY}"),
    );
    cluster.create_namespace(namespace);
    let config = json!({"cniVersion": "1.0.0", "type": plugin, "master": "eth1", "ipam": {"type": "whereabouts", "range": range}});
    cluster.create_network(namespace, "net", &config);
    cluster
}

/// The reservations of a namespace's pods.
fn reservations(cluster: &Cluster, namespace: &str) -> Vec<Value> {
    let mut all = cluster.get(&[RESERVATIONS, "-n", "kube-system"])["items"].as_array().unwrap().clone();
    all.retain(|found| text(&found["spec"]["podref"]).starts_with(&format!("{namespace}/")));
    all
}

/// The names of the pods that have them, sorted.
fn holders(cluster: &Cluster, namespace: &str) -> String {
    let name = |found: &Value| text(&found["spec"]["podref"])[namespace.len() + 1..].to_owned();
    let mut names: Vec<_> = reservations(cluster, namespace).iter().map(name).collect();
    names.sort();
    names.join(" ")
}

fn force_delete(cluster: &Cluster, pod: &ClusterPod<'_>) {
    cluster.kubectl(&["delete", "pod", "-n", &pod.namespace, &pod.name, "--force", "--wait=false"]);
}

#[test]
fn the_job_frees_a_finished_pod_and_the_agent_what_was_deleted_with_or_without_it() {
    let cluster = cluster("leaks", LOSSY, "10.60.0.0/24");
    let mut job = Cluster::pod_manifest("leaks", "job", "node2", "net");
    job["spec"]["restartPolicy"] = "Never".into();
    job["spec"]["containers"][0]["command"] = json!(["sh", "-c", "until [ -e /done ]; do sleep 0.2; done"]);
    let mut slow = Cluster::pod_manifest("leaks", "slow", "node2", "net");
    slow["spec"]["initContainers"] = json!([{"name": "for-ever", "image": BUSYBOX}]);
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [job, slow]}));
    let [deleted, unmarked] = ["deleted", "unmarked"].map(|name| cluster.create_pod("leaks", name, "node2", "net"));
    let job = cluster.pod("leaks", "job");
    for pod in [&job, &deleted, &unmarked] {
        pod.wait_running();
    }
    cluster.wait("every address", || (holders(&cluster, "leaks") == "deleted job slow unmarked").then_some(()));
    cluster.kubectl(&["annotate", "pod", "-n", "leaks", "unmarked", "k8s.v1.cni.cncf.io/network-status-"]);

    let agent = cluster.daemon_pod(AGENT, "node2");
    cluster.kubectl(&["label", "node", "node2", "no-agent=yes"]);
    cluster.wait("the agent to go", || agent.object().is_none().then_some(()));
    cluster.wait("the pod to finish", || {
        let _ = job.try_exec("touch /done"); // it fails once the container has ended
        (job.object()?["status"]["phase"] == "Succeeded").then_some(())
    });
    deleted.delete();
    assert_eq!(holders(&cluster, "leaks"), "deleted job slow unmarked");
    assert_mentions(
        &cluster.reconcile("finished"),
        &["its pod has finished", "its sandbox may still run", "1 released"],
    );
    assert_eq!(holders(&cluster, "leaks"), "deleted slow unmarked");

    cluster.kubectl(&["label", "node", "node2", "no-agent-"]);
    deleted.wait_for_event("IPAddressGarbageCollected");
    assert_eq!(holders(&cluster, "leaks"), "slow unmarked");
    // A pod runs on when its namespace loses its name. The sweep that frees `unmarked` comes after that.
    let slow =
        reservations(&cluster, "leaks").into_iter().find(|found| found["spec"]["podref"] == "leaks/slow").unwrap();
    let owner: Value = serde_json::from_str(&text(&slow["metadata"]["annotations"]["whereabouts.braid/v1"])).unwrap();
    cluster.on_node("node2", &format!("ip netns delete $(basename {})", owner["sandbox"]["netns"]));
    unmarked.delete();
    unmarked.wait_for_event("IPAddressGarbageCollected");
    assert_eq!(holders(&cluster, "leaks"), "slow");
    let slow = cluster.pod("leaks", "slow");
    slow.delete();
    slow.wait_for_event("IPAddressGarbageCollected");
}

/// The nodes share the host's kernel, so the new boot ID is a stand-in: the old one is changed in the records.
#[test]
fn the_agent_frees_a_pod_that_was_lost_in_a_reboot() {
    let cluster = cluster("reboot", LOSSY, "10.61.0.0/24");
    let pod = cluster.create_pod("reboot", "lost", "node2", "net");
    pod.wait_running();
    cluster.stop_node("node2");
    force_delete(&cluster, &pod);
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for record in std::fs::read_dir(cluster.node_path("node2", "/var/lib/cni/whereabouts/records")).unwrap() {
        let path = record.unwrap().path();
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(boot.trim(), "earlier")).unwrap();
    }
    assert_eq!(holders(&cluster, "reboot"), "lost");
    cluster.start_node("node2");
    pod.wait_for_event("IPAddressGarbageCollected");
    assert_eq!(holders(&cluster, "reboot"), "");
}

#[test]
fn a_stateful_pod_waits_for_its_cut_off_predecessor_until_the_node_is_declared_dead() {
    let cluster = cluster("cut", "macvlan", "192.168.50.77-192.168.50.77/24");
    let allow_only =
        |allowed| NODES.map(|node| cluster.kubectl(&[if node == allowed { "uncordon" } else { "cordon" }, node]));
    let mut template = Cluster::pod_manifest("cut", "", "", "net");
    template["metadata"]["labels"] = json!({"app": "db"});
    allow_only("node2");
    cluster
        .apply(&json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"namespace": "cut", "name": "db"},
        "spec": {"selector": {"matchLabels": {"app": "db"}}, "template": template}}));
    let pod = cluster.pod("cut", "db-0");
    pod.wait_running();
    let first = reservations(&cluster, "cut");
    let sandbox = text(&first[0]["spec"]["containerid"]);

    allow_only("node1");
    cluster.cut_node("node2");
    force_delete(&cluster, &pod);
    let event = pod.wait_for_event("192.168.50.77 is held by pod cut/db-0 on node node2");
    assert_mentions(&event, &["kubectl braid who 192.168.50."]);
    assert_mentions(&cluster.reconcile("cut-off"), &["keeping 192.168.50.77", "0 released"]);
    assert_eq!(reservations(&cluster, "cut"), first);
    cluster.on_fabric("busybox ping -c1 -W20 192.168.50.77");

    // Not NoExecute, which would also evict the other tests' pods.
    cluster.kubectl(&["taint", "node", "node2", "node.kubernetes.io/out-of-service=nodeshutdown:NoSchedule"]);
    assert_mentions(&cluster.reconcile("dead"), &["released 192.168.50.77", "node2 is out of service"]);
    assert_eq!(pod.wait_running().addresses("net1")[0].to_string(), "192.168.50.77/24");
    let second = reservations(&cluster, "cut");

    cluster.kubectl(&["taint", "node", "node2", "node.kubernetes.io/out-of-service-"]);
    cluster.kubectl(&["uncordon", "node2"]);
    cluster.join_node("node2");
    let recorded = format!("grep -rq {sandbox} /var/lib/cni/whereabouts/records");
    cluster.wait("the late DEL", || cluster.try_on_node("node2", &recorded).err());
    assert_eq!(reservations(&cluster, "cut"), second);
}
