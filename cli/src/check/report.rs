//! The answer of `check`: a matrix for each family, and the findings.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::Serialize;

use super::diagnosis::Finding;
use super::network::Network;
use super::plan::{Family, Kind, MAX_PEERS, Outcome, Probe, Test};
use crate::output::{BAD, BOLD, GOOD, PLAIN, Page, Report, Severity, Span, WARY, cell, counted, findings, plain, span};

/// When the nodes' names are longer than this in all, the columns are numbered.
const NAMES_WIDTH: usize = 48;

#[derive(Serialize)]
pub(crate) struct CheckReport {
    network: String,
    plugin: String,
    probes: Vec<ProbeRow>,
    tests: Vec<Test>,
    findings: Vec<Finding>,
    #[serde(skip)]
    segment: String,
}

#[derive(Serialize)]
struct ProbeRow {
    node: String,
    pod: String,
    addresses: Vec<IpNet>,
    mac: Option<String>,
    mtu: Option<u32>,
}

impl CheckReport {
    pub(super) fn new(
        name: String,
        network: &Network,
        probes: &[Probe],
        tests: Vec<Test>,
        findings: Vec<Finding>,
    ) -> Self {
        let row = |probe: &Probe| ProbeRow {
            node: probe.node.clone(),
            pod: probe.pod.clone(),
            addresses: probe.addresses(network),
            mac: probe.interface.as_ref().map(|interface| interface.mac.clone()),
            mtu: probe.mtu(),
        };
        let (plugin, segment) = (network.plugin.clone(), network.segment.clone());
        Self { network: name, plugin, probes: probes.iter().map(row).collect(), tests, findings, segment }
    }

    fn matrix(&self, page: &mut Page, family: Family) {
        let is_full = self.probes.len() <= MAX_PEERS + 1;
        let is_numbered = is_full && self.probes.iter().map(|probe| probe.node.len()).sum::<usize>() > NAMES_WIDTH;
        let peers: Vec<_> = match is_full {
            true if is_numbered => (1..=self.probes.len()).map(|number| number.to_string()).collect(),
            true => self.probes.iter().map(|probe| probe.node.clone()).collect(),
            false => vec!["PODS".to_owned()],
        };
        let row = |(index, probe): (usize, &ProbeRow)| {
            let own: Vec<_> =
                self.tests.iter().filter(|test| test.family == family && test.from == probe.node).collect();
            let of_kind = |kind| own.iter().copied().filter(move |test| test.kind == kind);
            let to_peer =
                |peer: &ProbeRow| worst(own.iter().copied().filter(|test| test.to.as_ref() == Some(&peer.node)));
            let address = probe.addresses.iter().map(IpNet::addr).find(|address| Family::of(*address) == family);
            let mut cells = vec![
                if is_numbered { plain(format_args!("{} {}", index + 1, probe.node)) } else { plain(&probe.node) },
                optional(address),
                optional(probe.mtu),
            ];
            if is_full {
                cells.extend(self.probes.iter().map(to_peer));
            } else {
                let (passed, all) = (
                    of_kind(Kind::Pod).filter(|test| test.outcome == Outcome::Passed).count(),
                    of_kind(Kind::Pod).count(),
                );
                cells.push(match of_kind(Kind::Pod).all(|test| test.outcome == Outcome::NotApplicable) {
                    true => worst(of_kind(Kind::Pod)),
                    false => span(if passed == all { GOOD } else { BAD }, format_args!("{passed}/{all} ok")),
                });
            }
            cells.extend([worst(of_kind(Kind::Gateway)), worst(of_kind(Kind::Node))]);
            cells
        };
        let family = family.to_string();
        let columns: Vec<_> = ["FROM", &family, "MTU"]
            .into_iter()
            .chain(peers.iter().map(String::as_str))
            .chain(["GATEWAY", "NODE"])
            .collect();
        page.table(&columns, &[], self.probes.iter().enumerate().map(row));
        page.line([]);
    }

    fn details(&self, page: &mut Page) {
        let row = |test: &Test| {
            let kind = format!("{:?}", test.kind).to_lowercase();
            vec![
                plain(&test.from),
                plain(test.to.as_ref().map_or(kind, |node| format!("pod on {node}"))),
                optional(test.address),
                worst([test]),
                optional(test.round_trip_microseconds.map(|time| format!("{:.2}ms", time as f64 / 1000.0))),
                optional(test.largest_packet),
                optional(test.mac.as_ref()),
            ]
        };
        let columns = ["FROM", "TO", "ADDRESS", "RESULT", "ROUND-TRIP", "LARGEST-PACKET", "MAC"];
        page.table(&columns, &[], self.tests.iter().filter(|test| test.address.is_some()).map(row));
        page.line([]);
    }
}

fn optional(value: Option<impl ToString>) -> Span {
    plain(value.map_or("-".to_owned(), |value| value.to_string()))
}

fn worst<'a>(tests: impl IntoIterator<Item = &'a Test>) -> Span {
    let Some(test) = tests.into_iter().max_by_key(|test| test.outcome) else { return plain("-") };
    match test.outcome {
        Outcome::NotApplicable => span(PLAIN, "n/a"),
        Outcome::Passed => span(GOOD, "ok"),
        Outcome::NeighbourOnly => span(GOOD, "ok (no ping)"),
        Outcome::NotRun => span(WARY, "not run"),
        Outcome::SmallMtu => span(BAD, format_args!("MTU {}", test.largest_packet.unwrap_or_default())),
        Outcome::Lossy => span(BAD, "LOSS"),
        Outcome::Filtered => span(BAD, "FILTERED"),
        Outcome::WrongHost => span(BAD, "DUPLICATE"),
        Outcome::NoRoute => span(BAD, "NO ROUTE"),
        Outcome::Unreachable => span(BAD, "FAILED"),
    }
}

impl Report for CheckReport {
    fn write(&self, page: &mut Page) {
        let plugin =
            if self.plugin.is_empty() { String::new() } else { format!("{} on {}", self.plugin, self.segment) };
        page.fields([("Network", cell(&self.network)), ("Plugin", plain(plugin))]);
        page.line([]);
        for family in self.tests.iter().map(|test| test.family).collect::<BTreeSet<_>>() {
            self.matrix(page, family);
        }
        if page.wide {
            self.details(page);
        }
        let reasons: BTreeSet<_> = self.tests.iter().filter_map(|test| test.reason).collect();
        reasons.iter().for_each(|reason| page.line([plain(format_args!("n/a (not applicable): {reason}"))]));
        if !reasons.is_empty() {
            page.line([]);
        }
        for Finding { cause, message, remedy, .. } in &self.findings {
            page.line([
                Severity::Error.label(),
                span(BOLD, format_args!(" [{}] ", <&str>::from(*cause))),
                plain(message),
            ]);
            page.line([plain("  "), plain(remedy)]);
            page.line([]);
        }
        let run = self.tests.iter().filter(|test| !matches!(test.outcome, Outcome::NotApplicable | Outcome::NotRun));
        let (found, tests) = (findings(self.findings.len()), counted(run.count(), "test"));
        page.line([plain(format_args!("{found} in {tests} from {}.", counted(self.probes.len(), "node")))]);
    }

    fn is_well(&self) -> bool {
        self.findings.is_empty()
    }
}
