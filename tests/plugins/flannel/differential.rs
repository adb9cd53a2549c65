//! The same configs and subnet files through upstream's `flannel` and ours.
//!
//! Neither Debian 12 nor conda-forge packages upstream's. `fixtures/flannel.jsonl` has what its release 1.9.1-flannel1
//! saved, and gave to its delegate, for each case. A stand-in replays that, unless `BRAID_GO_FLANNEL` names the real one.

use braid_testkit::{Cni, Sandbox, go_plugins_dir};
use serde_json::{Value, json};

use super::{DATA, DUAL_STACK, SUBNET_FILE, flannel, node_with, saved, traces};
use crate::differential::{GO_IS_RECENT, comparable};
use crate::rig::{Node, merged};
use crate::snapshot::Snapshot;

/// Upstream's steps, but for making the delegate's config.
const STAND_IN: &str = r#"#!/bin/sh -e
cat >/dev/null
saved=/var/lib/cni/flannel/$CNI_CONTAINERID
if [ $CNI_COMMAND = ADD ]; then install -D -m 600 /run/recorded.json $saved; fi
if [ $CNI_COMMAND = DEL ]; then trap 'rm $saved' EXIT; fi
$CNI_PATH/$(cat /run/recorded-type) <$saved
"#;

/// Upstream's plugin over the Go delegates. `recorded` is what it saves for `config`.
fn upstream(pod: &Sandbox, config: &Value, recorded: &Value) -> Cni {
    let call = Cni::new(pod, config).path(&[&go_plugins_dir()]);
    if let Some(real) = std::env::var_os("BRAID_GO_FLANNEL") {
        return call.plugin(real);
    }
    pod.host.write("/run/recorded.json", recorded.to_string());
    pod.host.write("/run/recorded-type", recorded["type"].as_str().unwrap());
    pod.host.write("/run/stand-in/flannel", STAND_IN);
    call.plugin("/run/stand-in/flannel")
}

fn cases() -> impl Iterator<Item = Value> {
    include_str!("../fixtures/flannel.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

/// The case of flannel's own manifest on a dual-stack node, under another network name.
fn upstream_adds(pod: &Sandbox, network: &str, ifname: &str) -> Cni {
    let case = cases().find(|case| case["subnetFile"] == DUAL_STACK).unwrap();
    let [config, recorded] = ["config", "saved"].map(|key| merged(case[key].clone(), json!({"name": network})));
    let call = upstream(pod, &config, &recorded).ifname(ifname);
    call.add();
    Cni::new(pod, &config).ifname(ifname)
}

#[test]
fn both_save_the_same_config_make_the_same_pod_and_delete_the_others() {
    assert_eq!(cases().count(), 8);
    for case in cases() {
        let (config, what) = (&case["config"], case.to_string());
        let nodes = [(); 2].map(|()| node_with(case["subnetFile"].as_str().unwrap()));
        let [go, ours] = nodes.each_ref().map(|node| node.pod("pod"));
        let go_result = upstream(&go, config, &case["saved"]).add();
        assert_eq!(comparable(&Cni::new(&ours, config).add()), comparable(&go_result), "the result of {what}");
        assert_eq!(saved(&go.host, "pod"), case["saved"], "the fixture is not what upstream saves");
        assert_eq!(saved(&ours.host, "pod"), merged(case["saved"].clone(), json!({"braidInterface": "net1"})));
        let unlike: &[&str] = if *GO_IS_RECENT { &[DATA] } else { &[DATA, "txqlen"] };
        let state = |pod| Snapshot::of_all(pod).without(unlike);
        state(&ours).assert_same(&state(&go), &format!("after ADD of {what}"));

        let on_go = Cni::new(&go, config).with("prevResult", go_result);
        if config["cniVersion"].as_str() >= Some("0.4.0") {
            on_go.must("CHECK");
        }
        for node in &nodes {
            node.host.sh(&format!("rm {SUBNET_FILE}"));
        }
        on_go.del();
        upstream(&ours, config, &case["saved"]).del();
        state(&go).assert_same(&state(&ours), &format!("after DEL of {what}"));
        assert_eq!((traces(&nodes[0]), go.links(), ours.links()), (vec![], vec![], vec![]), "{what}");
        assert_eq!(ours.host.files(DATA), [""; 0], "{what}");
    }
}

#[test]
fn a_pod_of_upstreams_keeps_its_record_through_another_attachment() {
    let node = node_with(DUAL_STACK);
    let pod = node.pod("pod");
    let first = upstream_adds(&pod, "cbr0", "eth0");
    let before = (traces(&node), saved(&node.host, "pod"));
    let second = Cni::new(&pod, &super::second_network(&node));
    second.add();
    assert_eq!(node.host.files(DATA), ["pod", "pod@"]);
    second.del();
    second.del();
    assert_eq!((traces(&node), saved(&node.host, "pod")), before);
    first.del();
    assert_eq!((traces(&node), pod.links()), (vec![], vec![]));
}

#[test]
fn del_frees_a_pod_whose_record_upstream_lost_or_whose_network_was_renamed() {
    let is_clean = |node: &Node, pod: &Sandbox| assert_eq!((traces(node), pod.links()), (vec![], vec![]));
    let node = node_with(DUAL_STACK);
    let pod = node.pod("pod");
    for damage in ["rm", "truncate -s 0", "truncate -s 40"] {
        let call = upstream_adds(&pod, "cbr0", "eth0");
        node.host.sh(&format!("{damage} {DATA}/pod; mv {SUBNET_FILE} /run/aside"));
        call.del();
        is_clean(&node, &pod);
        node.host.sh(&format!("mv /run/aside {SUBNET_FILE}"));
    }
    upstream_adds(&pod, "old-name", "eth0").with("name", "new-name").del();
    is_clean(&node, &pod);
}

#[test]
fn gc_frees_a_lost_pod_of_upstreams_and_keeps_a_live_one() {
    let node = node_with(DUAL_STACK);
    upstream_adds(&node.pod("live"), "net", "net1");
    let (before, lost) = (traces(&node), node.pod("lost"));
    upstream_adds(&lost, "net", "net1");
    lost.destroy();
    crate::rig::run_gc(&node.host, &flannel(json!({})), &["live"]);
    assert_eq!(traces(&node), before);
}
