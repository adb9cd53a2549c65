//! Reconciling running pods: hot-plug, the end of a migration, pending statuses, and pods that were started without Multus.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use braid_cluster::{EventKind, Pod};
use braid_cni::{Failures, Result, Verb};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;

use super::Daemon;
use super::queue::Queue;
use super::sandboxes::Sandboxes;
use crate::deadline::Deadline;
use crate::engine::Engine;
use crate::pod::{self, NetworkAnnotations, PodId};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

pub(super) struct PodReconciler {
    daemon: Arc<Daemon>,
    hot_plug: bool,
    sandboxes: Mutex<Sandboxes>,
}

/// The outcome of a pod's last reconciliation.
struct PodState {
    last_pod: Arc<Pod>,
    running: bool,
    bypassed: bool,
    /// When to try again, and the pause before that, after a failure.
    retry: Option<(Instant, Duration)>,
}

impl PodReconciler {
    pub(super) fn new(daemon: Arc<Daemon>, hot_plug: bool) -> Arc<Self> {
        Arc::new(Self { daemon, hot_plug, sandboxes: Mutex::default() })
    }

    /// Reconciles each started pod whenever it changes in a way that matters, and again after a failure.
    pub(super) async fn run(self: Arc<Self>, changed: Arc<Notify>) {
        let mut states: HashMap<String, PodState> = HashMap::new();
        let mut in_progress = FuturesUnordered::new();
        loop {
            let mut pods = self.daemon.api.pods.all();
            pods.retain(|pod| pod::is_started(pod));
            let started: std::collections::HashSet<_> = pods.iter().map(|pod| pod.uid()).collect();
            states.retain(|uid, state| state.running || started.contains(uid.as_str()));
            for pod in &pods {
                let earlier = states.get(pod.uid());
                if earlier.is_none_or(|state| state.is_due(pod)) {
                    let (bypassed, retry) = earlier.map_or((false, None), |state| (state.bypassed, state.retry));
                    let retry = retry.filter(|_| earlier.is_some_and(|state| state.has_same_annotations(pod)));
                    states.insert(
                        pod.uid().to_owned(),
                        PodState { last_pod: Arc::clone(pod), running: true, bypassed, retry },
                    );
                    in_progress.push(Arc::clone(&self).reconcile(Arc::clone(pod)));
                }
            }
            let bypassed = states.values().filter(|state| state.bypassed).count();
            self.daemon.metrics.bypassed.set(bypassed.try_into().unwrap_or(i64::MAX));
            tokio::select! {
                Some((uid, outcome)) = in_progress.next() => {
                    if let Some(state) = states.get_mut(&uid) {
                        state.record_outcome(outcome);
                    }
                }
                () = changed.notified() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Writes the statuses that calls have left for later. One that is refused does not hold up the others.
    pub(super) fn write_pending_statuses(&self) -> Result<()> {
        let settings = self.daemon.settings();
        let engine = self.daemon.engine(&settings, Deadline::of(Verb::Add, &settings));
        let pending = engine.store().pending_statuses()?;
        if !pending.is_empty() {
            self.sandboxes().refresh(&engine)?;
        }
        let mut failures = Failures::default();
        for container_id in pending {
            let Some(owner) = self.sandboxes().owner(&engine, &container_id) else { continue };
            if let Some(pod) = self.daemon.api.pods.all().iter().find(|pod| owner.matches(pod)) {
                failures.note(engine.write_pending_status(&container_id, pod));
            }
        }
        failures.finish()
    }

    /// Gives the pod's UID and, unless it must be reconciled again, whether it was started without Multus.
    async fn reconcile(self: Arc<Self>, pod: Arc<Pod>) -> (String, Option<bool>) {
        let (uid, id, annotations) = (pod.uid().to_owned(), PodId::of_pod(&pod), NetworkAnnotations::of_pod(&pod));
        if pod.is_host_network() {
            if self.hot_plug && !annotations.requests_no_networks() {
                let message = format!("pod [{id}]: will not add interface to host networked pod");
                self.daemon.api.event(&id, EventKind::Warning, "InterfaceAddRejected", message);
            }
            return (uid, Some(false));
        }
        if !self.hot_plug && !looks_bypassed(&pod) && !has_migrated(&pod) {
            return (uid, Some(false));
        }
        let (daemon, settings) = (Arc::clone(&self.daemon), self.daemon.settings());
        let queue = Queue::of_pod(Verb::Add, &settings, &id.namespace, Some(&annotations));
        let deadline = Deadline::of(Verb::Add, &settings);
        let outcome = daemon.limiter.run(&queue, deadline, move || self.reconcile_sandbox(&pod, deadline)).await;
        (uid, outcome.and_then(|outcome| outcome.inspect_err(|error| tracing::error!(pod = %id, "{error}")).ok()))
    }

    fn reconcile_sandbox(&self, pod: &Pod, deadline: Deadline) -> Result<bool> {
        let settings = self.daemon.settings();
        let engine = self.daemon.engine(&settings, deadline);
        self.sandboxes().refresh(&engine)?;
        let sandbox = self.sandboxes().of(&engine, pod);
        if let Some(container_id) = sandbox.as_ref().filter(|_| has_migrated(pod)) {
            engine.end_migration(container_id)?;
        }
        if let Some(container_id) = sandbox.as_ref().filter(|_| has_lost_status(pod)) {
            engine.restore_status(container_id, pod)?;
        }
        match sandbox {
            Some(container_id) if self.hot_plug => self.sync_networks(&engine, &container_id, pod).map(|()| false),
            None if looks_bypassed(pod) => {
                let message = "the pod was started without Multus and has none of the networks that it asked for; \
                               delete it so that it starts again";
                let id = PodId::of_pod(pod);
                tracing::warn!(pod = %id, "{message}");
                self.daemon.api.event(&id, EventKind::Warning, "NetworksMissing", message.to_owned());
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn sync_networks(&self, engine: &Engine<'_>, container_id: &str, pod: &Pod) -> Result<()> {
        let start = Instant::now();
        let outcome = engine.sync_networks(container_id, pod);
        if outcome != Ok(false) {
            self.daemon.metrics.calls.observe("HOTPLUG", outcome.is_ok(), start.elapsed());
        }
        outcome.map(drop)
    }

    fn sandboxes(&self) -> MutexGuard<'_, Sandboxes> {
        self.sandboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PodState {
    fn has_same_annotations(&self, pod: &Pod) -> bool {
        self.last_pod.networks_annotation() == pod.networks_annotation()
            && self.last_pod.default_network_annotation() == pod.default_network_annotation()
            && has_migrated(&self.last_pod) == has_migrated(pod)
    }

    fn is_due(&self, pod: &Pod) -> bool {
        let changed = !self.has_same_annotations(pod)
            || self.last_pod.pod_ips() != pod.pod_ips()
            || (!self.bypassed && !std::ptr::eq(&*self.last_pod, pod) && has_lost_status(pod));
        !self.running && (changed || self.retry.is_some_and(|(at, _)| at <= Instant::now()))
    }

    fn record_outcome(&mut self, outcome: Option<bool>) {
        let pause = self.retry.map_or(POLL_INTERVAL, |(_, last)| (last * 2).min(MAX_BACKOFF));
        self.retry = outcome.is_none().then(|| (Instant::now() + pause, pause));
        self.bypassed = outcome.unwrap_or(self.bypassed);
        self.running = false;
    }
}

fn has_migrated(pod: &Pod) -> bool {
    pod.is_from_migration() && !pod.is_migration_target()
}

fn has_lost_status(pod: &Pod) -> bool {
    looks_bypassed(pod) && pod.network_status().is_empty()
}

/// Multus writes a pod's address into network-status before the kubelet learns it. A status that is there may be from
/// the sandbox before a reboot.
fn looks_bypassed(pod: &Pod) -> bool {
    let listed = || pod.network_status().into_iter().flat_map(|entry| entry.ips);
    !NetworkAnnotations::of_pod(pod).requests_no_networks()
        && !pod.pod_ips().is_empty()
        && !listed().any(|address| pod.pod_ips().contains(&address))
}
