//! The API server as the engine sees it: blocking calls, for threads beside a running tokio runtime.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use braid_cluster::{
    ApiError, ConnectError, EventKind, Events, Failure, NETWORK_STATUS, NetworkAttachmentDefinition, Pager, Pod,
    PodRef, ServiceCIDR, request_until,
};
use braid_cni::{Code, Error, Result};
use braid_host::root::HostRoot;
use http::header::{ACCEPT, HeaderValue};
use ipnet::IpNet;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::{Client, Resource};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use crate::catalog::{Definition, RequestedBy};
use crate::cluster_routes::ranges::ServiceRangeCache;
use crate::deadline::Deadline;
use crate::definitions::DefinitionCache;
use crate::device::KubeletDevices;
use crate::pod::{NetworkAnnotations, PodId};
use crate::watch::WatchCache;

const EVENT_QUEUE: usize = 4096;
/// The kubelet retries a failed call every few seconds, and each would otherwise draw the same Warning.
const REPEAT_AFTER: Duration = Duration::from_secs(300);
/// An ADD queues its events just before it answers, and the answer should go out first.
const EVENT_DELAY: Duration = Duration::from_millis(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// For one try that gets no answer. Waits that the server asks for are limited only by the call's deadline.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
/// For a server that is restarting.
const RETRY_FOR: Duration = Duration::from_millis(2500);
const OPTIONAL_TIMEOUT: Duration = Duration::from_secs(3);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// How much a request matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Importance {
    /// The call fails without it, so a slow or restarting server is waited for, but not past the call's deadline.
    Required(Deadline),
    /// It gets one short try.
    Optional,
}

enum EventQueueItem {
    Event(PodRef, EventKind, &'static str, String),
    Flush(oneshot::Sender<()>),
}

pub(crate) struct Api {
    runtime: Handle,
    client: Result<Client>,
    events: mpsc::Sender<EventQueueItem>,
    pub(crate) pods: WatchCache<Pod>,
    pub(crate) definitions: DefinitionCache,
    pub(crate) service_ranges: ServiceRangeCache,
}

/// Why network-status was not written.
pub(crate) enum StatusWriteError {
    /// The pod is gone, or another has its name.
    NoSuchPod,
    Failed(Error),
}

impl Api {
    pub(crate) fn is_in_pod() -> bool {
        ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"].iter().all(|name| std::env::var_os(name).is_some())
    }

    /// Must be called on the runtime.
    pub(crate) fn new(client: Result<Client, ConnectError>, node: Option<&str>) -> Self {
        let (events, queue) = mpsc::channel(EVENT_QUEUE);
        if let Ok(client) = &client {
            // Thin mode, which names no node, answers only once its events are out.
            let delay = node.map(|_| EVENT_DELAY);
            tokio::spawn(publish_events(Events::new(client.clone(), "multus", node), queue, delay));
        }
        let client = client.map_err(|error| Error::new(Code::TRY_AGAIN, error));
        Self {
            runtime: Handle::current(),
            client,
            events,
            pods: WatchCache::default(),
            definitions: DefinitionCache::default(),
            service_ranges: ServiceRangeCache::default(),
        }
    }

    /// The pod that has the name of `id`. The watch's copy serves if it agrees with all that the runtime said.
    pub(crate) fn pod(
        &self,
        id: &PodId,
        from_runtime: Option<&NetworkAnnotations>,
        importance: Importance,
    ) -> Result<Option<Pod>> {
        let agrees = |pod: &Pod| {
            !id.uid.is_empty()
                && id.matches(pod)
                && from_runtime.is_none_or(|from_runtime| *from_runtime == NetworkAnnotations::of_pod(pod))
        };
        match self.pods.get(&id.namespace, &id.name).filter(|pod| agrees(pod)) {
            Some(pod) => Ok(Some(Pod::clone(&pod))),
            None => self.fresh_pod(id, importance),
        }
    }

