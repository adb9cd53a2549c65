//! A child process with piped input and output, and a deadline.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::WaitPidFlag;
use nix::unistd::Pid;

use super::child;
use crate::json::MAX_INPUT;

const MAX_STDERR: usize = 16 << 10;

/// How long to retry an executable that an installer is still writing in place.
pub(crate) const BUSY_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// How a child ended, and the start of what it wrote.
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Why a child did not come to its own end.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("it ran for more than {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Runs a child that dies with its caller, and is killed with its own children after `timeout`.
pub fn run(command: &Command, root: Option<&Path>, input: &[u8], timeout: Option<Duration>) -> Result<Ended, RunError> {
    Running::start(command, root, timeout, BUSY_RETRY_TIMEOUT)?.finish(input, || {})
}

/// A child that has not had its input yet. Dropping it kills it.
#[derive(Debug)]
pub(super) struct Running {
    // First, so that the child is killed before it sees the end of its input.
    child: KillOnDrop,
    pipes: [OwnedFd; 3],
    deadline: Deadline,
}

impl Running {
    pub(super) fn start(
        command: &Command,
        root: Option<&Path>,
        timeout: Option<Duration>,
        retry_busy_for: Duration,
    ) -> io::Result<Self> {
        // Only the caller with the deadline starts a group, so that its kill reaches the plugins that this one runs.
        let own_group = timeout.is_some();
        let (id, pipes) = spawn(command, root, own_group, retry_busy_for)?;
        Ok(Self { child: KillOnDrop { id, own_group }, pipes, deadline: Deadline { start: Instant::now(), timeout } })
    }

    /// The time since the child started.
    pub(super) fn age(&self) -> Duration {
        self.deadline.start.elapsed()
    }

    /// Gives the child its input, calls `meanwhile`, and waits for the child's end.
    pub(super) fn finish(self, input: &[u8], meanwhile: impl FnOnce()) -> Result<Ended, RunError> {
        let [stdout, stderr] = communicate(self.pipes, input, self.deadline, meanwhile)?;
        let status = wait(self.child.id, self.deadline)?;
        std::mem::forget(self.child);
        Ok(Ended { status, stdout, stderr })
    }
}

/// A child that is not reaped yet, so that its id cannot have been reused.
#[derive(Debug)]
struct KillOnDrop {
    id: Pid,
    own_group: bool,
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let child = self.id;
        // Either kill may find nothing left.
        if self.own_group {
            let _ = killpg(child, Signal::SIGKILL);
        }
        let _ = kill(child, Signal::SIGKILL);
        // A process that is stuck in the kernel dies only when its system call returns. With no thread, a zombie stays.
        if wait(child, Deadline { start: Instant::now(), timeout: Some(KILL_TIMEOUT) }).is_err() {
            let _ = std::thread::Builder::new().spawn(move || child::reap(child, WaitPidFlag::empty()));
        }
    }
}

fn spawn(
    command: &Command,
    root: Option<&Path>,
    own_group: bool,
    retry_busy_for: Duration,
) -> io::Result<(Pid, [OwnedFd; 3])> {
    let start = Instant::now();
    loop {
        match child::start(command, root, own_group) {
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy && start.elapsed() < retry_busy_for => {
                std::thread::sleep(Duration::from_millis(50));
            }
            spawned => return spawned,
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Deadline {
    start: Instant,
    timeout: Option<Duration>,
}

impl Deadline {
    /// The time left, or `None` if there is no limit.
    fn remaining(self) -> Result<Option<Duration>, RunError> {
        self.timeout.map(|limit| limit.checked_sub(self.start.elapsed()).ok_or(RunError::TimedOut(limit))).transpose()
    }
}

/// One of the child's outputs. What passes the limit is read and dropped, so that the child never blocks.
struct Capture {
    pipe: Option<File>,
    kept: Vec<u8>,
    limit: usize,
}

impl Capture {
    fn new(pipe: OwnedFd, limit: usize) -> io::Result<Self> {
        Ok(Self { pipe: Some(nonblocking(pipe)?), kept: Vec::new(), limit })
    }

    fn read_some(&mut self) -> io::Result<()> {
        let mut buffer = [0; 8192];
        match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(0)) => self.pipe = None,
            Some(Ok(count)) => self.kept.extend_from_slice(&buffer[..count.min(self.limit - self.kept.len())]),
            Some(Err(error)) if !is_transient(&error) => return Err(error),
            _ => {}
        }
        Ok(())
    }
}

/// What the child has not been given yet. The pipe is closed once that is nothing.
struct Feed<'a> {
    pipe: Option<File>,
    rest: &'a [u8],
}

impl Feed<'_> {
    fn write_some(&mut self) {
        match self.pipe.as_mut().map(|pipe| pipe.write(self.rest)) {
            Some(Ok(count)) if count < self.rest.len() => self.rest = &self.rest[count..],
            Some(Err(error)) if is_transient(&error) => {}
            // All is written, or the child has stopped reading and its exit status will say why.
            _ => self.pipe = None,
        }
    }
}

