//! Fitting the local cluster out for a soak.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering;

use braid_testkit::{Cluster, NODES, in_parallel, project, try_run};
use serde_json::{Value, json};

use crate::networks::DEFINITIONS;
use crate::{Network, Soak, kernel, segments};

/// On each node: the disk of Multus's and Whereabouts' records, which is small enough to fill.
pub(crate) const STATE_DISK: &str = "var/lib/cni";

/// Without the first two, a daemon that is killed often would stay down for five minutes each time. The rest save CPU.
const KUBELET: &str = "featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 1s}
eventRecordQPS: 1
localStorageCapacityIsolation: false
cgroupsPerQOS: false
enforceNodeAllocatable: []
";

const CONTAINERD: &str = r#"[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"#;

/// The others have nothing to do but follow each pod. The soak stands in for the StatefulSets' controller.
const CONTROLLERS: &str = "--controllers=daemonset,deployment,replicaset,endpoint,endpointslice,garbagecollector,\
                           nodelifecycle,podgc,serviceaccount,root-ca-cert-publisher,clusterrole-aggregation";

const STATEFUL_SETS: &str = "/apis/apps/v1/namespaces/default/statefulsets";

/// Starts a cluster with Braid's chart, or with that of the last release.
pub(crate) fn build(executables: &Path, oci_runtime: &str, has_last_release: bool) -> Cluster {
    let last_release = has_last_release.then(last_release);
    // This shape gives a node a new boot ID at each start, as a real reboot does. The last release frees live addresses on it.
    let cluster = Cluster::start_shaped([if has_last_release { "" } else { "lxc" }; 2]);
    must(&mut cluster.lab(&["restart-controller-manager", CONTROLLERS]));
    in_parallel(&NODES, NODES.len(), |node| configure_node(&cluster, node, oci_runtime));
    segments::build(&cluster);
    must(cluster.lab(&["import-braid"]).arg(executables));
    match last_release {
        Some(folder) => install_last_release(&cluster, &folder),
        None => cluster.install(&values()),
    }
    for node in NODES {
        let config = cluster.node_path(node, "etc/cni/net.d/00-multus.conf");
        cluster.wait("Multus's configuration", || config.exists().then_some(()));
    }
    cluster
}

fn values_of_last_release() -> Value {
    json!({
        "dynamicNetworksController": {"enabled": true},
        "manifests": {"dhcpDaemonSet": true},
        "rke2-whereabouts": {"enabled": true},
    })
}

pub(crate) fn values() -> Value {
    let mut values = values_of_last_release();
    values["global"] = json!({"clusterCIDR": "10.42.0.0/16"});
    values["rke2-whereabouts"]["controller"] = json!({"replicas": NODES.len()});
    values["rke2-whereabouts"]["ipamClaimCRD"] = true.into();
    values
}

/// The folder that scripts/last-release.sh has built. Its name is the tag of its images.
fn last_release() -> PathBuf {
    must(Command::new(project().join("scripts/last-release.sh")).arg("--cached")).trim_end().into()
}

fn install_last_release(cluster: &Cluster, folder: &Path) {
    must(cluster.lab(&["import-image"]).args(kernel::entries(&folder.join("images"))));
    let mut values = values_of_last_release();
    for key in ["thickPlugin", "cniplugins", "rke2-whereabouts"] {
        values[key]["image"] = json!({"tag": folder.file_name().and_then(|name| name.to_str())});
    }
    cluster.try_upgrade(&folder.join("chart"), &values, &[]).unwrap_or_else(|error| panic!("{error}"));
    cluster.wait_for_rollout();
}

pub(crate) fn must(command: &mut Command) -> String {
    try_run(command, "").unwrap_or_else(|error| panic!("{command:?} failed with {error}"))
}

/// The fabric mounts the disks, so that they outlast the node's reboots. containerd's spares it a sync for each pod.
fn configure_node(cluster: &Cluster, node: &str, oci_runtime: &str) {
    let append = |path, text: &str| {
        let file = std::fs::File::options().append(true).open(cluster.node_path(node, path));
        file.and_then(|mut file| file.write_all(text.as_bytes())).expect("the node's configuration is extended");
    };
    cluster.on_node(node, &format!("'{oci_runtime}' --version"));
    cluster.stop_node(node);
    append("etc/kubernetes/kubelet.yaml", KUBELET);
    append("etc/containerd/config.toml", &format!("{CONTAINERD}options = {{BinaryName = {oci_runtime:?}}}\n"));
    // The runtime's own cache is kept off the state disk: containerd 1.6 can never delete a sandbox whose entry is cut short.
    cluster.on_fabric(&format!(
        "cd '{}'
         disk() {{ mkdir -p $1; mount -t tmpfs -o mode=755,$2 tmpfs $1; }}
         disk {STATE_DISK} size=16m
         disk {STATE_DISK}/results size=64m
         mv var/lib/containerd var/lib/images
         disk var/lib/containerd size=2g
         cp -a var/lib/images/. var/lib/containerd",
        cluster.node_path(node, "").display()
    ));
    cluster.start_node(node);
}

impl Soak {
    pub(crate) fn create_old_networks(&self) {
        let networks = Network::all().filter(|network| network.is_in_last_release());
        networks.for_each(|network| drop(self.create(DEFINITIONS, &network.definition())));
    }

    pub(crate) fn use_new_features(&self) {
        let networks = Network::all().filter(|network| !network.is_in_last_release());
        networks.for_each(|network| drop(self.create(DEFINITIONS, &network.definition())));
        self.create_service();
        self.is_current.store(true, Ordering::Relaxed);
    }

    /// Gives the owner reference for its replicas.
    pub(crate) fn create_stateful_set(&self) -> Value {
        let labels = json!({"set": "replica"});
        let template =
            json!({"metadata": {"labels": labels}, "spec": Cluster::pod_manifest("", "", NODES[0], "")["spec"]});
        let spec = json!({"replicas": self.plan.width, "selector": {"matchLabels": labels}, "template": template});
        let uid =
            self.create(STATEFUL_SETS, &json!({"metadata": {"name": "replica"}, "spec": spec}))["metadata"]["uid"]
                .take();
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "replica", "uid": uid, "controller": true})
    }

    pub(crate) fn scale_stateful_set_to_zero(&self) {
        self.request("PATCH", &format!("{STATEFUL_SETS}/replica"), &json!({"spec": {"replicas": 0}}));
    }

    /// Copies the logs of the control plane, the DHCP server, the nodes and their pods to a new folder.
    pub fn save_logs(&self) -> PathBuf {
        let folder = tempfile::Builder::new().prefix("braid-soak-").tempdir().expect("a folder for the logs").keep();
        let (lab, to) = (self.cluster.folder().display(), folder.display());
        // A pod's logs may go while they are copied.
        self.cluster.on_fabric(&format!("cd '{lab}'; cp -r --parents log node?/var/log '{to}' || true"));
        folder
    }
}
