//! A lock whose file cannot be created, because the disk is full.
//!
//! Its holder locks one byte of the nearest directory that exists, at an offset that follows from the rest of the path.
//! A directory cannot be opened for writing, so that can only be a read lock, which excludes nobody by itself. But the
//! kernel tells whether anyone else has one. So each side first makes itself visible, by creating the file or by
//! locking the byte, and then looks for the others: of two that race, at least one sees the other and gives way.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, c_int, flock};

/// A locked byte of a directory, held until dropped.
#[derive(Debug)]
pub(super) struct FilelessLock(DirectoryByte);

#[derive(Debug)]
struct DirectoryByte {
    directory: File,
    offset: i64,
}

impl FilelessLock {
    /// `None` if somebody else has or wants the lock, or its file exists after all.
    pub(super) fn try_acquire(path: &Path) -> io::Result<Option<Self>> {
        let mut bytes = bytes_for(path);
        let lock = Self(bytes.next().ok_or(ErrorKind::NotFound)?);
        fcntl(&lock.0.directory, FcntlArg::F_OFD_SETLK(&lock.0.range(F_RDLCK)))?;
        // Another locker in a directory that has been created since will find this byte among its own ancestors.
        let contested = lock.0.is_locked_by_another() || bytes.any(|byte| byte.is_locked_by_another());
        let deeper = || bytes_for(path).next().is_some_and(|nearest| nearest.offset != lock.0.offset);
        Ok((!contested && !deeper() && !path.exists()).then_some(lock))
    }
}

impl Drop for FilelessLock {
    fn drop(&mut self) {
        // Closing is not enough: a child forked by another thread shares the descriptor until it execs.
        let _ = fcntl(&self.0.directory, FcntlArg::F_OFD_SETLK(&self.0.range(F_UNLCK)));
    }
}

/// Whether somebody holds the lock on `path` without its file.
pub(super) fn is_held(path: &Path) -> bool {
    bytes_for(path).any(|byte| byte.is_locked_by_another())
}

/// The byte that stands for `path` in each of its ancestors that exists, nearest first.
fn bytes_for(path: &Path) -> impl Iterator<Item = DirectoryByte> {
    path.ancestors().skip(1).filter_map(move |ancestor| {
        let rest = path.strip_prefix(ancestor).ok()?.as_os_str().as_encoded_bytes();
        // FNV-1a, since every release must arrive at the same offset.
        let hash = rest
            .iter()
            .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
        Some(DirectoryByte { directory: File::open(ancestor.join(".")).ok()?, offset: (hash >> 2) as i64 })
    })
}

impl DirectoryByte {
    fn range(&self, kind: c_int) -> flock {
        flock { l_type: kind as _, l_whence: SEEK_SET as _, l_start: self.offset, l_len: 1, l_pid: 0 }
    }

    /// Where the file system has no such locks, nobody can hold one.
    fn is_locked_by_another(&self) -> bool {
        let mut range = self.range(F_WRLCK);
        fcntl(&self.directory, FcntlArg::F_OFD_GETLK(&mut range)).is_ok() && c_int::from(range.l_type) != F_UNLCK
    }
}
