//! The config of `flannel`, and the config that it makes for its delegate.

mod subnet_env;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use braid_cni::json::{self, Object};
use braid_cni::runtime::PluginConfig;
use braid_cni::{Call, Error, Finding, Result, Route};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::subnet_env::SubnetEnv;
use crate::config::{Config, key_or_default};
use crate::{ipam_claim, pod_identity};

pub(crate) const TYPE: &str = "flannel";
/// Keys of a delegate that are often put one level too high.
const DELEGATE_KEYS: [&str; 8] =
    ["bridge", "dns", "forceAddress", "hairpinMode", "ipMasq", "isDefaultGateway", "isGateway", "mtu"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Flannel {
    name: String,
    cni_version: String,
    subnet_file: String,
    /// Read by [`directory`]. It is here so that a wrong type or a misspelling is noticed.
    #[serde(rename = "dataDir")]
    _data_dir: String,
    delegate: Object,
    ipam: Object,
    runtime_config: Option<Object>,
    interface_mac: Option<Value>,
    ipam_claim: Option<Value>,
}

impl Flannel {
    pub fn subnet_file(&self) -> &Path {
        Path::new(if self.subnet_file.is_empty() { "/run/flannel/subnet.env" } else { &self.subnet_file })
    }

    /// The delegate's config. With the default `env` it has no addresses, which is enough to clean up or to lint.
    pub fn delegate(&self, env: &SubnetEnv) -> Result<PluginConfig> {
        let mut config = self.delegate.clone();
        let kind = json::get(&config, "type").map(|kind| json::decode_at(kind, "delegate.type")).transpose()?;
        let kind: String = kind.unwrap_or_else(|| "bridge".to_owned());
        json::set(&mut config, "type", kind.as_str());
        json::set(&mut config, "name", self.name.as_str());
        if !self.cni_version.is_empty() {
            json::set(&mut config, "cniVersion", self.cni_version.as_str());
        }
        set_default(&mut config, "ipMasq", !env.masquerades);
        set_default(&mut config, "mtu", env.mtu);
        if kind == "bridge" {
            set_default(&mut config, "isGateway", true);
        }
        for (key, from_runtime) in [
            ("runtimeConfig", self.runtime_config.clone().map(Value::from)),
            (pod_identity::INTERFACE_MAC_KEY, self.interface_mac.clone()),
            (ipam_claim::KEY, self.ipam_claim.clone()),
        ] {
            if let Some(value) = from_runtime {
                json::set(&mut config, key, value);
            }
        }
        json::set(&mut config, "ipam", self.ipam_section(env)?);
        Ok(PluginConfig { kind, capabilities: Vec::new(), config })
    }

    fn ipam_section(&self, env: &SubnetEnv) -> Result<Object> {
        let mut ipam = self.ipam.clone();
        set_default(&mut ipam, "type", "host-local");
        json::take(&mut ipam, "ranges");
        if !env.subnets.is_empty() {
            let sets = env.subnets.iter().map(|subnet| json!([{"subnet": subnet.to_string()}]));
            json::set(&mut ipam, "ranges", Value::from_iter(sets));
        }
        let routes = json::get(&ipam, "routes").map(|routes| json::decode_at(routes, "ipam.routes")).transpose()?;
        let mut routes: Vec<Route> = routes.unwrap_or_default();
        routes.extend(env.networks.iter().map(|network| Route::new(*network, None)));
        json::set(&mut ipam, "routes", json!(routes));
        Ok(ipam)
    }
}

impl Config for Flannel {
    fn validate(&self) -> Result<()> {
        if let Some(key) = ["name", "ipam"].into_iter().find(|key| json::get(&self.delegate, key).is_some()) {
            return Err(Error::config(format!("delegate.{key} is flannel's to set; move it beside \"delegate\"")));
        }
        for (section, key) in [(&self.delegate, "delegate"), (&self.ipam, "ipam")] {
            if json::get(section, "type").is_some_and(|kind| kind == TYPE) {
                return Err(Error::config(format!("{key}.type is \"flannel\", which would call itself; remove it")));
            }
        }
        let kind = self.delegate(&SubnetEnv::default())?.kind;
        if kind.is_empty() || kind.contains('/') {
            return Err(Error::config("delegate.type must be a plugin's file name; remove it to use bridge"));
        }
        Ok(())
    }
}

/// As upstream, a key that is `null` counts as set, and leaves the choice to the delegate.
fn set_default(object: &mut Object, key: &str, value: impl Into<Value>) {
    if !object.keys().any(|name| name.eq_ignore_ascii_case(key)) {
        object.insert(key.to_owned(), value.into());
    }
}

/// Where the delegates' configs are saved.
pub fn directory(call: &Call) -> PathBuf {
    let data_dir: String = key_or_default(call, "dataDir");
    if data_dir.is_empty() { "/var/lib/cni/flannel".into() } else { data_dir.into() }
}

/// The plugin that does the work: the delegate of a valid `flannel`, and otherwise `plugin` itself.
pub(crate) fn or_delegate(plugin: &PluginConfig) -> Cow<'_, PluginConfig> {
    delegate_of(plugin).map_or(Cow::Borrowed(plugin), Cow::Owned)
}

