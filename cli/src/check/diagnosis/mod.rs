//! From the outcomes of the tests to their likely causes. Nothing here does I/O.

mod paths;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use braid_network_probe::LOSS_SAMPLES;
use serde::Serialize;

use self::paths::{Pair, Paths, pair};
use super::network::{Network, NodePath};
use super::plan::{Fault, Kind, Outcome, Probe, Test};
use crate::output::{abridged, listed};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub(super) enum Cause {
    ProbeFailed,
    NotAttached,
    NoCarrier,
    NoAddress,
    DuplicateAddress,
    PortLacksNetwork,
    NoPath,
    PortIsolation,
    Partition,
    SomePaths,
    OneFamily,
    Routing,
    Filtered,
    PacketLoss,
    DeadGateway,
    GatewayPath,
    NodeAccess,
    MtuMismatch,
    PortMtu,
    PathMtu,
    NothingTested,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) cause: Cause,
    /// Where to look.
    pub(super) nodes: Vec<String>,
    pub(super) message: String,
    pub(super) remedy: String,
}

struct Diagnosis<'a> {
    network: &'a Network,
    probes: &'a [Probe],
    tests: &'a [Test],
    findings: Vec<Finding>,
}

/// Each failed test is explained by a finding, and one fault gives one finding however many tests it fails.
pub(super) fn diagnose(network: &Network, probes: &[Probe], tests: &[Test]) -> Vec<Finding> {
    let mut diagnosis = Diagnosis { network, probes, tests, findings: Vec::new() };
    diagnosis.probes();
    diagnosis.addresses();
    let (paths, cut_off) = diagnosis.reachability();
    diagnosis.poor_paths(&paths);
    let without_gateway = diagnosis.gateways(&paths, &cut_off);
    diagnosis.routing(&cut_off.union(&without_gateway).copied().collect());
    diagnosis.nodes();
    diagnosis.mtu();
    if diagnosis.findings.is_empty() && !tests.iter().any(is_answered) {
        let remedy = "Check two nodes or more, or name a host that is on the network with --gateway.";
        diagnosis.add(Cause::NothingTested, [], "the network was attached, but there was nothing to reach", remedy);
    }
    diagnosis.findings.sort_by_key(|finding| finding.cause);
    diagnosis.findings
}

fn is_answered(test: &Test) -> bool {
    matches!(test.outcome, Outcome::Passed | Outcome::NeighbourOnly | Outcome::SmallMtu | Outcome::Lossy)
}

fn ends(test: &Test) -> impl Iterator<Item = &str> {
    [Some(test.from.as_str()), test.to.as_deref()].into_iter().flatten()
}

fn between<'a>(pairs: impl IntoIterator<Item = Pair<'a>>) -> String {
    abridged(BTreeSet::from_iter(pairs).into_iter().map(|(one, other)| format!("{one} and {other}")), "; ")
}

fn names<'a>(nodes: impl IntoIterator<Item = &'a &'a str>) -> String {
    abridged(nodes, ", ")
}

fn smallest<'a>(tests: impl IntoIterator<Item = &'a &'a Test>) -> u32 {
    tests.into_iter().filter_map(|test| test.largest_packet).min().unwrap_or_default()
}

impl<'a> Diagnosis<'a> {
    fn add(
        &mut self,
        cause: Cause,
        nodes: impl IntoIterator<Item = &'a str>,
        message: impl Display,
        remedy: impl Display,
    ) {
        let nodes = BTreeSet::from_iter(nodes).into_iter().map(str::to_owned).collect();
        self.findings.push(Finding { cause, nodes, message: message.to_string(), remedy: remedy.to_string() });
    }

    /// A finding about the pairs of `tests`, if there are any.
    fn add_for_pairs(&mut self, cause: Cause, tests: &[&'a Test], what: impl Display, remedy: impl Display) {
        if !tests.is_empty() {
            let message = format!("{what} between {}", between(tests.iter().copied().filter_map(pair)));
            self.add(cause, tests.iter().copied().flat_map(ends), message, remedy);
        }
    }

    fn select(&self, kind: Kind, outcomes: &[Outcome]) -> Vec<&'a Test> {
        self.tests.iter().filter(|test| test.kind == kind && outcomes.contains(&test.outcome)).collect()
    }

