//! Exclusive locks between processes and threads, which the kernel releases when the holder dies.

mod fileless;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use self::fileless::FilelessLock;
use crate::file::FileError;

/// An exclusive `flock`, held until dropped. On a full disk it is held without a file, so that a DEL can still run.
#[derive(Debug)]
pub struct Lock {
    remove: Option<PathBuf>,
    _held: Held,
}

#[derive(Debug)]
enum Held {
    File { _lock: LockedFile },
    Fileless { _lock: FilelessLock },
}

#[derive(Debug)]
struct LockedFile(File);

impl Lock {
    /// Waits for the lock on `path`, which is created if need be and stays afterwards.
    /// Fails with [`ErrorKind::TimedOut`] after `timeout`. Zero tries once.
    pub fn acquire_within(path: &Path, timeout: Duration) -> Result<Self, FileError> {
        Self::acquire(path, timeout, false)
    }

    /// Like [`Lock::acquire_within`], but the file goes away on release. Safe only if every user of the path is a [`Lock`].
    pub fn temporary(path: &Path, timeout: Duration) -> Result<Self, FileError> {
        Self::acquire(path, timeout, true)
    }

    fn acquire(path: &Path, timeout: Duration, is_temporary: bool) -> Result<Self, FileError> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        let pause = || {
            // The clock's noise keeps two that gave way to each other from trying again in step.
            let jitter = Duration::from_micros(u64::from(start.elapsed().subsec_nanos() % 1000));
            match left() {
                Duration::ZERO => return Err(timed_out()),
                left => std::thread::sleep(left.min((start.elapsed() / 8).min(LONGEST_PAUSE) + jitter)),
            }
            Ok(())
        };
        let acquire = || loop {
            match create(path) {
                Ok(file) => {
                    let locked = LockedFile::acquire(file, left())?;
                    // The previous holder may have removed the file, and a third party locked a new one in its place.
                    if locked.is_at(path)? {
                        // Made before the wait, so that giving up removes the file too.
                        let lock =
                            Self { remove: is_temporary.then(|| path.to_owned()), _held: Held::File { _lock: locked } };
                        while fileless::is_held(path) {
                            pause()?;
                        }
                        return Ok(lock);
                    }
                }
                Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                    match FilelessLock::try_acquire(path)? {
                        // A file that appears meanwhile is the next holder's.
                        Some(lock) => return Ok(Self { remove: None, _held: Held::Fileless { _lock: lock } }),
                        None => pause()?,
                    }
                }
                Err(error) => return Err(error),
            }
        };
        acquire().map_err(FileError::during("lock", path))
    }

    /// Like [`Lock::acquire_within`], for a file that has another purpose. It is neither created nor written.
    pub fn on_existing(path: &Path, timeout: Duration) -> Result<Self, FileError> {
        let locked = File::open(path).and_then(|file| LockedFile::acquire(file, timeout));
        locked
            .map(|file| Self { remove: None, _held: Held::File { _lock: file } })
            .map_err(FileError::during("lock", path))
    }

    /// In a folder of locks that are all [temporary](Self::temporary), removes those whose holder was killed.
    pub fn remove_abandoned(dir: &Path) {
        for path in crate::file::list(dir).unwrap_or_default() {
            drop(Self::temporary(&path, Duration::ZERO));
        }
    }
}

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(path) = &self.remove {
            let _ = fs::remove_file(path); // a file left over is only untidy
        }
    }
}

fn create(path: &Path) -> io::Result<File> {
    if let Some(dir) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    }
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn timed_out() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "another operation still holds it")
}

impl LockedFile {
    /// `flock` has no timeout, and polling would lose to every waiter that blocks. So a thread blocks, and if it gets
    /// the lock too late, drops it.
    fn acquire(file: File, timeout: Duration) -> io::Result<Self> {
        match file.try_lock() {
            Ok(()) => return Ok(Self(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if timeout.is_zero() => return Err(timed_out()),
            Err(TryLockError::WouldBlock) => {}
        }
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            let outcome = loop {
                match file.lock() {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    outcome => break outcome,
                }
            };
            drop(sender.send(outcome.map(|()| Self(file))));
        })?;
        receiver.recv_timeout(timeout).map_err(|_| timed_out())?
    }

