//! A client's connection to a daemon's Unix socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

/// A connection on which connecting, writing and reading all end by one deadline, with [`ErrorKind::TimedOut`].
#[derive(Debug)]
pub struct Connection {
    stream: UnixStream,
    deadline: Instant,
    timeout: Duration,
}

impl Connection {
    /// Connects, and starts the `timeout`. [`UnixStream::connect`] would wait for ever on a daemon whose backlog is full.
    pub fn open(path: &Path, timeout: Duration) -> io::Result<Self> {
        let stream = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?.into();
        let (connection, address) =
            (Self { stream, deadline: Instant::now() + timeout, timeout }, UnixAddr::new(path)?);
        // The kernel applies the send timeout to `connect` too.
        connection
            .within_timeout(UnixStream::set_write_timeout, |stream| Ok(connect(stream.as_raw_fd(), &address)?))?;
        Ok(connection)
    }

    /// Starts a new timeout.
    pub fn restart_timeout(&mut self, timeout: Duration) {
        (self.deadline, self.timeout) = (Instant::now() + timeout, timeout);
    }

    fn within_timeout<T>(
        &self,
        set_timeout: fn(&UnixStream, Option<Duration>) -> io::Result<()>,
        mut operation: impl FnMut(&UnixStream) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let left = self.deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::Error::new(ErrorKind::TimedOut, format!("no reply in {:.0?}", self.timeout)));
            }
            set_timeout(&self.stream, Some(left))?;
            match operation(&self.stream) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                outcome => return outcome,
            }
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.within_timeout(UnixStream::set_read_timeout, |mut stream| stream.read(buffer))
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.within_timeout(UnixStream::set_write_timeout, |mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use nix::sys::socket::{Backlog, listen};

    use super::*;

    const SHORT: Duration = Duration::from_millis(50);

    #[test]
    fn a_full_backlog_and_a_silent_daemon_both_time_out() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        listen(&listener, Backlog::new(0).unwrap()).unwrap();
        let mut queued = Connection::open(&path, Duration::from_secs(60)).unwrap();
        assert_eq!(Connection::open(&path, SHORT).unwrap_err().kind(), ErrorKind::TimedOut);
        queued.restart_timeout(SHORT);
        assert_eq!(queued.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
