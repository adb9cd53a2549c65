//! How Multus tells a plugin which IPAMClaim a pod names.

use braid_cni::{Call, Result, json};
use serde::{Deserialize, Serialize};

/// The key at a network's top level that lets its pods name claims.
pub const ALLOW_KEY: &str = "allowPersistentIPs";
/// The key that Multus sets at the top level of each plugin's config, on a network that has [`ALLOW_KEY`].
/// It is outside `args` and `runtimeConfig`, so a pod cannot set it.
pub const KEY: &str = "ipamClaim";

/// The value of [`KEY`]. It is `{}` for a pod that names no claim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimReference {
    /// An IPAMClaim in the pod's namespace, or empty.
    pub name: String,
    /// The pod awaits a virtual machine that is still running elsewhere with the claim's addresses.
    /// Nothing may be sent from its interface: no probe and no announcement.
    pub migration_target: bool,
}

impl ClaimReference {
    /// `None` if the network has not opted in, or the caller is not Braid's Multus.
    pub fn read(call: &Call) -> Result<Option<Self>> {
        call.member(KEY).map(|value| json::decode(value).map_err(|error| error.within(KEY))).transpose()
    }

    pub fn claim(&self) -> Option<&str> {
        Some(self.name.as_str()).filter(|name| !name.is_empty())
    }
}

impl Serialize for ClaimReference {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self.claim() {
            Some(name) => serde_json::json!({"name": name, "migrationTarget": self.migration_target}),
            None => serde_json::json!({}),
        }
        .serialize(serializer)
    }
}

/// The names of the port and the bridge that KubeVirt's bridge binding makes of the interface `ifname`. A dummy link
/// then has that name and the addresses.
pub fn bridge_binding_links(ifname: &str) -> (String, String) {
    let stem = ifname.strip_prefix("pod").unwrap_or(ifname);
    (format!("{stem}-nic"), format!("k6t-{stem}"))
}
