//! File operations that leave either the old content or the new, wherever the process is killed.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};

/// A failed file operation.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {source}", crate::root::display(path))]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    source: io::Error,
}

impl FileError {
    /// For `map_err`: names the operation (a verb) and the file that an I/O error belongs to.
    pub fn during(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self { action, path: path.to_owned(), source }
    }

    /// The kind of the underlying error.
    pub fn kind(&self) -> ErrorKind {
        self.source.kind()
    }
}

/// Reads a file of at most `limit` bytes, or gives `None` if there is no such file.
pub fn read(path: &Path, limit: usize) -> Result<Option<Vec<u8>>, FileError> {
    let file = match File::open(path) {
        Err(error) if is_absent(&error) => return Ok(None),
        opened => opened.map_err(FileError::during("read", path))?,
    };
    read_limited(file, limit).map(Some).map_err(FileError::during("read", path))
}

/// Reads to the end, failing with [`ErrorKind::FileTooLarge`] as soon as `limit` bytes are passed.
pub fn read_limited(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    source.take((limit as u64).saturating_add(1)).read_to_end(&mut content)?;
    if content.len() > limit {
        return Err(io::Error::new(ErrorKind::FileTooLarge, format!("it is larger than {limit} bytes")));
    }
    Ok(content)
}

/// The entries of a directory in name order, without hidden ones. A missing directory has none.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    list_matching(dir, |_| true)
}

/// Those of [`list`] whose names are `wanted`.
pub fn list_matching(dir: &Path, wanted: impl Fn(&OsStr) -> bool) -> Result<Vec<PathBuf>, FileError> {
    let entries = match fs::read_dir(dir) {
        Err(error) if is_absent(&error) => return Ok(Vec::new()),
        opened => opened.map_err(FileError::during("list", dir))?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        let name = entry.map_err(FileError::during("list", dir))?.file_name();
        if !name.as_encoded_bytes().starts_with(b".") && wanted(&name) {
            paths.push(dir.join(name));
        }
    }
    // Comparing paths would take each apart again.
    paths.sort_unstable_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    Ok(paths)
}

/// Whether both paths lead to one file that exists.
pub fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|found| Some(found) == identity(other))
}

/// Creates a directory and its parents, each for root alone. One that exists keeps its mode.
pub fn create_private_dir(path: &Path) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(FileError::during("create", path))
}

/// Replaces a file atomically, and returns once the new content would survive a power cut.
pub fn write_durable(path: &Path, content: &[u8], mode: u32) -> Result<(), FileError> {
    replace(path, mode, true, |file| file.write_all(content))
}

/// Replaces a file atomically without waiting for the disk: for state that means nothing after a reboot.
pub fn write_atomic(path: &Path, content: &[u8], mode: u32) -> Result<(), FileError> {
    replace(path, mode, false, |file| file.write_all(content))
}

/// Like [`write_durable`], but spares watchers an event if the content is already there. Says whether it wrote.
pub fn write_if_changed(path: &Path, content: &[u8], mode: u32) -> Result<bool, FileError> {
    if read(path, content.len()).is_ok_and(|current| current.as_deref() == Some(content)) {
        return Ok(false);
    }
    write_durable(path, content, mode).map(|()| true)
}

/// Installs an independent copy of an executable. The rename works while the old one runs.
pub(crate) fn install_executable(source: &Path, destination: &Path) -> Result<(), FileError> {
    let mut original = File::open(source).map_err(FileError::during("read", source))?;
    replace(destination, 0o755, true, |file| io::copy(&mut original, file).map(drop))
}

/// Removes a file, and what a killed write of it left. One that is already gone counts as removed.
pub fn remove(path: &Path) -> Result<(), FileError> {
    let remove = |name: &Path| unless_absent(fs::remove_file(name));
    remove(&staging_name(path)).and_then(|()| remove(path)).map_err(FileError::during("remove", path))
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
}

/// A name too long for the file system cannot have been created either.
fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename)
}

fn replace(
    path: &Path,
    mode: u32,
    durable: bool,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), FileError> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    create_private_dir(dir)?;
    let complete = |mut file: File| {
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        // The file is closed before it is named: an executable that is open for writing cannot be run.
        if durable { file.sync_all() } else { Ok(()) }
    };
    let named = match create_nameless(dir) {
        Some((file, handle)) => complete(file).and_then(|()| give_name(&handle, &staging_name(path), path)),
        None => {
            let aside = dir.join(unique_hidden_name());
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&aside);
            file.and_then(complete).and_then(|()| fs::rename(&aside, path)).inspect_err(|_| discard(&aside))
        }
    };
    let synced = named.and_then(|()| if durable { File::open(dir)?.sync_all() } else { Ok(()) });
    synced.map_err(FileError::during("write", path))
}

/// After a failed write, whose error is the one to report.
fn discard(aside: &Path) {
    let _ = fs::remove_file(aside);
}

