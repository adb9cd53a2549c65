//! The names of pools and reservations, and the keys of pool entries. All three are upstream's.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address_set::{address, number};

/// Identifies an IPPool. It is stored, in a reservation's owner and in a node's records.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolId {
    /// The configuration's `network_name`: the scope in which an address is unique. Often empty.
    pub network_name: String,
    /// The node, if the pool is a node's slice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice_of: Option<String>,
    /// The masked range, or the slice.
    pub subnet: IpNet,
}

impl PoolId {
    /// The IPPool's name.
    pub fn name(&self) -> String {
        prefixed(&self.prefix(), &self.subnet.to_string().replace([':', '/'], "-"))
    }

    /// Whether both are of one network and share addresses.
    pub fn touches(&self, other: &Self) -> bool {
        self.shares_addresses(other) && self.network_name == other.network_name
    }

    /// Whether their subnets overlap, whichever networks they are of.
    pub fn shares_addresses(&self, other: &Self) -> bool {
        self.subnet.contains(&other.subnet) || other.subnet.contains(&self.subnet)
    }

    /// What stands before the subnet in the name.
    pub fn prefix(&self) -> String {
        match &self.slice_of {
            Some(node) => prefixed(&self.network_name, node),
            None => self.network_name.clone(),
        }
    }
}

/// The name of the OverlappingRangeIPReservation for an address.
pub fn reservation_name(network_name: &str, address: IpAddr) -> String {
    let mut text = address.to_string().replace(':', "-");
    if text.ends_with('-') {
        text.push('0');
    }
    prefixed(network_name, &text)
}

/// Every `network_name` and address whose reservation has this name.
///
/// There can be several: `cafe-1--5` stands for `cafe:1::5`, and for `1::5` in the network `cafe`.
pub fn reservation_readings(name: &str) -> impl Iterator<Item = (&str, IpAddr)> {
    splits(name).filter_map(move |(prefix, rest)| {
        let address = rest.replace('-', ":").parse().ok()?;
        (reservation_name(prefix, address) == name).then_some((prefix, address))
    })
}

/// The subnet of the pool with this name, if what stands before the subnet is `prefix`.
pub fn pool_subnet(name: &str, prefix: &str) -> Option<IpNet> {
    let rest = if prefix.is_empty() { name } else { name.strip_prefix(prefix)?.strip_prefix('-')? };
    let (base, length) = rest.rsplit_once('-')?;
    IpNet::new(base.replace('-', ":").parse().ok()?, length.parse().ok()?).ok()
}

/// Every prefix and subnet whose pool has this name.
pub fn pool_readings(name: &str) -> impl Iterator<Item = (&str, IpNet)> {
    splits(name).filter_map(move |(prefix, _)| {
        let subnet = pool_subnet(name, prefix)?;
        (PoolId { network_name: prefix.to_owned(), slice_of: None, subnet }.name() == name).then_some((prefix, subnet))
    })
}

/// The key of an address in a pool. It counts from the address in the stored `spec.range`, masked or not.
pub fn entry_key(stored_range: IpNet, member: IpAddr) -> Option<String> {
    number(member).checked_sub(number(stored_range.addr())).map(|offset| offset.to_string())
}

/// The inverse of [`entry_key`].
pub fn entry_address(stored_range: IpNet, key: &str) -> Option<IpAddr> {
    number(stored_range.addr()).checked_add(key.parse().ok()?).map(address)
}

/// Whether Kubernetes accepts the text as an object's name (a DNS subdomain).
pub fn is_object_name(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let label = |s: &str| s.starts_with(plain) && s.ends_with(plain) && s.chars().all(|c| plain(c) || c == '-');
    text.len() <= 253 && text.split('.').all(label)
}

/// A pod's namespace and name, if they are ones that a pod can have, and so are safe in a URL.
pub fn pod_name(podref: &str) -> Option<(&str, &str)> {
    podref.split_once('/').filter(|(namespace, name)| is_object_name(namespace) && is_object_name(name))
}

fn prefixed(prefix: &str, text: &str) -> String {
    match prefix {
        // Upstream's name for a leading `::` is not valid, so no object of its making can have it.
        "" if text.starts_with('-') => format!("0{text}"),
        "" => text.to_owned(),
        _ => format!("{prefix}-{text}"),
    }
}

fn splits(name: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::once(("", name)).chain(name.match_indices('-').map(|(at, _)| (&name[..at], &name[at + 1..])))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_the_ones_upstream_writes() {
        for (network, node, subnet, name) in [
            ("", None, "10.0.0.0/24", "10.0.0.0-24"),
            ("", None, "fd00::/64", "fd00---64"),
            ("blue", None, "10.0.0.0/24", "blue-10.0.0.0-24"),
            ("", Some("node1"), "10.0.3.0/24", "node1-10.0.3.0-24"),
            ("blue", Some("node1"), "10.0.3.0/24", "blue-node1-10.0.3.0-24"),
            ("blue", None, "::/64", "blue----64"),
        ] {
            let pool = PoolId {
                network_name: network.into(),
                slice_of: node.map(Into::into),
                subnet: subnet.parse().unwrap(),
            };
            assert_eq!(pool.name(), name);
        }
        for (network, address, name) in [
            ("", "10.0.0.5", "10.0.0.5"),
            ("", "fd00::1", "fd00--1"),
            ("", "fd00:0:0:1::", "fd00-0-0-1--0"),
            ("", "2001:db8:0:0:1::", "2001-db8-0-0-1--0"),
            ("blue", "10.0.0.5", "blue-10.0.0.5"),
        ] {
            assert_eq!(reservation_name(network, address.parse().unwrap()), name);
        }
    }

    #[test]
    fn keys_count_from_the_stored_address_even_if_it_is_not_masked() {
        let stored = "10.0.0.8/24".parse().unwrap();
        assert_eq!(entry_key(stored, "10.0.0.13".parse().unwrap()).as_deref(), Some("5"));
        assert_eq!(entry_key(stored, "10.0.0.7".parse().unwrap()), None);
        assert_eq!(entry_address(stored, "-1"), None);
    }

    /// Mostly zero groups, since the runs of zeros are what the text form compresses.
    fn addresses() -> impl Strategy<Value = IpAddr> {
        let group = prop_oneof![3 => Just(0u16), 1 => 1..0xffffu16];
        prop_oneof![any::<[u8; 4]>().prop_map(IpAddr::from), prop::array::uniform8(group).prop_map(IpAddr::from)]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn names_are_valid_and_read_back(network in "([a-f0-9]{1,4}(-[a-z0-9]{1,3})?)?", member in addresses(), length in 0..31u8) {
            let name = reservation_name(&network, member);
            prop_assert!(is_object_name(&name), "{}", name);
            let readings: Vec<_> = reservation_readings(&name).filter(|(prefix, _)| *prefix == network).collect();
            prop_assert_eq!(readings, [(network.as_str(), member)]);

            let subnet = IpNet::new(member, length).unwrap().trunc();
            let name = PoolId { network_name: network.clone(), slice_of: None, subnet }.name();
            prop_assert!(is_object_name(&name), "{}", name);
            prop_assert_eq!(pool_subnet(&name, &network), Some(subnet));
            prop_assert_eq!(entry_address(subnet, &entry_key(subnet, member).unwrap()), Some(member));
        }
    }
}
