//! A sticky address is kept while the network still issues it, and is replaced and freed once it does not.

use std::net::IpAddr;

use super::Allocation;
use super::choose::Candidate;
use crate::error::Occupant;
use crate::names::PoolId;
use crate::protocol::{Disposal, Mode};
use crate::store::ownership::{self, Ownership};
use crate::{Error, Range};

/// An address that this interface of a pod with this name has on this network, as the network was defined then.
pub(super) struct StickyAddress {
    address: IpAddr,
    owner: Ownership,
    /// An operator has asked for another address in its place.
    renumber: bool,
}

impl Allocation<'_> {
    /// Fails while an earlier pod of this name has not released its addresses.
    pub(super) async fn find_sticky_addresses(&mut self) -> Result<(), Error> {
        let (store, record) = (&self.node.store, &mut self.record);
        if record.network.sticky && record.ipam_claim.is_none() {
            record.stateful_set = store.stateful_set_of(&record.holder.podref).await?;
        }
        if record.stateful_set.is_none() {
            return Ok(());
        }
        let pools = record.network.pools(&self.node.name);
        self.sticky.clear();
        for (address, owner, metadata) in
            store.owned(ownership::STICKY, &ownership::sticky_label(&record.holder), false).await?
        {
            if owner.network != record.network.name && !pools.contains(&owner.pool) {
                continue;
            }
            if !owner.pod_uid.is_empty() && owner.pod_uid != record.pod_uid && record.holdings.is_empty() {
                return Err(Error::Predecessor(Occupant::new(address, owner.holder, owner.node)));
            }
            let renumber = metadata.annotations.contains_key(ownership::RENUMBER);
            self.sticky.push(StickyAddress { address, owner, renumber });
        }
        Ok(())
    }

    pub(super) fn is_sticky(&self, address: IpAddr) -> bool {
        self.sticky.iter().any(|kept| kept.address == address)
    }

    pub(super) fn sticky_candidates(&self, range: &Range) -> impl Iterator<Item = (IpAddr, Candidate)> {
        let is_valid =
            |kept: &&StickyAddress| !kept.owner.holder.is_parked() || (range.issues(kept.address) && !kept.renumber);
        self.sticky.iter().filter(is_valid).map(|kept| (kept.address, Candidate::Sticky(Box::new(kept.owner.clone()))))
    }

    /// A range that has been widened or narrowed has a new pool, and the same reservations. The reservation holds the
    /// address while its entry moves.
    pub(super) async fn leave_former_pool(
        &self,
        owner: &Ownership,
        pool: &PoolId,
        address: IpAddr,
    ) -> Result<(), Error> {
        if owner.pool != *pool && owner.pool.network_name == pool.network_name && owner.mode != Mode::Mirrored {
            self.node.store.collect(owner, address, true, None).await?;
        }
        Ok(())
    }

    /// The old addresses are held until now, so that they cannot be chosen as the new ones.
    pub(super) async fn free_replaced_sticky_addresses(&self) -> Result<(), Error> {
        for StickyAddress { address, owner, .. } in self.sticky.iter().filter(|kept| kept.owner.holder.is_parked()) {
            if !(self.chosen.contains(address) && owner.pool.network_name == self.record.network.network_name) {
                let owner = owner.in_mode(self.node.controller.mode_of_held(owner.mode).await?);
                self.node.store.release(&owner, *address, None, Disposal::Free).await?;
                tracing::info!("freed the sticky address {address} of IPPool {}, which is replaced", owner.pool.name());
            }
        }
        Ok(())
    }
}
