//! Releasing one holder's records, after looking again.

use braid_ipam::marks::{self, Marks};
use braid_ipam::protocol::{Disposal, Released};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;

use crate::evidence::{self, Attendance, Evidence, NodeObject, PodObject, TrimNode, TrimPod, node_of};
use crate::pass::{During, Failed, Stage};
use crate::{Error, Held, Pod, Reclaimer, Survey, Verdict};

/// What must be true for a release to go ahead. Either way, records that have changed since the survey stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// A fresh verdict lets the address go.
    Verdict,
    /// Nothing: an operator vouches that the holder is dead. If its sandbox does run, its node claims the address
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
    /// The records are no longer the ones that the survey saw, or have passed to another holder.
    Changed,
}

impl Reclaimer {
    /// Judges one holder by fresh reads of its pod, node and StatefulSet.
    pub async fn verdict(&self, held: &Held) -> Result<Verdict, Error> {
        let mut attendance = Attendance::default();
        if held.reservation.is_none() {
            self.reader.each::<core::Node, NodeObject>(Default::default(), |node| attendance.note(&node)).await?;
        }
        self.verdict_beside(held, &attendance).await
    }

    /// A pass does not list the nodes again for each holder. One that has fallen silent since the survey had the whole
    /// grace period to vouch for its sandboxes.
    async fn verdict_beside(&self, held: &Held, attendance: &Attendance) -> Result<Verdict, Error> {
        let pod = self.pod_named(held).await?;
        let node = match node_of(held, pod.as_ref()) {
            Some(name) => self.reader.get::<core::Node, NodeObject>(None, name).await?.map(|node| node.trim()),
            None => None,
        };
        let wanted = !self.wanted(std::slice::from_ref(held)).await?.is_empty();
        Ok(Verdict::of(held, Evidence { pod: pod.as_ref(), node, attendance, wanted }, &self.policy, Timestamp::now()))
    }

    /// Removes the records of one of the survey's holders. Concurrent releases in one pool share their writes.
    pub async fn release(&self, survey: &Survey, held: &Held, guard: Guard) -> Result<Outcome, Error> {
        self.release_in_stages(survey, held, guard).await.map_err(|Failed(_, error)| error)
    }

    pub(crate) async fn release_in_stages(
        &self,
        survey: &Survey,
        held: &Held,
        guard: Guard,
    ) -> Result<Outcome, Failed> {
        if guard == Guard::Verdict {
            let verdict = self.verdict_beside(held, &survey.attendance).await.during(Stage::Read)?;
            if !verdict.may_go() {
                return Ok(Outcome::Kept(verdict));
            }
        }
        let Held { address, network_name, holder, .. } = held;
        if let Some(examined) = &held.reservation {
            let current =
                self.store.reservation(network_name, *address).await.during(Stage::Read)?.map(|found| found.metadata);
            let Some(current) = current.filter(|current| marks::version_of(current) == examined.version) else {
                return Ok(Outcome::Changed);
            };
            // Parking, and leaving the reservation to a pod that inherited the entry, are the allocator's protocol.
            let shared = survey.holders(network_name, *address).len() > 1;
            if let Some(marks) = Marks::of(&current).filter(|marks| shared || marks.stateful_set.is_some()) {
                let _turn = self.pool_readers.acquire().await;
                let disposal = if marks.is_parked() {
                    Disposal::Free
                } else {
                    self.store.disposal(&marks).await.during(Stage::Read)?
                };
                return Ok(match self.store.release(&marks, *address, None, disposal).await.during(Stage::Pool)? {
                    Released::Freed => Outcome::Freed,
                    Released::Parked => Outcome::Parked,
                    Released::NotHeld => Outcome::Changed,
                });
            }
        }
        // As in a DEL, the reservation goes last. Both writes are guarded, so the pool need not be read.
        if let Some(pool) = held.pool.as_ref().filter(|_| held.in_pool)
            && self.store.swap_entry(pool, *address, Some(holder.clone()), None).await.during(Stage::Pool)?.is_none()
        {
            return Ok(Outcome::Changed);
        }
        let gone = match &held.reservation {
            Some(examined) => self
                .store
                .delete_reservation(network_name, *address, &examined.version)
                .await
                .during(Stage::Reservation)?,
            None => true,
        };
        Ok(if gone { Outcome::Freed } else { Outcome::Changed })
    }

    /// The pod of the holder's name, as it is now.
    pub(crate) async fn pod_named(&self, held: &Held) -> Result<Option<Pod>, Error> {
        let Some((namespace, name)) = held.pod_name() else { return Ok(None) };
        let pod = self.reader.get::<core::Pod, PodObject>(Some(namespace), name).await?;
        Ok(pod.map(|pod| pod.trim(&evidence::attachments(&pod.metadata))))
    }
}
