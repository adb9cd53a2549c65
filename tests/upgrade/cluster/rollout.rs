//! Changing the Helm release one node at a time, and proving which executables a node runs.

use std::collections::BTreeMap;
use std::process::Command;

use braid_testkit::{Cluster, NODES, RELEASE, items, text, try_run};
use serde_json::{Value, json};

use crate::release::{Build, last_release};

/// The charts roll every node at once or in no set order. So the API server refuses to delete a pod with this label.
const HELD: &str = "upgrade.test/held";

const DAEMONS: [&str; 3] = ["multus-daemon", "ip-control-loop", "dhcp"];
const PLUGINS: [&str; 5] = ["multus-shim", "whereabouts", "dhcp", "macvlan", "tuning"];

fn values() -> Value {
    json!({
        "dynamicNetworksController": {"enabled": true},
        "manifests": {"dhcpDaemonSet": true},
        "rke2-whereabouts": {"enabled": true, "nodeSliceController": {"enabled": true}},
    })
}

/// Gives the nodes the images of both builds, and installs the last release.
pub fn install_last_release(cluster: &Cluster) {
    let images = std::fs::read_dir(last_release().join("images")).unwrap().map(|entry| entry.unwrap().path());
    try_run(cluster.lab(&["import-image"]).args(images), "").unwrap();
    cluster.import_braid();
    cluster.apply(&format!(
        "apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{name: held}}
spec:
  matchConstraints:
    objectSelector: {{matchLabels: {{{HELD}: 'true'}}}}
    resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [DELETE], resources: [pods]}}]
  validations: [{{expression: 'false', message: the test has not reached this node yet}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{name: held}}
spec: {{policyName: held, validationActions: [Deny]}}"
    ));
    let (mut values, tag) = (values(), last_release().file_name().unwrap().to_str().unwrap());
    for key in ["thickPlugin", "cniplugins", "rke2-whereabouts"] {
        values[key]["image"] = json!({"tag": tag});
    }
    cluster.try_upgrade(&Build::LastRelease.chart(), &values, &[]).unwrap();
    cluster.wait_for_rollout();
    cluster.kubectl(&["wait", "--for=condition=Established", "--timeout=300s", "crd", "--all"]);
}

/// Runs `helm upgrade` or `helm rollback`. Each node keeps its daemons until [`replace_daemons`].
pub fn change_release(cluster: &Cluster, to: Build) {
    let pods = NODES.map(|node| names(&daemon_pods(cluster, node))).concat();
    on_pods(cluster, "label", &pods, &[&format!("{HELD}=true")]);
    match to {
        Build::Current => cluster.try_upgrade(&to.chart(), &values(), &[]).unwrap(),
        Build::LastRelease => {
            stop_controller(cluster);
            cluster.helm(&["rollback", RELEASE, "1"])
        }
    };
    cluster.wait("the DaemonSet controller to see the new templates", || {
        let sets = cluster.get(&["daemonsets", "-n", "kube-system"]);
        let is_seen = |set: &Value| set["status"]["observedGeneration"] == set["metadata"]["generation"];
        // The controller notes a generation only after a pass with no refused deletion, but writes its revision first.
        let revisions = cluster.get(&["controllerrevisions", "-n", "kube-system"]);
        let has_revision = |set: &Value| {
            items(&revisions["items"]).any(|revision| {
                revision["metadata"]["ownerReferences"][0]["uid"] == set["metadata"]["uid"]
                    && revision["revision"] == set["metadata"]["generation"]
            })
        };
        items(&sets["items"]).all(|set| is_seen(set) || has_revision(set)).then_some(())
    });
}

/// As docs/operations.md asks, since Helm would take its permissions away before it has written the IPPools.
fn stop_controller(cluster: &Cluster) {
    let controller =
        ["-n", "kube-system", "-l", "app.kubernetes.io/part-of=braid,app.kubernetes.io/component=controller"];
    cluster.kubectl(&[&["scale", "deployment", "--replicas=0"], &controller[..]].concat());
    cluster.wait("the controller to stop", || {
        cluster.kubectl(&[&["get", "pods", "-o", "name"], &controller[..]].concat()).is_empty().then_some(())
    });
}

