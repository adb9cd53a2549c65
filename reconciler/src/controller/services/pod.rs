//! A pod as the backend of a Service. The shared view of a pod skips the labels and the containers that are needed here.

use std::collections::BTreeMap;
use std::net::IpAddr;

use braid_cluster::NetworkStatus;
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// A pod's author can write thousands into the annotation. This is two for each attachment that a pod may have.
const MAX_ADDRESSES: usize = 512;
const MAX_DNS_LABEL_LENGTH: usize = 63;

#[derive(Debug, Clone, Deserialize)]
#[serde(from = "PodJson")]
pub(super) struct Pod {
    pub(super) metadata: ObjectMeta,
    /// `None` if it has finished, or has no sandbox or no address on a named network.
    pub(super) backend: Option<Backend>,
}

braid_cluster::view_of!(Pod, k8s_openapi::api::core::v1::Pod);

/// All that an endpoint depends on, so that any other change of a pod causes no work.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Backend {
    pub(super) uid: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) hostname: Option<String>,
    pub(super) node: Option<String>,
    pub(super) is_ready: bool,
    pub(super) is_terminating: bool,
    pub(super) named_ports: Vec<ContainerPort>,
    pub(super) addresses: Vec<Address>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Address {
    /// `namespace/name`.
    pub(super) network: String,
    pub(super) ip: IpAddr,
    /// Whether Multus says that its interface is broken.
    pub(super) is_broken: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerPort {
    pub(super) name: String,
    pub(super) protocol: String,
    pub(super) container_port: i32,
}

#[derive(Deserialize)]
struct PodJson {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: Option<String>,
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "k8s.v1.cni.cncf.io/network-status")]
    network_status: String,
    #[serde(rename = "multus.braid/broken-interfaces")]
    broken_interfaces: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    hostname: Option<String>,
    node_name: Option<String>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    restart_policy: String,
    ports: Vec<ContainerPort>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Status {
    fn has(&self, condition: &str, status: &str) -> bool {
        self.conditions.iter().any(|each| each.r#type == condition && each.status == status)
    }
}

impl Annotations {
    fn addresses(&self) -> Vec<Address> {
        let broken: BTreeMap<String, IgnoredAny> = serde_json::from_str(&self.broken_interfaces).unwrap_or_default();
        let entries = NetworkStatus::parse(&self.network_status);
        // The primary network's name has no namespace.
        let is_network = |name: &str| braid_netconf::whereabouts::names::is_object_name(&name.replacen('/', ".", 1));
        let named = entries.iter().filter(|entry| entry.name.contains('/') && is_network(&entry.name));
        let addresses = named.flat_map(|entry| {
            let is_broken = broken.contains_key(&entry.interface);
            entry.ips.iter().map(move |ip| Address { network: entry.name.clone(), ip: ip.to_canonical(), is_broken })
        });
        addresses.take(MAX_ADDRESSES).collect()
    }
}

impl From<PodJson> for Pod {
    fn from(PodJson { metadata, spec, status }: PodJson) -> Self {
        let Metadata { name, uid, resource_version, deletion_timestamp, labels, annotations } = metadata;
        let (addresses, has_finished) = (annotations.addresses(), ["Succeeded", "Failed"].contains(&&*status.phase));
        let sidecars = spec.init_containers.into_iter().filter(|each| each.restart_policy == "Always");
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|each| each.ports);
        let is_dns_label = name.len() <= MAX_DNS_LABEL_LENGTH && !name.contains('.');
        // network-status outlives a sandbox, and comes along when a pod is copied or restored from a backup.
        let has_no_sandbox = spec.node_name.is_none() || status.has("PodReadyToStartContainers", "False");
        let backend = (!has_finished && !has_no_sandbox && !addresses.is_empty()).then(|| Backend {
            uid,
            labels,
            // Kubernetes wants `spec.subdomain` to be the Service's name. A StatefulSet has only one, for its primary network.
            hostname: spec.hostname.or_else(|| is_dns_label.then(|| name.clone())),
            node: spec.node_name,
            is_ready: status.has("Ready", "True"),
            is_terminating: deletion_timestamp.is_some(),
            named_ports: ports.filter(|port| !port.name.is_empty()).collect(),
            addresses,
        });
        Self { metadata: ObjectMeta { name: Some(name), resource_version, ..ObjectMeta::default() }, backend }
    }
}
