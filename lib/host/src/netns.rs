//! Running code inside a network namespace.

use std::fs::File;
use std::io;

use nix::sched::{CloneFlags, setns};

/// The calling thread's network namespace.
pub const CURRENT: &str = "/proc/thread-self/ns/net";

/// Runs `work` inside `namespace` and waits for it. Sockets that it opens stay there, and `/proc/sys/net` shows that
/// namespace's settings.
///
/// The caller's own thread goes there and back, since a new thread waits for a processor on a busy node. If it could
/// not come back, as when its user namespace does not own its network namespace, the work gets a thread of its own.
pub fn run_in<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let enter_and_work = || enter(namespace).map(|()| work());
    match WayBack::open() {
        Some(_way_back) => enter_and_work(),
        None => on_own_thread(enter_and_work),
    }
}

/// Runs `work` on a thread that ends with it, and so may be left in any namespace.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}

/// Returns the thread to the namespace that it was in.
struct WayBack(File);

impl WayBack {
    fn open() -> Option<Self> {
        File::open(CURRENT).ok().filter(|home| enter(home).is_ok()).map(Self)
    }
}

impl Drop for WayBack {
    fn drop(&mut self) {
        if let Err(error) = enter(&self.0) {
            // Whatever came next would change the pod in place of the node.
            eprintln!("cannot return to the node's network namespace: {error}");
            std::process::abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn current() -> u64 {
        std::fs::metadata(CURRENT).unwrap().ino()
    }

    #[test]
    fn the_thread_comes_back_after_its_work_and_after_a_panic() {
        let pod = on_own_thread(|| nix::sched::unshare(CloneFlags::CLONE_NEWNET).map(|()| File::open(CURRENT))?);
        let (pod, home) = (pod.unwrap(), current());
        assert_eq!(run_in(&pod, current).unwrap(), pod.metadata().unwrap().ino());
        assert_eq!(current(), home);
        assert!(std::panic::catch_unwind(|| run_in(&pod, || std::panic::resume_unwind(Box::new(())))).is_err());
        assert_eq!(current(), home);
    }

    #[test]
    fn no_work_is_done_if_the_namespace_cannot_be_entered() {
        let mut is_done = false;
        assert!(run_in(&File::open("/dev/null").unwrap(), || is_done = true).is_err());
        assert!(!is_done);
    }
}
