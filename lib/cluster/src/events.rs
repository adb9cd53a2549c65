//! Events on pods and other objects.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::PostParams;
use kube::{Api, Client};

const TIMEOUT: Duration = Duration::from_secs(5);

/// The pod that an event is about. `kubectl describe` shows the event only if the UID is right.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// An event's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Normal,
    Warning,
}

/// Publishes one component's events. It needs only `create` on core events.
#[derive(Clone)]
pub struct Events {
    client: Client,
    source: EventSource,
}

impl Events {
    /// Events from `component`, running on `node` if it belongs to one.
    pub fn new(client: Client, component: &str, node: Option<&str>) -> Self {
        Self { client, source: EventSource { component: Some(component.to_owned()), host: node.map(str::to_owned) } }
    }

    /// Publishes an event. A failure is only logged: no operation should fail for want of its event.
    pub async fn publish(&self, pod: &PodRef, kind: EventKind, reason: &str, message: &str) {
        let object = ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            namespace: Some(pod.namespace.clone()),
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()).filter(|uid| !uid.is_empty()),
            ..ObjectReference::default()
        };
        self.publish_on(object, kind, reason, message).await;
    }

    /// Like [`Self::publish`], for an object of any kind that has a namespace.
    pub async fn publish_on(&self, object: ObjectReference, kind: EventKind, reason: &str, message: &str) {
        let [object_kind, namespace, object_name] =
            [&object.kind, &object.namespace, &object.name].map(|part| part.as_deref().unwrap_or_default());
        let now = Time(jiff::Timestamp::now());
        // Names hold 253 characters, and the suffix is what makes this one unique.
        let stem: String = object_name.chars().take(230).collect();
        let name = format!("{}.{:x}", stem.trim_end_matches(['.', '-']), now.0.as_nanosecond());
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: object.clone(),
            type_: Some(if kind == EventKind::Normal { "Normal" } else { "Warning" }.to_owned()),
            reason: Some(reason.to_owned()),
            message: Some(message.to_owned()),
            source: Some(self.source.clone()),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..Event::default()
        };
        let events = Api::<Event>::namespaced(self.client.clone(), namespace);
        let action = format!("record event {reason} on {} {namespace}/{object_name}", object_kind.to_lowercase());
        if let Err(error) = crate::request(action, TIMEOUT, events.create(&PostParams::default(), &event)).await {
            tracing::warn!("{error}");
        }
    }
}
