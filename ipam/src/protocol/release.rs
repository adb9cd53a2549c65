//! Releasing an address: the pool entry, then the reservation, and each only if it is still the party's.

use super::{Holder, Knowledge, Machine, PARKED, Party, Receipt, Reply, Request, Seen, Step};

/// What becomes of a released address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Disposal {
    /// Anyone may have it.
    Free,
    /// It waits for the next pod of the same name.
    Park,
}

/// How a release ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Released {
    /// The holder's records were removed.
    Freed,
    /// The address now waits for the next pod of the same name.
    Parked,
    /// The holder did not have the address any more, and whoever has it keeps it.
    NotHeld,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Release {
    known: Knowledge,
    disposal: Disposal,
    outcome: Released,
    finished: bool,
}

impl Release {
    pub(crate) fn new(party: &Party, receipt: Option<&Receipt>, disposal: Disposal) -> Self {
        let known = receipt.map_or_else(Knowledge::default, |receipt| Knowledge {
            reservation: Some(receipt.reservation.clone().map(|version| party.reservation(version))),
            entry: Some(receipt.entry.then(|| party.holder.clone())),
        });
        Self { known, disposal, outcome: Released::NotHeld, finished: false }
    }

    fn next(&self, us: &Holder, reservation: Option<&Seen>, entry: Option<&Holder>) -> Option<Request> {
        let marked = reservation.filter(|seen| seen.holder.is(us));
        let parking = self.disposal == Disposal::Park && marked.is_some();
        let namesake = entry.filter(|entry| entry.is_namesake(us));
        let parked = marked.is_some() && namesake.is_some_and(|entry| entry.id == PARKED);

        if let Some(entry) = entry.filter(|entry| if parked { !parking } else { entry.is(us) }) {
            return Some(match reservation {
                // Once the entry is gone, only marks would lead a repeated DEL to upstream's reservation.
                Some(seen) if seen.pod_uid.is_none() && seen.holder.is_namesake(entry) => {
                    Request::MarkReservation(seen.version.clone())
                }
                _ => Request::SwapEntry { from: Some(entry.clone()), to: parking.then(|| entry.parked()) },
            });
        }
        let left = reservation.filter(|seen| seen.left_by.as_ref() == Some(&us.id) && seen.holder.is_namesake(us));
        let version = marked.or(left)?.version.clone();
        match namesake {
            Some(heir) if !parked => marked.map(|_| Request::LeaveReservation(version, heir.clone())),
            _ if parking => Some(Request::ParkReservation(version)),
            _ => Some(Request::DeleteReservation(version)),
        }
    }
}

impl Machine for Release {
    type Outcome = Released;

    fn step(&self, party: &Party) -> Step<Released> {
        if self.finished {
            return Step::Finish(self.outcome);
        }
        match self.known.complete(party) {
            Ok((reservation, entry)) => {
                self.next(&party.holder, reservation, entry).map_or(Step::Finish(self.outcome), Step::Send)
            }
            Err(read) => Step::Send(read),
        }
    }

    fn absorb(&mut self, party: &Party, request: Request, reply: Reply) {
        let succeeded = reply != Reply::Refused;
        match request {
            Request::DeleteReservation(_) if succeeded => (self.outcome, self.finished) = (Released::Freed, true),
            Request::ParkReservation(_) if succeeded => (self.outcome, self.finished) = (Released::Parked, true),
            Request::SwapEntry { .. } if succeeded => {
                self.outcome = Released::Freed;
                self.known.absorb(party, request, reply);
                // A namesake that had the reservation may have left it to us since we read it.
                if matches!(&self.known.reservation, Some(Some(seen)) if !seen.holder.is(&party.holder)) {
                    self.known = Knowledge::default();
                }
            }
            _ => self.known.absorb(party, request, reply),
        }
    }
}
