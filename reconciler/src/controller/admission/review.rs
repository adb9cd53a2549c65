//! From an AdmissionReview to its answer. The rules are [`lint`]'s.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use braid_cluster::{Container, NetworkAttachmentDefinition, Pager};
use braid_cni::{Finding, Severity};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Refuse;
use super::cluster_ranges::ClusterRanges;
use crate::controller::networks::{Networks, StoredNetwork};
use crate::lint::placement::{Controller, Placement, Replicas};
use crate::lint::pods::{Catalog, PodSpec, limits};
use crate::lint::{self, Definition, Location};

/// The API server passes on 4 KiB of warnings.
const MAX_FINDINGS: usize = 12;
/// Of the API server, for one review. A dry run can name hundreds of absent networks, and the controller's share of the
/// API server must last for its Lease and its mirror.
const MAX_READS: usize = 8;

#[derive(Deserialize)]
pub(super) struct Review {
    pub(super) request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Request {
    pub(super) uid: String,
    kind: Kind,
    #[serde(default)]
    namespace: String,
    object: Object,
    old_object: Option<Object>,
}

#[derive(Deserialize)]
struct Kind {
    kind: String,
}

/// A network, a pod, or a workload with a pod's template in it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    owner_references: Vec<OwnerReference>,
    name: String,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    config: String,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<IgnoredAny>,
    #[serde(alias = "parallelism")]
    replicas: u32,
    ordinals: Ordinals,
    #[serde(alias = "jobTemplate")]
    template: Option<Box<Object>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

/// The networks that a pod names in its own namespace, by name. `None` for one that does not exist.
pub(super) type NamedNetworks = BTreeMap<String, Option<Arc<StoredNetwork>>>;

impl Request {
    pub(super) fn is_network(&self) -> bool {
        self.kind.kind == "NetworkAttachmentDefinition"
    }

    /// Such as `network default/lan`.
    pub(super) fn subject(&self) -> String {
        let kind = if self.is_network() { "network".to_owned() } else { self.kind.kind.to_lowercase() };
        format!("{kind} {}/{}", self.namespace, self.object.metadata.name)
    }

    /// The object, and then each template within it.
    fn nested(&self) -> impl Iterator<Item = &Object> {
        std::iter::successors(Some(&self.object), |object| object.spec.template.as_deref())
    }

    fn pod(&self) -> &Object {
        self.nested().last().unwrap_or(&self.object)
    }

    /// Networks of other namespaces are never read, so no finding can tell a pod's author about them.
    ///
    /// One that the watch has not shown is asked for, since it may have come just before the pod, from the same file.
    pub(super) async fn named_networks(&self, networks: &Networks, pager: &Pager) -> NamedNetworks {
        let text = self.pod().metadata.annotations.get(braid_multus::NETWORKS).filter(|_| !self.is_network());
        let selections =
            text.and_then(|text| braid_multus::parse_networks(text, &self.namespace, &mut Vec::new()).ok());
        let own = selections.into_iter().flatten().filter(|selection| selection.namespace == self.namespace);
        let names: BTreeSet<_> = own.map(|selection| selection.name).collect();
        let shown = |name: String| (name.clone(), networks.get(&(self.namespace.clone(), name)));
        let (mut named, mut missing): (NamedNetworks, NamedNetworks) =
            names.into_iter().map(shown).partition(|(_, network)| network.is_some());
        // One that is not read passes for a network whose config is on the nodes, which draws no finding.
        missing.values_mut().for_each(|network| *network = Some(Arc::default()));
        let reads = missing.iter_mut().take(MAX_READS).map(|(name, network)| async move {
            type Stored = NetworkAttachmentDefinition;
            let read =
                tokio::time::timeout(super::READ_TIMEOUT, pager.get::<Stored, Stored>(Some(&self.namespace), name));
            if let Ok(Ok(stored)) = read.await {
                *network = stored.map(|stored| Arc::new(StoredNetwork::new(stored)));
            }
        });
        futures::future::join_all(Vec::from_iter(reads)).await;
        named.append(&mut missing);
        named
    }

    pub(super) fn findings(&self, networks: &Networks, named: NamedNetworks, cluster: &ClusterRanges) -> Vec<Finding> {
        let mut findings =
            if self.is_network() { self.check_network(networks, cluster) } else { self.check_pod(networks, named) };
        let mut reported = HashSet::new();
        findings.retain(|finding| reported.insert(finding.message.clone()));
        findings
    }

