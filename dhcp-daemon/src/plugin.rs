//! The five verbs, each a call to the daemon.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_cni::{Call, CniResult, Code, Error, Failures, Plugin, Result, Verb, deadline};
use braid_host::root::HostRoot;
use braid_netconf::dhcp::{self, Config};
use tokio::time::timeout;

use crate::rpc::{Broken, Client};
use crate::store::{Key, Store};
use crate::{result, wire};

/// A daemon that takes longer than this to say hello is hung.
const GREETING: Duration = Duration::from_secs(10);
const ANSWER: Duration = Duration::from_secs(30);
/// With no deadline from the caller, `-resendtimeout` ends an ADD. This keeps a stuck daemon from holding us for ever.
const ACQUISITION: Duration = Duration::from_secs(15 * 60);
/// The daemon gives up this much earlier than we do, at most, so that its account of the failure reaches us.
const REPLY_MARGIN: Duration = Duration::from_secs(2);
/// The DEL that undoes an ADD inherits that ADD's deadline, which may have passed.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

/// The `dhcp` IPAM plugin.
#[derive(Debug)]
pub struct Dhcp;

#[derive(Debug, thiserror::Error)]
enum Down {
    #[error(
        "no DHCP daemon answers at {}: {reason}; set the chart value manifests.dhcpDaemonSet to true, or run `dhcp daemon`",
        socket.display()
    )]
    Absent { socket: PathBuf, reason: Broken },
    #[error("the DHCP daemon at {} stopped before it answered: {reason}; try again", socket.display())]
    Stopped { socket: PathBuf, reason: Broken },
    #[error("the DHCP daemon at {} did not answer within {patience:?}; restart it", socket.display())]
    Hung { socket: PathBuf, patience: Duration },
    #[error(
        "no DHCP lease for interface {ifname} in {patience:?}, and no reason from the daemon at {}; \
         check that a server or relay is on that link, and the daemon's log",
        socket.display()
    )]
    NoLease { socket: PathBuf, patience: Duration, ifname: String },
}

impl From<Down> for Error {
    fn from(down: Down) -> Self {
        Self::new(Code::TRY_AGAIN, down)
    }
}

impl Plugin for Dhcp {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let mut findings = Vec::new();
        let config = Config::parse(&call.config, &mut findings);
        findings.iter().for_each(|finding| warn(call, finding));
        let config = config?;
        run(call, async |socket| {
            let daemon = connect(socket).await?;
            if let Some(key) = config.key_unknown_upstream().filter(|_| !daemon.is_own) {
                let socket = socket.display();
                let message =
                    format!("ipam.{key} needs Braid's DHCP daemon, and the one at {socket} is not; upgrade it");
                return Err(Error::new(Code::UNSUPPORTED_FIELD, message));
            }
            Ok(result::adjust_routes(&config, ask(daemon, socket, Verb::Add, call).await??))
        })
    }

    fn del(&self, call: &Call) -> Result<()> {
        run(call, async |socket| remove(socket, call, |_| Ok(vec![Key::of(call)])).await)
    }

    fn check(&self, call: &Call) -> Result<()> {
        let leased = run(call, async |socket| {
            let daemon = connect(socket).await?;
            // Upstream's daemon answers a repeated ADD with the lease that it holds.
            let verb = if daemon.is_own { Verb::Check } else { Verb::Add };
            ask(daemon, socket, verb, call).await?
        })?;
        let Some(previous) = call.prev_result()? else { return Ok(()) };
        match leased.ips.iter().find(|leased| previous.ips.iter().all(|ip| ip.address != leased.address)) {
            Some(leased) => Err(Error::other(format!(
                "the lease of interface {} is for {}, which is not in prevResult; recreate the pod",
                call.ifname, leased.address
            ))),
            None => Ok(()),
        }
    }

    fn gc(&self, call: &Call) -> Result<()> {
        let valid = call.valid_attachments()?;
        let garbage = |store: &Store| {
            let keys = store.all()?.flatten().map(|record| record.holder.key);
            Ok(keys.filter(|key| key.is_garbage(&call.network, &valid)).collect())
        };
        run(call, async |socket| remove(socket, call, garbage).await)
    }

    fn status(&self, call: &Call) -> Result<()> {
        run(call, async |socket| connect(socket).await.map(drop).map_err(|down| Error::new(Code::NOT_AVAILABLE, down)))
    }
}

