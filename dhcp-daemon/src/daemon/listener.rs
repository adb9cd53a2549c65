//! The daemon's socket: its own, or one inherited through systemd's socket activation.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_service::socket::{self, BindError};
use socket2::SockRef;
use tokio::net::{UnixListener, UnixStream};

#[derive(Debug, thiserror::Error)]
pub(super) enum ListenerError {
    #[error("socket activation passed {0} descriptors; the socket unit must have one ListenStream")]
    TooMany(u32),
    #[error("socket activation did not pass a listening Unix socket: {0}")]
    Inherited(#[from] io::Error),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("{} was removed or replaced, so no plugin can reach this daemon; start it again", .0.display())]
    Replaced(PathBuf),
}

/// The socket that systemd passed, if any. Call it before opening any file.
pub(super) fn inherited() -> Result<Option<std::os::unix::net::UnixListener>, ListenerError> {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    match number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(std::process::id())) {
        None | Some(0) => Ok(None),
        Some(1) => {
            let descriptor = crate::sys::inherited_descriptor()?;
            let socket = SockRef::from(&descriptor);
            if !socket.is_listener()? || !socket.local_addr()?.is_unix() {
                return Err(io::Error::from(io::ErrorKind::InvalidInput).into());
            }
            socket.set_nonblocking(true)?;
            Ok(Some(descriptor.into()))
        }
        Some(count) => Err(ListenerError::TooMany(count)),
    }
}

pub(super) struct Listener {
    socket: UnixListener,
    /// The file that this process made, and its inode.
    own: Option<(PathBuf, Option<u64>)>,
}

impl Listener {
    pub(super) async fn open(
        inherited: Option<std::os::unix::net::UnixListener>,
        path: &Path,
    ) -> Result<Self, ListenerError> {
        Ok(match inherited {
            Some(socket) => Self { socket: UnixListener::from_std(socket)?, own: None },
            None => Self { socket: socket::bind(path).await?, own: Some((path.to_owned(), inode(path))) },
        })
    }

    pub(super) async fn accept(&self) -> UnixStream {
        socket::accept(&self.socket).await
    }

    /// Ends when the socket's file is no longer ours, as after the init container of upstream's DaemonSet has run.
    pub(super) async fn replaced(&self) -> ListenerError {
        let Some((path, own)) = &self.own else { return std::future::pending().await };
        while inode(path) == *own {
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        ListenerError::Replaced(path.clone())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, _)) = self.own.as_ref().filter(|(path, own)| inode(path) == *own) {
            // The next daemon clears a socket that is left.
            let _ = std::fs::remove_file(path);
        }
    }
}

fn inode(path: &Path) -> Option<u64> {
    std::fs::metadata(path).ok().map(|metadata| metadata.ino())
}
