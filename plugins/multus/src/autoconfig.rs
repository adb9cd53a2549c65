//! Keeping the runtime's config in place, and in step with the primary CNI's.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use braid_cni::json::{self, Object};
use braid_cni::runtime::Network;
use braid_host::file::{self, FileError};
use braid_host::root;

use crate::pod::ANNOTATIONS_CAPABILITY;
use crate::{catalog, chained};

/// The name of the network in a generated config, unless it takes the primary's.
pub(crate) const NETWORK_NAME: &str = "multus-cni-network";
pub(crate) const CONF: &str = "00-multus.conf";
pub(crate) const CONFLIST: &str = "00-multus.conflist";
/// The prefix under which the chart, and upstream's manifests, mount the host's CNI folders.
pub(crate) const HOST_MOUNTS: &str = "/host";

/// Why new pods may not get their networks.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AutoconfigError {
    #[error("waiting for the primary CNI to write its config in {}", root::display(.0))]
    NoPrimary(PathBuf),
    #[error("waiting for the primary CNI's config {}; if another CNI has replaced it, restart this pod", root::display(.0))]
    PrimaryGone(PathBuf),
    #[error("Cilium renamed the Multus config, so new pods get no extra networks: set cni.exclusive=false in Cilium's values, then delete {} or restart this pod", root::display(.0))]
    CiliumExclusive(PathBuf),
    #[error("{} sorts before the Multus config, so new pods get no extra networks; rename or remove it", root::display(.0))]
    Shadowed(PathBuf),
    #[error(transparent)]
    Config(#[from] braid_cni::Error),
    #[error(transparent)]
    File(#[from] FileError),
}

/// Finds the primary CNI's config.
pub(crate) struct PrimaryFinder {
    dir: PathBuf,
    named: Option<PathBuf>,
    /// Moves the file to `NAME.old`, where the runtime does not look.
    rename: bool,
    chosen: Option<PathBuf>,
}

impl PrimaryFinder {
    pub(crate) fn new(dir: &Path, file_name: &str, rename: bool) -> Self {
        Self { dir: dir.to_owned(), named: (!file_name.is_empty()).then(|| dir.join(file_name)), rename, chosen: None }
    }

    /// The path of the config that the runtime would use without Multus, and its network.
    pub(crate) fn primary(&mut self) -> Result<(PathBuf, Network), AutoconfigError> {
        let (name, network) = self.first()?;
        self.chosen = Some(name.clone());
        if !self.rename {
            return Ok((name, network));
        }
        let aside = name.with_added_extension("old");
        if name.exists() {
            std::fs::rename(&name, &aside).map_err(FileError::during("rename", &name))?;
        }
        Ok((aside, network))
    }

    fn first(&self) -> Result<(PathBuf, Network), AutoconfigError> {
        for name in self.named.clone().map_or_else(|| self.candidates(), |named| Ok(vec![named]))? {
            // A primary that is gone for a moment, as in an upgrade, must not hand its pods to a leftover config.
            if self.chosen.as_ref().is_some_and(|chosen| *chosen < name) {
                break;
            }
            let paths = [Some(name.clone()), self.rename.then(|| name.with_added_extension("old"))];
            let Some(path) = paths.into_iter().flatten().find(|path| path.exists()) else { continue };
            let network = catalog::load(&path)?;
            if self.named.is_some() {
                catalog::refuse_recursion(&network)?;
            }
            if !catalog::is_multus(&network) {
                return Ok((name, network));
            }
        }
        let awaited = self.named.clone().or_else(|| self.chosen.clone());
        Err(awaited.map_or_else(|| AutoconfigError::NoPrimary(self.dir.clone()), AutoconfigError::PrimaryGone))
    }

    fn candidates(&self) -> Result<Vec<PathBuf>, AutoconfigError> {
        let is_config = |path: &PathBuf| path.extension().is_some_and(|end| end == "conf" || end == "conflist");
        let mut names = catalog::files_ending(&self.dir, &["conf", "conflist"])?;
        if self.rename {
            let aside = catalog::files_ending(&self.dir, &["old"])?;
            names.extend(aside.iter().map(|path| path.with_extension("")).filter(is_config));
            names.sort();
        }
        names.retain(|path| !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"00-multus"));
        Ok(names)
    }
}

/// The capabilities that the runtime must serve for `primary`, and the one that shows a pod's annotations.
pub(crate) fn capabilities(primary: &Network) -> Object {
    let needed = primary.plugins.iter().flat_map(|plugin| plugin.capabilities.iter().map(String::as_str));
    needed.chain([ANNOTATIONS_CAPABILITY]).map(|name| (name.to_owned(), true.into())).collect()
}

