//! What upstream's end-to-end suites cover, judged by the pods' kernels.

use braid_testkit::{Cluster, ClusterPod, NODES, in_parallel};
use serde_json::{Value, json};

use super::{apply_all, delete_pods_without_trace, devices, interfaces, macvlan, repair, teardown};
use crate::node::NETWORKS;

const DROP_INS: [(&str, &str); 2] = [("primary", "eth0.arp_filter"), ("last", "eth0.arp_ignore")];

/// Runs the scenarios side by side, in a new namespace that has the network `fixed`.
fn run(cluster: &Cluster, namespace: &str, version: &str, scenarios: &[fn(&Cluster, &str)]) {
    cluster.create_namespace(namespace);
    let mut link = macvlan(&json!({"type": "static"}));
    link["capabilities"] = json!({"ips": true});
    let tuning = json!({"type": "tuning", "capabilities": {"mac": true}});
    cluster.create_network(namespace, "fixed", &json!({"cniVersion": version, "plugins": [link, tuning]}));
    in_parallel(scenarios, scenarios.len(), |scenario| scenario(cluster, namespace));
    delete_pods_without_trace(cluster, namespace);
}

pub fn in_thick_mode(cluster: &Cluster) {
    for (chain, setting) in DROP_INS {
        let plugin = json!({"type": "tuning", "sysctl": {format!("net.ipv4.conf.{setting}"): "1"}});
        cluster.on_node("node2", &format!("cd /etc/cni/net.d; mkdir {chain}; echo '{plugin}' >{chain}/10.conf"));
    }
    let scenarios = [
        two_nodes,
        static_pod,
        default_route,
        drop_ins,
        hot_plug,
        repair::follows_a_parent_and_its_address,
        devices::go_to_their_attachments,
        teardown::a_failed_add_is_cleaned_up_although_its_del_failed,
        teardown::a_del_that_says_not_found_is_repeated,
    ];
    run(cluster, "thick", "0.3.1", &scenarios);
    cluster.on_node("node2", "cd /etc/cni/net.d; rm -r primary last");
}

