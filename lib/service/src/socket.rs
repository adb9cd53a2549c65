//! A daemon's Unix socket.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_host::file::{self, FileError};
use braid_host::lock::Lock;
use tokio::net::{UnixListener, UnixSocket, UnixStream};

/// A burst of pods queues here rather than being refused.
const BACKLOG: u32 = 4096;

/// Why a daemon cannot have its socket.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("another daemon is serving {}; stop it first", .0.display())]
    InUse(PathBuf),
    #[error("{} exists and is not a socket; move it away", .0.display())]
    NotASocket(PathBuf),
    #[error(transparent)]
    File(#[from] FileError),
}

/// Listens on `path`, for root alone. A dead daemon's socket is replaced, and a live one's is not.
pub async fn bind(path: &Path) -> Result<UnixListener, BindError> {
    // Without the lock, of two daemons that both find the socket dead, one would remove the other's new one.
    let _starting = Lock::temporary(&path.with_added_extension("lock"), Duration::from_secs(10))?;
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(BindError::NotASocket(path.to_owned()));
        }
        match UnixStream::connect(path).await {
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound) => {
                file::remove(path)?;
            }
            _ => return Err(BindError::InUse(path.to_owned())),
        }
    }
    let listen = || -> io::Result<UnixListener> {
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        // Nobody can connect before `listen`, so the wider mode until here is harmless.
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(BACKLOG)
    };
    Ok(listen().map_err(FileError::during("listen on", path))?)
}

/// The next connection. A failure, which means that descriptors or memory have run out, is logged and waited out.
pub async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => pause_after(&error).await,
        }
    }
}

pub(crate) async fn pause_after(accept_error: &io::Error) {
    tracing::warn!("cannot accept a connection: {accept_error}");
    tokio::time::sleep(Duration::from_millis(100)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_live_socket_is_kept_a_dead_one_replaced_and_a_file_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("run/daemon.sock");
        let live = bind(&path).await.unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(matches!(bind(&path).await, Err(BindError::InUse(_))));
        drop(live);
        bind(&path).await.unwrap();

        let file = dir.path().join("file");
        fs::write(&file, "data").unwrap();
        assert!(matches!(bind(&file).await, Err(BindError::NotASocket(_))));
        assert_eq!(fs::read(&file).unwrap(), b"data");
    }
}