    fn mtu_of(&self, node: &str) -> u32 {
        self.probes.iter().find(|probe| probe.node == node).and_then(Probe::mtu).unwrap_or_default()
    }

    fn probes(&mut self) {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for probe in self.probes {
            let fault = match (&probe.fault, &probe.interface) {
                (Some(Fault::NotAttached(error)), _) => (
                    Cause::NotAttached,
                    format!("a pod cannot get the network: {error}"),
                    "Every pod that asks for it there fails so. Put the node or the network's config right.",
                ),
                (Some(Fault::NoInterface), _) => (
                    Cause::NotAttached,
                    "a pod started without the network's interface".to_owned(),
                    "Multus does not run there, or the network makes no interface. See `kubectl braid doctor`.",
                ),
                (Some(Fault::NotRun(why)), _) => (
                    Cause::ProbeFailed,
                    format!("the probe did not report: {why}"),
                    "This says nothing about the network. --image must name Braid's Multus image, of a release that \
                     has this command, and --timeout gives a slow node more time.",
                ),
                (None, Some(interface)) if !interface.carrier => (
                    Cause::NoCarrier,
                    format!("the pod's interface on {} has no carrier", self.network.segment),
                    "Set that link up on the node, and look at its cable and its switch port.",
                ),
                (None, Some(interface))
                    if interface.duplicates.is_empty() && probe.addresses(self.network).is_empty() =>
                {
                    (
                        Cause::NoAddress,
                        "the pod's interface has no address to test with".to_owned(),
                        "A network with no IPAM is tested with IPv6 link-local addresses. Turn IPv6 on, or check a copy of \
                     the network that has IPAM.",
                    )
                }
                _ => continue,
            };
            alike.entry(fault).or_default().push(probe.node.as_str());
        }
        for ((cause, what, remedy), nodes) in alike {
            self.add(cause, nodes.clone(), format!("on {}, {what}", names(&nodes)), remedy);
        }
    }

    fn addresses(&mut self) {
        let remedy = "Exclude the address from the network's range, or take it off the other host.";
        let (mut holders, mut strangers) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for probe in self.probes.iter().filter(|_| !self.network.is_node_local) {
            for net in probe.addresses(self.network) {
                holders.entry(net.addr()).or_default().push(probe.node.as_str());
            }
        }
        for probe in self.probes {
            for address in probe.interface.iter().flat_map(|interface| &interface.duplicates) {
                strangers.insert(*address, (probe.node.as_str(), "another host".to_owned()));
            }
        }
        for test in self.tests.iter().filter(|test| test.outcome == Outcome::WrongHost) {
            let stranger = test.mac.as_ref().map_or("the gateway".to_owned(), |mac| format!("the host with MAC {mac}"));
            strangers
                .extend(test.address.map(|address| (address, (test.to.as_deref().unwrap_or(&test.from), stranger))));
        }
        for (address, (node, stranger)) in strangers {
            let message = format!("the pod on {node} was given {address}, which {stranger} has too");
            self.add(Cause::DuplicateAddress, [node], message, remedy);
        }
        for (address, nodes) in holders.into_iter().filter(|(_, nodes)| nodes.len() > 1) {
            let message = format!("the pods on {} were all given {address}", names(&nodes));
            self.add(
                Cause::DuplicateAddress,
                nodes,
                message,
                "Use an IPAM plugin that knows the whole cluster, such as whereabouts.",
            );
        }
    }

