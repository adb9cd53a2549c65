//! Each fault that `doctor` knows.

use braid_testkit::{Cluster, RELEASE, text};
use serde_json::{Value, json};

use super::{LABEL, Lab, address, values};

const WHEREABOUTS: &str = "rke2-multus-rke2-whereabouts";

pub(super) fn host_local_on_two_nodes(lab: &Lab) {
    lab.macvlan("local", &json!({"type": "host-local", "subnet": "10.60.0.0/24"}));
    let older = lab.create_pod("default", "local", "node2", "local");
    let newer = lab.recreated_pod("local", "local");
    assert_eq!(address(&older), address(&newer));
    let [duplicate] = lab.wait_for_findings([("duplicate", "10.60.0.2 of network default/local is in use by pods")]);
    duplicate.advises("Change to whereabouts");
    lab.apply_remedy(
        &duplicate,
        &["s/host-local/whereabouts/", "s/subnet/range/", "s/10.60.0.0/10.60.0.100-10.60.0.199/"],
    );
    assert_eq!(address(&newer), "10.60.0.100");
    newer.ping("net1", address(&older));
    lab.wait_until_fixed(&[&duplicate]);
}

/// With its daemons there, a node would put these right before `doctor` saw them.
pub(super) fn while_the_daemons_are_away(lab: &Lab) {
    // A range of one address each, so that who gets what is certain.
    for (n, name) in ["first", "exposed", "leaky", "swept"].into_iter().enumerate() {
        lab.macvlan(name, &json!({"type": "whereabouts", "range": format!("10.7{n}.0.1-10.7{n}.0.1/24")}));
    }
    let pods = ["first", "leaky", "swept"].map(|name| lab.create_pod("default", name, "node1", name));
    let exposed = lab.recreated_pod("exposed", "exposed");
    pods.iter().chain([&exposed]).for_each(|pod| _ = pod.wait_running());

    // First only Whereabouts leaves, and the plugin allocates alone.
    let mut apart = values();
    apart["rke2-whereabouts"]["nodeSelector"] = json!({"kubernetes.io/hostname": "node2"});
    let agent = lab.daemon_pod(WHEREABOUTS, "node1");
    lab.try_upgrade(&Cluster::chart(), &apart, &[]).unwrap();
    lab.wait("the agent to leave", || agent.object().is_none().then_some(()));
    // The plugin's token was the pod's, and has ended with it.
    let path = lab.node_path("node1", "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig");
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"] =
        lab.kubectl(&["create", "token", "-nkube-system", WHEREABOUTS]).trim().into();
    std::fs::write(path, kubeconfig.to_string()).unwrap();
    let plugin = "/opt/cni/bin/whereabouts";
    lab.on_node(
        "node1",
        &format!("mv {plugin} {plugin}.real; printf '#!/bin/sh\\ncat >/dev/null' >{plugin}; chmod +x {plugin}"),
    );
    lab.kubectl(&["delete", "pod", "leaky", "swept"]);
    lab.on_node("node1", &format!("mv {plugin}.real {plugin}"));
    // A node issues no address that its own records have.
    lab.on_node("node1", "rm $(grep -lE '\"default/(first|exposed-0)\"' /var/lib/cni/whereabouts/records/*)");
    for taken in ["10.70.0.1", "10.71.0.1"] {
        lab.braid(&format!("release --force {taken}")).exits(0).says("warning: if its holder still runs");
    }
    assert_eq!(address(&lab.create_pod("default", "second", "node1", "first")), address(&pods[0]));

    let [duplicate, unrecorded, leak, swept, no_agent] = lab.wait_for_findings([
        ("duplicate", "10.70.0.1 is in use by pods default/second on node1 and default/first on node1"),
        ("unrecorded", "pod default/exposed-0 uses 10.71.0.1"),
        ("leak", "10.72.0.1 is still held for pod default/leaky"),
        ("leak", "10.73.0.1 is still held for pod default/swept"),
        ("no-daemon", &format!("{WHEREABOUTS} has no pod on node1")),
    ]);
    eprint!("{}", lab.braid("doctor").exits(1).out);
    [&duplicate, &unrecorded, &leak].iter().for_each(|finding| lab.apply_remedy(finding, &[]));
    assert_eq!((pods[0].object(), address(&exposed)), (None, "10.71.0.1".to_owned()));
    lab.wait_until_fixed(&[&duplicate, &unrecorded, &leak]);

    // Then Multus, and its config too, as upstream's does when it stops.
    let multus = lab.daemon_pod(RELEASE, "node1");
    lab.kubectl(&["label", "node", "node1", &format!("{LABEL}-")]);
    lab.wait("Multus to leave", || multus.object().is_none().then_some(()));
    lab.on_node("node1", "rm /etc/cni/net.d/00-multus.conf*");
    let bypassed = lab.recreated_pod("bypassed", "storage");
    let [missing, no_multus] = lab.wait_for_findings([
        ("missing-network", "default/bypassed-0 on node1 was started without Multus, and lacks default/storage"),
        ("no-daemon", &format!("{RELEASE} has no pod on node1")),
    ]);
    lab.braid("pod bypassed-0").exits(1).says("default/storage yes Missing");

    no_multus.advises("labels and taints fit the chart's nodeSelector");
    lab.apply_remedy(&no_multus, &[]);
    lab.kubectl(&["label", "node", "node1", &format!("{LABEL}=yes")]);
    lab.try_upgrade(&Cluster::chart(), &values(), &[]).unwrap();
    swept.advises("daemon on node1 frees it");
    lab.wait_until_fixed(&[&no_multus, &no_agent, &swept]);
    // The runtime takes a moment to notice the config, and a pod that starts before then is in the same state.
    lab.wait("the pod to get its network", || {
        lab.apply_remedy(&missing, &[]);
        bypassed.wait_running().try_exec("ip link show net1").ok()
    });
    lab.wait_until_fixed(&[&missing]);
}

