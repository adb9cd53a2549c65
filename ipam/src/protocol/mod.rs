//! The rules by which one address is claimed, released, repaired and mirrored. Nothing here does I/O.
//!
//! Two objects can name an address: its reservation, and its entry in an IPPool. The reservation is taken first and
//! given up last. An entry also holds the address, unless it is one of the controller's [copies](mirror).
//!
//! Each `Machine` keeps what it knows of the two objects and names the next request. Every write is guarded by that
//! knowledge, so knowledge may be a guess: the usual ADD guesses that both are absent and needs no read. A refused write
//! discards the knowledge, and the machine reads and decides again. A machine that starts with no knowledge finishes
//! what a killed one left.

mod claim;
pub mod conflict;
mod ipam_claim;
pub mod mirror;
#[cfg(test)]
mod model;
mod release;
mod repair;
pub mod succession;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(crate) use self::claim::Claim;
pub use self::claim::Claimed;
pub(crate) use self::ipam_claim::Detach;
pub use self::ipam_claim::IpamClaimId;
pub(crate) use self::release::{Collect, Release};
pub use self::release::{Disposal, Released};
pub(crate) use self::repair::Repair;
pub(crate) use self::succession::NameSuccessor;

/// Stands in place of the container ID while a sticky address waits for its next pod.
pub const PARKED: &str = "parked";

/// Which objects a node writes for one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// The reservation. The controller copies it to the pool.
    Mirrored,
    /// The reservation and the pool entry, as upstream does.
    Pool,
    /// The reservation, which gets no entry.
    PerAddress,
    /// The pool entry: `enable_overlapping_ranges` is false.
    PoolOnly,
}

impl Mode {
    /// The mode that does the same job without relying on the controller.
    pub fn unmirrored(self) -> Self {
        if self == Self::Mirrored { Self::Pool } else { self }
    }
}

/// The interface that holds an address, as a pool entry records it. It is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Holder {
    /// The sandbox's container ID, [`PARKED`], or an [IPAMClaim](IpamClaimId::holder). Empty in upstream's reservations.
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

    /// Whether this record names the same interface of a pod with the same name. An IPAMClaim is its own only namesake.
    pub fn is_namesake(&self, other: &Holder) -> bool {
        let may_be = self.id == other.id || !(self.is_ipam_claim() || other.is_ipam_claim());
        self.podref == other.podref && self.same_interface(other) && may_be
    }

    /// Whether it stands for a sticky address that waits for its next pod.
    pub fn is_parked(&self) -> bool {
        self.id == PARKED
    }

    fn same_interface(&self, other: &Holder) -> bool {
        self.ifname.is_empty() || other.ifname.is_empty() || self.ifname == other.ifname
    }

    pub(crate) fn parked(&self) -> Holder {
        Holder { id: PARKED.to_owned(), ..self.clone() }
    }
}

/// An address's entry in a pool.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub holder: Holder,
    /// Whether the controller copied it from a reservation. A copy does not hold the address.
    pub is_copy: bool,
}

impl Entry {
    /// An entry that a node wrote.
    pub fn of(holder: Holder) -> Self {
        Self { holder, is_copy: false }
    }
}

/// One state of one incarnation of a reservation: the precondition of a write. It is stored.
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
pub(crate) struct ReservationState {
    pub(crate) version: Version,
    pub(crate) holder: Holder,
    /// `None` in upstream's reservations; empty if the runtime gave no UID, or the address is parked.
    pub(crate) pod_uid: Option<String>,
    pub(crate) mode: Mode,
    /// The sandbox that gave it up in favour of the pool entry's holder.
    pub(crate) left_by: Option<String>,
    /// If the holder is an IPAMClaim, the interfaces that share the address.
    pub(crate) attachments: Vec<Holder>,
    /// The holder on another node that has the address on a live interface, and [waits](succession) for the reservation.
    pub(crate) successor: Option<Box<Holder>>,
}

impl ReservationState {
    pub(crate) fn has_attachment(&self, interface: &Holder) -> bool {
        self.attachments.iter().any(|attachment| attachment.is(interface))
    }
}

/// On whose behalf a machine runs.
#[derive(Clone, Debug)]
pub(crate) struct Requester {
    pub(crate) holder: Holder,
    pub(crate) pod_uid: String,
    pub(crate) mode: Mode,
    /// If the holder is an IPAMClaim, the interface that each claim attaches and that a release detaches.
    pub(crate) attachment: Option<Holder>,
}

