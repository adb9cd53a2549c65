//! The ADD of a pod that names an IPAMClaim.
//!
//! `status.ips` says where to look, and the reservations decide. An address that the IPAMClaim holds costs one write,
//! so the usual ADD adds only a read of the IPAMClaim and a write of its status. That write is guarded: of two first
//! ADDs at once, one starts again and takes the other's addresses.

use std::net::IpAddr;

use braid_cluster::IpamClaim;
use ipnet::IpNet;

use super::choose::Candidate;
use super::search::Search;
use super::{Allocation, Target};
use crate::Error;
use crate::error::IpamClaimFault as Fault;
use crate::node::record::Record;
use crate::protocol::{Claim, Disposal, Holder, IpamClaimId, Mode};
use crate::store::ipam_claim::{Lookup, Report, Reserved};
use crate::store::ownership::Ownership;

/// What one attempt knows of the pod's IPAMClaim.
pub(super) struct Known {
    id: IpamClaimId,
    object: Box<IpamClaim>,
    /// `status.ips`.
    listed: Vec<IpAddr>,
    /// Its reservations, if they had to be listed.
    reserved: Option<Vec<Reserved>>,
}

impl Known {
    fn reserved(&self) -> &[Reserved] {
        self.reserved.as_deref().unwrap_or_default()
    }

    pub(super) fn forget_reservations(&mut self) {
        self.reserved = None;
    }

    pub(super) fn lists(&self, address: IpAddr) -> bool {
        self.listed.contains(&address)
    }

    /// Whether an address that has been chosen for `interface` was the IPAMClaim's before, and not only asked for.
    pub(super) fn had(&self, address: IpAddr, interface: &Holder) -> bool {
        let Some(reserved) = &self.reserved else { return self.lists(address) };
        reserved
            .iter()
            .any(|it| it.address == address && (self.lists(address) || it.is_shared_with_other_than(interface)))
    }

    fn error(&self, fault: Fault) -> Error {
        Error::IpamClaim { name: self.id.to_string(), fault }
    }
}

