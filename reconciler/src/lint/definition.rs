//! A NetworkAttachmentDefinition, read by the plugins' parsers.

use std::collections::BTreeMap;

use braid_cni::json;
use braid_cni::runtime::{Network, PluginConfig};
use serde_json::Value;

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
}

impl Definition {
    pub fn new(namespace: String, name: String, config: String) -> Self {
        let network = braid_multus::parse_definition(&name, &config).ok();
        let whereabouts =
            network.iter().flat_map(|each| braid_netconf::whereabouts::Network::all_in(&each.config, &name, None));
        Self { whereabouts: whereabouts.flatten().collect(), namespace, name, config, network }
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
}
