//! Whether a sandbox's network namespace still exists.
//!
//! Addresses are reissued on the strength of this answer, so "gone" needs proof. A missing name is none: the namespace
//! and its interfaces last for as long as any process, thread, descriptor, socket or mount holds it. The proofs are:
//!
//! - The node has booted since.
//! - The kernel no longer knows the ID that the namespace had on the host. This needs no view of processes.
//! - A namespace that is known to be another has its inode number or its ID.

mod boot;
mod nsid;
mod processes;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use nix::libc;
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use self::boot::{Boot, BootSource};
use self::nsid::Nsid;
use crate::file::{self, FileError};
use crate::netns;
use crate::root::HostRoot;

/// What a look at the node says of a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Liveness {
    /// Its namespace exists, though perhaps no longer at its path.
    Alive,
    /// Its namespace provably does not.
    Gone,
    /// This process cannot tell, so the sandbox must be treated as alive.
    Unknown,
}

/// One network namespace in one boot. It is stored on disk: keys may be added, but never changed.
#[derive(Debug, Clone, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxIdentity {
    boot_id: String,
    /// Release 0.1.0 did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boot_source: Option<BootSource>,
    netns: PathBuf,
    inode: u64,
    /// Unlike the inode's number, this is never reused in a boot. Kernels before 5.14 do not tell it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cookie: Option<u64>,
    /// Release 0.1.0 did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    nsid: Option<Nsid>,
    /// Device and inode of the directory that lists the namespace. Only release 0.1.0 reads it, after a rollback.
    directory: (u64, u64),
}

/// The same sandbox is equal whichever release captured it.
impl PartialEq for SandboxIdentity {
    fn eq(&self, other: &Self) -> bool {
        (&self.boot_id, &self.netns, self.inode, self.cookie)
            == (&other.boot_id, &other.netns, other.inode, other.cookie)
    }
}

