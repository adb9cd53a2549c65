//! Addresses that IPAMClaims hold: the controller's loop that frees them, and the reconciler's share.
//!
//! There is no finalizer. A reservation names its IPAMClaim, so whoever next looks at both can finish the job.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use braid_cluster::{Change, Failure, IpamClaim, Query};
use braid_ipam::Store;
use braid_ipam::protocol::{Disposal, Released};
use braid_ipam::store::ownership::Ownership;
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};

use crate::pass::{During, Failed, Stage};
use crate::{Error, Held, Inventory, Reclaimer, Verdict};

/// How often the controller looks for the CRD while it is absent, and tries again after a failure.
const RETRY_PERIOD: Duration = Duration::from_secs(10);
/// How often it compares the two watches, which takes no request.
const PERIOD: Duration = Duration::from_secs(1);

/// Frees each address that has no attachment and that its IPAMClaim no longer lists. It waits for the CRD first.
///
/// `unattached` gives those that pass a test of the IPAMClaim's UID and the address. The watches only say where to
/// look: each release reads both objects afresh.
pub(crate) async fn free_for_ever(
    store: &Store,
    unattached: impl Fn(&dyn Fn(&str, IpAddr) -> bool) -> Vec<(IpAddr, Ownership)>,
    note_failure: impl Fn(&Error),
) {
    let (claims, one) = (Api::<IpamClaim>::all(store.api.client.clone()), ListParams::default().limit(1));
    let mut has_warned = false;
    while let Err(error) = store.api.send("list IPAMClaims", claims.list_metadata(&one)).await {
        if error.failure == Failure::Forbidden && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("{error}; the addresses of deleted IPAMClaims are left to the reconciler");
        }
        tokio::time::sleep(RETRY_PERIOD).await;
    }
    tracing::info!("following IPAMClaims");
    let (listed, is_current) = (RefCell::new(HashMap::<String, Vec<IpAddr>>::new()), Cell::new(false));
    let watch = braid_cluster::watch(claims, Config::default(), |change| match change {
        Change::Reset => {
            listed.borrow_mut().clear();
            is_current.set(false);
        }
        Change::Listed => is_current.set(true),
        Change::Applied(claim) => _ = listed.borrow_mut().insert(claim.uid().unwrap_or_default(), claim.addresses()),
        Change::Deleted(claim) => _ = listed.borrow_mut().remove(&claim.uid().unwrap_or_default()),
    });
    let is_unlisted =
        |uid: &str, address| is_current.get() && listed.borrow().get(uid).is_none_or(|all| !all.contains(&address));
    let free = async {
        let mut failing = false;
        loop {
            let mut outcome = Ok(());
            for (address, owner) in unattached(&is_unlisted) {
                let released = store.release(&owner, address, None, Disposal::Park).await;
                if let (Ok(Released::Freed), Some(id)) = (&released, owner.ipam_claim()) {
                    tracing::info!(ipam_claim = %id, "released {address}: {}", Verdict::Unclaimed);
                }
                outcome = outcome.and(released.map(drop));
            }
            outcome.as_ref().err().filter(|_| !failing).inspect(|error| note_failure(error));
            failing = outcome.is_err();
            tokio::time::sleep(if failing { RETRY_PERIOD } else { PERIOD }).await;
        }
    };
    tokio::join!(watch, free);
}

impl Reclaimer {
    /// Of the addresses that IPAMClaims hold, those that they still list, each with the holder's ID.
    pub(crate) async fn listed(&self, all: &[Held]) -> Result<HashSet<(String, IpAddr)>, Error> {
        let claimed = all.iter().filter(|held| held.holder.is_ipam_claim());
        let mut held: HashSet<_> = claimed.map(|held| (held.holder.id.clone(), held.address)).collect();
        if held.is_empty() {
            return Ok(held);
        }
        let mut listed = HashSet::new();
        let note = |claim: IpamClaim| {
            let [namespace, uid] = [claim.namespace(), claim.uid()].map(Option::unwrap_or_default);
            let holder = crate::IpamClaimId { namespace, name: claim.name_any(), uid }.holder();
            listed.extend(claim.addresses().into_iter().filter_map(|address| held.take(&(holder.id.clone(), address))));
        };
        match self.reader.each::<IpamClaim, _>(Query::default(), note).await {
            // Keeping the address is the choice that can be undone.
            Err(error) if error.failure == Failure::Forbidden => listed.extend(held),
            Err(error) if error.failure != Failure::NotFound => return Err(error.into()),
            _ => {}
        }
        Ok(listed)
    }

    /// Removes an attachment whose pod has finished or whose node is dead, if a fresh verdict agrees. With the last one
    /// the address goes too, unless the IPAMClaim lists it.
    pub(crate) async fn detach(
        &self,
        inventory: &Inventory,
        held: &Held,
        attachment: &Held,
    ) -> Result<Released, Failed> {
        if !self.verdict_beside(attachment, &inventory.reachability).await.during(Stage::Read)?.may_go() {
            return Ok(Released::NotHeld);
        }
        let owner = Ownership { attached_to: held.ipam_claim(), ..attachment.bare_owner() };
        let _permit = self.pool_readers.acquire().await;
        self.store.release(&owner, held.address, None, Disposal::Park).await.during(Stage::Reservation)
    }
}
