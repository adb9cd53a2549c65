//! What a node does when a live sandbox has an address that the records give to another holder.
//!
//! A live interface outranks a record. After a restore of etcd the other holder may be long gone, although its
//! reservation and its pod are back. So it must show that it is alive before the interface here is taken down.

use std::cmp::Ordering;

/// What is known of the other holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conflict {
    /// Whether its sandbox is alive, if this node can tell: it is on this node, or the address is parked.
    pub sandbox_is_alive: Option<bool>,
    /// When it claimed the address, compared with our claim. `None` if the records do not tell.
    pub claimed: Option<Ordering>,
    pub its_pod: PodState,
    pub our_pod: PodState,
}

/// What the API server says of a holder's pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PodState {
    /// Its node has reported a sandbox that may have the address.
    Running,
    /// It exists, and its node has reported no sandbox yet.
    Starting,
    /// It has succeeded or failed.
    Finished,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resolution {
    /// Replace the other holder's records. If it is alive after all, its own node finds the conflict.
    TakeOver,
    /// Take the interface here down.
    GiveUp,
    /// Neither side has shown enough. Report it, and look again soon.
    Wait,
}

impl Conflict {
    pub fn resolution(self) -> Resolution {
        let is_wanted = |pod| matches!(pod, PodState::Running | PodState::Starting);
        match (self.sandbox_is_alive, self.claimed) {
            (Some(true), _) => Resolution::GiveUp,
            // An older claim had been released, or ours could not have succeeded.
            (Some(false), _) | (None, Some(Ordering::Less)) => Resolution::TakeOver,
            (None, Some(_)) if self.its_pod == PodState::Running => Resolution::GiveUp,
            // If both pods were gone, each node would take the address back for ever.
            _ if is_wanted(self.our_pod) && !is_wanted(self.its_pod) => Resolution::TakeOver,
            _ => Resolution::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use Ordering::{Greater, Less};
    use PodState::*;
    use Resolution::*;

    use super::*;

    #[test]
    fn only_a_live_sandbox_or_a_later_claim_with_a_running_pod_takes_an_interface_down() {
        for (sandbox_is_alive, claimed, its_pod, our_pod, expected) in [
            (Some(true), Some(Less), Gone, Running, GiveUp),
            (Some(false), Some(Greater), Running, Gone, TakeOver),
            (None, Some(Less), Running, Gone, TakeOver),
            (None, Some(Greater), Running, Running, GiveUp),
            (None, Some(Greater), Starting, Running, Wait),
            (None, Some(Greater), Gone, Running, TakeOver),
            (None, Some(Greater), Gone, Gone, Wait),
            (None, None, Running, Running, Wait),
            (None, None, Finished, Starting, TakeOver),
        ] {
            let conflict = Conflict { sandbox_is_alive, claimed, its_pod, our_pod };
            assert_eq!(conflict.resolution(), expected, "{conflict:?}");
        }
    }
}
