//! `dhcp daemon`: flags, start and stop.

mod adopt;
mod conflict;
mod declines;
mod events;
mod lease_task;
mod leases;
mod listener;
mod metrics;
mod server;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use braid_host::file::{self, FileError};
use braid_host::root::HostRoot;
use braid_netconf::dhcp::DEFAULT_SOCKET;
use braid_service::{flags, log, monitor, socket};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::client::Timing;
use crate::store::Store;
use events::EventRecorder;
use leases::{Leases, Settings};
use listener::Listener;
use metrics::Metrics;

/// Upstream's daemon may have stopped in the middle of an ADD, whose result reaches the cache only afterwards.
const SECOND_ADOPTION_DELAY: Duration = Duration::from_secs(30);

/// Obtains and renews DHCP leases for the dhcp CNI plugin
#[derive(Debug, clap::Parser)]
#[command(name = "dhcp (Braid)", bin_name = "dhcp daemon", version)]
struct Options {
    /// Where to listen; leases are kept in a directory beside it [default: /run/cni/dhcp.sock]
    #[arg(long, value_name = "PATH", default_value = "", hide_default_value = true)]
    socketpath: String,
    /// Where the host's root is mounted, for the socket, network namespaces and -cnidir
    #[arg(long, value_name = "DIR", default_value = "", hide_default_value = true)]
    hostprefix: String,
    /// An absolute path to write the process id to
    #[arg(long, value_name = "PATH", default_value = "", hide_default_value = true)]
    pidfile: String,
    /// How long an answer to one message is expected
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = interval)]
    timeout: Duration,
    /// The longest pause between two messages
    #[arg(long, value_name = "DURATION", default_value = "62s", value_parser = interval)]
    resendmax: Duration,
    /// How long an ADD may try to get a lease
    #[arg(long, value_name = "DURATION", default_value = "208s", value_parser = interval)]
    resendtimeout: Duration,
    /// Ask servers to broadcast their replies (always done on ipvlan)
    #[arg(long)]
    broadcast: bool,
    /// Adopt the leases found in the CNI result caches DIR/results and DIR/*/results
    #[arg(long, value_name = "DIR", default_value = "/var/lib/cni")]
    cnidir: PathBuf,
    /// Credentials for events on pods whose leases are in danger [default: the pod's service account, if any]
    #[arg(long, value_name = "PATH")]
    kubeconfig: Option<PathBuf>,
    /// Serve /healthz, /readyz and /metrics on HOST:PORT or :PORT
    #[arg(long, value_name = "ADDRESS")]
    metrics_address: Option<String>,
    #[command(flatten)]
    log: log::Flags,
}

/// Without a floor, a flag could make every lease flood its network.
fn interval(text: &str) -> Result<Duration, String> {
    flags::duration(text).map(|duration| duration.max(Duration::from_millis(100)))
}

#[derive(Debug, thiserror::Error)]
enum DaemonError {
    #[error("-pidfile {0:?} is not an absolute path")]
    RelativePidfile(String),
    #[error(transparent)]
    Socket(#[from] socket::BindError),
    #[error(transparent)]
    Listener(#[from] listener::ListenerError),
    #[error(transparent)]
    Port(#[from] monitor::ListenError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{0} while starting")]
    Io(#[from] io::Error),
}

/// Runs the daemon with the arguments after `daemon`, until SIGTERM or SIGINT.
pub fn run_daemon() -> ExitCode {
    let flags: Options =
        flags::parse_from(braid_host::program::arguments().skip(1)).unwrap_or_else(|error| error.exit());
    // `pgrep -x dhcp` should find it, though on a node its file has another name.
    let _ = nix::sys::prctl::set_name(c"dhcp");
    log::init(&(&flags.log).into());
    log::announce("dhcp");
    match start(&flags) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn start(flags: &Options) -> Result<(), DaemonError> {
    if !flags.pidfile.is_empty() && Path::new(&flags.pidfile).is_relative() {
        return Err(DaemonError::RelativePidfile(flags.pidfile.clone()));
    }
    let inherited = listener::inherited()?;
    // In an outage every lease has a socket open, and systemd's soft limit is 1,024.
    if let Err(error) =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, max)| setrlimit(Resource::RLIMIT_NOFILE, max, max))
    {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    // One thread runs every lease. The others exist only while there is a namespace to enter or a socket to close.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(32)
        .thread_keep_alive(Duration::from_secs(1))
        .build()?;
    let outcome = runtime.block_on(serve(flags, inherited));
    runtime.shutdown_background();
    outcome
}

async fn serve(flags: &Options, inherited: Option<std::os::unix::net::UnixListener>) -> Result<(), DaemonError> {
    let termination = braid_service::termination()?;
    let host = HostRoot::at(std::path::absolute(if flags.hostprefix.is_empty() { "/" } else { &flags.hostprefix })?);
    // The plugin looks for the records beside the socket that it dials, so an inherited socket's own name wins.
    let inherited_name =
        inherited.as_ref().and_then(|listener| Some(listener.local_addr().ok()?.as_pathname()?.into()));
    let name: PathBuf = match (inherited_name, flags.socketpath.as_str()) {
        (Some(name), _) => name,
        (None, "") => DEFAULT_SOCKET.into(),
        (None, path) => std::path::absolute(path)?,
    };
    let path = host.locate(&name);
    let store = Store::beside(&path);
    let _only_daemon = store.lock().map_err(|error| match error.kind() {
        ErrorKind::TimedOut => socket::BindError::InUse(path.clone()),
        _ => error.into(),
    })?;
    let listener = Listener::open(inherited, &path).await?;

    let mut registry = braid_service::metrics::registry("dhcp");
    let metrics = Metrics::register(&mut registry);
    let ready = Arc::new(AtomicBool::new(false));
    if let Some(address) = &flags.metrics_address {
        let ready = Arc::clone(&ready);
        let check = move || ready.load(Ordering::Relaxed).then_some(()).ok_or_else(|| "resuming leases".to_owned());
        tokio::spawn(monitor::serve(monitor::listen(address).await?, registry, check));
    }

    let timing = Timing {
        reply_timeout: flags.timeout,
        longest_pause: flags.resendmax,
        acquisition_timeout: flags.resendtimeout,
    };
    let recorder = EventRecorder::start(flags.kubeconfig.clone());
    let leases = Leases::new(Settings { host, store, timing, broadcast: flags.broadcast, metrics, recorder });
    let caches = adopt::ResultCaches { dir: flags.cnidir.clone(), socket: name };
    leases.resume()?;
    leases.adopt(&caches).await;
    if !flags.pidfile.is_empty() {
        file::write_atomic(Path::new(&flags.pidfile), std::process::id().to_string().as_bytes(), 0o644)?;
    }
    ready.store(true, Ordering::Relaxed);
    tracing::info!(leases = leases.count(), "serving {}", path.display());

    let late = Arc::clone(&leases);
    tokio::spawn(async move {
        tokio::time::sleep(SECOND_ADOPTION_DELAY).await;
        late.adopt(&caches).await;
    });
    let outcome = tokio::select! {
        () = termination => Ok(()),
        () = server::serve(&listener, &leases) => Ok(()),
        replaced = listener.replaced() => Err(replaced.into()),
    };
    tracing::info!(leases = leases.count(), "stopping; the next daemon carries on with the leases");
    if !flags.pidfile.is_empty() {
        file::remove(Path::new(&flags.pidfile))?;
    }
    outcome
}
