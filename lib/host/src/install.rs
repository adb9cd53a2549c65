//! Puts plugins into a node's CNI folder, with one copy of each executable however many names it has.
//!
//! The names cannot be links to one file: other installers overwrite a plugin in place, which would change them all. So
//! each name is a *launcher*, a file of its own that starts with `#!/opt/cni/bin/.braid/NAME --via`, and the links are
//! in `.braid`, where nobody else writes. The kernel follows that line within the same `execve`.
//!
//! A launcher is the same in every release, and an upgrade renames a new link over `.braid/NAME`. A plugin that starts
//! meanwhile gets either executable, and the file system frees the old one with its last name and process.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::file::{self, FileError};
use crate::lock::Lock;
use crate::program::{LAUNCHER_FLAG, OWN_EXECUTABLE};

/// The subfolder that holds the executables behind the launchers.
pub const SHARED_DIR: &str = ".braid";

/// The variable that gives the CNI folder's path on the node, which a container cannot find out.
const NODE_DIR_VARIABLE: &str = "BRAID_NODE_BIN_DIR";

/// Before Linux 5.1, the kernel cuts off a longer `#!` line.
const LONGEST_LINE: usize = 127;

/// Anyone may run the plugins, but only root can open the folder, and so hold its lock.
const SHARED_DIR_MODE: u32 = 0o711;
const EXECUTABLE_MODE: u32 = 0o755;

const LOCK_TIMEOUT: Duration = Duration::from_secs(300);

/// One installer's turn at a CNI folder. Others wait until it is dropped.
pub struct Installer {
    dir: PathBuf,
    node_dir: Option<OsString>,
    _turn: Option<Lock>,
}

impl Installer {
    /// Waits for the turn at `dir`, and removes the shared executables whose launchers have gone.
    pub fn open(dir: &Path) -> Result<Self, FileError> {
        let node_dir = std::env::var_os(NODE_DIR_VARIABLE).filter(|value| !value.is_empty());
        let shared = dir.join(SHARED_DIR);
        if node_dir.is_some() {
            file::create_private_dir(&shared)?;
            let usable = fs::set_permissions(&shared, Permissions::from_mode(SHARED_DIR_MODE));
            usable.and_then(|()| sync(dir)).map_err(FileError::during("create", &shared))?;
        }
        let turn = shared.is_dir().then(|| Lock::on_existing(&shared, LOCK_TIMEOUT)).transpose()?;
        // Not at the end, when a plugin may have read a launcher that this installer has only just replaced.
        if turn.is_some() {
            let all = shared_executables(dir)?;
            all.iter().filter(|(_, launchers)| launchers.is_empty()).try_for_each(|(path, _)| file::remove(path))?;
        }
        Ok(Self { dir: dir.to_owned(), node_dir, _turn: turn })
    }

    /// Installs `source` as the plugin `name`, and gives a line for the log. One that is running is not disturbed.
    pub fn install(&self, source: &Path, name: impl AsRef<OsStr>) -> Result<String, FileError> {
        self.install_by(source, name.as_ref(), || self.share(source, name.as_ref()))
    }

    /// The same for a plugin that this executable has too, but without its daemon. The launcher then runs this
    /// executable, which starts sooner, and `source` lies beside it as its [daemon](daemon_of).
    pub fn install_with_daemon(&self, source: &Path, name: &OsStr) -> Result<String, FileError> {
        let share = || self.share(source, &daemon_of(name)).and_then(|()| self.share(Path::new(OWN_EXECUTABLE), name));
        self.install_by(source, name, share)
    }

    /// Writes a launcher for what `share` puts in place, or else a full copy of `source`.
    fn install_by(
        &self,
        source: &Path,
        name: &OsStr,
        share: impl FnOnce() -> Result<(), FileError>,
    ) -> Result<String, FileError> {
        let destination = self.dir.join(name);
        let installed = format!("installed {}", destination.display());
        let Some(node_dir) = self.node_dir.as_ref().filter(|_| is_of_this_build(source)) else {
            return file::install_executable(source, &destination).map(|()| installed);
        };
        let Some(launcher) = launcher(node_dir.as_ref(), name) else {
            file::install_executable(source, &destination)?;
            return Ok(format!(
                "{installed} as a full copy, since {NODE_DIR_VARIABLE} {node_dir:?} is not a short absolute path \
                 without spaces"
            ));
        };
        share()?;
        if !is_executable_with(&destination, launcher.as_slice(), launcher.len() as u64) {
            file::write_durable(&destination, &launcher, EXECUTABLE_MODE)?;
        }
        Ok(installed)
    }