impl SandboxIdentity {
    /// Identifies the namespace at the host's path `netns`. Fails if there is none.
    ///
    /// Call it, and [`Self::liveness`], on a thread that is on the host's network.
    pub fn capture(host: &HostRoot, netns: &Path) -> Result<Self, FileError> {
        let netns = host.canonical(netns);
        let local_path = host.locate(&netns);
        let inode = namespace_inode(&local_path)
            .and_then(|inode| inode.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "it is not a namespace")))
            .map_err(FileError::during("inspect", &local_path))?;
        let directory = host.locate(listing_directory(&netns));
        let directory = file_identity(&directory).map_err(FileError::during("inspect", &directory))?;
        let (boot_id, source) = boot::current(host)?;
        let namespace = File::open(&local_path).ok();
        let cookie = namespace.as_ref().and_then(cookie);
        let nsid = namespace.and_then(|namespace| Nsid::assign(&namespace, || cookie));
        Ok(Self { boot_id, boot_source: Some(source), netns, inode, cookie, nsid, directory })
    }

    /// The same sandbox with all that [`Self::capture`] stores today, if an earlier release stored less and the
    /// namespace still has its name.
    pub fn upgraded(&self, host: &HostRoot) -> Option<Self> {
        if self.boot_source.is_some() || self.liveness(host) != Liveness::Alive {
            return None;
        }
        let current = Self::capture(host, &self.netns).ok()?;
        (current.inode == self.inode && self.cookie.is_none_or(|own| current.cookie == Some(own))).then_some(current)
    }

    /// The path that the runtime gave the namespace, with links resolved. To enter it, use [`Self::open`].
    pub fn netns(&self) -> &Path {
        &self.netns
    }

    /// Opens the namespace by its own path, a second name, or a process in it. The runtime's path may have passed to
    /// another namespace, and a thread may leave at any time, so what is checked is the open file.
    pub fn open(&self, host: &HostRoot) -> Option<File> {
        if self.liveness(host) != Liveness::Alive {
            return None;
        }
        let open = |path: PathBuf, needs_cookie: bool| {
            let namespace = self.inode_matches(&path).then(|| File::open(&path))?.ok()?;
            let cookie_matches = self.cookie.and_then(|own| Some(own == cookie(&namespace)?));
            (namespace.metadata().ok()?.ino() == self.inode && cookie_matches.unwrap_or(!needs_cookie))
                .then_some(namespace)
        };
        open(host.locate(&self.netns), false)
            .or_else(|| self.names(host).find_map(|name| open(name, true)))
            .or_else(|| open(processes::find_holder(host, &self.netns, self.inode)?, true))
    }

    /// Looks for the namespace now.
    pub fn liveness(&self, host: &HostRoot) -> Liveness {
        let boot = boot::compare(host, &self.boot_id, self.boot_source);
        if boot == Boot::Later && self.boot_source == Some(BootSource::Kernel) {
            return Liveness::Gone;
        }
        // Any other boot ID was made up by a container manager, or may have been, so a sign of life outranks it.
        let own = host.locate(&self.netns);
        if self.inode_matches(&own) && (boot == Boot::Same || self.cookie_matches(&own) != Some(false)) {
            return Liveness::Alive;
        }
        let by_nsid = self.nsid.as_ref().and_then(|nsid| Some((nsid, nsid.is_in_use()?)));
        if matches!(by_nsid, Some((_, false))) {
            return Liveness::Gone;
        }
        let by_inode = |path: &Path| match self.cookie_matches(path) {
            Some(true) => Liveness::Alive,
            // The kernel gives a number to one namespace at a time.
            Some(false) => Liveness::Gone,
            None if boot == Boot::Later => Liveness::Gone,
            None => Liveness::Unknown,
        };
        if let Some(name) = self.names(host).find(|name| self.inode_matches(name)) {
            return by_inode(&name);
        }
        if let Some((nsid, _)) = by_nsid {
            // An ID that the kernel chose is soon given out again.
            let passed_on = self.names(host).any(|name| nsid.belongs_to_other_than(&name, self.inode));
            return if passed_on || boot == Boot::Later { Liveness::Gone } else { Liveness::Alive };
        }
        match processes::find_holder(host, &self.netns, self.inode) {
            Some(path) => by_inode(&path),
            None if boot == Boot::Later => Liveness::Gone,
            None => Liveness::Unknown,
        }
    }

    /// The names that are listed beside its own. For a runtime that names namespaces by process, each process's.
    fn names(&self, host: &HostRoot) -> impl Iterator<Item = PathBuf> {
        let by_process = self.netns.starts_with("/proc");
        let entries = file::list(&host.locate(listing_directory(&self.netns))).unwrap_or_default();
        entries.into_iter().map(move |entry| if by_process { entry.join("ns/net") } else { entry })
    }

    fn inode_matches(&self, path: &Path) -> bool {
        namespace_inode(path).is_ok_and(|inode| inode == Some(self.inode))
    }

    /// The kernel reuses inode numbers at once, so only the cookie tells a namespace from a newer one.
    fn cookie_matches(&self, path: &Path) -> Option<bool> {
        // A path that leads through a thread may lead elsewhere by now, which says nothing of this namespace.
        let is_same_number = |namespace: &File| namespace.metadata().is_ok_and(|found| found.ino() == self.inode);
        Some(self.cookie? == cookie(&File::open(path).ok().filter(is_same_number)?)?)
    }
}

/// The ID by which the host knows the namespace at its path `netns`, which gets one if it has none.
pub fn id_on_host(host: &HostRoot, netns: &Path) -> Option<i32> {
    let namespace = File::open(host.locate(netns)).ok()?;
    Nsid::assign(&namespace, || cookie(&namespace)).map(|nsid| nsid.id)
}

fn listing_directory(netns: &Path) -> &Path {
    if netns.starts_with("/proc") { Path::new("/proc") } else { netns.parent().unwrap_or(netns) }
}

fn file_identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

/// `None` for a file that is not a namespace.
fn namespace_inode(path: &Path) -> io::Result<Option<u64>> {
    // The inode first: if the namespace is unmounted in between, the answer is `None`, not the bare file's number.
    let inode = fs::metadata(path)?.ino();
    Ok((statfs(path)?.filesystem_type() == NSFS_MAGIC).then_some(inode))
}

/// `None` if the kernel is too old, or this process may not enter the namespace.
fn cookie(namespace: &File) -> Option<u64> {
    socket_cookie(&netns::run_in(namespace, UnixDatagram::unbound).ok()?.ok()?)
}

/// The cookie of the namespace that the socket is in.
#[allow(unsafe_code)]
fn socket_cookie(socket: &impl AsFd) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (mut cookie, mut length) = (0_u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel writes at most `length` bytes, which is the size of `cookie`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut length,
        )
    };
    (status == 0).then_some(cookie)
}
