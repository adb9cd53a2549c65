//! `lint`: what is wrong with networks and with pods' annotations, before any pod finds out.

mod collisions;
mod document;
mod files;
mod pods;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::PathBuf;

use braid_cluster::{Failure, Object, Pod};
use braid_cni::Finding;
use serde::{Deserialize, Serialize};

pub(crate) use self::pods::HOST_NETWORK;
use self::pods::{Catalog, PodSpec};
use crate::error::Result;
use crate::networks::{self, Definition};
use crate::output::{BOLD, Page, Report, Severity, counted, listed, plain, span};
use crate::session::Session;

#[derive(Serialize)]
pub(crate) struct LintReport {
    /// How many were checked.
    networks: usize,
    pods: usize,
    findings: Vec<Remark>,
}

#[derive(Serialize)]
struct Remark {
    severity: Severity,
    #[serde(flatten)]
    place: Place,
    message: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Place {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<usize>,
    /// Such as `network default/lan` or `deployment shop/web`.
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<String>,
}

/// What there is to check, and what has been found so far.
#[derive(Default)]
struct Inventory {
    networks: Vec<(Place, Definition)>,
    pods: Vec<PodSpec>,
    findings: Vec<Remark>,
}

/// The one field of a pod's spec that lint reads.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HostNetwork {
    host_network: bool,
}

/// Checks files. It needs no cluster.
pub(crate) fn in_files(paths: &[PathBuf], recursive: bool, namespace: Option<&str>) -> Result<LintReport> {
    let inventory = files::read(paths, recursive, namespace.unwrap_or("default"))?;
    let definitions = inventory.networks.iter().map(|(_, each)| (each.qualified_name(), each.clone())).collect();
    Ok(inventory.check(&Catalog { definitions, is_whole: &|_| false }, &[]))
}

pub(crate) async fn in_cluster(session: &Session) -> Result<LintReport> {
    let scope = session.namespace();
    // Ranges collide, and pods name networks, across namespaces. A tenant may see only its own.
    let (definitions, seen) = match networks::load(session, None).await {
        Err(error) if error.failure == Failure::Forbidden && scope.is_some() => {
            (networks::load(session, scope).await?, scope)
        }
        all => (all?, None),
    };
    let place = |kind: &str, namespace: &str, name: &str| Place {
        object: Some(format!("{kind} {namespace}/{name}")),
        ..Place::default()
    };
    // The shared view of a pod would drop the misspelt annotations that are looked for here.
    let spec = |Object { metadata, spec, .. }: Object<HostNetwork>| {
        let place = place("pod", &metadata.namespace, &metadata.name);
        let mut spec = PodSpec { namespace: metadata.namespace, host_network: spec.host_network, ..PodSpec::default() };
        metadata.annotations.iter().for_each(|(key, value)| spec.add(place.clone(), key, value));
        Some(spec)
    };
    let pods = session.list_as::<Pod, _, _>(scope, crate::pods::UNFINISHED, spec).await?;
    let all = definitions.values().map(|each| (place("network", &each.namespace, &each.name), each.clone()));
    let (networks, others): (Vec<_>, Vec<_>) = all.partition(|(_, each)| scope.is_none_or(|own| own == each.namespace));
    let catalog = Catalog { definitions, is_whole: &|namespace| seen.is_none_or(|own| own == namespace) };
    Ok(Inventory { networks, pods, findings: Vec::new() }.check(&catalog, &others))
}

impl Inventory {
    fn note(&mut self, place: &Place, Finding { severity, message }: Finding) {
        let severity = if severity == braid_cni::Severity::Error { Severity::Error } else { Severity::Warning };
        self.findings.push(Remark { severity, place: place.clone(), message });
    }

    /// `others` are networks that are not to be checked themselves.
    fn check(mut self, catalog: &Catalog<'_>, others: &[(Place, Definition)]) -> LintReport {
        let (networks, pods) = (std::mem::take(&mut self.networks), std::mem::take(&mut self.pods));
        for (place, definition) in networks.iter().filter(|(_, each)| !each.config.trim().is_empty()) {
            for finding in braid_multus::lint_definition(&definition.name, &definition.config) {
                self.note(place, finding);
            }
        }
        let of_pods = pods.iter().flat_map(|pod| pod.check(catalog));
        collisions::find(&networks, others).into_iter().chain(of_pods).for_each(|(at, found)| self.note(at, found));
        self.findings.sort_by(|one, other| one.place.cmp(&other.place));
        let mut said = HashSet::new();
        self.findings.retain(|remark| said.insert((remark.place.to_string(), remark.message.clone())));
        LintReport { networks: networks.len(), pods: pods.len(), findings: self.findings }
    }
}

fn error(message: impl Display) -> Finding {
    braid_cni::Error::config(message).into()
}

impl Display for Place {
    /// `file:line:column` first, which editors can jump to.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let numbers = [self.line, self.column].into_iter().flatten().map(|number| number.to_string());
        let position = self.file.as_ref().map(|file| listed([file.clone()].into_iter().chain(numbers), ":"));
        f.write_str(&listed(position.iter().chain(&self.object), ": "))
    }
}

impl Report for LintReport {
    fn write(&self, page: &mut Page) {
        for Remark { severity, place, message } in &self.findings {
            page.line([span(BOLD, place), plain(": "), severity.label(), plain(": "), plain(message)]);
        }
        let found = crate::output::findings(self.findings.len());
        let (networks, pods) = (counted(self.networks, "network"), counted(self.pods, "pod"));
        page.line([plain(format_args!("{found} in {networks} and {pods}."))]);
    }

    fn is_well(&self) -> bool {
        self.findings.is_empty()
    }
}
