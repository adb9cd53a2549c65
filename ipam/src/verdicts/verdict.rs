//! Why an address is kept, or why it may go.

use std::fmt;
use std::time::Duration;

use braid_cluster::{NodeState, Phase};
use jiff::Timestamp;

use super::{Evidence, Held, Reachability, node_of};
use crate::store::ownership::SetAside;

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
    /// Kept: an entry with no reservation has no pod, but its sandbox may be on any silent node. `node` is one of them.
    MaybeOnUnreachableNode { node: String },
    /// Kept: a sticky address waits for the StatefulSet's next pod.
    Parked,
    /// Kept: no pod has the address, and its IPAMClaim lists it for the next.
    Persistent,
    /// Kept: a foreign host answered a probe for the address.
    SetAside { mac: String, until: Timestamp },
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
    /// May go: no pod has the address, and its IPAMClaim is gone or no longer lists it.
    Unclaimed,
    /// May go: it was set aside, and that time is over.
    SetAsideOver,
}

/// How a node was declared dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    Deleted,
    OutOfService,
    /// Unreachable for longer than the timeout that the operator has set.
    TimedOut,
}

impl Verdict {
    /// Whether the reconciler releases the address.
    pub fn may_go(&self) -> bool {
        matches!(
            self,
            Self::Finished
                | Self::NodeDead { .. }
                | Self::Abandoned
                | Self::Unwanted
                | Self::Unclaimed
                | Self::SetAsideOver
        )
    }

    /// For an IPAMClaim's address, from the verdicts on its attachments. One that is kept keeps the address.
    pub fn of_ipam_claim(attachments: impl IntoIterator<Item = Self>, is_listed: bool) -> Self {
        let kept = attachments.into_iter().filter(|verdict| !verdict.may_go());
        let liveliest = kept.max_by_key(|verdict| (*verdict == Self::InUse, *verdict == Self::Terminating));
        liveliest.unwrap_or(if is_listed { Self::Persistent } else { Self::Unclaimed })
    }

    /// `node_timeout` is how long a node must have been unreachable to count as dead.
    pub fn of(held: &Held, evidence: Evidence<'_>, node_timeout: Option<Duration>, now: Timestamp) -> Self {
        let verdict = Self::by_name(held, evidence, node_timeout, now);
        // An entry with no reservation does not pass to the next pod of its name, so it may be that of an earlier pod,
        // which was deleted by force and still runs. The end of the later pod says nothing about that.
        let may_be_anothers = held.reservation.is_none() && evidence.pod.is_some_and(|pod| !pod.reports(held));
        if verdict.may_go() && may_be_anothers {
            return Self::by_name(held, Evidence { pod: None, ..evidence }, node_timeout, now);
        }
        verdict
    }

