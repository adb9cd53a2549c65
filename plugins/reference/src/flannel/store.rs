//! The delegates' configs, saved where upstream saves them so that either side can DEL the other's pods.
//!
//! Upstream has one file for a container, named by its id, which holds the config of its latest attachment. Here that
//! file also names its interface, and an earlier attachment's file moves aside to `ID@INTERFACE` instead of being
//! overwritten. No id holds an `@`. Removing a record needs no free space.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use braid_cni::runtime::PluginConfig;
use braid_cni::{Result, json, names};
use braid_host::file::{self, FileError};
use braid_host::lock::Lock;
use serde_json::Value;

use crate::owners;

/// The one key that upstream's files lack. Upstream hands it to the delegate, which ignores it.
const INTERFACE_KEY: &str = "braidInterface";

/// One attachment's saved config.
pub(super) struct Record {
    pub(super) path: PathBuf,
    pub(super) container_id: String,
    /// Upstream does not record it.
    pub(super) ifname: Option<String>,
    pub(super) network: String,
    pub(super) delegate: PluginConfig,
}

impl Record {
    /// `None` for anything but a whole config: upstream writes in place, so a kill can leave a part of one.
    fn read(path: PathBuf, container_id: String) -> Result<Option<Self>> {
        let content = if path.is_file() { file::read(&path, json::MAX_INPUT)? } else { None };
        let Some(Ok(Value::Object(mut config))) = content.map(|text| json::parse(&text, "the saved config")) else {
            return Ok(None);
        };
        let ifname = json::take(&mut config, INTERFACE_KEY).and_then(|name| Some(name.as_str()?.to_owned()));
        let ifname = ifname.filter(|name| names::check_interface(name).is_ok());
        let text = |key| Some(json::get(&config, key)?.as_str()?.to_owned());
        let (Some(kind), Some(network)) = (text("type"), text("name")) else { return Ok(None) };
        let delegate = PluginConfig { kind, capabilities: Vec::new(), config };
        Ok(Some(Self { path, container_id, ifname, network, delegate }))
    }
}

/// The records of one container, locked for as long as this value lives.
pub(super) struct Store {
    /// The file that upstream knows.
    latest: PathBuf,
    container_id: String,
    pub(super) records: Vec<Record>,
    _lock: Lock,
}

impl Store {
    /// The id has passed [`names::check_container_id`], so it cannot lead out of the directory.
    pub(super) fn open(directory: &Path, container_id: &str) -> Result<Self> {
        let _lock = owners::lock(&format!("flannel-{}", owners::hash(container_id, 32)))?;
        let mut records = Vec::new();
        for (path, owner) in files(directory)?.into_iter().filter(|(_, owner)| owner == container_id) {
            records.extend(Record::read(path, owner)?);
        }
        Ok(Self { latest: directory.join(container_id), container_id: container_id.to_owned(), records, _lock })
    }

    /// Returns the new record's index. Waits for the disk, since the addresses that the delegate is about to reserve outlive a power cut.
    pub(super) fn save(&mut self, ifname: &str, network: &str, delegate: &PluginConfig) -> Result<usize> {
        if let Some(earlier) = self.records.iter_mut().find(|record| record.path == self.latest) {
            let name = format!("{}@{}", earlier.container_id, earlier.ifname.as_deref().unwrap_or_default());
            let aside = self.latest.with_file_name(name);
            fs::rename(&earlier.path, &aside).map_err(FileError::during("rename", &self.latest))?;
            earlier.path = aside;
        }
        let mut config = delegate.config.clone();
        json::set(&mut config, INTERFACE_KEY, ifname);
        file::write_durable(&self.latest, Value::from(config).to_string().as_bytes(), 0o600)?;
        self.records.push(Record {
            path: self.latest.clone(),
            container_id: self.container_id.clone(),
            ifname: Some(ifname.to_owned()),
            network: network.to_owned(),
            delegate: delegate.clone(),
        });
        Ok(self.records.len() - 1)
    }

    pub(super) fn remove(&mut self, index: usize) -> Result<()> {
        file::remove(&self.records[index].path)?;
        self.records.remove(index);
        Ok(())
    }

    /// Clears what a killed write left under upstream's name, and gives that name to a record that remains.
    pub(super) fn close(self) -> Result<()> {
        if self.records.iter().any(|record| record.path == self.latest) {
            return Ok(());
        }
        // With a `dataDir` that is not a directory, ADD saved nothing.
        if self.latest.parent().is_some_and(Path::is_dir) && !self.latest.is_dir() {
            file::remove(&self.latest)?;
        }
        if let Some(remaining) = self.records.last() {
            // Only upstream needs this, and on a full disk it may fail.
            let _ = fs::rename(&remaining.path, &self.latest);
        }
        Ok(())
    }
}

/// The containers that have a file, each once.
pub(super) fn containers(directory: &Path) -> Result<Vec<String>> {
    let mut ids: Vec<_> = files(directory)?.into_iter().map(|(_, owner)| owner).collect();
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

/// Each file that is named for a container, and the container.
fn files(directory: &Path) -> Result<Vec<(PathBuf, String)>> {
    let with_owner = |path: PathBuf| {
        let owner = path.file_name()?.to_str()?.split('@').next()?.to_owned();
        names::check_container_id(&owner).is_ok().then_some((path, owner))
    };
    let paths = match file::list(directory) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => Vec::new(),
        listed => listed?,
    };
    Ok(paths.into_iter().filter_map(with_owner).collect())
}
