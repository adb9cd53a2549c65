//! The five verbs, each a call to the daemon.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_cni::{Call, CniResult, Code, Error, Failures, Plugin, Result, Verb, deadline};
use braid_host::file::FileError;
use braid_host::root::HostRoot;
use braid_netconf::dhcp::{self, Config, Family};
use braid_netlink::Namespace;

use crate::rpc::{Client, RpcError};
use crate::store::{AttachmentKey, LeaseKey, Store};
use crate::{packet_socket, result};

/// A daemon that takes longer than this to say hello is hung.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// With no deadline from the caller, `-resendtimeout` ends an ADD. This keeps a stuck daemon from holding us for ever.
const ACQUISITION_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The daemon gives up this much earlier than we do, at most, so that its account of the failure reaches us.
const REPLY_MARGIN: Duration = Duration::from_secs(2);
/// The DEL that undoes an ADD inherits that ADD's deadline, which may have passed.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

/// The `dhcp` IPAM plugin.
pub(crate) struct Dhcp;

#[derive(Debug, thiserror::Error)]
enum DaemonUnavailable {
    #[error(
        "no DHCP daemon answers at {}: {reason}; set the chart value manifests.dhcpDaemonSet to true, or run `dhcp daemon`",
        socket.display()
    )]
    Absent { socket: PathBuf, reason: RpcError },
    #[error("the DHCP daemon at {} stopped before it answered: {reason}; try again", socket.display())]
    Stopped { socket: PathBuf, reason: RpcError },
    #[error("the DHCP daemon at {} did not answer within {limit:?}; restart it", socket.display())]
    Hung { socket: PathBuf, limit: Duration },
    #[error(
        "no DHCP lease for interface {ifname} in {limit:?}, and no reason from the daemon at {}; \
         check that a server or relay is on that link, and the daemon's log",
        socket.display()
    )]
    NoLease { socket: PathBuf, limit: Duration, ifname: String },
}

impl From<DaemonUnavailable> for Error {
    fn from(unavailable: DaemonUnavailable) -> Self {
        Self::new(Code::TRY_AGAIN, unavailable)
    }
}

impl Plugin for Dhcp {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let mut findings = Vec::new();
        let config = Config::parse(&call.config, &mut findings);
        findings.iter().for_each(|finding| warn(call, finding));
        let config = config?;
        let socket = &dhcp::socket_path(&call.config);
        let daemon = connect(socket)?;
        if let Some(key) = config.key_unknown_upstream().filter(|_| !daemon.is_braid) {
            let socket = socket.display();
            let message = format!("ipam.{key} needs Braid's DHCP daemon, and the one at {socket} is not; upgrade it");
            return Err(Error::new(Code::UNSUPPORTED_FIELD, message));
        }
        if let Some(key) = config.key_unknown_to_first_release().filter(|_| !daemon.is_current) {
            let message = format!("the DHCP daemon at {} does not know ipam.{key}; upgrade it", socket.display());
            return Err(Error::new(Code::UNSUPPORTED_FIELD, message));
        }
        prepare_for_ipv6(call)?;
        Ok(result::adjust_routes(&config, call_daemon(daemon, socket, Verb::Add, call)??))
    }

    fn del(&self, call: &Call) -> Result<()> {
        remove(call, |_| Ok(Family::ALL.map(|family| AttachmentKey::of(call).lease(family)).into()))
    }

    fn check(&self, call: &Call) -> Result<()> {
        let socket = &dhcp::socket_path(&call.config);
        let daemon = connect(socket)?;
        // Upstream's daemon answers a repeated ADD with the lease that it holds.
        let verb = if daemon.is_braid { Verb::Check } else { Verb::Add };
        let leased = call_daemon(daemon, socket, verb, call)??;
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
            let keys = store.all()?.flatten().map(|record| record.key());
            Ok(keys.filter(|key| key.attachment.is_garbage(&call.network, &valid)).collect())
        };
        remove(call, garbage)
    }

    fn status(&self, call: &Call) -> Result<()> {
        let connected = connect(&dhcp::socket_path(&call.config));
        connected.map(drop).map_err(|unavailable| Error::new(Code::NOT_AVAILABLE, unavailable))
    }
}

