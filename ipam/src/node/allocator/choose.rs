//! Which address a range gives: one that the pod had before, the one that it asks for, or a free one.
//!
//! Each is a [`Candidate`], and [`Allocation::claim`] is the one way from a candidate to an address.

use std::net::IpAddr;

use super::search::{SMALL_RANGE, Search};
use super::{Allocation, Target};
use crate::Error;
use crate::error::Occupant;
use crate::node::record::{LOCK_TIMEOUT, Record};
use crate::protocol::{Claim, Claimed, Disposal, Mode};
use crate::store::ownership::{Ownership, holder_in};

/// Why an address is worth a claim.
pub(super) enum Candidate {
    /// It is believed to be free.
    Free,
    /// The attachment has it already, or asks for it.
    Known,
    /// The pod's earlier sandbox on this node has it.
    OfEarlierSandbox(Box<Record>),
    /// It is sticky, and its reservation has this owner.
    Sticky(Box<Ownership>),
    /// A record with no UID has it for a pod of this name, and this sandbox. It passes on, as it does upstream.
    OfNamesake(String),
    /// The pod's IPAMClaim has it, or asks for it.
    OfIpamClaim(Box<Claim>),
}

impl Allocation<'_> {
    /// The address of the first range that has none yet.
    pub(super) async fn choose(&mut self, targets: &[Target]) -> Result<IpAddr, Error> {
        let (node, target) = (self.node, &targets[self.chosen.len()]);
        let _pool_lock = node.lock_pool_if_alone(&target.pool).await;
        let mut search = Search::start(node, &self.record.network, target).await?;
        if let Some(address) = self.claim_earlier_address(targets, &search).await? {
            return Ok(address);
        }
        if let Some(address) = target.wanted {
            return self.claim_requested(address, &search).await;
        }
        while let Some(address) = search.next(&self.chosen).await? {
            self.check_still_wanted()?;
            if self.claim(&search, address, Candidate::Free).await? {
                return Ok(address);
            }
        }
        // The pools have just been read, and may show something to inherit after all.
        match self.claim_earlier_address(targets, &search).await? {
            Some(address) => Ok(address),
            None => self.inherit_or_name_a_holder(&search).await,
        }
    }

    async fn claim_earlier_address(
        &mut self,
        targets: &[Target],
        search: &Search<'_>,
    ) -> Result<Option<IpAddr>, Error> {
        if self.ipam_claim.is_some() {
            return self.claim_address_of_ipam_claim(targets, search).await;
        }
        let (node, record, Target { pool, range, .. }) = (self.node, &self.record, search.target);
        let held_by = |record: &Record| {
            Vec::from_iter(
                record.holdings.iter().filter(|holding| holding.pool == *pool).map(|holding| holding.address),
            )
        };
        let mut candidates = Vec::from_iter(held_by(record).into_iter().map(|address| (address, Candidate::Known)));
        for earlier in node.records.namesakes(&record.holder)? {
            let is_same_pod = earlier.pod_uid == record.pod_uid && earlier.backend.is(&record.backend);
            for address in
                held_by(&earlier).into_iter().filter(|_| is_same_pod && earlier.holder.id != record.holder.id)
            {
                candidates.push((address, Candidate::OfEarlierSandbox(Box::new(earlier.clone()))));
            }
        }
        candidates.extend(self.sticky_candidates(range));
        // A parked address that is no longer valid must not come back this way.
        if self.sticky.is_empty() && search.may_inherit(&record.holder.podref) {
            let entries = node.store.entries(pool).await?.into_iter();
            let namesakes = entries.filter(|(_, entry)| entry.holder.is_namesake(&record.holder));
            candidates.extend(namesakes.map(|(address, entry)| (address, Candidate::OfNamesake(entry.holder.id))));
        }
        for (address, candidate) in candidates {
            // An address stays with its pod even if it is now out of bounds, unless it is a sibling range's.
            let is_siblings = || targets.iter().any(|other| other.pool == *pool && other.range.issues(address));
            let may_keep = !self.chosen.contains(&address)
                && search.target.wanted.is_none_or(|wanted| wanted == address)
                && (range.issues(address) || (pool.subnet.contains(&address) && !is_siblings()));
            if may_keep && self.claim(search, address, candidate).await? {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    async fn claim_requested(&mut self, address: IpAddr, search: &Search<'_>) -> Result<IpAddr, Error> {
        let slice = search.target.pool.subnet;
        // The request was checked against the whole range, but this node's pool may stand for only a slice.
        let can_hold = match search.mode {
            // Only a reservation keeps another slice's node from issuing the address.
            Mode::PoolOnly => slice.contains(&address),
            // An entry is an offset from the pool's start.
            Mode::Mirrored | Mode::Pool => address >= slice.network(),
            Mode::PerAddress => true,
        };
        if !can_hold {
            return Err(Error::OutsideSlice { address, node: self.node.name.clone(), slice });
        }
        if !search.is_left_behind(address) && self.claim(search, address, Candidate::Known).await? {
            return Ok(address);
        }
        let holder = self.occupant(search, address).await?;
        Err(match search.target.ordinal {
            Some(ordinal) => Error::OrdinalTaken { ordinal, holder },
            None => Error::Requested(holder),
        })
    }

    /// The range is full. The holders of a small one are looked up, for the error.
    async fn inherit_or_name_a_holder(&mut self, search: &Search<'_>) -> Result<IpAddr, Error> {
        let (Target { pool, range, .. }, mut named) = (search.target, None);
        for address in range.free(&[], if range.capacity() <= SMALL_RANGE { usize::MAX } else { 0 }) {
            let occupant = self.occupant(search, address).await?;
            let is_namesake = *occupant.podref == self.record.holder.podref;
            // Upstream's DEL, if it is killed, leaves a reservation with no entry, which would block the pod for ever.
            if is_namesake
                && !self.chosen.contains(&address)
                && !self.node.store.find_entry(pool, address, false, Mode::Pool).await?
                && self.claim(search, address, Candidate::Known).await?
            {
                return Ok(address);
            }
            if is_namesake || named.is_none() {
                named = Some(occupant);
            }
        }
        Err(match named {
            Some(holder) => Error::FullOf { range: range.clone().into(), holder },
            None => Error::Full { range: range.clone().into() },
        })
    }

    /// Says whether the address is now the record's. If it is not, nothing of ours is left on it.
    pub(super) async fn claim(
        &mut self,
        search: &Search<'_>,
        address: IpAddr,
        candidate: Candidate,
    ) -> Result<bool, Error> {
        let (node, pool) = (self.node, &search.target.pool);
        let mut earlier_sandbox = None;
        let claim = match candidate {
            Candidate::Free => Claim::of_free_address(),
            Candidate::Known => Claim::inheriting(None),
            Candidate::OfIpamClaim(claim) => *claim,
            Candidate::OfEarlierSandbox(listed) => {
                let lock = node.records.lock(&listed.holder.id, LOCK_TIMEOUT).await?;
                let Some(earlier) = node.records.find(&listed.holder, &listed.network.name)? else { return Ok(false) };
                earlier_sandbox = Some((earlier, lock));
                Claim::inheriting(Some(listed.holder.id))
            }
            Candidate::Sticky(owner) => {
                self.leave_former_pool(&owner, pool, address).await?;
                Claim::inheriting(None)
            }
            // With no reservation, an entry does not tell whether its pod had a UID, so it may be a live stranger's.
            Candidate::OfNamesake(sandbox) => Claim::inheriting(self.record.pod_uid.is_empty().then_some(sandbox)),
        };
        // The controller mirrors only what lies in a pool's subnet.
        let mode = if pool.subnet.contains(&address) { search.mode } else { search.mode.unmirrored() };
        let owner = self.record.ownership(&node.name, pool, mode);
        let claimed = match node.store.claim(claim, &owner, address).await {
            // A namesake with no UID may still run there.
            Err(Error::OfOtherNode { .. }) => Claimed::Contested,
            claimed => claimed?,
        };
        let receipt = match claimed {
            Claimed::Held(receipt) => Some(receipt),
            Claimed::Taken => None,
            Claimed::Contested => {
                // The contest may be with another pod of the same IPAMClaim, whose status then keeps the address.
                let disposal = if owner.attached_to.is_some() { Disposal::Park } else { Disposal::Free };
                node.store.release(&owner.in_mode(mode.unmirrored()), address, None, disposal).await?;
                None
            }
        };
        search.note_claim(address, receipt.is_some());
        let Some(receipt) = receipt else {
            self.record.forget(pool, address);
            return Ok(false);
        };
        self.record.hold(pool, address, Some(receipt));
        if let Some((mut earlier, _lock)) = earlier_sandbox {
            earlier.forget(pool, address);
            node.records.update(&earlier)?;
        }
        Ok(true)
    }

    pub(super) async fn occupant(&self, search: &Search<'_>, address: IpAddr) -> Result<Occupant, Error> {
        let (store, pool) = (&self.node.store, &search.target.pool);
        let reservation = match search.mode {
            Mode::PoolOnly => None,
            _ => store.reservation(&pool.network_name, address).await?,
        };
        let (holder, owner) = match reservation {
            Some(found) => (holder_in(found.spec), Ownership::of(&found.metadata)),
            None => (store.entries(pool).await?.remove(&address).map(|entry| entry.holder).unwrap_or_default(), None),
        };
        let (node, set_aside) = owner.map(|owner| (owner.node, owner.set_aside)).unwrap_or_default();
        let mut occupant = Occupant::new(address, holder, node);
        occupant.set_aside = set_aside.map(Box::new);
        Ok(occupant)
    }
}
