//! daemon-config.json, and the runtime's config that follows from it.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use braid_cni::json::{self, Object};
use braid_cni::{Error, Finding, Result, Version};
use braid_host::file;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::autoconfig::{self, AutoconfigError, PrimaryFinder, RenderedConfig};
use crate::catalog;
use crate::logging::LogKeys;
use crate::settings::{SHIM, Settings, is_blank};

/// The keys without which the shim, while the daemon is down, would not find what the daemon wrote or ran,
/// or wait long enough for it.
const SHARED_KEYS: [&str; 4] = ["addTimeoutSeconds", "binDir", "cniDir", "daemonSocketDir"];
/// The other keys that go into a generated config.
const COPIED_KEYS: [&str; 11] = [
    "auxiliaryCNIChainName",
    "daemonWaitSeconds",
    "forceCNIVersion",
    "globalNamespaces",
    "logFile",
    "logLevel",
    "logOptions",
    "logToStderr",
    "namespaceIsolation",
    "overrideNetworkName",
    "pluginTimeoutSeconds",
];

#[derive(Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Config {
    pub(super) socket_dir: PathBuf,
    pub(super) chroot_dir: PathBuf,
    pub(super) metrics_port: u16,
    pub(super) connection_limit: Option<i64>,
    per_node_certificate: PerNodeCertificate,
    multus_config_file: PathBuf,
    pub(super) cni_config_dir: PathBuf,
    multus_autoconfig_dir: Option<PathBuf>,
    #[serde(rename = "multusMasterCNI")]
    primary_file_name: String,
    cni_version: String,
    override_network_name: bool,
    rename_conf_file: bool,
    pub(super) skip_config_watch: bool,
    r#type: String,
    capabilities: Object,
    /// The whole file, which is laid over the config of every call.
    #[serde(skip)]
    pub(super) overlay: Object,
}

/// Upstream's way to keep a node to its own pods. The chart's admission policies do that with the service account's
/// token, so no certificate is asked for, and the other keys are not read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PerNodeCertificate {
    enabled: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket_dir: "/run/multus/".into(),
            chroot_dir: "/".into(),
            metrics_port: 9631,
            connection_limit: None,
            per_node_certificate: PerNodeCertificate::default(),
            multus_config_file: "auto".into(),
            cni_config_dir: "/etc/cni/net.d".into(),
            multus_autoconfig_dir: None,
            primary_file_name: String::new(),
            cni_version: String::new(),
            override_network_name: false,
            rename_conf_file: false,
            skip_config_watch: false,
            r#type: SHIM.into(),
            capabilities: Object::new(),
            overlay: Object::new(),
        }
    }
}

impl Config {
    pub(super) fn load(path: &Path) -> Result<Self> {
        let missing =
            || Error::config(format!("{} does not exist; name the daemon's config with -config", path.display()));
        let text = file::read(path, json::MAX_INPUT)?.ok_or_else(missing)?;
        Self::new(json::parse(&text, &path.display().to_string())?).map_err(|error| error.within(path.display()))
    }

    fn new(mut value: Value) -> Result<Self> {
        if let Some(object) = value.as_object_mut() {
            object.retain(|_, value| !is_blank(value));
        }
        let config = Self { overlay: value.as_object().cloned().unwrap_or_default(), ..json::decode(&value)? };
        if config.connection_limit.is_some_and(|limit| limit <= 0) {
            return Err(Error::config("\"connectionLimit\" must be 1 or more"));
        }
        if !config.chroot_dir.is_dir() {
            return Err(Error::config(format!("\"chrootDir\" {} is not a folder", config.chroot_dir.display())));
        }
        config.cni_version.parse::<Version>()?;
        config.settings(&Value::Null).map(|_| config)
    }

    /// The keys that are ignored, and that their author may count on.
    pub(super) fn warnings(&self) -> Vec<Finding> {
        let replaced = "\"perNodeCertificate\" has no effect: the service account is used, and the chart's nodeRestriction keeps it to this node's pods";
        let replaced = self.per_node_certificate.enabled.then(|| Finding::warning(replaced));
        self.misspellings().into_iter().chain(replaced).collect()
    }

    /// The keys that look like a misspelling of one that is not ignored.
    pub(super) fn misspellings(&self) -> Vec<Finding> {
        let (config, mut findings) = (Value::from(self.overlay.clone()), Vec::new());
        // Values of the wrong type have been refused by now.
        let _ = json::decode_noting::<Self>(&config, "", &mut findings);
        let _ = json::decode_noting::<Settings>(&config, "", &mut findings);
        let _ = json::decode_noting::<LogKeys>(&config, "", &mut findings);
        findings.dedup();
        findings
    }

