//! Giving a running pod the one of its two records that it lacks.

use braid_ipam::verdicts::PodSummary;

use crate::pass::{During, Failed, Stage};
use crate::{Gap, Held, Inventory, Reclaimer};

fn runs_with(pod: &PodSummary, held: &Held) -> bool {
    pod.owns(held) && pod.is_settled() && !pod.disowns(held)
}

impl Inventory {
    /// An entry needs the container ID, which upstream's reservations lack; the node's agent completes those.
    pub(crate) fn repairable(&self, held: &Held) -> Option<Gap> {
        let sole = || self.holders(&held.network_name, held.address).len() == 1;
        let known = held.pool.is_some() && !held.holder.id.is_empty();
        self.gap(held).filter(|_| known && sole() && self.pod(held).is_some_and(|pod| runs_with(pod, held)))
    }
}

impl Reclaimer {
    /// Says whether the holder's records are now whole.
    pub(crate) async fn complete(&self, held: &Held) -> Result<bool, Failed> {
        if !self.pod_named(held).await.during(Stage::Read)?.is_some_and(|pod| runs_with(&pod, held)) {
            return Ok(false);
        }
        let (owner, address) = (held.bare_owner(), held.address);
        match &held.reservation {
            Some(examined) => self.store.add_entry(&owner, address, examined.version.clone()).await.during(Stage::Pool),
            None => self.store.add_reservation(&owner, address).await.during(Stage::Reservation),
        }
    }
}