    pub(crate) fn fresh_pod(&self, id: &PodId, importance: Importance) -> Result<Option<Pod>> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone()?, &id.namespace);
        self.request_with_retries(&format!("get pod {id}"), importance, || pods.get_opt(&id.name)).map_err(cni_error)
    }

    pub(crate) fn definition(
        &self,
        namespace: &str,
        name: &str,
        by: RequestedBy,
        importance: Importance,
    ) -> Result<Option<Definition>> {
        self.definitions.get(namespace, name, by, || {
            let networks = kube::Api::<NetworkAttachmentDefinition>::namespaced(self.client.clone()?, namespace);
            self.request_with_retries(&format!("get network {namespace}/{name}"), importance, || networks.get_opt(name))
                .map_err(cni_error)
        })
    }

    /// The ranges of the ServiceCIDR objects. There are none before Kubernetes 1.33, or for a role that may not list them.
    pub(crate) fn service_ranges(&self, importance: Importance) -> Result<Vec<IpNet>> {
        self.service_ranges.get(|| {
            // A listing of any age comes from the API server's cache.
            let (objects, any_age) =
                (kube::Api::<ServiceCIDR>::all(self.client.clone()?), ListParams::default().match_any());
            match self.request_with_retries("list ServiceCIDRs", importance, || objects.list(&any_age)) {
                Err(error) if matches!(error.failure, Failure::NotFound | Failure::Forbidden) => Ok(Vec::new()),
                listed => listed.map(|list| list.items).map_err(cni_error),
            }
        })
    }

    /// Replaces a pod's network-status, provided that it still has the UID of `id`.
    pub(crate) fn write_status(&self, id: &PodId, text: &str, importance: Importance) -> Result<(), StatusWriteError> {
        let client = self.client.clone().map_err(StatusWriteError::Failed)?;
        let pods = kube::core::Request::new(Pod::url_path(&(), Some(&id.namespace)));
        let action = format!("write the network-status of pod {id}");
        // A UID cannot be changed, which makes it a precondition. The server applies this kind of patch the quickest.
        let patch = Patch::Strategic(json!({"metadata": {"uid": id.uid, "annotations": {NETWORK_STATUS: text}}}));
        let patched = self.request_with_retries(&action, importance, || async {
            let built = pods.patch_subresource("status", &id.name, &PatchParams::default(), &patch);
            let mut request = built.map_err(kube::Error::BuildRequest)?;
            request.headers_mut().insert(ACCEPT, HeaderValue::from_static(METADATA_ONLY));
            client.request_text(request).await.map(drop)
        });
        let written = match patched {
            // Upstream's role, which is back in force during a rollback, allows only `update`.
            Err(error) if error.failure == Failure::Forbidden => {
                self.request_with_retries(&action, importance, || replace_status(&client, &pods, id, text))
            }
            other => other,
        };
        written.map_err(|error| match error.failure {
            Failure::NotFound => StatusWriteError::NoSuchPod,
            Failure::Invalid | Failure::Conflict if self.is_replaced(id) => StatusWriteError::NoSuchPod,
            _ => StatusWriteError::Failed(cni_error(error)),
        })
    }

    /// Sets or removes one of a pod's annotations, with one short try. A pod that is gone needs neither.
    pub(crate) fn annotate(&self, id: &PodId, key: &str, value: Option<&str>) -> Result<()> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone()?, &id.namespace);
        let patch = Patch::Merge(json!({"metadata": {"uid": id.uid, "annotations": {key: value}}}));
        let (action, params) = (format!("write the annotation {key} of pod {id}"), PatchParams::default());
        match self.request_with_retries(&action, Importance::Optional, || pods.patch_status(&id.name, &params, &patch))
        {
            Err(error) if error.failure != Failure::NotFound => Err(cni_error(error)),
            _ => Ok(()),
        }
    }

    /// Queues an event. No call waits for its events, or fails for want of them.
    pub(crate) fn event(&self, pod: &PodId, kind: EventKind, reason: &'static str, message: String) {
        let PodId { namespace, name, uid } = pod.clone();
        if self.events.try_send(EventQueueItem::Event(PodRef { namespace, name, uid }, kind, reason, message)).is_err()
        {
            tracing::debug!("event {reason} was dropped");
        }
    }

    /// Gives the queued events a moment to go out before the process ends.
    pub(crate) async fn flush_events(&self) {
        let (done, flushed) = oneshot::channel();
        if self.events.try_send(EventQueueItem::Flush(done)).is_ok() {
            let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushed).await; // events are best effort
        }
    }

    pub(crate) fn kubelet_devices(&self, host: &HostRoot, pod: &PodId, deadline: Deadline) -> Result<KubeletDevices> {
        self.runtime.block_on(crate::kubelet::devices(host, pod, deadline))
    }

    /// Reads trimmed objects, of which none is cached. After a passing failure, `reads` starts again.
    pub(crate) fn read<T>(
        &self,
        action: &str,
        deadline: Deadline,
        mut reads: impl AsyncFnMut(&Pager) -> Result<T, ApiError>,
    ) -> Result<T> {
        let client = self.client.clone()?;
        let attempt = |deadline: Instant| {
            let time_left = deadline.saturating_duration_since(Instant::now());
            let pager = Pager::new(client.clone(), time_left.min(RESPONSE_TIMEOUT));
            let answer = self.runtime.block_on(async { tokio::time::timeout(time_left, reads(&pager)).await });
            answer.unwrap_or_else(|_| Err(ApiError::unanswered(action, time_left)))
        };
        with_retries(Importance::Required(deadline), attempt).map_err(cni_error)
    }

    fn is_replaced(&self, id: &PodId) -> bool {
        self.fresh_pod(id, Importance::Optional).is_ok_and(|found| found.is_none_or(|pod| pod.uid() != id.uid))
    }

    fn request_with_retries<T, F>(
        &self,
        action: &str,
        importance: Importance,
        call: impl Fn() -> F,
    ) -> Result<T, ApiError>
    where
        F: Future<Output = kube::Result<T>>,
    {
        with_retries(importance, |deadline| {
            self.runtime.block_on(request_until(action, deadline, |sent| sent + RESPONSE_TIMEOUT, call()))
        })
    }
}