fn run<T>(call: &Call, verb: impl AsyncFnOnce(&Path) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::new(Code::IO, format!("{error} while starting the dhcp plugin")))?;
    runtime.block_on(verb(&dhcp::socket_path(&call.config)))
}

/// `longest`, or half of the time until the caller's deadline: the other half is for doing without the daemon.
fn short_wait(longest: Duration) -> Duration {
    in_tenths(deadline::limit(longest * 2) / 2).max(SHORTEST_WAIT)
}

/// Rounded down, since these times end up in messages.
fn in_tenths(time: Duration) -> Duration {
    Duration::new(time.as_secs(), time.subsec_millis() / 100 * 100_000_000)
}

async fn connect(socket: &Path) -> Result<Client, Down> {
    let patience = short_wait(GREETING);
    let connected = timeout(patience, Client::connect(socket)).await;
    let connected = connected.map_err(|_| Down::Hung { socket: socket.into(), patience })?;
    connected.map_err(|reason| Down::Absent { socket: socket.into(), reason })
}

async fn ask(daemon: Client, socket: &Path, verb: Verb, call: &Call) -> Result<Result<CniResult>, Down> {
    let patience = if verb == Verb::Add { in_tenths(deadline::limit(ACQUISITION)) } else { short_wait(ANSWER) };
    let for_daemon = in_tenths(patience - REPLY_MARGIN.min(patience / 4));
    let answer = timeout(patience, daemon.call(verb, call, for_daemon)).await.map_err(|_| match verb {
        // Upstream's daemon, and Braid's older ones, take no timeout.
        Verb::Add => Down::NoLease { socket: socket.into(), patience, ifname: call.ifname.clone() },
        _ => Down::Hung { socket: socket.into(), patience },
    })?;
    answer.map_err(|reason| Down::Stopped { socket: socket.into(), reason })
}

/// DEL or GC: by the daemon, or with that down, straight from its records.
async fn remove(socket: &Path, call: &Call, doomed: impl Fn(&Store) -> Result<Vec<Key>>) -> Result<()> {
    let by_daemon = async || match connect(socket).await? {
        // Upstream's daemon cannot list its leases.
        daemon if call.verb == Verb::Gc && !daemon.is_own => Ok(Ok(())),
        daemon => ask(daemon, socket, call.verb, call).await.map(|answer| answer.map(drop)),
    };
    let down = match by_daemon().await {
        Ok(answer) => return answer,
        Err(down) => down,
    };
    let (store, mut failures) = (Store::beside(socket), Failures::default());
    for key in doomed(&store)? {
        if let Ok(Some(record)) = store.get(&key) {
            let address = record.grant.address;
            let release = record.tenure.release(address.addr(), fastrand::u32(..));
            if let Err(error) = wire::give_back(&HostRoot::default(), &record.holder, Some(address), release).await {
                warn(call, format_args!("{address} is not released, and is left to expire: {error}"));
            }
        }
        failures.note(store.remove(&key));
    }
    // A daemon listens before it reads its records. So one that started in time to read these answers now.
    if !matches!(down, Down::Hung { .. }) {
        failures.note(by_daemon().await.unwrap_or(Ok(())));
    }
    failures.finish()
}

fn warn(call: &Call, warning: impl std::fmt::Display) {
    // The runtime may not be reading.
    let _ = writeln!(std::io::stderr(), "warning: network {}: {warning}", call.network);
}
