//! What SR-IOV users rely on. Links on the node stand in for virtual functions.

use braid_testkit::Cluster;
use serde_json::json;

use super::device_plugin::DevicePlugin;
use super::interfaces;

const RESOURCE: &str = "lab.test/vf";
const IDS: [&str; 3] = ["vf1", "vf2", "vf3"];
const POD_RESOURCES: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

/// Stands in for an SR-IOV plugin: it insists on the device's description, and moves its link into the pod and back.
const PLUGIN: &str = r#"#!/bin/sh -e
input=$(cat)
value() { printf %s "$input" | jq -er "$1"; }
grep -q "$(value .pciBusID)" "$(value .runtimeConfig.CNIDeviceInfoFile)"
value '.device = .runtimeConfig.deviceID | del(.deviceID, .pciBusID, .runtimeConfig)' | /opt/cni/bin/host-device
"#;

pub fn go_to_their_attachments(cluster: &Cluster, namespace: &str) {
    let info = |id: &str| json!({"type": "pci", "version": "1.1.0", "pci": {"pci-address": id}});
    let mut script = format!(
        "mkdir -p /run/k8s.cni.cncf.io/devinfo/dp; cd /run/k8s.cni.cncf.io/devinfo/dp
         cat >/opt/cni/bin/vf <<'END'\n{PLUGIN}END\nchmod +x /opt/cni/bin/vf\n"
    );
    for id in IDS {
        script += &format!("ip link add {id} address {} type veth peer name far-{id}\n", mac(id));
        script += &format!("echo '{}' >lab.test-vf-{id}-device.json\n", info(id));
    }
    cluster.on_node("node1", &script);
    let _plugin =
        DevicePlugin::register(&cluster.node_path("node1", "/var/lib/kubelet/device-plugins"), RESOURCE, &IDS);
    cluster.wait("the node to offer the devices", || {
        (cluster.get(&["node", "node1"])["status"]["allocatable"][RESOURCE] == "3").then_some(())
    });

    let config = json!({"cniVersion": "1.0.0", "type": "vf", "capabilities": {"deviceID": true, "CNIDeviceInfoFile": true},
        "ipam": {"type": "host-local", "subnet": "10.1.9.0/24"}});
    let metadata =
        json!({"namespace": namespace, "name": "vf", "annotations": {"k8s.v1.cni.cncf.io/resourceName": RESOURCE}});
    cluster.apply(&json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition",
        "metadata": metadata, "spec": {"config": config.to_string()}}));
    let start = |name: &str, count: usize| {
        let mut manifest = Cluster::pod_manifest(namespace, name, "node1", &vec!["vf"; count].join(","));
        manifest["spec"]["containers"][0]["resources"] = json!({"limits": {RESOURCE: count}});
        cluster.apply(&manifest);
        let pod = cluster.pod(namespace, name);
        let allotted = pod.wait_running().exec("echo $DEVICES");
        let mut allotted: Vec<_> = allotted.split_whitespace().collect();
        allotted.sort_unstable();
        assert_eq!((allotted.len(), interfaces(&pod).len()), (count, count + 1));
        let status = pod.network_status();
        for (id, n) in allotted.into_iter().zip(1..) {
            assert_eq!(pod.exec(&format!("cat /sys/class/net/net{n}/address")).trim(), mac(id));
            assert_eq!(status[n]["device-info"], info(id));
        }
    };
    start("two-vfs", 2);
    // Without this socket, Multus reads the kubelet's checkpoint.
    cluster.on_node("node1", &format!("mv {POD_RESOURCES} {POD_RESOURCES}.away"));
    start("one-vf", 1);
    cluster.on_node("node1", &format!("mv {POD_RESOURCES}.away {POD_RESOURCES}"));

    cluster.kubectl(&["delete", "pod", "-n", namespace, "two-vfs", "one-vf", "--timeout=300s"]);
    cluster.on_node("node1", &IDS.map(|id| format!("ip link delete {id}\n")).concat());
}

fn mac(id: &str) -> String {
    id.replace("vf", "02:00:00:00:bb:0")
}
