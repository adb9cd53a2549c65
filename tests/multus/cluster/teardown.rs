//! DELs that fail, under the real containerd.

use braid_testkit::Cluster;
use serde_json::json;

use super::macvlan;

const NODE: &str = "node2";

/// A stand-in that holds one file for each sandbox, and refuses to let go while its folder has the file `refuse`.
const HOLDER: &str = r#"#!/bin/sh
dir=/run/$(basename "$0")
if [ "$CNI_COMMAND" = ADD ]; then
    touch "$dir/held/$CNI_CONTAINERID" && echo "{}"
elif [ -e "$dir/refuse" ]; then
    echo "{\"code\": 999, \"msg\": \"the switch was not found\"}" && exit 1
else
    rm -f "$dir/held/$CNI_CONTAINERID"
fi"#;

/// Installs the stand-in as a plugin and a network called `name`.
fn install_holder(cluster: &Cluster, namespace: &str, name: &str) {
    let plugin = format!("/opt/cni/bin/{name}");
    let script = format!("mkdir -p /run/{name}/held; touch /run/{name}/refuse; printf %s '{HOLDER}' >{plugin}");
    cluster.on_node(NODE, &format!("{script}; chmod +x {plugin}"));
    cluster.create_network(namespace, name, &json!({"cniVersion": "0.3.1", "type": name}));
}

fn allow_del_and_wait(cluster: &Cluster, name: &str) {
    let held = || cluster.on_node(NODE, &format!("ls /run/{name}/held"));
    assert_ne!(held(), "");
    cluster.on_node(NODE, &format!("rm /run/{name}/refuse"));
    cluster.wait("the stand-in's DEL", || held().is_empty().then_some(()));
}

pub fn a_failed_add_is_cleaned_up_although_its_del_failed(cluster: &Cluster, namespace: &str) {
    install_holder(cluster, namespace, "forgotten");
    let mut orphan = macvlan(&json!({}));
    orphan["master"] = "nosuch0".into();
    cluster.create_network(namespace, "orphan", &orphan);
    cluster.create_pod(namespace, "forgotten", NODE, "forgotten,orphan").wait_for_event("FailedCreatePodSandBox");
    cluster.kubectl(&["delete", "pod", "-n", namespace, "forgotten", "--wait=false"]);
    allow_del_and_wait(cluster, "forgotten");
}

pub fn a_del_that_says_not_found_is_repeated(cluster: &Cluster, namespace: &str) {
    install_holder(cluster, namespace, "stubborn");
    let pod = cluster.create_pod(namespace, "stubborn", NODE, "stubborn");
    pod.wait_running();
    cluster.kubectl(&["delete", "pod", "-n", namespace, "stubborn", "--wait=false"]);
    pod.wait_for_event("FailedKillPod");
    allow_del_and_wait(cluster, "stubborn");
}
