//! From an AdmissionReview to its answer. The rules are [`lint`]'s.

use std::collections::{BTreeMap, BTreeSet};

use braid_cluster::{NetworkAttachmentDefinition, Pager};
use braid_cni::{Finding, Severity};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Refuse;
use crate::controller::networks::Networks;
use crate::lint::pods::{Catalog, PodSpec};
use crate::lint::{self, Definition, Location};

/// The API server passes on 4 KiB of warnings.
const MAX_FINDINGS: usize = 12;

#[derive(Deserialize)]
pub(super) struct Review {
    pub(super) request: Request,
}

#[derive(Deserialize)]
pub(super) struct Request {
    pub(super) uid: String,
    kind: Kind,
    #[serde(default)]
    namespace: String,
    object: Object,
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
#[serde(default)]
struct Metadata {
    name: String,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    config: String,
    host_network: bool,
    #[serde(alias = "jobTemplate")]
    template: Option<Box<Object>>,
}

/// The configs of the networks that a pod names in its own namespace, by name. `None` for one that does not exist.
pub(super) type NamedNetworks = BTreeMap<String, Option<String>>;

impl Request {
    fn is_network(&self) -> bool {
        self.kind.kind == "NetworkAttachmentDefinition"
    }

    /// Such as `network default/lan`.
    pub(super) fn subject(&self) -> String {
        let kind = if self.is_network() { "network".to_owned() } else { self.kind.kind.to_lowercase() };
        format!("{kind} {}/{}", self.namespace, self.object.metadata.name)
    }

    fn pod(&self) -> &Object {
        let mut object = &self.object;
        while let Some(template) = &object.spec.template {
            object = template;
        }
        object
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
        let reads = names.into_iter().map(|name| async move {
            if let Some(network) = networks.get(&(self.namespace.clone(), name.clone())) {
                return (name, Some(network.config.clone()));
            }
            type Stored = NetworkAttachmentDefinition;
            let read =
                tokio::time::timeout(super::READ_TIMEOUT, pager.get::<Stored, Stored>(Some(&self.namespace), &name));
            // Without an answer it passes for a network whose config is on the nodes, which draws no finding.
            let config = match read.await {
                Ok(Ok(stored)) => stored.map(|stored| stored.spec.config),
                _ => Some(String::new()),
            };
            (name, config)
        });
        futures::future::join_all(reads).await.into_iter().collect()
    }

    pub(super) fn findings(&self, networks: &Networks, named: NamedNetworks) -> Vec<Finding> {
        let (namespace, location) = (&self.namespace, Location::named(self.subject()));
        let (mut checked, mut others, mut pods, mut configs) = (Vec::new(), Vec::new(), Vec::new(), BTreeMap::new());
        if self.is_network() {
            let Object { metadata, spec } = &self.object;
            let definition = Definition::new(namespace.clone(), metadata.name.clone(), spec.config.clone());
            for ((namespace, name), stored) in networks.overlapping(&definition) {
                let other = Definition::new(namespace, name, stored.config.clone());
                others.push((Location::named(format!("network {}", other.qualified_name())), other));
            }
            checked.push((location, definition));
        } else {
            let Object { metadata, spec } = self.pod();
            let mut pod =
                PodSpec { namespace: namespace.clone(), host_network: spec.host_network, ..PodSpec::default() };
            metadata.annotations.iter().for_each(|(key, value)| pod.add(location.clone(), key, value));
            pods.push(pod);
            // The others' names are enough to suggest one for a misspelling.
            if named.values().any(Option::is_none) {
                configs.extend(networks.names_in(namespace).into_iter().map(|name| (name, Some(String::new()))));
            }
            configs.extend(named);
        }
        let definitions = configs.into_iter().filter_map(|(name, config)| {
            let definition = Definition::new(namespace.clone(), name, config?);
            Some((definition.qualified_name(), definition))
        });
        let catalog = Catalog { definitions: definitions.collect(), is_complete: &|other| other == namespace };
        let mut reported = BTreeSet::new();
        let findings = lint::check(&checked, &others, &pods, &catalog).into_iter().map(|(_, finding)| finding);
        findings.filter(|finding| reported.insert(finding.message.clone())).collect()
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
