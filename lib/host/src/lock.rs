//! Exclusive locks between processes and threads, which the kernel releases when the holder dies.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::file::{self, FileError};

/// An exclusive `flock`, held until dropped.
#[derive(Debug)]
pub struct Lock {
    file: File,
    remove: Option<PathBuf>,
}

impl Lock {
    /// Waits for the lock on `path`, which is created if need be and stays afterwards.
    pub fn acquire(path: &Path) -> Result<Self, FileError> {
        Self::take(path, |file| file.lock())
    }

    /// Like [`Lock::acquire`], but fails with [`ErrorKind::TimedOut`] after `patience`. Zero tries once.
    pub fn acquire_within(path: &Path, patience: Duration) -> Result<Self, FileError> {
        let start = Instant::now();
        Self::take(path, |file| {
            loop {
                match file.try_lock() {
                    Ok(()) => return Ok(()),
                    Err(TryLockError::Error(error)) => return Err(error),
                    Err(TryLockError::WouldBlock) if start.elapsed() >= patience => {
                        return Err(io::Error::new(ErrorKind::TimedOut, "another operation still holds it"));
                    }
                    Err(TryLockError::WouldBlock) => {
                        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), LONGEST_PAUSE));
                    }
                }
            }
        })
    }

    /// Makes the lock file go away on release. Safe only if every user of the path is a [`Lock`].
    #[must_use]
    pub fn removing(mut self, path: &Path) -> Self {
        self.remove = Some(path.to_owned());
        self
    }

    fn take(path: &Path, wait: impl Fn(&File) -> io::Result<()>) -> Result<Self, FileError> {
        if let Some(dir) = path.parent() {
            file::create_private_dir(dir)?;
        }
        let attempt = || loop {
            let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            wait(&file)?;
            // The previous holder may have removed the file, and a third party locked a new one in its place.
            let held = file.metadata()?;
            if fs::metadata(path).is_ok_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())) {
                return Ok(Self { file, remove: None });
            }
        };
        attempt().map_err(FileError::during("lock", path))
    }
}

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(path) = &self.remove {
            let _ = fs::remove_file(path); // a file left over is only untidy
        }
        // Closing is not enough: a child forked by another thread shares the descriptor until it execs.
        let _ = self.file.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lock_times_out_and_a_released_one_is_free() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lock");
        let held = Lock::acquire(&path).unwrap();
        assert_eq!(Lock::acquire_within(&path, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
        drop(held);
        Lock::acquire_within(&path, Duration::ZERO).unwrap();
    }

    #[test]
    fn holders_exclude_each_other_although_each_removes_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let [path, counter] = ["lock", "counter"].map(|name| dir.path().join(name));
        fs::write(&counter, "0").unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..25 {
                        let _lock = Lock::acquire(&path).unwrap().removing(&path);
                        let count: u32 = fs::read_to_string(&counter).unwrap().parse().unwrap();
                        std::thread::yield_now();
                        fs::write(&counter, (count + 1).to_string()).unwrap();
                    }
                });
            }
        });
        assert_eq!(fs::read_to_string(&counter).unwrap(), "200");
        assert!(!path.exists());
    }
}