/// What can be known of a `flannel`'s delegate away from a node.
pub(crate) fn delegate_of(plugin: &PluginConfig) -> Option<PluginConfig> {
    let config = (plugin.kind == TYPE).then(|| Value::from(plugin.config.clone()))?;
    let flannel: Flannel = json::decode(&config).ok()?;
    let mut delegate = flannel.validate().and_then(|()| flannel.delegate(&SubnetEnv::default())).ok()?;
    // This tells host-local's parser that its ranges come later.
    json::set(&mut delegate.config, "capabilities", json!({"ipRanges": true}));
    Some(delegate)
}

/// Finds keys that never reach the delegate.
pub(crate) fn lint_ignored_keys(config: &Object) -> Vec<Finding> {
    let misplaced = DELEGATE_KEYS.into_iter().filter(|key| json::get(config, key).is_some());
    let mut findings: Vec<_> =
        misplaced.map(|key| Finding::warning(format!("key {key:?} is ignored; move it into \"delegate\""))).collect();
    if json::get(config, "ipam").and_then(|ipam| json::get(ipam.as_object()?, "ranges")).is_some() {
        findings.push(Finding::warning("key \"ipam.ranges\" is replaced by the node's flannel subnets; remove it"));
    }
    findings
}

#[cfg(test)]
mod tests {
    use braid_cni::Severity::{Error, Warning};
    use braid_cni::runtime::Network;

    use super::*;
    use crate::{lint_network, lint_primary_network};

    fn network(mut keys: Value) -> Network {
        (keys["name"], keys["type"]) = ("n".into(), TYPE.into());
        Network::new(keys).unwrap()
    }

    #[test]
    fn the_usual_configs_draw_no_finding() {
        for keys in [
            json!({}),
            json!({"delegate": {"hairpinMode": true, "forceAddress": true, "isDefaultGateway": true}}),
            json!({"subnetFile": "/run/b.env", "dataDir": "/var/lib/b", "ipam": {"routes": [{"dst": "10.96.0.0/12"}]}}),
            json!({"ipam": {"type": "host-local", "routes": [{"dst": "10.96.0.0/12", "gw": "10.42.0.9"}]}}),
            json!({"delegate": {"type": "ipvlan", "master": "eth1"}}),
            json!({"delegate": {"type": "ptp"}, "stableMac": true}),
            json!({"delegate": {"type": "calico", "mtu": "auto"}}),
        ] {
            assert_eq!(lint_primary_network(&network(keys.clone())), [], "{keys}");
        }
    }

    #[test]
    fn each_mistake_draws_one_finding() {
        for (keys, severity, expected) in [
            (json!({"subnetFiel": "/a"}), Warning, "did you mean \"subnetFile\"?"),
            (json!({"hairpinMode": true}), Warning, "move it into \"delegate\""),
            (json!({"ipam": {"ranges": []}}), Warning, "is replaced by the node's flannel subnets"),
            (json!({"delegate": {"hairpinMod": true}}), Warning, "did you mean \"hairpinMode\"? (flannel's delegate)"),
            (json!({"delegate": {"type": "brigde"}}), Warning, "did you mean \"bridge\"?"),
            (json!({"delegate": {"type": "macvlan"}}), Warning, "name the link, or its subnet"),
            (json!({"delegate": {"isDefaultGateway": true}}), Warning, "a second default route"),
            (json!({"ipam": {"routes": [{"dst": "0.0.0.0/0"}]}}), Warning, "a second default route"),
            (json!({"delegate": {"vlan": 5000}}), Error, "vlan 5000 is outside"),
            (json!({"delegate": {"ipam": {}}}), Error, "delegate.ipam is flannel's to set"),
            (json!({"delegate": {"type": 1}}), Error, "delegate.type"),
            (json!({"delegate": {"type": "../sh"}}), Error, "must be a plugin's file name"),
            (json!({"delegate": {"type": TYPE}}), Error, "would call itself"),
            (json!({"ipam": {"type": TYPE}}), Error, "would call itself"),
            (json!({"ipam": {"routes": [{"dst": "10.0.0.0"}]}}), Error, "ipam.routes[0].dst"),
            (json!({"stableMac": true, "delegate": {"type": "ipvlan", "master": "a"}}), Error, "with ipvlan"),
        ] {
            let found = lint_network(&network(keys.clone()));
            let is_expected = |only: &Finding| only.severity == severity && only.message.contains(expected);
            assert!(matches!(&found[..], [only] if is_expected(only)), "{keys}: {found:?}");
        }
    }
}
