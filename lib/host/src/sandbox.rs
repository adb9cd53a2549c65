//! Whether a sandbox's network namespace still exists.
//!
//! Addresses are reissued on the strength of this answer, so "gone" needs proof: another boot, or the namespace absent
//! from the very directory in which it was seen.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use crate::file::{self, FileError};
use crate::root::HostRoot;

/// What a look at the node says of a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Liveness {
    /// Its namespace exists.
    Alive,
    /// Its namespace provably does not.
    Gone,
    /// This process cannot tell, so the sandbox must be treated as alive.
    Unknown,
}

/// One network namespace in one boot. It is stored on disk: keys may be added, but never changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxIdentity {
    boot_id: String,
    netns: PathBuf,
    inode: u64,
    /// Unlike the inode's number, this is never reused in a boot. Kernels before 5.14 do not tell it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cookie: Option<u64>,
    /// Device and inode of the directory that lists the namespace. A view that shows another is not the host's.
    directory: (u64, u64),
}

impl SandboxIdentity {
    /// Identifies the namespace at the host's path `netns`. Fails if there is none.
    pub fn capture(host: &HostRoot, netns: &Path) -> Result<Self, FileError> {
        let netns = host.canonical(netns);
        let seen = host.locate(&netns);
        let inode = namespace_inode(&seen)
            .and_then(|inode| inode.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "it is not a namespace")))
            .map_err(FileError::during("inspect", &seen))?;
        let directory = host.locate(listing_directory(&netns));
        let directory = file_identity(&directory).map_err(FileError::during("inspect", &directory))?;
        Ok(Self { boot_id: boot_id()?, netns, inode, cookie: cookie(&seen), directory })
    }

    /// The namespace's path on the host, with links resolved.
    pub fn netns(&self) -> &Path {
        &self.netns
    }

    /// Looks for the namespace now.
    pub fn liveness(&self, host: &HostRoot) -> Liveness {
        match boot_id() {
            Ok(current) if current != self.boot_id => return Liveness::Gone,
            Ok(_) => {}
            Err(_) => return Liveness::Unknown,
        }
        match namespace_inode(&host.locate(&self.netns)) {
            Ok(Some(inode)) if inode == self.inode => return Liveness::Alive,
            Ok(Some(_)) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // A bare file is also what a live namespace looks like where mounts do not propagate.
            Ok(None) | Err(_) => return Liveness::Unknown,
        }
        let directory = host.locate(listing_directory(&self.netns));
        if file_identity(&directory).ok() != Some(self.directory) {
            Liveness::Unknown
        } else if self.outlives_its_name(host, &directory) {
            Liveness::Alive
        } else {
            Liveness::Gone
        }
    }

    /// A namespace lasts while it has a second name, or a process is in it. The kernel reuses inode numbers at once, so
    /// only the cookie tells it from a newer one. Without that, another name's number is taken for a newer one's.
    fn outlives_its_name(&self, host: &HostRoot, directory: &Path) -> bool {
        let has_number = |path: &Path| namespace_inode(path).is_ok_and(|inode| inode == Some(self.inode));
        let is_newer = |path: &Path| self.cookie.is_some_and(|own| cookie(path).is_some_and(|found| found != own));
        let is_ours = |path: &Path| has_number(path) && !is_newer(path);
        let entries = |dir: &Path| file::list(dir).unwrap_or_default().into_iter();
        match entries(directory).find(|path| has_number(path)) {
            Some(name) => self.cookie.is_some_and(|own| cookie(&name) == Some(own)),
            None => entries(&host.locate(Path::new("/proc"))).any(|process| is_ours(&process.join("ns/net"))),
        }
    }
}

