//! Which address a range gives: one that the attachment has or inherits, the one that it asks for, or the lowest free.

use std::net::IpAddr;

use super::add::Adding;
use super::{Allocator, LOCK_PATIENCE, Target};
use crate::Error;
use crate::address_set::AddressSet;
use crate::error::Occupant;
use crate::marks::{self, Marks};
use crate::names::PoolId;
use crate::protocol::{Claim, Claimed, Disposal, PARKED, Storage};
use crate::record::Record;
use crate::store::{Freshness, Listing};
use crate::sweep;

/// How many addresses may turn out to be taken before the reservations are listed afresh.
const LOSSES_PER_CENSUS: usize = 8;
/// A full range of up to this many addresses has its holders looked up.
const SMALL_RANGE: usize = 16;

pub(super) struct Choice<'a> {
    pub(super) target: &'a Target,
    pub(super) targets: &'a [Target],
    pub(super) listing: &'a Listing,
    pub(super) wanted: Option<IpAddr>,
    /// What the earlier ranges gave.
    pub(super) chosen: &'a [IpAddr],
}

impl Choice<'_> {
    /// An address stays with its owner even if it is now out of bounds, unless it is a sibling range's.
    fn may_keep(&self, address: IpAddr) -> bool {
        let Target { pool, range } = self.target;
        let siblings = || self.targets.iter().any(|other| other.pool == *pool && other.range.issues(address));
        !self.chosen.contains(&address)
            && self.wanted.is_none_or(|wanted| wanted == address)
            && (range.issues(address) || (pool.subnet.contains(&address) && !siblings()))
    }
}

impl Allocator {
    pub(super) async fn choose(&self, adding: &mut Adding<'_>, choice: Choice<'_>) -> Result<IpAddr, Error> {
        let pool = &choice.target.pool;
        let _turn = self.turn_if_alone(pool).await;

        let storage = adding.record.network.storage;
        // With no UID, any entry may be the pod's own from another node, and not only one of upstream's.
        let by_hint = storage == Storage::Pool && !adding.record.pod_uid.is_empty();
        let overlapping = choice.listing.overlapping(pool).filter(|_| storage != Storage::PoolOnly);
        let pools: Vec<_> = std::iter::once(pool.clone()).chain(overlapping).collect();
        for pool in &pools {
            self.store.survey(pool, choice.listing, if by_hint { Freshness::Hint } else { Freshness::Exact }).await?;
        }
        match self.obtain(adding, &choice, &pools).await {
            Err(Error::Full { .. } | Error::FullOf { .. } | Error::Requested(_) | Error::Predecessor(_))
                if sweep::make_room(self).await > 0 =>
            {
                self.obtain(adding, &choice, &pools).await
            }
            outcome => outcome,
        }
    }

    async fn obtain(&self, adding: &mut Adding<'_>, choice: &Choice<'_>, pools: &[PoolId]) -> Result<IpAddr, Error> {
        let (record, pool) = (&mut adding.record, &choice.target.pool);
        if let Some(address) = self.keep_or_inherit(record, choice).await? {
            return Ok(address);
        }
        if let Some(address) = choice.wanted {
            // The request was checked against the whole range, but this node's pool may stand for only a slice.
            let can_hold = match record.network.storage {
                // Only a reservation keeps another slice's node from issuing the address.
                Storage::PoolOnly => pool.subnet.contains(&address),
                // An entry is an offset from the pool's start.
                Storage::Pool => address >= pool.subnet.network(),
                Storage::PerAddress => true,
            };
            if !can_hold {
                return Err(Error::OutsideSlice { address, node: self.node.clone(), slice: pool.subnet });
            }
            if self.take(record, pool, address, Claim::after_reading(None)).await? {
                return Ok(address);
            }
            return Err(Error::Requested(self.occupant(record, pool, address).await?));
        }
        match self.take_lowest_free(adding, choice, pools).await? {
            Some(address) => Ok(address),
            None => self.last_resort(&mut adding.record, choice).await,
        }
    }