/// Replaces a node's daemons with those of the release. `meanwhile` runs while they are being replaced.
pub fn replace_daemons(cluster: &Cluster, node: &str, meanwhile: impl FnOnce()) {
    let mut old = daemon_pods(cluster, node);
    old.retain(|pod| pod["metadata"]["labels"][HELD] == "true");
    for container in old.iter().flat_map(|pod| items(&pod["status"]["containerStatuses"])) {
        assert_eq!(container["restartCount"], 0, "a daemon on {node} has crashed: {container}");
    }
    let old = names(&old);
    on_pods(cluster, "label", &old, &[&format!("{HELD}-")]);
    // The controller would too, but only after its back-off from the refusals.
    on_pods(cluster, "delete", &old, &["--wait=false", "--ignore-not-found"]);
    meanwhile();
    cluster.wait(&format!("the new daemons on {node}"), || {
        let pods = daemon_pods(cluster, node);
        let is_ready = |pod: &Value| {
            items(&pod["status"]["conditions"]).any(|each| each["type"] == "Ready" && each["status"] == "True")
        };
        let are_new = names(&pods).iter().all(|name| !old.contains(name));
        (pods.len() >= DAEMONS.len() && are_new && pods.iter().all(is_ready)).then_some(())
    });
}

/// Waits until the controller has told the nodes that they may leave the pool to it.
pub fn wait_until_mirrored(cluster: &Cluster, pool: &str) {
    cluster.wait(&format!("the controller to mirror {pool}"), || {
        let leases = cluster.get(&["leases", "-n", "kube-system"]);
        let annotated =
            |key| items(&leases["items"]).filter_map(move |lease| lease["metadata"]["annotations"][key].as_str());
        let mut hints = annotated("whereabouts.braid/hint").map(|hint| serde_json::from_str::<Value>(hint).unwrap());
        annotated("whereabouts.braid/mirroring").next()?;
        hints.find(|hint| hint["pool"] == pool && hint["mirrored"] == true).map(drop)
    });
}

/// Two builds can have one version, so this compares the bytes of the running daemons and of the installed plugins.
pub fn assert_runs(cluster: &Cluster, node: &str, build: Build) {
    let script = format!(
        r#"for name in {}; do
            launched=$(head -c128 /opt/cni/bin/$name | sed -n '1s/^#!\(.*\) --via$/\1/p')
            echo "plugin $name: $(cksum <"${{launched:-/opt/cni/bin/$name}}")"
        done
        for name in {}; do
            for pid in $(pgrep -f "^/[^ ]*/$name |^/$name "); do echo "daemon $name: $(cksum </proc/$pid/exe)"; done
        done"#,
        PLUGINS.join(" "),
        DAEMONS.join(" ")
    );
    let mut sums = BTreeMap::new();
    let mut expected = String::new();
    for (kind, name) in PLUGINS.map(|name| ("plugin", name)).into_iter().chain(DAEMONS.map(|name| ("daemon", name))) {
        // This build's launcher of dhcp runs the same executable as the other reference plugins.
        let file = if matches!((build, kind, name), (Build::Current, "plugin", "dhcp")) { "macvlan" } else { name };
        let sum = sums.entry(file).or_insert_with(|| {
            try_run(Command::new("sh").args(["-c", r#"cksum <"$0""#]).arg(build.bin().join(file)), "").unwrap()
        });
        expected += &format!("{kind} {name}: {sum}");
    }
    assert_eq!(cluster.on_node(node, &script), expected, "{node} should run {build:?}");
}

fn daemon_pods(cluster: &Cluster, node: &str) -> Vec<Value> {
    let pods = cluster.get(&["pods", "-n", "kube-system", &format!("--field-selector=spec.nodeName={node}")]);
    items(&pods["items"]).filter(|pod| pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet").cloned().collect()
}

fn names(pods: &[Value]) -> Vec<String> {
    pods.iter().map(|pod| text(&pod["metadata"]["name"]).to_owned()).collect()
}

fn on_pods(cluster: &Cluster, verb: &str, pods: &[String], more: &[&str]) {
    let pods: Vec<_> = pods.iter().map(String::as_str).collect();
    cluster.kubectl(&[&[verb, "pods", "-n", "kube-system"], &pods[..], more].concat());
}