/// The plugin's work, since a daemon in a container has a read-only `/proc/sys`.
fn prepare_for_ipv6(call: &Call) -> Result<()> {
    let settings = dhcp::ipv6_link_settings(&call.config);
    if settings.is_empty() {
        return Ok(());
    }
    let dir = Path::new("/proc/sys/net/ipv6/conf").join(&call.ifname);
    Namespace::open(&call.netns)?.run(|| {
        if !dir.exists() {
            return Err(Error::other(format!(
                "the pod has no interface {} with IPv6, which needs a kernel with IPv6 and an MTU of at least 1280",
                braid_cni::quote(&call.ifname)
            )));
        }
        settings.iter().try_for_each(|(name, value)| {
            let path = dir.join(name);
            // A write to `disable_ipv6` spins for as long as any other process on the node is changing a link.
            if std::fs::read_to_string(&path).is_ok_and(|current| current.trim() == *value) {
                return Ok(());
            }
            Ok(std::fs::write(&path, value).map_err(FileError::during("set", &path))?)
        })
    })?
}

/// `longest`, or half of the time until the caller's deadline: the other half is for doing without the daemon.
fn short_timeout(longest: Duration) -> Duration {
    round_to_tenths(deadline::limit(longest * 2) / 2).max(SHORTEST_TIMEOUT)
}

/// Rounded down, since these times end up in messages.
fn round_to_tenths(time: Duration) -> Duration {
    Duration::new(time.as_secs(), time.subsec_millis() / 100 * 100_000_000)
}

fn connect(socket: &Path) -> Result<Client, DaemonUnavailable> {
    let limit = short_timeout(GREETING_TIMEOUT);
    Client::connect(socket, limit).map_err(|reason| match reason.is_timeout() {
        true => DaemonUnavailable::Hung { socket: socket.into(), limit },
        false => DaemonUnavailable::Absent { socket: socket.into(), reason },
    })
}

fn call_daemon(daemon: Client, socket: &Path, verb: Verb, call: &Call) -> Result<Result<CniResult>, DaemonUnavailable> {
    let limit = if verb == Verb::Add {
        round_to_tenths(deadline::limit(ACQUISITION_TIMEOUT))
    } else {
        short_timeout(REPLY_TIMEOUT)
    };
    let for_daemon = round_to_tenths(limit - REPLY_MARGIN.min(limit / 4));
    daemon.call(verb, call, limit, for_daemon).map_err(|reason| match verb {
        _ if !reason.is_timeout() => DaemonUnavailable::Stopped { socket: socket.into(), reason },
        // Upstream's daemon, and Braid's older ones, take no timeout.
        Verb::Add => DaemonUnavailable::NoLease { socket: socket.into(), limit, ifname: call.ifname.clone() },
        _ => DaemonUnavailable::Hung { socket: socket.into(), limit },
    })
}

/// DEL or GC: by the daemon, or with that down, straight from its records.
fn remove(call: &Call, to_release: impl Fn(&Store) -> Result<Vec<LeaseKey>>) -> Result<()> {
    let socket = &dhcp::socket_path(&call.config);
    let by_daemon = || match connect(socket)? {
        // Upstream's daemon cannot list its leases.
        daemon if call.verb == Verb::Gc && !daemon.is_braid => Ok(Ok(())),
        daemon => call_daemon(daemon, socket, call.verb, call).map(|answer| answer.map(drop)),
    };
    let unavailable = match by_daemon() {
        Ok(answer) => return answer,
        Err(unavailable) => unavailable,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::new(Code::IO, format!("cannot start the I/O runtime: {error}")))?;
    let (store, mut failures) = (Store::beside(socket), Failures::default());
    for key in to_release(&store)? {
        if let Ok(Some(record)) = store.get(&key) {
            let address = record.ip_settings.address;
            if let Err(error) = runtime.block_on(packet_socket::release_record(&HostRoot::default(), &record)) {
                warn(call, format_args!("{address} is not released, and is left to expire: {error}"));
            }
        }
        failures.note(store.remove(&key));
    }
    // A daemon listens before it reads its records. So one that started in time to read these answers now.
    if !matches!(unavailable, DaemonUnavailable::Hung { .. }) {
        failures.note(by_daemon().unwrap_or(Ok(())));
    }
    failures.finish()
}

fn warn(call: &Call, warning: impl std::fmt::Display) {
    // The runtime may not be reading.
    let _ = writeln!(std::io::stderr(), "warning: network {}: {warning}", call.network);
}
