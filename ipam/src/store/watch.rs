//! Keeping the index current. Only metadata is watched, and only names and versions are kept.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;

use futures::StreamExt;
use kube::core::PartialObjectMeta;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch::Sender;

use super::{Index, Listing, Store};
use crate::marks;

impl Store {
    /// Watches for ever. `synced` counts the two kinds that have been listed.
    pub(crate) async fn watch(&self, synced: &Sender<u8>) {
        tokio::join!(self.watch_reservations(synced), self.watch_pools(synced));
    }

    async fn watch_reservations(&self, synced: &Sender<u8>) {
        let (mut listed, mut first) = (Index::default(), true);
        let api = Api::<PartialObjectMeta<braid_cluster::Reservation>>::namespaced(self.client(), self.namespace());
        follow(api, |event| match event {
            Event::Init => listed = Index::default(),
            Event::InitApply(object) => listed.note_reservation(&object.name_any(), true),
            Event::InitDone => {
                self.index().replace_reserved(std::mem::take(&mut listed));
                synced.send_modify(|count| *count += u8::from(std::mem::take(&mut first)));
            }
            Event::Apply(object) => {
                let mut index = self.index();
                index.note_reservation(&object.name_any(), true);
                if marks::annotation(&object.metadata, marks::MARKS).is_none() {
                    index.note_upstream_activity();
                }
            }
            Event::Delete(object) => self.index().note_reservation(&object.name_any(), false),
        })
        .await;
    }

    async fn watch_pools(&self, synced: &Sender<u8>) {
        let (mut pools, mut first) = (BTreeMap::new(), true);
        let api = Api::<PartialObjectMeta<braid_cluster::IpPool>>::namespaced(self.client(), self.namespace());
        follow(api, |event| {
            let (listing, mut newest) = (matches!(event, Event::Init | Event::InitApply(_)), None);
            match event {
                Event::Init => pools.clear(),
                Event::InitApply(pool) | Event::Apply(pool) => {
                    let version = pool.resource_version().unwrap_or_default();
                    newest = version.parse::<u64>().ok();
                    pools.insert(pool.name_any(), version);
                }
                Event::Delete(pool) => drop(pools.remove(&pool.name_any())),
                Event::InitDone => {
                    // After a restore of etcd, versions start again from lower down.
                    self.0.pools_seen.send_replace(0);
                    synced.send_modify(|count| *count += u8::from(std::mem::take(&mut first)));
                }
            }
            if !listing {
                self.index().listing = Some(Listing(Arc::new(pools.clone())));
                if let Some(version) = newest {
                    self.0.pools_seen.send_replace(version);
                }
            }
        })
        .await;
    }
}

/// Hands over the events of a watch for ever, starting it again whenever it fails.
pub(crate) async fn follow<K>(api: Api<K>, mut visit: impl FnMut(Event<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = pin!(watcher::watcher(api, watcher::Config::default()).default_backoff());
    let mut failing = false;
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => {
                failing &= matches!(event, Event::Init);
                visit(event);
            }
            Err(error) if !std::mem::replace(&mut failing, true) => {
                tracing::warn!("the watch on {} failed and will start again: {error}", K::plural(&()));
            }
            Err(_) => {}
        }
    }
}