impl Requester {
    fn reservation(&self, version: Version, mode: Mode) -> ReservationState {
        let (holder, pod_uid) = (self.holder.clone(), Some(self.pod_uid.clone()));
        ReservationState {
            version,
            holder,
            pod_uid,
            mode,
            left_by: None,
            attachments: Vec::from_iter(self.attachment.clone()),
            successor: None,
        }
    }
}

/// What a finished claim wrote. It lets the release skip its reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub(crate) reservation: Option<Version>,
    pub(crate) entry: bool,
    pub(crate) mode: Mode,
}

/// A request about the machine's address. Each write answers [`Reply::Refused`] if its guard fails.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Request {
    ReadReservation,
    CreateReservation(Mode),
    /// Creates a reservation in upstream's form, which names no node.
    CreateBareReservation,
    /// Rewrites the reservation as the requester's. This always makes a new version. An IPAMClaim's attachments stay,
    /// and a successor does not.
    TakeReservation(Version, Mode),
    /// The same, if it is the requester's IPAMClaim's in this mode and pool and has no successor, at whatever version.
    Attach(Mode),
    /// Removes the requester's attachment.
    Detach(Version),
    /// Whether the requester's IPAMClaim exists and has the address in its status.
    ReadIpamClaim,
    /// Makes a new version, and changes nothing else.
    TouchReservation(Version),
    /// Rewrites it in upstream's form, for the entry's holder.
    LeaveReservation(Version, Holder),
    ParkReservation(Version, Mode),
    DeleteReservation(Version),
    /// Notes the requester as the successor, and changes nothing else.
    NameSuccessor(Version),
    /// Rewrites the reservation as its successor's.
    HandOver(Version),
    ReadEntry,
    /// The guard compares the holder, and cannot tell whether the entry is a copy.
    SwapEntry {
        from: Option<Holder>,
        to: Option<Holder>,
    },
    /// Whether another pool of the network covers the address.
    FindOverlap,
    /// Whether such a pool, or with `own_pool` the requester's own, has an entry for it that is not a copy.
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
    Reservation(Option<ReservationState>),
    Entry(Option<Entry>),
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

    fn step(&self, requester: &Requester) -> Step<Self::Outcome>;

    /// Takes in the reply to the request that [`Machine::step`] last named.
    fn absorb(&mut self, requester: &Requester, request: Request, reply: Reply);
}

/// What a machine takes the two objects to be. The outer `None` means not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Knowledge {
    reservation: Option<Option<ReservationState>>,
    entry: Option<Option<Entry>>,
}

impl Knowledge {
    /// Both objects, or the read that comes next. The entry is read last because it outranks the reservation's owner.
    #[allow(clippy::result_large_err, reason = "the request is no failure, and is sent at once")]
    fn complete(&self, mode: Mode) -> Result<(Option<&ReservationState>, Option<&Entry>), Request> {
        let reservation = match mode {
            Mode::PoolOnly => None,
            _ => self.reservation.as_ref().ok_or(Request::ReadReservation)?.as_ref(),
        };
        // While a pool is mirrored, each entry that is not a copy has a reservation that is not mirrored.
        if mode == Mode::Mirrored && reservation.is_none_or(|reservation| reservation.mode == Mode::Mirrored) {
            return Ok((reservation, None));
        }
        Ok((reservation, self.entry.as_ref().ok_or(Request::ReadEntry)?.as_ref()))
    }

    fn absorb(&mut self, requester: &Requester, request: Request, reply: Reply) {
        match (request, reply) {
            (_, Reply::Reservation(reservation)) => *self = Self { reservation: Some(reservation), entry: None },
            (_, Reply::Entry(entry)) => self.entry = Some(entry),
            (
                Request::CreateReservation(mode) | Request::TakeReservation(_, mode) | Request::Attach(mode),
                Reply::Written(version),
            ) => {
                self.reservation = Some(Some(requester.reservation(version, mode)));
            }
            (Request::SwapEntry { to, .. }, Reply::Done) => self.entry = Some(to.map(Entry::of)),
            _ => *self = Self::default(),
        }
    }
}

/// The holder that the entry stands for. Somebody else's copy stands for nobody, since the reservation decides.
fn entry_holder<'a>(entry: Option<&'a Entry>, requester: &Requester) -> Option<&'a Holder> {
    let counts =
        |entry: &&Entry| !entry.is_copy || entry.holder.is(&requester.holder) || requester.mode == Mode::PoolOnly;
    entry.filter(counts).map(|entry| &entry.holder)
}
