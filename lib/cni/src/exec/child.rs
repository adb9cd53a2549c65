//! Starting a child that has its own root and dies with its caller.
//!
//! `posix_spawn` can arrange neither, so the standard library would fork. A fork copies the daemon's page tables and then
//! makes it fault on every page that it writes. [`start`] does what `posix_spawn` and Go do instead: the child borrows
//! the caller's memory until it has run `execve`, while the calling thread is suspended.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc;
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{self, Pid};

/// The child makes a few system calls, with no recursion.
const STACK_SIZE: usize = 32 << 10;

/// Changes the child's root, and has it die with its caller: an orphaned ADD could finish after the DEL that was meant
/// to undo it.
pub fn confine(command: &mut Command, root: Option<&Path>) -> io::Result<()> {
    let confinement = Confinement::new(root)?;
    // SAFETY: between fork and exec the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || Ok(confinement.enter()?)) };
    Ok(())
}

/// Starts a confined child, and gives the caller's ends of its stdin, stdout and stderr.
///
/// Of `command`, only the program's path, the arguments and the added variables count.
pub(super) fn start(command: &Command, root: Option<&Path>, own_group: bool) -> io::Result<(Pid, [OwnedFd; 3])> {
    let pipe = || unistd::pipe2(OFlag::O_CLOEXEC);
    let ((stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr)) = (pipe()?, pipe()?, pipe()?);
    let arguments = std::iter::once(command.get_program()).chain(command.get_args()).map(c_string);
    let (arguments, variables) = (arguments.collect::<io::Result<Vec<_>>>()?, environment(command)?);
    let exec_args = ExecArgs {
        program: &arguments[0],
        arguments: pointers(&arguments),
        variables: pointers(&variables),
        streams: [stdin, stdout, stderr],
        own_group,
        confinement: Confinement::new(root)?,
    };
    let (mut stack, mut failure) = ([0; STACK_SIZE], None);
    let in_child = Box::new(|| {
        failure = exec_args.exec().err();
        127
    });
    // A signal handler that ran in the child would act on the caller's memory.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: `CLONE_VFORK` suspends this thread until the child has left its memory, so the closure, what it borrows
    // and the stack outlive their use. The closure only makes system calls; it neither allocates nor takes a lock.
    let child =
        unsafe { clone(in_child, &mut stack, CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, Some(libc::SIGCHLD)) };
    mask.thread_set_mask()?;
    let child = child?;
    match failure {
        None => Ok((child, [to_stdin, from_stdout, from_stderr])),
        Some(errno) => reap(child, WaitPidFlag::empty()).and(Err(errno.into())),
    }
}

/// The status of a child, once it has ended. nix's `waitpid` would fail on a child that a real-time signal killed.
pub(super) fn reap(child: Pid, flags: WaitPidFlag) -> io::Result<Option<ExitStatus>> {
    let mut status = 0;
    loop {
        // SAFETY: `status` is valid for writing.
        match Errno::result(unsafe { libc::waitpid(child.as_raw(), &raw mut status, flags.bits()) }) {
            Err(Errno::EINTR) => {}
            reaped => return Ok((reaped? != 0).then(|| ExitStatus::from_raw(status))),
        }
    }
}

struct Confinement {
    root: Option<CString>,
    caller: Pid,
}

impl Confinement {
    fn new(root: Option<&Path>) -> io::Result<Self> {
        Ok(Self { root: root.map(|root| c_string(root.as_os_str())).transpose()?, caller: unistd::getpid() })
    }

    fn enter(&self) -> nix::Result<()> {
        if let Some(root) = &self.root {
            unistd::chroot(root.as_c_str())?;
            unistd::chdir(c"/")?;
        }
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() == self.caller { Ok(()) } else { Err(Errno::ESRCH) }
    }
}

/// All that the child needs, made beforehand because it may not allocate.
struct ExecArgs<'a> {
    program: &'a CStr,
    arguments: Vec<*const c_char>,
    variables: Vec<*const c_char>,
    /// None of them is 0, 1 or 2, which Rust opens at start if they are closed.
    streams: [OwnedFd; 3],
    own_group: bool,
    confinement: Confinement,
}

impl ExecArgs<'_> {
    fn exec(&self) -> nix::Result<Infallible> {
        unistd::dup2_stdin(&self.streams[0])?;
        unistd::dup2_stdout(&self.streams[1])?;
        unistd::dup2_stderr(&self.streams[2])?;
        if self.own_group {
            unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        }
        self.confinement.enter()?;
        reset_signal_handlers();
        SigSet::empty().thread_set_mask()?;
        // SAFETY: both lists end with a null pointer, and their other members point to strings that `start` keeps.
        unsafe { libc::execve(self.program.as_ptr(), self.arguments.as_ptr(), self.variables.as_ptr()) };
        Err(Errno::last())
    }
}

/// The child has its own table of handlers. A signal that is ignored stays so, but for SIGPIPE, which Rust ignores.
fn reset_signal_handlers() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: neither action runs any code, and all signals are blocked. A signal that cannot be set is left alone.
        unsafe {
            if libc::signal(signal, libc::SIG_DFL) == libc::SIG_IGN && signal != libc::SIGPIPE {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

fn environment(command: &Command) -> io::Result<Vec<CString>> {
    let entry = |name: &OsStr, value: &OsStr| c_string(&[name, value].join(OsStr::new("=")));
    let inherited = std::env::vars_os().filter(|(name, _)| command.get_envs().all(|(set, _)| set != name));
    let added = command.get_envs().filter_map(|(name, value)| Some(entry(name, value?)));
    inherited.map(|(name, value)| entry(&name, &value)).chain(added).collect()
}

fn c_string(text: &OsStr) -> io::Result<CString> {
    Ok(CString::new(text.as_encoded_bytes())?)
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}
