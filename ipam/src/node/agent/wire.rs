//! What the plugin and the agent say to each other: a greeting, an operation and its answer, each one line of JSON.

use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_host::root::HostRoot;
use braid_host::socket::Connection;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::node::Backend;
use crate::node::record::{Record, Records};
use crate::protocol::Holder;

pub(super) const PROTOCOL: u32 = 1;
/// Goes up when an ADD gains a key that an older agent would ignore. That of release 0.1.0 is 0.
pub(super) const REVISION: u32 = 1;
/// For a call whose caller sets no deadline. It is inside the kubelet's four minutes for a whole sandbox.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(180);
/// An agent that has not greeted by now is stuck. Giving up on one that is only busy would add to the node's load.
const GREETING_TIME: Duration = Duration::from_secs(10);
/// The agent is told to answer this much early, so that its account of a timeout arrives before the plugin's own.
const ANSWER_MARGIN: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub(super) protocol: u32,
    #[serde(default)]
    pub(super) revision: u32,
    pub(super) backend: Backend,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Operation {
    /// Answered with the addresses.
    Add(Add),
    /// Answered with a [`crate::node::release::Deleted`].
    Del(Del),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Add {
    pub(crate) record: Record,
    pub(crate) wanted: Vec<Option<IpAddr>>,
    #[serde(flatten)]
    pub(crate) timeout: Timeout,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Del {
    pub(crate) record: Record,
    #[serde(flatten)]
    pub(crate) timeout: Timeout,
}

/// How long the agent may take to answer. Release 0.1.0 neither sends nor reads it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Timeout {
    timeout_millis: Option<u32>,
}

impl Timeout {
    fn before(deadline: Instant) -> Self {
        let left = deadline.saturating_duration_since(Instant::now());
        Self { timeout_millis: (left - ANSWER_MARGIN.min(left / 8)).as_millis().try_into().ok() }
    }

    pub(super) fn deadline(self) -> Instant {
        Instant::now() + self.timeout_millis.map_or(CALL_TIMEOUT, |millis| Duration::from_millis(millis.into()))
    }
}

/// The lowest [`REVISION`] that does all that the record asks for.
fn revision_needed(Record { network, ipam_claim, .. }: &Record) -> u32 {
    u32::from(network.selects_nodes() || network.by_ordinal || network.detect_conflicts || ipam_claim.is_some())
}

/// `None` if there is no agent for the record's backend, or it went away midway. The caller can then do the operation itself:
/// both operations finish what an earlier try began, and the sandbox's lock keeps the two tries apart.
pub(crate) fn ask<T: DeserializeOwned>(
    record: &Record,
    deadline: Instant,
    operation: impl FnOnce(Timeout) -> Operation,
) -> Option<braid_cni::Result<T>> {
    let started = Instant::now();
    // Half of the time is kept for doing without the agent.
    let greeting_time = GREETING_TIME.min(deadline.saturating_duration_since(started) / 2);
    let socket = Records::on(&HostRoot::default()).agent_socket();
    let mut stream = BufReader::new(Connection::open(&socket, greeting_time).ok()?);
    let greeting: Greeting = receive(&mut stream)?;
    if greeting.protocol != PROTOCOL
        || greeting.revision < revision_needed(record)
        || !greeting.backend.is(&record.backend)
    {
        tracing::debug!("the agent serves another cluster, namespace or release, so the plugin acts alone");
        return None;
    }
    stream.get_mut().restart_timeout(deadline.saturating_duration_since(Instant::now()));
    stream.get_mut().write_all(&line(&operation(Timeout::before(deadline)))).ok()?;
    receive(&mut stream).or_else(|| {
        let waiting_for = "this node's Whereabouts agent; see its log".to_owned();
        let error = Error::TimedOut { waiting_for, after: started.elapsed() };
        (Instant::now() >= deadline).then(|| Err(error.into()))
    })
}

pub(super) fn line(message: &impl Serialize) -> Vec<u8> {
    // An empty line, which is no message, makes the other side do without us.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

fn receive<T: DeserializeOwned>(stream: &mut BufReader<Connection>) -> Option<T> {
    let mut line = String::new();
    stream.read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}

/// The fields of every log line about an attachment, on either side. It has no parent, since one pod's ADD may sweep or
/// audit the attachments of others.
pub(crate) fn span(Holder { id, podref, ifname }: &Holder, network: &str) -> tracing::Span {
    tracing::error_span!(parent: None, "attachment", pod = podref, network, sandbox = id, interface = ifname)
}
