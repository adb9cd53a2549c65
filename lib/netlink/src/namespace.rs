//! Network namespaces: opening one, and running code inside it.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::libc::O_NONBLOCK;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};

use crate::{Error, Netlink, Result};

static IS_SHORT_LIVED: AtomicBool = AtomicBool::new(false);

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

    /// The calling thread's namespace.
    pub fn current() -> Result<Self> {
        Self::open("/proc/thread-self/ns/net")
    }

    /// A new, nameless namespace that ends when this value and its sockets are dropped.
    pub fn create() -> Result<Self> {
        let operation = "creating a network namespace";
        on_own_thread(operation, || {
            unshare(CloneFlags::CLONE_NEWNET).map_err(|errno| Error::io(operation, &errno.into()))?;
            Self::current()
        })
    }

    /// Runs `work` inside the namespace and waits for it. Sockets that it opens stay there, and `/proc/sys/net`
    /// shows that namespace's settings.
    ///
    /// The work gets a thread of its own, so no failure can strand the caller's (perhaps pooled) thread in a pod. The
    /// exception is a [short-lived program](Self::declare_short_lived).
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        if let Some(_way_back) = IS_SHORT_LIVED.load(Ordering::Relaxed).then(WayBack::open).flatten() {
            return self.enter().map(|()| work());
        }
        on_own_thread("entering a network namespace", || self.enter().map(|()| work()))
    }

    /// Lets [`run`](Self::run) move the caller's own thread, and end the process if it cannot move it back.
    ///
    /// A plugin enters its pod several times. On a busy node, a new thread waits for a processor each time.
    pub fn declare_short_lived() {
        IS_SHORT_LIVED.store(true, Ordering::Relaxed);
    }

    fn enter(&self) -> Result<()> {
        setns(&self.file, CloneFlags::CLONE_NEWNET)
            .map_err(|errno| Error::io(format!("entering network namespace {:?}", self.path), &errno.into()))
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

/// Returns the thread to the namespace that it was in.
struct WayBack(Namespace);

impl WayBack {
    /// `None` if the thread could not return, as when its user namespace does not own its network namespace.
    fn open() -> Option<Self> {
        Namespace::current().ok().filter(|home| home.enter().is_ok()).map(Self)
    }
}

impl Drop for WayBack {
    fn drop(&mut self) {
        if let Err(error) = self.0.enter() {
            // Whatever came next would change the pod in place of the node.
            eprintln!("{error}");
            std::process::abort();
        }
    }
}

fn on_own_thread<T: Send>(operation: &str, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work).map_err(|e| Error::io(operation, &e))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
