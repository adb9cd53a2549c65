//! Which paths to test, given the probes' interfaces, and what each measurement means.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use braid_network_probe::{Interface, Measurement, Target};
use ipnet::IpNet;
use serde::Serialize;

use super::network::{Network, NodePath};

/// A node's neighbour table is shared by all its pods and holds 1,024 entries by default, so a probe takes few.
pub(super) const MAX_PEERS: usize = 16;
/// A busy network loses one packet now and then.
const TOLERATED_LOSS: u8 = 1;

/// One node's pod, and what is known of it so far.
#[derive(Debug, Clone, Default)]
pub(super) struct Probe {
    pub(super) node: String,
    pub(super) pod: String,
    pub(super) node_addresses: Vec<IpAddr>,
    /// What network-status says that the interface was given.
    pub(super) issued: Vec<IpAddr>,
    pub(super) interface: Option<Interface>,
    pub(super) measurements: Option<Vec<Measurement>>,
    pub(super) fault: Option<Fault>,
}

/// Why a probe gave no answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Fault {
    /// A plugin's error.
    NotAttached(String),
    NoInterface,
    /// Nothing to do with the network.
    NotRun(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Pod,
    Gateway,
    Node,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Outcome {
    NotApplicable,
    Passed,
    /// A gateway or node that answers ARP or neighbour discovery, and ignores pings.
    NeighbourOnly,
    NotRun,
    SmallMtu,
    Lossy,
    /// A pod that answers ARP or neighbour discovery, and nothing else.
    Filtered,
    /// Another MAC address than the pod's answers for its address.
    WrongHost,
    NoRoute,
    Unreachable,
}

/// A round trip from one node's probe.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Test {
    pub(super) from: String,
    pub(super) kind: Kind,
    /// The other probe's node.
    pub(super) to: Option<String>,
    pub(super) family: Family,
    pub(super) source: IpAddr,
    pub(super) address: Option<IpAddr>,
    /// The router on the way.
    pub(super) via: Option<IpAddr>,
    pub(super) outcome: Outcome,
    /// Why it is not applicable.
    pub(super) reason: Option<&'static str>,
    /// The MAC address that answered for `address`.
    pub(super) mac: Option<String>,
    pub(super) round_trip_microseconds: Option<u64>,
    pub(super) lost: Option<u8>,
    pub(super) largest_packet: Option<u32>,
}

impl Family {
    pub(super) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

impl Probe {
    /// The addresses to test with. A network with no IPAM has only its link-local ones.
    pub(super) fn addresses(&self, network: &Network) -> Vec<IpNet> {
        let is_wanted = |net: &&IpNet| match net.addr() {
            address if !self.issued.is_empty() => self.issued.contains(&address),
            IpAddr::V6(address) if address.is_unicast_link_local() => !network.has_ipam,
            _ => network.has_ipam,
        };
        self.interface.iter().flat_map(|interface| &interface.addresses).filter(is_wanted).copied().collect()
    }

    pub(super) fn mtu(&self) -> Option<u32> {
        self.interface.as_ref().map(|interface| interface.mtu)
    }
}

impl Test {
    /// What its probe is to measure, if anything.
    pub(super) fn target(&self) -> Option<Target> {
        let destination = self.address.filter(|_| self.outcome == Outcome::NotRun)?;
        Some(Target { source: self.source, destination })
    }
}

/// A probe that can take part, in one family.
struct End<'a> {
    probe: &'a Probe,
    interface: &'a Interface,
    first: IpNet,
    addresses: Vec<IpNet>,
}

/// Every test, with [`Outcome::NotRun`] for those that need a measurement. `gateways` are the user's.
pub(super) fn plan(network: &Network, probes: &[Probe], gateways: &[IpAddr]) -> Vec<Test> {
    let mut tests = Vec::new();
    for family in [Family::V4, Family::V6] {
        let ends: Vec<_> = probes.iter().filter_map(|probe| End::of(probe, network, family)).collect();
        for (index, end) in ends.iter().enumerate() {
            tests.extend(peers(index, ends.len()).into_iter().filter_map(|peer| end.to_pod(&ends[peer], network)));
            tests.extend(end.to_gateways(network, gateways));
            tests.push(end.to_node(network));
        }
    }
    tests
}

