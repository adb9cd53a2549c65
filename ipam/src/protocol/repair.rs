//! Giving a holder the one of its two records that it lacks, without its sandbox's lock.
//!
//! The holder's DEL may run at any moment. So a repair writes the missing record, then makes a guarded write to the other,
//! and undoes the first write if the second is refused.

use super::{Machine, Reply, Request, Requester, Step, Version};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Repair {
    /// The start, for an entry with no reservation. Only the node knows the sandbox, so its agent completes it later.
    AddReservation,
    ConfirmEntry(Version),
    UndoReservation(Version),
    /// The start, for the reservation at this version, which has no entry.
    ReadReservation(Version),
    AddEntry(Version),
    ConfirmReservation(Version),
    UndoEntry,
    Finished(bool),
}

impl Machine for Repair {
    /// Whether the holder now has both records.
    type Outcome = bool;

    fn step(&self, requester: &Requester) -> Step<bool> {
        let us = || Some(requester.holder.clone());
        Step::Send(match self.clone() {
            Self::AddReservation => Request::CreateBareReservation,
            Self::ConfirmEntry(_) => Request::SwapEntry { from: us(), to: us() },
            Self::UndoReservation(version) => Request::DeleteReservation(version),
            Self::ReadReservation(_) => Request::ReadReservation,
            Self::AddEntry(_) => Request::SwapEntry { from: None, to: us() },
            Self::ConfirmReservation(version) => Request::TouchReservation(version),
            Self::UndoEntry => Request::SwapEntry { from: us(), to: None },
            Self::Finished(repaired) => return Step::Finish(repaired),
        })
    }

    fn absorb(&mut self, _: &Requester, _: Request, reply: Reply) {
        *self = match (self.clone(), reply) {
            (Self::AddReservation, Reply::Written(version)) => Self::ConfirmEntry(version),
            (Self::ConfirmEntry(version), Reply::Refused) => Self::UndoReservation(version),
            (Self::ReadReservation(version), Reply::Reservation(Some(found))) if found.version == version => {
                Self::AddEntry(version)
            }
            (Self::AddEntry(version), Reply::Done) => Self::ConfirmReservation(version),
            (Self::ConfirmReservation(_), Reply::Refused) => Self::UndoEntry,
            (Self::ConfirmEntry(_) | Self::ConfirmReservation(_), _) => Self::Finished(true),
            _ => Self::Finished(false),
        };
    }
}
