//! The NetworkAttachmentDefinitions that this node uses.
//!
//! The daemon watches only the names and versions of the cluster's definitions. It reads one when it is first needed
//! and again when its version has changed, so one that no pod here uses costs no more than its name.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use braid_cluster::NetworkAttachmentDefinition;
use braid_cni::Result;
use kube::core::{NamespaceResourceScope, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};

use crate::catalog::{Definition, RESOURCE_NAME, RequestedBy};
use crate::watch::WatchCache;

const EVICT_UNUSED_AFTER: Duration = Duration::from_secs(300);
/// How often a network of the node's config is asked for while the watch is down.
const REFETCH_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct DefinitionCache {
    pub(crate) versions: WatchCache<DefinitionVersion>,
    entries: Mutex<HashMap<(String, String), CacheEntry>>,
}

/// What the API server last said of one name.
#[derive(Clone)]
struct CacheEntry {
    found: Option<(DefinitionVersion, Definition)>,
    fetched: Instant,
    used: Instant,
}

impl DefinitionCache {
    /// Calls `fetch` unless the watch shows the answer to be known.
    ///
    /// A network of the node's config is looked up every second, and by pods that must start while the API server is
    /// away. So for those the watch is also believed when it has no such name, and the last answer outlasts an outage.
    pub(crate) fn get(
        &self,
        namespace: &str,
        name: &str,
        requested_by: RequestedBy,
        fetch: impl FnOnce() -> Result<Option<NetworkAttachmentDefinition>>,
    ) -> Result<Option<Definition>> {
        let key = (namespace.to_owned(), name.to_owned());
        let last = self.entries().get_mut(&key).map(|entry| {
            entry.used = Instant::now();
            entry.clone()
        });
        let last_version = last.as_ref().and_then(|entry| Some(&entry.found.as_ref()?.0));
        let is_recent = last.as_ref().is_some_and(|entry| entry.fetched.elapsed() < REFETCH_AFTER);
        let for_node = requested_by == RequestedBy::NodeConfig;
        let is_known = match self.versions.look_up(namespace, name) {
            Some(Some(version)) => last_version == Some(&version),
            Some(None) if for_node => return Ok(self.insert(key, None)),
            // A pod's network may have been created a moment ago, with the pod.
            Some(None) => false,
            None => for_node && is_recent,
        };
        match last {
            Some(last) if is_known => Ok(last.found.map(|(_, definition)| definition)),
            Some(last) if for_node => Ok(self.insert(key, fetch().map_or(last.found, |found| found.map(trim)))),
            _ => Ok(self.insert(key, fetch()?.map(trim))),
        }
    }

    pub(crate) fn evict_unused(&self) {
        self.entries().retain(|_, entry| entry.used.elapsed() < EVICT_UNUSED_AFTER);
    }

    fn insert(&self, key: (String, String), found: Option<(DefinitionVersion, Definition)>) -> Option<Definition> {
        let now = Instant::now();
        self.entries().insert(key, CacheEntry { found: found.clone(), fetched: now, used: now });
        found.map(|(_, definition)| definition)
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<(String, String), CacheEntry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn trim(object: NetworkAttachmentDefinition) -> (DefinitionVersion, Definition) {
    let resource = object.annotations().get(RESOURCE_NAME).filter(|name| !name.is_empty()).cloned();
    (DefinitionVersion(object.metadata.resource_version), Definition { config: object.spec.config, resource })
}

/// A `resourceVersion`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct DefinitionVersion(Option<String>);

impl From<DefinitionMetadata> for DefinitionVersion {
    fn from(object: DefinitionMetadata) -> Self {
        Self(object.metadata.resource_version)
    }
}

/// The metadata of a NetworkAttachmentDefinition, which is all that the API server is asked to send.
#[derive(Debug, Clone, Deserialize)]
pub(crate) struct DefinitionMetadata {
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
