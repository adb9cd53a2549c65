//! DEL: releasing all that a record has, or queueing the record until the API server is back.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use braid_cluster::Object;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Node;
use super::record::{LOCK_TIMEOUT, Record};
use super::retries::Retries;
use crate::names::reservation_readings;
use crate::protocol::{Mode, Released};
use crate::store::hint::ControllerStatus;
use crate::store::ownership::{self, Ownership};
use crate::{Error, Storage, lock};

/// How a DEL ended. It is sent over the agent's socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Deleted {
    /// With the addresses that were freed or parked.
    Released(Vec<IpAddr>),
    /// With the reason.
    Queued(String),
}

/// Recent releases whose copies the controller may not have removed yet. If it dies, the agent removes them.
pub(super) type ReleasedCopies = Mutex<Vec<(Timestamp, Ownership, IpAddr)>>;

impl Node {
    /// `described` is the attachment as the call describes it, which serves if the node has no record of it: upstream
    /// made it, or it has been deleted already.
    pub(super) async fn del(&self, described: Record) -> Result<Deleted, Error> {
        let with_entry =
            described.holdings.iter().find(|holding| holding.receipt().is_none_or(|receipt| receipt.entry));
        // Before the sandbox's lock, for which the ADD of the pod's next sandbox may wait while it holds the pool's.
        let _pool_lock = match with_entry {
            Some(holding) => self.lock_pool_if_alone(&holding.pool).await,
            None => None,
        };
        let _lock = self.records.lock(&described.holder.id, LOCK_TIMEOUT).await?;
        let record = match self.records.find(&described.holder, &described.network.name) {
            Ok(Some(record)) => record,
            Ok(None) | Err(Error::Record(_)) => described,
            Err(error) => return Err(error),
        };
        self.release_or_queue(record).await
    }

    /// Releases all that the record has, removes it from the disk, and returns the addresses that were freed or parked.
    ///
    /// The caller holds the sandbox's lock. After a failure the record is still there, and the call can be repeated.
    pub(super) async fn release(&self, mut record: Record) -> Result<Vec<IpAddr>, Error> {
        if !record.complete {
            self.search(&mut record).await?;
        }
        let mut released = Vec::new();
        for holding in &record.holdings {
            let mode = self.controller.mode_of_held(record.mode_of(holding)).await?;
            let owner = record.ownership(&self.name, &holding.pool, mode);
            let disposal = self.store.disposal(&owner).await?;
            let outcome = self.store.release(&owner, holding.address, holding.receipt().as_ref(), disposal).await?;
            released.extend((outcome != Released::NotHeld).then_some((holding, outcome)));
            if mode == Mode::PoolOnly && self.controller.status().await? != ControllerStatus::default() {
                self.remove_bare_reservation(&owner, holding.address).await?;
            }
            if mode == Mode::Mirrored {
                lock(&self.released_copies).push((Timestamp::now(), owner, holding.address));
            }
        }
        self.records.remove(&record.holder, &record.network.name)?;
        for holding in &record.holdings {
            self.pools.note_release(&holding.pool, holding.address, released.contains(&(holding, Released::Freed)));
        }
        Ok(released.iter().map(|(holding, _)| holding.address).collect())
    }

    /// The controller gives an entry one when its network is edited to use reservations.
    async fn remove_bare_reservation(&self, owner: &Ownership, address: IpAddr) -> Result<(), Error> {
        let found = self.store.reservation(&owner.pool.network_name, address).await?.map(ownership::state_of);
        if let Some(bare) = found.filter(|found| found.pod_uid.is_none() && found.holder.is(&owner.holder)) {
            self.store.collect(owner, address, false, Some(bare.version)).await?;
        }
        Ok(())
    }

    /// Finishes the releases that were queued, up to the first failure.
    pub(super) async fn release_queued(&self) -> Result<(), Error> {
        for listed in self.own_records(|record| record.queued)? {
            let Ok(_lock) = self.records.lock(&listed.holder.id, Duration::ZERO).await else { continue };
            if let Some(record) =
                self.records.find(&listed.holder, &listed.network.name)?.filter(|record| record.queued)
            {
                self.release(record).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn release_or_queue(&self, record: Record) -> Result<Deleted, Error> {
        let mut retries = Retries::start();
        loop {
            match self.release(record.clone()).await {
                Ok(released) => return Ok(Deleted::Released(released)),
                Err(error) if retries.allow(&error, &self.store).await => {}
                Err(error @ (Error::Api(_) | Error::Contended(_))) => {
                    return self.records.queue(record).await.map(|()| Deleted::Queued(error.to_string()));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Adds to the record every address for which the API server names its sandbox and interface.
    pub(super) async fn search(&self, record: &mut Record) -> Result<(), Error> {
        if let Some(id) = record.attached_to().cloned() {
            return self.search_ipam_claim(&id, record).await;
        }
        let names = match self.store.list_pools().await {
            Err(Error::NoCrds) => return Ok(()),
            names => names?,
        };
        let ranges = record.network.pools(&self.name);
        let pools: Vec<_> = ranges.iter().flat_map(|range| names.of_range(range)).collect();
        // The entries come first: a killed DEL removes the entry only after labelling the reservation.
        for pool in &pools {
            for (address, entry) in self.store.entries(pool).await? {
                if entry.holder.is(&record.holder) && !entry.is_copy {
                    record.holder.podref = entry.holder.podref;
                    record.hold(pool, address, None);
                }
            }
        }
        if record.network.storage == Storage::PoolOnly {
            return Ok(());
        }
        let selector = format!("{}={}", ownership::SANDBOX, ownership::digest(&record.holder.id));
        let note = |Object { metadata, .. }| {
            let owner = Ownership::in_annotations(&metadata.annotations);
            let scope = owner.as_ref().map_or(&record.network.network_name, |owner| &owner.pool.network_name);
            let Some((_, address)) = reservation_readings(&metadata.name).find(|(read, _)| read == scope) else {
                return;
            };
            let is_ours = |owner: &Ownership| {
                owner.holder.is(&record.holder)
                    && (owner.network == record.network.name || ranges.contains(&owner.pool))
            };
            let pool = match owner {
                Some(owner) if is_ours(&owner) => {
                    record.stateful_set = record.stateful_set.take().or(owner.stateful_set);
                    Some(owner.pool)
                }
                Some(_) => None,
                // It was left to an heir.
                None => pools.iter().find(|pool| pool.subnet.contains(&address)).cloned(),
            };
            pool.inspect(|pool| record.hold(pool, address, None));
        };
        self.store.each_reservation(Some(&selector), note).await
    }
}
