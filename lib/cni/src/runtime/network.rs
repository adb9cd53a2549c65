//! A network's config: one plugin, or a list of them.

use serde::Deserialize;
use serde_json::Value;

use crate::json::{self, Object};
use crate::{Error, Result, Version, names};

/// A conf or a conflist, with every key kept for the plugins.
#[derive(Debug, Clone, PartialEq)]
pub struct Network {
    /// The config's `name`.
    pub name: String,
    /// The newest known version among `cniVersion` and `cniVersions`.
    pub version: Version,
    /// The plugins in ADD order. There is at least one.
    pub plugins: Vec<PluginConfig>,
    /// Whether the config is a conflist.
    pub is_list: bool,
    pub disable_check: bool,
    pub disable_gc: bool,
    /// The config that this was parsed from.
    pub config: Value,
}

/// One plugin of a network.
#[derive(Debug, Clone, PartialEq)]
pub struct PluginConfig {
    /// Its `type`: the executable's name.
    pub kind: String,
    /// The `runtimeConfig` keys that it asks for.
    pub capabilities: Vec<String>,
    /// Its object, whole.
    pub config: Object,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Header {
    name: String,
    r#type: String,
    cni_version: String,
    cni_versions: Vec<String>,
    disable_check: Value,
    #[serde(rename = "disableGC")]
    disable_gc: Value,
}

impl Network {
    /// Parses a config. An object with a `type` is one plugin; any other needs `plugins`.
    pub fn new(config: Value) -> Result<Self> {
        let header: Header = json::decode(&config)?;
        names::check_network(&header.name)?;
        let is_list = header.r#type.is_empty();
        let plugins = if is_list { listed_plugins(&config)? } else { vec![PluginConfig::new(&config, "")?] };
        let mut offered = header.cni_versions.iter().chain([&header.cni_version]).filter(|text| !text.is_empty());
        let version = match offered.clone().filter_map(|text| text.parse().ok()).max() {
            Some(best) => best,
            None => offered.next_back().map_or("", String::as_str).parse()?,
        };
        let (disable_check, disable_gc) = (is_set(&header.disable_check), is_set(&header.disable_gc));
        Ok(Self { name: header.name, version, plugins, is_list, disable_check, disable_gc, config })
    }

    /// What `plugin` gets on stdin, before any keys that belong to the verb.
    pub(super) fn input_for(&self, plugin: &PluginConfig, capability_args: &Object) -> Object {
        let mut input = plugin.config.clone();
        json::set(&mut input, "name", self.name.as_str());
        json::set(&mut input, "cniVersion", self.version.as_str());
        let asked = capability_args.iter().filter(|(key, _)| plugin.capabilities.contains(key));
        let runtime_config: Object = asked.map(|(key, value)| (key.clone(), value.clone())).collect();
        if !runtime_config.is_empty() {
            json::set(&mut input, "runtimeConfig", runtime_config);
        }
        input
    }
}

impl PluginConfig {
    fn new(config: &Value, path: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Keys {
            #[serde(default)]
            r#type: String,
            #[serde(default)]
            capabilities: std::collections::BTreeMap<String, bool>,
        }
        let declared: Keys = json::decode_at(config, path)?;
        if declared.r#type.is_empty() {
            return Err(Error::config(format!("{path} has no \"type\"")));
        }
        let capabilities = declared.capabilities.into_iter().filter_map(|(key, on)| on.then_some(key)).collect();
        Ok(Self { kind: declared.r#type, capabilities, config: config.as_object().cloned().unwrap_or_default() })
    }
}

fn listed_plugins(config: &Value) -> Result<Vec<PluginConfig>> {
    let listed = config.as_object().and_then(|list| json::get(list, "plugins")).and_then(Value::as_array);
    let Some(listed) = listed.filter(|plugins| !plugins.is_empty()) else {
        return Err(Error::config("the network config needs a \"type\", or a list of \"plugins\" that is not empty"));
    };
    listed.iter().enumerate().map(|(index, plugin)| PluginConfig::new(plugin, &format!("plugins[{index}]"))).collect()
}

/// Version 0.4.0 of the specification made these switches strings, so both forms are in use.
fn is_set(switch: &Value) -> bool {
    switch.as_bool().or_else(|| switch.as_str().map(|text| text.eq_ignore_ascii_case("true"))).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_plugin_gets_its_own_keys_the_lists_identity_and_only_what_it_asked_for() {
        let network = Network::new(json!({"name": "n", "cniVersions": ["0.4.0", "1.0.0", "7.0.0"], "plugins": [
            {"type": "a", "Name": "stale", "own": {"x": null}, "capabilities": {"ips": true, "mac": false}}]}))
        .unwrap();
        let offered = json!({"ips": ["10.0.0.1/8"], "mac": "m", "bandwidth": {}});
        let expected = json!({"type": "a", "own": {"x": null}, "capabilities": {"ips": true, "mac": false},
            "name": "n", "cniVersion": "1.0.0", "runtimeConfig": {"ips": ["10.0.0.1/8"]}});
        assert_eq!(Value::from(network.input_for(&network.plugins[0], offered.as_object().unwrap())), expected);
    }

    #[test]
    fn a_config_that_cannot_run_says_why() {
        for (config, cause) in [
            (json!({"type": "a"}), "no \"name\""),
            (json!({"name": "n"}), "needs a \"type\""),
            (json!({"name": "n", "plugins": []}), "needs a \"type\""),
            (json!({"name": "n", "plugins": [{"type": "a"}, null]}), "plugins[1] has no \"type\""),
            (json!({"name": "n", "type": "a", "cniVersion": "2.0.0"}), "\"2.0.0\" is unknown"),
        ] {
            let error = Network::new(config).unwrap_err();
            assert!(error.msg.contains(cause), "{error}");
        }
    }
}
