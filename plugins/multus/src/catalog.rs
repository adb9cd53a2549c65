//! Finding a network's config: in a NetworkAttachmentDefinition, by name in a folder, or by path.

use std::path::{Path, PathBuf};

use braid_cni::runtime::{Network, PluginConfig};
use braid_cni::{Code, Error, Result, Version, json, quote};
use braid_host::file;
use braid_host::root::{self, HostRoot};
use serde_json::{Value, json};

use crate::limits;
use crate::settings::{SHIM, Settings, THIN, is_blank};

/// The annotation that ties a NetworkAttachmentDefinition to a device plugin's resource.
pub const RESOURCE_NAME: &str = "k8s.v1.cni.cncf.io/resourceName";

/// What matters of a NetworkAttachmentDefinition.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Definition {
    pub(crate) config: String,
    pub(crate) resource: Option<String>,
}

/// A network, under the name that network-status gives it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ResolvedNetwork {
    pub(crate) name: String,
    pub(crate) network: Network,
    pub(crate) resource: Option<String>,
}

impl From<Network> for ResolvedNetwork {
    fn from(network: Network) -> Self {
        Self { name: network.name.clone(), network, resource: None }
    }
}

/// Who asks for a NetworkAttachmentDefinition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestedBy {
    Pod,
    NodeConfig,
}

/// Where NetworkAttachmentDefinitions come from.
pub(crate) trait Definitions {
    fn definition(&self, namespace: &str, name: &str, requested_by: RequestedBy) -> Result<Option<Definition>>;
}

pub(crate) struct Catalog<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) host: &'a HostRoot,
    pub(crate) definitions: Option<&'a dyn Definitions>,
}

impl Catalog<'_> {
    /// The network of a NetworkAttachmentDefinition, if there is one of that name.
    pub(crate) fn defined(
        &self,
        namespace: &str,
        name: &str,
        requested_by: RequestedBy,
    ) -> Result<Option<ResolvedNetwork>> {
        let Some(definitions) = self.definitions else { return Ok(None) };
        let Some(Definition { config, resource }) = definitions.definition(namespace, name, requested_by)? else {
            return Ok(None);
        };
        let network = if config.trim().is_empty() {
            self.named_on_disk(name).and_then(|found| {
                let dir = root::display(&self.settings.conf_dir);
                found.ok_or_else(|| Error::config(format!("spec.config is empty, and no file in {dir} has its name")))
            })
        } else {
            parse_definition(name, &config)
        };
        let name = format!("{namespace}/{name}");
        let network = network.map_err(|error| error.within(format_args!("network {name}")))?;
        Ok(Some(ResolvedNetwork { name, network, resource }))
    }

    /// The first network of every pod that does not choose its own.
    pub(crate) fn primary(&self) -> Result<ResolvedNetwork> {
        let mut found = match (self.settings.cluster_network.as_str(), self.settings.delegates.first()) {
            ("", None) => return Err(Error::config("the Multus config needs \"delegates\" or \"clusterNetwork\"")),
            ("", Some(config)) => inline(config, 0)?,
            (reference, _) => self.referenced(reference)?,
        };
        if self.settings.force_cni_version && !self.settings.cni_version.is_empty() {
            found.network = with_version(&found.network, &self.settings.cni_version)?;
        }
        Ok(found)
    }

    /// The networks that follow the primary in every pod of `namespace`.
    pub(crate) fn defaults(&self, namespace: &str) -> Result<Vec<ResolvedNetwork>> {
        if self.settings.cluster_network.is_empty() {
            return self.settings.delegates.iter().enumerate().skip(1).map(|(at, config)| inline(config, at)).collect();
        }
        self.settings.default_networks_in(namespace).iter().map(|reference| self.referenced(reference)).collect()
    }

    /// The chain of drop-in plugins that runs after all of a pod's networks, if it has any.
    pub(crate) fn auxiliary(&self) -> Result<Option<ResolvedNetwork>> {
        let Settings { auxiliary_chain: name, cluster_network, cni_version, .. } = self.settings;
        if name.is_empty() {
            return Ok(None);
        }
        if !cluster_network.contains('/') {
            return Err(Error::config("\"auxiliaryCNIChainName\" needs a \"clusterNetwork\" that is a path"));
        }
        let mut plugins = drop_ins(&self.locate(Path::new(cluster_network)).with_file_name(name))?;
        if plugins.is_empty() {
            return Ok(None);
        }
        plugins.insert(0, json!({"type": "passthru"}));
        let version = cni_version.parse::<Version>()?.max(Version::V0_3_0);
        Ok(Some(Network::new(json!({"cniVersion": version, "name": name, "plugins": plugins}))?.into()))
    }

    /// A path in the config may be meant for the daemon's container or for the host.
    pub(crate) fn locate(&self, path: &Path) -> PathBuf {
        if path.exists() { path.to_owned() } else { self.host.locate(path) }
    }

    /// A value of `clusterNetwork` or `defaultNetworks`.
    fn referenced(&self, reference: &str) -> Result<ResolvedNetwork> {
        if !reference.contains('/') {
            let namespace = &self.settings.multus_namespace;
            if let Some(found) = self.defined(namespace, reference, RequestedBy::NodeConfig)? {
                return Ok(found);
            }
            return self.named_on_disk(reference)?.map(ResolvedNetwork::from).ok_or_else(|| {
                let (name, dir) = (quote(reference), root::display(&self.settings.conf_dir));
                Error::new(Code::TRY_AGAIN, format!("network {name} is neither in namespace {namespace} nor in {dir}"))
            });
        }
        let path = self.locate(Path::new(reference));
        let network = if path.is_dir() {
            let first = config_files(&path)?.into_iter().next();
            let empty = || Error::new(Code::TRY_AGAIN, format!("{} holds no network config", root::display(&path)));
            load(&first.ok_or_else(empty)?)
        } else {
            load_with_drop_ins(&path)
        };
        network.map(ResolvedNetwork::from)
    }

    fn named_on_disk(&self, name: &str) -> Result<Option<Network>> {
        let mut unreadable = None;
        for path in config_files(&self.locate(&self.settings.conf_dir))? {
            match load(&path) {
                Ok(network) if network.name == name => return Ok(Some(network)),
                Ok(_) => {}
                // It may be the very file that was meant, so it is the answer if no other has the name.
                Err(error) => unreadable = unreadable.or(Some(error)),
            }
        }
        unreadable.map_or(Ok(None), Err)
    }
}

