//! A store that goes back in time, and the conflicts that audits find afterwards.
//!
//! The nodes' clocks agree, and the restored store gives out no version for a second time.

use std::sync::Arc;

use super::node::{Call, Life, Node};
use super::server::Store;
use super::{Bug, Scenario, World};
use crate::protocol::Claim;
use crate::protocol::conflict::{Conflict, PodState, Resolution};

/// When the nodes audit after a restore.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audit {
    /// No call outlasts the restore, and no ADD starts until each live sandbox has its records again, or is
    /// named as the successor.
    BeforeNextAdd {
        on_one_node: bool,
    },
    AtAnyTime,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Backup {
    NotTaken,
    Taken(Arc<(Store, Vec<PodState>)>),
    Restored,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Snapshot,
    Restore,
    ReportPod(usize),
}

impl Scenario {
    /// A pod is reported as running until its DEL has ended, although its sandbox has stopped.
    pub(super) fn pod_state(&self, world: &World, who: usize) -> PodState {
        let of_sandbox = |node: &Node| match node.life {
            Life::New | Life::Deleted => PodState::Gone,
            _ if node.receipt.is_some() => PodState::Running,
            _ => PodState::Starting,
        };
        let same_pod =
            self.sandboxes.iter().zip(&world.nodes).filter(|(it, _)| it.pod_uid == self.sandboxes[who].pod_uid);
        let states = same_pod.map(|(_, node)| node.restored_pod.unwrap_or(of_sandbox(node)));
        states.min_by_key(|state| (*state != PodState::Running, *state != PodState::Starting)).unwrap()
    }

    pub(super) fn store_events(&self, world: &World, offer: &mut impl FnMut(Event)) {
        match (self.restore, &world.backup) {
            (None, _) => {}
            (_, Backup::NotTaken) => offer(Event::Snapshot),
            (Some(Audit::BeforeNextAdd { .. }), Backup::Taken(_)) if !world.is_idle() => {}
            (_, Backup::Taken(_)) => offer(Event::Restore),
            (_, Backup::Restored) => {
                let outdated = (0..world.nodes.len()).filter(|who| world.nodes[*who].restored_pod.is_some());
                outdated.for_each(|who| offer(Event::ReportPod(who)));
            }
        }
    }

    pub(super) fn store_step(&self, world: &mut World, event: Event) {
        match (event, world.backup.clone()) {
            (Event::ReportPod(who), _) => world.node(who).restored_pod = None,
            (_, Backup::Taken(snapshot)) => {
                (world.server().store, world.backup) = (snapshot.0.clone(), Backup::Restored);
                for (who, pod) in snapshot.1.iter().enumerate() {
                    let (current, node) = (self.pod_state(world, who), world.node(who));
                    node.restored_pod = Some(*pod).filter(|pod| *pod != current);
                    node.stopped_before_restore = node.life >= Life::Stopped;
                }
            }
            _ => {
                let pods = (0..world.nodes.len()).map(|who| self.pod_state(world, who)).collect();
                world.backup = Backup::Taken(Arc::new((world.server.store.clone(), pods)));
            }
        }
    }

    pub(super) fn awaits_audit(&self, world: &World) -> bool {
        matches!(self.restore, Some(Audit::BeforeNextAdd { .. }))
            && world.backup == Backup::Restored
            && !self.has(Bug::AddBeforeAudit)
            && world.live().any(|who| {
                let sandbox = &self.sandboxes[who];
                !self.is_whole(world, who, sandbox.storage)
                    && world.server.store.successor() != Some(sandbox.recorded())
            })
    }

    /// Decides between a live sandbox and the other holder that the records name, and returns the call that follows.
    pub(super) fn resolve(&self, world: &mut World, who: usize) -> Option<Call> {
        let (sandbox, store) = (&self.sandboxes[who], &world.server.store);
        let mut named = store.pools[sandbox.pool].holder().into_iter().chain(store.reserved_for());
        let other =
            named.find(|holder| *holder != sandbox.recorded()).filter(|_| world.nodes[who].life == Life::Live)?;
        // An IPAMClaim is judged by the attachment whose pod has come furthest, and with none it is like a parked address.
        let stands_for_it = |it: &usize| {
            self.sandboxes[*it].holder == *other || (other.is_ipam_claim() && store.shows(&self.sandboxes[*it]))
        };
        let rank =
            |it: &usize| [PodState::Running, PodState::Starting].map(|state| self.pod_state(world, *it) == state);
        let its_sandbox = (0..self.sandboxes.len()).filter(stands_for_it).max_by_key(rank);
        let is_same_pod = its_sandbox.is_some_and(|it| self.sandboxes[it].pod_uid == sandbox.pod_uid);
        let can_tell =
            its_sandbox.is_none() || is_same_pod || self.restore == Some(Audit::BeforeNextAdd { on_one_node: true });
        let conflict = Conflict {
            sandbox_is_alive: can_tell.then(|| its_sandbox.is_some_and(|it| world.nodes[it].life == Life::Live)),
            claimed: (store.reserved_for() == Some(other)).then(|| store.claimed_at.cmp(&world.nodes[who].claimed_at)),
            its_pod: its_sandbox.map_or(PodState::Gone, |it| self.pod_state(world, it)),
            our_pod: self.pod_state(world, who),
        };
        let resolution = match self.bug {
            Some(Bug::RecordTrusted) if conflict.its_pod == PodState::Running => Resolution::GiveUp,
            Some(Bug::NeverGivesUp) => Resolution::TakeOver,
            _ => conflict.resolution(),
        };
        match resolution {
            Resolution::TakeOver => return Some(Call::Audit(Claim::displacing(other.clone()))),
            Resolution::GiveUp => {
                world.yielded_to_dead_holder |= its_sandbox.is_none_or(|it| world.nodes[it].stopped_before_restore);
                (world.node(who).life, world.node(who).receipt) = (Life::Stopped, None);
            }
            Resolution::Wait => {}
        }
        None
    }
}
