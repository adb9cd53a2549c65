//! The local cluster: the examples run, and each fault is caused, found and cured.
//!
//! `doctor` examines the whole cluster, so this is one story. A node takes most of a minute to count as unreachable,
//! and the faults that need only the other node are caused meanwhile.

mod check;
mod examples;
mod faults;
mod monitoring;

use braid_testkit::{Cluster, ClusterPod, NODES, braid_dir, items, text};
use serde_json::{Value, json};

use crate::output::Output;

/// The daemons run only on nodes with this label.
const LABEL: &str = "extra-networks";

#[test]
fn the_examples_run_and_doctors_remedies_cure_each_fault() {
    let cluster = Cluster::start();
    cluster.import_braid();
    cluster.kubectl(&[&["label", "node"], &NODES[..], &[&format!("{LABEL}=yes")]].concat());
    cluster.try_upgrade(&Cluster::chart(), &values(), &[]).unwrap();
    let lab = Lab(cluster);
    lab.wait_for_rollout();

    let _dhcp_server = examples::run(&lab);
    lab.wait_until_healthy();
    examples::are_explained(&lab);
    check::status_shows_a_healthy_cluster(&lab);
    check::finds_each_fault(&lab);

    let stranded = lab.create_pod("default", "stranded", "node2", "storage");
    let on_both_nodes = |lab: &Lab| {
        lab.in_parallel(&[&monitoring::is_as_documented, &faults::host_local_on_two_nodes]);
        stranded.wait_running();
        lab.cut_node("node2");
    };
    lab.in_parallel(&[&on_both_nodes, &faults::a_full_range, &faults::a_large_pool]);
    faults::while_the_daemons_are_away(&lab);
    lab.kubectl(&["wait", "--for=condition=Ready=Unknown", "--timeout=300s", "node/node2"]);
    lab.in_parallel(&[&faults::an_unreachable_node, &faults::version_skew]);
    lab.wait_until_healthy();
}

fn values() -> Value {
    json!({
        "global": {"clusterCIDR": "10.42.0.0/16"},
        "logFormat": "json",
        "config": {"cni_conf": {"logLevel": "debug"}},
        "labels": {"nodeSelector": {LABEL: "yes"}},
        "manifests": {"dhcpDaemonSet": true},
        "rke2-whereabouts":
            {"enabled": true, "nodeSelector": {LABEL: "yes"}, "logLevel": "debug", "updateStrategy": "OnDelete"},
    })
}

struct Lab(Cluster);

impl std::ops::Deref for Lab {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0
    }
}

impl Lab {
    /// Most of a step is waiting for a kubelet or a controller.
    fn in_parallel(&self, steps: &[&(dyn Fn(&Self) + Sync)]) {
        std::thread::scope(|scope| steps.iter().for_each(|step| _ = scope.spawn(|| step(self))));
    }

    /// Runs a command line where kubectl finds the plugin.
    fn shell(&self, script: &str) -> Output {
        let script = format!("PATH={}:$PATH; {script}", braid_dir().display());
        Output::of(&mut self.fabric_command(&["sh", "-ec", &script]), b"")
    }

    fn braid(&self, arguments: &str) -> Output {
        self.shell(&format!("kubectl braid {arguments}"))
    }

    fn findings(&self) -> Vec<Finding> {
        items(&self.braid("doctor -o json").json()["findings"]).cloned().map(Finding).collect()
    }

    /// Waits until one run of `doctor` has each finding, given by its check and a part of its message.
    fn wait_for_findings<const N: usize>(&self, wanted: [(&str, &str); N]) -> [Finding; N] {
        self.wait(&format!("doctor to find {wanted:?}"), || {
            let all = self.findings();
            eprintln!("doctor: {:#?}", all.iter().map(|each| &each.0["message"]).collect::<Vec<_>>());
            let find = |(check, part): &(&str, &str)| {
                all.iter().find(|each| each.0["check"] == *check && text(&each.0["message"]).contains(part)).cloned()
            };
            wanted.iter().map(find).collect::<Option<Vec<_>>>()?.try_into().ok()
        })
    }

    /// Runs the commands that `doctor` printed. `edits` are sed's expressions for a network's config.
    fn apply_remedy(&self, finding: &Finding, edits: &[&str]) {
        let editor: String = edits.iter().map(|edit| format!(" -e /macvlan/{edit}")).collect();
        assert_ne!(finding.0["commands"], json!([]), "{finding:?}");
        for command in items(&finding.0["commands"]) {
            self.shell(&format!("KUBE_EDITOR='sed -i{editor}' {}", text(command))).exits(0);
        }
    }

    fn wait_until_fixed(&self, fixed: &[&Finding]) {
        let is = |one: &Finding, other: &Finding| ["check", "subject"].iter().all(|key| one.0[key] == other.0[key]);
        self.wait(&format!("the cure of {fixed:?}"), || {
            (!self.findings().iter().any(|each| fixed.iter().any(|fixed| is(each, fixed)))).then_some(())
        });
    }

    fn wait_until_healthy(&self) {
        self.wait("doctor to find nothing", || {
            let output = self.braid("doctor");
            eprint!("{}{}", output.out, output.err);
            (output.status == 0).then(|| output.says("No findings in 2 nodes"))
        });
    }

    fn macvlan(&self, name: &str, ipam: &Value) {
        self.create_network(
            "default",
            name,
            &json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": ipam}),
        );
    }

    /// A pod on node1 that comes back when it is deleted.
    fn recreated_pod(&self, name: &str, networks: &str) -> ClusterPod<'_> {
        let mut template = Cluster::pod_manifest("default", name, "node1", networks);
        template["metadata"]["labels"] = json!({"app": name});
        let template = json!({"metadata": template["metadata"], "spec": template["spec"]});
        self.apply(&json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name},
            "spec": {"selector": {"matchLabels": {"app": name}}, "template": template}}));
        self.pod("default", &format!("{name}-0"))
    }
}

#[derive(Debug, Clone)]
struct Finding(Value);

impl Finding {
    #[track_caller]
    fn advises(&self, words: &str) {
        assert!(text(&self.0["remedy"]).contains(words), "{self:?}");
    }
}

/// The first address that the kernel has on a pod's first extra interface, once the pod runs.
fn address(pod: &ClusterPod<'_>) -> String {
    pod.wait_running().addresses("net1")[0].addr().to_string()
}
