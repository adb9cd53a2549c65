//! The directory of reservations, in upstream's format and under upstream's lock, so that both can share it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, DirEntry, File};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use braid_cni::{AttachmentId, Result};
use braid_host::file::{self, FileError};
use braid_host::lock::Lock;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::owner_cache::{OwnerCache, Version};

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
    /// The owners that were read. Only an ADD leaves any out.
    pub(super) held: BTreeMap<IpAddr, Owner>,
    /// The addresses that the [`OwnerCache`] shows to be other containers'.
    unread: BTreeSet<IpAddr>,
    _lock: Lock,
}

impl Store {
    /// For an ADD: reads the records that may be the container's, and those of the addresses that it asks for.
    pub(super) fn create(directory: &Path, container_id: &str, requests: &[Option<IpAddr>]) -> Result<Self> {
        let created = DirBuilder::new().recursive(true).mode(0o755).create(directory);
        created.map_err(FileError::during("create", directory))?;
        let (mut store, folder) = Self::lock(directory)?;
        let mut cache = OwnerCache::load(directory, container_id);
        for (address, record) in store.records()? {
            let version = Version::of(&record);
            if !requests.contains(&Some(address)) && version.is_some_and(|it| cache.keep_if_of_another(it)) {
                store.unread.insert(address);
            } else if let Some(owner) = store.read_owner(&folder, &record.file_name())? {
                version.inspect(|it| cache.insert(*it, &owner.container_id));
                store.held.insert(address, owner);
            }
        }
        cache.save();
        Ok(store)
    }

    /// Reads every record. `None` if the network has never had an address.
    pub(super) fn open(directory: &Path) -> Result<Option<Self>> {
        if !directory.is_dir() {
            return Ok(None);
        }
        let (mut store, folder) = Self::lock(directory)?;
        for (address, record) in store.records()? {
            let owner = store.read_owner(&folder, &record.file_name())?;
            store.held.extend(owner.map(|owner| (address, owner)));
        }
        Ok(Some(store))
    }

    /// Gives the open directory too.
    fn lock(directory: &Path) -> Result<(Self, File)> {
        let _lock = Lock::acquire_within(&directory.join("lock"), crate::wait::lock_timeout())?;
        let folder = File::open(directory).map_err(FileError::during("list", directory))?;
        Ok((Self { directory: directory.to_owned(), held: BTreeMap::new(), unread: BTreeSet::new(), _lock }, folder))
    }

    fn records(&self) -> Result<Vec<(IpAddr, DirEntry)>> {
        let entries = fs::read_dir(&self.directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(FileError::during("list", &self.directory))?.into_iter();
        Ok(entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry))).collect())
    }

    fn read_owner(&self, folder: &File, name: &OsStr) -> Result<Option<Owner>> {
        let Some(content) = read_record(&self.directory, folder, name)? else { return Ok(None) };
        // Writers hold the lock, so an empty file is not being written: a crash or a power cut left it.
        if content.is_empty() {
            file::remove(&self.directory.join(name))?;
            return Ok(None);
        }
        let content = String::from_utf8_lossy(&content);
        let mut lines = content.trim().lines().map(str::to_owned);
        Ok(Some(Owner { container_id: lines.next().unwrap_or_default(), ifname: lines.next() }))
    }

    pub(super) fn is_taken(&self, address: IpAddr) -> bool {
        self.held.contains_key(&address) || self.unread.contains(&address)
    }

    pub(super) fn last_reserved(&self, set: usize) -> Option<IpAddr> {
        String::from_utf8(file::read(&self.cursor(set), LARGEST_FILE).ok()??).ok()?.trim().parse().ok()
    }

    /// No sandbox outlives a power cut, so nothing waits for the disk.
    pub(super) fn reserve(&self, set: usize, address: IpAddr, id: &AttachmentId) -> Result<()> {
        let owner = format!("{}\r\n{}", id.container_id, id.ifname);
        file::write_atomic(&self.directory.join(address.to_string()), owner.as_bytes(), 0o600)?;
        let path = self.cursor(set);
        Ok(overwrite(&path, address.to_string().as_bytes()).map_err(FileError::during("write", &path))?)
    }

    pub(super) fn release(&self, address: IpAddr) -> Result<()> {
        Ok(file::remove(&self.directory.join(address.to_string()))?)
    }

    fn cursor(&self, set: usize) -> PathBuf {
        self.directory.join(format!("last_reserved_ip.{set}"))
    }
}

