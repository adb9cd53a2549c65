//! The API server's view of one address that two pools cover.

use super::Sandbox;
use crate::protocol::{Holder, Reply, Request, Seen, Storage, Version};

/// A guard that is taken out, to show that the check notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    CreateOverwrites,
    EntryUnguarded,
    VersionIgnored,
    OtherPoolsUnread,
    LeaseUnread,
    SurvivalAssumed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Pool {
    pub(super) exists: bool,
    pub(super) version: u8,
    pub(super) entry: Option<Holder>,
}

impl Pool {
    pub(super) fn write(&mut self, entry: Option<Holder>) {
        *self = Self { exists: true, version: self.version + 1, entry };
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Server {
    pub(super) pools: [Pool; 2],
    pub(super) reservation: Option<Seen>,
    /// The holder, and whether this term is for its DEL.
    pub(super) lease: Option<(usize, bool)>,
    /// Versions are counted for each writer, so that the order of unrelated writes makes no new states.
    writes: [u8; 4],
    /// What `SurvivalAssumed` reports to the sandbox that last wrote the reservation.
    last_written: Option<Seen>,
}

impl Server {
    pub(super) fn new(existing: [bool; 2]) -> Self {
        let pools = existing.map(|exists| Pool { exists, ..Pool::default() });
        Self { pools, reservation: None, lease: None, writes: [0; 4], last_written: None }
    }

    pub(super) fn expire_lease(&mut self, who: usize) {
        self.lease.take_if(|(holder, _)| *holder == who);
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = &str> {
        let entries = self.pools.iter().filter_map(|pool| pool.entry.as_ref());
        entries.chain(self.reservation.as_ref().map(|seen| &seen.holder)).map(|holder| holder.id.as_str())
    }

    /// Upstream can delete anybody's reservation, and a late write can remove an entry, but never both.
    pub(super) fn records(&self, sandbox: &Sandbox, entry_due: bool, reservation_due: bool) -> bool {
        let (holder, storage) = (&sandbox.party.holder, sandbox.party.storage);
        let entry = self.pools[sandbox.pool].entry.as_ref() == Some(holder);
        let reservation = self.reservation.as_ref().is_some_and(|seen| seen.holder == *holder);
        (entry || reservation)
            && (entry || !entry_due || storage == Storage::PerAddress)
            && (reservation || !reservation_due || storage == Storage::PoolOnly)
    }

    pub(super) fn put(
        &mut self,
        by: &Sandbox,
        holder: Holder,
        pod_uid: Option<String>,
        left_by: Option<String>,
    ) -> Reply {
        let id = &by.party.holder.id;
        let count = &mut self.writes[usize::from(id.as_bytes()[0] - b'a')];
        *count += 1;
        let version = Version { uid: String::new(), resource_version: format!("{id}{count}") };
        self.reservation = Some(Seen { version: version.clone(), holder, pod_uid, left_by });
        Reply::Written(version)
    }

    pub(super) fn answer(&mut self, by: &Sandbox, request: &Request, fault: Option<Fault>) -> Reply {
        let (party, other) = (&by.party, &self.pools[1 - by.pool]);
        let without = |guard| fault == Some(guard);
        match request {
            Request::ReadReservation if without(Fault::SurvivalAssumed) => {
                Reply::Reservation(self.reservation.clone().or(self.last_written.clone()))
            }
            Request::ReadReservation => Reply::Reservation(self.reservation.clone()),
            Request::CreateReservation if self.reservation.is_some() && !without(Fault::CreateOverwrites) => {
                Reply::Refused
            }
            Request::MarkReservation(version)
            | Request::LeaveReservation(version, _)
            | Request::ParkReservation(version)
            | Request::DeleteReservation(version)
                if !self
                    .reservation
                    .as_ref()
                    .is_some_and(|r| r.version == *version || without(Fault::VersionIgnored)) =>
            {
                self.last_written = None;
                Reply::Refused
            }
            Request::CreateReservation | Request::MarkReservation(_) => {
                let reply = self.put(by, party.holder.clone(), Some(party.pod_uid.clone()), None);
                self.last_written = self.reservation.clone().filter(|_| without(Fault::SurvivalAssumed));
                reply
            }
            Request::LeaveReservation(_, heir) => self.put(by, heir.clone(), None, Some(party.holder.id.clone())),
            Request::ParkReservation(_) => self.put(by, party.holder.parked(), Some(String::new()), None),
            Request::DeleteReservation(_) => {
                (self.reservation, self.last_written) = (None, None);
                Reply::Done
            }
            Request::ReadEntry => Reply::Entry(self.pools[by.pool].entry.clone()),
            Request::SwapEntry { from, .. }
                if self.pools[by.pool].entry != *from && !without(Fault::EntryUnguarded) =>
            {
                Reply::Refused
            }
            Request::SwapEntry { to, .. } => {
                self.pools[by.pool].write(to.clone());
                Reply::Done
            }
            Request::FindOverlap => Reply::Found(other.exists),
            Request::FindEntry { own_pool } => Reply::Found(
                (other.entry.is_some() && !without(Fault::OtherPoolsUnread))
                    || (*own_pool && self.pools[by.pool].entry.is_some()),
            ),
            Request::ReadLease { .. } => {
                Reply::Lease(self.lease.filter(|_| !without(Fault::LeaseUnread)).map(|term| format!("{term:?}")))
            }
        }
    }
}
