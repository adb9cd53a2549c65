//! What the API server says of a holder's pod and node, cut down to what a verdict needs.

use std::net::IpAddr;

use braid_cluster::{NetworkStatus, Node, NodeState, Phase, Pod};
use jiff::Timestamp;

use super::Held;

/// What a verdict needs of a pod, small enough to keep for every held address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodSummary {
    pub uid: Box<str>,
    /// Empty until it is scheduled.
    pub node: Box<str>,
    pub phase: Phase,
    pub terminating: bool,
    pub(super) static_uid: Option<Box<str>>,
    pub(super) report: Option<Report>,
}

/// A pod's network-status.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    pub(super) addresses: Box<[IpAddr]>,
    /// The interfaces for which it gives no address, as for a device that a user-space driver has.
    pub(super) without_address: Box<[String]>,
}

/// Whether every node has been in touch, and so able to confirm its entries. Nodes that are out of service do not count.
#[derive(Clone, Debug, Default)]
pub struct Reachability {
    /// Of the unreachable nodes, the one that was last heard from, and when.
    pub(super) unreachable: Option<(Timestamp, String)>,
    /// The last time that a node may have come back.
    pub(super) last_return: Option<Timestamp>,
}

impl Reachability {
    pub fn note(&mut self, node: &Node) {
        match node.state() {
            NodeState::UnreachableSince(since) => {
                self.unreachable = self.unreachable.take().max(Some((since, node.name().to_owned())));
            }
            NodeState::Reporting => self.last_return = self.last_return.max(node.ready_changed()),
            NodeState::OutOfService => {}
        }
    }
}

/// The objects that bear on one holder. `None` means that there is no such object.
#[derive(Clone, Copy, Debug)]
pub struct Evidence<'a> {
    /// The pod of the holder's name, which may be a successor.
    pub pod: Option<&'a PodSummary>,
    /// The node that [`node_of`] names.
    pub node: Option<NodeState>,
    /// It matters only for a record that names no node.
    pub reachability: &'a Reachability,
    /// For a parked address, whether its StatefulSet would make the pod again.
    pub wanted: bool,
}

impl PodSummary {
    /// `statuses` is the pod's network-status.
    pub fn of(pod: &Pod, statuses: &[NetworkStatus]) -> Self {
        let without_address = statuses.iter().filter(|each| each.addresses().is_empty());
        let report = (!statuses.is_empty()).then(|| Report {
            addresses: statuses.iter().flat_map(NetworkStatus::addresses).collect(),
            without_address: without_address.map(|each| each.interface.clone()).collect(),
        });
        let (uid, node, static_uid) = (pod.uid().into(), pod.node().into(), pod.static_uid().map(Into::into));
        Self { uid, node, phase: pod.phase(), terminating: pod.is_terminating(), static_uid, report }
    }

    /// Whether the records are this pod's and not a namesake's, as far as they tell.
    pub fn owns(&self, held: &Held) -> bool {
        match held.owner().map(|owner| owner.pod_uid.as_str()).filter(|uid| !uid.is_empty()) {
            Some(uid) => *self.uid == *uid || self.static_uid.as_deref() == Some(uid),
            None => held.node().map_or_else(|| !self.disowns(held), |node| *self.node == *node),
        }
    }

    /// Whether its status lists the address.
    pub fn reports(&self, held: &Held) -> bool {
        self.report.as_ref().is_some_and(|report| report.addresses.contains(&held.address))
    }

    /// Whether the pod runs, and its status accounts for the interface without the address.
    pub fn disowns(&self, held: &Held) -> bool {
        let ours = &held.holder.ifname;
        let may_be_ours = |name: &String| name.is_empty() || ours.is_empty() || name == ours;
        let accounts_for_it = |report: &Report| !report.without_address.iter().any(may_be_ours);
        self.phase == Phase::Running && self.report.as_ref().is_some_and(accounts_for_it) && !self.reports(held)
    }

    /// Whether its interfaces can be taken to be up. A pod that is starting or stopping may have a stale status.
    pub fn is_settled(&self) -> bool {
        self.phase == Phase::Running && !self.terminating
    }
}

/// The node of the holder's sandbox. The pod's word comes first: a plugin with no agent may have had to guess the name.
pub fn node_of<'a>(held: &'a Held, pod: Option<&'a PodSummary>) -> Option<&'a str> {
    pod.filter(|pod| pod.owns(held) && !pod.node.is_empty()).map(|pod| &*pod.node).or(held.node())
}
