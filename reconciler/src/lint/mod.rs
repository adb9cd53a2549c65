//! What is wrong with networks and with pods' annotations, for `kubectl braid lint` and for admission.
//!
//! The rules about one config are Multus's and `braid_netconf`'s. Those here need more than one object.

pub(crate) mod collisions;
mod definition;
pub mod pods;

use std::fmt::{self, Display};

use braid_cni::Finding;
use serde::Serialize;

pub use self::definition::{Definition, Definitions};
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

/// Every finding on `networks` and `pods`. `others` are networks that are not to be checked themselves.
pub fn check<'a>(
    networks: &'a [(Location, Definition)],
    others: &'a [(Location, Definition)],
    pods: &'a [PodSpec],
    catalog: &Catalog<'_>,
) -> Vec<(&'a Location, Finding)> {
    let with_config = networks.iter().filter(|(_, each)| !each.config.trim().is_empty());
    let of_configs = with_config.flat_map(|(location, each)| {
        braid_multus::lint_definition(&each.name, &each.config).into_iter().map(move |finding| (location, finding))
    });
    let of_pods = pods.iter().flat_map(|pod| pod.check(catalog));
    of_configs.chain(collisions::find(networks, others)).chain(of_pods).collect()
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
