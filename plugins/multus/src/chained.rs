//! Plugins that other installers, such as Istio's and Linkerd's, chain after Multus in the runtime's config.
//!
//! They turn a config of one plugin into a list, append their own, and write it again whenever it goes missing.

use braid_cni::json::{self, Object};
use braid_cni::runtime::{Network, PluginConfig};
use serde_json::Value;

use crate::catalog::is_multus_plugin;

/// In a list of several plugins that Multus wrote, their types. It tells one that has since been taken out of the
/// operator's config from another installer's.
const OWN_TYPES: &str = "multusOwnPlugins";
/// A list's own keys, which a plugin keeps when a config is turned into a list.
const LIST_KEYS: [&str; 2] = ["name", "cniVersion"];

/// The config to write for `ours`, if it differs from `ours`. It keeps what others have chained in the `installed` one.
///
/// With them it also keeps that list's name and version, which their installer chose to suit its plugin.
pub(crate) fn merge(ours: &Network, installed: Option<&Network>) -> Option<Value> {
    let is_ours = |plugin: &PluginConfig| {
        let noted = installed.and_then(|list| list.config[OWN_TYPES].as_array());
        is_multus_plugin(plugin)
            || ours.plugins.iter().any(|own| own.kind == plugin.kind)
            || noted.is_some_and(|kinds| kinds.iter().any(|kind| *kind == *plugin.kind))
    };
    let shared = installed.filter(|list| list.plugins.iter().any(is_ours) && !list.plugins.iter().all(is_ours));
    if shared.is_none() && ours.plugins.len() == 1 {
        return None;
    }
    let mut config = shared.unwrap_or(ours).config.as_object()?.clone();
    if let Some(list) = shared {
        let first = list.plugins.iter().position(is_ours)?;
        let others = list.plugins.iter().filter(|plugin| !is_ours(plugin));
        let mut plugins: Vec<_> = others.map(|plugin| plugin.config.clone()).collect();
        // An installer's own rendering of an unchanged plugin stays, so that nothing is written.
        let as_installed = |own: &PluginConfig| {
            let same = list.plugins.iter().find(|plugin| in_list(plugin) == in_list(own));
            same.map_or_else(|| in_list(own), |plugin| plugin.config.clone())
        };
        plugins.splice(first..first, ours.plugins.iter().map(as_installed));
        config.insert("plugins".into(), plugins.into());
    }
    config.remove(OWN_TYPES);
    if ours.plugins.len() > 1 {
        config.insert(OWN_TYPES.into(), ours.plugins.iter().map(|plugin| plugin.kind.as_str()).collect());
    }
    Some(config.into())
}

fn in_list(plugin: &PluginConfig) -> Object {
    let mut config = plugin.config.clone();
    LIST_KEYS.iter().for_each(|key| drop(json::take(&mut config, key)));
    config
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn list(kinds: &[&str]) -> Network {
        let plugins: Vec<_> = kinds.iter().map(|kind| json!({"type": kind})).collect();
        Network::new(json!({"name": "n", "cniVersion": "1.0.0", "plugins": plugins})).unwrap()
    }

    fn kinds(config: &Value) -> Vec<String> {
        Network::new(config.clone()).unwrap().plugins.into_iter().map(|plugin| plugin.kind).collect()
    }

    #[test]
    fn a_change_of_mode_keeps_others_in_their_places() {
        let merged = merge(&list(&["multus-shim"]), Some(&list(&["before", "multus", "after"]))).unwrap();
        assert_eq!(kinds(&merged), ["before", "multus-shim", "after"]);
    }

    #[test]
    fn a_plugin_that_the_operator_took_out_of_the_config_goes() {
        let mut written = merge(&list(&["multus", "portmap"]), None).unwrap();
        assert_eq!(merge(&list(&["multus"]), Some(&Network::new(written.clone()).unwrap())), None);
        written["plugins"].as_array_mut().unwrap().push(json!({"type": "mesh"}));
        let merged = merge(&list(&["multus"]), Some(&Network::new(written).unwrap())).unwrap();
        assert_eq!(kinds(&merged), ["multus", "mesh"]);
    }

    #[test]
    fn a_config_without_multus_contributes_no_plugins() {
        assert_eq!(merge(&list(&["multus"]), Some(&list(&["bridge", "portmap"]))), None);
    }
}
