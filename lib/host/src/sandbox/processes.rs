//! Searching /proc for a thread that is in a network namespace, or a descriptor that is open on it.
//!
//! Finding none proves nothing. A PID namespace, `hidepid`, a security module or a lack of `CAP_SYS_PTRACE` may hide a
//! process, and a socket or a mount holds a namespace too.

use std::fs;
use std::path::{Path, PathBuf};

use super::namespace_inode;
use crate::file;
use crate::root::HostRoot;

/// A path that leads to a namespace with the number `inode`, which was once named `netns`.
pub(super) fn find_holder(host: &HostRoot, netns: &Path, inode: u64) -> Option<PathBuf> {
    let entries = |dir: PathBuf| file::list(&dir).unwrap_or_default().into_iter();
    let is_process = |path: &PathBuf| path.file_name().and_then(|name| name.to_str()?.parse::<u32>().ok()).is_some();
    let mut links = entries(host.locate(Path::new("/proc"))).filter(is_process).flat_map(|process| {
        let threads = entries(process.join("task")).map(|thread| thread.join("ns/net"));
        threads.chain(entries(process.join("fd")))
    });
    let by_inode = PathBuf::from(format!("net:[{inode}]"));
    // A descriptor that was opened by name shows that name, or `/` once the name is unmounted.
    let may_lead_there =
        |text: PathBuf| text == by_inode || text == Path::new("/") || text.file_name() == netns.file_name();
    // The link's text comes first, because following a descriptor into a dead network file system would hang.
    links.find(|link| {
        fs::read_link(link).is_ok_and(may_lead_there) && namespace_inode(link).is_ok_and(|found| found == Some(inode))
    })
}
