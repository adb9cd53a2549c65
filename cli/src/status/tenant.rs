//! What someone who may read only one namespace can know: its networks, and how its pods fare on them.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::error::Result;
use crate::networks;
use crate::output::{BAD, PLAIN, Page, cell, listed, plain, span};
use crate::pods::{Pod, UNFINISHED};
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
    /// Those that ask for it, and have not started or have lost it.
    lacking: Vec<String>,
}

impl Namespace {
    pub(super) async fn load(session: &Session, name: &str) -> Result<Self> {
        let keep = |pod: braid_cluster::Pod| {
            Some(Pod::from(pod)).filter(|pod| pod.asks_for_networks() && !pod.is_terminating())
        };
        let (definitions, pods) =
            tokio::try_join!(networks::load(session, Some(name)), session.list(Some(name), UNFINISHED, keep))?;
        let mut rows = BTreeMap::new();
        for (network, definition) in &definitions {
            let ranges =
                definition.whereabouts.iter().flat_map(|each| &each.ranges).map(|range| range.subnet().to_string());
            let plugins = definition.plugins().iter().map(|plugin| plugin.kind.clone()).collect();
            rows.insert(network.clone(), Row { plugins, ranges: ranges.collect(), ..Row::default() });
        }
        for pod in &pods {
            for attachment in pod.attachments() {
                let Some(asked) = attachment.asked else { continue };
                let row = rows.entry(asked.qualified_name()).or_default();
                let is_broken = attachment.got.is_some_and(|got| pod.broken_interfaces().contains_key(&got.interface));
                if !pod.has_sandbox() || is_broken || pod.lacks(&attachment, &definitions) {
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
