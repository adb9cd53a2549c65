//! EndpointSlices of pods' addresses on an extra network, for Services that ask for them by annotation.
//!
//! Services and our own slices are always watched. Networks and nodes are watched from the first such Service on, and a
//! namespace's pods while it has one.

mod endpoints;
mod nodes;
mod pod;
mod ranges;
mod selector;
mod service;
mod slices;
mod state;

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use braid_cluster::{ApiError, EventKind, Events, Failure, request};
use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{DeleteParams, PostParams};
use kube::runtime::watcher::Config;
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::Notify;
use tokio::time::Instant;

use self::endpoints::Warning;
use self::slices::{MANAGED_BY, Write};
use self::state::{SliceVersion, State};
use super::Controller;
use super::key::Key;
use super::metrics::ServiceGauges;

const CONCURRENT_SYNCS: usize = 4;
/// The rest after a sync, in which the changes of a rollout collect. It doubles with each failure.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a sync waits for the watch to show its writes. The next sync would otherwise make them again.
const WATCH_LAG_TIMEOUT: Duration = Duration::from_secs(10);
/// The API server forgets an event after an hour.
const EVENT_REPEAT: Duration = Duration::from_secs(30 * 60);
/// A page is in memory several times while it is read.
const PAGE_SIZE: u32 = 200;

#[derive(clap::Args)]
#[group(id = "services_flags")]
pub(super) struct Flags {
    /// Write EndpointSlices for the Services that name an extra network
    #[arg(long)]
    pub(super) services: bool,
    /// Let Services use only the networks of their own namespace and of the global ones, as Multus does for pods
    #[arg(long)]
    namespace_isolation: bool,
    /// The global namespaces, separated by commas
    #[arg(long, value_name = "NAMES", default_value = "default")]
    global_namespaces: String,
}

impl Flags {
    fn is_open_to_all(&self, namespace: &str) -> bool {
        !self.namespace_isolation || self.global_namespaces.split(',').any(|global| global.trim() == namespace)
    }
}

struct Services<'a> {
    controller: &'a Controller,
    client: Client,
    state: RefCell<State>,
    changed: Notify,
    slices_changed: Notify,
    nodes_wanted: Notify,
}

/// Runs for as long as this replica leads.
pub(super) async fn run(controller: &Controller, flags: &Flags) {
    let (client, (state, changed, slices_changed, nodes_wanted)) =
        (controller.store.api.client.clone(), Default::default());
    let this = Services { controller, client, state, changed, slices_changed, nodes_wanted };
    let config = || Config::default().page_size(PAGE_SIZE);
    let services = braid_cluster::watch(Api::all(this.client.clone()), config(), |change| {
        this.update(|state| state.note_service(change, flags));
    });
    let ours = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
    let slices = braid_cluster::watch(Api::all(this.client.clone()), config().labels(&ours), |change| {
        this.update(|state| state.note_slice(change));
        this.slices_changed.notify_waiters();
    });
    let nodes = async {
        this.nodes_wanted.notified().await;
        let note = |change| this.update(|state| state.note_node(change));
        braid_cluster::watch(Api::all(this.client.clone()), config(), note).await;
    };
    tokio::join!(services, slices, nodes, this.sync_for_ever());
}

