//! `keepClusterRoutes`, a key at a network's top level that Multus reads and the plugins ignore.

use braid_cni::runtime::Network;
use braid_cni::{Finding, Result, json};
use serde::Deserialize;

pub const KEY: &str = "keepClusterRoutes";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    keep_cluster_routes: bool,
}

/// Whether the network has `"keepClusterRoutes": true`.
pub fn is_requested(network: &Network) -> Result<bool> {
    json::decode(&network.config).map(|keys: Keys| keys.keep_cluster_routes)
}

/// Finds the key misspelt, of the wrong type, or in a place where nothing reads it.
pub(crate) fn lint(network: &Network) -> Vec<Finding> {
    let mut findings = Vec::new();
    let decoded = json::decode_noting::<Keys>(&network.config, "", &mut findings);
    findings.extend(decoded.err().map(Finding::from));
    for (index, plugin) in network.plugins.iter().enumerate() {
        let place = if network.is_list { format!("plugins[{index}].") } else { String::new() };
        let ipam = json::get(&plugin.config, "ipam").and_then(|ipam| ipam.as_object());
        for (object, within) in [(network.is_list.then_some(&plugin.config), ""), (ipam, "ipam.")] {
            if object.is_some_and(|object| json::get(object, KEY).is_some()) {
                let message = format!("key \"{place}{within}{KEY}\" is ignored; move it to the config's top level");
                findings.push(Finding::warning(message));
            }
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use braid_cni::Severity;
    use serde_json::{Value, json};

    use super::*;
    use crate::lint_network;

    fn network(mut config: Value) -> Network {
        config["name"] = "n".into();
        Network::new(config).unwrap()
    }

    #[test]
    fn the_key_counts_at_the_top_level_of_a_plugin_or_a_list_whoever_wrote_the_plugin() {
        for config in [json!({"type": "sriov", KEY: true}), json!({"plugins": [{"type": "bridge"}], KEY: true})] {
            let network = network(config);
            assert_eq!((is_requested(&network), lint_network(&network)), (Ok(true), vec![]));
        }
        assert_eq!(is_requested(&network(json!({"plugins": [{"type": "macvlan", KEY: true}]}))), Ok(false));
    }

    #[test]
    fn each_mistake_with_the_key_draws_one_finding_that_names_it() {
        for (config, severity, expected) in [
            (json!({"type": "bridge", KEY: "yes"}), Severity::Error, KEY),
            (json!({"type": "sriov", "keepClusterRoute": true}), Severity::Warning, "mean \"keepClusterRoutes\"?"),
            (json!({"plugins": [{"type": "sriov", KEY: true}]}), Severity::Warning, "\"plugins[0].keepClusterRoutes\""),
            (json!({"type": "sriov", "ipam": {KEY: true}}), Severity::Warning, "\"ipam.keepClusterRoutes\" is ignored"),
        ] {
            let found = lint_network(&network(config));
            let is_expected = |only: &Finding| only.severity == severity && only.message.contains(expected);
            assert!(matches!(&found[..], [only] if is_expected(only)), "{found:?}");
        }
    }
}
