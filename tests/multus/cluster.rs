//! Multus from the chart, on the local cluster, where containerd and the kubelets make the calls.

mod device_plugin;
mod devices;
mod live_migration;
mod repair;
mod scenarios;
mod stateful_set;
mod stream;
mod teardown;

use braid_testkit::{Cluster, ClusterPod, NODES};
use serde_json::{Value, json};

use crate::node::STATE;

/// One test, since parts that each waited for the cluster would keep the suite's other tests from their threads.
#[test]
fn pods_get_their_networks_in_both_modes_and_through_faults() {
    let cluster = Cluster::exclusive(&values());
    scenarios::in_thick_mode(&cluster);
    stateful_set::keeps_its_macs_and_addresses(&cluster);
    live_migration::keeps_the_address_and_the_target_silent(&cluster);
    stream::under_faults(&cluster);
    scenarios::in_thin_mode(&cluster);
}

fn values() -> Value {
    json!({"rke2-whereabouts": {"enabled": true, "ipamClaimCRD": true}, "dynamicNetworksController": {"enabled": true},
        "manifests": {"dhcpDaemonSet": true}, "config": {"daemon_conf": {"auxiliaryCNIChainName": "last"}}})
}

fn macvlan(ipam: &Value) -> Value {
    json!({"cniVersion": "0.3.1", "type": "macvlan", "master": "eth1", "ipam": ipam})
}

/// Each interface of the pod that has an IPv4 address, as `name=address/length`.
fn interfaces(pod: &ClusterPod<'_>) -> Vec<String> {
    let lines = pod.exec("ip -o -4 address show scope global | awk '{print $2 \"=\" $4}'");
    lines.lines().map(Into::into).collect()
}

fn apply_all(cluster: &Cluster, objects: impl IntoIterator<Item = Value>) {
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)}));
}

/// Deletes the namespace's pods, and waits until no address, link or file is left of any pod.
fn delete_pods_without_trace(cluster: &Cluster, namespace: &str) {
    cluster.kubectl(&["delete", "pods", "--all", "-n", namespace, "--wait=false"]);
    let on_node = format!(
        "find {STATE} /var/lib/cni/networks /run/cni-ipam /run/k8s.cni.cncf.io/devinfo/cni /run/netns -type f \
             ! -name standby.json ! -name lock ! -name .braid-owners ! -name 'last_reserved_ip.*' 2>/dev/null || true
         ip -o link show master cni0 2>/dev/null || true"
    );
    let in_api = "kubectl get overlappingrangeipreservations -A -o name
        kubectl get ippools -A -o jsonpath='{.items[*].spec.allocations.*.podref}'";
    let mut shown = String::new();
    cluster.wait("every trace of the pods to go", || {
        let mut left = cluster.kubectl(&["get", "pods", "-n", namespace, "-o", "name"]);
        if left.is_empty() {
            left = NODES.map(|node| cluster.on_node(node, &on_node)).concat() + &cluster.on_fabric(in_api);
        }
        if left != shown {
            eprintln!("left: {left}");
            shown = left;
        }
        shown.trim().is_empty().then_some(())
    });
}
