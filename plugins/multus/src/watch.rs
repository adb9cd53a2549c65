//! In-memory copies of the API server's objects, kept current by a watch.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use braid_cluster::Change;
use kube::runtime::watcher;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;

type Objects<T> = HashMap<(String, String), Arc<T>>;

/// Objects by namespace and name. It is empty unless [`WatchCache::watch`] runs.
pub(crate) struct WatchCache<T>(Mutex<State<T>>);

struct State<T> {
    objects: Objects<T>,
    /// What will replace `objects` once the listing is complete. Until then, they may be out of date.
    listing: Option<Objects<T>>,
}

impl<T> Default for WatchCache<T> {
    fn default() -> Self {
        Self(Mutex::new(State { objects: HashMap::new(), listing: Some(HashMap::new()) }))
    }
}

impl<T> WatchCache<T> {
    /// The object, unless the watch may have fallen behind.
    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        let state = self.state();
        state.objects.get(&(namespace.to_owned(), name.to_owned())).filter(|_| state.listing.is_none()).cloned()
    }

    /// Every object as it was last known, even while the watch is down.
    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.state().objects.values().cloned().collect()
    }

    /// Watches for ever, and calls `changed` after each change that readers can see.
    pub(crate) async fn watch<K>(&self, api: kube::Api<K>, config: watcher::Config, changed: impl Fn())
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Into<T> + 'static,
    {
        let on_change = |change| {
            if self.apply(change) {
                changed();
            }
        };
        braid_cluster::watch(api, config, on_change).await;
    }

    /// Says whether the objects are now current.
    fn apply<K: Resource + Into<T>>(&self, change: Change<K>) -> bool {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        let State { objects, listing } = &mut *self.state();
        match change {
            Change::Reset => *listing = Some(HashMap::new()),
            Change::Applied(object) => {
                listing.as_mut().unwrap_or(objects).insert(key(&object), Arc::new(object.into()));
            }
            Change::Listed => *objects = listing.take().unwrap_or_default(),
            Change::Deleted(object) => drop(objects.remove(&key(&object))),
        }
        listing.is_none()
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use braid_cluster::Pod;
    use serde_json::json;

    use super::*;

    #[test]
    fn after_a_failure_the_old_objects_stay_but_are_not_trusted_until_a_whole_listing_replaces_them() {
        let pod = |name| serde_json::from_value::<Pod>(json!({"metadata": {"namespace": "ns", "name": name}})).unwrap();
        let cache = WatchCache::<Pod>::default();
        let names = || cache.all().iter().map(|pod| pod.name().to_owned()).collect::<Vec<_>>();
        let changes = [Change::Applied(pod("old")), Change::Listed, Change::Reset, Change::Applied(pod("new"))];
        assert_eq!(changes.map(|change| cache.apply(change)), [false, true, false, false]);
        assert_eq!(names(), ["old"]);
        assert!(cache.get("ns", "old").is_none());

        cache.apply(Change::<Pod>::Listed);
        assert_eq!(names(), ["new"]);
        assert!(cache.get("ns", "new").is_some());
        cache.apply(Change::Deleted(pod("new")));
        assert!(cache.get("ns", "new").is_none());
    }
}
