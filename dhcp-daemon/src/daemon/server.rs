//! Answers plugins.

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_cni::{Args, Call, CniResult, Failures, Result, Verb};
use tokio::net::UnixStream;
use tracing::Instrument;

use super::leases::{Leases, span};
use super::listener::Listener;
use crate::config::Config;
use crate::interface::{Interface, off_thread};
use crate::rpc::{Broken, Request};
use crate::store::{Holder, Key, pod_name};
use crate::wire::Wire;

/// For a plugin to state its call.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn serve(listener: &Listener, leases: &Arc<Leases>) {
    loop {
        let (stream, leases) = (listener.accept().await, Arc::clone(leases));
        tokio::spawn(async move {
            match converse(stream, &leases).await {
                // STATUS, and a second daemon, only see whether anybody answers.
                Ok(()) | Err(Broken::Closed) => {}
                Err(error) => tracing::warn!("a call is dropped: {error}"),
            }
        });
    }
}

async fn converse(stream: UnixStream, leases: &Arc<Leases>) -> Result<(), Broken> {
    let received = tokio::time::timeout(PATIENCE, Request::receive(stream)).await;
    let (mut request, call) = received.map_err(std::io::Error::from)??;
    let call = match call {
        Ok(call) => call,
        Err(error) => return request.answer(Err(error)).await,
    };
    let span = span(&Key::of(&call), &pod_name(&Args::parse_lenient(&call.raw_args)));
    let start = Instant::now();
    let outcome = tokio::select! {
        outcome = perform(&call, leases).instrument(span.clone()) => outcome,
        () = request.abandoned(), if call.verb == Verb::Add => Err(braid_cni::Error::other("the caller gave up")),
    };
    leases.settings.metrics.calls.observe(call.verb.as_str(), outcome.is_ok(), start.elapsed());
    if let Err(error) = &outcome {
        tracing::warn!(parent: &span, "{} failed: {error}", call.verb);
    }
    request.answer(outcome).await
}

async fn perform(call: &Call, leases: &Arc<Leases>) -> Result<Option<CniResult>> {
    let key = Key::of(call);
    if call.verb == Verb::Del {
        return leases.release(&key).await.map(|()| None);
    }
    if call.verb == Verb::Gc {
        let mut failures = Failures::default();
        for key in leases.garbage(&call.network, &call.valid_attachments()?) {
            failures.note(leases.release(&key).await);
        }
        return failures.finish().map(|()| None);
    }
    let config = Config::parse(&call.config, &mut Vec::new())?;
    let grant = if call.verb == Verb::Check {
        leases.check(&key).await?
    } else {
        let args = Args::parse_lenient(&call.raw_args);
        let profile = config.profile(&key, &args)?;
        let (host, broadcast) = (leases.settings.host.clone(), leases.settings.broadcast);
        let (netns, ifname) = (call.netns.clone(), call.ifname.clone());
        let prepared = off_thread(move || {
            let (interface, visit) = Interface::find(&host, &netns, &ifname)?;
            visit.set_up()?;
            Wire::open(&visit, broadcast).map(|wire| (interface, wire))
        });
        let (interface, wire) = prepared.await?;
        leases.allocate(Holder::new(key, &args, interface, profile), wire).await?
    };
    Ok(Some(config.result(&grant)))
}
