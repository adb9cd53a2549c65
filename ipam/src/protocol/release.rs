//! Releasing an address: the pool entry, then the reservation, and each only if it is still the holder's.

use super::{
    Entry, Holder, Knowledge, Machine, Mode, Receipt, Reply, Request, Requester, ReservationState, Step, Version,
};

/// What becomes of a released address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Disposal {
    /// Anyone may have it.
    Free,
    /// It waits for the next pod of the same name, or of the same IPAMClaim.
    Park,
}

/// How a release ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Released {
    /// The holder's records were removed.
    Freed,
    /// The address now waits for the next pod of the same name, or stays with its IPAMClaim.
    Parked,
    /// The holder did not have the address any more, and whoever has it keeps it.
    NotHeld,
}

/// A release on behalf of the holder, which goes on until nothing of the holder's is left.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Release {
    known: Knowledge,
    disposal: Disposal,
    outcome: Released,
    finished: bool,
}

impl Release {
    pub(crate) fn new(requester: &Requester, receipt: Option<&Receipt>, disposal: Disposal) -> Self {
        // A mirrored claim's receipt does not say whether the controller has made its copy.
        let receipt = receipt.filter(|receipt| receipt.mode != Mode::Mirrored || requester.mode == Mode::Mirrored);
        let known = receipt.map_or_else(Knowledge::default, |receipt| Knowledge {
            reservation: Some(receipt.reservation.clone().map(|version| requester.reservation(version, receipt.mode))),
            entry: Some(receipt.entry.then(|| Entry::of(requester.holder.clone()))),
        });
        Self { known, disposal, outcome: Released::NotHeld, finished: false }
    }

    fn next(&self, us: &Holder, reservation: Option<&ReservationState>, entry: Option<&Holder>) -> Option<Request> {
        let owned = reservation.filter(|found| found.holder.is(us));
        let parking = owned.filter(|found| self.disposal == Disposal::Park && found.successor.is_none());
        let namesake = entry.filter(|entry| entry.is_namesake(us));
        let parked = owned.is_some() && namesake.is_some_and(Holder::is_parked);

        if let Some(entry) = entry.filter(|entry| if parked { parking.is_none() } else { entry.is(us) }) {
            // Once the entry is gone, only our labels would lead a repeated DEL to upstream's reservation.
            let upstreams = reservation.filter(|found| found.pod_uid.is_none() && found.holder.is_namesake(entry));
            // The parked entry will not be a copy, so the controller would not remove it.
            let mirrored = parking.filter(|found| found.mode == Mode::Mirrored);
            return Some(match upstreams.or(mirrored) {
                Some(found) => Request::TakeReservation(found.version.clone(), Mode::Pool),
                None => Request::SwapEntry { from: Some(entry.clone()), to: parking.map(|_| entry.parked()) },
            });
        }
        let left = reservation.filter(|found| found.left_by.as_ref() == Some(&us.id) && found.holder.is_namesake(us));
        let version = owned.or(left)?.version.clone();
        match (namesake, parking) {
            _ if owned.is_some_and(|found| found.successor.is_some()) => Some(Request::HandOver(version)),
            (Some(heir), _) if !parked => owned.map(|_| Request::LeaveReservation(version, heir.clone())),
            (_, Some(found)) => Some(Request::ParkReservation(version, found.mode)),
            (_, None) => Some(Request::DeleteReservation(version)),
        }
    }
}

impl Machine for Release {
    type Outcome = Released;

    fn step(&self, requester: &Requester) -> Step<Released> {
        if self.finished {
            return Step::Finish(self.outcome);
        }
        match self.known.complete(requester.mode) {
            Ok((reservation, entry)) => self
                .next(&requester.holder, reservation, super::entry_holder(entry, requester))
                .map_or(Step::Finish(self.outcome), Step::Send),
            Err(read) => Step::Send(read),
        }
    }

    fn absorb(&mut self, requester: &Requester, request: Request, reply: Reply) {
        let succeeded = reply != Reply::Refused;
        match request {
            Request::DeleteReservation(_) | Request::HandOver(_) if succeeded => {
                (self.outcome, self.finished) = (Released::Freed, true)
            }
            Request::ParkReservation(..) if succeeded => (self.outcome, self.finished) = (Released::Parked, true),
            Request::SwapEntry { .. } if succeeded => {
                self.outcome = Released::Freed;
                self.known.absorb(requester, request, reply);
                // Since we read the reservation, a namesake may have left it to us, or a repair may have made one.
                let is_ours =
                    matches!(&self.known.reservation, Some(Some(found)) if found.holder.is(&requester.holder));
                if !is_ours && requester.mode != Mode::PoolOnly {
                    self.known = Knowledge::default();
                }
            }
            _ => self.known.absorb(requester, request, reply),
        }
    }
}

/// Garbage collection: removes the very records that somebody has examined, and stops at one that has changed.
///
/// It reads nothing, so a thousand of them do not read a pool a thousand times.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Collect {
    entry: bool,
    reservation: Option<Version>,
    refused: bool,
}

impl Collect {
    pub(crate) fn new(entry: bool, reservation: Option<Version>) -> Self {
        Self { entry, reservation, refused: false }
    }
}

impl Machine for Collect {
    /// Whether all of them were removed.
    type Outcome = bool;

    fn step(&self, requester: &Requester) -> Step<bool> {
        match &self.reservation {
            _ if self.refused => Step::Finish(false),
            _ if self.entry => Step::Send(Request::SwapEntry { from: Some(requester.holder.clone()), to: None }),
            Some(version) => Step::Send(Request::DeleteReservation(version.clone())),
            None => Step::Finish(true),
        }
    }

    fn absorb(&mut self, _: &Requester, request: Request, reply: Reply) {
        self.refused = reply == Reply::Refused;
        match request {
            Request::SwapEntry { .. } => self.entry = false,
            _ => self.reservation = None,
        }
    }
}