    async fn keep_or_inherit(&self, record: &mut Record, choice: &Choice<'_>) -> Result<Option<IpAddr>, Error> {
        let pool = &choice.target.pool;
        let held_by = |record: &Record| -> Vec<IpAddr> {
            let in_pool = record.holdings.iter().filter(|holding| holding.pool == *pool);
            in_pool.map(|holding| holding.address).filter(|&address| choice.may_keep(address)).collect()
        };
        for address in held_by(record) {
            if self.take(record, pool, address, Claim::after_reading(None)).await? {
                return Ok(Some(address));
            }
        }
        for earlier in self.records.namesakes(&record.holder)? {
            if earlier.holder.id == record.holder.id
                || earlier.pod_uid != record.pod_uid
                || !earlier.backend.is(&record.backend)
            {
                continue;
            }
            for address in held_by(&earlier) {
                if self.take_over(record, &earlier, pool, address).await? {
                    return Ok(Some(address));
                }
            }
        }
        if let Some(address) = self.take_sticky(record, choice).await? {
            return Ok(Some(address));
        }
        if self.store.index().may_know_pod(pool, &record.holder.podref) {
            return self.inherit_by_name(record, choice).await;
        }
        Ok(None)
    }

    /// The pod's earlier sandbox on this node passes its address on.
    async fn take_over(
        &self,
        record: &mut Record,
        earlier: &Record,
        pool: &PoolId,
        address: IpAddr,
    ) -> Result<bool, Error> {
        let _lock = self.records.lock(&earlier.holder.id, LOCK_PATIENCE).await?;
        let Some(mut earlier) = self.records.find(&earlier.holder, &earlier.network.name)? else { return Ok(false) };
        let taken = self.take(record, pool, address, Claim::after_reading(Some(earlier.holder.id.clone()))).await?;
        if taken {
            earlier.forget(pool, address);
            self.records.update(&earlier)?;
        }
        Ok(taken)
    }

    async fn take_sticky(&self, record: &mut Record, choice: &Choice<'_>) -> Result<Option<IpAddr>, Error> {
        if record.stateful_set.is_none() {
            return Ok(None);
        }
        let pool = &choice.target.pool;
        let label = record.marks(&self.node, pool).sticky_label();
        for (address, metadata) in self.store.labelled(&pool.network_name, marks::STICKY, &label).await? {
            if !choice.may_keep(address) || Marks::of(&metadata).is_none_or(|marks| marks.pool != *pool) {
                continue;
            }
            if self.take(record, pool, address, Claim::after_reading(None)).await? {
                return Ok(Some(address));
            }
            let occupant = self.occupant(record, pool, address).await?;
            if occupant.podref == record.holder.podref {
                return Err(Error::Predecessor(occupant));
            }
        }
        Ok(None)
    }