pub fn in_thin_mode(cluster: &Cluster) {
    let values = json!({"thickPlugin": {"enabled": false}, "rke2-whereabouts": {"enabled": true},
        "config": {"cni_conf": {"cniVersion": "0.4.0"}}, "global": {"clusterCIDR": "10.42.0.0/16"}});
    cluster.install(&values);
    cluster.on_node("node1", r#"grep -q '"type": "multus"' /etc/cni/net.d/00-multus.conf"#);
    run(
        cluster,
        "thin",
        "0.4.0",
        &[
            two_nodes,
            static_pod,
            default_route,
            cluster_routes,
            teardown::a_failed_add_is_cleaned_up_although_its_del_failed,
        ],
    );
}

fn fixed(address: &str) -> Value {
    json!({"name": "fixed", "ips": [address]})
}

fn two_nodes(cluster: &Cluster, namespace: &str) {
    let pods = [1, 2].map(|n| {
        let mut item = fixed(&format!("10.1.1.{n}/24"));
        item["mac"] = format!("02:00:00:00:aa:0{n}").into();
        cluster.create_pod(namespace, &format!("peer{n}"), NODES[n - 1], &json!([item]).to_string())
    });
    for (pod, n) in pods.iter().zip(1..) {
        let (found, status) = (interfaces(pod.wait_running()), pod.network_status());
        let (primary, mac) = (status[0]["ips"][0].as_str().unwrap(), format!("02:00:00:00:aa:0{n}"));
        assert_eq!(found, [format!("eth0={primary}/24"), format!("net1=10.1.1.{n}/24")]);
        assert_eq!(pod.exec("cat /sys/class/net/net1/address").trim(), mac);
        let entry = json!({"name": format!("{namespace}/fixed"), "interface": "net1", "ips": [format!("10.1.1.{n}")],
            "mac": mac, "dns": {}});
        assert_eq!(status[1], entry);
    }
    pods[0].ping("net1", "10.1.1.2");
}

fn static_pod(cluster: &Cluster, namespace: &str) {
    let mut manifest = Cluster::pod_manifest(namespace, "static", "", &json!([fixed("10.1.2.1/24")]).to_string());
    manifest["spec"].as_object_mut().unwrap().remove("nodeName");
    let file = "/etc/kubernetes/manifests/static.json";
    cluster.on_node("node1", &format!("echo '{manifest}' >/etc/kubernetes/new; mv /etc/kubernetes/new {file}"));
    let mirror = cluster.pod(namespace, "static-node1");
    assert_eq!(interfaces(mirror.wait_running())[1..], ["net1=10.1.2.1/24"]);
    cluster.on_node("node1", &format!("rm {file}"));
}

fn default_route(cluster: &Cluster, namespace: &str) {
    let mut item = fixed("10.1.3.1/24");
    item["default-route"] = json!(["10.1.3.254"]);
    let cases = [
        ("moved", json!([item]).to_string(), "default via 10.1.3.254 dev net1"),
        ("stays", json!([fixed("10.1.3.2/24")]).to_string(), "default via 10.42.1.1 dev eth0"),
        ("plain", String::new(), "default via 10.42.1.1 dev eth0"),
    ];
    apply_all(
        cluster,
        cases.iter().map(|(name, networks, _)| Cluster::pod_manifest(namespace, name, "node1", networks)),
    );
    for (name, _, route) in cases {
        assert_eq!(cluster.pod(namespace, name).wait_running().exec("ip route | grep default").trim(), route, "{name}");
    }
}

/// One range comes from the chart, and one from the ServiceCIDR object.
fn cluster_routes(cluster: &Cluster, namespace: &str) {
    let addresses = json!([{"address": "10.1.7.1/24", "gateway": "10.1.7.254"}]);
    let mut config = macvlan(&json!({"type": "static", "addresses": addresses, "routes": [{"dst": "0.0.0.0/0"}]}));
    config["keepClusterRoutes"] = true.into();
    cluster.create_network(namespace, "egress", &config);
    let pod = cluster.create_pod(namespace, "kept", "node1", "egress");
    let routes = pod.wait_running().exec("ip route | grep via | cut -d' ' -f1,5");
    assert_eq!(routes, "default net1\n10.42.0.0/16 eth0\n10.43.0.0/16 eth0\n169.254.20.10 eth0\n");
}

fn drop_ins(cluster: &Cluster, namespace: &str) {
    let pod = cluster.create_pod(namespace, "tuned", "node2", "");
    pod.wait_running();
    for (chain, setting) in DROP_INS {
        assert_eq!(pod.exec(&format!("sysctl -n net.ipv4.conf.{setting}")), "1\n", "{chain}");
    }
}

fn hot_plug(cluster: &Cluster, namespace: &str) {
    cluster.create_network(namespace, "pooled", &macvlan(&json!({"type": "whereabouts", "range": "10.1.4.0/24"})));
    let pod = cluster.create_pod(namespace, "plugged", "node1", "");
    pod.wait_running();
    let [mut first, mut second] = [fixed("10.1.5.1/24"), fixed("10.1.6.1/24")];
    (first["interface"], second["interface"]) = ("data".into(), "other".into());
    let edits = [
        (json!([{"name": "pooled"}]), "net1=10.1.4.1/24"),
        (json!([{"name": "pooled", "interface": "net1"}, first]), "net1=10.1.4.1/24 data=10.1.5.1/24"),
        (json!([first, second]), "data=10.1.5.1/24 other=10.1.6.1/24"),
        (json!([{"name": "pooled", "interface": "data"}]), "data=10.1.4.1/24"),
    ];
    for (networks, expected) in edits {
        cluster.kubectl(&[
            "annotate",
            "--overwrite",
            "pod",
            "-n",
            namespace,
            &pod.name,
            &format!("{NETWORKS}={networks}"),
        ]);
        cluster.wait(expected, || (extras_in_status(&pod) == expected).then_some(()));
        assert_eq!(interfaces(&pod)[1..].join(" "), expected);
    }
}

fn extras_in_status(pod: &ClusterPod<'_>) -> String {
    let describe = |entry: &Value| format!("{}={}/24", entry["interface"], entry["ips"][0]).replace('"', "");
    pod.network_status().as_array().into_iter().flatten().skip(1).map(describe).collect::<Vec<_>>().join(" ")
}
