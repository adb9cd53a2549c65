//! Snapshots of etcd, taken and restored by etcd's own tools.

use std::path::PathBuf;

use tempfile::TempDir;

/// What etcd held at one moment. It can be restored any number of times, and its file goes when this is dropped.
pub struct EtcdSnapshot(TempDir);

impl EtcdSnapshot {
    /// `save` writes the snapshot to the path that it is given.
    pub(crate) fn take(save: impl FnOnce(&str)) -> Self {
        let snapshot = Self(TempDir::with_prefix("braid-snapshot-").expect("a folder for the snapshot"));
        save(&snapshot.file().to_string_lossy());
        snapshot
    }

    pub(crate) fn file(&self) -> PathBuf {
        self.0.path().join("etcd.db")
    }
}
