//! `lint`: what is wrong with networks and with pods' annotations, before any pod finds out.

mod cluster;
mod collisions;
mod document;
mod files;
mod macs;
mod ordinals;
mod placement;
mod pods;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::PathBuf;

use braid_cni::Finding;
use serde::Serialize;

pub(crate) use self::cluster::{in_cluster, of_pod};
use self::placement::Placement;
pub(crate) use self::pods::HOST_NETWORK;
use self::pods::{Catalog, PodSpec};
use crate::error::Result;
use crate::networks::Definition;
use crate::output::{BOLD, Page, Report, Severity, counted, listed, plain, span};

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
    /// The networks that some pod has as its primary, as `namespace/name`.
    primaries: HashSet<String>,
    pods: Vec<(PodSpec, Option<Placement>)>,
    findings: Vec<LocatedFinding>,
}

/// Checks files. It needs no cluster.
pub(crate) fn in_files(paths: &[PathBuf], recursive: bool, namespace: Option<&str>) -> Result<LintReport> {
    let mut input = files::read(paths, recursive, namespace.unwrap_or("default"))?;
    input.primaries = input.pods.iter().filter_map(|(pod, _)| pod.own_primary()).collect();
    let definitions = input.networks.iter().map(|(_, each)| (each.qualified_name(), each.clone())).collect();
    Ok(input.check(&Catalog { definitions, is_complete: &|_| false, claims: None }, &[]))
}

impl LintInput {
    fn note(&mut self, location: &Location, Finding { severity, message }: Finding) {
        let severity = if severity == braid_cni::Severity::Error { Severity::Error } else { Severity::Warning };
        self.findings.push(LocatedFinding { severity, location: location.clone(), message });
    }

    /// `others` are networks that are not to be checked themselves.
    fn check(mut self, catalog: &Catalog<'_>, others: &[(Location, Definition)]) -> LintReport {
        let (networks, pods) = (std::mem::take(&mut self.networks), std::mem::take(&mut self.pods));
        let mut earlier_versions = HashMap::new();
        for (location, definition) in networks.iter().filter(|(_, each)| !each.config.trim().is_empty()) {
            // A file as it lies on a node is most often the primary's.
            let is_primary = definition.namespace.is_empty() || self.primaries.contains(&definition.qualified_name());
            let mut findings = match &definition.network {
                Some(network) if is_primary => braid_netconf::lint_primary_network(network),
                _ => braid_multus::lint_definition(&definition.name, &definition.config),
            };
            if let Some(new) = definition.network.as_ref().filter(|_| !definition.namespace.is_empty())
                && let Some(old) = earlier_versions.insert(definition.qualified_name(), new)
            {
                findings.extend(braid_netconf::lint_edit(old, new));
            }
            findings.into_iter().for_each(|finding| self.note(location, finding));
        }
        let placed = pods.iter().filter_map(|(pod, placement)| Some((pod, placement.as_ref()?)));
        let of_pods = pods
            .iter()
            .flat_map(|(pod, _)| pod.check(catalog))
            .chain(macs::find(placed.clone(), &catalog.definitions))
            .chain(ordinals::find(placed, &catalog.definitions));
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