/// The kernel's random name for this boot.
pub fn boot_id() -> Result<String, FileError> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    fs::read_to_string(path).map(|id| id.trim().to_owned()).map_err(FileError::during("read", path))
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
#[allow(unsafe_code)]
fn cookie(namespace: &Path) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let namespace = fs::File::open(namespace).ok()?;
    let open_inside = || setns(&namespace, CloneFlags::CLONE_NEWNET).ok().and_then(|()| UnixDatagram::unbound().ok());
    let socket =
        std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, open_inside).ok()?.join().ok()?)?;
    let (mut cookie, mut length) = (0_u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel writes at most `length` bytes, which is the size of `cookie`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut length,
        )
    };
    (status == 0).then_some(cookie)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sandbox that was once listed in `/netns` of `view`, with an inode number that no namespace has.
    fn recorded_in(view: &Path) -> SandboxIdentity {
        fs::create_dir(view.join("netns")).unwrap();
        let directory = file_identity(&view.join("netns")).unwrap();
        SandboxIdentity { boot_id: boot_id().unwrap(), netns: "/netns/a".into(), inode: 1, cookie: None, directory }
    }

    #[test]
    fn a_namespace_is_alive_in_its_own_boot_and_gone_in_another() {
        let host = HostRoot::default();
        let own = SandboxIdentity::capture(&host, Path::new("/proc/self/ns/net")).unwrap();
        assert_eq!(own.liveness(&host), Liveness::Alive);
        assert_eq!(SandboxIdentity { boot_id: "earlier".into(), ..own }.liveness(&host), Liveness::Gone);
    }

    #[test]
    fn absence_is_proof_only_in_the_directory_that_listed_it() {
        let [real, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let sandbox = recorded_in(real.path());
        assert_eq!(sandbox.liveness(&HostRoot::at(real.path())), Liveness::Gone);
        assert_eq!(sandbox.liveness(&HostRoot::at(other.path())), Liveness::Unknown);
        fs::create_dir(other.path().join("netns")).unwrap();
        assert_eq!(sandbox.liveness(&HostRoot::at(other.path())), Liveness::Unknown);
    }

    #[test]
    fn a_name_with_no_mount_on_it_proves_nothing() {
        let view = tempfile::tempdir().unwrap();
        let (sandbox, host) = (recorded_in(view.path()), HostRoot::at(view.path()));
        fs::write(view.path().join("netns/a"), "").unwrap();
        assert_eq!(sandbox.liveness(&host), Liveness::Unknown);
        assert!(SandboxIdentity::capture(&host, Path::new("/netns/a")).is_err());
    }

    #[test]
    fn a_namespace_that_lost_its_name_lives_while_a_process_is_in_it() {
        let view = tempfile::tempdir().unwrap();
        let inode = fs::metadata("/proc/self/ns/net").unwrap().ino();
        let sandbox = SandboxIdentity { inode, ..recorded_in(view.path()) };
        std::os::unix::fs::symlink("/proc", view.path().join("proc")).unwrap();
        assert_eq!(sandbox.liveness(&HostRoot::at(view.path())), Liveness::Alive);
    }

    #[test]
    fn a_second_name_keeps_a_namespace_alive_unless_it_is_a_newer_ones() {
        let view = tempfile::tempdir().unwrap();
        let host = HostRoot::at(view.path());
        let own = SandboxIdentity::capture(&HostRoot::default(), Path::new("/proc/self/ns/net")).unwrap();
        let sandbox = SandboxIdentity { inode: own.inode, cookie: own.cookie, ..recorded_in(view.path()) };
        std::os::unix::fs::symlink("/proc/self/ns/net", view.path().join("netns/b")).unwrap();
        assert_eq!(sandbox.liveness(&host), Liveness::Alive);
        for cookie in [Some(own.cookie.unwrap() + 1), None] {
            assert_eq!(SandboxIdentity { cookie, ..sandbox.clone() }.liveness(&host), Liveness::Gone);
        }
    }

    #[test]
    fn a_process_in_a_newer_namespace_with_the_same_number_keeps_nothing_alive() {
        let view = tempfile::tempdir().unwrap();
        let host = HostRoot::at(view.path());
        fs::create_dir(view.path().join("proc")).unwrap();
        std::os::unix::fs::symlink("/proc/self", view.path().join("proc/1")).unwrap();
        let own = SandboxIdentity::capture(&HostRoot::default(), Path::new("/proc/self/ns/net")).unwrap();
        let sandbox = SandboxIdentity { inode: own.inode, cookie: own.cookie, ..recorded_in(view.path()) };
        assert_eq!(sandbox.liveness(&host), Liveness::Alive);
        let earlier = SandboxIdentity { cookie: Some(own.cookie.unwrap() + 1), ..sandbox };
        assert_eq!(earlier.liveness(&host), Liveness::Gone);
    }
}
