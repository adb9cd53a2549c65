//! `doctor`: what is wrong with the cluster's extra networks, and the remedy for each fault.

mod addresses;
mod broken;
mod daemons;
mod macs;
mod node_ranges;
mod pods;
mod ranges;
mod view;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::Serialize;

pub(crate) use self::daemons::{Role, tag};
use self::view::View;
use crate::error::Result;
use crate::output::{BOLD, GOOD, Page, Report, Severity, counted, plain, span};
use crate::session::Session;

/// Pods start and stop while the lists are read, so a fault counts only if a second check finds it too.
const RECHECK_DELAY: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub(crate) struct DoctorReport {
    examined: Examined,
    findings: Vec<Fault>,
}

#[derive(Serialize)]
struct Examined {
    nodes: usize,
    networks: usize,
    /// Those that ask for extra networks.
    pods: usize,
    addresses: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "&str")]
enum Check {
    Duplicate,
    Unrecorded,
    MissingNetwork,
    BrokenNetwork,
    DegradedNetwork,
    ExpiringLease,
    NoDaemon,
    UnreachableNode,
    NodeRange,
    ForeignHost,
    Leak,
    NearlyFull,
    LargePool,
    VersionSkew,
}

#[derive(Serialize)]
struct Fault {
    check: Check,
    severity: Severity,
    /// The address, pod, node or range. With `check`, it identifies the fault from one run to the next.
    subject: String,
    message: String,
    remedy: String,
    /// What carries the remedy out, where a command can.
    commands: Vec<String>,
}

pub(crate) async fn run(session: &Session) -> Result<DoctorReport> {
    let first = examine(session).await?;
    if first.findings.is_empty() {
        return Ok(first);
    }
    tokio::time::sleep(RECHECK_DELAY).await;
    let found_first: HashSet<_> = first.findings.into_iter().map(|fault| (fault.check, fault.subject)).collect();
    let mut second = examine(session).await?;
    second.findings.retain(|fault| found_first.contains(&(fault.check, fault.subject.clone())));
    Ok(second)
}

async fn examine(session: &Session) -> Result<DoctorReport> {
    let view = View::take(session).await?;
    let checks = [addresses::check, macs::check, pods::check, broken::check, node_ranges::check, daemons::check];
    let mut findings: Vec<_> = checks.into_iter().flat_map(|check| check(&view)).collect();
    findings.extend(ranges::check(&view).await?);
    warn_of_final_deletions(&view, &mut findings);
    findings.sort_by_key(|fault| (fault.severity, fault.check));
    let examined = Examined {
        nodes: view.nodes.len(),
        networks: view.definitions.len(),
        pods: view.pods.iter().filter(|pod| pod.asks_for_networks()).count(),
        addresses: crate::addresses::all(&view.namespaces).count(),
    };
    Ok(DoctorReport { examined, findings })
}

/// Remedies start a pod again by deleting it, which only some pods come back from.
fn warn_of_final_deletions(view: &View<'_>, findings: &mut [Fault]) {
    let caution = |pod: &crate::pods::Pod| match (pod.controller(), pod.machine()) {
        (None, _) => Some("has no controller to make it again, so save its manifest first"),
        (_, machine) => machine.map(|_| "runs a virtual machine, which stops with it"),
    };
    let at_risk = view.pods.iter().filter_map(|pod| Some((pod, caution(pod)?)));
    let by_command: HashMap<_, _> =
        at_risk.map(|each| (view.delete_pod(each.0.namespace(), each.0.name()), each)).collect();
    for Fault { remedy, commands, .. } in findings {
        for (pod, caution) in commands.iter().filter_map(|command| by_command.get(command)) {
            *remedy = format!("{}. Pod {} {caution}:", remedy.trim_end_matches(':'), pod.qualified_name());
        }
    }
}

impl From<Check> for &str {
    fn from(check: Check) -> Self {
        match check {
            Check::Duplicate => "duplicate",
            Check::Unrecorded => "unrecorded",
            Check::MissingNetwork => "missing-network",
            Check::BrokenNetwork => "broken-network",
            Check::DegradedNetwork => "degraded-network",
            Check::ExpiringLease => "expiring-lease",
            Check::NoDaemon => "no-daemon",
            Check::UnreachableNode => "unreachable-node",
            Check::NodeRange => "node-range",
            Check::ForeignHost => "foreign-host",
            Check::Leak => "leak",
            Check::NearlyFull => "nearly-full",
            Check::LargePool => "large-pool",
            Check::VersionSkew => "version-skew",
        }
    }
}

impl Report for DoctorReport {
    fn write(&self, page: &mut Page) {
        for Fault { check, severity, message, remedy, commands, .. } in &self.findings {
            let check = span(BOLD, format_args!(" [{}] ", <&str>::from(*check)));
            page.line([severity.label(), check, plain(message)]);
            page.line([plain("  "), plain(remedy)]);
            commands.iter().for_each(|command| page.line([plain("    "), span(GOOD, command)]));
            page.line([]);
        }
        let Examined { nodes, networks, pods, addresses } = self.examined;
        let [nodes, networks, pods, addresses] =
            [(nodes, "node"), (networks, "network"), (pods, "pod"), (addresses, "address")]
                .map(|(n, noun)| counted(n, noun));
        let found = crate::output::findings(self.findings.len());
        page.line([plain(format_args!("{found} in {nodes}, {networks}, {pods} and {addresses}."))]);
    }

    fn is_well(&self) -> bool {
        self.findings.is_empty()
    }
}
