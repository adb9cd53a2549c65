//! The NetworkAttachmentDefinitions that this node uses.
//!
//! The daemon reads a definition when it is first needed, and again when a watch has shown it to change. It never lists
//! them, so those that no pod here uses cost neither memory nor time.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use braid_cluster::{Change, NetworkAttachmentDefinition};
use braid_cni::Result;
use kube::core::{NamespaceResourceScope, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};

use crate::catalog::{Definition, RESOURCE_NAME, RequestedBy};

const EVICT_UNUSED_AFTER: Duration = Duration::from_secs(300);
/// How often a network of the node's config is asked for while the watch is down.
const REFETCH_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct DefinitionCache(Mutex<State>);

#[derive(Default)]
struct State {
    /// The watch reports every change since then. `None` while it is down.
    watched_since: Option<Instant>,
    entries: HashMap<(String, String), Entry>,
}

/// A name that was asked for. It is there before the first request, so that no change can slip in unseen.
struct Entry {
    answer: Option<Answer>,
    /// What the present watch has last said of the name, if anything.
    reported: Option<Revision>,
    last_request: Instant,
    last_use: Instant,
}

/// What the API server said to a request.
#[derive(Clone)]
struct Answer {
    definition: Option<Definition>,
    revision: Revision,
    requested: Instant,
}

#[derive(Clone, PartialEq, Eq)]
enum Revision {
    Absent,
    ResourceVersion(Option<String>),
}

impl DefinitionCache {
    /// Calls `fetch` unless the watch shows the answer to be known.
    ///
    /// A network of the node's config is looked up every second, and by pods that must start while the API server is
    /// away. So for those an absence is remembered too, and the last answer outlasts an outage.
    pub(crate) fn get(
        &self,
        namespace: &str,
        name: &str,
        requested_by: RequestedBy,
        fetch: impl FnOnce() -> Result<Option<NetworkAttachmentDefinition>>,
    ) -> Result<Option<Definition>> {
        let (key, for_node) = ((namespace.to_owned(), name.to_owned()), requested_by == RequestedBy::NodeConfig);
        let (now, last) = {
            let State { watched_since, entries } = &mut *self.state();
            let now = Instant::now();
            let unasked = Entry { answer: None, reported: None, last_request: now, last_use: now };
            let entry = entries.entry(key.clone()).or_insert(unasked);
            entry.last_use = now;
            if let Some(answer) = entry.usable_answer(*watched_since, for_node) {
                return Ok(answer.definition.clone());
            }
            entry.last_request = now;
            (now, entry.answer.clone().filter(|_| for_node))
        };
        let answer = match fetch() {
            Ok(found) => Answer::new(found, now),
            Err(error) => return last.map(|last| last.definition).ok_or(error),
        };
        self.state().entries.entry(key).and_modify(|entry| entry.answer = Some(answer.clone()));
        Ok(answer.definition)
    }

    /// Watches for ever.
    pub(crate) async fn watch(&self, client: kube::Client) {
        braid_cluster::watch_changes(kube::Api::all(client), |change| self.apply(change)).await;
    }

    pub(crate) fn evict_unused(&self) {
        self.state().entries.retain(|_, entry| entry.last_use.elapsed() < EVICT_UNUSED_AFTER);
    }

    fn apply(&self, change: Change<DefinitionMetadata>) {
        let State { watched_since, entries } = &mut *self.state();
        let (object, revision) = match change {
            Change::Reset => {
                *watched_since = None;
                return entries.values_mut().for_each(|entry| entry.reported = None);
            }
            Change::Listed => return *watched_since = Some(Instant::now()),
            Change::Applied(object) => {
                let revision = Revision::ResourceVersion(object.resource_version());
                (object, revision)
            }
            Change::Deleted(object) => (object, Revision::Absent),
        };
        let key = (object.namespace().unwrap_or_default(), object.name_any());
        entries.entry(key).and_modify(|entry| entry.reported = Some(revision));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    fn usable_answer(&self, watched_since: Option<Instant>, for_node: bool) -> Option<&Answer> {
        // A pod's network may have been created a moment ago, with the pod.
        let answer = self.answer.as_ref().filter(|answer| for_node || answer.definition.is_some())?;
        let is_usable = match (watched_since, &self.reported) {
            (None, _) => for_node && self.last_request.elapsed() < REFETCH_AFTER,
            (Some(since), reported) => {
                answer.requested > since && reported.as_ref().is_none_or(|reported| *reported == answer.revision)
            }
        };
        is_usable.then_some(answer)
    }
}

impl Answer {
    fn new(found: Option<NetworkAttachmentDefinition>, requested: Instant) -> Self {
        let Some(object) = found else { return Self { definition: None, revision: Revision::Absent, requested } };
        let resource = object.annotations().get(RESOURCE_NAME).filter(|name| !name.is_empty()).cloned();
        Self {
            revision: Revision::ResourceVersion(object.metadata.resource_version),
            definition: Some(Definition { config: object.spec.config, resource }),
            requested,
        }
    }
}

/// The metadata of a NetworkAttachmentDefinition, which is all that the API server is asked to send.
#[derive(Debug, Clone, Deserialize)]
struct DefinitionMetadata {
    #[serde(deserialize_with = "name_and_version")]
    metadata: ObjectMeta,
}

/// Skips labels, annotations and managed fields, which an object's author can make costly to parse.
fn name_and_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Trimmed {
        namespace: Option<String>,
        name: Option<String>,
        resource_version: Option<String>,
    }
    let Trimmed { namespace, name, resource_version } = Trimmed::deserialize(deserializer)?;
    Ok(ObjectMeta { namespace, name, resource_version, ..ObjectMeta::default() })
}

