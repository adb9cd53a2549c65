//! A pod, trimmed while it is deserialized to what concerns its networks.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::NetworkStatus;
use crate::view::Condition;

/// The pod annotation in which Multus lists the interfaces that went with their parent link and are not repaired yet:
/// a JSON object of each one's name and the cause.
pub const BROKEN_INTERFACES: &str = "multus.braid/broken-interfaces";

/// A pod. Its containers, labels, managed fields and other people's annotations, which its author can make costly to
/// parse and keep, are skipped unread.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "PodJson")]
pub struct Pod {
    metadata: ObjectMeta,
    annotations: Annotations,
    controller: Option<Box<OwnerReference>>,
    node_name: String,
    host_network: bool,
    has_resource_claims: bool,
    phase: Phase,
    status_phase: String,
    pod_ips: Vec<IpAddr>,
}

crate::view_of!(Pod, k8s_openapi::api::core::v1::Pod);

/// How far a pod has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    /// It is pending, or between two sandboxes.
    #[default]
    Starting,
    Running,
    /// Succeeded or failed: the kubelet will never start it again.
    Finished,
}

impl Pod {
    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    /// For a mirror pod, the UID by which its node's runtime knows the static pod.
    pub fn static_uid(&self) -> Option<&str> {
        self.annotations.mirror.as_deref()
    }

    /// Whether the API server or the runtime knows the pod by this UID.
    pub fn has_uid(&self, uid: &str) -> bool {
        self.uid() == uid || self.static_uid() == Some(uid)
    }

