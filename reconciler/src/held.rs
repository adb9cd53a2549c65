//! One holder's records of one address.

use std::net::IpAddr;
use std::sync::Arc;

use braid_ipam::names::PoolId;
use braid_ipam::protocol::{Holder, PARKED, Storage, Version};
use braid_ipam::sticky::StatefulSet;
use jiff::Timestamp;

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

/// What Braid's marks say of the holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Empty if the runtime gave none, or the address is parked.
    pub pod_uid: String,
    /// Empty if the address is parked.
    pub node: String,
    pub storage: Storage,
    /// Present if the address is sticky.
    pub stateful_set: Option<Box<StatefulSet>>,
}

/// The record that a holder should have and lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    Entry,
    Reservation,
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
        self.holder.id == PARKED
    }

    /// The pod's namespace and name.
    pub fn pod_name(&self) -> Option<(&str, &str)> {
        self.holder.podref.split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty())
    }

    /// Equal for the holders of one address.
    pub(crate) fn key(&self) -> (&str, IpAddr) {
        (&self.network_name, self.address)
    }
}
