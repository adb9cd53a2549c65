//! An IPv6 address from the network. A router's advertisement gives the prefixes and the gateway, and decides between
//! SLAAC (RFC 4862) and DHCPv6 (RFC 8415).
//!
//! The kernel could do SLAAC by itself. But its address would be there before the interface plugin adds it, would change
//! with the MAC, and would be lost whenever a chained plugin takes the link down.

pub(crate) mod advertisement;
pub(crate) mod machine;
pub(crate) mod reply;
pub(crate) mod request;

use std::net::Ipv6Addr;

use super::domain_name;

/// Of each kind of thing that a router or a server lists, so that no packet makes a result or a record large.
const MAX_LISTED: usize = 16;

/// Whether a pod may have `address` beside its link-local one.
fn is_global(address: Ipv6Addr) -> bool {
    // `::/8` has the unspecified, loopback and IPv4-mapped addresses.
    address.octets()[0] != 0 && !address.is_multicast() && !address.is_unicast_link_local()
}

fn addresses(bytes: &[u8]) -> impl Iterator<Item = Ipv6Addr> {
    bytes.as_chunks::<16>().0.iter().copied().map(Ipv6Addr::from)
}

/// Names in DNS's encoding, which neither protocol compresses. The list ends at padding or at a damaged name.
fn domain_names(mut bytes: &[u8]) -> impl Iterator<Item = String> {
    let next = move || {
        let mut labels = Vec::new();
        while let length @ 1.. = *bytes.split_off_first()? {
            labels.push(String::from_utf8_lossy(bytes.split_off(..usize::from(length)).filter(|_| length < 64)?));
        }
        (!labels.is_empty()).then(|| labels.join("."))
    };
    std::iter::from_fn(next).filter_map(|name| domain_name(&name))
}
