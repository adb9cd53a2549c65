//! The networks' definitions, and what they say about pools, whose names alone are ambiguous.

use std::net::IpAddr;

use braid_cluster::{Failure, NetworkAttachmentDefinition, NetworkSpec, Object, Query};
use braid_netconf::whereabouts::{ConfigExcerpt, Keys};
use ipnet::IpNet;

use crate::names::{PoolId, pool_readings};
use crate::{Error, Network, Range, Storage, Store};

/// A Whereabouts network in a NetworkAttachmentDefinition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Definition {
    /// The NetworkAttachmentDefinition, as `namespace/name`.
    pub name: String,
    pub network: Network,
}

impl Definition {
    /// The valid networks in a `spec.config`. `defaults` are the keys of a flat file.
    pub fn all_in(namespace: &str, name: &str, config: &str, defaults: Option<&Keys>) -> Vec<Self> {
        let qualified = format!("{namespace}/{name}");
        let networks = ConfigExcerpt::of(config, &qualified).map(|excerpt| excerpt.networks(name, defaults));
        networks.into_iter().flatten().map(|network| Self { name: qualified.clone(), network }).collect()
    }

    /// Those of the whole cluster. Whereabouts can run without Multus, so there are none if they cannot be listed.
    pub async fn list(store: &Store, defaults: Option<&Keys>) -> Result<Vec<Self>, Error> {
        let mut all = Vec::new();
        let note = |Object { metadata, spec, .. }: Object<NetworkSpec>| {
            all.extend(Self::all_in(&metadata.namespace, &metadata.name, &spec.config, defaults));
        };
        match store.api.list::<NetworkAttachmentDefinition, _>(Query::default(), note).await {
            Err(error) if matches!(error.failure, Failure::NotFound | Failure::Forbidden) => Ok(Vec::new()),
            listed => Ok(listed.map(|()| all)?),
        }
    }

    /// Whether the network allocates from this pool.
    pub fn uses(&self, pool: &PoolId) -> bool {
        let Network { network_name, ranges, slice_length, .. } = &self.network;
        let fits =
            |subnet: IpNet| if pool.slice_of.is_some() { subnet.contains(&pool.subnet) } else { subnet == pool.subnet };
        *network_name == pool.network_name
            && slice_length.is_some() == pool.slice_of.is_some()
            && ranges.iter().any(|range| fits(range.subnet()))
    }

    /// The subnet of the range that has this address.
    pub fn subnet_of(&self, address: IpAddr) -> Option<IpNet> {
        self.network.ranges.iter().map(Range::subnet).find(|subnet| subnet.contains(&address))
    }
}

/// Whether the pool's entries go with reservations. `None` if no definition uses it, or they disagree.
pub fn uses_reservations(definitions: &[Definition], pool: &PoolId) -> Option<bool> {
    let mut answers =
        definitions.iter().filter(|each| each.uses(pool)).map(|each| each.network.storage != Storage::PoolOnly);
    answers.next().filter(|first| answers.all(|other| other == *first))
}

/// Takes a pool's name apart. `None` for a name that Whereabouts would not give.
pub fn identify_pool(definitions: &[Definition], name: &str, range: IpNet) -> Option<PoolId> {
    let readings =
        pool_readings(name).map(|(prefix, subnet)| PoolId { network_name: prefix.to_owned(), slice_of: None, subnet });
    let whole = readings.min_by_key(|pool| pool.subnet.trunc() != range.trunc())?;
    if definitions.iter().any(|each| each.uses(&whole)) {
        return Some(whole);
    }
    let slices = definitions.iter().filter_map(|definition| {
        let network_name = definition.network.network_name.clone();
        let rest = whole.network_name.strip_prefix(&network_name)?;
        let node = if network_name.is_empty() { rest } else { rest.strip_prefix('-')? };
        let slice = PoolId { network_name, slice_of: Some(node.to_owned()), subnet: whole.subnet };
        (!node.is_empty() && definition.uses(&slice)).then_some(slice)
    });
    Some(slices.max_by_key(|slice| slice.network_name.len()).unwrap_or(whole))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pools_name_is_read_by_its_range_and_by_the_networks_that_slice_it() {
        let ipam =
            json!({"type": "whereabouts", "range": "10.1.0.0/16", "network_name": "blue", "node_slice_size": "/24"});
        let network = Network::all_in(&json!({"ipam": ipam}), "n", None).remove(0).unwrap();
        let definitions = [Definition { name: "ns/n".into(), network }];
        for (name, range, expected) in [
            ("10.0.0.0-24", "10.0.0.0/24", Some(("", None))),
            ("cafe-1---64", "1::/64", Some(("cafe", None))),
            ("cafe-1---64", "cafe:1::/64", Some(("", None))),
            ("blue-node-1-10.1.3.0-24", "10.1.3.0/24", Some(("blue", Some("node-1")))),
            ("blue-node-1-10.2.3.0-24", "10.2.3.0/24", Some(("blue-node-1", None))),
            ("notes", "10.0.0.0/24", None),
        ] {
            let pool = identify_pool(&definitions, name, range.parse().unwrap());
            let read = pool.as_ref().map(|pool| (pool.network_name.as_str(), pool.slice_of.as_deref()));
            assert_eq!(read, expected, "{name}");
        }
    }
}