    /// Takes a pod of the holder's name for the holder, unless the records or its status show otherwise.
    fn by_name(held: &Held, evidence: Evidence<'_>, node_timeout: Option<Duration>, now: Timestamp) -> Self {
        let has_lasted = |since, span| Duration::try_from(now.duration_since(since)).is_ok_and(|passed| passed >= span);
        let timed_out = |since| node_timeout.is_some_and(|timeout| has_lasted(since, timeout));
        if held.is_parked() && held.owner().is_some() {
            return if evidence.wanted { Self::Parked } else { Self::Unwanted };
        }
        if let Some(SetAside { mac, until }) = held.owner().and_then(|owner| owner.set_aside.as_deref()).cloned() {
            return if now < until { Self::SetAside { mac, until } } else { Self::SetAsideOver };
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
            // An agent confirms the entries of its sandboxes, which it cannot do while it is cut off.
            let Reachability { unreachable, last_return } = evidence.reachability;
            let needs_confirming = held.reservation.is_none();
            let silent = unreachable.as_ref().filter(|(since, _)| needs_confirming && !timed_out(*since));
            let all_had_time = !needs_confirming || last_return.is_none_or(|time| has_lasted(time, GRACE));
            return match (silent, held.absent_since) {
                _ if pod.is_some() => Self::Terminating,
                (Some((_, node)), _) => Self::MaybeOnUnreachableNode { node: node.clone() },
                (None, Some(since)) if has_lasted(since, GRACE) && all_had_time => Self::Abandoned,
                (None, since) => Self::Absent { since },
            };
        };
        let death = match evidence.node {
            None => Death::Deleted,
            Some(NodeState::OutOfService) => Death::OutOfService,
            Some(NodeState::UnreachableSince(since)) if timed_out(since) => Death::TimedOut,
            Some(NodeState::UnreachableSince(since)) => return Self::NodeUnreachable { node, since },
            Some(NodeState::Reporting) if pod.is_some() => return Self::Terminating,
            Some(NodeState::Reporting) => return Self::AwaitingNode { node },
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
            Self::MaybeOnUnreachableNode { node } => {
                write!(f, "its pod is gone, but may still run on any unreachable node, such as {node}")
            }
            Self::Parked => write!(f, "it is sticky, and waits for its StatefulSet's next pod"),
            Self::Persistent => write!(f, "its IPAMClaim keeps it for the next pod"),
            Self::Unclaimed => write!(f, "no pod has it, and its IPAMClaim is gone or no longer lists it"),
            Self::SetAside { mac, until } => {
                write!(f, "host {mac} answered for it on the link, so it is set aside until {until:.0}")
            }
            Self::SetAsideOver => write!(f, "it was set aside for a foreign host, and that time is over"),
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

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::protocol::{Holder, Mode, PARKED, Version};
    use crate::verdicts::evidence::Report;
    use crate::verdicts::{Owner, PodSummary as Pod, Reserved};

    const TIMEOUT: Option<Duration> = Some(Duration::from_secs(600));
    static ALL_PRESENT: Reachability = Reachability { unreachable: None, last_return: None };
    const NOW: Timestamp = Timestamp::constant(1_000_000, 0);

    fn ago(seconds: i64) -> Timestamp {
        NOW - SignedDuration::from_secs(seconds)
    }

    fn upstreams() -> Held {
        let holder = Holder { id: "sandbox".into(), podref: "ns/db-0".into(), ifname: "net1".into() };
        let (network_name, pool, reservation, absent_since) = Default::default();
        Held {
            address: [10, 0, 0, 1].into(),
            network_name,
            pool,
            holder,
            in_pool: true,
            is_copy: false,
            reservation,
            absent_since,
        }
    }

    fn ours(uid: &str) -> Held {
        let owner = Some(Owner {
            pod_uid: uid.into(),
            node: "a".into(),
            mode: Mode::Pool,
            stateful_set: None,
            attachments: Box::default(),
            set_aside: None,
        });
        let version = Version { uid: "r".into(), resource_version: "1".into() };
        Held { reservation: Some(Reserved { version, created: NOW, owner }), ..upstreams() }
    }

    fn pod(uid: &str, phase: Phase, terminating: bool) -> Pod {
        Pod { uid: uid.into(), node: "a".into(), phase, terminating, ..Pod::default() }
    }

    fn judge(held: &Held, pod: Option<&Pod>, node: Option<NodeState>) -> Verdict {
        Verdict::of(held, Evidence { pod, node, reachability: &ALL_PRESENT, wanted: false }, TIMEOUT, NOW)
    }

    #[test]
    fn a_nodes_record_goes_only_with_a_finished_pod_or_a_deleted_pod_on_a_dead_node() {
        let unreachable = |seconds| Some(NodeState::UnreachableSince(ago(seconds)));
        let nodes =
            [Some(NodeState::Reporting), unreachable(599), unreachable(600), Some(NodeState::OutOfService), None];
        let on_dead_nodes = [false, false, true, true, true];
        for (pod, expected) in [
            (Some(pod("u", Phase::Starting, false)), [false; 5]),
            (Some(pod("u", Phase::Running, false)), [false; 5]),
            (Some(pod("u", Phase::Finished, false)), [true; 5]),
            (Some(pod("u", Phase::Running, true)), on_dead_nodes),
            (Some(pod("successor", Phase::Running, false)), on_dead_nodes),
            (Some(pod("successor", Phase::Finished, false)), on_dead_nodes),
            (Some(Pod { static_uid: Some("u".into()), ..pod("mirror", Phase::Running, false) }), [false; 5]),
            (None, on_dead_nodes),
        ] {
            assert_eq!(nodes.map(|node| judge(&ours("u"), pod.as_ref(), node).may_go()), expected, "{pod:?}");
        }
    }

    #[test]
    fn with_no_timeout_a_node_is_never_dead_of_silence() {
        let evidence = Evidence {
            pod: None,
            node: Some(NodeState::UnreachableSince(ago(999_999))),
            reachability: &ALL_PRESENT,
            wanted: false,
        };
        let verdict = Verdict::of(&ours("u"), evidence, None, NOW);
        assert_eq!(verdict, Verdict::NodeUnreachable { node: "a".into(), since: ago(999_999) });
    }

    #[test]
    fn with_no_uid_the_pod_must_be_on_the_records_node() {
        let elsewhere = Pod { node: "b".into(), ..pod("u", Phase::Finished, false) };
        assert_eq!(
            judge(&ours(""), Some(&pod("u", Phase::Finished, false)), Some(NodeState::Reporting)),
            Verdict::Finished
        );
        assert_eq!(
            judge(&ours(""), Some(&elsewhere), Some(NodeState::Reporting)),
            Verdict::AwaitingNode { node: "a".into() }
        );
    }

    #[test]
    fn upstreams_record_waits_out_the_grace_period_even_if_the_clock_went_back() {
        for (since, may_go) in
            [(None, false), (Some(ago(179)), false), (Some(ago(180)), true), (Some(ago(-999)), false)]
        {
            assert_eq!(judge(&Held { absent_since: since, ..upstreams() }, None, None).may_go(), may_go, "{since:?}");
        }
    }

    #[test]
    fn an_entry_with_no_reservation_waits_until_every_node_has_had_time_to_confirm_it() {
        let entry = Held { absent_since: Some(ago(999)), ..upstreams() };
        let unmarked = ours("u").reservation.map(|reserved| Reserved { owner: None, ..reserved });
        let reserved = Held { reservation: unmarked, absent_since: Some(ago(999)), ..upstreams() };
        let silent = |seconds| Reachability { unreachable: Some((ago(seconds), "b".into())), last_return: None };
        let back = |seconds| Reachability { unreachable: None, last_return: Some(ago(seconds)) };
        for (reachability, expected) in [
            (silent(599), Verdict::MaybeOnUnreachableNode { node: "b".into() }),
            (silent(600), Verdict::Abandoned),
            (back(179), Verdict::Absent { since: Some(ago(999)) }),
            (back(180), Verdict::Abandoned),
        ] {
            let evidence = Evidence { pod: None, node: None, reachability: &reachability, wanted: false };
            assert_eq!(Verdict::of(&entry, evidence, TIMEOUT, NOW), expected);
            assert_eq!(Verdict::of(&reserved, evidence, TIMEOUT, NOW), Verdict::Abandoned);
        }
    }

    #[test]
    fn a_pods_end_frees_an_entry_with_no_reservation_only_if_its_status_has_the_address() {
        let report = |last: u8| Some(Report { addresses: [[10, 0, 0, last].into()].into(), ..Report::default() });
        for (ended, node) in [
            (pod("u", Phase::Finished, false), Some(NodeState::Reporting)),
            (pod("u", Phase::Starting, true), Some(NodeState::OutOfService)),
            (pod("u", Phase::Running, true), None),
        ] {
            let verdict = |report| judge(&upstreams(), Some(&Pod { report, ..ended.clone() }), node);
            assert!(verdict(report(1)).may_go(), "{ended:?}");
            assert_eq!(
                [verdict(None), verdict(report(2))],
                [const { Verdict::Absent { since: None } }; 2],
                "{ended:?}"
            );
        }
        let stopping = pod("u", Phase::Running, true);
        assert_eq!(judge(&upstreams(), Some(&stopping), Some(NodeState::Reporting)), Verdict::Terminating);
    }

    #[test]
    fn upstreams_record_stays_with_a_namesake_unless_its_status_rules_the_address_out() {
        let held = Held { absent_since: Some(ago(999)), ..upstreams() };
        let report = |last: u8, silent: &[&str]| {
            let silent = silent.iter().map(|name| (*name).to_owned()).collect();
            Some(Report { addresses: [[10, 0, 0, last].into()].into(), without_address: silent })
        };
        for (phase, report, expected) in [
            (Phase::Running, None, Verdict::InUse),
            (Phase::Running, report(1, &[]), Verdict::InUse),
            (Phase::Running, report(2, &["net1"]), Verdict::InUse),
            (Phase::Starting, report(2, &[]), Verdict::InUse),
            (Phase::Running, report(2, &["net2"]), Verdict::Abandoned),
        ] {
            let pod = Pod { report, ..pod("u", phase, false) };
            assert_eq!(judge(&held, Some(&pod), Some(NodeState::Reporting)), expected, "{pod:?}");
        }
    }

    #[test]
    fn an_ipam_claims_address_goes_only_when_it_is_unlisted_and_every_attachment_may_go() {
        use Verdict::*;
        let awaiting = AwaitingNode { node: "a".into() };
        for (attachments, is_listed, expected) in [
            (vec![InUse, awaiting.clone(), Finished], false, InUse),
            (vec![Finished, awaiting.clone()], false, awaiting),
            (vec![Finished], true, Persistent),
            (vec![Finished], false, Unclaimed),
        ] {
            assert_eq!(Verdict::of_ipam_claim(attachments, is_listed), expected);
        }
    }

    #[test]
    fn an_address_is_set_aside_until_its_time_whatever_becomes_of_its_node() {
        for (until, may_go) in [(ago(-1), false), (ago(0), true)] {
            let mut held = Held { holder: Holder::default(), ..ours("") };
            let owner = held.reservation.as_mut().unwrap().owner.as_mut().unwrap();
            owner.set_aside = Some(Box::new(SetAside { mac: "02:00:00:00:00:01".into(), until }));
            assert_eq!([None, Some(NodeState::Reporting)].map(|node| judge(&held, None, node).may_go()), [may_go; 2]);
        }
    }

    #[test]
    fn parked_and_anonymous_records_need_no_pod() {
        let mut parked = ours("");
        parked.holder.id = PARKED.into();
        let verdict = |wanted| {
            Verdict::of(&parked, Evidence { pod: None, node: None, reachability: &ALL_PRESENT, wanted }, None, NOW)
        };
        assert_eq!([verdict(true), verdict(false)], [Verdict::Parked, Verdict::Unwanted]);
        for podref in ["", "/"] {
            let mut held = Held { absent_since: Some(ago(999)), ..upstreams() };
            held.holder.podref = podref.into();
            assert_eq!(judge(&held, None, None), Verdict::Anonymous);
        }
    }
}
