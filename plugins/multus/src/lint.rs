//! What is wrong or suspect in a NetworkAttachmentDefinition, or in what a pod asks of one. A pod's event at ADD and
//! `kubectl braid lint` both come from here. The rules about each plugin's config are in `braid_netconf`.

use braid_cni::runtime::Network;
use braid_cni::{Finding, Mac, json};
use braid_netconf::{lint_network, lint_primary_network, lint_requested_ips, lint_runtime_keys};

use crate::catalog::parse_definition;
use crate::delegate::{Origin, requested_capabilities};
use crate::selection::Selection;

/// Checks the `spec.config` of the NetworkAttachmentDefinition `name`. Plugins that are not Braid's draw no findings.
pub fn lint_definition(name: &str, config: &str) -> Vec<Finding> {
    match parse_definition(name, config) {
        Ok(network) => lint_network(&network),
        Err(error) => {
            let parsed = crate::limits::parse(config, "").unwrap_or_default();
            let misspelt = parsed.as_object().map(lint_runtime_keys).unwrap_or_default();
            misspelt.into_iter().chain([error.into()]).collect()
        }
    }
}

/// Checks a network that a pod gets, as its primary or beside that.
pub(crate) fn lint_attached(network: &Network, origin: Origin) -> Vec<Finding> {
    if origin == Origin::Primary { lint_primary_network(network) } else { lint_network(network) }
}

impl Selection {
    /// The IPAMClaim, in the pod's namespace, that it names.
    pub fn ipam_claim(&self) -> Option<&str> {
        Some(self.request.ipam_claim.as_str()).filter(|name| !name.is_empty())
    }

    /// The MAC that every pod with this selection gets: the one that it asks for, or else one in the network's config.
    pub fn fixed_mac(&self, network: Option<&Network>) -> Option<Mac> {
        let mut plugins = network.into_iter().flat_map(|network| &network.plugins);
        let configured = || plugins.find_map(|plugin| json::get(&plugin.config, "mac")?.as_str()?.parse().ok());
        self.request.mac.parse().ok().or_else(configured)
    }
}

/// What a pod asks for in `selection` that `network` will not give it, or not keep from other pods.
pub fn lint_selection(selection: &Selection, network: &Network) -> Vec<Finding> {
    // These two also travel in CNI_ARGS.
    let has_other_route = |key: &str| key == "ips" || key == "mac";
    let declared = |key: &String| network.plugins.iter().any(|plugin| plugin.capabilities.contains(key));
    let name = selection.qualified_name();
    let unreserved = lint_requested_ips(network, &name, selection.ips());
    (requested_capabilities(&selection.request).into_iter())
        .filter(|(key, _)| !has_other_route(key) && !declared(key))
        .map(|(key, _)| Finding::warning(format!("{key} is ignored: no plugin of {name} has that capability")))
        .chain(unreserved)
        .chain(crate::ipam_claim::lint(&selection.request, &name, network))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn messages(config: &Value) -> Vec<String> {
        lint_definition("n", &config.to_string()).into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn a_requested_address_that_the_range_may_issue_again_draws_a_warning() {
        let found = |address: &str, reserve: bool| {
            let config = json!({"type": "macvlan", "ipam": {"type": "whereabouts", "range": "10.0.0.0/24",
                "exclude": ["10.0.0.8/32"], "reserve_requested_ips": reserve}});
            let mut selection = Selection::default();
            selection.request.ips = vec![address.to_owned()];
            lint_selection(&selection, &parse_definition("n", &config.to_string()).unwrap())
        };
        let warned = found("10.0.0.7/24", false);
        assert!(matches!(&warned[..], [only] if only.message.contains("requested address 10.0.0.7,")), "{warned:?}");
        for (address, reserve) in [("10.0.0.7/24", true), ("10.0.0.8/24", false), ("10.0.1.7/24", false)] {
            assert!(found(address, reserve).is_empty(), "{address}");
        }
    }

    #[test]
    fn a_config_that_cannot_run_still_has_its_misspelt_key_named() {
        let found = messages(&json!({"tpye": "macvlan"}));
        assert!(found[0].ends_with("did you mean \"type\"?") && found[1].contains("needs a \"type\""), "{found:?}");
    }
}
