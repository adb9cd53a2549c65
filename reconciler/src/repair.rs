//! Giving a running pod the one of its two records that it lacks.
//!
//! The reconciler cannot take the sandbox's lock, so a DEL may run at any moment. Each repair therefore writes the
//! missing record, then makes a guarded write to the other, and undoes the first write if the second is refused.

use std::fmt;

use braid_cluster::{Failure, Reservation, ReservationSpec, request};
use braid_ipam::marks::version_of;
use braid_ipam::names::{PoolId, reservation_name};
use braid_ipam::protocol::Holder;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use crate::pass::{During, Failed, Stage};
use crate::{Gap, Held, Pod, Reclaimer, Survey};

/// The annotation with the time of a repair. Writing it makes a new version, which a DEL in progress must read.
const REPAIRED: &str = "whereabouts.braid/repaired";

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Entry => "its reservation had no pool entry",
            Self::Reservation => "its pool entry had no reservation",
        })
    }
}

fn runs_with(pod: &Pod, held: &Held) -> bool {
    pod.owns(held) && pod.is_settled() && !pod.disowns(held)
}

impl Survey {
    /// An entry needs the container ID, which upstream's reservations lack; the node's agent completes those.
    pub(crate) fn repairable(&self, held: &Held) -> Option<Gap> {
        let sole = || self.holders(&held.network_name, held.address).len() == 1;
        let known = held.pool.is_some() && !held.holder.id.is_empty();
        self.gap(held).filter(|_| known && sole() && self.pod(held).is_some_and(|pod| runs_with(pod, held)))
    }
}

impl Reclaimer {
    /// Says whether the holder's records are now whole.
    pub(crate) async fn complete(&self, held: &Held, gap: Gap) -> Result<bool, Failed> {
        let pod = self.pod_named(held).await.during(Stage::Read)?;
        match (held.pool.as_deref().filter(|_| pod.is_some_and(|pod| runs_with(&pod, held))), gap) {
            (None, _) => Ok(false),
            (Some(pool), Gap::Entry) => self.add_entry(held, pool).await,
            (Some(pool), Gap::Reservation) => self.add_reservation(held, pool).await,
        }
    }

    async fn add_entry(&self, held: &Held, pool: &PoolId) -> Result<bool, Failed> {
        let (address, us) = (held.address, Some(held.holder.clone()));
        let current = self.store.reservation(&held.network_name, address).await.during(Stage::Read)?;
        let examined = held.reservation.as_ref().map(|reserved| reserved.version.clone());
        if current.map(|found| version_of(&found.metadata)) != examined
            || self.store.swap_entry(pool, address, None, us.clone()).await.during(Stage::Pool)?.is_none()
        {
            return Ok(false);
        }
        let stands = self.annotate_reservation(held, json!({REPAIRED: jiff::Timestamp::now()})).await?;
        if !stands {
            self.store.swap_entry(pool, address, us, None).await.during(Stage::Pool)?;
        }
        Ok(stands)
    }

    /// The reservation has no marks, since only the node knows the sandbox. Its agent adds them.
    async fn add_reservation(&self, held: &Held, pool: &PoolId) -> Result<bool, Failed> {
        let (name, Holder { id, podref, ifname }) =
            (reservation_name(&held.network_name, held.address), held.holder.clone());
        let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
        let object = Reservation { metadata, spec: ReservationSpec { podref, ifname, containerid: id } };
        let (api, options) = (Api::namespaced(self.store.client(), self.store.namespace()), PostParams::default());
        let create =
            request(format!("create reservation {name}"), self.policy.request_timeout, api.create(&options, &object));
        let created = match std::convert::identity(create).await {
            Err(error) if error.failure == Failure::AlreadyExists => return Ok(false),
            created => version_of(&created.during(Stage::Reservation)?.metadata),
        };
        let us = Some(held.holder.clone());
        let stands = self.store.swap_entry(pool, held.address, us.clone(), us).await.during(Stage::Pool)?.is_some();
        if !stands {
            self.store
                .delete_reservation(&held.network_name, held.address, &created)
                .await
                .during(Stage::Reservation)?;
        }
        Ok(stands)
    }
}