/// All the others, or in a large check some at each distance. Each is a peer of its peers.
fn peers(index: usize, count: usize) -> BTreeSet<usize> {
    if count <= MAX_PEERS + 1 {
        return (0..count).filter(|other| *other != index).collect();
    }
    let distances = (0..MAX_PEERS / 2).map(|step| 1 + step * (count / 2 - 1) / (MAX_PEERS / 2 - 1));
    distances.flat_map(|distance| [(index + distance) % count, (index + count - distance) % count]).collect()
}

impl<'a> End<'a> {
    fn of(probe: &'a Probe, network: &Network, family: Family) -> Option<Self> {
        let interface = probe.interface.as_ref().filter(|interface| interface.carrier && probe.fault.is_none())?;
        let mut addresses = probe.addresses(network);
        addresses.retain(|net| Family::of(net.addr()) == family);
        Some(Self { probe, interface, first: *addresses.first()?, addresses })
    }

    fn own_subnet(&self, address: IpAddr) -> Option<&IpNet> {
        self.addresses.iter().find(|net| net.contains(&address))
    }

    fn is_of_family(&self, address: &IpAddr) -> bool {
        Family::of(*address) == Family::of(self.first.addr())
    }

    fn blank(&self, kind: Kind, outcome: Outcome) -> Test {
        Test {
            from: self.probe.node.clone(),
            kind,
            to: None,
            family: Family::of(self.first.addr()),
            source: self.first.addr(),
            address: None,
            via: None,
            outcome,
            reason: None,
            mac: None,
            round_trip_microseconds: None,
            lost: None,
            largest_packet: None,
        }
    }

    fn not_applicable(&self, kind: Kind, reason: &'static str) -> Test {
        Test { reason: Some(reason), ..self.blank(kind, Outcome::NotApplicable) }
    }

    fn towards(&self, kind: Kind, address: IpAddr) -> Test {
        let routes = self.interface.routes.iter().filter(|route| route.destination.contains(&address));
        let route = routes.max_by_key(|route| (route.destination.prefix_len(), route.gateway.is_none()));
        Test {
            source: self.own_subnet(address).unwrap_or(&self.first).addr(),
            address: Some(address),
            via: route.and_then(|route| route.gateway).filter(|gateway| *gateway != address),
            ..self.blank(kind, if route.is_some() { Outcome::NotRun } else { Outcome::NoRoute })
        }
    }

    /// `None` if both have one address, which is a finding of its own.
    fn to_pod(&self, other: &Self, network: &Network) -> Option<Test> {
        let near = other.addresses.iter().find(|net| self.own_subnet(net.addr()).is_some());
        let address = near.unwrap_or(&other.first).addr();
        let test = if network.is_node_local {
            self.not_applicable(Kind::Pod, "each node has a network of its own")
        } else if self.addresses.iter().any(|own| own.addr() == address) {
            return None;
        } else {
            self.towards(Kind::Pod, address)
        };
        Some(Test { to: Some(other.probe.node.clone()), ..test })
    }

    /// A config may name other nodes' gateways too, so only those in the probe's subnets count.
    fn gateways(&self, network: &Network) -> BTreeSet<IpAddr> {
        let configured = network.gateways.iter().copied().filter(|gateway| self.own_subnet(*gateway).is_some());
        let routed = self.interface.routes.iter().filter_map(|route| route.gateway);
        configured.chain(routed).filter(|gateway| self.is_of_family(gateway)).collect()
    }

    fn to_gateways(&self, network: &Network, given: &[IpAddr]) -> Vec<Test> {
        let is_node = network.node_path == NodePath::Gateway;
        let mut gateways = if is_node { BTreeSet::new() } else { self.gateways(network) };
        gateways.extend(given.iter().filter(|gateway| self.is_of_family(gateway)));
        // A pod that has been given the gateway's address would answer itself.
        let to_gateway = |gateway| match self.addresses.iter().any(|own| own.addr() == gateway) {
            true => Test { outcome: Outcome::WrongHost, ..self.towards(Kind::Gateway, gateway) },
            false => self.towards(Kind::Gateway, gateway),
        };
        if gateways.is_empty() {
            let reason = if is_node { "the node is the gateway" } else { "the network has no gateway" };
            return vec![self.not_applicable(Kind::Gateway, reason)];
        }
        gateways.into_iter().map(to_gateway).collect()
    }

