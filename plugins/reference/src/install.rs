//! `install-cnis`, the image's entrypoint: puts the plugins on the node.

use std::path::Path;

use braid_cni::{Error, Result};
use braid_host::file;
use braid_host::install::Installer;

const SOURCE: &str = "/opt/cni/bin";
const DESTINATION: &str = "/host/opt/cni/bin";

pub(crate) fn run() -> Result<()> {
    if let Some(mismatch) = braid_host::program::chart_mismatch() {
        crate::print_to_stderr(mismatch);
    }
    if std::env::args_os().len() > 1 {
        return Err(Error::other(format!(
            "install-cnis takes no arguments: it copies {SOURCE}/* to {DESTINATION}, except the names in \
             SKIP_CNI_BINARIES, and keeps existing files if UPDATE_CNI_BINARIES is not \"true\""
        )));
    }
    let variable = |name| std::env::var(name).unwrap_or_default();
    let update = matches!(variable("UPDATE_CNI_BINARIES").as_str(), "" | "true");
    let report = |line: String| crate::print_to_stderr(line);
    install(Path::new(SOURCE), Path::new(DESTINATION), &variable("SKIP_CNI_BINARIES"), update, report)
}

fn install(source: &Path, destination: &Path, skip: &str, update: bool, mut report: impl FnMut(String)) -> Result<()> {
    if !destination.is_dir() {
        let message = format!("{} is not a directory; mount the node's CNI bin directory there", destination.display());
        return Err(Error::other(message));
    }
    let plugins = file::list(source)?;
    if plugins.is_empty() {
        return Err(Error::other(format!("{} holds no plugins to install", source.display())));
    }
    let installer = Installer::open(destination)?;
    for plugin in plugins {
        let name = plugin.file_name().unwrap_or_default();
        let target = destination.join(name);
        report(if skip.split(',').any(|skipped| name == skipped.trim()) {
            format!("skipped {}", target.display())
        } else if !update && target.exists() {
            format!("kept {}", target.display())
        } else if name == crate::dhcp::NAME {
            installer.install_with_daemon(&plugin, name)?
        } else {
            installer.install(&plugin, name)?
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    fn image_and_node() -> (tempfile::TempDir, tempfile::TempDir) {
        let (image, node) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(image.path().join("bridge"), "new").unwrap();
        fs::hard_link(image.path().join("bridge"), image.path().join("portmap")).unwrap();
        symlink("bridge", image.path().join("vlan")).unwrap();
        fs::write(node.path().join("portmap"), "old").unwrap();
        (image, node)
    }

    #[test]
    fn links_in_the_image_become_independent_executables() {
        let (image, node) = image_and_node();
        install(image.path(), node.path(), "", true, drop).unwrap();
        for name in ["bridge", "portmap", "vlan"] {
            let path = node.path().join(name);
            let metadata = fs::symlink_metadata(&path).unwrap();
            assert_eq!((metadata.nlink(), metadata.mode()), (1, 0o100755), "{name}");
            assert_eq!(fs::read_to_string(path).unwrap(), "new");
        }
    }

    #[test]
    fn skipped_names_and_kept_files_are_left_alone() {
        let (image, node) = image_and_node();
        install(image.path(), node.path(), "flannel, vlan,bri", false, drop).unwrap();
        assert_eq!(fs::read_to_string(node.path().join("portmap")).unwrap(), "old");
        assert!(node.path().join("bridge").exists());
        assert!(!node.path().join("vlan").exists());
    }

    #[test]
    fn a_missing_mount_is_an_error() {
        let (image, node) = image_and_node();
        let error = install(image.path(), &node.path().join("absent"), "", true, drop).unwrap_err();
        assert!(error.msg.contains("absent is not a directory"), "{error}");
    }
}