impl Services<'_> {
    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.borrow_mut());
        self.changed.notify_one();
    }

    async fn sync_for_ever(&self) {
        let networks = &self.controller.networks;
        let (mut syncs, mut pod_watches, mut watched) =
            (FuturesUnordered::new(), FuturesUnordered::new(), HashMap::new());
        loop {
            for namespace in self.adjust_watched_namespaces(&watched) {
                let (watch, handle) = abortable(self.watch_pods(namespace.clone()));
                pod_watches.push(watch);
                watched.insert(namespace, handle);
            }
            watched.retain(|_, handle| !handle.is_aborted());
            self.measure();
            let next = self.state.borrow().next_due(networks).filter(|_| syncs.len() < CONCURRENT_SYNCS);
            if let Some((_, key)) = next.as_ref().filter(|(due, _)| *due <= Instant::now()) {
                let (writes, warning) = self.state.borrow_mut().begin_sync(key, networks);
                syncs.push(self.sync(key.clone(), writes, warning));
                continue;
            }
            tokio::select! {
                Some(()) = syncs.next() => {}
                Some(_) = pod_watches.next() => {}
                () = self.changed.notified() => {}
                () = networks.changed.notified() => self.state.borrow_mut().note_networks(networks),
                () = tokio::time::sleep_until(next.as_ref().map_or_else(Instant::now, |(due, _)| *due)), if next.is_some() => {}
            }
            // A listing brings thousands of changes, which one pass should take together.
            tokio::task::yield_now().await;
        }
    }

    /// Ends the watches of pods that are no longer needed, and gives the namespaces that lack one.
    fn adjust_watched_namespaces(&self, watched: &HashMap<String, AbortHandle>) -> Vec<String> {
        let mut state = self.state.borrow_mut();
        let Some(needed) = state.namespaces() else { return Vec::new() };
        for (namespace, handle) in watched.iter().filter(|(namespace, _)| !needed.contains(*namespace)) {
            handle.abort();
            state.pods.remove(namespace);
        }
        needed.into_iter().filter(|namespace| !watched.contains_key(namespace)).collect()
    }

    async fn watch_pods(&self, namespace: String) {
        self.controller.networks.start();
        self.nodes_wanted.notify_one();
        self.state.borrow_mut().pods.entry(namespace.clone()).or_default();
        let (pods, config) = (Api::namespaced(self.client.clone(), &namespace), Config::default().page_size(PAGE_SIZE));
        braid_cluster::watch(pods, config, |change| self.update(|state| state.note_pod(&namespace, change))).await;
    }

    async fn sync(&self, key: Key, writes: Vec<Write>, mut warning: Option<Warning>) {
        let (mut written, mut failure) = (Vec::new(), None);
        for write in writes {
            match self.write(&key, write).await {
                Ok(version) => written.extend(version),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        let _ = tokio::time::timeout(WATCH_LAG_TIMEOUT, self.wait_for_watch(&key, &written)).await;
        // These two mean that somebody else was quicker, which the watch will show.
        if let Some(error) = failure.as_ref().filter(|it| !matches!(it.failure, Failure::Conflict | Failure::NotFound))
        {
            if self.state.borrow().entries.get(&key).is_some_and(|entry| entry.failures == 0) {
                self.controller.note_failure(error);
            }
            if !error.is_transient() {
                warning = Some(Warning { reason: "FailedToUpdateEndpointSlices", message: error.to_string() });
            }
        }
        self.report(&key, warning).await;

        let mut state = self.state.borrow_mut();
        let Some(entry) = state.entries.get_mut(&key) else { return };
        let has_foreign_change = entry.running.take().iter().flatten().any(|version| !written.contains(version));
        entry.failures = if failure.is_some() { entry.failures.saturating_add(1) } else { 0 };
        let rest = MIN_SYNC_INTERVAL.saturating_mul(2_u32.saturating_pow(entry.failures)).min(MAX_BACKOFF);
        entry.resting_until = Some(Instant::now() + rest);
        if has_foreign_change || failure.is_some() {
            entry.schedule();
        } else if entry.warning.is_some() {
            entry.schedule_after(EVENT_REPEAT);
        } else if entry.service.is_none() && entry.slices.is_empty() {
            state.entries.remove(&key);
        }
    }

    /// Gives the change that the watch will show, if there will be one.
    async fn write(&self, (namespace, service): &Key, write: Write) -> Result<Option<SliceVersion>, ApiError> {
        let (api, options) = (Api::<EndpointSlice>::namespaced(self.client.clone(), namespace), PostParams::default());
        let action = format!("write an EndpointSlice of Service {namespace}/{service}");
        let (before, after) = match write {
            Write::Create(slice) => (None, request(action, REQUEST_TIMEOUT, api.create(&options, &slice)).await?),
            Write::Replace(slice) => {
                let replaced =
                    request(action, REQUEST_TIMEOUT, api.replace(&slice.name_any(), &options, &slice)).await?;
                (slice.metadata.generation, replaced)
            }
            Write::Delete(name) => {
                match request(action, REQUEST_TIMEOUT, api.delete(&name, &DeleteParams::default())).await {
                    Err(error) if error.failure != Failure::NotFound => return Err(error),
                    Err(_) => {}
                    Ok(_) => _ = self.controller.metrics.endpoint_slice_writes.inc(),
                }
                return Ok(Some((name, None)));
            }
        };
        self.controller.metrics.endpoint_slice_writes.inc();
        Ok((after.metadata.generation != before).then(|| (after.name_any(), after.metadata.generation)))
    }

    async fn wait_for_watch(&self, key: &Key, written: &[SliceVersion]) {
        let has_shown_all = || {
            let state = self.state.borrow();
            let shown = state.entries.get(key).and_then(|entry| entry.running.as_deref()).unwrap_or_default();
            written.iter().all(|version| shown.contains(version))
        };
        while !has_shown_all() {
            self.slices_changed.notified().await;
        }
    }

    /// Publishes a warning that is new, or whose last event is about to expire.
    async fn report(&self, key: &Key, warning: Option<Warning>) {
        let (object, warning) = {
            let mut state = self.state.borrow_mut();
            let Some(entry) = state.entries.get_mut(key) else { return };
            entry.warning.take_if(|(last, at)| Some(&*last) != warning.as_ref() || at.elapsed() >= EVENT_REPEAT);
            let (None, Some((service, _)), Some(warning)) = (&entry.warning, &entry.service, warning) else { return };
            let object = service.object_ref(&());
            entry.warning = Some((warning.clone(), Instant::now()));
            (object, warning)
        };
        tracing::warn!(service = format!("{}/{}", key.0, key.1), "{}", warning.message);
        let events = Events::new(self.client.clone(), "braid-controller", None);
        events.publish_on(object, EventKind::Warning, warning.reason, &warning.message).await;
    }

    fn measure(&self) {
        let (state, ServiceGauges { count, with_warnings, endpoints }) =
            (self.state.borrow(), &self.controller.metrics.services);
        let entries = || state.entries.values().filter(|entry| entry.service.is_some());
        let published = entries().flat_map(|entry| entry.slices.values()).map(|slice| slice.endpoints.len()).sum();
        let warned = entries().filter(|entry| entry.warning.is_some()).count();
        for (gauge, value) in [(count, entries().count()), (with_warnings, warned), (endpoints, published)] {
            gauge.set(i64::try_from(value).unwrap_or(i64::MAX));
        }
    }
}

impl Drop for Services<'_> {
    fn drop(&mut self) {
        self.state.take();
        self.measure();
    }
}
