//! Noticing that a pod has gone. The runtime removes its namespace's name, and needs no API server for that.

use std::path::Path;
use std::sync::Arc;

use braid_host::root::HostRoot;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::sync::Notify;

/// Where containerd and CRI-O name them. On most hosts the two are one.
const DIRECTORIES: [&str; 2] = ["/run/netns", "/var/run/netns"];

/// It only hastens the periodic sweep, so a directory or a watch that cannot be had is no error.
pub(super) struct Departures {
    inotify: Option<Arc<Inotify>>,
    gone: Arc<Notify>,
}

impl Departures {
    pub(super) fn start() -> Self {
        let (inotify, gone) = (Inotify::init(InitFlags::IN_CLOEXEC).ok().map(Arc::new), Arc::new(Notify::new()));
        if let Some((inotify, gone)) = inotify.clone().zip(Some(Arc::clone(&gone))) {
            let _ = std::thread::Builder::new().spawn(move || {
                while matches!(inotify.read_events(), Ok(_) | Err(Errno::EINTR)) {
                    gone.notify_one();
                }
            });
        }
        Self { inotify, gone }
    }

    /// Watches the directories that exist by now.
    pub(super) fn watch(&self, host: &HostRoot) {
        let Some(inotify) = &self.inotify else { return };
        for directory in DIRECTORIES {
            let _ = inotify.add_watch(&host.locate(Path::new(directory)), AddWatchFlags::IN_DELETE);
        }
    }

    /// Ends when a name has been removed since the last call ended.
    pub(super) async fn next(&self) {
        self.gone.notified().await;
    }
}
