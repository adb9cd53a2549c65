//! The sweep in thin mode, which has no daemon that may run plugins. A call that fails, or that finds a sandbox gone,
//! leaves a process behind for as long as there is something to remove.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use braid_cni::{Call, Result, Verb};
use braid_host::program::OWN_EXECUTABLE;
use braid_host::root::HostRoot;

use crate::deadline::Deadline;
use crate::engine::{Engine, sweep};
use crate::search_paths::SearchPaths;

/// The name under which the executable sweeps.
pub(crate) const NAME: &str = "multus-sweep";

/// The runtime removes a failed sandbox's namespace only after its DEL, which may hang until it is killed.
const WAIT_FOR_RUNTIME: Duration = Duration::from_secs(180);
/// What is left after this waits for the next call.
const MAX_LIFETIME: Duration = Duration::from_secs(3600);

/// Starts a sweep if `call` shows the need for one.
pub(crate) fn start_if_needed(engine: &Engine<'_>, call: &Call, failed: bool) {
    let is_needed = match call.verb {
        Verb::Add | Verb::Del if failed && engine.store().has_record(&call.container_id) => true,
        Verb::Add => engine.gone_sandboxes().is_ok_and(|gone| !gone.is_empty()),
        _ => false,
    };
    if let Some(Err(error)) = is_needed.then(|| start(call)) {
        tracing::error!("cannot start {NAME}: {error}");
    }
}

/// The child gets the same call. It has none of our outputs, which the runtime reads to their end.
fn start(call: &Call) -> io::Result<()> {
    let mut command = Command::new(OWN_EXECUTABLE);
    command.arg0(NAME).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn()?.stdin.map_or(Ok(()), |mut stdin| stdin.write_all(&call.stdin))
}

pub(crate) fn main() -> ExitCode {
    let outcome = Call::from_process().and_then(|call| run(&call));
    outcome.inspect_err(|error| tracing::error!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(call: &Call) -> Result<()> {
    let (settings, host) = (crate::plugin::prepare(call, false)?, HostRoot::default());
    let paths = SearchPaths::inherited(call);
    let engine = || Engine::new(&settings, &host, None, &paths, Deadline::of(Verb::Del, &settings));
    // One process sweeps, and at most one more waits, in case the first is about to end. No container id starts with "_".
    let Ok(next) = engine().store().lock("_next-sweep", Duration::ZERO) else { return Ok(()) };
    let _sweeping = engine().store().lock("_sweep", MAX_LIFETIME)?;
    drop(next);
    let (mut sweeper, start) = (sweep::Sweeper::default(), Instant::now());
    while start.elapsed() < MAX_LIFETIME {
        let left = sweeper.sweep(engine)?;
        if left == 0 && (start.elapsed() > WAIT_FOR_RUNTIME || engine().store().sandboxes()?.is_empty()) {
            break;
        }
        std::thread::sleep(sweep::INTERVAL);
    }
    Ok(())
}
