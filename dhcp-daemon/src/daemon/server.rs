//! Answers plugins.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_cni::{Args, Call, CniResult, Code, Error, Failures, Result, Verb};
use braid_netconf::dhcp::{Config, Family};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tracing::Instrument;

use super::leases::{Leases, Settings, span};
use super::listener::Listener;
use crate::client::Sender;
use crate::interface::{Interface, InterfaceError, run_blocking};
use crate::lease::IpSettings;
use crate::packet_socket::PacketSocket;
use crate::rpc::{Caller, Request, RpcError};
use crate::store::{AttachmentKey, Owner, pod_name};
use crate::{options, result};

/// For a plugin to state its call, and again to take the answer.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);
/// Between looks for the link-local address, which comes at once on a virtual link and after seconds on a physical one.
const SHORTEST_LINK_POLL: Duration = Duration::from_millis(5);
const LONGEST_LINK_POLL: Duration = Duration::from_millis(250);

pub(super) async fn serve(listener: &Listener, leases: &Arc<Leases>) {
    loop {
        let (stream, leases) = (listener.accept().await, Arc::clone(leases));
        tokio::spawn(async move {
            match serve_connection(stream, &leases).await {
                // STATUS, and a second daemon, only see whether anybody answers.
                Ok(()) | Err(RpcError::Closed) => {}
                Err(error) => tracing::warn!("a call is dropped: {error}"),
            }
        });
    }
}

async fn serve_connection(stream: UnixStream, leases: &Arc<Leases>) -> Result<(), RpcError> {
    let (mut request, call) = timeout(PEER_TIMEOUT, Request::receive(stream)).await.map_err(io::Error::from)??;
    let outcome = match call {
        Ok(call) => handle(call, &mut request, leases).await,
        Err(error) => Err(error),
    };
    timeout(PEER_TIMEOUT, request.answer(outcome)).await.map_err(io::Error::from)?
}

async fn handle(call: Call, request: &mut Request, leases: &Arc<Leases>) -> Result<Option<CniResult>> {
    let span = span(&AttachmentKey::of(&call), &pod_name(&Args::parse_lenient(&call.raw_args)));
    let (verb, start) = (call.verb, Instant::now());
    let outcome = tokio::select! {
        outcome = perform(call, request.caller, leases).instrument(span.clone()) => outcome,
        () = request.abandoned(), if verb == Verb::Add => Err(Error::other("the caller gave up")),
    };
    leases.settings.metrics.calls.observe(verb.as_str(), outcome.is_ok(), start.elapsed());
    if let Err(error) = &outcome {
        tracing::warn!(parent: &span, "{verb} failed: {error}");
    }
    outcome
}

async fn perform(call: Call, caller: Caller, leases: &Arc<Leases>) -> Result<Option<CniResult>> {
    let key = AttachmentKey::of(&call);
    match call.verb {
        Verb::Del => {
            let [ipv4, ipv6] = Family::ALL.map(|family| key.lease(family));
            let (ipv4, ipv6) = tokio::join!(leases.release(&ipv4), leases.release(&ipv6));
            ipv4.and(ipv6).map(|()| None)
        }
        Verb::Gc => {
            let mut failures = Failures::default();
            for key in leases.garbage(&call.network, &call.valid_attachments()?) {
                failures.note(leases.release(&key).await);
            }
            failures.finish().map(|()| None)
        }
        Verb::Check => {
            let (config, mut held) = (Config::parse(&call.config, &mut Vec::new())?, Vec::new());
            for family in &config.families {
                held.push(leases.check(&key.lease(*family)).await?);
            }
            Ok(Some(result::of_leases(&config, &held)))
        }
        _ => add(call, key, caller, leases).await.map(Some),
    }
}

/// Gets a lease of each family, side by side. If one fails, this call leaves neither.
async fn add(call: Call, key: AttachmentKey, caller: Caller, leases: &Arc<Leases>) -> Result<CniResult> {
    let config = Config::parse(&call.config, &mut Vec::new())?;
    if config.families.contains(&Family::Ipv6) && !caller.is_current {
        let message =
            "the dhcp plugin on this node does not know ipam.families; install the one of the daemon's release";
        return Err(Error::new(Code::UNSUPPORTED_FIELD, message));
    }
    let (args, netns) = (Args::parse_lenient(&call.raw_args), call.netns.clone());
    // The parsed config can be many times the size of the pod's `cni-args`, and a dead network keeps its pods waiting.
    drop(call);
    let longest = leases.settings.timing.acquisition_timeout;
    let timeout = caller.timeout.map_or(longest, |timeout| timeout.min(longest));
    let acquisition = Acquisition { config: &config, key: &key, args: &args, netns: &netns, timeout, leases };

    let mut new: Vec<_> = config.families.iter().map(|family| key.lease(*family)).collect();
    new.retain(|lease| config.families.len() > 1 && !leases.has(lease));
    let families = &config.families;
    match tokio::try_join!(acquisition.run(families.first()), acquisition.run(families.get(1))) {
        Ok((first, second)) => Ok(result::of_leases(&config, &Vec::from_iter(first.into_iter().chain(second)))),
        Err(error) => {
            for lease in new {
                leases.release(&lease).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            }
            Err(error)
        }
    }
}

/// What the families of one ADD share.
struct Acquisition<'a> {
    config: &'a Config,
    key: &'a AttachmentKey,
    args: &'a Args,
    netns: &'a str,
    timeout: Duration,
    leases: &'a Arc<Leases>,
}

impl Acquisition<'_> {
    async fn run(&self, family: Option<&Family>) -> Result<Option<IpSettings>> {
        let Some(&family) = family else { return Ok(None) };
        let Self { config, key, args, .. } = *self;
        let profile = match family {
            Family::Ipv4 => options::profile(config, key, args)?,
            Family::Ipv6 => options::ipv6_profile(config, key, args)?,
        };
        let (start, mut waited) = (Instant::now(), Duration::ZERO);
        let (interface, parent, socket) = loop {
            match self.open(family).await {
                Err(InterfaceError::NoLinkLocal(_)) if waited < self.timeout => {
                    tokio::time::sleep((waited / 4).clamp(SHORTEST_LINK_POLL, LONGEST_LINK_POLL)).await;
                    waited = start.elapsed();
                }
                opened => break opened?,
            }
        };
        // RFC 4862 demands it of every IPv6 address, and the kernel's own detection is off.
        let detect_conflicts = config.detect_conflicts || family == Family::Ipv6;
        let owner = Owner::new(key.clone(), args, interface, profile, Some(socket.sender.mac));
        // In whole tenths of a second, since it ends up in messages.
        let timeout = self.timeout.saturating_sub(Duration::from_millis(100) * (waited.as_millis() / 100) as u32);
        self.leases.allocate(Owner { parent, detect_conflicts, ..owner }, family, socket, timeout).await.map(Some)
    }

    /// Raises the link. Gives its description, its parent on the node, and a socket.
    async fn open(&self, family: Family) -> Result<(Interface, Option<u32>, PacketSocket), InterfaceError> {
        let Settings { host, broadcast, .. } = &self.leases.settings;
        let (host, broadcast, netns, ifname) =
            (host.clone(), *broadcast, self.netns.to_owned(), self.key.ifname.clone());
        run_blocking(move || {
            let (interface, opened) = Interface::find(&host, &netns, &ifname)?;
            opened.set_up()?;
            let socket = PacketSocket::open(&opened, Sender::for_link(&opened, family, None, broadcast)?)?;
            Ok((interface, opened.link.parent.filter(|_| opened.link.parent_is_foreign), socket))
        })
        .await
    }
}
