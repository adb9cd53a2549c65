//! A network with `resourceName`, and a pod that has too few of that resource. `cluster` has a real kubelet's devices.

use braid_testkit::braid;
use serde_json::{Value, json};

use crate::node::{API, Node};

fn network_with_resource(node: &Node, name: &str, config: &Value) {
    node.network(name, config);
    let annotations = json!({"k8s.v1.cni.cncf.io/resourceName": "lab.test/vf"});
    API.must("PATCH", &node.network_path(name), Some(&json!({"metadata": {"annotations": annotations}})));
}

#[test]
fn a_missing_request_is_named_if_the_plugin_needed_the_device_and_harmless_if_not() {
    let node = Node::new();
    node.host.install(&braid("host-device"));
    node.host.write("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint", r#"{"Data": {}}"#);
    network_with_resource(&node, "vf", &json!({"cniVersion": "1.0.0", "type": "host-device"}));
    network_with_resource(&node, "marked", &node.macvlan(1));
    let _daemon = node.daemon(&json!({}));

    let message = node.pod("p", "vf").cni.must_fail("ADD").msg;
    assert!(message.starts_with("the pod requests no \"lab.test/vf\""), "{message}");
    assert!(["resources.limits", "no device is chosen"].iter().all(|part| message.contains(part)), "{message}");
    node.assert_clean();
    node.pod("q", "marked").cni.add();
}
