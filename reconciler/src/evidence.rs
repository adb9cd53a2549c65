//! What the API server says of a holder's pod and node, cut down to what a verdict needs.

use std::net::IpAddr;

use braid_cluster::{MIRROR, OUT_OF_SERVICE};
use jiff::Timestamp;
use serde::Deserialize;

use crate::Held;
use braid_cluster::{Meta, Object};

const STATUS: [&str; 2] = ["k8s.v1.cni.cncf.io/network-status", "k8s.v1.cni.cncf.io/networks-status"];
/// A pod's author can write its status, and `{}` takes thirty times its room once it is read. This is eight for each of
/// the most attachments that a pod may have.
const MAX_STATUS_OBJECTS: usize = 2048;

/// A pod, trimmed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: Box<str>,
    /// Empty until it is scheduled.
    pub node: Box<str>,
    pub phase: Phase,
    pub terminating: bool,
    pub(crate) static_uid: Option<Box<str>>,
    pub(crate) report: Option<Report>,
}

/// How far a pod has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// It has no working sandbox yet, or is between two.
    #[default]
    Starting,
    Running,
    /// Succeeded or failed: the kubelet will never start it again.
    Finished,
}

/// A pod's network-status.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Report {
    pub(crate) addresses: Box<[IpAddr]>,
    /// The interfaces for which it gives no address, as for a device that a user-space driver has.
    pub(crate) silent: Box<[String]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    Reporting,
    UnreachableSince(Timestamp),
    OutOfService,
}

/// Whether every node has been able to vouch for its sandboxes. Nodes that are out of service do not count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attendance {
    /// Of the unreachable nodes, the one that was last heard from, and when.
    pub(crate) silent: Option<(Timestamp, String)>,
    /// The last time that a node may have ended a silence.
    pub(crate) last_return: Option<Timestamp>,
}

impl Attendance {
    pub(crate) fn note(&mut self, node: &NodeObject) {
        match node.trim() {
            Node::UnreachableSince(since) => {
                self.silent = self.silent.take().max(Some((since, node.metadata.name.clone())));
            }
            Node::Reporting => {
                let ready = node.status.conditions.iter().find(|condition| condition.r#type == "Ready");
                self.last_return = self.last_return.max(ready.and_then(|ready| ready.last_transition_time));
            }
            Node::OutOfService => {}
        }
    }
}

/// The objects that bear on one holder. `None` means that there is no such object.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Evidence<'a> {
    /// The pod of the holder's name, which may be a successor.
    pub(crate) pod: Option<&'a Pod>,
    /// The node that [`node_of`] names.
    pub(crate) node: Option<Node>,
    /// It matters only for a record that names no node.
    pub(crate) attendance: &'a Attendance,
    /// For a parked address, whether its StatefulSet would make the pod again.
    pub(crate) wanted: bool,
}

impl Pod {
    /// Whether the records are this pod's and not a namesake's, as far as they tell.
    pub(crate) fn owns(&self, held: &Held) -> bool {
        match held.owner().map(|owner| owner.pod_uid.as_str()).filter(|uid| !uid.is_empty()) {
            Some(uid) => *self.uid == *uid || self.static_uid.as_deref() == Some(uid),
            None => held.node().map_or_else(|| !self.disowns(held), |node| *self.node == *node),
        }
    }

    /// Whether its status lists the address.
    pub(crate) fn reports(&self, held: &Held) -> bool {
        self.report.as_ref().is_some_and(|report| report.addresses.contains(&held.address))
    }

    /// Whether the pod runs, and its status accounts for the interface without the address.
    pub(crate) fn disowns(&self, held: &Held) -> bool {
        let ours = &held.holder.ifname;
        let may_be_ours = |name: &String| name.is_empty() || ours.is_empty() || name == ours;
        let accounts_for_it = |report: &Report| !report.silent.iter().any(may_be_ours);
        self.phase == Phase::Running && self.report.as_ref().is_some_and(accounts_for_it) && !self.reports(held)
    }

    /// Whether its interfaces can be taken to be up. A pod that is starting or stopping may have a stale status.
    pub(crate) fn is_settled(&self) -> bool {
        self.phase == Phase::Running && !self.terminating
    }
}

/// The node of the holder's sandbox. The pod's word comes first: a plugin with no agent may have had to guess the name.
pub(crate) fn node_of<'a>(held: &'a Held, pod: Option<&'a Pod>) -> Option<&'a str> {
    pod.filter(|pod| pod.owns(held) && !pod.node.is_empty()).map(|pod| &*pod.node).or(held.node())
}

pub(crate) type PodObject = Object<PodSpec, Status>;
pub(crate) type NodeObject = Object<NodeSpec, Status>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct NodeSpec {
    taints: Vec<Taint>,
}

#[derive(Deserialize)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    last_transition_time: Option<Timestamp>,
}

impl Status {
    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == kind && condition.status == status)
    }
}

/// An element of network-status.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Attachment {
    pub(crate) name: String,
    pub(crate) interface: String,
    pub(crate) ips: Vec<IpAddr>,
}

/// Empty if the status is missing or unreadable, which says nothing about any address.
pub(crate) fn attachments(pod: &Meta) -> Vec<Attachment> {
    let text = STATUS.iter().find_map(|key| pod.annotations.get(*key));
    let is_modest = |text: &&String| text.bytes().filter(|byte| *byte == b'{').count() <= MAX_STATUS_OBJECTS;
    text.filter(is_modest).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

pub(crate) trait TrimPod {
    fn trim(&self, attachments: &[Attachment]) -> Pod;
}

impl TrimPod for PodObject {
    fn trim(&self, attachments: &[Attachment]) -> Pod {
        let phase = match self.status.phase.as_str() {
            "Succeeded" | "Failed" => Phase::Finished,
            "Running" if self.status.condition("PodReadyToStartContainers", "False").is_none() => Phase::Running,
            _ => Phase::Starting,
        };
        let report = (!attachments.is_empty()).then(|| Report {
            addresses: attachments.iter().flat_map(|each| each.ips.iter().copied()).collect(),
            silent: attachments.iter().filter(|each| each.ips.is_empty()).map(|each| each.interface.clone()).collect(),
        });
        Pod {
            uid: self.metadata.uid.as_str().into(),
            node: self.spec.node_name.as_str().into(),
            phase,
            terminating: self.metadata.deletion_timestamp.is_some(),
            static_uid: self.metadata.annotations.get(MIRROR).map(|uid| uid.as_str().into()),
            report,
        }
    }
}

pub(crate) trait TrimNode {
    fn trim(&self) -> Node;
}

impl TrimNode for NodeObject {
    fn trim(&self) -> Node {
        if self.spec.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE) {
            return Node::OutOfService;
        }
        let since = self.status.condition("Ready", "Unknown").and_then(|ready| ready.last_transition_time);
        since.map_or(Node::Reporting, Node::UnreachableSince)
    }
}
