//! Which pools there are, as far as their names tell.

use std::collections::BTreeMap;

use ipnet::IpNet;

use crate::names::{PoolId, pool_readings};

/// One state of a pool's spec: `metadata.uid` and `metadata.generation`.
pub type Generation = (String, i64);

/// The pools of a namespace, by each subnet and prefix that their names can stand for.
#[derive(Clone, Debug, Default)]
pub struct PoolNames(BTreeMap<(IpNet, String), Generation>);

impl PoolNames {
    /// Notes that the pool of this name is at `generation`, or does not exist.
    pub fn set(&mut self, name: &str, generation: Option<&Generation>) {
        for (prefix, subnet) in pool_readings(name) {
            match generation {
                Some(generation) => self.0.insert((subnet, prefix.to_owned()), generation.clone()),
                None => self.0.remove(&(subnet, prefix.to_owned())),
            };
        }
    }

    /// Each pool's name, with a subnet that it can stand for.
    pub fn all(&self) -> impl Iterator<Item = (String, IpNet)> {
        let name = |(subnet, prefix): &(IpNet, String)| {
            PoolId { network_name: prefix.clone(), slice_of: None, subnet: *subnet }.name()
        };
        self.0.keys().map(move |key| (name(key), key.0))
    }

    pub fn generation(&self, pool: &PoolId) -> Option<&Generation> {
        self.0.get(&(pool.subnet, pool.prefix()))
    }

    /// The other pools of the network that share addresses with `pool`.
    ///
    /// Slices are not among them: their names cannot be told from those of another network's pools.
    pub fn overlapping(&self, pool: &PoolId) -> impl Iterator<Item = PoolId> {
        self.touching(pool.subnet).filter(move |other| other.network_name == pool.network_name && other != pool)
    }

    /// The pools that a range has: its own, or with slices any of the node's within it.
    pub(crate) fn of_range(&self, range: &PoolId) -> impl Iterator<Item = PoolId> {
        let prefix = range.prefix();
        let fits =
            |subnet: IpNet| subnet == range.subnet || (range.slice_of.is_some() && range.subnet.contains(&subnet));
        let own = self.touching(range.subnet).filter(move |pool| pool.network_name == prefix && fits(pool.subnet));
        own.map(|pool| PoolId { subnet: pool.subnet, ..range.clone() })
    }

    /// The pools of any network that share addresses with `subnet`, each read as if it were no slice.
    pub(crate) fn touching(&self, subnet: IpNet) -> impl Iterator<Item = PoolId> {
        let from = |net: IpNet| self.0.range((net, String::new())..).map(|(key, _)| key);
        let wider = std::iter::successors(subnet.supernet(), IpNet::supernet);
        let wider = wider.flat_map(move |net| from(net).take_while(move |(other, _)| *other == net));
        let within = from(subnet).take_while(move |(other, _)| subnet.contains(&other.addr()));
        let pool = |(subnet, prefix): &(IpNet, String)| PoolId {
            network_name: prefix.clone(),
            slice_of: None,
            subnet: *subnet,
        };
        wider.chain(within).map(pool)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_overlaps_the_wider_and_narrower_pools_of_its_own_network() {
        let mut names = PoolNames::default();
        for name in ["10.0.0.0-8", "10.0.0.0-23", "10.0.1.0-24", "10.0.1.128-25", "10.0.2.0-24", "blue-10.0.0.0-16"] {
            names.set(name, Some(&Generation::default()));
        }
        names.set("10.0.0.0-8", None);
        let pool = PoolId { network_name: String::new(), slice_of: None, subnet: "10.0.1.0/24".parse().unwrap() };
        assert_eq!(
            Vec::from_iter(names.overlapping(&pool).map(|other| other.name())),
            ["10.0.0.0-23", "10.0.1.128-25"]
        );
    }
}