    pub(super) fn concurrency_limit(&self) -> Option<NonZeroU16> {
        NonZeroU16::new(self.connection_limit?.try_into().unwrap_or(u16::MAX))
    }

    /// The settings for a call whose config is `config`.
    pub(super) fn settings(&self, config: &Value) -> Result<Settings> {
        Settings::new(config, &self.overlay)
    }

    /// The settings for calls that come by way of `rendered`.
    pub(super) fn settings_for(&self, rendered: &RenderedConfig) -> Result<Settings> {
        let network = rendered.network()?;
        let mut plugin = network.plugins.into_iter().next().map(|plugin| plugin.config).unwrap_or_default();
        json::set(&mut plugin, "cniVersion", network.version.as_str());
        self.settings(&plugin.into())
    }

    pub(super) fn finder(&self) -> PrimaryFinder {
        let dir = self.multus_autoconfig_dir.as_ref().unwrap_or(&self.cni_config_dir);
        PrimaryFinder::new(dir, &self.primary_file_name, self.rename_conf_file)
    }

    pub(super) fn render(&self, finder: &mut PrimaryFinder) -> Result<RenderedConfig, AutoconfigError> {
        if self.multus_config_file != Path::new("auto") {
            return self.with_shared_keys(RenderedConfig::copy_of(&self.multus_config_file)?);
        }
        let (path, _) = finder.primary()?;
        let primary = catalog::load_with_drop_ins(&path)?;
        let mut capabilities = self.capabilities.clone();
        capabilities.extend(autoconfig::capabilities(&primary));
        let mut config = json!({
            "cniVersion": if self.cni_version.is_empty() { primary.version.as_str() } else { &self.cni_version },
            "name": if self.override_network_name { &primary.name } else { autoconfig::NETWORK_NAME },
            "type": self.r#type,
            "capabilities": capabilities,
            "clusterNetwork": path.to_string_lossy(),
        });
        for (key, value) in self.given(&SHARED_KEYS).chain(self.given(&COPIED_KEYS)) {
            config[key] = value.clone();
        }
        Ok(RenderedConfig { file_name: autoconfig::CONF.into(), text: format!("{config}\n").into() })
    }

    fn with_shared_keys(&self, copy: RenderedConfig) -> Result<RenderedConfig, AutoconfigError> {
        if self.given(&SHARED_KEYS).next().is_none() {
            return Ok(copy);
        }
        let mut config = json::parse(&copy.text, "the Multus config")?;
        let plugin = config.pointer("/plugins/0").map_or("", |_| "/plugins/0");
        if let Some(plugin) = config.pointer_mut(plugin).and_then(Value::as_object_mut) {
            self.given(&SHARED_KEYS).for_each(|(key, value)| json::set(plugin, key, value.clone()));
        }
        Ok(RenderedConfig { text: format!("{config}\n").into(), ..copy })
    }

    fn given<'a>(&'a self, keys: &'a [&'a str]) -> impl Iterator<Item = (&'a str, &'a Value)> {
        keys.iter().filter_map(|key| Some((*key, json::get(&self.overlay, key)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_misspelt_key_draws_a_warning() {
        let config = json!({"namespaceIsolaton": true, "loglevl": "debug", "socketDirs": "/a", "comment": "ours",
            "socketDir": "/a", "daemonSocketDir": "/a", "cniConfigDir": "/a", "confDir": "/a", "cniDir": "/a",
            "binDir": "/a", "logFile": "/a", "cniVersion": "0.3.1", "cleanupConfigOnExit": true, "enablePprof": true});
        let findings = Config::new(config).unwrap().misspellings();
        let meant: Vec<_> = findings.iter().filter_map(|finding| finding.message.split('"').nth(3)).collect();
        assert_eq!(meant, ["socketDir", "namespaceIsolation", "logLevel"]);
    }

    #[test]
    fn upstreams_per_node_certificate_is_accepted_with_a_warning_that_names_its_replacement() {
        let warnings = |enabled: bool| {
            let keys = json!({"enabled": enabled, "bootstrapKubeconfig": "/a", "certDir": "/b", "certDuration": "24h"});
            Config::new(json!({"perNodeCertificate": keys})).unwrap().warnings()
        };
        assert_eq!(warnings(false), []);
        assert!(matches!(&warnings(true)[..], [only] if only.message.contains("nodeRestriction")));
    }
}
