//! Why an address is kept, or why it may go.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use crate::evidence::{Evidence, Node, node_of};
use crate::{Held, Phase, Policy};

/// How long a record that names no node must be without its pod. Upstream's ADD can take two minutes.
const GRACE: Duration = Duration::from_secs(180);

/// The judgement on one holder. It prints as a clause, such as "its pod has finished".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Kept: the pod exists and has not finished.
    InUse,
    /// Kept: the pod is being deleted, and its node will release the address.
    Terminating,
    /// Kept: the pod is gone, and only its node can tell whether the sandbox is.
    AwaitingNode { node: String },
    /// Kept: the pod is gone or being deleted, on a node that is silent and has not been declared dead.
    NodeUnreachable { node: String, since: Timestamp },
    /// Kept: a sticky address waits for the StatefulSet's next pod.
    Parked,
    /// Kept: the record names no pod.
    Anonymous,
    /// Kept for now: the record names no node and has no pod. `since` is when a pass first saw that, if one has.
    Absent { since: Option<Timestamp> },
    /// May go: the pod has succeeded or failed.
    Finished,
    /// May go: the pod is gone or being deleted, and its node has been declared dead.
    NodeDead { node: String, death: Death },
    /// May go: the record names no node, and has had no pod for the grace period.
    Abandoned,
    /// May go: the StatefulSet for which it was parked is gone, or has shrunk.
    Unwanted,
}

/// How a node was declared dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    Deleted,
    OutOfService,
    /// Unreachable for longer than [`Policy::unreachable_node_timeout`].
    TimedOut,
}

impl Verdict {
    /// Whether the reconciler releases the address.
    pub fn may_go(&self) -> bool {
        matches!(self, Self::Finished | Self::NodeDead { .. } | Self::Abandoned | Self::Unwanted)
    }

    pub(crate) fn of(held: &Held, evidence: Evidence<'_>, policy: &Policy, now: Timestamp) -> Self {
        let has_lasted = |since, span| Duration::try_from(now.duration_since(since)).is_ok_and(|passed| passed >= span);
        if held.is_parked() && held.owner().is_some() {
            return if evidence.wanted { Self::Parked } else { Self::Unwanted };
        }
        if held.pod_name().is_none() {
            return Self::Anonymous;
        }
        let pod = evidence.pod.filter(|pod| pod.owns(held));
        match pod {
            Some(pod) if pod.phase == Phase::Finished => return Self::Finished,
            Some(pod) if !pod.terminating => return Self::InUse,
            _ => {}
        }
        let Some(node) = node_of(held, pod).map(str::to_owned) else {
            return match held.absent_since {
                _ if pod.is_some() => Self::Terminating,
                Some(since) if has_lasted(since, GRACE) => Self::Abandoned,
                since => Self::Absent { since },
            };
        };
        let death = match evidence.node {
            None => Death::Deleted,
            Some(Node::OutOfService) => Death::OutOfService,
            Some(Node::UnreachableSince(since)) => match policy.unreachable_node_timeout {
                Some(timeout) if has_lasted(since, timeout) => Death::TimedOut,
                _ => return Self::NodeUnreachable { node, since },
            },
            Some(Node::Reporting) if pod.is_some() => return Self::Terminating,
            Some(Node::Reporting) => return Self::AwaitingNode { node },
        };
        Self::NodeDead { node, death }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let minutes = GRACE.as_secs() / 60;
        match self {
            Self::InUse => write!(f, "its pod is alive"),
            Self::Terminating => write!(f, "its pod is terminating"),
            Self::AwaitingNode { node } => write!(f, "its pod is gone, but its sandbox may still run on node {node}"),
            Self::NodeUnreachable { node, since } => {
                write!(f, "its pod was deleted, but may still run on node {node}, unreachable since {since:.0}")
            }
            Self::Parked => write!(f, "it is sticky, and waits for its StatefulSet's next pod"),
            Self::Anonymous => write!(f, "its record names no pod"),
            Self::Absent { .. } => write!(f, "no pod has it, and the reconciler waits {minutes} minutes to be sure"),
            Self::Finished => write!(f, "its pod has finished"),
            Self::NodeDead { node, death } => {
                let state = match death {
                    Death::Deleted => "no longer exists",
                    Death::OutOfService => "is out of service",
                    Death::TimedOut => "has been unreachable for longer than the timeout",
                };
                write!(f, "its pod was deleted, and node {node} {state}")
            }
            Self::Abandoned => write!(f, "no pod has had it for {minutes} minutes"),
            Self::Unwanted => write!(f, "it was sticky, and its StatefulSet no longer has that pod"),
        }
    }
}
