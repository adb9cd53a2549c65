//! What a StatefulSet's replicas keep through a rolling update and a move to another node.

use std::path::Path;

use braid_testkit::{Cluster, FabricProcess, text, tool};
use serde_json::{Value, json};

use super::{delete_pods_without_trace, macvlan};

const NAMESPACE: &str = "replicas";
/// What `stableMac` gives each replica on `net1`, and the address that the DHCP server reserves for that.
const RESERVATIONS: [(&str, &str); 2] =
    [("26:83:26:cd:96:20", "192.168.50.210"), ("36:4d:65:cc:0f:ed", "192.168.50.211")];

/// The replicas' networks, in the order of their interfaces.
fn networks() -> Vec<(&'static str, Value)> {
    let mut leased = macvlan(&json!({"type": "dhcp", "suppress": ["gateway"]}));
    leased["stableMac"] = true.into();
    // The probe runs in the agent's pod, so this also shows that the chart gives it what it needs.
    let numbered = macvlan(&json!({"type": "whereabouts", "by_ordinal": true, "detect_conflicts": true, "ipRanges": [
        {"range": "10.77.1.10-10.77.1.19/24", "nodeSelector": {"kubernetes.io/os": "linux"}},
        {"range": "10.77.2.0/24", "nodeSelector": {"kubernetes.io/os": "windows"}}]}));
    vec![("leased", leased), ("numbered", numbered)]
}

/// Each line is an interface's `name address`.
fn expected_addresses(ordinal: usize) -> String {
    format!("net1 {}/24\nnet2 10.77.1.1{ordinal}/24\n", RESERVATIONS[ordinal].1)
}

pub fn keeps_its_macs_and_addresses(cluster: &Cluster) {
    let lease_file = cluster.scratch().join("leases");
    let server = dhcp_server(cluster, &lease_file);
    cluster.create_namespace(NAMESPACE);
    networks().iter().for_each(|(name, config)| cluster.create_network(NAMESPACE, name, config));
    let names: Vec<_> = networks().iter().map(|(name, _)| *name).collect();

    for (revision, node) in [("created", "node1"), ("updated", "node1"), ("moved", "node2")] {
        let pod = Cluster::pod_manifest(NAMESPACE, "db", node, &names.join(","));
        let labels = json!({"app": "db", "revision": revision});
        let template =
            json!({"metadata": {"labels": labels, "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]});
        cluster.apply(&json!({"apiVersion": "apps/v1", "kind": "StatefulSet",
            "metadata": {"namespace": NAMESPACE, "name": "db"},
            "spec": {"replicas": RESERVATIONS.len(), "podManagementPolicy": "Parallel",
                "selector": {"matchLabels": {"app": "db"}}, "template": template}}));
        for (ordinal, (mac, _)) in RESERVATIONS.iter().enumerate() {
            let pod = cluster.pod(NAMESPACE, &format!("db-{ordinal}"));
            let object = cluster.wait(&format!("{} to be {revision}", pod.name), || {
                pod.object().filter(|object| object["metadata"]["labels"]["revision"] == revision)
            });
            assert_eq!(text(&object["spec"]["nodeName"]), node);
            assert_eq!(pod.wait_running().exec("cat /sys/class/net/net1/address").trim(), *mac, "{revision}");
            let addresses = pod.exec("ip -o address show scope global | awk '$2 != \"eth0\" {print $2, $4}'");
            assert_eq!(addresses, expected_addresses(ordinal), "{revision}");
        }
    }
    let unchecked = cluster.kubectl(&["get", "events", "-n", NAMESPACE, "--field-selector=reason=AddressNotChecked"]);
    assert_eq!(unchecked, "");
    // The server has known each replica as one client throughout.
    let leases = std::fs::read_to_string(lease_file).unwrap();
    let client_id: String =
        format!("\0{NAMESPACE}/db-0/leased/net1").bytes().map(|byte| format!("{byte:02x}:")).collect();
    assert!(leases.lines().count() == 2 && leases.contains(client_id.trim_end_matches(':')), "{leases}");

    cluster.kubectl(&["delete", "statefulset", "db", "-n", NAMESPACE]);
    delete_pods_without_trace(cluster, NAMESPACE);
    drop(server);
}

/// It answers only the MAC addresses that it has a reservation for.
fn dhcp_server(cluster: &Cluster, lease_file: &Path) -> FabricProcess {
    let [first, second] = RESERVATIONS.map(|(mac, address)| format!("--dhcp-host={mac},{address}"));
    cluster.spawn_on_fabric(&[
        tool("dnsmasq").to_str().unwrap(),
        "--no-daemon",
        "--conf-file=/dev/null",
        "--port=0",
        "--no-ping",
        "--interface=br-secondary",
        "--dhcp-range=192.168.50.0,static,1h",
        &format!("--dhcp-leasefile={}", lease_file.display()),
        &first,
        &second,
    ])
}
