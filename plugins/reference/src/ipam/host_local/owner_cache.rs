//! Which container each record was found to belong to, so that an ADD need not read every record again.
//!
//! It only decides which records an ADD reads to notice that it is a repeat. Which addresses are taken comes from the
//! directory, and DEL, CHECK and GC read every record. So a damaged cache cannot cause a duplicate, and no failure here
//! fails a call.

use std::collections::HashMap;
use std::fs::DirEntry;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use braid_host::file;

const FILE: &str = ".braid-owners";
const LARGEST_FILE: usize = 16 << 20;

/// Changes when a record is written again, emptied or replaced, by any program.
#[derive(Clone, Copy)]
pub(super) struct Version(u64);

impl Version {
    /// It takes one system call, where reading the record takes three.
    pub(super) fn of(record: &DirEntry) -> Option<Self> {
        let file = record.metadata().ok()?;
        Some(Self(hash((record.file_name(), file.ino(), file.size(), file.ctime(), file.ctime_nsec()))))
    }
}

/// Its file is pairs of 64-bit hashes: a record's [`Version`], and its container's ID.
pub(super) struct OwnerCache {
    path: PathBuf,
    earlier: HashMap<u64, u64>,
    /// The pairs of the records that exist now.
    current: Vec<u8>,
    container: u64,
}

impl OwnerCache {
    /// For an ADD of the container, which must hold the directory's lock.
    pub(super) fn load(directory: &Path, container_id: &str) -> Self {
        let path = directory.join(FILE);
        let bytes = file::read(&path, LARGEST_FILE).ok().flatten().unwrap_or_default();
        let pairs = bytes.as_chunks().0.as_chunks().0.iter();
        let earlier = pairs.map(|&[record, owner]| (u64::from_le_bytes(record), u64::from_le_bytes(owner))).collect();
        Self { path, earlier, current: Vec::new(), container: hash(container_id) }
    }

    /// Whether the record is known to be another container's. It then stays in the cache.
    pub(super) fn keep_if_of_another(&mut self, Version(key): Version) -> bool {
        let owner = self.earlier.get(&key).copied().filter(|owner| *owner != self.container);
        owner.inspect(|owner| self.push(key, *owner)).is_some()
    }

    pub(super) fn insert(&mut self, Version(key): Version, container_id: &str) {
        self.push(key, hash(container_id));
    }

    pub(super) fn save(self) {
        let _ = super::store::overwrite(&self.path, &self.current);
    }

    fn push(&mut self, key: u64, owner: u64) {
        self.current.extend([key, owner].map(u64::to_le_bytes).as_flattened());
    }
}

/// If another build of Rust hashes differently, no key matches and every record is read.
fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
