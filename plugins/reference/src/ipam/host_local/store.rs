//! The directory of reservations, in upstream's format and under upstream's lock, so that both can share it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use braid_cni::{AttachmentId, Result};
use braid_host::file::{self, FileError};
use braid_host::lock::Lock;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

const LARGEST_FILE: usize = 1 << 20;

/// Who holds an address. Old releases did not record the interface.
#[derive(Debug, PartialEq)]
pub(super) struct Owner {
    pub(super) container_id: String,
    pub(super) ifname: Option<String>,
}

impl Owner {
    pub(super) fn may_be(&self, id: &AttachmentId) -> bool {
        self.container_id == id.container_id && self.ifname.as_ref().is_none_or(|ifname| *ifname == id.ifname)
    }
}

/// One network's reservations, locked for as long as this value lives.
pub(super) struct Store {
    directory: PathBuf,
    pub(super) held: BTreeMap<IpAddr, Owner>,
    _lock: Lock,
}

impl Store {
    pub(super) fn create(directory: &Path) -> Result<Self> {
        let created = DirBuilder::new().recursive(true).mode(0o755).create(directory);
        created.map_err(FileError::during("create", directory))?;
        Self::load(directory)
    }

    /// `None` if the network has never had an address.
    pub(super) fn open(directory: &Path) -> Result<Option<Self>> {
        directory.is_dir().then(|| Self::load(directory)).transpose()
    }

    fn load(directory: &Path) -> Result<Self> {
        let _lock = Lock::acquire_within(&directory.join("lock"), crate::wait::lock_timeout())?;
        let mut held = BTreeMap::new();
        let unlisted = || FileError::during("list", directory);
        let folder = File::open(directory).map_err(unlisted())?;
        for entry in fs::read_dir(directory).map_err(unlisted())? {
            let name = entry.map_err(unlisted())?.file_name();
            let Some(address) = name.to_str().and_then(|name| name.parse().ok()) else { continue };
            let Some(content) = read_record(directory, &folder, &name)? else { continue };
            // Writers hold the lock, so an empty file is not being written: a crash or a power cut left it.
            if content.is_empty() {
                file::remove(&directory.join(name))?;
                continue;
            }
            let content = String::from_utf8_lossy(&content);
            let mut lines = content.trim().lines().map(str::to_owned);
            held.insert(address, Owner { container_id: lines.next().unwrap_or_default(), ifname: lines.next() });
        }
        Ok(Self { directory: directory.to_owned(), held, _lock })
    }

    pub(super) fn last_reserved(&self, set: usize) -> Option<IpAddr> {
        String::from_utf8(file::read(&self.cursor(set), LARGEST_FILE).ok()??).ok()?.trim().parse().ok()
    }

    /// No sandbox outlives a power cut, so nothing waits for the disk.
    pub(super) fn reserve(&self, set: usize, address: IpAddr, id: &AttachmentId) -> Result<()> {
        let owner = format!("{}\r\n{}", id.container_id, id.ifname);
        file::write_atomic(&self.directory.join(address.to_string()), owner.as_bytes(), 0o600)?;
        // In place, and never cut to nothing: ext4 flushes a file that is replaced or emptied. The cursor is only
        // a hint, so a torn one does no harm.
        let (path, text) = (self.cursor(set), address.to_string());
        let write = || {
            let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
            file.write_all_at(text.as_bytes(), 0)?;
            file.set_len(text.len() as u64)
        };
        Ok(write().map_err(FileError::during("write", &path))?)
    }

    pub(super) fn release(&self, address: IpAddr) -> Result<()> {
        Ok(file::remove(&self.directory.join(address.to_string()))?)
    }

    fn cursor(&self, set: usize) -> PathBuf {
        self.directory.join(format!("last_reserved_ip.{set}"))
    }
}

/// Every call reads every record while other calls wait, so one of the usual length costs only an open and a read.
fn read_record(directory: &Path, opened: &File, name: &OsStr) -> Result<Option<Vec<u8>>, FileError> {
    let mut start = [0; 256];
    let record = openat(opened, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
    match record.and_then(|record| nix::unistd::read(record, &mut start)) {
        Ok(length) if length < start.len() => Ok(Some(start[..length].to_vec())),
        _ => file::read(&directory.join(name), LARGEST_FILE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_is_read_whole_whatever_the_length_of_its_id() {
        let directory = tempfile::tempdir().unwrap();
        let address = IpAddr::from([10, 0, 0, 2]);
        for length in [64, 249, 250, 251, 5000] {
            let id = AttachmentId { container_id: "c".repeat(length), ifname: "net1".into() };
            Store::create(directory.path()).unwrap().reserve(0, address, &id).unwrap();
            let owner = Owner { container_id: id.container_id, ifname: Some(id.ifname) };
            assert_eq!(Store::create(directory.path()).unwrap().held, [(address, owner)].into());
        }
    }
}
