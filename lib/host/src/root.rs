//! The host's file system as a container sees it: mounted under a prefix.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;

/// The prefixes under which this process's container has the host's folders.
static MOUNT_POINTS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Has [`display`] leave out these prefixes, in this order. Only the first call counts.
pub fn hide_in_messages(mount_points: &[&Path]) {
    MOUNT_POINTS.get_or_init(|| mount_points.iter().map(Into::into).collect());
}

/// A path for a message, as the node's owner sees it. Nobody can look a file up inside a container that has no shell.
pub fn display(path: &Path) -> String {
    let without =
        |path: PathBuf, prefix| path.strip_prefix(prefix).map(|rest| Path::new("/").join(rest)).unwrap_or(path);
    MOUNT_POINTS.get().into_iter().flatten().fold(path.to_owned(), without).display().to_string()
}

/// Where the host's `/` is in this process's view.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostRoot(PathBuf);

impl Default for HostRoot {
    fn default() -> Self {
        Self::at("/")
    }
}

impl HostRoot {
    /// The host's root, or the parts of it that matter, mounted at `prefix`. Empty means `/`.
    pub fn at(prefix: impl AsRef<Path>) -> Self {
        Self(Path::new("/").join(prefix))
    }

    /// The mount point.
    pub fn prefix(&self) -> &Path {
        &self.0
    }

    /// The path by which this process reaches the host's `path`.
    pub fn locate(&self, path: &Path) -> PathBuf {
        self.prefixed(&self.canonical(path))
    }

    /// The host's `path` with links followed as the host would: an absolute target starts again at the host's root, and
    /// `..` never leaves it. What does not exist is kept as written, and so is all under /proc, whose links are not text.
    pub fn canonical(&self, path: &Path) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        let mut pending: VecDeque<OsString> = components(path).collect();
        let mut links = 0;
        while let Some(step) = pending.pop_front() {
            if step == ".." {
                resolved.pop();
                continue;
            }
            resolved.push(step);
            if links == MAX_LINKS || resolved.starts_with("/proc") {
                continue;
            }
            if let Ok(target) = fs::read_link(self.prefixed(&resolved)) {
                links += 1;
                resolved.pop();
                if target.is_absolute() {
                    resolved = PathBuf::from("/");
                }
                pending = components(&target).chain(pending).collect();
            }
        }
        resolved
    }

    fn prefixed(&self, path: &Path) -> PathBuf {
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }
}

fn components(path: &Path) -> impl Iterator<Item = OsString> {
    path.components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .map(|part| part.as_os_str().to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_resolve_against_the_host_and_never_leave_it() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("var")).unwrap();
        symlink("/run", dir.path().join("var/run")).unwrap();
        symlink("../../../data", dir.path().join("var/current")).unwrap();
        symlink("loop", dir.path().join("loop")).unwrap();
        let root = HostRoot::at(dir.path());
        for (path, expected) in [
            ("/var/run/netns/a", "run/netns/a"),
            ("/var/current/bin", "data/bin"),
            ("/../../etc", "etc"),
            ("/loop", "loop"),
        ] {
            assert_eq!(root.locate(Path::new(path)), dir.path().join(expected));
        }
    }
}