/// A config for the runtime.
#[derive(Clone)]
pub(crate) struct RenderedConfig {
    pub(crate) file_name: PathBuf,
    pub(crate) text: Vec<u8>,
}

impl RenderedConfig {
    /// The operator's own config, under its own name.
    pub(crate) fn copy_of(path: &Path) -> Result<Self, AutoconfigError> {
        let missing = || braid_cni::Error::config(format!("the Multus config {} does not exist", root::display(path)));
        let text = file::read(path, json::MAX_INPUT)?.ok_or_else(missing)?;
        Network::new(json::parse(&text, &root::display(path))?)?;
        Ok(Self { file_name: path.file_name().unwrap_or_default().into(), text })
    }

    pub(crate) fn network(&self) -> braid_cni::Result<Network> {
        Network::new(json::parse(&self.text, "the Multus config")?)
    }
}

/// Writes the runtime's config, and notices when it does not take effect. It never removes the config.
pub(crate) struct ConfigWriter {
    dir: PathBuf,
    /// Whether to render again after the first success.
    follow: bool,
    /// The last good config, and the file that holds it.
    published: Option<(RenderedConfig, PathBuf)>,
}

impl ConfigWriter {
    pub(crate) fn new(dir: PathBuf, follow: bool) -> Self {
        Self { dir, follow, published: None }
    }

    /// Until there is a config, the runtime could be the first to see a new primary and start pods without Multus.
    pub(crate) fn pause(&self) -> Duration {
        Duration::from_millis(if self.published.is_some() { 1000 } else { 50 })
    }

    /// If `render` fails, the last good config stays.
    pub(crate) fn refresh(
        &mut self,
        render: impl FnOnce() -> Result<RenderedConfig, AutoconfigError>,
    ) -> Result<(), AutoconfigError> {
        let taken = |path: &Path| path.with_added_extension("cilium_bak");
        // Writing it again would only have Cilium rename it again.
        if let Some((_, path)) = &self.published
            && !path.exists()
            && taken(path).exists()
        {
            return Err(AutoconfigError::CiliumExclusive(taken(path)));
        }
        let earlier = self.published.as_ref().filter(|_| !self.follow).map(|(rendered, _)| rendered.clone());
        let rendered = earlier.map_or_else(render, Ok)?;
        let own_path = self.dir.join(&rendered.file_name);
        // Another installer renames the config when it makes a list of it. A generated config of the other mode, or
        // for another CNI version, has the other of the two usual names.
        let mut names = vec![self.dir.join(CONF), self.dir.join(CONFLIST), own_path.clone()];
        let as_list = own_path.with_extension("conflist");
        if catalog::load(&as_list).is_ok_and(|network| catalog::is_multus(&network)) {
            names.push(as_list.clone());
        }
        // Only the one that the runtime uses counts: a leftover may name plugins that are long gone.
        let installed = names.iter().filter(|path| path.exists()).min().and_then(|path| catalog::load(path).ok());
        let merged = chained::merge(&rendered.network()?, installed.as_ref());
        let path = if merged.is_some() { as_list } else { own_path };
        if self.published.is_none() {
            names.iter().try_for_each(|name| file::remove(&taken(name)))?;
        }
        let written = match merged {
            Some(config) if catalog::load(&path).is_ok_and(|current| current.config == config) => false,
            Some(config) => file::write_if_changed(&path, format!("{config:#}\n").as_bytes(), 0o600)?,
            None => file::write_if_changed(&path, &rendered.text, 0o600)?,
        };
        if written {
            tracing::info!("wrote {}", root::display(&path));
        }
        self.published = Some((rendered, path.clone()));
        names.iter().filter(|stale| **stale != path).try_for_each(|stale| file::remove(stale))?;
        match catalog::config_files(&self.dir)?.into_iter().next() {
            Some(first) if first < path => Err(AutoconfigError::Shadowed(first)),
            _ => Ok(()),
        }
    }
}

/// What `/readyz` answers. Each change is logged once.
pub(crate) struct Health(Mutex<Result<(), String>>);

impl Default for Health {
    fn default() -> Self {
        Self(Mutex::new(Err("starting".to_owned())))
    }
}

impl Health {
    pub(crate) fn get(&self) -> Result<(), String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn set(&self, state: Result<(), String>) {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match &state {
            _ if *current == state => {}
            Ok(()) => tracing::info!("ready"),
            Err(reason) => tracing::error!("not ready: {reason}"),
        }
        *current = state;
    }
}