    /// Records with no UID go to the next pod of their name, as they do upstream. The claim refuses the others.
    async fn inherit_by_name(&self, record: &mut Record, choice: &Choice<'_>) -> Result<Option<IpAddr>, Error> {
        let pool = &choice.target.pool;
        for (address, entry) in self.store.entries(pool).await? {
            // With no reservation, an entry does not tell whether its pod had a UID, so it may be a live stranger's.
            let predecessor = record.pod_uid.is_empty().then(|| entry.id.clone());
            if entry.is_namesake(&record.holder)
                && choice.may_keep(address)
                && self.take(record, pool, address, Claim::after_reading(predecessor)).await?
            {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    /// `None` only if a fresh look at every object shows the range full.
    async fn take_lowest_free(
        &self,
        adding: &mut Adding<'_>,
        choice: &Choice<'_>,
        pools: &[PoolId],
    ) -> Result<Option<IpAddr>, Error> {
        let (Target { pool, range }, storage) = (choice.target, adding.record.network.storage);
        let mut tried = AddressSet::default();
        choice.chosen.iter().for_each(|&address| tried.insert(address));
        let (mut census, mut losses, mut arrivals) = (None, 0, self.store.index().arrivals);
        loop {
            adding.check_still_wanted()?;
            let informed = census.is_some() || self.store.index().is_watched();
            let picked = self.store.index().pick(range, pools, storage, census.as_ref(), &tried);
            if let Some(address) = picked {
                let taken = self.take(&mut adding.record, pool, address, Claim::of_free_address()).await;
                self.store.index().unpick(pool, address, informed && matches!(taken, Ok(false)));
                if taken? {
                    return Ok(Some(address));
                }
                tried.insert(address);
                // While the watch brings news, a loss is a lost race, and a listing would only slow the racers down.
                let earlier = std::mem::replace(&mut arrivals, self.store.index().arrivals);
                let racing = arrivals != earlier && !self.store.index().has_entry(pool, address);
                losses = if racing { 1 } else { losses + 1 };
                if informed && losses < LOSSES_PER_CENSUS {
                    continue;
                }
            } else if census.is_some() && losses == 0 {
                return Ok(None);
            }
            losses = 0;
            for pool in pools {
                self.store.entries(pool).await?;
            }
            let unreserved = storage == Storage::PoolOnly;
            census =
                Some(if unreserved { AddressSet::default() } else { self.store.census(&pool.network_name).await? });
        }
    }

    /// The range is full. Its pools were just read, so they may show something to inherit after all.
    async fn last_resort(&self, record: &mut Record, choice: &Choice<'_>) -> Result<IpAddr, Error> {
        let Target { pool, range } = choice.target;
        let known = self.store.index().may_know_pod(pool, &record.holder.podref);
        if known && let Some(address) = self.inherit_by_name(record, choice).await? {
            return Ok(address);
        }
        let addresses = range.free(&[], SMALL_RANGE + 1);
        let mut named = None;
        for &address in addresses.iter().filter(|_| addresses.len() <= SMALL_RANGE) {
            let occupant = self.occupant(record, pool, address).await?;
            let namesake = occupant.podref == record.holder.podref;
            // Upstream's DEL, if it is killed, leaves a reservation with no entry, which would block the pod for ever.
            if namesake
                && choice.may_keep(address)
                && !self.store.find_entry(pool, address, false, Storage::Pool).await?
                && self.take(record, pool, address, Claim::after_reading(None)).await?
            {
                return Ok(address);
            }
            if namesake || named.is_none() {
                named = Some(occupant);
            }
        }
        Err(match named {
            Some(holder) => Error::FullOf { range: range.to_string(), holder },
            None => Error::Full { range: range.to_string(), capacity: range.capacity() },
        })
    }

    /// Runs a claim, and says whether the address is now the record's. If it is not, nothing of ours is left on it.
    async fn take(&self, record: &mut Record, pool: &PoolId, address: IpAddr, claim: Claim) -> Result<bool, Error> {
        let marks = record.marks(&self.node, pool);
        match self.store.claim(claim, &marks, address).await? {
            Claimed::Held(receipt) => {
                record.hold(pool, address, Some(receipt));
                return Ok(true);
            }
            Claimed::Taken => {}
            Claimed::Contested => {
                self.store.release(&marks, address, None, Disposal::Free).await?;
                self.store.index().note_contested(pool, address);
            }
        }
        record.forget(pool, address);
        Ok(false)
    }

    async fn occupant(&self, record: &Record, pool: &PoolId, address: IpAddr) -> Result<Occupant, Error> {
        let reservation = match record.network.storage {
            Storage::PoolOnly => None,
            _ => self.store.reservation(&pool.network_name, address).await?,
        };
        let (podref, id, node) = match reservation {
            Some(found) => {
                (found.spec.podref, found.spec.containerid, Marks::of(&found.metadata).map(|marks| marks.node))
            }
            None => {
                let entry = self.store.entries(pool).await?.remove(&address).unwrap_or_default();
                (entry.podref, entry.id, None)
            }
        };
        Ok(Occupant { address, podref, node: node.unwrap_or_default(), parked: id == PARKED })
    }
}
