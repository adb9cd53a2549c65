//! Claiming an address: the reservation, and unless the controller mirrors it, the pool entry and a look at what
//! upstream may have done meanwhile.

use super::{Holder, Knowledge, Machine, Mode, Receipt, Reply, Request, Requester, ReservationState, Step};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Claim {
    known: Knowledge,
    right: Right,
    /// The knowledge is still the first guess, that the address is free.
    guessing: bool,
    /// The first guess is instead that the requester's IPAMClaim has the address.
    attaching: bool,
    /// This machine wrote the reservation's current version. Finding it ours is not enough: a delete that an
    /// earlier attempt gave up waiting for could still arrive, and only a new version defeats it.
    written: bool,
    /// The reservation was upstream's, so upstream's DEL of the last holder may be about to delete it.
    from_upstream: bool,
    /// The reservation was not a mirrored one, so there may be an entry that the controller will not touch.
    from_unmirrored: bool,
    check: Check,
}

/// Whose records a claim may take over, besides the requester's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Right {
    None,
    /// A namesake's. With no reservation to decide between namesakes, only the entry of the sandbox named here.
    Inherit(Option<String>),
    /// Upstream's reservation for a pod of this name, if no entry names another sandbox.
    Adopt,
    /// Those of a holder that [could not show a live sandbox](super::conflict).
    Displace(Holder),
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
    fn new(right: Right) -> Self {
        let (known, guessing, attaching, written, from_upstream, from_unmirrored) = Default::default();
        Self { known, right, guessing, attaching, written, from_upstream, from_unmirrored, check: Check::Overlap }
    }

    /// For an address that is believed to be free.
    pub(crate) fn of_free_address() -> Self {
        let known = Knowledge { reservation: Some(None), entry: Some(None) };
        Self { known, guessing: true, ..Self::inheriting(None) }
    }

    /// For an address that the requester's IPAMClaim is believed to hold.
    pub(crate) fn attaching() -> Self {
        Self { guessing: true, attaching: true, ..Self::of_own_address() }
    }

    /// For an address that the requester may hold already, wholly or in part, or may inherit.
    pub(crate) fn inheriting(predecessor: Option<String>) -> Self {
        Self::new(Right::Inherit(predecessor))
    }

    /// For an address that a running sandbox has: completes its records, and takes nobody else's.
    pub(crate) fn of_own_address() -> Self {
        Self::new(Right::None)
    }

    /// For an address that upstream gave to a running sandbox.
    pub(crate) fn adopting() -> Self {
        Self::new(Right::Adopt)
    }

    /// For an address that a running sandbox has, although the records name `other`.
    pub(crate) fn displacing(other: Holder) -> Self {
        Self::new(Right::Displace(other))
    }

    fn mode(&self, requester: &Requester) -> Mode {
        if self.from_unmirrored { requester.mode.unmirrored() } else { requester.mode }
    }

    fn may_take_reservation(&self, requester: &Requester, found: &ReservationState, entry: Option<&Holder>) -> bool {
        let entry_is_ours = entry.is_some_and(|entry| entry.is(&requester.holder));
        let passes_on = match (&self.right, &found.pod_uid) {
            (Right::Displace(other), _) if names(&found.holder, other) => return true,
            (Right::Inherit(_), None) => true,
            (Right::Inherit(_), Some(uid)) => {
                // An entry with another ID belongs to a pod that upstream let inherit the address.
                let owner_is_current = entry_is_ours || entry.is_none_or(|entry| entry.id == found.holder.id);
                (uid.is_empty() || *uid == requester.pod_uid) && owner_is_current
            }
            (right, None) => entry_is_ours || (*right == Right::Adopt && entry.is_none()),
            (_, Some(_)) => false,
        };
        let is_holder = found.holder.is(&requester.holder);
        // A successor's interface has the address, so no further interface may get it.
        if found.successor.is_some() {
            return is_holder && requester.attachment.as_ref().is_none_or(|ours| found.has_attachment(ours));
        }
        is_holder || (passes_on && found.holder.is_namesake(&requester.holder))
    }

    fn may_take_entry(&self, requester: &Requester, entry: &Holder) -> bool {
        entry.is(&requester.holder)
            || match &self.right {
                // Where there is a reservation, it has already decided between namesakes.
                Right::Inherit(predecessor) => {
                    entry.is_namesake(&requester.holder)
                        && (requester.mode != Mode::PoolOnly || predecessor.as_ref() == Some(&entry.id))
                }
                Right::Displace(other) => names(entry, other),
                Right::None | Right::Adopt => false,
            }
    }

    fn check(&self, receipt: Receipt) -> Step<Claimed> {
        Step::Send(match (&self.check, receipt.mode) {
            (Check::Passed, _) | (_, Mode::Mirrored | Mode::PoolOnly) => return Step::Finish(Claimed::Held(receipt)),
            (Check::Failed, _) => return Step::Finish(Claimed::Contested),
            (_, Mode::PerAddress) => Request::FindEntry { own_pool: !receipt.entry },
            (Check::Overlap, _) => Request::FindOverlap,
            (Check::AwaitAdd(term) | Check::AwaitDel(term), _) => Request::ReadLease { waiting_for: term.clone() },
            (Check::Entries, _) => Request::FindEntry { own_pool: false },
            (Check::Survival, _) => Request::ReadReservation,
        })
    }
}

