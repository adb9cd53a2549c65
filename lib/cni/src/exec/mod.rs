//! Finding and running one plugin executable.

mod child;
mod process;

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use braid_host::root::HostRoot;

pub use self::child::confine;
pub(crate) use self::process::BUSY_RETRY_TIMEOUT;
use self::process::Running;
pub use self::process::{Ended, RunError, run as run_program};
use crate::{CniResult, Code, Error, Result, Verb, Version, deadline, json, quote};

/// The plugins that are known to do nothing until they have read their config, whether they are Braid's or upstream's.
const WAIT_FOR_CONFIG: [&str; 21] = [
    "bandwidth",
    "bond",
    "bridge",
    "dhcp",
    "dummy",
    "firewall",
    "flannel",
    "host-device",
    "host-local",
    "ipvlan",
    "loopback",
    "macvlan",
    "portmap",
    "ptp",
    "sbr",
    "static",
    "tap",
    "tuning",
    "vlan",
    "vrf",
    "whereabouts",
];

/// Whether the plugin may be started before its turn, so that it has loaded by then.
pub fn waits_for_config(kind: &str) -> bool {
    WAIT_FOR_CONFIG.contains(&kind)
}

/// Where plugins are, and how they run.
#[derive(Debug, Clone, Default)]
pub struct Executor {
    /// The directories to search, as the plugin sees them. They become its `CNI_PATH`.
    pub path: Vec<PathBuf>,
    /// A root directory for the plugin, in which it is also looked up.
    pub chroot: Option<PathBuf>,
    /// How long one plugin may run before it and its children are killed. It is told a [`deadline`] before that.
    pub timeout: Option<Duration>,
    /// When any plugin is killed, if that comes before its timeout.
    pub deadline: Option<Instant>,
    /// Variables to add to this process's own.
    pub environment: Vec<(OsString, OsString)>,
}

/// What a plugin is told in its environment.
#[derive(Debug, Clone, Copy)]
pub struct Invocation<'a> {
    pub verb: Verb,
    pub container_id: &'a str,
    pub netns: &'a str,
    pub ifname: &'a str,
    pub args: &'a str,
}

/// What a plugin that succeeded wrote.
#[derive(Debug)]
pub struct Output {
    pub stdout: Vec<u8>,
    /// The start of its log.
    pub stderr: String,
}

impl Executor {
    /// Runs plugins from `path`, in this process's root and with no time limit.
    pub fn new(path: Vec<PathBuf>) -> Self {
        Self { path, ..Self::default() }
    }

    /// The executable for the plugin type `kind`, as the plugin's root sees it.
    pub fn find(&self, kind: &str) -> Result<PathBuf> {
        if kind.is_empty() || kind.contains(['/', '\0']) {
            return Err(Error::config(format!("plugin type {} is invalid: it must be a file name", quote(kind))));
        }
        let is_executable = |candidate: &PathBuf| {
            let local_path =
                self.chroot.as_ref().map_or_else(|| candidate.clone(), |at| HostRoot::at(at).locate(candidate));
            std::fs::metadata(local_path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        self.path.iter().map(|dir| dir.join(kind)).find(is_executable).ok_or_else(|| {
            let (kind, path) = (quote(kind), self.joined_path());
            Error::config(format!("plugin {kind} is not installed in {}; check \"type\" or install it", path.display()))
        })
    }

    /// Runs a plugin. Its own error object is passed on as it is.
    pub fn run(&self, kind: &str, invocation: &Invocation<'_>, config: &[u8]) -> Result<Output> {
        self.start(kind, invocation, BUSY_RETRY_TIMEOUT)?.finish(config, || {})
    }

    /// Starts a plugin, and holds its config back. A file that is open for writing is tried for `retry_busy_for`.
    pub(crate) fn start(&self, kind: &str, invocation: &Invocation<'_>, retry_busy_for: Duration) -> Result<Started> {
        let mut command = Command::new(self.find(kind)?);
        command.envs(self.environment.iter().cloned()).env("CNI_PATH", self.joined_path()).envs([
            ("CNI_COMMAND", invocation.verb.as_str()),
            ("CNI_CONTAINERID", invocation.container_id),
            ("CNI_NETNS", invocation.netns),
            ("CNI_IFNAME", invocation.ifname),
            ("CNI_ARGS", invocation.args),
        ]);
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = self.timeout.into_iter().chain(time_left).min();
        command.envs(timeout.and_then(deadline::for_timeout).map(|value| (deadline::VARIABLE, value)));
        let kind = quote(kind);
        if timeout.is_some_and(|timeout| timeout.is_zero()) {
            let message = format!("the call's time ran out before plugin {kind} could start {}", invocation.verb);
            return Err(Error::new(Code::TRY_AGAIN, message));
        }
        let running = Running::start(&command, self.chroot.as_deref(), timeout, retry_busy_for);
        Ok(Started { running: running.map_err(|error| cannot_run(&kind, &error))?, kind, verb: invocation.verb })
    }

    fn joined_path(&self) -> OsString {
        self.path.iter().map(|dir| dir.as_os_str()).collect::<Vec<_>>().join(":".as_ref())
    }
}

/// A plugin that waits for its config. Dropping it kills it.
#[derive(Debug)]
pub(crate) struct Started {
    running: Running,
    /// Quoted, for messages.
    kind: String,
    verb: Verb,
}

impl Started {
    /// How much of its timeout the plugin has spent.
    pub(crate) fn age(&self) -> Duration {
        self.running.age()
    }

    /// Gives the plugin its config, calls `meanwhile`, and waits for the plugin's answer.
    pub(crate) fn finish(self, config: &[u8], meanwhile: impl FnOnce()) -> Result<Output> {
        let Self { running, kind, verb } = self;
        let ended = running.finish(config, meanwhile).map_err(|error| match error {
            RunError::TimedOut(limit) => {
                Error::new(Code::TRY_AGAIN, format!("plugin {kind} did not finish {verb} in {limit:.0?}"))
            }
            RunError::Io(error) => cannot_run(&kind, &error),
        })?;
        let stderr = String::from_utf8_lossy(&ended.stderr).into_owned();
        if ended.status.success() {
            return Ok(Output { stdout: ended.stdout, stderr });
        }
        Err(error_object(&ended.stdout).unwrap_or_else(|| {
            let stdout = String::from_utf8_lossy(&ended.stdout);
            let said = stderr.lines().chain(stdout.lines()).find(|line| !line.trim().is_empty());
            Error::other(format!("plugin {kind} failed ({}): {}", ended.status, said.unwrap_or("it gave no reason")))
        }))
    }
}

fn cannot_run(kind: &str, error: &std::io::Error) -> Error {
    Error::new(Code::IO, format!("cannot run plugin {kind}: {error}"))
}

fn error_object(stdout: &[u8]) -> Option<Error> {
    #[derive(serde::Deserialize)]
    struct ErrorObject {
        code: Option<Code>,
        msg: String,
        details: Option<String>,
    }
    let ErrorObject { code, msg, details } = json::decode(&json::parse(stdout, "the error").ok()?).ok()?;
    Some(Error { code: code.unwrap_or(Code::OTHER), msg, details: details.unwrap_or_default() })
}

/// Reads what the plugin `kind` printed for an ADD.
pub(crate) fn parse_result(kind: &str, stdout: &[u8], version: Version) -> Result<CniResult> {
    let what = format!("the result of plugin {}", quote(kind));
    CniResult::from_json(&json::parse(stdout, &what)?, version, "").map_err(|error| error.within(what))
}
