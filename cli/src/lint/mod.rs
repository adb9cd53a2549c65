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
    findings: Vec<LocatedFinding>,
}

#[derive(Serialize)]
struct LocatedFinding {
    severity: Severity,
    #[serde(flatten)]
    location: Location,
    message: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Location {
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
struct LintInput {
    networks: Vec<(Location, Definition)>,
    pods: Vec<PodSpec>,
    findings: Vec<LocatedFinding>,
}

/// The one field of a pod's spec that lint reads.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HostNetwork {
    host_network: bool,
}

/// Checks files. It needs no cluster.
pub(crate) fn in_files(paths: &[PathBuf], recursive: bool, namespace: Option<&str>) -> Result<LintReport> {
    let input = files::read(paths, recursive, namespace.unwrap_or("default"))?;
    let definitions = input.networks.iter().map(|(_, each)| (each.qualified_name(), each.clone())).collect();
    Ok(input.check(&Catalog { definitions, is_complete: &|_| false }, &[]))
}

pub(crate) async fn in_cluster(session: &Session) -> Result<LintReport> {
    let scope = session.namespace();
    // Ranges collide, and pods name networks, across namespaces. A tenant may see only its own.
    let (definitions, readable) = match networks::load(session, None).await {
        Err(error) if error.failure == Failure::Forbidden && scope.is_some() => {
            (networks::load(session, scope).await?, scope)
        }
        all => (all?, None),
    };
    let location = |kind: &str, namespace: &str, name: &str| Location {
        object: Some(format!("{kind} {namespace}/{name}")),
        ..Location::default()
    };
    // The shared view of a pod would drop the misspelt annotations that are looked for here.
    let spec = |Object { metadata, spec, .. }: Object<HostNetwork>| {
        let location = location("pod", &metadata.namespace, &metadata.name);
        let mut spec = PodSpec { namespace: metadata.namespace, host_network: spec.host_network, ..PodSpec::default() };
        metadata.annotations.iter().for_each(|(key, value)| spec.add(location.clone(), key, value));
        Some(spec)
    };
    let pods = session.list_as::<Pod, _, _>(scope, crate::pods::UNFINISHED, spec).await?;
    let all = definitions.values().map(|each| (location("network", &each.namespace, &each.name), each.clone()));
    let (networks, others): (Vec<_>, Vec<_>) = all.partition(|(_, each)| scope.is_none_or(|own| own == each.namespace));
    let catalog = Catalog { definitions, is_complete: &|namespace| readable.is_none_or(|own| own == namespace) };
    Ok(LintInput { networks, pods, findings: Vec::new() }.check(&catalog, &others))
}

impl LintInput {
    fn note(&mut self, location: &Location, Finding { severity, message }: Finding) {
        let severity = if severity == braid_cni::Severity::Error { Severity::Error } else { Severity::Warning };
        self.findings.push(LocatedFinding { severity, location: location.clone(), message });
    }

    /// `others` are networks that are not to be checked themselves.
    fn check(mut self, catalog: &Catalog<'_>, others: &[(Location, Definition)]) -> LintReport {
        let (networks, pods) = (std::mem::take(&mut self.networks), std::mem::take(&mut self.pods));
        for (location, definition) in networks.iter().filter(|(_, each)| !each.config.trim().is_empty()) {
            for finding in braid_multus::lint_definition(&definition.name, &definition.config) {
                self.note(location, finding);
            }
        }
        let of_pods = pods.iter().flat_map(|pod| pod.check(catalog));
        collisions::find(&networks, others).into_iter().chain(of_pods).for_each(|(at, found)| self.note(at, found));
        self.findings.sort_by(|one, other| one.location.cmp(&other.location));
        let mut reported = HashSet::new();
        self.findings.retain(|finding| reported.insert((finding.location.to_string(), finding.message.clone())));
        LintReport { networks: networks.len(), pods: pods.len(), findings: self.findings }
    }
}

fn error(message: impl Display) -> Finding {
    braid_cni::Error::config(message).into()
}

impl Display for Location {
    /// `file:line:column` first, which editors can jump to.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let numbers = [self.line, self.column].into_iter().flatten().map(|number| number.to_string());
        let position = self.file.as_ref().map(|file| listed([file.clone()].into_iter().chain(numbers), ":"));
        f.write_str(&listed(position.iter().chain(&self.object), ": "))
    }
}

impl Report for LintReport {
    fn write(&self, page: &mut Page) {
        for LocatedFinding { severity, location, message } in &self.findings {
            page.line([span(BOLD, location), plain(": "), severity.label(), plain(": "), plain(message)]);
        }
        let found = crate::output::findings(self.findings.len());
        let (networks, pods) = (counted(self.networks, "network"), counted(self.pods, "pod"));
        page.line([plain(format_args!("{found} in {networks} and {pods}."))]);
    }

    fn is_well(&self) -> bool {
        self.findings.is_empty()
    }
}
