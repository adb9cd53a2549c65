//! Which calls wait in line together: those of one verb for one set of networks.

use std::collections::BTreeSet;

use braid_cni::{Code, Error, Verb};

use crate::pod::NetworkAnnotations;
use crate::selection;
use crate::settings::Settings;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Queue {
    pub(super) verb: Verb,
    /// Those besides the node's primary.
    networks: BTreeSet<String>,
}

impl Queue {
    pub(super) fn of_node(verb: Verb) -> Self {
        Self { verb, networks: BTreeSet::new() }
    }

    pub(super) fn of_network(verb: Verb, name: &str) -> Self {
        Self { verb, networks: [name.to_owned()].into() }
    }

    /// Pods whose annotations are unknown or unreadable queue by namespace.
    pub(super) fn of_pod(
        verb: Verb,
        settings: &Settings,
        namespace: &str,
        annotations: Option<&NetworkAnnotations>,
    ) -> Self {
        let named = annotations.and_then(|annotations| {
            let listed = selection::parse_networks(&annotations.networks, namespace, &mut Vec::new()).ok()?;
            let parse = |text| selection::parse_default_network(text, &settings.multus_namespace, &mut Vec::new());
            let own_primary = annotations.default_network.as_deref().map(parse).transpose().ok()?;
            Some(listed.iter().chain(&own_primary).map(selection::Selection::qualified_name).collect())
        });
        let mut networks: BTreeSet<_> = named.unwrap_or_else(|| [format!("the networks of {namespace}")].into());
        networks.extend(settings.default_networks_in(namespace).iter().cloned());
        Self { verb, networks }
    }

    /// Whether its calls need only the node's primary.
    pub(super) fn is_primary_only(&self) -> bool {
        self.networks.is_empty()
    }

    /// The error of a call whose turn did not come.
    pub(super) fn timeout_error(&self) -> Error {
        let names = Vec::from_iter(self.networks.iter().map(String::as_str)).join(", ");
        let (verb, names) = (self.verb, if self.is_primary_only() { "the primary network" } else { &names });
        let message = format!("{verb} timed out in this node's queue; see the events of its other pods on {names}");
        Error::new(Code::TRY_AGAIN, message)
    }
}
