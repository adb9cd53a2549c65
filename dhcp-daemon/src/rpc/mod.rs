//! Upstream's socket protocol: Go's `net/rpc`, which is an HTTP CONNECT and then a gob stream each way.
//!
//! Either end may be upstream's. Braid adds only what Go ignores: a header in the HTTP answer, by which the plugin
//! knows that it may use two more methods, a timeout and a revision in the arguments, and an error code in the response.

mod client;
mod gob;
mod request;
mod schema;

use std::io;

use braid_cni::Verb;

pub(crate) use client::Client;
use gob::{Decoder, Encoder, Value};
pub(crate) use request::{Caller, Request};

const CONNECT: &str = "CONNECT /_goRPC_ HTTP/1.0";
const CONNECTED: &str = "HTTP/1.0 200 Connected to Go RPC";
const BRAID_HEADER: &str = "Braid-Protocol: 1";
/// The daemon knows the keys that came after Braid's first release, whose plugin needs the other header as it is.
const REVISION_HEADER: &str = "Braid-Revision: 2";
const MAX_HEAD: usize = 4096;
const READ_SIZE: usize = 4096;

/// The first two are upstream's.
const METHODS: [(Verb, &str); 4] = [
    (Verb::Add, "DHCP.Allocate"),
    (Verb::Del, "DHCP.Release"),
    (Verb::Check, "DHCP.Check"),
    (Verb::Gc, "DHCP.Collect"),
];

/// A conversation that ended before its answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RpcError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the connection was closed")]
    Closed,
    #[error("the peer does not speak Go's RPC protocol")]
    WrongProtocol,
    #[error(transparent)]
    Malformed(#[from] gob::Malformed),
}

impl RpcError {
    pub(crate) fn is_timeout(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::TimedOut)
    }
}

/// The lines of the HTTP head at the start of `received`, once it is whole. What follows it goes to `decoder`.
fn split_head(received: &[u8], decoder: &mut Decoder) -> Result<Option<Vec<String>>, RpcError> {
    // Go ends lines with a bare LF.
    let is_end = |&length: &usize| received[..length].ends_with(b"\n\n") || received[..length].ends_with(b"\n\r\n");
    let Some(length) = (0..=received.len()).find(is_end) else {
        return if received.len() < MAX_HEAD { Ok(None) } else { Err(RpcError::WrongProtocol) };
    };
    decoder.feed(&received[length..]);
    Ok(Some(String::from_utf8_lossy(&received[..length]).lines().map(str::to_owned).collect()))
}

fn encode(header_and_body: [(&gob::Type, Value); 2]) -> Vec<u8> {
    let mut encoder = Encoder::default();
    header_and_body.iter().for_each(|(kind, value)| encoder.push(kind, value));
    encoder.finish()
}