impl Resource for DefinitionMetadata {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        NetworkAttachmentDefinition::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        NetworkAttachmentDefinition::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        NetworkAttachmentDefinition::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        NetworkAttachmentDefinition::plural(&())
    }

    fn metadata_api() -> bool {
        true
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use braid_cni::Error;
    use serde::de::DeserializeOwned;
    use serde_json::json;

    use super::*;
    use crate::catalog::RequestedBy::{NodeConfig, Pod};

    /// Its config is its version.
    fn object<T: DeserializeOwned>(name: &str, version: &str) -> T {
        let metadata = json!({"namespace": "ns", "name": name, "resourceVersion": version});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"config": version}})).unwrap()
    }

    fn watched() -> DefinitionCache {
        let cache = DefinitionCache::default();
        cache.apply(Change::Listed);
        cache
    }

    /// The version that a look-up gives while the API server has `stored`. An empty one is an absent network.
    fn look_up(cache: &DefinitionCache, by: RequestedBy, stored: &str) -> String {
        let found = cache.get("ns", "lan", by, || Ok((!stored.is_empty()).then(|| object("lan", stored))));
        found.unwrap().map(|found| found.config).unwrap_or_default()
    }

    #[test]
    fn a_definition_is_read_again_only_when_the_watch_reports_another_version_of_it() {
        let cache = watched();
        assert_eq!(look_up(&cache, Pod, "1"), "1");
        cache.apply(Change::Applied(object("other", "2")));
        cache.apply(Change::Applied(object("lan", "1")));
        assert_eq!((look_up(&cache, Pod, "3"), cache.state().entries.len()), ("1".into(), 1));
        cache.apply(Change::Applied(object("lan", "3")));
        assert_eq!(look_up(&cache, Pod, "3"), "3");
        cache.apply(Change::Deleted(object("lan", "3")));
        assert_eq!(look_up(&cache, Pod, ""), "");
    }

    #[test]
    fn an_answer_is_not_kept_if_it_was_overtaken_by_a_change_or_by_a_new_watch() {
        for changes in [vec![Change::Applied(object("lan", "2"))], vec![Change::Reset, Change::Listed]] {
            let cache = watched();
            let fetch = || {
                changes.into_iter().for_each(|change| cache.apply(change));
                Ok(Some(object("lan", "1")))
            };
            cache.get("ns", "lan", Pod, fetch).unwrap();
            assert_eq!(look_up(&cache, Pod, "2"), "2");
        }
    }

    #[test]
    fn only_the_nodes_config_goes_by_an_absence_or_by_an_answer_from_before_an_outage() {
        let cache = watched();
        assert_eq!([look_up(&cache, NodeConfig, ""), look_up(&cache, NodeConfig, "1")], ["", ""]);
        assert_eq!(look_up(&cache, Pod, "1"), "1");
        cache.apply(Change::Reset);
        assert_eq!([look_up(&cache, NodeConfig, "2"), look_up(&cache, Pod, "2")], ["1", "2"]);
        cache.apply(Change::Listed);
        let failing = |by| cache.get("ns", "lan", by, || Err(Error::other("down")));
        assert_eq!(failing(NodeConfig).unwrap().unwrap().config, "2");
        assert!(failing(Pod).is_err());
        assert_eq!(look_up(&cache, NodeConfig, "3"), "3");
    }
}
