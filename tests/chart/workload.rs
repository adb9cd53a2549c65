//! Pods with an extra network, and what the cluster holds for them.

use std::net::IpAddr;

use braid_testkit::{Cluster, ClusterPod, NODES, items, text};
use serde_json::json;

/// Creates `macvlan`, a network on Whereabouts.
pub fn create_network(cluster: &Cluster, namespace: &str) {
    cluster.kubectl(&["wait", "--for=condition=Established", "--timeout=300s", "crd", "--all"]);
    let ipam = json!({"type": "whereabouts", "range": "192.168.50.0/24", "range_start": "192.168.50.10"});
    cluster.create_network(
        namespace,
        "macvlan",
        &json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": ipam}),
    );
}

/// How many pool entries and reservations there are.
pub fn held(cluster: &Cluster) -> (usize, usize) {
    let pools = cluster.get(&["ippools", "-A"]);
    let entries = items(&pools["items"]).filter_map(|pool| pool["spec"]["allocations"].as_object()).flatten().count();
    (entries, items(&cluster.get(&["overlappingrangeipreservations", "-A"])["items"]).count())
}

pub fn wait_until_held(cluster: &Cluster, count: usize) {
    cluster.wait(&format!("{count} addresses to be held"), || (held(cluster) == (count, count)).then_some(()));
}

/// Waits until the controller's Lease has `whereabouts.braid/NAME`: `mirroring`, or the `reason` why it is not.
pub fn wait_for_controller_annotation(cluster: &Cluster, name: &str) {
    cluster.wait(&format!("the annotation {name} on the controller's Lease"), || {
        let leases = cluster.get(&["leases", "-n", "kube-system", "--field-selector=metadata.name=braid-controller"]);
        leases["items"][0]["metadata"]["annotations"].get(format!("whereabouts.braid/{name}")).map(drop)
    });
}

/// The containers in `kube-system` that have restarted.
pub fn restarted(cluster: &Cluster) -> Vec<String> {
    let pods = cluster.get(&["pods", "-n", "kube-system"]);
    items(&pods["items"])
        .flat_map(|pod| {
            items(&pod["status"]["initContainerStatuses"]).chain(items(&pod["status"]["containerStatuses"]))
        })
        .filter(|status| status["restartCount"] != 0)
        .map(|status| format!("{}: {}", text(&status["name"]), status["lastState"]))
        .collect()
}

/// A pod on each node, on `macvlan`.
pub struct Pair<'a> {
    pub pods: [ClusterPod<'a>; 2],
    addresses: [IpAddr; 2],
}

impl<'a> Pair<'a> {
    pub fn start(cluster: &'a Cluster, name: &str) -> Self {
        let pods = NODES.map(|node| cluster.create_pod("default", &format!("{name}-{node}"), node, "macvlan"));
        let addresses = pods.each_ref().map(|pod| pod.wait_running().addresses("net1")[0].addr());
        assert_ne!(addresses[0], addresses[1]);
        pods[0].ping("net1", addresses[1]);
        Self { pods, addresses }
    }

    /// Starts a ping that notes, in the pod, if the peer is ever silent for ten seconds.
    pub fn keep_pinging(self) -> Self {
        let peer = self.addresses[1];
        let ping = format!("for i in $(seq 1800); do ping -c1 -W10 -I net1 {peer} || touch /tmp/lost; sleep 1; done");
        self.pods[0].exec(&format!("({ping}) >/dev/null 2>&1 &"));
        self
    }

    pub fn assert_undisturbed(&self) {
        assert_eq!(self.pods.each_ref().map(|pod| pod.addresses("net1")[0].addr()), self.addresses);
        assert_eq!(self.pods[0].exec("ls /tmp"), "", "a ping was lost");
        self.pods[1].ping("net1", self.addresses[0]);
    }

    pub fn delete(self) {
        std::thread::scope(|scope| {
            for pod in &self.pods {
                scope.spawn(|| pod.delete());
            }
        });
    }
}

/// How many addresses the primary network has given out, on both nodes.
pub fn primary_held(cluster: &Cluster) -> usize {
    NODES.iter().map(|node| cluster.on_node(node, "find /run -path '/run/cni-ipam/*/10.*'").lines().count()).sum()
}
