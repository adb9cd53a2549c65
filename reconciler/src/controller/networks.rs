//! The NetworkAttachmentDefinitions, as Services and admission need them. Each is kept as text, which takes a tenth of
//! the room of its parsed form.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use braid_cluster::{Change, NetworkAttachmentDefinition};
use kube::runtime::watcher::Config;
use kube::{Api, Client};
use tokio::sync::Notify;

use super::key::{Key, key_of};
use crate::lint::{Definition, collisions};

/// Each may have a megabyte of text.
const PAGE_SIZE: u32 = 10;

#[derive(Default)]
pub(super) struct Networks {
    /// `None` until the first listing. While the watch is broken, they stay as they were.
    stored: Mutex<Option<BTreeMap<Key, Arc<StoredNetwork>>>>,
    wanted: Notify,
    /// For the Services' loop.
    pub(super) changed: Notify,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct StoredNetwork {
    pub(super) config: String,
    resource: Option<String>,
    /// The first and the last address of each of its ranges.
    bounds: Vec<(IpAddr, IpAddr)>,
}

impl StoredNetwork {
    pub(super) fn new(object: NetworkAttachmentDefinition) -> Self {
        let definition = Definition::from_object(object);
        Self { bounds: collisions::bounds(&definition), config: definition.config, resource: definition.resource }
    }

    pub(super) fn parse(&self, (namespace, name): Key) -> Definition {
        Definition { resource: self.resource.clone(), ..Definition::new(namespace, name, self.config.clone()) }
    }
}

impl Networks {
    /// Follows them for ever, from the first call of [`Self::start`].
    pub(super) async fn watch(&self, client: Client) {
        self.wanted.notified().await;
        let mut listing = None;
        let api = Api::<NetworkAttachmentDefinition>::all(client);
        braid_cluster::watch(api, Config::default().page_size(PAGE_SIZE), |change| {
            let mut stored = self.stored();
            match change {
                Change::Reset => listing = Some(BTreeMap::new()),
                Change::Listed => *stored = listing.take(),
                Change::Applied(object) => {
                    if let Some(all) = listing.as_mut().or(stored.as_mut()) {
                        all.insert(key_of(&object.metadata), Arc::new(StoredNetwork::new(object)));
                    }
                }
                Change::Deleted(object) => _ = stored.as_mut().map(|all| all.remove(&key_of(&object.metadata))),
            }
            if listing.is_none() {
                self.changed.notify_one();
            }
        })
        .await;
    }

    pub(super) fn start(&self) {
        self.wanted.notify_one();
    }

    pub(super) fn is_listed(&self) -> bool {
        self.stored().is_some()
    }

    pub(super) fn get(&self, key: &Key) -> Option<Arc<StoredNetwork>> {
        self.stored().as_ref()?.get(key).cloned()
    }

    pub(super) fn names_in(&self, namespace: &str) -> Vec<String> {
        let stored = self.stored();
        let keys = stored.iter().flat_map(|all| all.range((namespace.to_owned(), String::new())..)).map(|(key, _)| key);
        keys.take_while(|key| key.0 == namespace).map(|key| key.1.clone()).collect()
    }

    /// Those whose ranges may have an address in common with `definition`'s.
    pub(super) fn overlapping(&self, definition: &Definition) -> Vec<(Key, Arc<StoredNetwork>)> {
        let own = collisions::bounds(definition);
        let overlaps = |(first, last): &(IpAddr, IpAddr)| own.iter().any(|ours| ours.0 <= *last && *first <= ours.1);
        let stored = self.stored();
        let found = stored.iter().flatten().filter(|(_, network)| network.bounds.iter().any(overlaps));
        found.map(|(key, network)| (key.clone(), Arc::clone(network))).collect()
    }

    fn stored(&self) -> MutexGuard<'_, Option<BTreeMap<Key, Arc<StoredNetwork>>>> {
        self.stored.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
