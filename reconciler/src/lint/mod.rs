//! What is wrong with networks and with pods' annotations, for `kubectl braid lint` and for admission.
//!
//! The rules about one config are Multus's and `braid_netconf`'s. Those here need more than one object.

pub(crate) mod collisions;
mod definition;
mod macs;
pub mod ordinals;
pub mod placement;
pub mod pods;

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};

use braid_cni::Finding;
use serde::Serialize;

pub use self::definition::{Definition, Definitions};
use self::placement::Placement;
use self::pods::{Catalog, PodSpec};

/// Where a finding is.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Location {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<usize>,
    /// Such as `network default/lan` or `deployment shop/web`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
}

/// Every finding on `networks` and `pods`. `others` are networks that are not to be checked themselves, and `primaries`
/// names those that some pod has as its primary.
pub fn check<'a>(
    networks: &'a [(Location, Definition)],
    others: &'a [(Location, Definition)],
    primaries: &HashSet<String>,
    pods: &'a [(PodSpec, Option<Placement>)],
    catalog: &Catalog<'_>,
) -> Vec<(&'a Location, Finding)> {
    let (mut earlier_versions, mut all) = (HashMap::new(), Vec::new());
    for (location, definition) in networks.iter().filter(|(_, each)| !each.config.trim().is_empty()) {
        // A file as it lies on a node is most often the primary's.
        let is_primary = definition.namespace.is_empty() || primaries.contains(&definition.qualified_name());
        let mut findings = match &definition.network {
            Some(network) if is_primary => braid_netconf::lint_primary_network(network),
            _ => braid_multus::lint_definition(&definition.name, &definition.config),
        };
        if let Some(new) = definition.network.as_ref().filter(|_| !definition.namespace.is_empty())
            && let Some(old) = earlier_versions.insert(definition.qualified_name(), new)
        {
            findings.extend(braid_netconf::lint_edit(old, new));
        }
        all.extend(findings.into_iter().map(|finding| (location, finding)));
    }
    let placed = pods.iter().filter_map(|(pod, placement)| Some((pod, placement.as_ref()?)));
    let of_pods = pods
        .iter()
        .flat_map(|(pod, _)| pod.check(catalog))
        .chain(macs::find(placed.clone(), &catalog.definitions))
        .chain(ordinals::find(placed, &catalog.definitions));
    all.into_iter().chain(collisions::find(networks, others)).chain(of_pods).collect()
}

/// A finding of something that makes ADD fail.
pub fn error(message: impl Display) -> Finding {
    braid_cni::Error::config(message).into()
}

impl Location {
    /// That of an object in a cluster.
    pub fn named(object: String) -> Self {
        Self { object: Some(object), ..Self::default() }
    }
}

impl Display for Location {
    /// `file:line:column` first, which editors can jump to.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers: String = [self.line, self.column].iter().flatten().map(|number| format!(":{number}")).collect();
        let position = self.file.as_ref().map(|file| format!("{file}{numbers}"));
        f.write_str(&Vec::from_iter(position.into_iter().chain(self.object.clone())).join(": "))
    }
}
