//! Whether a record with another `network_name`, or in another pool, is one that a network left behind when its
//! definition was edited.
//!
//! Two networks may use one subnet, so the keys cannot tell. The NetworkAttachmentDefinition decides: the same
//! definition is the same network.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Definition;
use crate::names::PoolId;
use crate::store::ownership::Ownership;

/// What some records say of the network that they were written for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// For a reservation of upstream's, which names no pool, a small block around its address.
    pub pool: PoolId,
    pub names_pool: bool,
    /// The CNI network's `name`, which only Braid's reservations have.
    pub network: Option<String>,
    pod_namespace: String,
}

/// Where the records of an [`Origin`] come from, as the networks are defined now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source<'a> {
    /// A definition in their pod's own namespace would write them. They have this CNI name, if the records tell.
    OwnNamespace(Option<&'a str>),
    /// Only definitions in other namespaces would. They have this CNI name, if the records tell.
    OtherNamespace(Option<&'a str>),
    /// No definition would any more.
    Undefined(Option<&'a str>),
}

/// How records stand to a network that would not write them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It left them behind.
    Same,
    Separate,
    /// Only their pod's network-status can tell.
    Unclear,
}

impl Origin {
    pub fn of_reservation(network_name: &str, address: IpAddr, owner: Option<&Ownership>, podref: &str) -> Self {
        let Some(owner) = owner else {
            let block = IpNet::new_assert(address, IpNet::from(address).max_prefix_len() - 8).trunc();
            let pool = PoolId { network_name: network_name.to_owned(), slice_of: None, subnet: block };
            return Self { names_pool: false, ..Self::of_entry(&pool, podref) };
        };
        let origin = Self::of_entry(&owner.pool, podref);
        let pod_namespace = owner.ipam_claim().map_or(origin.pod_namespace, |id| id.namespace);
        Self { network: Some(owner.network.clone()), pod_namespace, ..origin }
    }

    pub fn of_entry(pool: &PoolId, podref: &str) -> Self {
        let pod_namespace = podref.split_once('/').unwrap_or_default().0.to_owned();
        Self { pool: pool.clone(), names_pool: true, network: None, pod_namespace }
    }

    /// Whether its addresses may lie in `subnet`.
    pub fn touches(&self, subnet: IpNet) -> bool {
        subnet.contains(&self.pool.subnet) || self.pool.subnet.contains(&subnet)
    }

    pub fn defined_by(&self, definitions: &[Definition]) -> Source<'_> {
        let would_write = |each: &&Definition| {
            let network = &each.network;
            let covers = || network.ranges.iter().any(|range| self.touches(range.subnet()));
            network.network_name == self.pool.network_name
                && self.network.as_ref().is_none_or(|name| *name == network.name)
                && if self.names_pool { each.uses(&self.pool) } else { covers() }
        };
        let mut namespaces =
            definitions.iter().filter(would_write).filter_map(|each| each.name.split('/').next()).peekable();
        match namespaces.peek().is_some().then(|| namespaces.any(|namespace| namespace == self.pod_namespace)) {
            Some(true) => Source::OwnNamespace(self.network.as_deref()),
            Some(false) => Source::OtherNamespace(self.network.as_deref()),
            None => Source::Undefined(self.network.as_deref()),
        }
    }
}

impl Source<'_> {
    /// `network` is a CNI name.
    pub fn relation_to(self, network: &str) -> Relation {
        match self {
            Self::OwnNamespace(Some(_)) => Relation::Separate,
            Self::OtherNamespace(Some(name)) if name != network => Relation::Separate,
            Self::Undefined(name) if name.is_none_or(|name| name == network) => Relation::Same,
            // Records with no name may be of a pool that the network shared with that definition until its edit.
            Self::OwnNamespace(None) | Self::OtherNamespace(_) | Self::Undefined(_) => Relation::Unclear,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Network;
    use crate::protocol::Holder;

    fn define(name: &str, network_name: &str) -> Definition {
        let ipam = json!({"type": "whereabouts", "range": "10.0.0.0/24", "network_name": network_name});
        let network = Network::all_in(&json!({"ipam": ipam}), name.split_once('/').unwrap().1, None).remove(0).unwrap();
        Definition { name: name.into(), network }
    }

    #[test]
    fn records_are_the_edited_networks_unless_another_definition_accounts_for_them() {
        use Relation::*;
        let address = "10.0.0.5".parse().unwrap();
        let pool = define("a/net", "").network.pools("").remove(0);
        let written_by =
            |name: &str| Ownership { network: name.into(), ..Ownership::bare(Holder::default(), pool.clone()) };
        for (others, network, podref, expected) in [
            (&[][..], Some("net"), "a/p", Same),
            (&[], None, "a/p", Same),
            (&[], Some("renamed"), "a/p", Unclear),
            (&["a/other"], Some("other"), "a/p", Separate),
            (&["a/other"], Some("other"), "c/p", Separate),
            (&["a/other"], Some("net"), "a/p", Same),
            (&["a/other"], None, "a/p", Unclear),
            (&["b/net"], Some("net"), "b/p", Separate),
            (&["b/net"], Some("net"), "a/p", Unclear),
            (&["b/other"], None, "a/p", Unclear),
        ] {
            let definitions =
                Vec::from_iter(others.iter().map(|name| define(name, "")).chain([define("a/net", "blue")]));
            let origin = Origin::of_reservation("", address, network.map(written_by).as_ref(), podref);
            assert_eq!(origin.defined_by(&definitions).relation_to("net"), expected, "{others:?} {origin:?}");
        }
    }
}
