//! Answers plugins.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_cni::{Args, Call, CniResult, Failures, Result, Verb};
use braid_netconf::dhcp::Config;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tracing::Instrument;

use super::leases::{Leases, Settings, span};
use super::listener::Listener;
use crate::interface::{Interface, InterfaceError, run_blocking};
use crate::packet_socket::{PacketSocket, Sender};
use crate::rpc::{Request, RpcError};
use crate::store::{AttachmentKey, Owner, pod_name};
use crate::{options, result};

/// For a plugin to state its call, and again to take the answer.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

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
        outcome = perform(call, request.timeout, leases).instrument(span.clone()) => outcome,
        () = request.abandoned(), if verb == Verb::Add => Err(braid_cni::Error::other("the caller gave up")),
    };
    leases.settings.metrics.calls.observe(verb.as_str(), outcome.is_ok(), start.elapsed());
    if let Err(error) = &outcome {
        tracing::warn!(parent: &span, "{verb} failed: {error}");
    }
    outcome
}

async fn perform(call: Call, timeout: Option<Duration>, leases: &Arc<Leases>) -> Result<Option<CniResult>> {
    let key = AttachmentKey::of(&call);
    match call.verb {
        Verb::Del => leases.release(&key).await.map(|()| None),
        Verb::Gc => {
            let mut failures = Failures::default();
            for key in leases.garbage(&call.network, &call.valid_attachments()?) {
                failures.note(leases.release(&key).await);
            }
            failures.finish().map(|()| None)
        }
        Verb::Check => {
            let config = Config::parse(&call.config, &mut Vec::new())?;
            Ok(Some(result::of_lease(&config, &leases.check(&key).await?)))
        }
        _ => add(call, key, timeout, leases).await.map(Some),
    }
}

async fn add(call: Call, key: AttachmentKey, timeout: Option<Duration>, leases: &Arc<Leases>) -> Result<CniResult> {
    let config = Config::parse(&call.config, &mut Vec::new())?;
    let args = Args::parse_lenient(&call.raw_args);
    let profile = options::profile(&config, &key, &args)?;
    let (netns, ifname) = (call.netns.clone(), call.ifname.clone());
    // The parsed config can be many times the size of the pod's `cni-args`, and a dead network keeps its pods waiting.
    drop(call);
    let Settings { host, broadcast, timing, .. } = &leases.settings;
    let (host, broadcast) = (host.clone(), *broadcast);
    let detect_conflicts = config.detect_conflicts;
    let prepared = run_blocking(move || {
        let (interface, opened) = Interface::find(&host, &netns, &ifname)?;
        opened.set_up()?;
        let socket = PacketSocket::open(&opened, Sender::for_link(&opened, None, broadcast)?)?;
        let owner = Owner::new(key, &args, interface, profile, Some(socket.sender.mac));
        let parent = opened.link.parent.filter(|_| opened.link.parent_is_foreign);
        Ok::<_, InterfaceError>((Owner { parent, detect_conflicts, ..owner }, socket))
    });
    let (owner, socket) = prepared.await?;
    let timeout = timeout.map_or(timing.acquisition_timeout, |timeout| timeout.min(timing.acquisition_timeout));
    Ok(result::of_lease(&config, &leases.allocate(owner, socket, timeout).await?))
}
