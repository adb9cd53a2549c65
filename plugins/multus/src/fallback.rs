//! The config that the daemon leaves on disk, for the shim to fall back on while the daemon is down.

use std::path::{Path, PathBuf};

use braid_cni::{Result, json};
use braid_host::file;
use braid_host::root::HostRoot;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::catalog::Catalog;
use crate::search_paths::SearchPaths;
use crate::settings::Settings;
use crate::store::Store;

const FILE: &str = "standby.json";
const FORMAT: u32 = 1;

/// The node's default networks as the daemon last resolved them. Paths are the host's.
///
/// This is the file's format: keys may be added, but never renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FallbackConfig {
    version: u32,
    pub(crate) primary: Value,
    /// Preferred to the copy, because the primary may change while the daemon is away.
    primary_file: Option<PathBuf>,
    readiness_file: Option<PathBuf>,
    /// The namespaces whose pods get only the primary. Absent means all.
    only_primary_in: Option<Vec<String>>,
    /// Those of the runtime's last call, for what the next daemon does before it gets one.
    #[serde(default)]
    search_paths: Option<StoredSearchPaths>,
}

/// [`SearchPaths`] as they are stored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredSearchPaths {
    cni_path: Vec<PathBuf>,
    path: Option<String>,
}

impl FallbackConfig {
    pub(crate) fn resolve(catalog: &Catalog<'_>, search_paths: SearchPaths) -> Result<Self> {
        let Catalog { settings, host, .. } = *catalog;
        let inline = settings.cluster_network.is_empty();
        let only_primary_in = if catalog.auxiliary()?.is_some() || (inline && settings.delegates.len() > 1) {
            Some(Vec::new())
        } else {
            (!inline && !settings.default_networks.is_empty()).then(|| settings.system_namespaces.clone())
        };
        let reference = Some(Path::new(&settings.cluster_network)).filter(|_| settings.cluster_network.contains('/'));
        Ok(Self {
            version: FORMAT,
            primary: catalog.primary()?.network.config,
            primary_file: reference.and_then(|path| on_host(host, &catalog.locate(path))),
            readiness_file: settings.readiness_file.as_ref().map(|path| {
                // The file may not exist yet, but its folder is what is mounted.
                let folder = path.parent().and_then(|folder| on_host(host, folder));
                folder.zip(path.file_name()).map_or_else(|| path.clone(), |(folder, name)| folder.join(name))
            }),
            only_primary_in,
            search_paths: Some(StoredSearchPaths { cni_path: search_paths.cni_path, path: search_paths.path }),
        })
    }

    pub(crate) fn save(&self, store: &Store) -> Result<()> {
        Ok(file::write_if_changed(&store.private_path(FILE), json!(self).to_string().as_bytes(), 0o600).map(drop)?)
    }

    /// Nothing is better than a guess, so a damaged file or one from a later release counts as absent.
    pub(crate) fn load(store: &Store) -> Option<Self> {
        let text = file::read(&store.private_path(FILE), json::MAX_INPUT).ok()??;
        serde_json::from_slice(&text).ok().filter(|fallback: &Self| fallback.version == FORMAT)
    }

    pub(crate) fn into_search_paths(self) -> Option<SearchPaths> {
        self.search_paths.map(|StoredSearchPaths { cni_path, path }| SearchPaths { cni_path, path })
    }

    pub(crate) fn is_only_primary_in(&self, namespace: &str) -> bool {
        self.only_primary_in.as_ref().is_none_or(|names| names.iter().any(|name| name == namespace))
    }

    /// The shim's settings with the daemon's view of the networks replaced by the host's.
    pub(crate) fn apply_to(&self, settings: &mut Settings) {
        settings.cluster_network =
            self.primary_file.as_ref().map(|path| path.display().to_string()).unwrap_or_default();
        settings.delegates = vec![self.primary.clone()];
        settings.default_networks.clear();
        settings.auxiliary_chain.clear();
        settings.readiness_file.clone_from(&self.readiness_file);
    }
}

/// The host's name for a file that this process sees at `path`: the longest tail of it that names the same file there.
fn on_host(host: &HostRoot, path: &Path) -> Option<PathBuf> {
    let tails = (1..path.components().count())
        .map(|skipped| Path::new("/").join(PathBuf::from_iter(path.iter().skip(skipped))));
    tails.into_iter().find(|tail| file::is_same(path, &host.locate(tail)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last release's own file is in `tests/upgrade`. This one has every key.
    #[test]
    fn the_stored_format_stays_as_it_is() {
        let text = include_bytes!("../../../tests/multus/fixtures/stored/standby.json");
        let dir = tempfile::tempdir().unwrap();
        let store = Store::at(dir.path().to_owned());
        file::write_atomic(&store.private_path(FILE), text, 0o600).unwrap();
        FallbackConfig::load(&store).unwrap().save(&store).unwrap();
        let [saved, pinned] =
            [&std::fs::read(store.private_path(FILE)).unwrap(), &text[..]].map(serde_json::from_slice::<Value>);
        assert_eq!(saved.unwrap(), pinned.unwrap());
    }
}
