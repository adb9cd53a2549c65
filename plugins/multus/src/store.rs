//! The files under `cniDir`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_cni::runtime::{Attachment, Cache};
use braid_cni::{Code, Error, Result};
use braid_host::file;
use braid_host::lock::Lock;
use braid_host::sandbox::SandboxIdentity;

use crate::limits;
use crate::record::{self, Record};

const PENDING_STATUS_DIR: &str = "status-owed";
const MAX_RECORD: usize = braid_cni::json::MAX_INPUT;

#[derive(Debug, Clone)]
pub(crate) struct Store {
    dir: PathBuf,
}

impl Store {
    pub(crate) fn at(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub(crate) fn results(&self) -> Cache {
        Cache::under(&self.dir)
    }

    /// Keeps the daemon's threads, the shim and thin mode from working on one sandbox at once.
    pub(crate) fn lock(&self, container_id: &str, timeout: Duration) -> Result<Lock> {
        let path = self.private_path("locks").join(container_id);
        Lock::temporary(&path, timeout).map_err(|error| Error::new(Code::TRY_AGAIN, error))
    }

    pub(crate) fn remove_abandoned_locks(&self) {
        Lock::remove_abandoned(&self.private_path("locks"));
    }

    /// Unlike [`Store::load`], this does not look through the cached results of all the node's sandboxes.
    pub(crate) fn has_record(&self, container_id: &str) -> bool {
        self.dir.join(container_id).exists()
    }

    pub(crate) fn load(&self, sandbox: &Attachment) -> Result<Record> {
        let text = file::read(&self.dir.join(&sandbox.container_id), MAX_RECORD)?;
        Ok(Record::read(text.as_deref(), self.results().list(Some(&sandbox.container_id))?, sandbox))
    }

    /// Like [`Store::load`], when no runtime is calling to describe the sandbox.
    pub(crate) fn load_by_id(&self, container_id: &str) -> Result<Record> {
        self.load(&Attachment { container_id: container_id.to_owned(), ifname: "eth0".into(), ..Attachment::default() })
    }

    /// The namespace that the sandbox had when its record was written, if the record says.
    pub(crate) fn identity(&self, container_id: &str) -> Option<SandboxIdentity> {
        record::identity(&file::read(&self.dir.join(container_id), MAX_RECORD).ok()??)
    }

    /// Returns once the record would survive a power cut. An empty one takes all trace of the sandbox with it.
    pub(crate) fn save(&self, container_id: &str, record: &Record) -> Result<()> {
        let path = self.dir.join(container_id);
        if record.is_empty() {
            self.clear_pending_status(container_id)?;
            return Ok(file::remove(&path)?);
        }
        let text = record.to_json().to_string();
        limits::check_bytes(text.len())?;
        Ok(file::write_durable(&path, text.as_bytes(), 0o600)?)
    }

    /// The sandboxes that have a record.
    pub(crate) fn sandboxes(&self) -> Result<Vec<String>> {
        names_in(&self.dir)
    }

    /// Notes that the pod's network-status is out of date, for the daemon to bring it up to date.
    pub(crate) fn mark_status_pending(&self, container_id: &str) -> Result<()> {
        Ok(file::write_atomic(&self.private_path(PENDING_STATUS_DIR).join(container_id), b"", 0o600)?)
    }

    pub(crate) fn clear_pending_status(&self, container_id: &str) -> Result<()> {
        Ok(file::remove(&self.private_path(PENDING_STATUS_DIR).join(container_id))?)
    }

    pub(crate) fn pending_statuses(&self) -> Result<Vec<String>> {
        names_in(&self.private_path(PENDING_STATUS_DIR))
    }

    /// A path that upstream does not know.
    pub(crate) fn private_path(&self, name: &str) -> PathBuf {
        self.dir.join("braid").join(name)
    }
}

fn names_in(dir: &Path) -> Result<Vec<String>> {
    let files = file::list(dir)?.into_iter().filter(|path| path.is_file());
    Ok(files.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect())
}
