//! What the watches have told, and which Services are due for a sync because of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::Change;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use kube::core::SelectorExt;
use tokio::time::Instant;

use super::Flags;
use super::endpoints::{Inputs, Warning};
use super::nodes::{Node, Nodes};
use super::pod::{Backend, Pod};
use super::ranges::Ranges;
use super::service::{Request, Service};
use super::slices::{self, Endpoints, SERVICE_NAME, Write};
use crate::controller::key::{Key, key_of};
use crate::controller::networks::{Networks, StoredNetwork};

/// A slice's name and generation. One that was deleted has none.
pub(super) type SliceVersion = (String, Option<i64>);

#[derive(Default)]
pub(super) struct State {
    /// Each Service that has one of the annotations, or slices of ours.
    pub(super) entries: BTreeMap<Key, Entry>,
    /// By namespace, for those that are watched.
    pub(super) pods: HashMap<String, Pods>,
    nodes: Nodes,
    services_are_listed: bool,
    slices_are_listed: bool,
    nodes_are_listed: bool,
}

#[derive(Default)]
pub(super) struct Pods {
    by_name: BTreeMap<String, Backend>,
    are_listed: bool,
}

#[derive(Default)]
pub(super) struct Entry {
    /// `None` once it is gone, or has lost its annotations.
    pub(super) service: Option<(Service, Result<Request, String>)>,
    pub(super) slices: BTreeMap<String, EndpointSlice>,
    /// What the last sync took for its network.
    network: Option<Arc<StoredNetwork>>,
    pub(super) due: Option<Instant>,
    /// No sync starts before then.
    pub(super) resting_until: Option<Instant>,
    /// While a sync runs: the changes to its slices since it began.
    pub(super) running: Option<Vec<SliceVersion>>,
    /// Syncs that have failed in a row.
    pub(super) failures: u32,
    /// The last event, and when it was published.
    pub(super) warning: Option<(Warning, Instant)>,
}

impl Entry {
    fn request(&self) -> Option<&Request> {
        self.service.as_ref()?.1.as_ref().ok()
    }

    pub(super) fn schedule_after(&mut self, pause: Duration) {
        let due = Instant::now() + pause;
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    pub(super) fn schedule(&mut self) {
        self.schedule_after(Duration::ZERO);
    }
}

impl State {
    pub(super) fn note_service(&mut self, change: Change<Service>, flags: &Flags) {
        match change {
            Change::Reset => {
                self.services_are_listed = false;
                self.entries.values_mut().for_each(|entry| entry.service = None);
            }
            Change::Listed => {
                self.services_are_listed = true;
                self.schedule_all();
            }
            Change::Applied(mut service) if service.is_annotated() => {
                let (entry, request) =
                    (self.entries.entry(key_of(&service.metadata)).or_default(), service.request(flags));
                (service.metadata.annotations, service.metadata.managed_fields) = (None, None);
                entry.service = Some((service, request));
                entry.schedule();
            }
            Change::Applied(service) | Change::Deleted(service) => {
                if let Some(entry) = self.entries.get_mut(&key_of(&service.metadata)) {
                    (entry.service, entry.warning) = (None, None);
                    entry.schedule();
                }
            }
        }
    }

    pub(super) fn note_slice(&mut self, change: Change<EndpointSlice>) {
        let (mut slice, exists) = match change {
            Change::Reset => {
                self.slices_are_listed = false;
                return self.entries.values_mut().for_each(|entry| entry.slices.clear());
            }
            Change::Listed => {
                self.slices_are_listed = true;
                return self.schedule_all();
            }
            Change::Applied(slice) => (slice, true),
            Change::Deleted(slice) => (slice, false),
        };
        let (namespace, name) = key_of(&slice.metadata);
        let service = slice.labels().get(SERVICE_NAME).cloned().unwrap_or_default();
        // Someone may have changed the label.
        if self.slices_are_listed {
            for (_, other) in self.entries_in(&namespace).filter(|(key, _)| key.1 != service) {
                if other.slices.remove(&name).is_some() {
                    other.schedule();
                }
            }
        }
        let entry = self.entries.entry((namespace, service)).or_default();
        match &mut entry.running {
            Some(changes) => changes.push((name.clone(), slice.metadata.generation.filter(|_| exists))),
            None => entry.schedule(),
        }
        slice.metadata.managed_fields = None;
        drop(if exists { entry.slices.insert(name, slice) } else { entry.slices.remove(&name) });
    }

