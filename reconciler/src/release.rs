//! Releasing one holder's records, after looking again.

use braid_cluster::{Node, Pod, Query};
use braid_ipam::protocol::{Disposal, Released};
use braid_ipam::store::ownership::{OWNER, Ownership, RENUMBER, annotation, version_of};
use braid_ipam::verdicts::{Evidence, PodSummary, Reachability, node_of};
use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::json;

use crate::pass::{During, Failed, Stage};
use crate::{Error, Held, Inventory, Reclaimer, Verdict};

/// What must be true for a release to go ahead. Either way, records that have changed since the inventory stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// A fresh verdict lets the address go.
    Verdict,
    /// Nothing: an operator says that the holder is dead. If its sandbox does run, its node claims the address
    /// again, or takes the interface down if somebody else has it by then.
    Force,
}

/// How a release ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The holder's records are gone.
    Freed,
    /// The address is sticky, and now waits for its StatefulSet's next pod.
    Parked,
    /// The fresh verdict keeps it.
    Kept(Verdict),
    /// The records are no longer the ones that the inventory saw, or have passed to another holder.
    Changed,
}

impl Reclaimer {
    /// Judges one holder by fresh reads of its pod, node and StatefulSet, or of its IPAMClaim and each of that one's pods.
    pub async fn verdict(&self, held: &Held) -> Result<Verdict, Error> {
        let mut reachability = Reachability::default();
        if held.reservation.is_none() {
            self.reader.each::<Node, Node>(Query::default(), |node| reachability.note(&node)).await?;
        }
        self.verdict_beside(held, &reachability).await
    }

    /// A pass does not list the nodes again for each holder. One that has fallen silent since the inventory had the whole
    /// grace period to confirm its entries.
    pub(crate) async fn verdict_beside(&self, held: &Held, reachability: &Reachability) -> Result<Verdict, Error> {
        let Some(id) = held.ipam_claim() else { return self.verdict_on_pod(held, reachability).await };
        let attachments = try_join_all(held.users().map(|user| self.verdict_on_pod(user, reachability))).await?;
        Ok(Verdict::of_ipam_claim(attachments, self.store.is_listed(&id, held.address).await?))
    }

    async fn verdict_on_pod(&self, held: &Held, reachability: &Reachability) -> Result<Verdict, Error> {
        let pod = self.pod_named(held).await?;
        let node = match node_of(held, pod.as_ref()) {
            Some(name) => self.reader.get::<Node, Node>(None, name).await?.map(|node| node.state()),
            None => None,
        };
        let wanted = !self.wanted(std::slice::from_ref(held)).await?.is_empty();
        Ok(Verdict::of(
            held,
            Evidence { pod: pod.as_ref(), node, reachability, wanted },
            self.policy.unreachable_node_timeout,
            Timestamp::now(),
        ))
    }

    /// Removes the records of one of the inventory's holders. Concurrent releases in one pool share their writes.
    pub async fn release(&self, inventory: &Inventory, held: &Held, guard: Guard) -> Result<Outcome, Error> {
        self.release_in_stages(inventory, held, guard).await.map_err(|Failed(_, error)| error)
    }

    pub(crate) async fn release_in_stages(
        &self,
        inventory: &Inventory,
        held: &Held,
        guard: Guard,
    ) -> Result<Outcome, Failed> {
        if guard == Guard::Verdict {
            let verdict = self.verdict_beside(held, &inventory.reachability).await.during(Stage::Read)?;
            if !verdict.may_go() {
                return Ok(Outcome::Kept(verdict));
            }
        }
        let Held { address, network_name, .. } = held;
        if let Some(examined) = &held.reservation {
            let current =
                self.store.reservation(network_name, *address).await.during(Stage::Read)?.map(|found| found.metadata);
            let Some(current) = current.filter(|current| version_of(current) == examined.version) else {
                return Ok(Outcome::Changed);
            };
            // Any node may rewrite an IPAMClaim's owner. One that is unreadable hides the attachments.
            let is_unreadable = annotation(&current, OWNER).is_some() && Ownership::of(&current).is_none();
            if guard == Guard::Verdict && is_unreadable && held.holder.is_ipam_claim() {
                return Ok(Outcome::Changed);
            }
            // Parking, handing over, and leaving the reservation to a pod that inherited the entry, are the allocator's
            // protocol.
            let is_awaited = |owner: &Ownership| owner.successor.is_some() && held.attachments().is_empty();
            let shared = inventory.holders(network_name, *address).len() > 1 && !held.holder.is_ipam_claim();
            if let Some(owner) = Ownership::of(&current)
                .map(|owner| owner.in_mode(owner.mode.unmirrored()))
                .filter(|owner| shared || owner.stateful_set.is_some() || is_awaited(owner))
            {
                let _permit = self.pool_readers.acquire().await;
                let disposal = if owner.holder.is_parked() {
                    Disposal::Free
                } else {
                    self.store.disposal(&owner).await.during(Stage::Read)?
                };
                return Ok(match self.store.release(&owner, *address, None, disposal).await.during(Stage::Pool)? {
                    Released::Freed => Outcome::Freed,
                    Released::Parked => Outcome::Parked,
                    Released::NotHeld => Outcome::Changed,
                });
            }
        }
        // As in a DEL, the reservation goes last. They are two steps here only for the sake of the exit code.
        let (owner, version) = (held.bare_owner(), held.reservation.as_ref().map(|examined| examined.version.clone()));
        let gone = self.store.collect(&owner, *address, held.in_pool, None).await.during(Stage::Pool)?
            && self.store.collect(&owner, *address, false, version).await.during(Stage::Reservation)?;
        Ok(if gone { Outcome::Freed } else { Outcome::Changed })
    }

    /// Has the next pod of a sticky address get another one, and says whether the reservation was still as examined.
    pub async fn renumber(&self, held: &Held) -> Result<bool, Error> {
        let Some(examined) = &held.reservation else { return Ok(false) };
        let changes = json!({RENUMBER: Timestamp::now()});
        self.store.annotate_reservation(&held.network_name, held.address, &examined.version, changes).await
    }

    /// The pod of the holder's name, as it is now.
    pub(crate) async fn pod_named(&self, held: &Held) -> Result<Option<PodSummary>, Error> {
        let Some((namespace, name)) = held.pod_name() else { return Ok(None) };
        let pod = self.reader.get::<Pod, Pod>(Some(namespace), name).await?;
        Ok(pod.map(|pod| PodSummary::of(&pod, &pod.network_status())))
    }
}
