//! What the plugin and the agent say to each other: a greeting, an operation and its answer, each one line of JSON.

use std::io::{BufRead, BufReader, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use braid_host::root::HostRoot;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Backend;
use crate::protocol::Holder;
use crate::record::{Record, Records};

pub(super) const PROTOCOL: u32 = 1;
/// An agent that has not greeted by now is stuck. Giving up on one that is only busy would add to the node's load.
const GREETING_TIME: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(180);

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub(super) protocol: u32,
    pub(super) backend: Backend,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Operation {
    /// Answered with the addresses.
    Add(Add),
    /// Answered with a [`crate::allocator::Deleted`].
    Del(Del),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Add {
    pub(crate) record: Record,
    pub(crate) wanted: Vec<Option<IpAddr>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Del {
    pub(crate) record: Record,
}

/// `None` if there is no agent for this backend, or it went away midway. The caller can then do the operation itself:
/// both operations finish what an earlier try began, and the sandbox's lock keeps the two tries apart.
pub(crate) fn ask<T: DeserializeOwned>(backend: &Backend, operation: &Operation) -> Option<braid_cni::Result<T>> {
    let mut stream = BufReader::new(UnixStream::connect(Records::on(&HostRoot::default()).agent_socket()).ok()?);
    let greeting: Greeting = receive(&mut stream, GREETING_TIME)?;
    if greeting.protocol != PROTOCOL || !greeting.backend.is(backend) {
        tracing::debug!("the agent serves another cluster, namespace or release, so the plugin acts alone");
        return None;
    }
    stream.get_mut().write_all(&line(operation)).ok()?;
    receive(&mut stream, ANSWER_TIME)
}

pub(super) fn line(message: &impl Serialize) -> Vec<u8> {
    // An empty line, which is no message, makes the other side do without us.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

fn receive<T: DeserializeOwned>(stream: &mut BufReader<UnixStream>, patience: Duration) -> Option<T> {
    let mut line = String::new();
    stream.get_ref().set_read_timeout(Some(patience)).ok()?;
    stream.read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}

/// The fields of every log line about an attachment, on either side.
pub(crate) fn span(holder: &Holder, network: &str) -> tracing::Span {
    tracing::error_span!("attachment", pod = holder.podref, network, sandbox = holder.id, interface = holder.ifname)
}