pub(super) fn a_full_range(lab: &Lab) {
    lab.macvlan(
        "tiny",
        &json!({"type": "whereabouts", "range": "10.80.0.0/24", "range_end": "10.80.0.2", "storage": "per-address"}),
    );
    lab.create_pod("default", "greedy", "node1", "tiny,tiny").wait_running();
    let late = lab.create_pod("default", "late", "node1", "tiny");
    let [full, stuck] = lab.wait_for_findings([
        ("nearly-full", "of default/tiny is 100% full: 2 of 2 addresses are held"),
        ("missing-network", "default/late on node1 cannot start: range 10.80.0.0/24 (10.80.0.1 to 10.80.0.2) is full"),
    ]);
    eprint!("{}", lab.braid("pod late").exits(1).says("Last failure: range 10.80.0.0/24").out);
    lab.apply_remedy(&full, &["s/10.80.0.2/10.80.0.99/"]);
    assert_eq!(address(&late), "10.80.0.3");
    lab.wait_until_fixed(&[&full, &stuck]);
}

/// The pods start with no pool, and the agent then fills it in batches, which costs far less than a write for each.
pub(super) fn a_large_pool(lab: &Lab) {
    let ranges = vec![json!({"range": "10.90.0.0/16"}); 63];
    let store_in =
        |storage| lab.macvlan("large", &json!({"type": "whereabouts", "ipRanges": ranges, "storage": storage}));
    store_in("per-address");
    let names: Vec<_> = (0..8).map(|n| format!("large-{n}")).collect();
    let pods: Vec<_> = names.iter().map(|name| Cluster::pod_manifest("default", name, "node1", "large")).collect();
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}));
    names.iter().for_each(|name| _ = lab.pod("default", name).wait_running());
    store_in("pool");
    let [large] = lab.wait_for_findings([("large-pool", "IPPool kube-system/10.90.0.0-16 has 504 entries")]);
    large.advises(r#"set "storage": "per-address""#);
    lab.apply_remedy(&large, &["s/pool/per-address/"]);
    lab.wait_until_fixed(&[&large]);
}

pub(super) fn an_unreachable_node(lab: &Lab) {
    let stranded = text(&lab.pod("default", "stranded").network_status()[1]["ips"][0]).to_owned();
    lab.kubectl(&["delete", "pod", "stranded", "--force"]);
    let [held, silent] =
        lab.wait_for_findings([("unreachable-node", "node node2 has been unreachable"), ("no-daemon", "on node2")]);
    lab.braid(&format!("who {stranded}")).exits(0).says("may still run on node node2, unreachable since");
    lab.braid(&format!("release {stranded}")).exits(1).says("Pass --force");

    held.advises("Only if it is powered off");
    lab.stop_node("node2");
    lab.apply_remedy(&held, &[]);
    lab.wait_until_fixed(&[&held, &silent]);
    let mut passes = 0..;
    lab.wait("the reconciler to free what the node's pods held", || {
        lab.reconcile(&format!("pass-{}", passes.next()?));
        (!lab.findings().iter().any(|each| each.0["check"] == "leak")).then_some(())
    });
    assert!(!lab.braid(&format!("who {stranded}")).out.contains("default/stranded"));
}

/// The other release is a stand-in: this one's image under another tag.
pub(super) fn version_skew(lab: &Lab) {
    let (image, current) = ("localhost/braid/whereabouts", env!("CARGO_PKG_VERSION"));
    lab.on_node("node1", &format!("ctr -n k8s.io images tag {image}:{current} {image}:0.0.1"));
    let mut pinning = values();
    pinning["rke2-whereabouts"]["image"] = json!({"tag": "0.0.1"});
    lab.try_upgrade(&Cluster::chart(), &pinning, &[]).unwrap();
    let [pinned, behind] = lab.wait_for_findings([
        ("version-skew", "has the image of Braid 0.0.1"),
        ("version-skew", &format!("is at 0.0.1, but node1 runs {current}")),
    ]);
    lab.apply_remedy(&behind, &[]);
    lab.daemon_pod(WHEREABOUTS, "node1").wait_running();
    lab.wait_until_fixed(&[&behind]);

    pinned.advises("Remove that image's tag from the chart's values");
    lab.try_upgrade(&Cluster::chart(), &values(), &[]).unwrap();
    let [behind] = lab.wait_for_findings([("version-skew", "but node1 runs 0.0.1")]);
    lab.apply_remedy(&behind, &[]);
}
