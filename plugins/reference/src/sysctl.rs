//! Kernel settings under `/proc/sys/net`, which belong to the calling thread's network namespace.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};

use braid_cni::Result;
use braid_host::file::FileError;

/// `name` is a path below `/proc/sys/net`: slashes, since link names may hold dots.
pub(crate) fn read(name: impl AsRef<Path>) -> Result<String> {
    let path = path(name);
    let value = std::fs::read_to_string(&path).map_err(FileError::during("read", &path))?;
    Ok(value.trim_end_matches('\n').to_owned())
}

pub(crate) fn write(name: impl AsRef<Path>, value: &str) -> Result<()> {
    let path = path(name);
    // The newline lets an empty value through: a write of no bytes would do nothing.
    let write = || OpenOptions::new().write(true).open(&path)?.write_all(format!("{value}\n").as_bytes());
    Ok(write().map_err(FileError::during("set", &path))?)
}

/// Writes only if the value differs, because some writes have effects even when they change nothing.
pub(crate) fn ensure(name: impl AsRef<Path>, value: &str) -> Result<()> {
    if read(&name)? == value { Ok(()) } else { write(name, value) }
}

/// For settings that only improve matters, and that a kernel without IPv6 does not have.
pub(crate) fn write_best_effort(name: &str, value: &str) {
    let _ = write(name, value);
}

pub(crate) fn enable_forwarding(ipv6: bool) -> Result<()> {
    ensure(if ipv6 { "ipv6/conf/all/forwarding" } else { "ipv4/ip_forward" }, "1")
}

fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new("/proc/sys/net").join(name)
}