/// `attempt` is told when it must end.
fn with_retries<T>(
    importance: Importance,
    mut attempt: impl FnMut(Instant) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let start = Instant::now();
    let (deadline, retry_for) = match importance {
        Importance::Required(deadline) => (deadline.instant(), RETRY_FOR.min(deadline.time_left())),
        Importance::Optional => (start + OPTIONAL_TIMEOUT, Duration::ZERO),
    };
    loop {
        match attempt(deadline) {
            Err(error) if (error.is_transient() || error.failure == Failure::Conflict) => {
                // With `retry_at`, the server has asked for a wait that the deadline does not allow.
                if start.elapsed() >= retry_for || error.retry_at.is_some() {
                    return Err(error);
                }
                std::thread::sleep(Duration::from_millis(250));
            }
            answer => return answer,
        }
    }
}

/// The pod stays untyped, so that no field from a newer Kubernetes is lost on the way back.
async fn replace_status(client: &Client, pods: &kube::core::Request, id: &PodId, text: &str) -> kube::Result<()> {
    let read = pods.get(&id.name, &Default::default()).map_err(kube::Error::BuildRequest)?;
    let mut pod: Value = client.request(read).await?;
    pod["metadata"]["uid"] = id.uid.as_str().into();
    pod["metadata"]["annotations"][NETWORK_STATUS] = text.into();
    let write = pods.replace_subresource("status", &id.name, &PostParams::default(), pod.to_string().into());
    client.request_text(write.map_err(kube::Error::BuildRequest)?).await.map(drop)
}

fn cni_error(error: ApiError) -> Error {
    Error::new(if error.is_transient() { Code::TRY_AGAIN } else { Code::OTHER }, error)
}

async fn publish_events(events: Events, mut queue: mpsc::Receiver<EventQueueItem>, delay: Option<Duration>) {
    let mut recent: HashMap<(PodRef, String), Instant> = HashMap::new();
    loop {
        let was_idle = queue.is_empty();
        let Some(queued) = queue.recv().await else { return };
        if let Some(delay) = delay.filter(|_| was_idle) {
            tokio::time::sleep(delay).await;
        }
        match queued {
            EventQueueItem::Event(pod, kind, reason, message) => {
                recent.retain(|_, at| at.elapsed() < REPEAT_AFTER);
                let key = (pod.clone(), message.clone());
                if recent.contains_key(&key) {
                    continue;
                }
                if kind == EventKind::Warning && recent.len() < EVENT_QUEUE {
                    recent.insert(key, Instant::now());
                }
                events.publish(&pod, kind, reason, &message).await;
            }
            EventQueueItem::Flush(done) => done.send(()).unwrap_or_default(),
        }
    }
}