/// Feeds the child and reads it until it closes both outputs.
fn communicate(
    pipes: [OwnedFd; 3],
    input: &[u8],
    deadline: Deadline,
    meanwhile: impl FnOnce(),
) -> Result<[Vec<u8>; 2], RunError> {
    let [stdin, stdout, stderr] = pipes;
    let mut stdin = Feed { pipe: Some(nonblocking(stdin)?), rest: input };
    stdin.write_some();
    meanwhile();
    // One byte over the limit lets the parser say that the output is too large.
    let mut outputs = [Capture::new(stdout, MAX_INPUT + 1)?, Capture::new(stderr, MAX_STDERR)?];
    loop {
        stdin.write_some();
        outputs.iter_mut().try_for_each(Capture::read_some)?;
        let readable = outputs.iter().filter_map(|output| output.pipe.as_ref());
        let mut waits: Vec<_> = readable.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        if waits.is_empty() {
            return Ok(outputs.map(|output| output.kept));
        }
        waits.extend(stdin.pipe.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)));
        let poll_timeout = deadline.remaining()?.map(|left| left + Duration::from_millis(1));
        match poll(&mut waits, poll_timeout.and_then(|left| left.try_into().ok()).unwrap_or(PollTimeout::NONE)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
    }
}

/// A child that has closed its outputs is nearly always exiting, so a short poll is enough.
fn wait(child: Pid, deadline: Deadline) -> Result<ExitStatus, RunError> {
    let mut pause = Duration::from_micros(20);
    loop {
        let flags = if deadline.remaining()?.is_some() { WaitPidFlag::WNOHANG } else { WaitPidFlag::empty() };
        if let Some(status) = child::reap(child, flags)? {
            return Ok(status);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}

fn nonblocking(pipe: OwnedFd) -> io::Result<File> {
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(pipe.into())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, input: &[u8], timeout: Duration) -> Result<Ended, RunError> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]);
        run(&command, None, input, Some(timeout))
    }

    #[test]
    fn input_and_output_larger_than_a_pipe_do_not_deadlock() {
        let input = vec![b'x'; 1 << 20];
        let ended = shell("tee /dev/stderr", &input, Duration::from_secs(60)).unwrap();
        assert_eq!((ended.stdout.len(), ended.stderr.len()), (input.len(), MAX_STDERR));
    }

    #[test]
    fn a_child_that_ignores_its_input_still_gives_its_status() {
        assert_eq!(shell("exit 3", &vec![0; 1 << 20], Duration::from_secs(60)).unwrap().status.code(), Some(3));
    }

    #[test]
    fn a_child_starts_with_no_signal_blocked_and_does_not_ignore_sigpipe() {
        let mut command = Command::new("/bin/cat");
        let status = String::from_utf8(run(command.arg("/proc/self/status"), None, b"", None).unwrap().stdout).unwrap();
        let mask = |name| u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name)).unwrap(), 16);
        assert_eq!(mask("SigBlk:\t"), Ok(0));
        assert_eq!(mask("SigIgn:\t").unwrap() & (1 << (Signal::SIGPIPE as u8 - 1)), 0);
    }

    #[test]
    fn a_variable_replaces_the_inherited_one_and_the_rest_are_inherited() {
        let mut command = Command::new("/usr/bin/env");
        command.env("PATH", "/elsewhere");
        let listed = String::from_utf8(run(&command, None, b"", None).unwrap().stdout).unwrap();
        assert_eq!(listed.lines().filter(|line| line.starts_with("PATH=")).collect::<Vec<_>>(), ["PATH=/elsewhere"]);
        let (name, value) = std::env::vars().find(|(name, _)| name != "PATH").unwrap();
        assert!(listed.contains(&format!("{name}={value}\n")), "{name}");
    }

    #[test]
    fn a_child_that_cannot_start_gives_the_cause() {
        let cause = |command: &Command, root: Option<&str>| match run(command, root.map(Path::new), b"", None) {
            Err(RunError::Io(error)) => error.kind(),
            _ => unreachable!("it started"),
        };
        assert_eq!(cause(&Command::new("/no/such/plugin"), None), ErrorKind::NotFound);
        assert_eq!(cause(&Command::new("/dev/null"), None), ErrorKind::PermissionDenied);
        assert_eq!(cause(&Command::new("/bin/sh"), Some("/dev/null")), ErrorKind::NotADirectory);
        assert_eq!(cause(Command::new("/bin/sh").env("CNI_ARGS", "a\0b"), None), ErrorKind::InvalidInput);
    }

    #[test]
    fn a_child_dies_with_the_thread_that_started_it() {
        let mut command = Command::new("/bin/sleep");
        command.arg("600");
        let (child, _pipes) =
            std::thread::spawn(move || spawn(&command, None, false, Duration::ZERO)).join().unwrap().unwrap();
        let status = wait(child, Deadline { start: Instant::now(), timeout: Some(Duration::from_secs(60)) }).unwrap();
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(Signal::SIGKILL as i32));
    }

    #[test]
    fn a_child_that_is_dropped_before_its_input_ends_without_reading_any() {
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"read line; : >"$0""#]).arg(dir.path().join("went on"));
        let running = Running::start(&command, None, None, Duration::ZERO).unwrap();
        let id = running.child.id;
        drop(running);
        assert_eq!(kill(id, None), Err(Errno::ESRCH));
        assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
        Running::start(&command, None, None, Duration::ZERO).unwrap().finish(b"", || {}).unwrap();
        assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 1);
    }

    #[test]
    fn a_hung_child_is_killed_whether_or_not_it_holds_its_outputs() {
        for script in ["sleep 600; true", "exec >&- 2>&-; sleep 600; true"] {
            assert!(matches!(shell(script, b"", Duration::from_millis(100)), Err(RunError::TimedOut(_))), "{script}");
        }
    }
}
