//! `lint`: what is wrong with networks and with pods' annotations, before any pod finds out.

mod cluster;
mod document;
mod files;

use std::collections::HashSet;
use std::path::PathBuf;

use braid_cni::Finding;
use braid_reconciler::lint::placement::{self, Placement};
pub(crate) use braid_reconciler::lint::pods::HOST_NETWORK;
use braid_reconciler::lint::pods::{self, Catalog, PodSpec};
use braid_reconciler::lint::{self, Location, error, ordinals};
use serde::Serialize;

pub(crate) use self::cluster::{in_cluster, of_pod};
use crate::error::Result;
use crate::networks::Definition;
use crate::output::{BOLD, Page, Report, Severity, counted, plain, span};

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
        let findings = lint::check(&networks, others, &self.primaries, &pods, catalog);
        findings.into_iter().for_each(|(at, found)| self.note(at, found));
        self.findings.sort_by(|one, other| one.location.cmp(&other.location));
        let mut reported = HashSet::new();
        self.findings.retain(|finding| reported.insert((finding.location.to_string(), finding.message.clone())));
        LintReport { networks: networks.len(), pods: pods.len(), findings: self.findings }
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
