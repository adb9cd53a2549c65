//! Tells a pod's owner what is happening to its lease. No lease ever waits for the API server.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use braid_cluster::{Credentials, EventKind, Events, PodRef};
use braid_cni::Mac;
use tokio::sync::Notify;

use crate::client::machine::{LeaseState, LossReason};
use crate::store::{AttachmentKey, Owner};
use crate::sys;

/// Room for every lease of a full node, since they all share their server's outage.
const QUEUE: usize = 1024;

#[derive(Debug, Clone)]
pub(super) enum LeaseEvent {
    Expiring,
    Lost(LossReason),
    StillLost,
    /// Only after one of those.
    Renewed,
    /// This host answered the probe, so the pod gets another address.
    Declined(Mac),
    /// This host has the address of a pod that can get no other.
    Conflict(Mac),
    /// This host answers every probe.
    Proxy(Mac),
}

impl LeaseEvent {
    fn reason(&self) -> &'static str {
        match self {
            Self::Expiring => "DHCPLeaseExpiring",
            Self::Lost(_) | Self::StillLost => "DHCPLeaseLost",
            Self::Renewed => "DHCPLeaseRenewed",
            Self::Declined(_) => "DHCPAddressDeclined",
            Self::Conflict(_) => "DHCPAddressConflict",
            Self::Proxy(_) => "DHCPProbeInconclusive",
        }
    }

    fn message(&self, key: &AttachmentKey, address: IpAddr, state: Option<LeaseState>) -> String {
        let place = format!("{address} on {} (network {})", key.ifname, key.network);
        let lease = format!("the lease of {place}");
        let lost = "the address is off the interface until it is granted again; recreate the pod to get another";
        match (self, state) {
            (Self::Expiring, Some(LeaseState::Held(held))) => format!(
                "{lease} ends in {}s and no DHCP server answers; check server {}",
                held.seconds_left(sys::now()),
                held.server
            ),
            (Self::Expiring, _) => {
                format!("{lease} may end at any time, and no DHCP server confirms it; check the server")
            }
            (Self::Lost(LossReason::Expired), _) => format!("{lease} expired: {lost}"),
            (Self::Lost(LossReason::Refused), _) => format!("{lease} was refused by the DHCP server: {lost}"),
            (Self::StillLost, _) => format!("{lease} is still lost: {lost}"),
            (Self::Renewed, _) => format!("{lease} is granted again"),
            (Self::Declined(host), _) => format!("{place} is declined, because {host} has it; asking for another"),
            (Self::Conflict(host), Some(LeaseState::Lost)) => {
                format!("{place} stays off the interface while {host} has it; recreate the pod to get another")
            }
            (Self::Conflict(host), _) => {
                format!("{place} is also used by {host}, which answered late; recreate the pod to get another")
            }
            (Self::Proxy(host), _) => {
                format!("{place} is used although {host} answers for it, since that host answers for every address")
            }
        }
    }
}

struct Pending {
    lease: AttachmentKey,
    pod: PodRef,
    event: LeaseEvent,
    message: String,
}

/// The events that wait for the API server: one for each lease and reason, so that a server that grants and refuses
/// over and over crowds out no other network's.
#[derive(Default)]
struct Queue {
    pending: Mutex<VecDeque<Pending>>,
    filled: Notify,
}

impl Queue {
    /// False if there is no room.
    fn push(&self, newer: Pending) -> bool {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        pending.retain(|older| older.lease != newer.lease || older.event.reason() != newer.event.reason());
        let has_room = pending.len() < QUEUE;
        if has_room {
            pending.push_back(newer);
            self.filled.notify_one();
        }
        has_room
    }

    async fn pop(&self) -> Pending {
        loop {
            if let Some(oldest) = self.pending.lock().unwrap_or_else(PoisonError::into_inner).pop_front() {
                return oldest;
            }
            self.filled.notified().await;
        }
    }
}

/// Writes lease events to the log and, where there is a cluster, to the pod.
pub(super) struct EventRecorder(Option<Arc<Queue>>);

impl EventRecorder {
    /// Publishes with `kubeconfig`, or else with the service account if the daemon is in a pod.
    pub(super) fn start(kubeconfig: Option<PathBuf>) -> Self {
        let credentials = Credentials::from_flag(kubeconfig);
        if credentials == Credentials::InCluster && std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
            return Self(None);
        }
        let queue = Arc::default();
        tokio::spawn(publish(credentials, Arc::clone(&queue)));
        Self(Some(queue))
    }

    pub(super) fn record(&self, event: LeaseEvent, owner: &Owner, address: IpAddr, state: Option<LeaseState>) {
        let (reason, message) = (event.reason(), event.message(&owner.key, address, state));
        match event {
            LeaseEvent::Lost(_) | LeaseEvent::StillLost => tracing::error!("{message}"),
            LeaseEvent::Renewed => tracing::info!("{message}"),
            _ => tracing::warn!("{message}"),
        }
        let Some((queue, (namespace, name))) = self.0.as_ref().zip(owner.pod.split_once('/')) else { return };
        let pod = PodRef { namespace: namespace.into(), name: name.into(), uid: owner.pod_uid.clone() };
        if !queue.push(Pending { lease: owner.key.clone(), pod, event, message }) {
            tracing::warn!("event {reason} is dropped: the API server is not keeping up");
        }
    }
}

async fn publish(credentials: Credentials, queue: Arc<Queue>) {
    let node = std::env::var("NODENAME").ok();
    let connect = async || {
        let client = braid_cluster::connect(credentials.clone()).await;
        let client = client.inspect_err(|error| tracing::warn!("pods get no events about their leases: {error}"));
        Some(Events::new(client.ok()?, "dhcp", node.as_deref()))
    };
    let mut events = connect().await;
    loop {
        let Pending { pod, event, message, .. } = queue.pop().await;
        // A daemon under systemd may start before its kubeconfig is written.
        if events.is_none() {
            events = connect().await;
        }
        if let Some(events) = &events {
            let kind = if matches!(event, LeaseEvent::Renewed) { EventKind::Normal } else { EventKind::Warning };
            events.publish(&pod, kind, event.reason(), &message).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_lease_that_flaps_leaves_room_for_the_others_and_its_last_state_comes_last() {
        let queue = Queue::default();
        let push = |network: &str, event| {
            let lease = AttachmentKey { container_id: "c".into(), network: network.into(), ifname: "net1".into() };
            assert!(queue.push(Pending { lease, pod: PodRef::default(), event, message: String::new() }));
        };
        for _ in 0..QUEUE {
            push("flapping", LeaseEvent::Lost(LossReason::Refused));
            push("flapping", LeaseEvent::Renewed);
        }
        push("other", LeaseEvent::Expiring);
        push("flapping", LeaseEvent::Lost(LossReason::Expired));
        for reason in ["DHCPLeaseRenewed", "DHCPLeaseExpiring", "DHCPLeaseLost"] {
            assert_eq!(queue.pop().await.event.reason(), reason);
        }
    }
}
