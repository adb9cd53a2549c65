//! One holder's records of one address.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;

use crate::names::PoolId;
use crate::protocol::{Holder, IpamClaimId, Mode, Version};
use crate::store::ownership::{Ownership, SetAside};
use crate::store::sticky::StatefulSet;

/// A pool entry, a reservation, or both if they agree. Records that name different holders make a `Held` each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    pub address: IpAddr,
    /// The scope in which the address is unique. Often empty.
    pub network_name: String,
    /// `None` for a reservation of upstream's that no pool has room for.
    pub pool: Option<Arc<PoolId>>,
    pub holder: Holder,
    /// Whether `pool` has an entry for this holder.
    pub in_pool: bool,
    /// Whether that entry is the controller's copy of the reservation.
    pub is_copy: bool,
    pub reservation: Option<Reserved>,
    /// When a pass first found no pod for a record that names no node.
    pub absent_since: Option<Timestamp>,
}

/// A reservation as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reserved {
    pub version: Version,
    pub created: Timestamp,
    /// `None` in upstream's reservations.
    pub owner: Option<Owner>,
}

/// What Braid adds to a reservation about its holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Empty if the runtime gave none, or the address is parked.
    pub pod_uid: String,
    /// Empty if the address is parked.
    pub node: String,
    pub mode: Mode,
    /// Present if the address is sticky.
    pub stateful_set: Option<Box<StatefulSet>>,
    /// If the holder is an IPAMClaim, the interfaces that share the address. Each is judged like any other holder.
    pub attachments: Box<[Held]>,
    /// Present if a foreign host answered for the address.
    pub set_aside: Option<Box<SetAside>>,
}

/// The record that a holder should have and lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    Entry,
    Reservation,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Entry => "its reservation had no pool entry",
            Self::Reservation => "its pool entry had no reservation",
        })
    }
}

impl Held {
    /// What Braid recorded of the holder, if Braid made or adopted the reservation.
    pub fn owner(&self) -> Option<&Owner> {
        self.reservation.as_ref()?.owner.as_ref()
    }

    /// The node that the records name.
    pub fn node(&self) -> Option<&str> {
        self.owner().map(|owner| owner.node.as_str()).filter(|node| !node.is_empty())
    }

    /// Whether it is a sticky address that waits for its next pod.
    pub fn is_parked(&self) -> bool {
        self.holder.is_parked()
    }

    /// The IPAMClaim that is the holder. Its records name no pod and no node.
    pub fn ipam_claim(&self) -> Option<IpamClaimId> {
        self.holder.ipam_claim()
    }

    /// The interfaces that share an IPAMClaim's address: none while its VM is stopped, and two while it migrates.
    pub fn attachments(&self) -> &[Held] {
        self.owner().map_or(&[], |owner| &owner.attachments)
    }

    /// Whoever uses the address: an IPAMClaim's attachments, or else the holder itself.
    pub fn users(&self) -> impl Iterator<Item = &Held> {
        self.attachments().iter().chain((!self.holder.is_ipam_claim()).then_some(self))
    }

    /// The pod's namespace and name.
    pub fn pod_name(&self) -> Option<(&str, &str)> {
        self.holder.podref.split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty())
    }

    /// On whose behalf to repair or collect its records.
    pub fn bare_owner(&self) -> Ownership {
        let alone = || PoolId { network_name: self.network_name.clone(), slice_of: None, subnet: self.address.into() };
        let pool = self.pool.as_deref().cloned().unwrap_or_else(alone);
        Ownership::bare(self.holder.clone(), PoolId { network_name: self.network_name.clone(), ..pool })
    }

    /// Equal for the holders of one address.
    pub fn key(&self) -> (&str, IpAddr) {
        (&self.network_name, self.address)
    }
}