    /// The node's replies are its traffic to the pod, so no pod on the host's network is needed.
    fn to_node(&self, network: &Network) -> Test {
        let address = match network.node_path {
            NodePath::Isolated => {
                return self
                    .not_applicable(Kind::Node, "a node reaches its macvlan and ipvlan pods only with nodeAccess");
            }
            NodePath::NodeAccess => {
                match self.interface.permanent_neighbours.iter().find(|address| self.is_of_family(address)) {
                    None => return self.blank(Kind::Node, Outcome::NoRoute),
                    found => found.copied(),
                }
            }
            // Where nothing names a gateway, the plugins take the subnet's first address.
            NodePath::Gateway if network.has_ipam => self
                .gateways(network)
                .first()
                .copied()
                .or_else(|| self.first.hosts().find(|address| *address != self.first.network())),
            NodePath::Gateway | NodePath::Ordinary => {
                self.probe.node_addresses.iter().copied().find(|address| self.own_subnet(*address).is_some())
            }
        };
        match address {
            Some(address) => self.towards(Kind::Node, address),
            None => self.not_applicable(Kind::Node, "the node is not known to have an address in the network"),
        }
    }
}

/// Gives each test that was measured its outcome.
pub(super) fn judge(tests: &mut [Test], probes: &[Probe]) {
    let probe = |node: &str| probes.iter().find(|probe| probe.node == node);
    let measurement = |test: &Test| {
        let target = test.target()?;
        probe(&test.from)?.measurements.as_ref()?.iter().find(|each| each.target == target)
    };
    // A router may answer for the pods by design: proxy ARP on a private VLAN.
    let gateways = tests.iter().filter(|test| test.kind == Kind::Gateway);
    let routers: BTreeSet<_> = gateways.filter_map(|test| measurement(test)?.neighbour.as_ref()).collect();
    for test in tests {
        let peer = test.to.as_deref().and_then(probe);
        // The silence of a pod that has ended says nothing about the network.
        let found = measurement(test).filter(|_| peer.is_none_or(|peer| peer.fault.is_none()));
        let Some(Measurement { neighbour, replies, .. }) = found else { continue };
        let full_size = probe(&test.from).and_then(|own| own.interface.as_ref()).map_or(0, Interface::largest_packet);
        let peer_mac = peer.and_then(|peer| peer.interface.as_ref()).map(|interface| &interface.mac);
        let stranger = neighbour.as_ref().filter(|mac| peer_mac.is_some_and(|expected| expected != *mac));
        // Among losses, a size that failed proves nothing. Routers limit their replies, so only a pod's losses count.
        let steady = replies.filter(|replies| replies.lost <= TOLERATED_LOSS);
        test.outcome = match (replies, steady) {
            _ if stranger.is_some_and(|mac| !routers.contains(mac)) => Outcome::WrongHost,
            (None, _) if neighbour.is_none() || stranger.is_some() => Outcome::Unreachable,
            (None, _) if test.kind == Kind::Pod => Outcome::Filtered,
            (None, _) => Outcome::NeighbourOnly,
            (Some(_), None) if test.kind == Kind::Pod => Outcome::Lossy,
            (_, Some(steady)) if steady.largest_packet < full_size => Outcome::SmallMtu,
            _ => Outcome::Passed,
        };
        test.mac.clone_from(neighbour);
        test.round_trip_microseconds = replies.map(|replies| replies.round_trip_microseconds);
        test.lost = replies.map(|replies| replies.lost);
        test.largest_packet = steady.map(|replies| replies.largest_packet);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_check_of_any_size_a_probe_has_few_peers_and_is_a_peer_of_each() {
        for count in 1..120 {
            for index in 0..count {
                let own = peers(index, count);
                assert!(!own.contains(&index) && own.iter().all(|peer| peers(*peer, count).contains(&index)));
                assert!(((count - 1).min(MAX_PEERS - 1)..=MAX_PEERS).contains(&own.len()), "{index} of {count}");
            }
        }
    }
}
