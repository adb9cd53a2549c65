//! An IPAMClaim that is deleted and made again at any time, and the pods that share its address.
//!
//! An ADD reads it as it starts and writes its status as it ends. One that finds it replaced by then fails.

use super::node::{Call, Life};
use super::server::{Client, Store};
use super::{Bug, Sandbox, Scenario, World};
use crate::protocol::{Claim, Holder, IpamClaimId};

/// The object of the one name that the pods use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct IpamClaim {
    /// Stands for the UID.
    pub(super) incarnation: u8,
    pub(super) is_deleted: bool,
    pub(super) status: Status,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Status {
    #[default]
    Empty,
    /// It came from a backup with the address in it.
    Restored,
    /// An ADD wrote the address.
    Written,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Delete,
    Recreate(Status),
}

impl Sandbox {
    /// The holder that its records should name.
    pub(super) fn recorded(&self) -> &Holder {
        self.ipam_claim.as_ref().map_or(&self.holder, |(_, holder)| holder)
    }

    pub(super) fn of_ipam_claim(self, incarnation: u8) -> Self {
        Self { ipam_claim: Some((incarnation, holder(incarnation))), ..self }
    }
}

fn holder(incarnation: u8) -> Holder {
    IpamClaimId { uid: incarnation.to_string(), ..IpamClaimId::default() }.holder()
}

impl Store {
    /// The IPAMClaim that exists and has the address in its status.
    pub(super) fn listed_by(&self) -> Option<Holder> {
        let IpamClaim { incarnation, is_deleted, status } = self.ipam_claim;
        (!is_deleted && status != Status::Empty).then(|| holder(incarnation))
    }

    /// Whether the IPAMClaim that the sandbox names exists, or it names none.
    pub(super) fn admits(&self, sandbox: &Sandbox) -> bool {
        let IpamClaim { incarnation, is_deleted, .. } = self.ipam_claim;
        sandbox.ipam_claim.as_ref().is_none_or(|(named, _)| *named == incarnation && !is_deleted)
    }

    /// Whether the reservation shows the sandbox, as its holder or as an attachment.
    pub(super) fn shows(&self, sandbox: &Sandbox) -> bool {
        self.reservation
            .as_ref()
            .is_some_and(|found| found.holder == sandbox.holder || found.has_attachment(&sandbox.holder))
    }
}

impl Scenario {
    pub(super) fn ipam_claim_events(&self, world: &World, offer: &mut impl FnMut(Event)) {
        let IpamClaim { incarnation, is_deleted, .. } = world.server.store.ipam_claim;
        let is_named =
            |wanted| self.sandboxes.iter().any(|it| it.ipam_claim.as_ref().is_some_and(|(n, _)| *n == wanted));
        if !is_deleted && incarnation == 0 && is_named(0) && !self.keeps_ipam_claim {
            offer(Event::Delete);
        } else if is_deleted && is_named(1) {
            [Status::Empty, Status::Restored].map(Event::Recreate).into_iter().for_each(offer);
        }
    }

    pub(super) fn ipam_claim_step(&self, world: &mut World, event: Event) {
        world.server().store.ipam_claim = match event {
            Event::Delete => IpamClaim { is_deleted: true, ..IpamClaim::default() },
            Event::Recreate(status) => IpamClaim { incarnation: 1, is_deleted: false, status },
        };
    }

    /// With `guess` it acts on the status alone, and otherwise it has listed the IPAMClaim's reservations.
    pub(super) fn add_with_ipam_claim(&self, world: &World, guess: bool) -> Call {
        match (world.server.store.listed_by().is_some(), guess) {
            (true, _) if self.has(Bug::StatusTrusted) => Call::WriteStatus,
            (true, true) => Call::Add(Claim::attaching()),
            (false, true) => Call::Add(Claim::of_free_address()),
            (_, false) => Call::Add(Claim::of_own_address()),
        }
    }

    pub(super) fn write_status(&self, world: &mut World, Client { who, .. }: Client) {
        let exists = world.server.store.admits(&self.sandboxes[who]);
        if exists {
            world.server().store.ipam_claim.status = Status::Written;
        }
        world.node(who).life = if exists { Life::Live } else { Life::Stopped };
    }
}
