//! NetworkAttachmentDefinitions, read by the plugins' parsers.

use std::collections::BTreeMap;

use braid_cluster::{ApiError, Failure, NetworkAttachmentDefinition};
use braid_cni::json;
use braid_cni::runtime::{Network, PluginConfig};
use ipnet::IpNet;
use kube::ResourceExt;
use serde_json::Value;

use crate::session::Session;

/// Plugins that put the pods of all nodes on one link. A bridge may be each node's own.
const CROSS_NODE_PLUGINS: [&str; 5] = ["macvlan", "ipvlan", "vlan", "sriov", "host-device"];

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
    /// The resource of which a pod needs one device for each attachment.
    pub(crate) resource: Option<String>,
    /// Whether its spec has changed since it was created.
    pub(crate) is_edited: bool,
}

impl Definition {
    pub(crate) fn new(namespace: String, name: String, config: String) -> Self {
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

    pub(crate) fn crosses_nodes(&self) -> bool {
        self.plugins().iter().any(|plugin| CROSS_NODE_PLUGINS.contains(&plugin.kind.as_str()))
    }

    /// The subnets from which Whereabouts or host-local gives its pods their addresses.
    pub(crate) fn allocated_subnets(&self) -> Vec<IpNet> {
        self.network.iter().filter(|_| !self.uses_ipam("static")).flat_map(braid_netconf::subnets).collect()
    }
}

pub(crate) async fn load(session: &Session, namespace: Option<&str>) -> Result<Definitions, ApiError> {
    let keep = |object: NetworkAttachmentDefinition| {
        let resource = object.annotations().get(braid_multus::RESOURCE_NAME).filter(|name| !name.is_empty()).cloned();
        let is_edited = object.metadata.generation != Some(1);
        let definition = Definition::new(object.namespace()?, object.name_any(), object.spec.config);
        let definition = Definition { resource, is_edited, ..definition };
        Some((definition.qualified_name(), definition))
    };
    session.list(namespace, "", keep).await.map(Definitions::from_iter)
}

/// Those of all namespaces, or for a tenant those of its own, which is then named.
pub(crate) async fn load_readable(session: &Session) -> Result<(Definitions, Option<&str>), ApiError> {
    match (load(session, None).await, session.namespace()) {
        (Err(error), own @ Some(_)) if error.failure == Failure::Forbidden => Ok((load(session, own).await?, own)),
        (all, _) => Ok((all?, None)),
    }
}
