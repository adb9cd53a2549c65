//! An address that an IPAMClaim holds, and that its pods share.
//!
//! The IPAMClaim is the holder of the reservation and of the entry. Each interface that has the address is an
//! *attachment*, noted on the reservation by the write that [claims](super::Claim) it. So attaching and freeing are
//! writes to one object, and the version that guards the delete settles their race.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Disposal, Holder, Knowledge, Machine, Released, Reply, Request, Requester, Step};

/// How the holder's ID begins. No container ID has a colon.
const PREFIX: &str = "ipamclaim:";

/// One IPAMClaim. Another of the same name, made later, has another UID. It is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IpamClaimId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl IpamClaimId {
    /// It names no pod. Release 0.1.0 never frees such a record, and upstream never frees such an entry.
    pub fn holder(&self) -> Holder {
        Holder { id: format!("{PREFIX}{self}:{}", self.uid), ..Holder::default() }
    }
}

impl fmt::Display for IpamClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Holder {
    pub fn is_ipam_claim(&self) -> bool {
        self.id.starts_with(PREFIX)
    }

    /// The IPAMClaim that it stands for.
    pub fn ipam_claim(&self) -> Option<IpamClaimId> {
        let (namespace, rest) = self.id.strip_prefix(PREFIX)?.split_once('/')?;
        let (name, uid) = rest.split_once(':')?;
        Some(IpamClaimId { namespace: namespace.to_owned(), name: name.to_owned(), uid: uid.to_owned() })
    }
}

/// The release of an IPAMClaim's address: removes the requester's attachment, if it has one, and frees the address if
/// no other is left. With [`Disposal::Park`] the address stays for as long as the IPAMClaim's status lists it.
///
/// The IPAMClaim is read after the reservation. A pod is attached while it writes the status, so a status that changes
/// after that read comes with a new version of the reservation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Detach {
    known: Knowledge,
    disposal: Disposal,
    /// Whether the IPAMClaim lists the address, if it has been read since the reservation.
    is_listed: Option<bool>,
    outcome: Released,
    finished: bool,
}

impl Detach {
    pub(crate) fn new(disposal: Disposal) -> Self {
        Self { known: Knowledge::default(), disposal, is_listed: None, outcome: Released::NotHeld, finished: false }
    }

    fn next(&self, requester: &Requester) -> Option<Request> {
        let Some(reservation) = &self.known.reservation else { return Some(Request::ReadReservation) };
        let owned = reservation.as_ref().filter(|found| found.holder.is(&requester.holder));
        if let Some(found) = owned.filter(|found| !found.attachments.is_empty()) {
            let is_attached = requester.attachment.as_ref().is_some_and(|ours| found.has_attachment(ours));
            return is_attached.then(|| Request::Detach(found.version.clone()));
        }
        // An entry beside another holder's reservation is what a lost race leaves, and goes in any case.
        let is_displaced = reservation.is_some() && owned.is_none();
        let has_successor = owned.is_some_and(|found| found.successor.is_some());
        if self.disposal == Disposal::Park && !is_displaced && !has_successor && self.is_listed != Some(false) {
            return self.is_listed.is_none().then_some(Request::ReadIpamClaim);
        }
        match self.known.complete(requester.mode) {
            Err(read) => Some(read),
            Ok((_, Some(entry))) if entry.holder.is(&requester.holder) => {
                Some(Request::SwapEntry { from: Some(entry.holder.clone()), to: None })
            }
            Ok(_) if has_successor => owned.map(|found| Request::HandOver(found.version.clone())),
            Ok(_) => owned.map(|found| Request::DeleteReservation(found.version.clone())),
        }
    }
}

impl Machine for Detach {
    type Outcome = Released;

    fn step(&self, requester: &Requester) -> Step<Released> {
        self.next(requester).filter(|_| !self.finished).map_or(Step::Finish(self.outcome), Step::Send)
    }

    fn absorb(&mut self, requester: &Requester, request: Request, reply: Reply) {
        match (&request, &reply) {
            (Request::DeleteReservation(_), Reply::Done) | (Request::HandOver(_), Reply::Written(_)) => {
                (self.outcome, self.finished) = (Released::Freed, true)
            }
            (Request::ReadIpamClaim, Reply::Found(is_listed)) => self.is_listed = Some(*is_listed),
            (Request::Detach(_), Reply::Written(version)) => {
                self.outcome = Released::Parked;
                if let Some(Some(found)) = &mut self.known.reservation {
                    found.version = version.clone();
                    found.attachments.retain(|other| requester.attachment.as_ref().is_none_or(|ours| !other.is(ours)));
                }
            }
            _ => {
                self.is_listed.take_if(|_| request == Request::ReadReservation);
                self.known.absorb(requester, request, reply);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_holder_names_the_ipam_claim_and_is_no_namesake_of_a_later_one() {
        let id = |uid: &str| IpamClaimId { namespace: "vms".into(), name: "db.lan".into(), uid: uid.into() };
        let holder = id("one").holder();
        assert_eq!(serde_json::json!(holder), serde_json::json!({"id": "ipamclaim:vms/db.lan:one", "podref": ""}));
        assert_eq!(holder.ipam_claim(), Some(id("one")));
        let others = [id("one").holder(), id("two").holder(), Holder::default()];
        assert_eq!(others.map(|other| holder.is_namesake(&other)), [true, false, false]);
    }
}