/// For a hint, which does no harm if it is torn. In place, since ext4 flushes a file that is replaced or emptied.
pub(super) fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

/// A DEL reads every record while other calls wait, so one of the usual length costs only an open and a read.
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
            Store::create(directory.path(), &id.container_id, &[]).unwrap().reserve(0, address, &id).unwrap();
            let owner = Owner { container_id: id.container_id, ifname: Some(id.ifname) };
            assert_eq!(Store::open(directory.path()).unwrap().unwrap().held, [(address, owner)].into());
        }
    }

    fn address(host: u8) -> IpAddr {
        IpAddr::from([10, 0, 0, host])
    }

    fn add(directory: &Path, container_id: &str, host: u8) {
        let id = AttachmentId { container_id: container_id.into(), ifname: "net1".into() };
        Store::create(directory, container_id, &[]).unwrap().reserve(0, address(host), &id).unwrap();
    }

    /// The addresses whose owners an ADD reads, and those that it sees as taken.
    fn seen_by(directory: &Path, container_id: &str, request: Option<u8>) -> [Vec<u8>; 2] {
        let store = Store::create(directory, container_id, &[request.map(address)]).unwrap();
        let read = (1..9).filter(|host| store.held.contains_key(&address(*host))).collect();
        [read, (1..9).filter(|host| store.is_taken(address(*host))).collect()]
    }

    #[test]
    fn an_add_reads_only_new_records_its_own_and_the_one_that_it_asks_for() {
        let directory = tempfile::tempdir().unwrap();
        let dir = directory.path();
        [("a", 1), ("b", 2), ("c", 3)].into_iter().for_each(|(container_id, host)| add(dir, container_id, host));
        fs::write(dir.join("10.0.0.4"), "by-upstream\r\nnet1").unwrap();
        assert_eq!(seen_by(dir, "new", None), [vec![3, 4], vec![1, 2, 3, 4]]);
        assert_eq!(seen_by(dir, "new", None)[0], [0; 0]);
        assert_eq!(seen_by(dir, "by-upstream", None)[0], [4]);
        assert_eq!(seen_by(dir, "a", Some(2))[0], [1, 2]);
        fs::remove_file(dir.join("10.0.0.2")).unwrap();
        assert_eq!(seen_by(dir, "new", None)[1], [1, 3, 4]);
    }

    #[test]
    fn a_record_that_another_program_rewrote_or_a_power_cut_emptied_is_read_again() {
        let directory = tempfile::tempdir().unwrap();
        let dir = directory.path();
        [("a", 1), ("b", 2), ("c", 3)].into_iter().for_each(|(container_id, host)| add(dir, container_id, host));
        // The inode stays, as it usually does on ext4 when a file is deleted and made again.
        fs::write(dir.join("10.0.0.1"), "by-upstream\r\nnet1").unwrap();
        fs::write(dir.join("10.0.0.2"), "").unwrap();
        assert_eq!(seen_by(dir, "by-upstream", None), [[1, 3], [1, 3]]);
    }

    #[test]
    fn a_damaged_cache_hides_no_address() {
        let directory = tempfile::tempdir().unwrap();
        let dir = directory.path();
        [("a", 1), ("b", 2)].into_iter().for_each(|(container_id, host)| add(dir, container_id, host));
        for damage in [&[][..], &[0xff; 15], &[0; 40]] {
            fs::write(dir.join(".braid-owners"), damage).unwrap();
            assert_eq!(seen_by(dir, "new", None), [[1, 2], [1, 2]]);
        }
    }
}