    fn check_network(&self, networks: &Networks, cluster: &ClusterRanges) -> Vec<Finding> {
        let parse = |Object { metadata, spec }: &Object| {
            Definition::new(self.namespace.clone(), metadata.name.clone(), spec.config.clone())
        };
        let locate =
            |definition: Definition| (Location::named(format!("network {}", definition.qualified_name())), definition);
        let checked = [locate(parse(&self.object))];
        let others = networks.overlapping(&checked[0].1).into_iter().map(|(key, stored)| locate(stored.parse(key)));
        let (others, catalog) =
            (Vec::from_iter(others), Catalog { definitions: [].into(), is_complete: &|_| false, claims: None });
        let found = lint::check(&checked, &others, &HashSet::new(), &[], &catalog);
        let mut findings: Vec<_> = found.into_iter().map(|(_, finding)| finding).collect();
        if let Some(new) = &checked[0].1.network {
            let old = self.old_object.as_ref().and_then(|old| parse(old).network);
            findings.extend(old.iter().flat_map(|old| braid_netconf::lint_edit(old, new)));
            findings.extend(braid_netconf::lint_cluster_ranges(new, &cluster.pods, &cluster.services));
        }
        findings
    }

    fn check_pod(&self, networks: &Networks, mut named: NamedNetworks) -> Vec<Finding> {
        let (namespace, Object { metadata, spec }) = (&self.namespace, self.pod());
        let mut pod = PodSpec {
            namespace: namespace.clone(),
            host_network: spec.host_network,
            limits: Some(limits(spec.containers.iter().chain(&spec.init_containers))),
            has_resource_claims: !spec.resource_claims.is_empty(),
            annotations: Vec::new(),
        };
        metadata.annotations.iter().for_each(|(key, value)| pod.add(Location::named(self.subject()), key, value));
        // The other networks' names are enough to suggest one for a misspelling.
        if named.values().any(Option::is_none) {
            networks
                .names_in(namespace)
                .into_iter()
                .for_each(|name| _ = named.entry(name).or_insert(Some(Arc::default())));
        }
        let definitions = named.into_iter().filter_map(|(name, stored)| Some(stored?.parse((namespace.clone(), name))));
        let definitions = definitions.map(|definition| (definition.qualified_name(), definition)).collect();
        let catalog = Catalog { definitions, is_complete: &|other| other == namespace, claims: None };
        let pods = [(pod, Some(self.placement()))];
        lint::check(&[], &[], &HashSet::new(), &pods, &catalog).into_iter().map(|(_, finding)| finding).collect()
    }

    fn placement(&self) -> Placement {
        let Object { metadata, spec } = &self.object;
        let replicas = match self.kind.kind.as_str() {
            "DaemonSet" => Replicas::OnEachNode,
            _ if self.nested().any(|object| object.spec.replicas > 1) => Replicas::Several,
            _ => Replicas::One,
        };
        let controller = match self.kind.kind.as_str() {
            "StatefulSet" => {
                let first = u64::from(spec.ordinals.start);
                Controller::StatefulSet {
                    name: metadata.name.clone(),
                    ordinals: first..first + u64::from(spec.replicas),
                }
            }
            "Pod" => {
                let set = metadata.owner_references.iter().find(|owner| owner.kind == "StatefulSet");
                Controller::of_pod(&metadata.name, set.map(|set| set.name.as_str()))
            }
            _ => Controller::Other,
        };
        Placement { replicas, controller, ..Placement::default() }
    }

    /// The AdmissionReview to reply with.
    pub(super) fn answer(&self, findings: Vec<Finding>, refuse: Refuse) -> Value {
        let (faults, remarks): (Vec<_>, Vec<_>) = findings.into_iter().partition(|finding| match refuse {
            Refuse::Never => false,
            Refuse::Errors => finding.severity == Severity::Error,
            Refuse::Warnings => true,
        });
        let mut response = json!({"uid": self.uid, "allowed": faults.is_empty(), "warnings": self.lines(remarks)});
        if !faults.is_empty() {
            response["status"] = json!({"code": 403, "reason": "Forbidden", "message": self.lines(faults).join("\n")});
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }

    /// Errors first. A warning travels in an HTTP header, which cannot hold a control character.
    fn lines(&self, mut findings: Vec<Finding>) -> Vec<String> {
        findings.sort_by_key(|finding| finding.severity != Severity::Error);
        let (subject, more) = (self.subject(), findings.len().saturating_sub(MAX_FINDINGS));
        let lines = findings.iter().take(MAX_FINDINGS).map(|Finding { severity, message }| {
            let severity = if *severity == Severity::Error { "error: " } else { "" };
            format!("{subject}: {severity}{message}").replace(char::is_control, " ")
        });
        lines.chain((more > 0).then(|| format!("{subject}: kubectl braid lint shows {more} more"))).collect()
    }
}
