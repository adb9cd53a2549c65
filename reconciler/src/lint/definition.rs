//! A NetworkAttachmentDefinition, read by the plugins' parsers.

use std::collections::BTreeMap;

use braid_cluster::NetworkAttachmentDefinition;
use braid_cni::json;
use braid_cni::runtime::{Network, PluginConfig};
use ipnet::IpNet;
use kube::ResourceExt;
use serde_json::Value;

/// Plugins that put the pods of all nodes on one link. A bridge may be each node's own.
const CROSS_NODE_PLUGINS: [&str; 5] = ["macvlan", "ipvlan", "vlan", "sriov", "host-device"];

/// Definitions by `namespace/name`.
pub type Definitions = BTreeMap<String, Definition>;

#[derive(Debug, Clone)]
pub struct Definition {
    pub namespace: String,
    pub name: String,
    /// The text of `spec.config`.
    pub config: String,
    /// `None` if the config is on the nodes' disks, or broken.
    pub network: Option<Network>,
    /// Its valid Whereabouts configs. The nodes' flat files are out of reach.
    pub whereabouts: Vec<braid_netconf::whereabouts::Network>,
    /// The resource of which a pod needs one device for each attachment.
    pub resource: Option<String>,
    /// Whether its spec has changed since it was created.
    pub is_edited: bool,
}

impl Definition {
    pub fn new(namespace: String, name: String, config: String) -> Self {
        let network = braid_multus::parse_definition(&name, &config).ok();
        let whereabouts =
            network.iter().flat_map(|each| braid_netconf::whereabouts::Network::all_in(&each.config, &name, None));
        Self {
            whereabouts: whereabouts.flatten().collect(),
            namespace,
            name,
            config,
            network,
            resource: None,
            is_edited: false,
        }
    }

    pub fn from_object(object: NetworkAttachmentDefinition) -> Self {
        let resource = object.annotations().get(braid_multus::RESOURCE_NAME).filter(|name| !name.is_empty()).cloned();
        let is_edited = object.metadata.generation != Some(1);
        let definition = Self::new(object.namespace().unwrap_or_default(), object.name_any(), object.spec.config);
        Self { resource, is_edited, ..definition }
    }

    pub fn qualified_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn plugins(&self) -> &[PluginConfig] {
        self.network.as_ref().map_or(&[], |network| &network.plugins)
    }

    /// Each plugin's `ipam` section, where it has one.
    pub fn ipam_sections(&self) -> impl Iterator<Item = &json::Object> {
        self.plugins().iter().filter_map(|plugin| json::get(&plugin.config, "ipam")?.as_object())
    }

    pub fn uses_ipam(&self, kind: &str) -> bool {
        self.ipam_sections().any(|ipam| json::get(ipam, "type").and_then(Value::as_str) == Some(kind))
    }

    pub fn crosses_nodes(&self) -> bool {
        self.plugins().iter().any(|plugin| CROSS_NODE_PLUGINS.contains(&plugin.kind.as_str()))
    }

    /// The subnets from which Whereabouts or host-local gives its pods their addresses.
    pub fn allocated_subnets(&self) -> Vec<IpNet> {
        self.network.iter().filter(|_| !self.uses_ipam("static")).flat_map(braid_netconf::subnets).collect()
    }
}
