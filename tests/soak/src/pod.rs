//! The soak's pods. Each says in its environment what it is, so that the checker needs no API server.

use std::sync::atomic::Ordering;

use braid_testkit::Cluster;
use serde_json::{Value, json};

use crate::kernel::Sandbox;
use crate::{Network, Soak, lock};

pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";
pub(crate) const VARIABLE: &str = "BRAID_SOAK_POD";

/// The value of [`VARIABLE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    /// Unlike the name, it is never used again.
    pub(crate) serial: u64,
    pub(crate) name: String,
    pub(crate) networks: Vec<Network>,
}

impl Tag {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let (serial, name) = (words.next()?.parse().ok()?, words.next()?.to_owned());
        Some(Self { serial, name, networks: words.map(Network::named).collect::<Option<_>>()? })
    }

    fn render(&self) -> String {
        let networks: Vec<_> = self.networks.iter().map(|network| network.name()).collect();
        format!("{} {} {}", self.serial, self.name, networks.join(" "))
    }
}

/// A pod that has been created.
pub struct Pod {
    pub(crate) tag: Tag,
    pub(crate) node: &'static str,
}

/// What was sent to create a pod, and what the API server made of it.
pub(crate) struct Wanted {
    manifest: Value,
    object: Value,
}

impl Soak {
    /// Creates a pod, without waiting for it.
    pub fn create_pod(&self, name: &str, node: &'static str, networks: &[Network]) -> Pod {
        self.create_pod_with(name, node, networks, |_| ())
    }

    /// Creates a pod with every network, which gets no sandbox until its node has the file `gate`.
    pub(crate) fn create_gated_pod(&self, name: &str, node: &'static str, gate: &str) -> Pod {
        self.create_pod_with(name, node, &Network::ALL, |spec| {
            spec["volumes"] = json!([{"name": "gate", "hostPath": {"path": gate, "type": "File"}}]);
            spec["containers"][0]["volumeMounts"] = json!([{"name": "gate", "mountPath": "/gate"}]);
        })
    }

    fn create_pod_with(
        &self,
        name: &str,
        node: &'static str,
        networks: &[Network],
        edit_spec: impl FnOnce(&mut Value),
    ) -> Pod {
        let serial = self.serials.fetch_add(1, Ordering::Relaxed);
        let tag = Tag { serial, name: name.to_owned(), networks: networks.to_vec() };
        let annotation: Value = networks.iter().map(|network| network.selection(serial)).collect();
        let mut manifest = Cluster::pod_manifest("default", name, node, &annotation.to_string());
        manifest["metadata"]["labels"] = json!({"serial": serial.to_string()});
        // Only the soak deletes its pods.
        manifest["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        manifest["spec"]["containers"][0]["env"] = json!([{"name": VARIABLE, "value": tag.render()}]);
        edit_spec(&mut manifest["spec"]);
        let mut pods = lock(&self.pods);
        pods.insert(serial, Wanted { object: self.create(PODS, &manifest), manifest });
        Pod { tag, node }
    }

    /// Runs `restore`, and then does what the pods' controllers would: deletes the pods that have come back, and creates
    /// those that are lost.
    pub(crate) fn keeping_pods(&self, restore: impl FnOnce()) {
        let mut pods = lock(&self.pods);
        restore();
        for found in self.list(PODS) {
            if pods.values().all(|wanted| wanted.object["metadata"]["labels"] != found["metadata"]["labels"]) {
                self.delete(PODS, &found, None);
            }
        }
        pods.values_mut().for_each(|wanted| wanted.object = self.create(PODS, &wanted.manifest));
    }

    /// Waits until the checker has examined the pod while it runs.
    pub fn wait_running(&self, pod: &Pod) -> Sandbox {
        self.wait(&format!("pod {} on {} to run", pod.tag.name, pod.node), || self.checker.sandbox_of(pod.tag.serial))
    }

    /// Deletes the pod, and waits until it no longer runs. Its networks may take longer to go.
    pub fn delete_pod(&self, pod: &Pod) {
        self.request_deletion(pod, None);
        let what = format!("pod {} on {} to stop", pod.tag.name, pod.node);
        self.wait(&what, || self.checker.sandbox_of(pod.tag.serial).is_none().then_some(()));
    }

    /// Removes the pod from the API server, whatever its node is doing.
    pub(crate) fn force_delete_pod(&self, pod: &Pod) {
        self.request_deletion(pod, Some(0));
    }

    fn request_deletion(&self, pod: &Pod, grace: Option<u32>) {
        let mut pods = lock(&self.pods);
        self.delete(PODS, &pods.remove(&pod.tag.serial).expect("a pod is deleted once").object, grace);
    }
}
