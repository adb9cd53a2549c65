//! The result cache, in the format of Go's libcni, so that either side can delete what the other added.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_host::file;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Attachment, Network};
use crate::json::{self, Object};
use crate::{Args, CniResult, Error, Result, Version, names};

const KIND: &str = "cniCacheV1";

/// The directory `results` under a runtime's state directory.
#[derive(Debug, Clone)]
pub struct Cache {
    dir: PathBuf,
}

/// A finished ADD.
#[derive(Debug, Clone, PartialEq)]
pub struct Cached {
    pub network: Network,
    pub attachment: Attachment,
    pub result: CniResult,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stored {
    kind: String,
    container_id: String,
    config: String,
    if_name: String,
    network_name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    netns: String,
    cni_args: Args,
    #[serde(skip_serializing_if = "Object::is_empty")]
    capability_args: Object,
    result: Value,
    /// What the runtime wants to know for exactly as long as the entry exists. libcni ignores it.
    #[serde(rename = "braid", skip_serializing_if = "Value::is_null")]
    extension: Value,
}

impl Cache {
    /// The cache under `state_dir`, such as /var/lib/cni.
    pub fn under(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("results") }
    }

    /// Records a result. It is not synced: after a power cut the sandbox is gone, and DEL works without the entry.
    pub fn put(&self, network: &Network, attachment: &Attachment, result: &CniResult) -> Result<()> {
        let path = self.path(&network.name, attachment)?;
        let stored = Stored {
            kind: KIND.to_owned(),
            container_id: attachment.container_id.clone(),
            config: BASE64.encode(network.config.to_string()),
            if_name: attachment.ifname.clone(),
            network_name: network.name.clone(),
            netns: attachment.netns.clone(),
            cni_args: attachment.args.clone(),
            capability_args: attachment.capability_args.clone(),
            result: result.to_json(network.version.max(oldest_version_for(result)))?,
            extension: Self::extension_in(&path),
        };
        write(&path, &stored)
    }

    /// Keeps a value of the runtime's own in an entry, if that exists. `null` removes it, and [`Self::put`] leaves it.
    pub fn set_extension(&self, network: &str, attachment: &Attachment, extension: Value) -> Result<()> {
        let path = self.path(network, attachment)?;
        let outdated = read_stored(&path).filter(|stored| stored.extension != extension);
        outdated.map_or(Ok(()), |stored| write(&path, &Stored { extension, ..stored }))
    }

    /// What [`Self::set_extension`] has kept, or `null`.
    pub fn extension(&self, network: &str, attachment: &Attachment) -> Value {
        self.path(network, attachment).map(|path| Self::extension_in(&path)).unwrap_or_default()
    }

    /// The same for one of [`Self::files`].
    pub fn extension_in(file: &Path) -> Value {
        read_stored(file).unwrap_or_default().extension
    }

    /// The file of each entry. A change replaces the file.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        Ok(file::list(&self.dir)?)
    }

    /// The entry of an attachment. A damaged one counts as absent, since it must not block a DEL.
    pub fn get(&self, network: &str, attachment: &Attachment) -> Option<Cached> {
        read(&self.path(network, attachment).ok()?)
    }

    /// Every readable entry, or only those of one container.
    pub fn list(&self, container_id: Option<&str>) -> Result<Vec<Cached>> {
        let paths =
            file::list_matching(&self.dir, |name| container_id.is_none_or(|id| name.to_string_lossy().contains(id)))?;
        let entries = paths.iter().filter_map(|path| read(path));
        Ok(entries.filter(|entry| container_id.is_none_or(|id| entry.attachment.container_id == id)).collect())
    }

    /// Like [`Self::list`] of every container, with only one entry in memory at a time.
    pub fn entries(&self) -> Result<impl Iterator<Item = Cached> + use<>> {
        Ok(file::list(&self.dir)?.into_iter().filter_map(|path| read(&path)))
    }

    /// Forgets an attachment.
    pub fn remove(&self, network: &str, attachment: &Attachment) -> Result<()> {
        Ok(file::remove(&self.path(network, attachment)?)?)
    }

    fn path(&self, network: &str, attachment: &Attachment) -> Result<PathBuf> {
        names::check_network(network)?;
        attachment.check_names()?;
        Ok(self.dir.join(format!("{network}-{}-{}", attachment.container_id, attachment.ifname)))
    }
}

/// Shapes before 0.3.0 need an address, which a plugin that answers in a newer version than it was asked may not give.
pub(super) fn oldest_version_for(result: &CniResult) -> Version {
    if result.ips.is_empty() { Version::V0_3_0 } else { Version::V0_1_0 }
}

fn write(path: &Path, stored: &Stored) -> Result<()> {
    Ok(file::write_atomic(path, &serde_json::to_vec(stored).map_err(Error::other)?, 0o600)?)
}

fn read_stored(path: &Path) -> Option<Stored> {
    let text = file::read(path, json::MAX_INPUT).ok()??;
    json::decode::<Stored>(&json::parse(&text, "the cache").ok()?).ok().filter(|stored| stored.kind == KIND)
}

fn read(path: &Path) -> Option<Cached> {
    let stored = read_stored(path)?;
    let network = Network::new(json::parse(&BASE64.decode(stored.config).ok()?, "the cache").ok()?).ok()?;
    let result = CniResult::from_json(&stored.result, network.version, "result").ok()?;
    let Stored { container_id, netns, if_name: ifname, cni_args: args, capability_args, .. } = stored;
    Some(Cached { network, attachment: Attachment { container_id, netns, ifname, args, capability_args }, result })
}
