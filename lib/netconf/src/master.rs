//! The `master` key, which names a parent link, and the keys that add links of the node's own to it.

use braid_cni::runtime::PluginConfig;
use braid_cni::{Error, Finding, Result, closest, ip, json, quote};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

/// Candidates, of which the first that this node has is used. With none, it is the default route's link.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Master(Vec<Candidate>);

#[derive(Clone, Debug)]
pub enum Candidate {
    Name(String),
    /// The link that has an address in this subnet. No link's name can hold a slash.
    Subnet(IpNet),
}

impl TryFrom<Value> for Master {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let candidate = |value: &Value| match value.as_str() {
            Some(text) if text.contains('/') => ip::parse_cidr(text).map(|net| Candidate::Subnet(net.trunc())),
            Some(name) if !name.is_empty() => Ok(Candidate::Name(name.to_owned())),
            _ => Err(Error::config("expected a link's name, a subnet, or a list of those")),
        };
        match &value {
            Value::String(text) if text.is_empty() => Ok(Self::default()),
            Value::Array(items) if !items.is_empty() => items.iter().map(candidate).collect::<Result<_>>().map(Self),
            other => Ok(Self(vec![candidate(other)?])),
        }
    }
}

impl Master {
    pub fn named(name: &str) -> Self {
        Self(vec![Candidate::Name(name.to_owned())])
    }

    pub fn is_unset(&self) -> bool {
        self.0.is_empty()
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.0
    }
}

impl Candidate {
    pub fn describe(&self) -> String {
        match self {
            Self::Name(name) => quote(name),
            Self::Subnet(subnet) => subnet.to_string(),
        }
    }
}

/// Warns of a `macvlan` or `ipvlan` that names no master. A misspelt key has a finding of its own.
pub(crate) fn lint_unset(plugin: &PluginConfig, is_chained: bool) -> Option<Finding> {
    // A chained ipvlan takes the link that the plugin before it made.
    let needs_one = plugin.kind == "macvlan" || (plugin.kind == "ipvlan" && !is_chained);
    let is_unset = json::get(&plugin.config, "master").is_none_or(|master| master.is_null() || master == "");
    let is_misspelt = |key: &String| !key.eq_ignore_ascii_case("master") && closest(key, ["master"]).is_some();
    (needs_one && is_unset && !plugin.config.keys().any(is_misspelt)).then(|| {
        Finding::warning(
            "there is no \"master\", so pods join the link of the default route, which is usually the cluster's own; \
             name the link, or its subnet",
        )
    })
}

/// What `macvlan` and `ipvlan` ask for on the node, beside the pod's own link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SharedLinks {
    /// `vlanId`: the parent is this VLAN of the master.
    pub vlan_id: Option<u16>,
    /// `nodeAccess`: the node gets a child of the parent too.
    pub node_access: bool,
}

impl SharedLinks {
    /// The error for `nodeAccess` on a link that gets no address.
    pub fn no_address() -> Error {
        Error::config("nodeAccess needs the pod to have an address; set ipam.type, or remove nodeAccess")
    }

    pub(crate) fn new(vlan_id: u16, node_access: bool) -> Self {
        Self { vlan_id: Some(vlan_id).filter(|id| *id != 0), node_access }
    }

    pub(crate) fn validate(self, link_in_container: bool) -> Result<()> {
        let needs_node =
            |key| Err(Error::config(format!("{key} needs a master on the node; remove either it or linkInContainer")));
        match self.vlan_id {
            Some(id @ 4095..) => Err(Error::config(format!("vlanId {id} is outside 1 to 4094"))),
            Some(_) if link_in_container => needs_node("vlanId"),
            _ if self.node_access && link_in_container => needs_node("nodeAccess"),
            _ => Ok(()),
        }
    }
}
