//! Pods, for the audit: whether one is still there, and telling two of them that they have the same address.

use std::net::IpAddr;

use braid_cluster::{EventKind, MIRROR};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::Sweep;
use crate::Error;
use crate::marks::Marks;
use crate::names::{PoolId, pod_name};
use crate::protocol::{Holder, PARKED, Storage};
use crate::record::Record;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PodState {
    Live,
    Finished,
    Gone,
}

/// Whoever has an address in place of one of this node's sandboxes.
pub(super) struct Rival {
    pub(super) holder: Holder,
    /// Empty in upstream's records.
    pub(super) pod_uid: String,
}

impl Sweep {
    /// The pod, unless one of another UID has its name.
    async fn pod(&self, podref: &str, uid: &str) -> Result<Option<Pod>, Error> {
        let Some((namespace, name)) = pod_name(podref) else {
            return Ok(None);
        };
        let (store, pods) = (&self.allocator.store, Api::<Pod>::namespaced(self.allocator.store.client(), namespace));
        let pod = store.send(format!("read pod {podref}"), pods.get_opt(name)).await?;
        Ok(pod.filter(|pod| {
            let known_as = [pod.metadata.uid.as_ref(), crate::marks::annotation(&pod.metadata, MIRROR)];
            uid.is_empty() || known_as.into_iter().flatten().any(|known| known == uid)
        }))
    }

    pub(super) async fn pod_state(&self, record: &Record) -> Result<PodState, Error> {
        let Some(pod) = self.pod(&record.holder.podref, &record.pod_uid).await? else {
            return Ok(PodState::Gone);
        };
        let phase = pod.status.and_then(|status| status.phase);
        Ok(if matches!(phase.as_deref(), Some("Succeeded" | "Failed")) { PodState::Finished } else { PodState::Live })
    }

    /// Another holder in the address's entry, or else in its reservation.
    pub(super) async fn rival(&self, record: &Record, pool: &PoolId, address: IpAddr) -> Result<Option<Rival>, Error> {
        let store = &self.allocator.store;
        let reservation = match record.network.storage {
            Storage::PoolOnly => None,
            _ => store.reservation(&pool.network_name, address).await?,
        };
        let reserved = reservation.map(|found| match Marks::of(&found.metadata) {
            Some(marks) => Rival { holder: marks.holder, pod_uid: marks.pod_uid },
            None => Rival { holder: crate::marks::seen(found).holder, pod_uid: String::new() },
        });
        Ok(match store.entries(pool).await?.remove(&address).filter(|entry| !entry.is(&record.holder)) {
            Some(entry) if reserved.as_ref().is_none_or(|reserved| !reserved.holder.is(&entry)) => {
                Some(Rival { holder: entry, pod_uid: String::new() })
            }
            _ => reserved.filter(|reserved| !reserved.holder.is(&record.holder)),
        })
    }

    /// Raises an event on both pods. `down` says whether the record's interface no longer has the address.
    pub(super) async fn report(&self, record: &Record, address: IpAddr, rival: &Rival, down: bool) {
        let (Holder { podref, ifname, .. }, node) = (&record.holder, &self.allocator.node);
        let other = &rival.holder.podref;
        let (reason, ours, theirs) = if down {
            (
                "AddressLost",
                format!("{address} now belongs to pod {other}, so {ifname} was taken down; delete this pod"),
                format!("pod {podref} on node {node} also had {address}, and its interface was taken down"),
            )
        } else {
            (
                "DuplicateAddress",
                format!("{address} on {ifname} is also held by pod {other}; delete this pod"),
                format!("{address} is also in use by pod {podref} on node {node}; delete that pod"),
            )
        };
        self.lost.inc();
        tracing::error!("{ours}");
        self.publish(podref, &record.pod_uid, EventKind::Warning, reason, &ours).await;
        if rival.holder.id != PARKED {
            // kubectl shows an event only with the UID that the API server knows.
            let known = self.pod(other, &rival.pod_uid).await.ok().flatten().and_then(|pod| pod.metadata.uid);
            let uid = known.as_ref().unwrap_or(&rival.pod_uid);
            self.publish(other, uid, EventKind::Warning, "DuplicateAddress", &theirs).await;
        }
    }
}
