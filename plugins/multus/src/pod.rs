//! Which pod a call is for, and which networks its annotations request.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use braid_cluster::Pod;
use braid_cni::{Args, Call, json};

use crate::selection::{DEFAULT_NETWORK, NETWORKS};

/// The capability under which containerd passes a pod's annotations.
pub(crate) const ANNOTATIONS_CAPABILITY: &str = "io.kubernetes.cri.pod-annotations";

/// The annotation in which the kubelet says where a pod comes from.
const SOURCE: &str = "kubernetes.io/config.source";

/// The annotation that KubeVirt gives a live migration's target pod, for good.
const MIGRATION: &str = "kubevirt.io/migrationJobName";
/// The annotation that KubeVirt adds once the guest runs in that pod.
const MIGRATION_READY: &str = "kubevirt.io/migration-target-ready-timestamp";

/// A pod by name. The UID is empty if the runtime gave none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct PodId {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
}

impl PodId {
    pub(crate) fn from_args(args: &Args) -> Option<Self> {
        let text = |key| args.get(key).map(str::to_owned);
        let uid = text("K8S_POD_UID").unwrap_or_default();
        Some(Self { namespace: text("K8S_POD_NAMESPACE")?, name: text("K8S_POD_NAME")?, uid })
    }

    pub(crate) fn of_call(call: &Call) -> Option<Self> {
        Self::from_args(&Args::parse_lenient(&call.raw_args))
    }

    pub(crate) fn of_pod(pod: &Pod) -> Self {
        Self { namespace: pod.namespace().to_owned(), name: pod.name().to_owned(), uid: pod.uid().to_owned() }
    }

    /// Whether the runtime means `pod` by this id. A mirror pod's UID is not the one that the runtime knows.
    pub(crate) fn matches(&self, pod: &Pod) -> bool {
        (pod.namespace(), pod.name()) == (&self.namespace, &self.name)
            && (self.uid.is_empty() || self.uid == pod.uid() || is_static(pod))
    }
}

impl Display for PodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The annotations that decide a pod's networks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct NetworkAnnotations {
    pub(crate) networks: String,
    pub(crate) default_network: Option<String>,
    /// The pod comes from a file on the node, and the API server has at most a mirror of it.
    pub(crate) is_static: bool,
    /// The pod waits for a KubeVirt guest that still runs elsewhere.
    pub(crate) is_migration_target: bool,
}

impl NetworkAnnotations {
    pub(crate) fn new(annotations: &BTreeMap<String, String>) -> Self {
        Self {
            networks: annotations.get(NETWORKS).cloned().unwrap_or_default(),
            default_network: annotations.get(DEFAULT_NETWORK).cloned(),
            is_static: is_static_source(annotations.get(SOURCE).map(String::as_str)),
            is_migration_target: annotations.contains_key(MIGRATION) && !annotations.contains_key(MIGRATION_READY),
        }
    }

    pub(crate) fn of_pod(pod: &Pod) -> Self {
        Self {
            networks: pod.networks_annotation().unwrap_or_default().to_owned(),
            default_network: pod.default_network_annotation().map(str::to_owned),
            is_static: is_static(pod),
            is_migration_target: pod.is_migration_target(),
        }
    }

    /// The annotations as the runtime passed them, if it did.
    pub(crate) fn of_call(call: &Call) -> Option<Self> {
        let passed = json::get(call.member("runtimeConfig")?.as_object()?, ANNOTATIONS_CAPABILITY)?;
        json::decode(passed).ok().as_ref().map(Self::new)
    }

    /// Whether the pod leaves its networks to the node's config.
    pub(crate) fn requests_no_networks(&self) -> bool {
        self.networks.trim().is_empty() && self.default_network.is_none()
    }
}

/// Whether the kubelet has reported a sandbox, and the pod has neither ended nor been deleted.
pub(crate) fn is_started(pod: &Pod) -> bool {
    // A pod is Pending, with a sandbox, while its init containers run.
    let has_sandbox = pod.status_phase() == "Running" || (pod.status_phase() == "Pending" && !pod.pod_ips().is_empty());
    has_sandbox && !pod.is_terminating()
}

/// Whether the pod comes from a file on the node, so that the API server has only a mirror of it.
pub(crate) fn is_static(pod: &Pod) -> bool {
    is_static_source(pod.source_annotation())
}

fn is_static_source(source: Option<&str>) -> bool {
    source.is_some_and(|source| source != "api")
}
