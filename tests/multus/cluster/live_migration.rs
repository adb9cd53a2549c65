//! An IPAMClaim's address through a live migration, a stop and a start. Plain pods stand in for KubeVirt's.

use braid_testkit::Cluster;
use serde_json::{Value, json};

use super::{delete_pods_without_trace, interfaces, macvlan};

const NAMESPACE: &str = "vms";

pub fn keeps_the_address_and_the_target_silent(cluster: &Cluster) {
    cluster.create_namespace(NAMESPACE);
    let plugin = macvlan(&json!({"type": "whereabouts", "range": "192.168.50.230-192.168.50.239/24"}));
    let network = json!({"cniVersion": "1.0.0", "name": "lan", "allowPersistentIPs": true, "plugins": [plugin]});
    cluster.create_network(NAMESPACE, "lan", &network);
    let launch = |name: &str, node: &str, migration: Value| {
        let networks = json!([{"name": "lan", "ipam-claim-reference": "db.lan"}]).to_string();
        let mut pod = Cluster::pod_manifest(NAMESPACE, name, node, &networks);
        pod["metadata"]["annotations"]["kubevirt.io/migrationJobName"] = migration;
        pod["metadata"]["annotations"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
        cluster.apply(&pod);
        cluster.pod(NAMESPACE, name)
    };
    let answering_mac = || {
        let ask = "ip neighbour flush to 192.168.50.230; ping -c1 -W2 192.168.50.230 >/dev/null || true";
        cluster.on_fabric(&format!("{ask}; ip neighbour show 192.168.50.230 | cut -d' ' -f5"))
    };

    let source = launch("source", "node1", Value::Null);
    cluster.apply(&json!({"apiVersion": "k8s.cni.cncf.io/v1alpha1", "kind": "IPAMClaim",
        "metadata": {"namespace": NAMESPACE, "name": "db.lan"}, "spec": {"network": "lan", "interface": ""}}));
    let source_mac = source.wait_running().exec("cat /sys/class/net/net1/address");
    assert_eq!(cluster.get(&["ipamclaim", "-n", NAMESPACE, "db.lan"])["status"]["ips"], json!(["192.168.50.230/24"]));

    let target = launch("target", "node2", "migration".into());
    assert_eq!(interfaces(target.wait_running())[1], "net1=192.168.50.230/24");
    assert_eq!(answering_mac(), source_mac);
    source.delete();
    assert_eq!(target.exec("cat /sys/class/net/net1/statistics/tx_packets"), "0\n");
    let ready = "kubevirt.io/migration-target-ready-timestamp=now";
    cluster.kubectl(&["annotate", "pod", "-n", NAMESPACE, "target", ready]);
    let target_mac = target.exec("cat /sys/class/net/net1/address");
    cluster.wait("the target to answer", || (answering_mac() == target_mac).then_some(()));

    target.delete();
    let stranger = cluster.create_pod(NAMESPACE, "stranger", "node1", "lan");
    assert_ne!(interfaces(stranger.wait_running())[1], "net1=192.168.50.230/24");
    assert_eq!(interfaces(launch("restarted", "node1", Value::Null).wait_running())[1], "net1=192.168.50.230/24");
    cluster.kubectl(&["delete", "ipamclaim", "-n", NAMESPACE, "db.lan"]);
    delete_pods_without_trace(cluster, NAMESPACE);
}