    fn is_at(&self, path: &Path) -> io::Result<bool> {
        let held = self.0.metadata()?;
        Ok(fs::metadata(path).is_ok_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())))
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // Closing is not enough: a child forked by another thread shares the descriptor until it execs.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use nix::mount::{MsFlags, mount};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn is_busy(path: &Path, timeout: Duration) -> bool {
        Lock::acquire_within(path, timeout).is_err_and(|error| error.kind() == ErrorKind::TimedOut)
    }

    /// Runs `work` with a file system that only its own threads see, and whose last inode is taken.
    fn on_full_disk(work: impl FnOnce(&Path) + Send) {
        let dir = tempfile::tempdir().unwrap();
        let private = || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
            mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
            mount(Some("tmpfs"), dir.path(), Some("tmpfs"), MsFlags::empty(), Some("nr_inodes=4")).unwrap();
            fs::create_dir_all(dir.path().join("filler/of/inodes")).unwrap();
            assert_eq!(File::create(dir.path().join("more")).unwrap_err().kind(), ErrorKind::StorageFull);
            work(dir.path());
        };
        std::thread::scope(|scope| scope.spawn(private).join().unwrap());
    }

    /// Eight threads take turns, and `meanwhile` runs in each turn.
    fn assert_exclusive(path: &Path, meanwhile: impl Fn(u32) + Sync) {
        let counter = AtomicU32::new(0);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..25 {
                        let _lock = Lock::temporary(path, LONG).unwrap();
                        let count = counter.load(Ordering::SeqCst);
                        meanwhile(count);
                        std::thread::sleep(Duration::from_micros(200));
                        counter.store(count + 1, Ordering::SeqCst);
                    }
                });
            }
        });
        assert_eq!(counter.into_inner(), 200);
        assert!(!path.exists());
    }

    #[test]
    fn a_held_lock_times_out_and_a_waiter_that_gave_up_does_not_keep_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lock");
        let held = Lock::acquire_within(&path, Duration::ZERO).unwrap();
        assert!(is_busy(&path, Duration::ZERO) && is_busy(&path, Duration::from_millis(10)));
        drop(held);
        Lock::acquire_within(&path, LONG).unwrap();
    }

    #[test]
    fn holders_exclude_each_other_although_each_removes_the_file() {
        assert_exclusive(&tempfile::tempdir().unwrap().path().join("lock"), |_| {});
    }

    #[test]
    fn only_a_lock_that_nobody_holds_is_removed_as_abandoned() {
        let dir = tempfile::tempdir().unwrap();
        let [held, abandoned] = ["held", "abandoned"].map(|name| dir.path().join(name));
        let _lock = Lock::acquire_within(&held, Duration::ZERO).unwrap();
        drop(Lock::acquire_within(&abandoned, Duration::ZERO).unwrap());
        Lock::remove_abandoned(dir.path());
        assert!(!abandoned.exists() && is_busy(&held, Duration::ZERO));
    }

    #[test]
    fn a_full_disk_still_gives_each_path_a_lock_of_its_own() {
        on_full_disk(|disk| {
            let [one, other] = ["locks/one", "locks/other"].map(|name| disk.join(name));
            let held = Lock::acquire_within(&one, Duration::ZERO).unwrap();
            assert!(is_busy(&one, Duration::from_millis(10)));
            let _other = Lock::acquire_within(&other, Duration::ZERO).unwrap();
            // First there is room for the directory alone, and then for the file too.
            for freed in ["filler/of/inodes", "filler/of"] {
                fs::remove_dir(disk.join(freed)).unwrap();
                assert!(is_busy(&one, Duration::from_millis(10)), "without {freed}");
            }
            drop(held);
            Lock::acquire_within(&one, Duration::ZERO).unwrap();
        });
    }

    #[test]
    fn a_waiter_that_gives_up_on_a_lock_without_a_file_leaves_no_file() {
        on_full_disk(|disk| {
            let path = disk.join("lock");
            let _held = Lock::temporary(&path, Duration::ZERO).unwrap();
            fs::remove_dir(disk.join("filler/of/inodes")).unwrap();
            assert_eq!(Lock::temporary(&path, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
            assert!(!path.exists());
        });
    }

    #[test]
    fn holders_exclude_each_other_while_the_disk_fills_and_empties() {
        on_full_disk(|disk| {
            let filler = disk.join("filler/of/inodes");
            assert_exclusive(&disk.join("lock"), |turn| {
                // Either fails if it is not needed, or if a lock's file has taken the inode.
                let _ = if turn % 8 == 7 { fs::remove_dir(&filler) } else { fs::create_dir(&filler) };
            });
        });
    }
}
