//! Lint rules about an edit of a network that pods may be using.

use std::net::IpAddr;

use braid_cni::runtime::Network;
use braid_cni::{Finding, json, quote};
use serde_json::Value;

use crate::routing::{ipam_type, overlap, subnets};
use crate::{flannel, issued_addresses, whereabouts};

/// The keys of a network's first plugin that choose its link.
const LINK_KEYS: [&str; 4] = ["master", "bridge", "vlanId", "vlan"];

/// Finds what makes `new` another network than `old`, to the pods that still run on `old`.
pub fn lint_edit(old: &Network, new: &Network) -> Vec<Finding> {
    let rules = [forgotten_addresses, changed_network_name, moved_subnet, changed_link];
    rules.into_iter().filter_map(|rule| rule(old, new)).map(Finding::warning).collect()
}

/// An edit after which the IPAM plugin has no record of what running pods hold.
fn forgotten_addresses(old: &Network, new: &Network) -> Option<String> {
    let kind = |network: &Network| network.plugins.iter().map(ipam_type).find(|kind| !kind.is_empty()).map(quote);
    let (before, after) = (kind(old)?, kind(new)?);
    let change = if before != after {
        format!("ipam.type changes from {before} to {after}")
    } else if old.name != new.name && new.plugins.iter().any(|plugin| ipam_type(plugin) == "host-local") {
        format!("host-local keeps its records by \"name\", which changes from {}", quote(&old.name))
    } else {
        return None;
    };
    let earlier = bounds(old);
    let is_reissued =
        bounds(new).iter().any(|(first, last)| earlier.iter().any(|run| *first <= run.1 && run.0 <= *last));
    is_reissued.then(|| format!("{change}, so new pods can get the addresses of running ones; use another range"))
}

fn changed_network_name(old: &Network, new: &Network) -> Option<String> {
    let name = |network| whereabouts_in(network).next().map(|found| found.network_name);
    let (before, after) = (name(old)?, name(new)?);
    (before != after).then(|| {
        format!(
            "ipam.network_name changes from {} to {}, so upstream's Whereabouts can give the addresses of running pods \
             to others; start those pods again before it runs on any node",
            quote(&before),
            quote(&after)
        )
    })
}

fn moved_subnet(old: &Network, new: &Network) -> Option<String> {
    let kept = Some(subnets(new)).filter(|kept| !kept.is_empty())?;
    let dropped = subnets(old).into_iter().find(|subnet| !kept.iter().any(|other| overlap(subnet, other)))?;
    Some(format!("subnet {dropped} is dropped, so new pods cannot reach running ones there until those start again"))
}

fn changed_link(old: &Network, new: &Network) -> Option<String> {
    // A list, a subnet or no name at all may well stand for the same link as a name does.
    let value =
        |network: &Network, key: &str| match json::get(&flannel::or_delegate(network.plugins.first()?).config, key) {
            Some(Value::String(name)) => Some(quote(name)).filter(|_| !name.is_empty() && !name.contains('/')),
            Some(Value::Number(id)) => Some(id.to_string()),
            None if key.starts_with("vlan") => Some("0".to_owned()),
            _ => None,
        };
    LINK_KEYS.into_iter().find_map(|key| {
        let (before, after) = (value(old, key)?, value(new, key)?);
        (before != after).then(|| {
            format!(
                "{key} changes from {before} to {after}, and running pods stay on the old link until they start again"
            )
        })
    })
}

fn whereabouts_in(network: &Network) -> impl Iterator<Item = whereabouts::Network> + use<> {
    whereabouts::Network::all_in(&network.config, &network.name, None).into_iter().flatten()
}

/// The first and last address of each range.
fn bounds(network: &Network) -> Vec<(IpAddr, IpAddr)> {
    let local = network.plugins.iter().flat_map(|plugin| issued_addresses(&plugin.config.clone().into()));
    let shared = whereabouts_in(network).flat_map(|found| found.ranges).map(|range| range.bounds());
    local.map(std::ops::RangeInclusive::into_inner).chain(shared).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_edit_that_parts_new_pods_from_running_ones_is_a_finding() {
        let shared = json!({"type": "whereabouts", "range": "10.0.0.0/24"});
        let local = json!({"type": "host-local", "subnet": "10.0.0.0/24", "rangeEnd": "10.0.0.99"});
        let with = |key: &str, value: &str| {
            let mut ipam = shared.clone();
            ipam[key] = value.into();
            ipam
        };
        for (ipam, key, value, expected) in [
            (&shared, "ipam", with("network_name", "blue"), Some("ipam.network_name changes from \"\" to \"blue\"")),
            (&shared, "ipam", with("range", "10.0.1.0/24"), Some("subnet 10.0.0.0/24 is dropped")),
            (&shared, "ipam", with("range", "10.0.0.0/23"), None),
            (&shared, "name", json!("other"), None),
            (&shared, "master", json!("eth2"), Some("master changes from \"eth1\" to \"eth2\"")),
            (&shared, "master", json!(["eth1", "ens5"]), None),
            (&shared, "vlanId", json!(7), Some("vlanId changes from 0 to 7")),
            (&local, "name", json!("other"), Some("host-local keeps its records by \"name\"")),
            (&local, "ipam", shared.clone(), Some("ipam.type changes from \"host-local\" to \"whereabouts\"")),
            (&local, "ipam", with("range_start", "10.0.0.100"), None),
        ] {
            let old = json!({"name": "n", "type": "macvlan", "master": "eth1", "ipam": ipam});
            let mut new = old.clone();
            new[key] = value;
            let found = lint_edit(&Network::new(old).unwrap(), &Network::new(new.clone()).unwrap());
            assert_eq!(found.len(), usize::from(expected.is_some()), "{new}: {found:?}");
            assert!(found.iter().zip(expected).all(|(found, words)| found.message.starts_with(words)), "{found:?}");
        }
    }
}
