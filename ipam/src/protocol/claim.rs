//! Claiming an address: the reservation, then the pool entry, then a look at what upstream may have done meanwhile.

use super::{Holder, Knowledge, Machine, Party, Receipt, Reply, Request, Seen, Step, Storage};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Claim {
    known: Knowledge,
    /// The knowledge is still the first guess, that the address is free.
    guessing: bool,
    /// This machine wrote the reservation's current version. Finding it ours is not enough: a delete that an
    /// earlier attempt gave up waiting for could still arrive, and only a new version defeats it.
    marked: bool,
    /// The reservation was upstream's, so upstream's DEL of the last holder may be about to delete it.
    from_upstream: bool,
    /// Whether a namesake's records may be taken over.
    inherits: bool,
    /// With no reservation to tell, the sandbox whose entry may be taken over.
    predecessor: Option<String>,
    check: Check,
}

/// The steps after both objects are ours.
///
/// Upstream writes its pool before the reservation, and its DEL deletes the reservation whoever has it. Within one
/// pool the guarded entry settles every race. Across pools it does not, so there we let upstream's operation in
/// progress end, look in the other pools, let the next operation end, and confirm that the reservation survived.
/// From then on upstream sees the reservation, and has no entry whose DEL would delete it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Check {
    Overlap,
    AwaitAdd(Option<String>),
    Entries,
    AwaitDel(Option<String>),
    Survival,
    Passed,
    Failed,
}

/// How a claim ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claimed {
    /// The address is the claimant's, and recorded as such.
    Held(Receipt),
    /// Somebody else has the address, and nothing there is ours.
    Taken,
    /// Somebody else has the address, and one of the objects is ours. An ADD must release it.
    Contested,
}

impl Claim {
    /// For an address that is believed to be free.
    pub(crate) fn of_free_address() -> Self {
        let known = Knowledge { reservation: Some(None), entry: Some(None) };
        Self { known, guessing: true, ..Self::after_reading(None) }
    }

    /// For an address that the party may hold already, wholly or in part, or may inherit.
    pub(crate) fn after_reading(predecessor: Option<String>) -> Self {
        let known = Knowledge::default();
        let check = Check::Overlap;
        Self { known, guessing: false, marked: false, from_upstream: false, inherits: true, predecessor, check }
    }

    /// For an address that a running sandbox has: completes its records, and takes nobody else's.
    pub(crate) fn of_own_address() -> Self {
        Self { inherits: false, ..Self::after_reading(None) }
    }

    fn may_take_reservation(&self, party: &Party, seen: &Seen, entry: Option<&Holder>) -> bool {
        let entry_is_ours = entry.is_some_and(|entry| entry.is(&party.holder));
        let passes_on = match &seen.pod_uid {
            None => self.inherits || entry_is_ours,
            Some(uid) => {
                let same_owner = uid.is_empty() || *uid == party.pod_uid;
                // An entry with another ID belongs to a pod that upstream let inherit the address.
                let marks_are_current = entry_is_ours || entry.is_none_or(|entry| entry.id == seen.holder.id);
                self.inherits && same_owner && marks_are_current
            }
        };
        seen.holder.is(&party.holder) || (passes_on && seen.holder.is_namesake(&party.holder))
    }

    fn may_take_entry(&self, party: &Party, entry: &Holder) -> bool {
        // Where there is a reservation, it has already decided between namesakes.
        let entitled = party.storage != Storage::PoolOnly || self.predecessor.as_ref() == Some(&entry.id);
        entry.is(&party.holder) || (self.inherits && entitled && entry.is_namesake(&party.holder))
    }

    fn check(&self, party: &Party, receipt: Receipt) -> Step<Claimed> {
        Step::Send(match (&self.check, party.storage) {
            (Check::Passed, _) | (_, Storage::PoolOnly) => return Step::Finish(Claimed::Held(receipt)),
            (Check::Failed, _) => return Step::Finish(Claimed::Contested),
            (_, Storage::PerAddress) => Request::FindEntry { own_pool: !receipt.entry },
            (Check::Overlap, _) => Request::FindOverlap,
            (Check::AwaitAdd(term) | Check::AwaitDel(term), _) => Request::ReadLease { waiting_for: term.clone() },
            (Check::Entries, _) => Request::FindEntry { own_pool: false },
            (Check::Survival, _) => Request::ReadReservation,
        })
    }
}

impl Machine for Claim {
    type Outcome = Claimed;

    fn step(&self, party: &Party) -> Step<Claimed> {
        if self.guessing && self.check == Check::Failed {
            return Step::Finish(Claimed::Taken);
        }
        let (reservation, entry) = match self.known.complete(party) {
            Ok(both) => both,
            Err(read) => return Step::Send(read),
        };
        let entry_is_ours = entry.is_some_and(|entry| entry.is(&party.holder));
        if reservation.is_some_and(|seen| !self.may_take_reservation(party, seen, entry))
            || entry.is_some_and(|entry| !self.may_take_entry(party, entry))
        {
            let ours = entry_is_ours || reservation.is_some_and(|seen| seen.holder.is(&party.holder));
            return Step::Finish(if ours { Claimed::Contested } else { Claimed::Taken });
        }
        match reservation {
            None if party.storage != Storage::PoolOnly => return Step::Send(Request::CreateReservation),
            Some(seen) if !self.marked => return Step::Send(Request::MarkReservation(seen.version.clone())),
            _ => {}
        }
        if !entry_is_ours && (entry.is_some() || party.storage != Storage::PerAddress) {
            return Step::Send(Request::SwapEntry { from: entry.cloned(), to: Some(party.holder.clone()) });
        }
        self.check(party, Receipt { reservation: reservation.map(|seen| seen.version.clone()), entry: entry_is_ours })
    }

    fn absorb(&mut self, party: &Party, request: Request, reply: Reply) {
        let reservation = self.known.reservation.as_ref().and_then(Option::as_ref);
        self.check = match (&self.check, &reply) {
            (_, Reply::Refused) if self.guessing => Check::Failed,
            (_, Reply::Found(found)) if party.storage == Storage::PerAddress => {
                if *found {
                    Check::Failed
                } else {
                    Check::Passed
                }
            }
            (Check::Overlap, Reply::Found(false)) if !self.from_upstream => Check::Passed,
            (Check::Overlap, Reply::Found(_)) => Check::AwaitAdd(None),
            (Check::AwaitAdd(awaited), Reply::Lease(term)) if in_progress(awaited, term) => {
                Check::AwaitAdd(term.clone())
            }
            (Check::AwaitAdd(_), _) => Check::Entries,
            (Check::Entries, Reply::Found(false)) => Check::AwaitDel(None),
            (Check::Entries, _) => Check::Failed,
            (Check::AwaitDel(awaited), Reply::Lease(term)) if in_progress(awaited, term) => {
                Check::AwaitDel(term.clone())
            }
            (Check::AwaitDel(_), _) => Check::Survival,
            (Check::Survival, Reply::Reservation(seen)) if seen.as_ref() == reservation => Check::Passed,
            _ => {
                self.from_upstream |= reservation.is_some_and(|seen| seen.pod_uid.is_none());
                self.marked = matches!(reply, Reply::Written(_)) || (self.marked && reply == Reply::Done);
                self.guessing = false;
                self.known.absorb(party, request, reply);
                Check::Overlap
            }
        };
    }
}

/// Whether the operation that held the Lease when we first looked holds it still.
fn in_progress(awaited: &Option<String>, term: &Option<String>) -> bool {
    term.is_some() && (awaited.is_none() || awaited == term)
}
