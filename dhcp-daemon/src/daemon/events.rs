//! Tells a pod's owner what is happening to its lease. No lease ever waits for the API server.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use braid_cluster::{Credentials, EventKind, Events, PodRef};
use tokio::sync::Notify;

use crate::client::machine::{LeaseState, LossReason};
use crate::store::{AttachmentKey, Record};
use crate::sys;

/// Room for every lease of a full node, since they all share their server's outage.
const QUEUE: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub(super) enum LeaseEvent {
    Expiring,
    Lost(LossReason),
    /// Only after one of the others.
    Renewed,
}

impl LeaseEvent {
    fn reason(self) -> &'static str {
        match self {
            Self::Expiring => "DHCPLeaseExpiring",
            Self::Lost(_) => "DHCPLeaseLost",
            Self::Renewed => "DHCPLeaseRenewed",
        }
    }

    fn message(self, record: &Record) -> String {
        let key = &record.owner.key;
        let lease =
            format!("the lease of {} on {} (network {})", record.ip_settings.address.addr(), key.ifname, key.network);
        let lost = "the address is off the interface until it is granted again; recreate the pod to get another";
        match (self, record.state) {
            (Self::Expiring, LeaseState::Held(held)) => format!(
                "{lease} ends in {}s and no DHCP server answers; check server {}",
                held.seconds_left(sys::now()),
                held.server
            ),
            (Self::Expiring, _) => {
                format!("{lease} may end at any time, and no DHCP server confirms it; check the server")
            }
            (Self::Lost(LossReason::Expired), _) => format!("{lease} expired: {lost}"),
            (Self::Lost(LossReason::Refused), _) => format!("{lease} was refused by the DHCP server: {lost}"),
            (Self::Renewed, _) => format!("{lease} is granted again"),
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

    pub(super) fn record(&self, event: LeaseEvent, record: &Record) {
        let message = event.message(record);
        match event {
            LeaseEvent::Expiring => tracing::warn!("{message}"),
            LeaseEvent::Lost(_) => tracing::error!("{message}"),
            LeaseEvent::Renewed => tracing::info!("{message}"),
        }
        let Some((queue, (namespace, name))) = self.0.as_ref().zip(record.owner.pod.split_once('/')) else { return };
        let pod = PodRef { namespace: namespace.into(), name: name.into(), uid: record.owner.pod_uid.clone() };
        if !queue.push(Pending { lease: record.owner.key.clone(), pod, event, message }) {
            tracing::warn!("event {} is dropped: the API server is not keeping up", event.reason());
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