/// Where the file system allows, a file has no name until it is whole, so that a kill during the slow part leaves
/// nothing. Gives it open for writing, and again for reading.
fn create_nameless(dir: &Path) -> Option<(File, File)> {
    let file = OpenOptions::new().write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(dir).ok()?;
    File::open(path_of(&file)).ok().map(|handle| (file, handle))
}

/// A link cannot replace a file, and containerd reloads its configs only on a rename, so this takes two steps.
/// Whatever has the staging name is whole: a writer that finds it taken finishes that write, and then does its own.
fn give_name(handle: &File, staged: &Path, path: &Path) -> io::Result<()> {
    loop {
        let linked = nix::unistd::linkat(AT_FDCWD, &path_of(handle), AT_FDCWD, staged, AtFlags::AT_SYMLINK_FOLLOW);
        if linked != Err(Errno::EEXIST) {
            linked?;
        }
        match fs::rename(staged, path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                // Another writer would take the loss of its file to mean that its write had been finished.
                if linked.is_ok() {
                    discard(staged);
                }
                return Err(error);
            }
            _ if linked.is_ok() => return Ok(()),
            _ => {}
        }
    }
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// It follows from the file's own name, so that the next write or removal finds what a kill left.
fn staging_name(path: &Path) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    path.file_name().hash(&mut hasher);
    path.with_file_name(format!(".braid-{:x}.tmp", hasher.finish()))
}

/// Process ids repeat across containers that share a directory, hence the time.
fn unique_hidden_name() -> String {
    static SEQUENCE: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    format!(".braid-{:x}-{now:x}-{:x}.tmp", std::process::id(), SEQUENCE.fetch_add(1, Ordering::Relaxed))
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_write_creates_private_parents_and_leaves_only_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/b");
        write_durable(&path, b"one", 0o644).unwrap();
        write_atomic(&path, b"two", 0o640).unwrap();
        assert_eq!(read(&path, 3).unwrap().unwrap(), b"two");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
        assert_eq!(fs::metadata(dir.path().join("a")).unwrap().mode() & 0o777, 0o700);
        assert_eq!(fs::read_dir(dir.path().join("a")).unwrap().count(), 1);
    }

    #[test]
    fn a_failed_write_leaves_nothing_aside_and_names_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("taken");
        fs::create_dir(&path).unwrap();
        let error = write_durable(&path, b"x", 0o600).unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot write {}", path.display())), "{error}");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn what_a_write_leaves_when_it_is_killed_goes_with_the_next_write_or_removal() {
        let dir = tempfile::tempdir().unwrap();
        let (path, count) = (dir.path().join("record"), || fs::read_dir(dir.path()).unwrap().count());
        fs::write(staging_name(&path), "killed").unwrap();
        write_atomic(&path, b"next", 0o600).unwrap();
        assert_eq!((fs::read(&path).unwrap(), count()), (b"next".to_vec(), 1));
        fs::write(staging_name(&path), "killed").unwrap();
        remove(&path).unwrap();
        assert_eq!(count(), 0);
    }

    #[test]
    fn a_failed_write_spares_what_another_writer_has_staged() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("shared");
        fs::write(staging_name(&path), "another's").unwrap();
        let error = replace(&path, 0o600, false, |_| Err(ErrorKind::StorageFull.into())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        assert_eq!(fs::read(staging_name(&path)).unwrap(), b"another's");
    }

    #[test]
    fn writers_of_one_file_all_succeed_and_leave_it_whole() {
        let dir = tempfile::tempdir().unwrap();
        let path = &dir.path().join("shared");
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for _ in 0..100 {
                        write_atomic(path, &[writer; 64], 0o600).unwrap();
                        let content = fs::read(path).unwrap();
                        assert_eq!(content, [content[0]; 64]);
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn unchanged_content_is_not_written_again() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("conf");
        let wrote = [&b"long"[..], b"long", b"lo"].map(|content| write_if_changed(&path, content, 0o600).unwrap());
        assert_eq!(wrote, [true, false, true]);
    }

    #[test]
    fn missing_things_are_empty_and_large_ones_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("x");
        assert_eq!(read(&path, 1).unwrap(), None);
        assert!(list(&path).unwrap().is_empty());
        remove(&path).unwrap();
        remove(&dir.path().join("x".repeat(300))).unwrap();
        fs::write(&path, "12").unwrap();
        assert_eq!(read(&path, 1).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }

    #[test]
    fn installing_over_a_link_leaves_its_target_alone() {
        let dir = tempfile::tempdir().unwrap();
        let [new, shared, name] = ["new", "shared", "name"].map(|name| dir.path().join(name));
        fs::write(&new, "new").unwrap();
        fs::write(&shared, "old").unwrap();
        std::os::unix::fs::symlink(&shared, &name).unwrap();
        install_executable(&new, &name).unwrap();
        assert_eq!(fs::read(&name).unwrap(), b"new");
        assert_eq!(fs::read(&shared).unwrap(), b"old");
        assert_eq!(fs::symlink_metadata(&name).unwrap().mode() & 0o777, 0o755);
    }
}