impl Allocation<'_> {
    /// Gives the record the UID of the IPAMClaim that it names, before anything is claimed for it.
    pub(super) async fn read_ipam_claim(&mut self) -> Result<(), Error> {
        self.ipam_claim = None;
        let (node, Record { holder, network, ipam_claim, .. }) = (self.node, &mut self.record);
        let Some(named) = ipam_claim else { return Ok(()) };
        let name = named.id.to_string();
        let fail = |fault| Err(Error::IpamClaim { name: name.clone(), fault });
        let object = match node.store.ipam_claim(&named.id.namespace, &named.id.name).await? {
            Lookup::Found(object) => object,
            Lookup::Missing => return fail(Fault::Missing),
            Lookup::NoCrd => return fail(Fault::NoCrd),
        };
        let uid = object.metadata.uid.clone().unwrap_or_default();
        if !named.id.uid.is_empty() && named.id.uid != uid {
            return fail(Fault::Replaced);
        }
        // KubeVirt leaves it empty for a config that has no `name`.
        if !object.spec.network.is_empty() && object.spec.network != network.name {
            return fail(Fault::OtherNetwork { its: object.spec.network.clone(), ours: network.name.clone() });
        }
        let is_sibling = |other: &Record| {
            let is_same_claim = other.attached_to().is_some_and(|id| id.uid == uid);
            is_same_claim && other.is_settled() && other.holder.id == holder.id && other.holder.ifname != holder.ifname
        };
        if let Some(sibling) = node.own_records(is_sibling)?.pop() {
            return fail(Fault::SecondInterface(sibling.holder.ifname));
        }
        named.id.uid = uid;
        let (id, listed, is_migration_target) = (named.id.clone(), object.addresses(), named.migration_target);
        let mut known = Known { id, object, listed, reserved: None };
        // An earlier try may have left a reservation that the status does not show.
        if self.begun || (is_migration_target && known.listed.is_empty()) {
            self.list_reservations(&mut known).await?;
        }
        self.ipam_claim = Some(known);
        Ok(())
    }

    /// The range's address if the IPAMClaim has one there, or asks for one.
    ///
    /// A search that is exhausted may have lost the last address to another first ADD of the same IPAMClaim.
    pub(super) async fn claim_address_of_ipam_claim(
        &mut self,
        targets: &[Target],
        search: &Search<'_>,
    ) -> Result<Option<IpAddr>, Error> {
        let Some(mut known) = self.ipam_claim.take() else { return Ok(None) };
        let claimed = async {
            let range = &search.target.range;
            let listed = known.listed.iter().copied().find(|it| range.issues(*it) && !self.chosen.contains(it));
            if let Some(address) = listed.filter(|_| known.reserved.is_none())
                && self.claim(search, address, Candidate::OfIpamClaim(Claim::attaching().into())).await?
            {
                return Ok(Some(address));
            }
            let may_have_one = !known.listed.is_empty() || self.record.holdings.len() > self.chosen.len();
            if search.is_exhausted || (known.reserved.is_none() && may_have_one) {
                self.list_reservations(&mut known).await?;
            }
            self.claim_reserved_or_requested(&known, targets, search, listed).await
        };
        let claimed = claimed.await;
        self.ipam_claim = Some(known);
        claimed
    }

    /// Fails if they show that the pod must not go on. A migration's target comes here unless it has joined its source.
    async fn list_reservations(&self, known: &mut Known) -> Result<(), Error> {
        let (network, reserved) = (&self.record.network, self.node.store.reserved_for(&known.id).await?);
        let pools = network.pools(&self.node.name);
        let is_foreign = |it: &&Reserved| it.owner.network != network.name && !pools.contains(&it.owner.pool);
        if let Some(foreign) = reserved.iter().find(is_foreign).filter(|_| known.object.spec.network.is_empty()) {
            return Err(
                known.error(Fault::OtherNetwork { its: foreign.owner.network.clone(), ours: network.name.clone() })
            );
        }
        let is_shared = reserved.iter().any(|it| it.is_shared_with_other_than(&self.record.holder));
        if self.record.is_migration_target() && !self.in_use && !is_shared {
            let has_none = known.listed.is_empty() && reserved.is_empty();
            if self.source_has_other_address().await?.unwrap_or(has_none) {
                return Err(known.error(Fault::NothingToMigrate));
            }
        }
        known.reserved = Some(reserved);
        Ok(())
    }

    async fn claim_reserved_or_requested(
        &mut self,
        known: &Known,
        targets: &[Target],
        search: &Search<'_>,
        listed: Option<IpAddr>,
    ) -> Result<Option<IpAddr>, Error> {
        let Target { pool, range, .. } = search.target;
        // A running guest keeps its address even if that is now out of bounds, unless it is a sibling range's.
        let may_keep = |it: &&Reserved| {
            let is_siblings = || targets.iter().any(|other| other.range.issues(it.address));
            let is_running = !it.attachments.is_empty() && pool.subnet.contains(&it.address) && !is_siblings();
            !self.chosen.contains(&it.address) && (range.issues(it.address) || is_running)
        };
        // One that is neither listed nor in use is on its way out.
        let rank = |it: &Reserved| (known.listed.contains(&it.address), !it.attachments.is_empty());
        let kept = known.reserved().iter().filter(may_keep).filter(|it| rank(it) != (false, false));
        let kept = kept.max_by_key(|it| (rank(it), it.owner.pool.network_name == pool.network_name));
        let Some(address) = kept.map(|it| it.address).or(listed) else { return Ok(None) };
        if let Some(kept) = kept {
            self.leave_former_pool(&kept.owner, pool, address).await?;
        }
        if kept.is_some() || !search.is_left_behind(address) {
            let claim = || Candidate::OfIpamClaim(Claim::of_own_address().into());
            if self.claim(search, address, claim()).await?
                || (self.free_if_unclaimed(search.target, address).await?
                    && self.claim(search, address, claim()).await?)
            {
                return Ok(Some(address));
            }
        }
        Err(known.error(Fault::Taken(Box::new(self.occupant(search, address).await?))))
    }

    /// An IPAMClaim that comes back from a backup has a new UID, and may find its address with its former self.
    /// Says whether the address is worth another claim.
    async fn free_if_unclaimed(&self, Target { pool, .. }: &Target, address: IpAddr) -> Result<bool, Error> {
        let store = &self.node.store;
        let Some(found) = store.reservation(&pool.network_name, address).await? else { return Ok(true) };
        let Some(owner) = Ownership::of(&found.metadata).filter(|owner| owner.holder.is_ipam_claim()) else {
            return Ok(false);
        };
        store.release(&owner.in_mode(Mode::Pool), address, None, Disposal::Park).await.map(|_| true)
    }

    /// Writes the status, and then lets go of what it no longer lists. Until then those cannot be chosen again.
    pub(super) async fn report_addresses(&mut self, targets: &[Target], addresses: &[IpNet]) -> Result<(), Error> {
        let (node, Some(known)) = (self.node, &mut self.ipam_claim) else { return Ok(()) };
        if known.reserved.is_none() && known.listed.iter().any(|address| !self.chosen.contains(address)) {
            known.reserved = Some(node.store.reserved_for(&known.id).await?);
        }
        let is_needed = |it: &&Reserved| {
            let is_running =
                it.is_shared_with_other_than(&self.record.holder) || (self.in_use && !it.attachments.is_empty());
            is_running && known.listed.contains(&it.address) && !self.chosen.contains(&it.address)
        };
        if let Some(needed) = known.reserved().iter().find(is_needed) {
            return Err(known.error(Fault::LeftBehind(needed.address)));
        }
        let pod = self.record.holder.podref.split_once('/').unwrap_or_default().1;
        if !node.store.report(&known.object, Report::Allocated { addresses, pod }).await? {
            return Err(known.error(Fault::Changed));
        }
        let is_chosen = |address: IpAddr, network_name: &str| {
            self.chosen.contains(&address) && network_name == self.record.network.network_name
        };
        let held = self.record.holdings.iter().map(|holding| (holding.address, &holding.pool));
        let all = held.chain(known.reserved().iter().map(|it| (it.address, &it.owner.pool)));
        let mut spare = Vec::from_iter(all.filter(|(address, pool)| !is_chosen(*address, &pool.network_name)));
        spare.sort_by_key(|(address, pool)| (*address, pool.name()));
        spare.dedup();
        for (address, pool) in spare {
            // The status cannot tell an address from itself under an earlier `network_name`.
            let disposal = if self.chosen.contains(&address) { Disposal::Free } else { Disposal::Park };
            let owner = self.record.ownership(&node.name, pool, Mode::Pool);
            node.store.release(&owner, address, None, disposal).await?;
            node.pools.note_release(pool, address, false);
        }
        let chosen = Vec::from_iter(targets.iter().map(|target| &target.pool).zip(&self.chosen));
        self.record.holdings.retain(|holding| chosen.contains(&(&holding.pool, &holding.address)));
        Ok(())
    }

    /// The ADD's own error is the one to report, so this cannot fail.
    pub(super) async fn report_failure(&self, cause: &Error) {
        let reason = match cause {
            Error::IpamClaim { fault: Fault::Taken(_), .. } | Error::InUseOnLink { .. } => "IPAddressConflict",
            Error::Full { .. } | Error::FullOf { .. } => "SubnetExhausted",
            _ if cause.is_transient() => return,
            _ => "InternalError",
        };
        let Some(known) = &self.ipam_claim else { return };
        let report = Report::Failed { reason, message: cause.to_string() };
        if let Err(error) = self.node.store.report(&known.object, report).await {
            tracing::warn!("{error}; its status does not show the failure");
        }
    }
}
