//! The cluster's objects, as one run of the checks reads them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use braid_cluster::{ApiError, Node};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;

use super::daemons::{DaemonPod, Workload};
use crate::addresses::{self, NamespaceRecords};
use crate::error::{Error, Result};
use crate::failure::Failure;
use crate::interface_faults::PodEvents;
use crate::networks::{self, Definitions};
use crate::pods::{Pod, UNFINISHED};
use crate::session::Session;

pub(super) struct View<'a> {
    pub(super) session: &'a Session,
    pub(super) namespaces: Vec<NamespaceRecords>,
    /// Each `network_name` in which something is held.
    pub(super) scopes: BTreeSet<String>,
    pub(super) definitions: Definitions,
    /// Those that ask for extra networks or have some.
    pub(super) pods: Vec<Pod>,
    /// The last failed ADD of each pod, by its UID.
    pub(super) failures: HashMap<String, Failure>,
    pub(super) events: PodEvents,
    /// Linux nodes, by name.
    pub(super) nodes: BTreeMap<String, Node>,
    pub(super) workloads: Vec<Workload>,
    pub(super) daemons: Vec<DaemonPod>,
}

impl<'a> View<'a> {
    pub(super) async fn take(session: &'a Session) -> Result<Self> {
        let keep_pod = |pod: braid_cluster::Pod| Some(Pod::from(pod)).filter(Pod::has_to_do_with_extra_networks);
        let keep_node = |node: Node| {
            let is_linux = node.label("kubernetes.io/os").is_none_or(|system| system == "linux");
            is_linux.then(|| (node.name().to_owned(), node))
        };
        let objects = async {
            let lists = tokio::try_join!(
                networks::load(session, None),
                session.list(None, UNFINISHED, keep_pod),
                PodEvents::load(session, None, None),
                session.list(None, "", keep_node),
                list_daemons(session),
            );
            lists.map_err(Error::from)
        };
        let (namespaces, (definitions, pods, mut events, nodes, (workloads, daemons))) =
            tokio::try_join!(addresses::namespaces(session), objects)?;
        let failures = events.failures.drain(..).filter(Failure::prevents_start);
        let failures = failures.map(|failure| (failure.pod_uid.clone(), failure)).collect();
        let scopes = addresses::all(&namespaces).map(|(_, held)| held.network_name.clone()).collect();
        let nodes = nodes.into_iter().collect();
        Ok(Self { session, namespaces, scopes, definitions, pods, failures, events, nodes, workloads, daemons })
    }

    /// Whether findings about a pod of this namespace are wanted.
    pub(super) fn covers(&self, namespace: &str) -> bool {
        self.session.target.covers(namespace)
    }

    pub(super) fn delete_pod(&self, namespace: &str, name: &str) -> String {
        self.session.kubectl(&["delete", "pod", "-n", namespace, name])
    }

    pub(super) fn edit_network(&self, qualified_name: &str) -> String {
        let (namespace, name) = qualified_name.split_once('/').unwrap_or_default();
        self.session.kubectl(&["edit", "net-attach-def", "-n", namespace, name])
    }
}

/// Whole pods are read only where the daemons are, for their containers and images.
async fn list_daemons(session: &Session) -> Result<(Vec<Workload>, Vec<DaemonPod>), ApiError> {
    let workloads = session.list(None, "", |set: DaemonSet| Workload::of(&set)).await?;
    let mut pods = Vec::new();
    for namespace in workloads.iter().map(|workload| &workload.namespace).collect::<BTreeSet<_>>() {
        pods.extend(session.list(Some(namespace), UNFINISHED, |pod: core::Pod| DaemonPod::of(&pod)).await?);
    }
    Ok((workloads, pods))
}
