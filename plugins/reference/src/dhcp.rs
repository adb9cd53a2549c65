//! `dhcp`, as its launcher runs it. The daemon needs TLS for its events, and so is in the larger executable.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use braid_host::install::daemon_of;

pub(crate) const NAME: &str = "dhcp";

pub(crate) fn run() -> ExitCode {
    braid_dhcp::run(become_daemon)
}

/// Returns only if it fails.
fn become_daemon() -> ExitCode {
    let mut arguments = std::env::args_os();
    let own = arguments.next().unwrap_or_default();
    let daemon = daemon_of(&own);
    let error = Command::new(&daemon).arg0(own).args(arguments).exec();
    crate::print_to_stderr(format_args!("cannot run {}: {error}; install the plugins again", daemon.display()));
    ExitCode::FAILURE
}
