//! Reads what a node has.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use braid_host::file::{self, FileError};
use memchr::memmem;

use crate::plan::{Config, Node};

/// Part of the `--version` line, and so of every Braid executable. Launchers have it too.
/// Looking for it spares running unknown programs.
const VERSION_MARKER: &[u8] = b" (Braid) ";

const LARGEST_CONFIG: usize = 4 << 20;

const CREDENTIALS: [&str; 4] = [
    "multus.d/multus.kubeconfig",
    "whereabouts.d/whereabouts.kubeconfig",
    "whereabouts.d/whereabouts.conf",
    "whereabouts.d/nodename",
];

pub(crate) fn node(conf_dirs: &[PathBuf], bin_dirs: &[PathBuf]) -> Result<Node, FileError> {
    let mut node = Node::default();
    for dir in conf_dirs {
        for path in file::list(dir)? {
            if !path.is_dir() {
                node.configs.extend(config(path)?);
                continue;
            }
            for path in file::list(&path)?.into_iter().filter(|path| path.extension().is_some_and(|end| end == "conf"))
            {
                node.drop_ins.extend(config(path)?);
            }
        }
        node.credentials.extend(CREDENTIALS.iter().map(|name| dir.join(name)).filter(|path| path.exists()));
    }
    for dir in bin_dirs {
        for path in file::list(dir)? {
            if is_braid(&path).map_err(FileError::during("read", &path))? {
                node.executables.push(path);
            }
        }
        node.shared.extend(braid_host::install::shared_executables(dir)?);
    }
    Ok(node)
}

fn config(path: PathBuf) -> Result<Option<Config>, FileError> {
    if !path.is_file() {
        return Ok(None);
    }
    match file::read(&path, LARGEST_CONFIG) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => Ok(None),
        read => Ok(read?.and_then(|text| Config::parse(path, &text))),
    }
}

/// Braid installs only regular files, so a link is somebody else's.
fn is_braid(path: &Path) -> io::Result<bool> {
    if !fs::symlink_metadata(path)?.is_file() {
        return Ok(false);
    }
    contains_marker(File::open(path)?, 1 << 16)
}

fn contains_marker(mut source: impl Read, chunk: u64) -> io::Result<bool> {
    let mut window = Vec::new();
    while source.by_ref().take(chunk).read_to_end(&mut window)? > 0 {
        if memmem::find(&window, VERSION_MARKER).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(VERSION_MARKER.len()));
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Step, steps};

    #[test]
    fn the_marker_is_found_wherever_the_reads_split_it() {
        let line = braid_host::program::version_line("some-plugin");
        for chunk in 1..30 {
            assert!(contains_marker(line.as_bytes(), chunk).unwrap(), "{chunk}");
            assert!(!contains_marker(&b"CNI bridge plugin (Go) v1.3.0"[..], chunk).unwrap(), "{chunk}");
        }
    }

    #[test]
    fn the_plugins_of_the_primarys_drop_ins_stay() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::write(path("10-a.conflist"), r#"{"name": "primary", "plugins": [{"type": "calico"}]}"#).unwrap();
        for (network, plugin) in [("primary", "tuning"), ("other", "sbr")] {
            fs::create_dir(path(network)).unwrap();
            fs::write(path(network).join("1.conf"), format!(r#"{{"type": "{plugin}"}}"#)).unwrap();
            fs::write(path(plugin), VERSION_MARKER).unwrap();
        }
        let dirs = [dir.path().to_owned()];
        assert_eq!(steps(&node(&dirs, &dirs).unwrap()), [Step::Remove(path("sbr")), Step::Keep(path("tuning"))]);
    }

    #[test]
    fn links_folders_and_files_that_are_no_configuration_are_passed_over() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::write(path("ours"), VERSION_MARKER).unwrap();
        std::os::unix::fs::symlink("ours", path("link")).unwrap();
        std::os::unix::fs::symlink("nowhere", path("dangling.conf")).unwrap();
        fs::create_dir(path("multus.d")).unwrap();
        fs::write(path("multus.d/multus.kubeconfig"), "").unwrap();
        fs::write(path("broken.conf"), "{").unwrap();
        let dirs = [dir.path().to_owned(), path("absent")];
        let node = node(&dirs, &dirs).unwrap();
        assert_eq!(node.executables, [path("ours")]);
        assert_eq!(node.credentials, [path("multus.d/multus.kubeconfig")]);
        assert!(node.configs.is_empty());
    }
}
