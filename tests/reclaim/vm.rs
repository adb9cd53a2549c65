//! A stand-in for KubeVirt and its ipam-extensions: IPAMClaims and pods in the shape that they write, with no guest.

use std::sync::Once;

use braid_testkit::project;
use serde_json::{Value, json};

use crate::scene::*;
use crate::site::*;

pub struct Vm<'a> {
    scene: &'a Scene,
    /// The IPAMClaim's.
    pub name: String,
}

pub fn install_crd() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let crd = project().join("charts/braid/files/optional-crds/ipamclaims.yaml");
        API.kubectl(&["create", "-f", &crd.to_string_lossy()]);
        API.kubectl(&["wait", "--for=condition=Established", "--timeout=120s", "crd/ipamclaims.k8s.cni.cncf.io"]);
    });
}

impl<'a> Vm<'a> {
    pub fn new(scene: &'a Scene, name: &str) -> Self {
        let vm = Self::without_claim(scene, name);
        vm.create_claim();
        vm
    }

    pub fn without_claim(scene: &'a Scene, name: &str) -> Self {
        install_crd();
        Self { scene, name: format!("{name}.lan") }
    }

    fn claims(&self) -> String {
        format!("/apis/k8s.cni.cncf.io/v1alpha1/namespaces/{}/ipamclaims", self.scene.namespace)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.claims(), self.name)
    }

    pub fn create_claim(&self) {
        let claim = json!({"apiVersion": "k8s.cni.cncf.io/v1alpha1", "kind": "IPAMClaim",
            "metadata": {"name": self.name, "finalizers": ["kubevirt.io/persistent-ipam"]},
            "spec": {"network": "net", "interface": ""}});
        API.must("POST", &self.claims(), Some(&claim));
    }

    /// Takes off KubeVirt's finalizer, which must be the only one.
    pub fn delete_claim(&self) {
        API.must("DELETE", &self.path(), None);
        API.must("PATCH", &self.path(), Some(&json!([{"op": "remove", "path": "/metadata/finalizers/0"}])));
        assert_eq!(API.get(&self.path()), None);
    }

    pub fn status(&self) -> Value {
        API.get(&self.path()).unwrap()["status"].take()
    }

    /// The status and the reason of `IPsAllocated`.
    pub fn condition(&self) -> String {
        let condition = &self.status()["conditions"][0];
        assert_eq!(condition["type"], "IPsAllocated");
        format!("{} {}", text(&condition["status"]), text(&condition["reason"]))
    }

    pub fn set_ips(&self, ips: &[&str]) {
        API.must("PATCH", &format!("{}/status", self.path()), Some(&json!({"status": {"ips": ips}})));
    }

    /// A pending pod of the VM, whose call has what Braid's Multus would pass on.
    pub fn pod(&self, name: &str, node: &Node, config: &Value) -> Pod {
        self.launcher(name, node, config, false)
    }

    pub fn migration_target(&self, name: &str, node: &Node, config: &Value) -> Pod {
        self.launcher(name, node, config, true)
    }

    /// Makes the pod one of the VirtualMachineInstance with this UID.
    pub fn adopt(pod: Pod, instance: &str) -> Pod {
        let owner = json!({"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": instance,
            "uid": instance, "controller": true});
        API.must("PATCH", &pod.path, Some(&json!({"metadata": {"ownerReferences": [owner]}})));
        pod
    }

    /// Creates a pod's object, and gives its UID.
    pub fn pod_object(&self, name: &str, node: &Node) -> String {
        let item = json!([{"name": "net", "interface": "net1", "ipam-claim-reference": self.name}]);
        let annotations = json!({"k8s.v1.cni.cncf.io/networks": item.to_string()});
        text(&API.create_pod(&self.scene.namespace, name, &node.name, &annotations)["metadata"]["uid"])
    }

    fn launcher(&self, name: &str, node: &Node, config: &Value, is_target: bool) -> Pod {
        let mut config = config.clone();
        config["ipamClaim"] = json!({"name": self.name, "migrationTarget": is_target});
        self.scene.with_sandbox(name, &self.pod_object(name, node), node, &config)
    }
}

impl Scene {
    /// The pods that a reservation shows as attached, sorted.
    pub fn attached(&self, reservation: &str) -> Vec<String> {
        let annotations = self.reservation(reservation).unwrap_or_default()["metadata"]["annotations"].take();
        let attachments =
            annotations.as_object().into_iter().flatten().filter(|(key, _)| key.starts_with("attachment."));
        let pod = |stored: &Value| {
            let podref = text(&serde_json::from_str::<Value>(&text(stored)).unwrap()["holder"]["podref"]);
            podref.split_once('/').unwrap().1.to_owned()
        };
        let mut pods = Vec::from_iter(attachments.map(|(_, stored)| pod(stored)));
        pods.sort();
        pods
    }
}