    pub(super) fn note_pod(&mut self, namespace: &str, change: Change<Pod>) {
        let Some(pods) = self.pods.get_mut(namespace) else { return };
        let (name, new) = match change {
            Change::Reset => return *pods = Pods::default(),
            Change::Listed => {
                pods.are_listed = true;
                return self.entries_in(namespace).for_each(|(_, entry)| entry.schedule());
            }
            Change::Applied(pod) => (pod.name_any(), pod.backend),
            Change::Deleted(pod) => (pod.name_any(), None),
        };
        let old = match &new {
            Some(backend) => pods.by_name.insert(name, backend.clone()),
            None => pods.by_name.remove(&name),
        };
        if old == new || !pods.are_listed {
            return;
        }
        for (_, entry) in self.entries_in(namespace) {
            let selects = |pod: &Backend| entry.request().is_some_and(|request| request.selector.matches(&pod.labels));
            if old.iter().chain(&new).any(selects) {
                entry.schedule();
            }
        }
    }

    /// While the watch is broken, the nodes stay as they were.
    pub(super) fn note_node(&mut self, change: Change<Node>) {
        match change {
            Change::Reset => {}
            Change::Listed => self.nodes_are_listed = true,
            Change::Applied(node) => {
                // Until the first listing is complete, every Service is still due.
                if self.nodes.insert(&node) && self.nodes_are_listed {
                    self.schedule_all();
                }
            }
            Change::Deleted(node) => self.nodes.remove(&node),
        }
    }

    pub(super) fn note_networks(&mut self, networks: &Networks) {
        for entry in self.entries.values_mut() {
            if entry.request().is_some_and(|request| networks.get(&request.network) != entry.network) {
                entry.schedule();
            }
        }
    }

    /// The namespaces whose pods are needed, once that is known.
    pub(super) fn namespaces(&self) -> Option<BTreeSet<String>> {
        let requests = self.entries.iter().filter(|(_, entry)| entry.request().is_some());
        self.services_are_listed.then(|| requests.map(|(key, _)| key.0.clone()).collect())
    }

    /// The Service to sync next, and when. One whose inputs are being listed must wait, or it would lose endpoints.
    pub(super) fn next_due(&self, networks: &Networks) -> Option<(Instant, Key)> {
        let shared_are_listed = self.nodes_are_listed && networks.is_listed();
        let has_inputs = |namespace| shared_are_listed && self.pods.get(namespace).is_some_and(|pods| pods.are_listed);
        let due = self.entries.iter().filter_map(|(key, entry)| {
            let due = entry.due?.max(entry.resting_until.or(entry.due)?);
            (entry.running.is_none() && (entry.request().is_none() || has_inputs(&key.0))).then_some((due, key))
        });
        due.min().filter(|_| self.services_are_listed && self.slices_are_listed).map(|(due, key)| (due, key.clone()))
    }

    /// Begins the sync of what [`Self::next_due`] gave.
    pub(super) fn begin_sync(&mut self, key: &Key, networks: &Networks) -> (Vec<Write>, Option<Warning>) {
        let entry = self.entries.entry(key.clone()).or_default();
        (entry.due, entry.running) = (None, Some(Vec::new()));
        entry.network = entry.request().and_then(|request| networks.get(&request.network));
        let (service, request) = match &entry.service {
            None => return (entry.slices.keys().cloned().map(Write::Delete).collect(), None),
            // The garbage collector is at work on its slices.
            Some((service, _)) if service.metadata.deletion_timestamp.is_some() => return (Vec::new(), None),
            Some(both) => both,
        };
        let (endpoints, warning) = match (request, self.pods.get(&key.0)) {
            (Ok(request), Some(pods)) => {
                let ranges = entry.network.as_ref().map(|network| Ranges::of(&request.network.1, &network.config));
                let (pods, nodes, slices) = (&pods.by_name, &self.nodes, &entry.slices);
                Inputs { service, request, ranges, pods, nodes, slices }.endpoints()
            }
            (Ok(_), None) => return (Vec::new(), None),
            (Err(cause), _) => {
                (Endpoints::new(), Some(Warning { reason: "InvalidServiceNetwork", message: cause.clone() }))
            }
        };
        (slices::plan(service, &entry.slices, endpoints), warning)
    }

    fn entries_in(&mut self, namespace: &str) -> impl Iterator<Item = (&Key, &mut Entry)> {
        let from = (namespace.to_owned(), String::new());
        self.entries.range_mut(from..).take_while(move |(key, _)| key.0 == namespace)
    }

    fn schedule_all(&mut self) {
        self.entries.values_mut().for_each(Entry::schedule);
    }
}
