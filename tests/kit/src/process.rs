//! Running commands, and waiting for what they bring about.

use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

/// Long enough for a busy machine. A test that passes does not wait for it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `check` gives a value, and fails the test if it never does.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "timed out waiting for {what}");
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}

/// Polls until `check` holds, and fails the test if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// Runs a command to its end with `input` on stdin. Gives its stdout, or on failure all that it wrote.
pub fn try_run(command: &mut Command, input: &str) -> Result<String, String> {
    let output = feed(command, input.as_bytes()).wait_with_output().expect("the command ends");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(stdout) } else { Err(format!("{}: {stdout}{stderr}", output.status)) }
}

/// Starts a command with its outputs piped, and gives it `input`.
pub(crate) fn feed(command: &mut Command, input: &[u8]) -> Child {
    let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = started.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    // A command may end without reading its input; its status says the rest.
    let _ = child.stdin.take().expect("stdin is piped").write_all(input);
    child
}

/// A process in the background. It is killed when this is dropped, and its log is shown if the test is failing.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    /// Starts a command. One made by [`crate::Host::command`] also dies if the test's process does.
    pub fn start(mut command: Command) -> Self {
        let log = NamedTempFile::with_prefix("braid-log-").expect("a log file");
        let output = || log.as_file().try_clone().expect("a copy of the descriptor");
        command.stdin(Stdio::null()).stdout(output()).stderr(output());
        Self { child: spawn_detached_from_thread(command), log }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has written to stdout and stderr.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).expect("the log")).into_owned()
    }

    /// Waits for a line of its log that holds `text`, and returns the line.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || {
            self.log().lines().find(|line| line.contains(text)).map(Into::into)
        })
    }

    /// Its exit status, if it has ended.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the child's status")
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process to end", || self.exited())
    }

    /// Sends a signal, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.exited().is_none() {
            kill(Pid::from_raw(self.id().cast_signed()), signal).expect("the signal is sent");
        }
    }

    /// Sends SIGTERM, and waits.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// Sends SIGKILL, and waits.
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.child.wait().expect("the child ends");
    }

    /// Resident memory now, in MiB.
    pub fn resident_mib(&self) -> f64 {
        self.memory("VmRSS:")
    }

    /// The part of its resident memory that is its own, and not the executable's pages in the kernel's cache, in MiB.
    pub fn anonymous_mib(&self) -> f64 {
        self.memory("RssAnon:")
    }

    /// The most resident memory that it has had, in MiB.
    pub fn peak_mib(&self) -> f64 {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).expect("the process is running");
        let kib =
            status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<f64>().ok());
        kib.expect("the process is running") / 1024.0
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(40).collect();
            eprintln!("--- the log of process {} ends:", self.id());
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}

/// The kernel's parent-death signal fires when the spawning thread ends, and a fixture may outlive the test that made
/// it. So daemons are spawned by a thread that lasts as long as the process.
fn spawn_detached_from_thread(command: Command) -> Child {
    type Job = (Command, Sender<Result<Child, String>>);
    static SPAWNER: OnceLock<Sender<Job>> = OnceLock::new();
    let spawner = SPAWNER.get_or_init(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            for (mut command, reply) in jobs {
                let _ = reply.send(command.spawn().map_err(|error| format!("cannot start {command:?}: {error}")));
            }
        });
        sender
    });
    let (reply, answer) = mpsc::channel();
    spawner.send((command, reply)).expect("the spawner runs");
    answer.recv().expect("the spawner answers").unwrap_or_else(|error| panic!("{error}"))
}
