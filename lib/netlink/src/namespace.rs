//! Network namespaces: opening one, and running code inside it.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use braid_host::netns;
use braid_host::root::HostRoot;
use braid_host::sandbox::SandboxIdentity;
use nix::errno::Errno;
use nix::libc::O_NONBLOCK;
use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};

use crate::{Error, Netlink, Result};

/// An open network namespace. It keeps the namespace, and so its links, alive until it is dropped.
#[derive(Debug)]
pub struct Namespace {
    file: File,
    path: PathBuf,
}

impl Namespace {
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::find(path)?.ok_or_else(|| Error::NoSuchNamespace(path.to_owned()))
    }

    /// Like [`open`](Self::open), but `None` if the path is empty, absent, or no longer a mounted namespace.
    pub fn find(path: impl AsRef<Path>) -> Result<Option<Self>> {
        let path = path.as_ref();
        let failed = |error: &std::io::Error| Error::io(format!("opening network namespace {path:?}"), error);
        // Without O_NONBLOCK, a path that names a FIFO would hang the caller.
        let file = match OpenOptions::new().read(true).custom_flags(O_NONBLOCK).open(path) {
            Ok(file) => file,
            Err(error) => {
                return match error.raw_os_error().map(Errno::from_raw) {
                    Some(Errno::ENOENT | Errno::ENOTDIR | Errno::ESRCH) => Ok(None),
                    _ => Err(failed(&error)),
                };
            }
        };
        let mounted = fstatfs(&file).map_err(|errno| failed(&errno.into()))?.filesystem_type() == NSFS_MAGIC;
        Ok(mounted.then(|| Self { file, path: path.to_owned() }))
    }

    /// `None` if the sandbox is gone, or this process sees no way into it.
    pub fn of_sandbox(sandbox: &SandboxIdentity, host: &HostRoot) -> Option<Self> {
        sandbox.open(host).map(|file| Self { file, path: sandbox.netns().to_owned() })
    }

    /// The calling thread's namespace.
    pub fn current() -> Result<Self> {
        Self::open(netns::CURRENT)
    }

    /// A new, nameless namespace that ends when this value and its sockets are dropped.
    pub fn create() -> Result<Self> {
        let create = || Ok(unshare(CloneFlags::CLONE_NEWNET).map(|()| Self::current())?);
        netns::on_own_thread(create).map_err(|error| Error::io("creating a network namespace", &error))?
    }

    /// Runs `work` [inside the namespace](netns::run_in) and waits for it.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        netns::run_in(&self.file, work)
            .map_err(|error| Error::io(format!("entering network namespace {:?}", self.path), &error))
    }

    pub fn netlink(&self) -> Result<Netlink> {
        self.run(Netlink::open)?
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
