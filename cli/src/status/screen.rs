//! `status` for people. It fits one screen at any size of cluster, unless `-o wide` asks for everything.

use std::collections::BTreeMap;

use super::StatusReport;
use crate::components::{Component, ComponentPod, NAMES, release};
use crate::output::{BAD, GOOD, Page, Report, Severity, Span, WARY, cell, counted, listed, plain, span};
use crate::pools::Usage;

const MAX_NODES: usize = 8;
const MAX_RANGES: usize = 5;
const MAX_STORAGE_LINES: usize = 3;

impl Report for StatusReport {
    fn write(&self, page: &mut Page) {
        let mut fields = Vec::new();
        if let Some(components) = &self.components {
            for name in NAMES {
                let own: Vec<_> = components.iter().filter(|component| component.name == name).collect();
                fields.extend(own.iter().map(|component| (name, summary(component))));
                fields.extend(own.is_empty().then(|| (name, plain("not installed"))));
            }
        }
        fields.extend(labelled("Storage", self.storage_lines(page.wide)));
        fields.extend(labelled("Rollback", self.rollback_lines()));
        if !self.hidden.is_empty() {
            fields.push((
                "Not shown",
                span(
                    WARY,
                    format_args!("{}, which need the right to read the whole cluster", listed(&self.hidden, ", ")),
                ),
            ));
        }
        page.fields(fields);
        self.write_nodes(page);
        self.write_ranges(page);
        if let Some(namespace) = &self.namespace {
            page.line([]);
            namespace.write(page);
        }
        if !self.problems.is_empty() {
            page.line([]);
            self.problems.iter().for_each(|problem| page.line([Severity::Error.label(), plain(": "), plain(problem)]));
            if self.hidden.is_empty() {
                page.line([plain("`kubectl braid doctor` looks further, and gives remedies.")]);
            }
        }
    }

    fn is_well(&self) -> bool {
        self.healthy
    }
}

/// The label goes on the first line.
fn labelled(label: &str, lines: Vec<Span>) -> impl Iterator<Item = (&str, Span)> {
    lines.into_iter().enumerate().map(move |(index, line)| (if index == 0 { label } else { "" }, line))
}

fn summary(component: &Component) -> Span {
    let (ready, desired) = (component.ready(), component.desired);
    let style = if ready < desired {
        BAD
    } else if desired == 0 {
        WARY
    } else {
        GOOD
    };
    span(style, format_args!("{ready}/{desired} ready, {}", component.releases_in_words()))
}

fn more(page: &mut Page, shown: usize, all: usize, noun: &str) {
    if all > shown {
        page.line([plain(format_args!(
            "... and {}; -o wide shows all.",
            counted(all - shown, &format!("more {noun}"))
        ))]);
    }
}

impl StatusReport {
    fn storage_lines(&self, wide: bool) -> Vec<Span> {
        let all = self.storage.as_deref().unwrap_or_default();
        let shown = if wide { all.len() } else { MAX_STORAGE_LINES };
        let line = |each: &super::InForce| {
            let pools = match each.pools.as_slice() {
                _ if all.len() == 1 => String::new(),
                pools if wide || pools.len() == 1 => format!(" for {}", listed(pools, ", ")),
                pools => format!(" for {}", counted(pools.len(), "pool")),
            };
            plain(format_args!("{}{pools}: nodes write {}, because {}", each.setting, each.writes, each.reason))
        };
        let rest =
            (all.len() > shown).then(|| plain(format_args!("... and {} more; -o wide shows all.", all.len() - shown)));
        all.iter().take(shown).map(line).chain(rest).collect()
    }

    fn rollback_lines(&self) -> Vec<Span> {
        let Some(rollback) = &self.rollback else { return Vec::new() };
        let verdict = if rollback.safe {
            span(GOOD, "to upstream is safe now")
        } else {
            span(WARY, "to upstream is not safe yet")
        };
        let first = rollback.obstacles.iter().map(|obstacle| plain(format_args!("first {}", obstacle.message)));
        let then = rollback.afterwards.iter().map(|step| plain(format_args!("afterwards {step}")));
        [verdict].into_iter().chain(first).chain(then).collect()
    }

    /// Nodes with something amiss come first.
    fn write_nodes(&self, page: &mut Page) {
        let Some(components) = self.components.as_ref().filter(|components| !components.is_empty()) else { return };
        let mut nodes = BTreeMap::<&str, (Option<bool>, Vec<Vec<&ComponentPod>>)>::new();
        let empty = || vec![Vec::new(); components.len()];
        nodes.extend(self.nodes.iter().flatten().map(|node| (node.name.as_str(), (Some(node.ready), empty()))));
        for (column, component) in components.iter().enumerate() {
            for pod in component.pods.iter().filter(|pod| !pod.node.is_empty()) {
                nodes.entry(&pod.node).or_insert_with(|| (None, empty())).1[column].push(pod);
            }
        }
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by_cached_key(|(_, (ready, columns))| {
            let is_well = |(pods, component): (&Vec<&ComponentPod>, &Component)| {
                pods.iter().all(|pod| pod.ready && pod.version == component.version)
            };
            *ready != Some(false) && columns.iter().zip(components).all(is_well)
        });
        let (wide, all) = (page.wide, nodes.len());
        let shown = if wide { all } else { MAX_NODES };
        let row = |(name, (ready, columns)): (&str, (Option<bool>, Vec<Vec<&ComponentPod>>))| {
            let name = if ready == Some(false) { span(BAD, format_args!("{name} (NotReady)")) } else { plain(name) };
            let state = |pods: Vec<&ComponentPod>| match pods.into_iter().max_by_key(|pod| pod.ready) {
                None => plain("-"),
                Some(pod) => {
                    let restarts =
                        if wide && pod.restarts > 0 { format!(" (restarts: {})", pod.restarts) } else { String::new() };
                    span(
                        if pod.ready { GOOD } else { BAD },
                        format_args!("{} {}{restarts}", release(&pod.version, pod.is_braid), pod.state),
                    )
                }
            };
            [name].into_iter().chain(columns.into_iter().map(state)).collect()
        };
        let titles: Vec<_> = components.iter().map(|component| component.name.to_uppercase()).collect();
        let columns: Vec<_> = ["NODE"].into_iter().chain(titles.iter().map(String::as_str)).collect();
        page.line([]);
        page.table(&columns, &[], nodes.into_iter().take(shown).map(row));
        more(page, shown, all, "node");
    }

    fn write_ranges(&self, page: &mut Page) {
        let Some(ranges) = self.ranges.as_ref().filter(|ranges| !ranges.is_empty()) else { return };
        let shown = if page.wide { ranges.len() } else { MAX_RANGES };
        let row = |range: &Usage| {
            let slice = range.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
            vec![
                plain(format_args!("{}{slice}", range.label)),
                cell(listed(&range.networks, ",")),
                plain(range.used),
                range.bar(),
            ]
        };
        page.line([]);
        page.table(&["RANGE", "NETWORKS", "USED", "USAGE"], &[], ranges.iter().take(shown).map(row));
        more(page, shown, ranges.len(), "range");
    }
}