    /// Empty until it is scheduled.
    pub fn node(&self) -> &str {
        &self.node_name
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// `status.phase` as the kubelet wrote it, such as `Pending`.
    pub fn status_phase(&self) -> &str {
        &self.status_phase
    }

    pub fn created(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_host_network(&self) -> bool {
        self.host_network
    }

    /// Whether it has claims of Dynamic Resource Allocation: its own, or the scheduler's for its extended resources.
    pub fn has_resource_claims(&self) -> bool {
        self.has_resource_claims
    }

    /// Its addresses on the primary network, which the kubelet reports once there is a sandbox.
    pub fn pod_ips(&self) -> &[IpAddr] {
        &self.pod_ips
    }

    /// The kind and UID of the object that controls it.
    pub fn controller(&self) -> Option<(&str, &str)> {
        self.controller.as_ref().map(|owner| (owner.kind.as_str(), owner.uid.as_str()))
    }

    /// The name and UID of the StatefulSet that controls it.
    pub fn stateful_set(&self) -> Option<(&str, &str)> {
        let owner = self.controller.as_ref()?;
        (owner.api_version == "apps/v1" && owner.kind == "StatefulSet").then_some((&owner.name, &owner.uid))
    }

    /// The annotation `k8s.v1.cni.cncf.io/networks`.
    pub fn networks_annotation(&self) -> Option<&str> {
        self.annotations.networks.as_deref()
    }

    /// The annotation `v1.multus-cni.io/default-network`.
    pub fn default_network_annotation(&self) -> Option<&str> {
        self.annotations.default_network.as_deref()
    }

    /// The annotation `kubernetes.io/config.source`, in which the kubelet says where a pod comes from.
    pub fn source_annotation(&self) -> Option<&str> {
        self.annotations.source.as_deref()
    }

    /// Whether KubeVirt made it as the target of a live migration, which may be long over.
    pub fn is_from_migration(&self) -> bool {
        self.annotations.migration.is_some()
    }

    /// Whether it is a live migration's target whose guest has not started yet.
    pub fn is_migration_target(&self) -> bool {
        self.is_from_migration() && self.annotations.migration_ready.is_none()
    }

    /// The text of [`NETWORK_STATUS`](crate::NETWORK_STATUS).
    pub fn network_status_annotation(&self) -> Option<&str> {
        self.annotations.network_status.as_deref()
    }

    /// The text of [`BROKEN_INTERFACES`].
    pub fn broken_interfaces_annotation(&self) -> Option<&str> {
        self.annotations.broken_interfaces.as_deref()
    }

    /// The cause for each broken interface, by its name. Empty if the annotation is missing or unreadable.
    pub fn broken_interfaces(&self) -> BTreeMap<String, String> {
        self.broken_interfaces_annotation().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Its interfaces, parsed anew on each call. Empty if the annotation is missing, unreadable or past its limits.
    pub fn network_status(&self) -> Vec<NetworkStatus> {
        let text = self.network_status_annotation().or(self.annotations.old_network_status.as_deref());
        text.map(NetworkStatus::parse).unwrap_or_default()
    }
}

/// A container, trimmed to its limits, for those who read a pod's requests for devices. [`Pod`] keeps none.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Container {
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

impl Container {
    /// Each resource in `resources.limits`, with its quantity.
    pub fn limits(&self) -> impl Iterator<Item = (&str, &str)> {
        self.resources.limits.iter().map(|(resource, quantity)| (resource.as_str(), quantity.as_str()))
    }
}

/// `metadata` is required, so that a reply that is no object of the API's cannot pass for a pod.
#[derive(Deserialize)]
struct PodJson {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    namespace: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    annotations: Option<Annotations>,
    owner_references: Option<Vec<OwnerReference>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
struct Annotations {
    #[serde(rename = "k8s.v1.cni.cncf.io/networks")]
    networks: Option<String>,
    #[serde(rename = "v1.multus-cni.io/default-network")]
    default_network: Option<String>,
    #[serde(rename = "k8s.v1.cni.cncf.io/network-status")]
    network_status: Option<String>,
    #[serde(rename = "k8s.v1.cni.cncf.io/networks-status")]
    old_network_status: Option<String>,
    #[serde(rename = "multus.braid/broken-interfaces")]
    broken_interfaces: Option<String>,
    #[serde(rename = "kubernetes.io/config.source")]
    source: Option<String>,
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
    #[serde(rename = "kubevirt.io/migrationJobName")]
    migration: Option<IgnoredAny>,
    #[serde(rename = "kubevirt.io/migration-target-ready-timestamp")]
    migration_ready: Option<IgnoredAny>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerReference {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
    controller: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    host_network: bool,
    resource_claims: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
    #[serde(rename = "extendedResourceClaimStatus")]
    extended_resource_claim: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

impl From<PodJson> for Pod {
    fn from(PodJson { metadata, spec, status }: PodJson) -> Self {
        let lost_sandbox = |each: &Condition| each.r#type == "PodReadyToStartContainers" && each.status == "False";
        let phase = match status.phase.as_str() {
            "Succeeded" | "Failed" => Phase::Finished,
            "Running" if !status.conditions.iter().any(lost_sandbox) => Phase::Running,
            _ => Phase::Starting,
        };
        let mut annotations = metadata.annotations.unwrap_or_default();
        if annotations.network_status.is_some() {
            // Some versions of Multus write the same text under both keys.
            annotations.old_network_status = None;
        }
        let mut owners = metadata.owner_references.into_iter().flatten();
        Self {
            metadata: ObjectMeta {
                namespace: metadata.namespace,
                name: metadata.name,
                uid: metadata.uid,
                resource_version: metadata.resource_version,
                creation_timestamp: metadata.creation_timestamp,
                deletion_timestamp: metadata.deletion_timestamp,
                ..ObjectMeta::default()
            },
            annotations,
            controller: owners.find(|owner| owner.controller == Some(true)).map(Box::new),
            node_name: spec.node_name,
            host_network: spec.host_network,
            has_resource_claims: !spec.resource_claims.is_empty() || status.extended_resource_claim.is_some(),
            phase,
            status_phase: status.phase,
            pod_ips: status.pod_ips.iter().filter_map(|each| each.ip.parse().ok()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{MIRROR, NETWORK_STATUS};

    fn pod(metadata: Value, status: Value) -> Pod {
        serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    #[test]
    fn a_running_pod_that_has_lost_its_sandbox_is_starting() {
        let phase = |phase, sandbox| {
            let conditions = json!([{"type": "PodReadyToStartContainers", "status": sandbox}]);
            pod(json!({}), json!({"phase": phase, "conditions": conditions})).phase()
        };
        assert_eq!([phase("Pending", "True"), phase("Running", "False")], [Phase::Starting; 2]);
        assert_eq!(phase("Running", "True"), Phase::Running);
        assert_eq!([phase("Succeeded", "False"), phase("Failed", "True")], [Phase::Finished; 2]);
    }

    #[test]
    fn a_mirror_pod_has_two_uids() {
        let mirror = pod(json!({"uid": "api", "annotations": {MIRROR: "node"}}), json!({}));
        assert_eq!(["api", "node", "other", ""].map(|uid| mirror.has_uid(uid)), [true, true, false, false]);
    }

    #[test]
    fn only_a_controller_of_the_apps_group_is_its_stateful_set() {
        let owned = |version, controller| {
            let set = json!({"apiVersion": version, "kind": "StatefulSet", "name": "db", "uid": "1", "controller": controller});
            pod(json!({"ownerReferences": [{"kind": "ConfigMap"}, set]}), json!({}))
        };
        assert_eq!(owned("apps/v1", true).stateful_set(), Some(("db", "1")));
        assert_eq!(owned("apps/v1", false).stateful_set(), None);
        assert_eq!(owned("apps.kruise.io/v1beta1", true).stateful_set(), None);
    }

    #[test]
    fn the_old_status_key_counts_only_without_the_new_one() {
        let name =
            |annotations: Value| pod(json!({"annotations": annotations}), json!({})).network_status().remove(0).name;
        let (old_key, old, new) =
            ("k8s.v1.cni.cncf.io/networks-status", r#"[{"name": "old"}]"#, r#"[{"name": "new"}]"#);
        assert_eq!(name(json!({old_key: old})), "old");
        assert_eq!(name(json!({old_key: old, NETWORK_STATUS: new})), "new");
    }

    #[test]
    fn a_reply_without_metadata_is_no_pod() {
        assert!(serde_json::from_str::<Pod>("{}").is_err());
    }
}
