//! Multus's own config, as the runtime hands it over on stdin.

use std::path::PathBuf;
use std::time::Duration;

use braid_cni::json::{self, Object};
use braid_cni::{Code, Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::selection::Selection;

/// The `type` of the config in thick mode, and the shim's name.
pub(crate) const SHIM: &str = "multus-shim";
/// The `type` of the config in thin mode.
pub(crate) const THIN: &str = "multus";

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Settings {
    pub(crate) cni_version: String,
    #[serde(rename = "forceCNIVersion")]
    pub(crate) force_cni_version: bool,
    pub(crate) delegates: Vec<Value>,
    pub(crate) cluster_network: String,
    pub(crate) default_networks: Vec<String>,
    pub(crate) system_namespaces: Vec<String>,
    pub(crate) multus_namespace: String,
    #[serde(rename = "auxiliaryCNIChainName")]
    pub(crate) auxiliary_chain: String,
    pub(crate) namespace_isolation: bool,
    global_namespaces: String,
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) conf_dir: PathBuf,
    pub(crate) cni_dir: PathBuf,
    pub(crate) bin_dir: PathBuf,
    pub(crate) daemon_socket_dir: PathBuf,
    #[serde(rename = "readinessindicatorfile")]
    pub(crate) readiness_file: Option<PathBuf>,
    /// This and the next three are for `keepClusterRoutes`: ranges or addresses, separated by commas.
    #[serde(rename = "clusterCIDR")]
    pub(crate) cluster_cidr: String,
    #[serde(rename = "serviceCIDR")]
    pub(crate) service_cidr: String,
    #[serde(rename = "clusterDNS")]
    pub(crate) cluster_dns: String,
    pub(crate) cluster_routes: String,
    plugin_timeout_seconds: u32,
    add_timeout_seconds: Option<u32>,
    daemon_wait_seconds: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cni_version: String::new(),
            force_cni_version: false,
            delegates: Vec::new(),
            cluster_network: String::new(),
            default_networks: Vec::new(),
            system_namespaces: vec!["kube-system".into()],
            multus_namespace: "kube-system".into(),
            auxiliary_chain: String::new(),
            namespace_isolation: false,
            global_namespaces: "default".into(),
            kubeconfig: None,
            conf_dir: "/etc/cni/multus/net.d".into(),
            cni_dir: "/var/lib/cni/multus".into(),
            bin_dir: "/opt/cni/bin".into(),
            daemon_socket_dir: "/run/multus/".into(),
            readiness_file: None,
            cluster_cidr: String::new(),
            service_cidr: String::new(),
            cluster_dns: String::new(),
            cluster_routes: String::new(),
            plugin_timeout_seconds: 90,
            add_timeout_seconds: None,
            daemon_wait_seconds: 30,
        }
    }
}

impl Settings {
    /// Reads `config` with each key of `overlay`, the daemon's own config, laid over it.
    pub(crate) fn new(config: &Value, overlay: &Object) -> Result<Self> {
        let mut merged = config.as_object().cloned().unwrap_or_default();
        for (key, value) in overlay.iter().filter(|(_, value)| !value.is_null()) {
            json::set(&mut merged, key, value.clone());
        }
        merged.retain(|_, value| !is_blank(value));
        let settings: Self = json::decode(&merged.into())?;
        let timeouts = [
            ("pluginTimeoutSeconds", Some(settings.plugin_timeout_seconds)),
            ("addTimeoutSeconds", settings.add_timeout_seconds),
        ];
        if let Some((key, _)) = timeouts.iter().find(|(_, seconds)| *seconds == Some(0)) {
            return Err(Error::config(format!("{key:?} must be 1 or more")));
        }
        Ok(settings)
    }

    pub(crate) fn plugin_timeout(&self) -> Duration {
        Duration::from_secs(self.plugin_timeout_seconds.into())
    }

    /// By default a hung ADD and a hung DEL to undo it both fit.
    pub(crate) fn add_timeout(&self) -> Duration {
        let default = (self.plugin_timeout() * 2 + Duration::from_secs(20)).max(Duration::from_secs(200));
        self.add_timeout_seconds.map_or(default, |seconds| Duration::from_secs(seconds.into()))
    }

    pub(crate) fn daemon_wait(&self) -> Duration {
        Duration::from_secs(self.daemon_wait_seconds.into())
    }

    /// The `defaultNetworks` that a pod in `namespace` gets.
    pub(crate) fn default_networks_in(&self, namespace: &str) -> &[String] {
        let exempt = self.cluster_network.is_empty() || self.system_namespaces.iter().any(|name| name == namespace);
        if exempt { &[] } else { &self.default_networks }
    }

    /// Applies `namespaceIsolation` to a network that a pod in `namespace` names.
    pub(crate) fn check_isolation(&self, selection: &Selection, namespace: &str) -> Result<()> {
        let mut open = self.global_namespaces.split(',').map(str::trim).chain([namespace]);
        if !self.namespace_isolation || open.any(|name| name == selection.namespace) {
            return Ok(());
        }
        let message = format!(
            "namespace isolation enabled, annotation violates permission: a pod in {namespace} may not use network {}; \
             copy it there or add {} to globalNamespaces",
            selection.qualified_name(),
            selection.namespace
        );
        Err(Error::new(Code::INVALID_CONFIG, message))
    }
}

/// Go cannot tell an empty string or list from an absent key, and charts render both.
pub(crate) fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(str::is_empty) || value.as_array().is_some_and(Vec::is_empty)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_daemons_keys_win_in_any_letter_case_and_blank_ones_take_the_default() {
        let overlay = json!({"BINDIR": "/daemon", "cniDir": "", "confDir": null});
        let config = json!({"binDir": "/shim", "confDir": "/nets", "systemNamespaces": []});
        let settings = Settings::new(&config, overlay.as_object().unwrap()).unwrap();
        assert_eq!(settings, Settings { bin_dir: "/daemon".into(), conf_dir: "/nets".into(), ..Settings::default() });
    }

    #[test]
    fn a_list_of_global_namespaces_replaces_default() {
        let permits = |globals: &str, namespace: &str| {
            let config = json!({"namespaceIsolation": true, "globalNamespaces": globals});
            let selection = Selection { namespace: namespace.into(), name: "n".into(), ..Selection::default() };
            Settings::new(&config, &Object::new()).unwrap().check_isolation(&selection, "home").is_ok()
        };
        assert!(permits("", "home") && permits("", "default") && !permits("", "other"));
        assert!(permits("a, other", "other") && permits("a", "home") && !permits("a, other", "default"));
    }
}
