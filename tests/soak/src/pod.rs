//! The soak's pods. Each says in its environment what it is, so that the checker needs no API server.

use std::sync::atomic::Ordering;

use braid_testkit::Cluster;
use serde_json::{Value, json};

use crate::kernel::Sandbox;
use crate::{Network, Soak};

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
    object: Value,
}

impl Soak {
    /// Creates a pod, without waiting for it.
    pub fn create_pod(&self, name: &str, node: &'static str, networks: &[Network]) -> Pod {
        let serial = self.serials.fetch_add(1, Ordering::Relaxed);
        let tag = Tag { serial, name: name.to_owned(), networks: networks.to_vec() };
        let annotation: Value = networks.iter().map(|network| network.selection(serial)).collect();
        let mut manifest = Cluster::pod_manifest("default", name, node, &annotation.to_string());
        manifest["metadata"]["labels"] = json!({"serial": serial.to_string()});
        // Only the soak deletes its pods.
        manifest["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        manifest["spec"]["containers"][0]["env"] = json!([{"name": VARIABLE, "value": tag.render()}]);
        Pod { tag, node, object: self.create(PODS, &manifest) }
    }

    /// Waits until the checker has examined the pod while it runs.
    pub fn wait_running(&self, pod: &Pod) -> Sandbox {
        self.wait(&format!("pod {} on {} to run", pod.tag.name, pod.node), || self.checker.sandbox_of(pod.tag.serial))
    }

    /// Deletes the pod, and waits until it no longer runs. Its networks may take longer to go.
    pub fn delete_pod(&self, pod: &Pod) {
        self.delete(PODS, &pod.object, None);
        let what = format!("pod {} on {} to stop", pod.tag.name, pod.node);
        self.wait(&what, || self.checker.sandbox_of(pod.tag.serial).is_none().then_some(()));
    }

    /// Removes the pod from the API server, whatever its node is doing.
    pub(crate) fn force_delete_pod(&self, pod: &Pod) {
        self.delete(PODS, &pod.object, Some(0));
    }
}
