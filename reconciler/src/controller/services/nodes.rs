//! What Services need of the nodes: their zones, and the ranges of their pods' primary addresses.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use kube::ResourceExt;
use kube::core::ObjectMeta;
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(from = "NodeJson")]
pub(super) struct Node {
    metadata: ObjectMeta,
    zone: Option<String>,
    pod_ranges: Vec<IpNet>,
}

braid_cluster::view_of!(Node, k8s_openapi::api::core::v1::Node);

#[derive(Deserialize)]
struct NodeJson {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    resource_version: Option<String>,
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "topology.kubernetes.io/zone")]
    zone: Option<String>,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(default, rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

impl From<NodeJson> for Node {
    fn from(NodeJson { metadata: Metadata { name, resource_version, labels }, spec }: NodeJson) -> Self {
        Self {
            metadata: ObjectMeta { name, resource_version, ..ObjectMeta::default() },
            zone: labels.zone,
            pod_ranges: spec.pod_cidrs.iter().filter_map(|text| text.parse().ok()).collect(),
        }
    }
}

#[derive(Default)]
pub(super) struct Nodes {
    zones: HashMap<String, String>,
    /// From each range's first address to its last. Kubernetes keeps them apart, and gives a deleted node's to a later
    /// one, so none is forgotten.
    pod_ranges: BTreeMap<IpAddr, IpAddr>,
}

impl Nodes {
    /// Says whether any endpoint may change because of it.
    pub(super) fn insert(&mut self, node: &Node) -> bool {
        let old_zone = match &node.zone {
            Some(zone) => self.zones.insert(node.name_any(), zone.clone()),
            None => self.zones.remove(&node.name_any()),
        };
        let known_ranges = self.pod_ranges.len();
        self.pod_ranges.extend(node.pod_ranges.iter().map(|range| (range.network(), range.broadcast())));
        old_zone != node.zone || self.pod_ranges.len() != known_ranges
    }

    pub(super) fn remove(&mut self, node: &Node) {
        self.zones.remove(&node.name_any());
    }

    pub(super) fn zone(&self, node: &str) -> Option<&String> {
        self.zones.get(node)
    }

    pub(super) fn is_primary_address(&self, address: IpAddr) -> bool {
        self.pod_ranges.range(..=address).next_back().is_some_and(|(_, last)| address <= *last)
    }
}
