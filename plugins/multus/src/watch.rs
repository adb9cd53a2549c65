//! Trimmed copies of this node's pods and of the NetworkAttachmentDefinitions, kept current by watches.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use braid_cluster::NetworkAttachmentDefinition;
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::runtime::watcher::{self, Event};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::catalog::{Definition, RESOURCE_NAME};
use crate::pod::{Pod, PodId, Wishes};
use crate::status::NETWORK_STATUS;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// A pod on the wire, of which nearly everything is skipped unread.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodObject {
    metadata: ObjectMeta,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    host_network: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<BTreeMap<String, String>>,
}

impl k8s_openapi::Resource for PodObject {
    const API_VERSION: &'static str = "v1";
    const GROUP: &'static str = "";
    const KIND: &'static str = "Pod";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "pods";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for PodObject {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl From<PodObject> for Pod {
    fn from(PodObject { metadata, spec, status }: PodObject) -> Self {
        let mut annotations = metadata.annotations.unwrap_or_default();
        let [namespace, name, uid] = [metadata.namespace, metadata.name, metadata.uid].map(Option::unwrap_or_default);
        let addresses: Vec<_> = status.addresses.iter().filter_map(|entry| entry.get("ip")?.parse().ok()).collect();
        // A pod is Pending, with a sandbox, while its init containers run.
        let has_sandbox = status.phase == "Running" || (status.phase == "Pending" && !addresses.is_empty());
        Self {
            id: PodId { namespace, name, uid },
            wishes: Wishes::new(&annotations),
            network_status: annotations.remove(NETWORK_STATUS).unwrap_or_default(),
            host_network: spec.host_network,
            addresses,
            started: has_sandbox && metadata.deletion_timestamp.is_none(),
        }
    }
}

impl From<NetworkAttachmentDefinition> for Definition {
    fn from(object: NetworkAttachmentDefinition) -> Self {
        let resource = object.annotations().get(RESOURCE_NAME).filter(|name| !name.is_empty()).cloned();
        Self { config: object.spec.config, resource }
    }
}

/// Objects by namespace and name. It is empty unless [`Mirror::follow`] runs.
pub(crate) struct Mirror<T>(Mutex<State<T>>);

struct State<T> {
    objects: HashMap<(String, String), Arc<T>>,
    /// False from a failure of the watch until it next delivers.
    current: bool,
}

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        Self(Mutex::new(State { objects: HashMap::new(), current: false }))
    }
}

impl<T> Mirror<T> {
    /// The object, unless the watch may have fallen behind.
    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        let state = self.state();
        state.objects.get(&(namespace.to_owned(), name.to_owned())).filter(|_| state.current).cloned()
    }

    /// Everything as last seen.
    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.state().objects.values().cloned().collect()
    }

    /// Watches for ever, and calls `changed` after each change.
    pub(crate) async fn follow<K>(&self, api: kube::Api<K>, config: watcher::Config, changed: impl Fn())
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Into<T> + 'static,
    {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        let mut events = watcher::watcher(api, config).boxed();
        let (mut listed, mut pause) = (HashMap::new(), FIRST_PAUSE);
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => drop(listed.insert(key(&object), Arc::new(object.into()))),
                Ok(event) => {
                    let mut state = self.state();
                    match event {
                        Event::Apply(object) => drop(state.objects.insert(key(&object), Arc::new(object.into()))),
                        Event::Delete(object) => drop(state.objects.remove(&key(&object))),
                        _ => state.objects = std::mem::take(&mut listed),
                    }
                    (state.current, pause) = (true, FIRST_PAUSE);
                    changed();
                }
                Err(error) => {
                    self.state().current = false;
                    tracing::warn!("cannot watch {}: {error}", K::plural(&()));
                    // The spread keeps all of a cluster's nodes from returning at the same instant.
                    tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
