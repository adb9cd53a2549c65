//! The plugin calls that make an attachment's interface again, from its cached ADD.
//!
//! The network's IPAM plugin gets neither ADD nor DEL: the first may allocate, and a plugin that fails follows it with
//! the second. `static` takes its place, with the cached addresses and routes.

use std::net::IpAddr;

use braid_cni::json::{self, Object};
use braid_cni::runtime::{Attachment, Cached, Network, PluginConfig};
use braid_cni::{Args, CniResult, Error, Result, Route, Version};
use braid_netconf::ipam_type;
use serde_json::{Value, json};

use crate::delegate::Delegate;
use crate::parent::ParentRecord;

/// The plugins that make a child of `master`. Each is named for the kind of link that it makes.
const CHILD_PLUGINS: [&str; 3] = ["macvlan", "ipvlan", "vlan"];
/// The IPAM plugins that can lose a running pod's address to another pod.
const REVOKING_IPAMS: [&str; 2] = ["whereabouts", "dhcp"];

/// The plugin that makes the network's interface, if that has a parent, and those that follow it.
pub(crate) fn child_plugins(network: &Network) -> Option<(&PluginConfig, &[PluginConfig])> {
    let position = network.plugins.iter().position(|plugin| CHILD_PLUGINS.contains(&plugin.kind.as_str()))?;
    network.plugins.get(position..)?.split_first()
}

pub(crate) fn has_node_access(network: &Network) -> bool {
    child_plugins(network)
        .is_some_and(|(plugin, _)| json::get(&plugin.config, "nodeAccess") == Some(&Value::Bool(true)))
}

/// A chained plugin with an IPAM of its own, whose DEL and ADD would release and allocate. It rules a replay out.
pub(crate) fn chained_with_ipam(network: &Network) -> Option<&PluginConfig> {
    child_plugins(network)?.1.iter().find(|plugin| !ipam_type(plugin).is_empty())
}

pub(crate) struct Replay {
    /// For its name and version.
    pub(crate) network: Network,
    /// The plugin that makes the link, and what it is told.
    pub(crate) link: (PluginConfig, Attachment),
    pub(crate) chained: Vec<PluginConfig>,
    /// As it was at ADD.
    pub(crate) attachment: Attachment,
    pub(crate) result: CniResult,
    /// The gateways of the pod's `default-route`, which Multus adds after the plugins.
    pub(crate) gateways: Vec<IpAddr>,
    /// The IPAM plugin, if it must confirm that the addresses are still the pod's.
    pub(crate) ipam: Option<PluginConfig>,
}

impl Replay {
    pub(crate) fn new(delegate: &Delegate, cached: Cached, parent: &ParentRecord) -> Result<Self> {
        let Cached { network, attachment, result } = cached;
        let (original, chained) = child_plugins(&network).ok_or_else(|| Error::config("no plugin makes the link"))?;
        let is_requested = |route: &&Route| {
            route.dst.prefix_len() == 0 && delegate.default_route.iter().flatten().any(|each| route.gw == Some(*each))
        };
        let (requested, routes): (Vec<_>, Vec<_>) = result.routes.iter().partition(is_requested);

        let mut link = original.clone();
        // Left to choose, the plugin might now take another candidate or another default route's link.
        if json::get(&link.config, "linkInContainer") != Some(&Value::Bool(true)) {
            json::set(&mut link.config, "master", parent.master.as_str());
        }
        if link.kind == "macvlan" {
            json::set(&mut link.config, "mac", parent.mac.as_str());
        }
        json::take(&mut link.config, "ipam");
        if !result.ips.is_empty() {
            let ipam = json!({"type": "static", "addresses": result.ips, "routes": routes, "dns": result.dns});
            json::set(&mut link.config, "ipam", ipam);
        }
        keep_dhcp_families(original, &mut link);
        let args = without_address_requests(&mut link, &attachment.args)?;

        let ipam = Some(ipam_type(original)).filter(|kind| REVOKING_IPAMS.contains(kind));
        Ok(Self {
            link: (link, Attachment { args, ..attachment.clone() }),
            chained: chained.to_vec(),
            gateways: requested.iter().filter_map(|route| route.gw).collect(),
            ipam: ipam.map(|kind| PluginConfig { kind: kind.to_owned(), ..original.clone() }),
            network,
            attachment,
            result,
        })
    }

    /// The network in a version that has CHECK.
    pub(crate) fn network_for_check(&self) -> Network {
        Network { version: self.network.version.max(Version::V0_4_0), ..self.network.clone() }
    }

    /// The plugin that makes a link with no address, on which the DHCP daemon can ask for a lease that has run out.
    /// `ipvlan` and `vlan` make none without an address.
    pub(crate) fn link_for_dhcp(&self) -> Option<PluginConfig> {
        let mut link = self.link.0.clone();
        json::take(&mut link.config, "ipam");
        json::take(&mut link.config, "nodeAccess");
        keep_dhcp_families(self.ipam.as_ref()?, &mut link);
        (link.kind == "macvlan" && self.ipam.as_ref()?.kind == "dhcp").then_some(link)
    }
}

/// By `ipam.families` the plugin knows to keep the kernel from acting on router advertisements.
fn keep_dhcp_families(original: &PluginConfig, link: &mut PluginConfig) {
    let families = json::get(&original.config, "ipam").and_then(|ipam| json::get(ipam.as_object()?, "families"));
    if let Some(families) = families.filter(|_| ipam_type(original) == "dhcp") {
        link.config.entry("ipam").or_insert_with(|| json!({}))["families"] = families.clone();
    }
}

/// `static` would use a pod's requested addresses in place of its own list, or beside it.
fn without_address_requests(plugin: &mut PluginConfig, args: &Args) -> Result<Args> {
    plugin.capabilities.retain(|capability| capability != "ips");
    remove_at(&mut plugin.config, &["runtimeConfig", "ips"]);
    remove_at(&mut plugin.config, &["args", "cni", "ips"]);
    let mut rest = Args::default();
    args.iter()
        .filter(|(key, _)| !["IP", "GATEWAY"].contains(key))
        .try_for_each(|(key, value)| rest.set(key, value))?;
    Ok(rest)
}

fn remove_at(object: &mut Object, path: &[&str]) {
    let Some((key, deeper)) = path.split_first() else { return };
    if let Some(Value::Object(mut inner)) = json::take(object, key).filter(|_| !deeper.is_empty()) {
        remove_at(&mut inner, deeper);
        json::set(object, key, inner);
    }
}
