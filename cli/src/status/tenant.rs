//! What someone who may read only one namespace can know: its networks, and how its pods fare on them.

use std::collections::BTreeMap;

use braid_multus::Selection;
use serde::Serialize;

use super::pods::Pods;
use crate::error::Result;
use crate::networks;
use crate::output::{BAD, PLAIN, Page, cell, listed, plain, span};
use crate::session::Session;

#[derive(Serialize)]
pub(super) struct Namespace {
    pub(super) name: String,
    networks: Vec<Row>,
}

#[derive(Default, Serialize)]
struct Row {
    /// As `namespace/name`. A pod may use another namespace's.
    network: String,
    plugins: Vec<String>,
    ranges: Vec<String>,
    /// How many of the namespace's pods have an interface on it.
    pods: usize,
    /// Those that ask for it, and have not started, or have lost it wholly or in part.
    lacking: Vec<String>,
}

impl Namespace {
    pub(super) async fn load(session: &Session, name: &str) -> Result<Self> {
        let (pods, definitions) = (Pods::load(session, Some(name)).await?, networks::load(session, Some(name)).await?);
        let mut rows = BTreeMap::new();
        for (network, definition) in &definitions {
            let ranges =
                definition.whereabouts.iter().flat_map(|each| &each.ranges).map(|range| range.subnet().to_string());
            let plugins = definition.plugins().iter().map(|plugin| plugin.kind.clone()).collect();
            rows.insert(network.clone(), Row { plugins, ranges: ranges.collect(), ..Row::default() });
        }
        for pod in &pods.all {
            for attachment in pod.attachments() {
                let unasked = || attachment.got.filter(|got| !got.default).map(|got| got.name.clone());
                let Some(network) = attachment.asked.map(Selection::qualified_name).or_else(unasked) else { continue };
                let row = rows.entry(network).or_default();
                if !pod.has_sandbox() || pods.is_faulty(pod, &attachment, &definitions) {
                    row.lacking.push(pod.name().to_owned());
                } else {
                    row.pods += 1;
                }
            }
        }
        Ok(Self {
            name: name.to_owned(),
            networks: rows.into_iter().map(|(network, row)| Row { network, ..row }).collect(),
        })
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = String> {
        self.networks.iter().filter(|row| !row.lacking.is_empty()).map(|Row { network, lacking, .. }| {
            format!(
                "network {network} is lacking in {}; `kubectl braid pod` says why",
                crate::output::abridged(lacking, ", ")
            )
        })
    }

    pub(super) fn write(&self, page: &mut Page) {
        if self.networks.is_empty() {
            return page
                .line([plain(format_args!("Namespace {} has no network, and no pod of it asks for one.", self.name))]);
        }
        let cells = |row: &Row| {
            let lacking = span(if row.lacking.is_empty() { PLAIN } else { BAD }, row.lacking.len());
            vec![
                plain(&row.network),
                cell(listed(&row.plugins, ",")),
                cell(listed(&row.ranges, ",")),
                plain(row.pods),
                lacking,
            ]
        };
        page.table(&["NETWORK", "PLUGINS", "RANGES", "PODS", "LACKING"], &[], self.networks.iter().map(cells));
    }
}