    /// Who reaches whom on the link, in any family, and the nodes that reach nothing.
    fn reachability(&mut self) -> (Paths<'a>, BTreeSet<&'a str>) {
        let direct = || self.tests.iter().filter(|test| test.kind == Kind::Pod && test.via.is_none());
        let with =
            |wanted: fn(&Test) -> bool| direct().filter(|test| wanted(test)).filter_map(pair).collect::<BTreeSet<_>>();
        let (answered, silent) = (with(is_answered), with(|test| test.outcome == Outcome::Unreachable));
        let filtered = with(|test| test.outcome == Outcome::Filtered);
        let to_gateway = self.tests.iter().filter(|test| test.kind == Kind::Gateway && is_answered(test));
        let paths = Paths {
            good: &answered | &(&filtered - &silent),
            bad: &silent - &answered,
            gateway: to_gateway.map(|test| test.from.as_str()).collect(),
        };
        let Network { segment, pitfall, .. } = self.network;
        let (mut cut_off, rest) = paths.blame();
        if !cut_off.is_empty() {
            let message =
                format!("pods on {} reach nothing over {segment}, while other nodes' pods do", names(&cut_off));
            let remedy = format!(
                "The switch port of each such node most likely lacks the network's VLAN. Compare it with a working \
                 node's port.{pitfall}"
            );
            self.add(Cause::PortLacksNetwork, cut_off.clone(), message, remedy);
        }
        let nodes: BTreeSet<_> = rest.iter().flat_map(|(one, other)| [*one, *other]).collect();
        let groups = paths.groups(&nodes);
        let (cause, message, remedy) = if nodes.is_empty() {
            return (paths, cut_off);
        } else if paths.good.is_empty() && paths.gateway.is_empty() {
            cut_off.extend(&nodes);
            (
                Cause::NoPath,
                format!("no pod reaches anything over {segment}"),
                format!(
                    "The VLAN is missing on the switch, or on every port but at most one. More nodes, or a host named \
                     with --gateway, would show which.{pitfall}"
                ),
            )
        } else if paths.good.is_empty() {
            (
                Cause::PortIsolation,
                format!("pods on {} reach the gateway, and not each other", names(&nodes)),
                "The switch isolates its ports: look for a private VLAN or protected ports.".to_owned(),
            )
        } else if groups.len() > 1 {
            (
                Cause::Partition,
                format!(
                    "pods reach each other only within these groups: {}",
                    abridged(groups.iter().map(|group| format!("[{}]", names(group))), " ")
                ),
                "The VLAN is most likely missing on the trunk between those groups' switches.".to_owned(),
            )
        } else {
            (
                Cause::SomePaths,
                format!("nothing passes between {}, though each reaches others", between(rest)),
                "One member of a bond, or one of several trunks, most likely lacks the VLAN.".to_owned(),
            )
        };
        self.add(cause, nodes, message, remedy);
        (paths, cut_off)
    }

    /// Failures between nodes that do have a path.
    fn poor_paths(&mut self, paths: &Paths<'a>) {
        let has_path = |test: &&Test| test.via.is_none() && pair(test).is_some_and(|pair| paths.good.contains(&pair));
        let works_in_reverse = |test: &&Test| {
            self.tests.iter().any(|back| pair(back) == pair(test) && back.family == test.family && is_answered(back))
        };
        let silent = self.select(Kind::Pod, &[Outcome::Unreachable]).into_iter().filter(has_path);
        let (mut lossy, one_family): (Vec<_>, Vec<_>) = silent.partition(works_in_reverse);
        let families = listed(one_family.iter().map(|test| test.family).collect::<BTreeSet<_>>(), " and ");
        let remedy = "The other family passes, so the VLAN is there. IPv6 needs multicast: look at MLD snooping and \
                      first-hop security. For IPv4, look at ARP inspection.";
        self.add_for_pairs(Cause::OneFamily, &one_family, format_args!("{families} alone does not pass"), remedy);

        lossy.extend(self.select(Kind::Pod, &[Outcome::Lossy]));
        let most = lossy.iter().map(|test| test.lost.unwrap_or(LOSS_SAMPLES)).max().unwrap_or_default();
        let remedy =
            "Look at the links' error counters, for congestion, and for a member of a bond that lacks the VLAN.";
        self.add_for_pairs(
            Cause::PacketLoss,
            &lossy,
            format_args!("up to {most} of {LOSS_SAMPLES} packets are lost"),
            remedy,
        );

        let mut filtered = self.select(Kind::Pod, &[Outcome::Filtered]);
        filtered.retain(|test| pair(test).is_some_and(|pair| !paths.bad.contains(&pair)));
        let remedy = "The VLAN is there, and something drops IP or ICMP: a MultiNetworkPolicy, a node's firewall on \
                      bridged traffic, or the switch's IP source guard.";
        self.add_for_pairs(Cause::Filtered, &filtered, "neighbours resolve but pings do not pass", remedy);
    }

