//! What each network promises a running pod, whatever happened before.

use std::net::{IpAddr, Ipv4Addr};

use sha2::{Digest, Sha256};

use crate::Network;
use crate::kernel::{self, Sandbox};
use crate::pod::Tag;

/// Addresses that are only looked up in a pod's routes, each with the interface that must lead there.
const DESTINATIONS: [(&str, Ipv4Addr, &str); 3] = [
    ("the default route", Ipv4Addr::new(192, 0, 2, 1), "default-route"),
    ("a route to Services", Ipv4Addr::new(10, 43, 7, 7), "eth0"),
    ("a route to other nodes' pods", Ipv4Addr::new(10, 42, 7, 7), "eth0"),
];

/// Something that a pod should have.
pub(super) struct Lack {
    /// Whether the kernel takes it away along with the parent links.
    pub(super) goes_with_parent: bool,
    pub(super) text: String,
}

pub(super) fn lacks(sandbox: &Sandbox, tag: &Tag) -> Vec<Lack> {
    let mut lacks = Vec::new();
    let mut lack = |goes_with_parent, what| lacks.push(Lack { goes_with_parent, text: format!("runs without {what}") });
    let its_network = |name| format!("its network {name}, which has {:?}", sandbox.addresses(name));
    if sandbox.addresses("eth0").is_empty() {
        lack(false, its_network("eth0"));
    }
    for &network in &tag.networks {
        if !sandbox.has_addresses_of(network, network.name()) {
            lack(network.parent().is_some(), its_network(network.name()));
        } else if let (Network::NodeAccess, Some(node)) = (network, sandbox.first_process_of_node()) {
            for address in sandbox.addresses(network.name()) {
                if !kernel::routes_by(&node, *address, |link| link.starts_with("braid-")) {
                    lack(true, format!("a route from its node to {address}"));
                }
            }
        } else if let (Network::DefaultRoute, Some((_, process))) = (network, &sandbox.pod) {
            for (route, destination, interface) in DESTINATIONS {
                if !kernel::routes_by(process, destination.into(), |link| link == interface) {
                    lack(true, format!("{route} by {interface}"));
                }
            }
        }
    }
    lacks
}

/// The MAC address or address that follows from a pod's name.
pub(super) fn wrong_values(sandbox: &Sandbox, tag: &Tag) -> Vec<String> {
    let mut wrong = Vec::new();
    let addressed = |network: Network| sandbox.interfaces.get(network.name()).filter(|it| !it.addresses.is_empty());
    if let Some(interface) = addressed(Network::StableMac) {
        let stable = stable_mac(&format!("default/{}/{1}/{1}", tag.name, Network::StableMac.name()));
        if interface.mac != stable {
            wrong.push(format!("has the MAC address {}, and not the stable {stable}", interface.mac));
        }
    }
    if let Some(interface) = addressed(Network::ByOrdinal) {
        let ordinal = tag.name.rsplit('-').next().and_then(|digits| digits.parse().ok()).expect("a replica's name");
        let expected: Option<IpAddr> = Network::ByOrdinal.subnets(sandbox.node)[0].hosts().nth(ordinal);
        if interface.addresses != expected.as_slice() {
            wrong.push(format!("has {:?}, and not the address of its ordinal", interface.addresses));
        }
    }
    wrong
}

/// By the rule in docs/multus.md.
fn stable_mac(names: &str) -> String {
    let mut digest = Sha256::digest(names);
    digest[0] = digest[0] & 0x7c | 0x02;
    digest[..6].iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}
