//! Repair by the chart's daemon, which sees the node and the pods from inside a container.

use braid_testkit::Cluster;
use serde_json::json;

use super::interfaces;

const MAKE_PARENT: &str = "ip link add storage up type veth peer name far-storage; ip link set far-storage up";
const ADD_ADDRESS: &str = "ip address add 10.61.0.2/24 dev storage";

pub fn follows_a_parent_and_its_address(cluster: &Cluster, namespace: &str) {
    let on_node = |script: &str| cluster.on_node("node1", script);
    on_node(&format!("{MAKE_PARENT}; {ADD_ADDRESS}"));
    let ipam = json!({"type": "whereabouts", "range": "10.61.0.0/24", "range_start": "10.61.0.10"});
    let network =
        json!({"cniVersion": "0.3.1", "type": "macvlan", "master": "storage", "nodeAccess": true, "ipam": ipam});
    cluster.create_network(namespace, "storage", &network);
    let pod = cluster.create_pod(namespace, "repaired", "node1", "storage");
    pod.wait_running().ping("net1", "10.61.0.2");
    let state = || (interfaces(&pod), pod.exec("cat /sys/class/net/net1/address"), pod.network_status());
    let before = state();

    on_node("ip link delete storage");
    pod.wait_for_event("went with its parent link");
    on_node(MAKE_PARENT);
    pod.wait_for_event("is back on storage");
    on_node(ADD_ADDRESS);
    cluster.wait("the pod to reach its node", || pod.try_exec("ping -c1 -W1 10.61.0.2").ok());
    assert_eq!(state(), before);
}
