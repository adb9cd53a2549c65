//! Fitting the local cluster out for a soak.

use std::io::Write;
use std::path::{Path, PathBuf};

use braid_testkit::{Cluster, NODES, in_parallel, try_run};
use serde_json::json;

use crate::{Network, Soak};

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

/// Starts a cluster with Braid's chart and the soak's networks.
pub(crate) fn build(executables: &Path, oci_runtime: &str) -> Cluster {
    let cluster = Cluster::start();
    in_parallel(&NODES, NODES.len(), |node| configure_node(&cluster, node, oci_runtime));
    try_run(cluster.lab(&["import-braid"]).arg(executables), "").unwrap_or_else(|error| panic!("{error}"));
    let whereabouts = json!({"enabled": true, "controller": {"replicas": NODES.len()}});
    cluster.install(&json!({"manifests": {"dhcpDaemonSet": true}, "rke2-whereabouts": whereabouts}));
    for network in Network::ALL {
        let config = json!({"cniVersion": "1.0.0", "name": network.name(), "plugins": network.plugins()});
        cluster.create_network("default", network.name(), &config);
    }
    for node in NODES {
        let config = cluster.node_path(node, "etc/cni/net.d/00-multus.conf");
        cluster.wait("Multus's configuration", || config.exists().then_some(()));
    }
    cluster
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
    /// Copies the logs of the control plane, the DHCP server, the nodes and their pods to a new folder.
    pub fn save_logs(&self) -> PathBuf {
        let folder = tempfile::Builder::new().prefix("braid-soak-").tempdir().expect("a folder for the logs").keep();
        let (lab, to) = (self.cluster.folder().display(), folder.display());
        // A pod's logs may go while they are copied.
        self.cluster.on_fabric(&format!("cd '{lab}'; cp -r --parents log node?/var/log '{to}' || true"));
        folder
    }
}
