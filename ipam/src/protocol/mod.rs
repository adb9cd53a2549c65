//! The rules by which one address is claimed and released, as machines that do no I/O.
//!
//! Two objects can hold an address: its reservation and its entry in a pool. Each machine keeps what it knows of
//! the two and names the next request. Every write is guarded by that knowledge, so knowledge may be a guess: the
//! usual ADD guesses that both are absent and needs no read. A refused write discards the knowledge, and the
//! machine reads and decides again. A machine started with no knowledge finishes what a killed one left.
//!
//! The order is the same throughout: the reservation is taken first and given up last.

mod claim;
#[cfg(test)]
mod model;
mod release;

pub use braid_netconf::whereabouts::Storage;
use serde::{Deserialize, Serialize};

pub(crate) use self::claim::Claim;
pub use self::claim::Claimed;
pub(crate) use self::release::Release;
pub use self::release::{Disposal, Released};

/// Stands in place of the container ID while a sticky address waits for its next pod.
pub const PARKED: &str = "parked";

/// The interface that holds an address, as a pool entry records it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Holder {
    /// The sandbox's container ID, or [`PARKED`]. Empty in upstream's reservations.
    #[serde(default)]
    pub id: String,
    /// The pod, as `namespace/name`.
    #[serde(default)]
    pub podref: String,
    /// Empty in what versions before 0.8 wrote, and in pools under their CRDs.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ifname: String,
}

impl Holder {
    /// Whether this record names the same interface of the same sandbox.
    pub fn is(&self, other: &Holder) -> bool {
        !self.id.is_empty() && self.id == other.id && self.same_interface(other)
    }

    /// Whether this record names the same interface of a pod with the same name.
    pub fn is_namesake(&self, other: &Holder) -> bool {
        self.podref == other.podref && self.same_interface(other)
    }

    fn same_interface(&self, other: &Holder) -> bool {
        self.ifname.is_empty() || other.ifname.is_empty() || self.ifname == other.ifname
    }

    pub(crate) fn parked(&self) -> Holder {
        Holder { id: PARKED.to_owned(), ..self.clone() }
    }
}

/// One state of one incarnation of a reservation: the precondition of a write.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Version {
    /// `metadata.uid`.
    pub uid: String,
    /// `metadata.resourceVersion`.
    pub resource_version: String,
}

/// What the rules need to know of a reservation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Seen {
    pub(crate) version: Version,
    pub(crate) holder: Holder,
    /// `None` if the reservation has no marks; empty if the runtime gave no UID, or the address is parked.
    pub(crate) pod_uid: Option<String>,
    /// The sandbox that took its marks off in favour of the pool entry's holder.
    pub(crate) left_by: Option<String>,
}

/// On whose behalf a machine runs.
#[derive(Clone, Debug)]
pub(crate) struct Party {
    pub(crate) holder: Holder,
    pub(crate) pod_uid: String,
    pub(crate) storage: Storage,
}

impl Party {
    fn reservation(&self, version: Version) -> Seen {
        Seen { version, holder: self.holder.clone(), pod_uid: Some(self.pod_uid.clone()), left_by: None }
    }
}

/// What a finished claim wrote. It lets the release skip its reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub(crate) reservation: Option<Version>,
    pub(crate) entry: bool,
}

/// A request about the machine's address. Each write answers [`Reply::Refused`] if its guard fails.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Request {
    ReadReservation,
    CreateReservation,
    /// Rewrites the reservation as the party's. This always makes a new version.
    MarkReservation(Version),
    /// Takes the party's marks off, and names the entry's holder.
    LeaveReservation(Version, Holder),
    ParkReservation(Version),
    DeleteReservation(Version),
    ReadEntry,
    SwapEntry {
        from: Option<Holder>,
        to: Option<Holder>,
    },
    /// Whether another pool of the network covers the address.
    FindOverlap,
    /// Whether such a pool, or with `own_pool` the party's own, has an entry for it.
    FindEntry {
        own_pool: bool,
    },
    /// Who holds upstream's Lease. If `waiting_for` still does, the driver pauses before it replies.
    ReadLease {
        waiting_for: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    Reservation(Option<Seen>),
    Entry(Option<Holder>),
    /// The reservation's new version.
    Written(Version),
    Done,
    Refused,
    Found(bool),
    /// Identifies the current term of the Lease, if it is held.
    Lease(Option<String>),
}

pub(crate) enum Step<T> {
    Send(Request),
    Finish(T),
}

pub(crate) trait Machine {
    type Outcome;

    fn step(&self, party: &Party) -> Step<Self::Outcome>;

    /// Takes in the reply to the request that [`Machine::step`] last named.
    fn absorb(&mut self, party: &Party, request: Request, reply: Reply);
}

/// What a machine takes the two objects to be. The outer `None` means not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Knowledge {
    reservation: Option<Option<Seen>>,
    entry: Option<Option<Holder>>,
}

impl Knowledge {
    /// Both objects, or the read that comes next. The entry is read last because it outranks the reservation's marks.
    #[allow(clippy::result_large_err, reason = "the request is no failure, and is sent at once")]
    fn complete(&self, party: &Party) -> Result<(Option<&Seen>, Option<&Holder>), Request> {
        let reservation = match party.storage {
            Storage::PoolOnly => None,
            _ => self.reservation.as_ref().ok_or(Request::ReadReservation)?.as_ref(),
        };
        Ok((reservation, self.entry.as_ref().ok_or(Request::ReadEntry)?.as_ref()))
    }

    fn absorb(&mut self, party: &Party, request: Request, reply: Reply) {
        match (request, reply) {
            (_, Reply::Reservation(seen)) => *self = Self { reservation: Some(seen), entry: None },
            (_, Reply::Entry(entry)) => self.entry = Some(entry),
            (Request::CreateReservation | Request::MarkReservation(_), Reply::Written(version)) => {
                self.reservation = Some(Some(party.reservation(version)));
            }
            (Request::SwapEntry { to, .. }, Reply::Done) => self.entry = Some(to),
            _ => *self = Self::default(),
        }
    }
}