impl Machine for Claim {
    type Outcome = Claimed;

    fn step(&self, requester: &Requester) -> Step<Claimed> {
        if self.guessing && self.check == Check::Failed {
            return Step::Finish(Claimed::Taken);
        }
        let (us, mode) = (&requester.holder, self.mode(requester));
        if self.guessing && self.attaching {
            return Step::Send(Request::Attach(mode));
        }
        let (reservation, stored_entry) = match self.known.complete(mode) {
            Ok(both) => both,
            Err(read) => return Step::Send(read),
        };
        let entry = super::entry_holder(stored_entry, requester);
        let entry_is_ours = entry.is_some_and(|entry| entry.is(us));
        let is_reserved = reservation.is_some_and(|found| !self.may_take_reservation(requester, found, entry));
        // The two records name different holders. With the entry gone, the next audit judges the reservation's.
        if is_reserved && matches!((&self.right, entry), (Right::Displace(other), Some(entry)) if names(entry, other)) {
            return Step::Send(Request::SwapEntry { from: entry.cloned(), to: None });
        }
        if is_reserved || entry.is_some_and(|entry| !self.may_take_entry(requester, entry)) {
            let ours = entry_is_ours || reservation.is_some_and(|found| found.holder.is(us));
            return Step::Finish(if ours { Claimed::Contested } else { Claimed::Taken });
        }
        match reservation {
            None if mode != Mode::PoolOnly => return Step::Send(Request::CreateReservation(mode)),
            Some(found) if !self.written => return Step::Send(Request::TakeReservation(found.version.clone(), mode)),
            _ => {}
        }
        if !entry_is_ours && (entry.is_some() || matches!(mode, Mode::Pool | Mode::PoolOnly)) {
            let from = stored_entry.map(|entry| entry.holder.clone());
            return Step::Send(Request::SwapEntry { from, to: Some(us.clone()) });
        }
        self.check(Receipt { reservation: reservation.map(|found| found.version.clone()), entry: entry_is_ours, mode })
    }

    fn absorb(&mut self, requester: &Requester, request: Request, reply: Reply) {
        let reservation = self.known.reservation.as_ref().and_then(Option::as_ref);
        let version = reservation.map(|known| &known.version);
        self.check = match (&self.check, &reply) {
            (_, Reply::Refused) if self.guessing => Check::Failed,
            (_, Reply::Found(true)) if requester.mode == Mode::PerAddress => Check::Failed,
            (_, Reply::Found(false)) if requester.mode == Mode::PerAddress => Check::Passed,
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
            (Check::Survival, Reply::Reservation(found)) if found.as_ref().map(|it| &it.version) == version => {
                Check::Passed
            }
            _ => {
                self.from_upstream |= reservation.is_some_and(|found| found.pod_uid.is_none());
                self.from_unmirrored |=
                    matches!(&reply, Reply::Reservation(Some(found)) if found.mode != Mode::Mirrored);
                self.written = matches!(reply, Reply::Written(_)) || (self.written && reply == Reply::Done);
                self.guessing = false;
                self.known.absorb(requester, request, reply);
                Check::Overlap
            }
        };
    }
}

/// Upstream's reservations have no container ID, so there the pod's name has to do.
fn names(record: &Holder, holder: &Holder) -> bool {
    record.is_namesake(holder) && (record.id == holder.id || record.id.is_empty())
}

/// Whether the operation that held the Lease when we first looked holds it still.
fn in_progress(awaited: &Option<String>, term: &Option<String>) -> bool {
    term.is_some() && (awaited.is_none() || awaited == term)
}