/// Parses the `spec.config` of the NetworkAttachmentDefinition `name`, as an ADD does.
pub fn parse_definition(name: &str, config: &str) -> Result<Network> {
    let mut config = limits::parse(config, "spec.config")?;
    if let Some(object) = config.as_object_mut().filter(|object| json::get(object, "name").is_none_or(is_blank)) {
        json::set(object, "name", name);
    }
    let network = Network::new(config)?;
    refuse_recursion(&network).map(|()| network)
}

pub(crate) fn is_multus(network: &Network) -> bool {
    network.plugins.iter().any(is_multus_plugin)
}

pub(crate) fn is_multus_plugin(plugin: &PluginConfig) -> bool {
    plugin.kind == THIN || plugin.kind == SHIM
}

pub(crate) fn refuse_recursion(network: &Network) -> Result<()> {
    if is_multus(network) {
        return Err(Error::config(format!("Multus cannot delegate to itself, as network {} asks", network.name)));
    }
    Ok(())
}

pub(crate) fn with_version(network: &Network, version: &str) -> Result<Network> {
    let mut config = network.config.as_object().cloned().unwrap_or_default();
    json::take(&mut config, "cniVersions");
    json::set(&mut config, "cniVersion", version);
    Network::new(config.into())
}

/// The files that a runtime would read in `dir`, in its order.
pub(crate) fn config_files(dir: &Path) -> Result<Vec<PathBuf>> {
    files_ending(dir, &["conf", "conflist", "json"])
}

pub(crate) fn files_ending(dir: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut paths = file::list(dir)?;
    paths.retain(|path| path.extension().is_some_and(|end| extensions.iter().any(|known| end == *known)));
    paths.retain(|path| !path.is_dir());
    Ok(paths)
}

pub(crate) fn load(path: &Path) -> Result<Network> {
    Network::new(read(path)?).map_err(|error| error.within(root::display(path)))
}

