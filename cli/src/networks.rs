//! NetworkAttachmentDefinitions, read by the plugins' parsers.

use std::collections::BTreeMap;

use braid_cluster::{ApiError, NetworkAttachmentDefinition};
use braid_cni::json;
use braid_cni::runtime::{Network, PluginConfig};
use kube::ResourceExt;
use serde_json::Value;

use crate::session::Session;

/// Definitions by `namespace/name`.
pub(crate) type Definitions = BTreeMap<String, Definition>;

#[derive(Debug, Clone)]
pub(crate) struct Definition {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// The text of `spec.config`.
    pub(crate) config: String,
    /// `None` if the config is on the nodes' disks, or broken.
    pub(crate) network: Option<Network>,
    /// Its valid Whereabouts configs. The nodes' flat files are out of reach.
    pub(crate) whereabouts: Vec<braid_netconf::whereabouts::Network>,
}

impl Definition {
    pub(crate) fn new(namespace: String, name: String, config: String) -> Self {
        let network = braid_multus::parse_definition(&name, &config).ok();
        let whereabouts =
            network.iter().flat_map(|each| braid_netconf::whereabouts::Network::all_in(&each.config, &name, None));
        Self { whereabouts: whereabouts.flatten().collect(), namespace, name, config, network }
    }

    pub(crate) fn qualified_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub(crate) fn plugins(&self) -> &[PluginConfig] {
        self.network.as_ref().map_or(&[], |network| &network.plugins)
    }

    /// Each plugin's `ipam` section, where it has one.
    pub(crate) fn ipam_sections(&self) -> impl Iterator<Item = &json::Object> {
        self.plugins().iter().filter_map(|plugin| json::get(&plugin.config, "ipam")?.as_object())
    }

    pub(crate) fn uses_ipam(&self, kind: &str) -> bool {
        self.ipam_sections().any(|ipam| json::get(ipam, "type").and_then(Value::as_str) == Some(kind))
    }
}

pub(crate) async fn load(session: &Session, namespace: Option<&str>) -> Result<Definitions, ApiError> {
    let keep = |object: NetworkAttachmentDefinition| {
        let definition = Definition::new(object.namespace()?, object.name_any(), object.spec.config);
        Some((definition.qualified_name(), definition))
    };
    session.list(namespace, "", keep).await.map(Definitions::from_iter)
}
