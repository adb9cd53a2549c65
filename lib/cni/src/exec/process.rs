//! A child process with piped input and output, and a deadline.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{self, Pid};

use crate::json::MAX_INPUT;

const MAX_STDERR: usize = 16 << 10;

/// How long to retry an executable that an installer is still writing in place.
const BUSY_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Ended {
    pub(super) status: ExitStatus,
    pub(super) stdout: Vec<u8>,
    pub(super) stderr: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RunError {
    #[error("it ran for more than {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(super) fn run(
    mut command: Command,
    root: Option<&Path>,
    input: &[u8],
    timeout: Option<Duration>,
) -> Result<Ended, RunError> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Only the caller with the deadline starts a group, so that its kill reaches the plugins that this one runs.
    if timeout.is_some() {
        command.process_group(0);
    }
    confine(&mut command, root)?;
    let mut child = spawn(&mut command)?;
    let deadline = Deadline { start: Instant::now(), timeout };
    let ended = converse(&mut child, input, deadline)
        .and_then(|[stdout, stderr]| Ok(Ended { status: wait(&mut child, deadline)?, stdout, stderr }));
    if ended.is_err() {
        // The child is not reaped yet, so its id cannot have been reused. Either kill may find nothing left.
        if timeout.is_some() {
            let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
        }
        let _ = child.kill();
        child.wait()?;
    }
    ended
}

/// Changes the child's root, and has it die with its caller: an orphaned ADD could finish after the DEL that was meant
/// to undo it.
#[allow(unsafe_code)]
pub fn confine(command: &mut Command, root: Option<&Path>) -> io::Result<()> {
    let root = root.map(|root| CString::new(root.as_os_str().as_encoded_bytes())).transpose()?;
    let caller = unistd::getpid();
    let prepare = move || {
        if let Some(root) = &root {
            unistd::chroot(root.as_c_str())?;
            unistd::chdir(c"/")?;
        }
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() == caller { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

fn spawn(command: &mut Command) -> io::Result<Child> {
    let start = Instant::now();
    loop {
        match command.spawn() {
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy && start.elapsed() < BUSY_PATIENCE => {
                std::thread::sleep(Duration::from_millis(50));
            }
            spawned => return spawned,
        }
    }
}

#[derive(Clone, Copy)]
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
    fn new(pipe: Option<impl Into<OwnedFd>>, limit: usize) -> io::Result<Self> {
        Ok(Self { pipe: pipe.map(nonblocking).transpose()?, kept: Vec::new(), limit })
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

/// Feeds the child and reads it until it closes both outputs.
fn converse(child: &mut Child, mut input: &[u8], deadline: Deadline) -> Result<[Vec<u8>; 2], RunError> {
    let mut stdin = child.stdin.take().map(nonblocking).transpose()?;
    // One byte over the limit lets the parser say that the output is too large.
    let mut outputs =
        [Capture::new(child.stdout.take(), MAX_INPUT + 1)?, Capture::new(child.stderr.take(), MAX_STDERR)?];
    loop {
        match stdin.as_mut().map(|pipe| pipe.write(input)) {
            Some(Ok(count)) if count < input.len() => input = &input[count..],
            Some(Err(error)) if is_transient(&error) => {}
            // All is written, or the child has stopped reading and its exit status will say why.
            _ => stdin = None,
        }
        outputs.iter_mut().try_for_each(Capture::read_some)?;
        let readable = outputs.iter().filter_map(|output| output.pipe.as_ref());
        let mut waits: Vec<_> = readable.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        if waits.is_empty() {
            return Ok(outputs.map(|output| output.kept));
        }
        waits.extend(stdin.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)));
        let patience = deadline.remaining()?.map(|left| left + Duration::from_millis(1));
        match poll(&mut waits, patience.and_then(|left| left.try_into().ok()).unwrap_or(PollTimeout::NONE)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
    }
}

/// A child that has closed its outputs is nearly always exiting, so a short poll is enough.
fn wait(child: &mut Child, deadline: Deadline) -> Result<ExitStatus, RunError> {
    let mut pause = Duration::from_micros(20);
    while deadline.remaining()?.is_some() {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
    Ok(child.wait()?)
}

fn nonblocking(pipe: impl Into<OwnedFd>) -> io::Result<File> {
    let pipe = pipe.into();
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
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        run(command, None, input, Some(timeout))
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
    fn a_hung_child_is_killed_whether_or_not_it_holds_its_outputs() {
        for script in ["sleep 600; true", "exec >&- 2>&-; sleep 600; true"] {
            assert!(matches!(shell(script, b"", Duration::from_millis(100)), Err(RunError::TimedOut(_))), "{script}");
        }
    }
}