/// A `.conflist` is followed by the plugins in the folder beside it that has the network's name.
pub(crate) fn load_with_drop_ins(path: &Path) -> Result<Network> {
    let mut config = read(path)?;
    if let Some(list) = config.as_object_mut().filter(|_| path.extension().is_some_and(|end| end == "conflist"))
        && json::get(list, "loadOnlyInlinedPlugins") != Some(&Value::Bool(true))
        && let Some(name) = json::get(list, "name").and_then(Value::as_str)
        && braid_cni::names::check_network(name).is_ok()
    {
        let extra = drop_ins(&path.with_file_name(name))?;
        if !extra.is_empty() {
            let inlined = json::get(list, "plugins").and_then(Value::as_array).cloned().unwrap_or_default();
            json::set(list, "plugins", [inlined, extra].concat());
        }
    }
    Network::new(config).map_err(|error| error.within(root::display(path)))
}

fn drop_ins(dir: &Path) -> Result<Vec<Value>> {
    if !dir.is_dir() {
        return Ok(Vec::new());
    }
    files_ending(dir, &["conf"])?.iter().map(|path| read(path)).collect()
}

fn read(path: &Path) -> Result<Value> {
    let text = file::read(path, json::MAX_INPUT)?.ok_or_else(|| {
        Error::new(Code::TRY_AGAIN, format!("network config {} is missing; is its CNI running?", root::display(path)))
    })?;
    json::parse(&text, &root::display(path))
}

fn inline(config: &Value, position: usize) -> Result<ResolvedNetwork> {
    Network::new(config.clone())
        .map(ResolvedNetwork::from)
        .map_err(|error| error.within(format_args!("delegates[{position}]")))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    impl Definitions for Vec<(&str, Definition)> {
        fn definition(&self, namespace: &str, name: &str, _: RequestedBy) -> Result<Option<Definition>> {
            Ok(self.iter().find(|(key, _)| *key == format!("{namespace}/{name}")).map(|(_, found)| found.clone()))
        }
    }

    fn kinds(found: &ResolvedNetwork) -> Vec<&str> {
        found.network.plugins.iter().map(|plugin| plugin.kind.as_str()).collect()
    }

    #[test]
    fn a_definition_lends_its_name_only_to_a_config_without_one() {
        assert_eq!(parse_definition("nad", r#"{"type":"a","name":""}"#).unwrap().name, "nad");
        assert_eq!(parse_definition("nad", r#"{"type":"a","Name":"own"}"#).unwrap().name, "own");
        for broken in [r#"{"plugins":[]}"#, "[]", "null", r#"{"plugins":[{"type":"multus-shim"}]}"#] {
            assert!(parse_definition("nad", broken).is_err(), "{broken}");
        }
    }

    #[test]
    fn each_form_of_reference_finds_its_network() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name).display().to_string();
        fs::create_dir(at("list")).unwrap();
        fs::write(at("00-broken.json"), "{").unwrap();
        fs::write(at("10.conflist"), r#"{"name":"list","plugins":[{"type":"a"}]}"#).unwrap();
        fs::write(at("11.conflist"), r#"{"name":"list","loadOnlyInlinedPlugins":true,"plugins":[{"type":"c"}]}"#)
            .unwrap();
        fs::write(at("20.conf"), r#"{"name":"single","type":"d"}"#).unwrap();
        fs::write(at("list/1.conf"), r#"{"name":"inner","type":"b"}"#).unwrap();
        let definitions = vec![
            ("kube-system/full", Definition { config: r#"{"type":"e"}"#.into(), resource: None }),
            ("kube-system/single", Definition::default()),
        ];
        let cases = [
            (at("10.conflist"), "list", vec!["a", "b"]),
            (at("11.conflist"), "list", vec!["c"]),
            (at("20.conf"), "single", vec!["d"]),
            (at("list"), "inner", vec!["b"]),
            ("list".into(), "list", vec!["a"]),
            ("full".into(), "kube-system/full", vec!["e"]),
            ("single".into(), "kube-system/single", vec!["d"]),
        ];
        let settings = Settings::new(&json!({"confDir": dir.path()}), &json::Object::new()).unwrap();
        let catalog = Catalog { settings: &settings, host: &HostRoot::default(), definitions: Some(&definitions) };
        for (reference, name, plugins) in cases {
            let found = catalog.referenced(&reference).unwrap();
            assert_eq!((found.name.as_str(), kinds(&found)), (name, plugins), "{reference}");
        }
        assert!(catalog.referenced("nowhere").unwrap_err().msg.contains("00-broken.json"));
    }
}
