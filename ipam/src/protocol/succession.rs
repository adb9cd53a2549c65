//! Getting a reservation from another node, where the API server lets no node take it.
//!
//! After a restore of etcd, a live sandbox's address can be reserved for a holder that is long gone. Only that holder's
//! node can tell, and a compromised node would say the same of any address. So the sandbox's node only names it as the
//! *successor*. Whoever then releases the reservation hands it over instead, so the address is never free in between, and
//! no new sandbox inherits it. If the holder is alive after all, its node claims the address again, which removes the
//! successor.

use super::conflict::PodState;
use super::{Holder, Machine, Reply, Request, Requester, Step, Version};

/// Whether a holder whose sandbox is alive lets its successor have the address. Otherwise the successor's node would ask
/// for ever, since it [takes over](super::conflict) from a holder that has no pod.
pub fn holder_gives_way(its_pod: PodState) -> bool {
    matches!(its_pod, PodState::Finished | PodState::Gone)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NameSuccessor {
    /// The start, for the reservation of this holder.
    Read(Holder),
    Write(Version),
    Finished(bool),
}

impl Machine for NameSuccessor {
    /// Whether the requester is now that holder's successor.
    type Outcome = bool;

    fn step(&self, _: &Requester) -> Step<bool> {
        match self {
            Self::Read(_) => Step::Send(Request::ReadReservation),
            Self::Write(version) => Step::Send(Request::NameSuccessor(version.clone())),
            Self::Finished(is_named) => Step::Finish(*is_named),
        }
    }

    fn absorb(&mut self, requester: &Requester, _: Request, reply: Reply) {
        *self = match (&*self, reply) {
            (Self::Read(other), Reply::Reservation(Some(found))) if found.holder.is(other) => {
                let is_named = found.successor.is_some_and(|successor| successor.is(&requester.holder));
                if is_named { Self::Finished(true) } else { Self::Write(found.version) }
            }
            (_, reply) => Self::Finished(matches!(reply, Reply::Written(_))),
        };
    }
}