    /// Gives `.braid/NAME` the content of `source`: by a link, if any file there has it.
    fn share(&self, source: &Path, name: &OsStr) -> Result<(), FileError> {
        let shared = self.dir.join(SHARED_DIR);
        let path = shared.join(name);
        let size = fs::metadata(source).map_err(FileError::during("read", source))?.len();
        let is_twin = |path: &Path| File::open(source).is_ok_and(|content| is_executable_with(path, content, size));
        if is_twin(&path) {
            return Ok(());
        }
        // The next installer removes this if a kill leaves it, as it has no launcher.
        let staged = shared.join(".link");
        // Not every file system has hard links.
        match file::list(&shared)?.into_iter().find(|other| is_twin(other)).map(|twin| fs::hard_link(twin, &staged)) {
            Some(Ok(())) => {
                fs::rename(&staged, &path).and_then(|()| sync(&shared)).map_err(FileError::during("write", &path))
            }
            _ => file::install_executable(source, &path),
        }
    }
}

/// The name or path of the executable that has a plugin's daemon, given that of the plugin's own.
pub fn daemon_of(plugin: &OsStr) -> OsString {
    [plugin, "-daemon".as_ref()].into_iter().collect()
}

/// Each file in the shared folder of the CNI folder `dir`, with the launchers that run it. A launcher may be renamed.
pub fn shared_executables(dir: &Path) -> Result<BTreeMap<PathBuf, Vec<PathBuf>>, FileError> {
    let shared = dir.join(SHARED_DIR);
    let mut all: BTreeMap<_, _> = regular_files(&shared)?.into_iter().map(|path| (path, Vec::new())).collect();
    for path in regular_files(dir)? {
        let start = match read_start(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            read => read.map_err(FileError::during("read", &path))?,
        };
        for name in launched_path(&start)
            .and_then(Path::file_name)
            .into_iter()
            .flat_map(|name| [name.to_owned(), daemon_of(name)])
        {
            all.entry(shared.join(name)).and_modify(|launchers| launchers.push(path.clone()));
        }
    }
    Ok(all)
}

/// Whether to start the file `plugin` would run the caller's own executable, under that file's name.
pub fn runs_own_executable(plugin: &Path) -> bool {
    let start = read_start(plugin).unwrap_or_default();
    let executable = launched_path(&start).unwrap_or(plugin);
    executable.file_name() == plugin.file_name() && file::is_same(executable, Path::new(OWN_EXECUTABLE))
}

/// As much as a launcher's first line can take.
fn read_start(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(LONGEST_LINE as u64 + 1).read_to_end(&mut start)?;
    Ok(start)
}

/// With the hidden ones, which a killed installer may have left.
fn regular_files(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let entries = match fs::read_dir(dir) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(Vec::new()),
        opened => opened.and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(FileError::during("list", dir))?,
    };
    let files = entries.into_iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    Ok(files.map(|entry| entry.path()).collect())
}

/// The launcher's text, unless the kernel would misread it. `node-cleanup` of every release knows it by "(Braid)".
fn launcher(node_dir: &Path, name: &OsStr) -> Option<Vec<u8>> {
    let executable = node_dir.join(SHARED_DIR).join(name);
    let path = executable.as_os_str().as_bytes();
    let line = [&b"#!"[..], path, b" ", LAUNCHER_FLAG.as_bytes()].concat();
    let comment = b"\n# A plugin (Braid) that runs from the file above.\n";
    (node_dir.is_absolute() && !path.iter().any(u8::is_ascii_whitespace) && line.len() <= LONGEST_LINE)
        .then(|| [&line[..], comment].concat())
}

/// The executable in the shared folder that a file which starts like this runs, if it is a launcher.
fn launched_path(start: &[u8]) -> Option<&Path> {
    let path = start.strip_prefix(b"#!")?.split(u8::is_ascii_whitespace).next()?;
    Some(Path::new(OsStr::from_bytes(path)))
        .filter(|path| path.parent().is_some_and(|parent| parent.ends_with(SHARED_DIR)))
}

/// Whether it is this executable or the `braid` beside it. Any other would not know the arguments that a launcher adds.
fn is_of_this_build(source: &Path) -> bool {
    let resolved = source.canonicalize().ok().zip(std::env::current_exe().ok());
    source == Path::new(OWN_EXECUTABLE)
        || resolved.is_some_and(|(source, own)| source == own || source == own.with_file_name("braid"))
}

/// Whether `path` is itself an executable file with these `size` bytes. What cannot be read is not, and gets replaced.
fn is_executable_with(path: &Path, content: impl Read, size: u64) -> bool {
    let may_be = |found: Metadata| found.is_file() && found.mode() & 0o7777 == EXECUTABLE_MODE && found.len() == size;
    fs::symlink_metadata(path).is_ok_and(may_be)
        && File::open(path).and_then(|file| are_equal(file, content)).unwrap_or(false)
}

fn are_equal(mut one: impl Read, other: impl Read) -> io::Result<bool> {
    const CHUNK: usize = 64 << 10;
    let (mut buffer, mut other) = (vec![0; CHUNK], BufReader::with_capacity(CHUNK, other));
    loop {
        let expected = other.fill_buf()?;
        let count = expected.len();
        one.read_exact(&mut buffer[..count])?;
        if count == 0 || buffer[..count] != *expected {
            return Ok(count == 0);
        }
        other.consume(count);
    }
}

fn sync(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}
