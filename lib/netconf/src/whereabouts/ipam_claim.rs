//! What an IPAMClaim needs of a network and of a pod's request.

use braid_cni::{Args, Error, Result, quote};
use serde::Deserialize;
use serde_json::Value;

use super::{Network, Storage, names, request};

/// What concerns IPAMClaims in an item of a pod's `k8s.v1.cni.cncf.io/networks`.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Item {
    name: String,
    interface: Option<String>,
    /// Empty if it names none.
    pub ipam_claim_reference: String,
    pub ips: Vec<String>,
}

impl Network {
    /// The key that rules IPAMClaims out, if there is one.
    pub fn obstacle_to_ipam_claims(&self) -> Option<&'static str> {
        let slices = self.slice_length.map(|_| "ipam.node_slice_size");
        let pool_only = (self.storage == Storage::PoolOnly).then_some("ipam.enable_overlapping_ranges: false");
        slices.or(pool_only).or(self.by_ordinal.then_some("ipam.by_ordinal"))
    }
}

/// Refuses a reference that contradicts the network or the rest of the pod's request.
pub fn check(name: &str, network: &Network, has_ips: bool) -> Result<()> {
    let fault = match network.obstacle_to_ipam_claims() {
        _ if !names::is_object_name(name) => "is not the name of an IPAMClaim in the pod's namespace".to_owned(),
        _ if has_ips => "cannot be used with \"ips\"; put the address in the IPAMClaim's status.ips".to_owned(),
        Some(key) => format!(
            "cannot be used with {key}, since an IPAMClaim's address must be able to follow it to any pod and node; \
             remove that key, or allowPersistentIPs"
        ),
        None => return Ok(()),
    };
    Err(Error::config(format!("ipam-claim-reference {} {fault}", quote(name))))
}

/// Whether the call asks for particular addresses, in any of the ways that it can.
pub fn asks_for_ips(config: &Value, args: &Args) -> Result<bool> {
    Ok(!request::requested(config, args)?.is_empty())
}

/// The items of a pod's annotation. Only its JSON form can name an IPAMClaim.
pub fn items(annotation: &str) -> Vec<Item> {
    let parsed = braid_cni::json::parse(annotation.as_bytes(), "the annotation");
    parsed.and_then(|value| braid_cni::json::decode(&value)).unwrap_or_default()
}

/// The item that led to the interface `ifname` on the CNI network of that name.
///
/// One that names no interface gets `netN` by its position, which Multus's default networks shift. So its name goes first.
pub fn item_of(annotation: &str, ifname: &str, network: &str) -> Option<Item> {
    let mut items = items(annotation);
    let is_unnamed = |item: &Item| item.interface.as_deref().is_none_or(str::is_empty);
    let namesakes = Vec::from_iter((0..items.len()).filter(|&at| is_unnamed(&items[at]) && items[at].name == network));
    let numbered = || (0..items.len()).find(|&at| is_unnamed(&items[at]) && ifname == format!("net{}", at + 1));
    let named = items.iter().position(|item| item.interface.as_deref() == Some(ifname));
    let position = named.or(namesakes.first().copied().filter(|_| namesakes.len() == 1)).or_else(numbered)?;
    Some(items.swap_remove(position))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_is_found_by_its_interface_then_by_its_network_and_then_by_its_position() {
        let annotation = r#"[{"name": "lan", "interface": "pod1", "ipam-claim-reference": "a"},
            {"name": "lan", "ipam-claim-reference": "b"}, {"name": "twice", "ipam-claim-reference": "c"}, {"name": "twice"}]"#;
        for (ifname, network, expected) in [
            ("pod1", "lan", Some("a")),
            ("net7", "lan", Some("b")),
            ("net3", "twice", Some("c")),
            ("net4", "twice", Some("")),
            ("net1", "other", None),
        ] {
            let found = item_of(annotation, ifname, network).map(|item| item.ipam_claim_reference);
            assert_eq!(found.as_deref(), expected, "{ifname}");
        }
        assert_eq!(item_of("lan@net1", "net1", "lan"), None);
    }
}
