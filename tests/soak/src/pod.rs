//! The soak's pods. Each says in its environment what it is, so that the checker needs no API server.

use std::sync::atomic::Ordering;

use braid_testkit::Cluster;
use serde_json::{Value, json};

use crate::kernel::Sandbox;
use crate::{Network, Soak, lock};

pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";
pub(crate) const VARIABLE: &str = "BRAID_SOAK_POD";
const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
/// The interface that hot-plug adds, on [`Network::Auto`].
const PLUGGED: &str = "plugged";

/// The value of [`VARIABLE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    /// Unlike the name, it is never used again.
    pub(crate) serial: u64,
    pub(crate) name: String,
    /// The number of the IPAMClaim that it names.
    pub(crate) claim: Option<u64>,
    pub(crate) is_migration_target: bool,
    pub(crate) networks: Vec<Network>,
}

impl Tag {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let (serial, name) = (words.next()?.parse().ok()?, words.next()?.to_owned());
        let (claim, is_migration_target) = (words.next()?.parse().ok(), words.next()?.parse().ok()?);
        let networks = words.map(Network::named).collect::<Option<_>>()?;
        Some(Self { serial, name, claim, is_migration_target, networks })
    }

    fn render(&self) -> String {
        let networks: Vec<_> = self.networks.iter().map(|network| network.name()).collect();
        let claim = self.claim.map_or_else(|| "-".to_owned(), |claim| claim.to_string());
        format!("{} {} {claim} {} {}", self.serial, self.name, self.is_migration_target, networks.join(" "))
    }

    fn selections(&self) -> Vec<Value> {
        let select = |network: &Network| {
            let mut item = network.selection(self.serial);
            if let (Network::Claimed, Some(claim)) = (network, self.claim) {
                let [.., a, b, c, d] = claim.to_be_bytes();
                item["ipam-claim-reference"] = format!("vm-{claim}").into();
                item["mac"] = format!("02:65:{a:02x}:{b:02x}:{c:02x}:{d:02x}").into();
            }
            item
        };
        self.networks.iter().map(select).collect()
    }
}

/// A pod that has been created.
pub struct Pod {
    pub(crate) tag: Tag,
    pub(crate) node: &'static str,
}

impl Soak {
    /// Creates a pod, without waiting for it.
    pub fn create_pod(&self, name: &str, node: &'static str, networks: &[Network]) -> Pod {
        self.create_pod_with(self.tag(name, networks), node, |_| ())
    }

    /// Creates a pod of the StatefulSet, as its controller would.
    pub fn create_replica(&self, ordinal: usize, node: &'static str) -> Pod {
        let tag = self.tag(&format!("replica-{ordinal}"), &[Network::Sticky, Network::ByOrdinal]);
        self.create_pod_with(tag, node, |manifest| manifest["metadata"]["ownerReferences"] = json!([self.stateful_set]))
    }

    /// Creates a pod with every general network, which gets no sandbox until its node has the file `gate`.
    pub(crate) fn create_gated_pod(&self, name: &str, node: &'static str, gate: &str) -> Pod {
        self.create_pod_with(self.tag(name, &Network::GENERAL), node, |manifest| {
            manifest["spec"]["volumes"] = json!([{"name": "gate", "hostPath": {"path": gate, "type": "File"}}]);
            manifest["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "gate", "mountPath": "/gate"}]);
        })
    }

    /// For a new pod. Before the upgrade, it lacks the networks that the last release cannot serve.
    pub(crate) fn tag(&self, name: &str, networks: &[Network]) -> Tag {
        let is_served = |network: &Network| network.is_in_last_release() || self.is_current();
        let mut networks: Vec<_> = networks.iter().copied().filter(is_served).collect();
        if networks.is_empty() {
            networks.push(Network::Auto);
        }
        Tag { serial: self.next_serial(), name: name.to_owned(), claim: None, is_migration_target: false, networks }
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.serials.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn create_pod_with(&self, tag: Tag, node: &'static str, edit: impl FnOnce(&mut Value)) -> Pod {
        let mut manifest = Cluster::pod_manifest("default", &tag.name, node, &json!(tag.selections()).to_string());
        // Only the soak deletes its pods.
        manifest["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        manifest["spec"]["containers"][0]["env"] = json!([{"name": VARIABLE, "value": tag.render()}]);
        edit(&mut manifest);
        self.keep(tag.serial, PODS, manifest);
        Pod { tag, node }
    }

    /// The pods that have been created and not deleted.
    pub(crate) fn wanted_pods(&self) -> Vec<Tag> {
        let tag = |manifest: &Value| Tag::parse(manifest["spec"]["containers"][0]["env"][0]["value"].as_str()?);
        lock(&self.wanted).values().filter_map(|wanted| tag(&wanted.manifest)).collect()
    }

    /// Waits until the checker has examined the pod while it runs with all its networks.
    pub fn wait_running(&self, pod: &Pod) -> Sandbox {
        self.wait(&format!("pod {} on {} to run", pod.tag.name, pod.node), || self.checker.whole(pod.tag.serial))
    }

    /// Gives the running pod one more interface, or takes that one away, and waits until its kernel shows it.
    pub(crate) fn hot_plug(&self, pod: &Pod, is_plugged: bool) {
        let mut selections = pod.tag.selections();
        selections.extend(is_plugged.then(|| json!({"name": Network::Auto.name(), "interface": PLUGGED})));
        self.annotate(pod.tag.serial, NETWORKS, &json!(selections).to_string());
        let what = format!(
            "pod {} on {} to {} an interface",
            pod.tag.name,
            pod.node,
            ["lose", "gain"][usize::from(is_plugged)]
        );
        self.wait(&what, || {
            let sandbox = self.checker.whole(pod.tag.serial)?;
            let is_done = match is_plugged {
                true => sandbox.has_addresses_of(Network::Auto, PLUGGED),
                false => !sandbox.interfaces.contains_key(PLUGGED),
            };
            is_done.then_some(())
        });
    }

    /// Deletes the pod, and waits until it no longer runs. Its networks may take longer to go.
    pub fn delete_pod(&self, pod: &Pod) {
        self.discard(pod.tag.serial, None);
        let what = format!("pod {} on {} to stop", pod.tag.name, pod.node);
        self.wait(&what, || (!self.checker.runs(pod.tag.serial)).then_some(()));
    }

    /// Deletes the pod, and waits until the API server no longer has it, as a controller does before it starts the next.
    pub(crate) fn delete_pod_and_wait(&self, pod: &Pod) {
        self.delete_pod(pod);
        self.wait(&format!("pod {} on {} to go", pod.tag.name, pod.node), || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            self.get(&format!("{PODS}/{}", pod.tag.name)).is_none().then_some(())
        });
    }

    /// Removes the pod from the API server, whatever its node is doing.
    pub(crate) fn force_delete_pod(&self, pod: &Pod) {
        self.discard(pod.tag.serial, Some(0));
    }
}