    /// Returns the nodes that it has explained.
    fn gateways(&mut self, paths: &Paths<'a>, cut_off: &BTreeSet<&str>) -> BTreeSet<&'a str> {
        let mut failing = BTreeMap::<_, BTreeSet<_>>::new();
        for test in self.select(Kind::Gateway, &[Outcome::Unreachable]) {
            if let Some(address) = test.address.filter(|_| !cut_off.contains(test.from.as_str())) {
                failing.entry(address).or_default().insert(test.from.as_str());
            }
        }
        // One router has an address in each family.
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (gateway, nodes) in &failing {
            let answers_others = self.tests.iter().any(|test| test.address == Some(*gateway) && is_answered(test));
            alike.entry((answers_others, nodes)).or_default().push(gateway);
        }
        for ((answers_others, nodes), addresses) in alike {
            let gateway = listed(addresses, " or ");
            let (cause, message, remedy) = if answers_others {
                (
                    Cause::GatewayPath,
                    format!("pods on {} do not reach gateway {gateway}, while other nodes' pods do", names(nodes)),
                    "The VLAN is most likely missing between those nodes' switch and the router.",
                )
            } else if nodes.iter().any(|node| paths.has_good_path(node) || paths.gateway.contains(node)) {
                (
                    Cause::DeadGateway,
                    format!("no pod reaches gateway {gateway}, though the network itself works"),
                    "The router is down or is not on this VLAN, or the network's config has the wrong address.",
                )
            } else {
                (
                    Cause::NoPath,
                    format!("pods on {} reach neither gateway {gateway} nor anything else", names(nodes)),
                    "Either the router is down, or the switch port lacks the VLAN. A second node in the same subnet \
                     would show which.",
                )
            };
            self.add(cause, nodes.clone(), message, remedy);
        }
        failing.into_values().flatten().collect()
    }

    fn routing(&mut self, explained: &BTreeSet<&str>) {
        let remedy = "They are in different subnets. Add a route to the other subnet to the network's ipam.routes.";
        self.add_for_pairs(
            Cause::Routing,
            &self.select(Kind::Pod, &[Outcome::NoRoute]),
            "the pods have no route",
            remedy,
        );
        let mut dropped = self.select(Kind::Pod, &[Outcome::Unreachable]);
        dropped.retain(|test| test.via.is_some() && !ends(test).any(|node| explained.contains(node)));
        let remedy = "Look at the router's routes and filters between the two subnets.";
        self.add_for_pairs(Cause::Routing, &dropped, "the router passes nothing", remedy);
        let unrouted = self.select(Kind::Gateway, &[Outcome::NoRoute]);
        if !unrouted.is_empty() {
            let addresses: BTreeSet<_> = unrouted.iter().filter_map(|test| test.address).collect();
            let message = format!("the network has no route to {}", abridged(addresses, ", "));
            let remedy = "Name a host in the network's subnet, or add a route to its ipam.routes.";
            self.add(Cause::Routing, unrouted.into_iter().flat_map(ends), message, remedy);
        }
    }

    fn nodes(&mut self) {
        let has_node_access = self.network.node_path == NodePath::NodeAccess;
        for (outcome, remedy) in [
            (
                Outcome::NoRoute,
                "The plugin has set up no path. It may be upstream's, which ignores nodeAccess: see `kubectl braid status`.",
            ),
            (
                Outcome::Unreachable,
                match has_node_access {
                    true => "Look at the node's firewall, and that its braid-* link is up and has a route to the pod.",
                    false => "Look at the node's firewall, and that its address is on the link that the pods use.",
                },
            ),
        ] {
            let nodes: BTreeSet<_> = self.select(Kind::Node, &[outcome]).into_iter().flat_map(ends).collect();
            if !nodes.is_empty() {
                let message = format!("on {}, the node and its own pod do not reach each other", names(&nodes));
                self.add(Cause::NodeAccess, nodes, message, remedy);
            }
        }
    }

    fn mtu(&mut self) {
        let is_mismatch = |test: &&Test| {
            let peer = test.to.as_deref().map_or(u32::MAX, |node| self.mtu_of(node));
            peer < self.mtu_of(&test.from) && test.largest_packet >= Some(peer)
        };
        let small = self.tests.iter().filter(|test| test.outcome == Outcome::SmallMtu);
        let (mismatched, mut small): (Vec<_>, Vec<_>) = small.partition(is_mismatch);
        let smaller: BTreeSet<_> = mismatched.iter().filter_map(|test| test.to.as_deref()).collect();
        if let Some(largest) = mismatched.iter().map(|test| self.mtu_of(&test.from)).max() {
            let each = abridged(smaller.iter().map(|node| format!("{} on {node}", self.mtu_of(node))), ", ");
            let message = format!("pods get an MTU of {largest}, but {each}, which drops their large packets");
            let remedy = format!(
                "Give {} one MTU on every node, or set the network's mtu to the smallest.",
                self.network.segment
            );
            self.add(Cause::MtuMismatch, smaller, message, remedy);
        }

        let bad: BTreeSet<_> = small.iter().copied().filter_map(pair).collect();
        let passed =
            || self.tests.iter().filter(|test| test.outcome == Outcome::Passed && test.largest_packet.is_some());
        let gateway = passed().filter(|test| test.kind == Kind::Gateway).map(|test| test.from.as_str()).collect();
        let (blamed, _) =
            Paths { good: &passed().filter_map(pair).collect::<BTreeSet<_>>() - &bad, bad, gateway }.blame();
        for node in &blamed {
            // Another faulty port may narrow some of its paths further, so those count last.
            let own = small.iter().filter(|test| test.kind != Kind::Node && ends(test).any(|end| end == *node));
            let faulty_ports = |test: &Test| ends(test).filter(|end| blamed.contains(end)).count();
            let narrowest = own.min_by_key(|test| (faulty_ports(test), test.largest_packet));
            let (size, mtu) = (narrowest.and_then(|test| test.largest_packet).unwrap_or_default(), self.mtu_of(node));
            let message =
                format!("packets over {size} bytes do not pass to or from {node}, whose pods have an MTU of {mtu}");
            let remedy = format!("Raise the MTU of that node's switch port to {mtu}, or lower the network's mtu.");
            self.add(Cause::PortMtu, [*node], message, remedy);
        }
        small.retain(|test| !ends(test).any(|node| blamed.contains(node)));
        let (pods, mut hosts): (Vec<_>, Vec<_>) = small.into_iter().partition(|test| test.kind == Kind::Pod);
        let remedy = "Raise the MTU of the switches and ports on the way, or lower the network's mtu.";
        let what = format!("packets over {} bytes, though within the pods' MTU, do not pass", smallest(&pods));
        self.add_for_pairs(Cause::PathMtu, &pods, what, remedy);
        hosts.retain(|test| !pods.iter().copied().flat_map(ends).any(|node| node == test.from));
        if !hosts.is_empty() {
            let addresses = abridged(hosts.iter().filter_map(|test| test.address).collect::<BTreeSet<_>>(), ", ");
            let message = format!(
                "packets over {} bytes, though within the pods' MTU, get no answer from {addresses}",
                smallest(&hosts)
            );
            let remedy = "Raise the MTU of that host and of the ports on the way, or lower the network's mtu. Some \
                          routers only refuse large pings.";
            self.add(Cause::PathMtu, hosts.into_iter().flat_map(ends), message, remedy);
        }
    }
}

impl From<Cause> for &str {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::ProbeFailed => "probe-failed",
            Cause::NotAttached => "not-attached",
            Cause::NoCarrier => "no-carrier",
            Cause::NoAddress => "no-address",
            Cause::DuplicateAddress => "duplicate-address",
            Cause::PortLacksNetwork => "port-lacks-network",
            Cause::NoPath => "no-path",
            Cause::PortIsolation => "port-isolation",
            Cause::Partition => "partition",
            Cause::SomePaths => "some-paths",
            Cause::OneFamily => "one-family",
            Cause::Routing => "routing",
            Cause::Filtered => "filtered",
            Cause::PacketLoss => "packet-loss",
            Cause::DeadGateway => "dead-gateway",
            Cause::GatewayPath => "gateway-path",
            Cause::NodeAccess => "node-access",
            Cause::MtuMismatch => "mtu-mismatch",
            Cause::PortMtu => "port-mtu",
            Cause::PathMtu => "path-mtu",
            Cause::NothingTested => "nothing-tested",
        }
    }
}
