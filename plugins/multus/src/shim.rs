//! `multus-shim`: hands the runtime's call to the daemon, and does the work itself where that is safe.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use braid_cni::{Call, CniResult, Code, Error, Result, Verb};
use braid_host::file;
use braid_host::root::HostRoot;
use braid_host::socket::Connection;

use crate::deadline::Deadline;
use crate::engine::Engine;
use crate::fallback::FallbackConfig;
use crate::pod::{NetworkAnnotations, PodId};
use crate::protocol;
use crate::search_paths::SearchPaths;
use crate::settings::Settings;
use crate::store::Store;

/// A frozen daemon still has a socket that accepts connections, so only an answer shows that it is there.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn serve(call: &Call) -> Result<Option<CniResult>> {
    let settings = crate::plugin::prepare(call, false)?;
    let socket = settings.daemon_socket_dir.join(protocol::SOCKET);
    let (start, deadline) = (Instant::now(), Deadline::of(call.verb, &settings));
    let path = std::env::var("PATH").ok();
    loop {
        let reply = post(&socket, "/healthz", "null", PING_TIMEOUT).and_then(|_| {
            let body = protocol::encode_call(call, path.as_deref(), deadline.time_left());
            post(&socket, "/cni", &body, deadline.for_reply().time_left())
        });
        let cause = match reply {
            Ok((200, body)) => return (call.verb == Verb::Add).then(|| protocol::decode_result(&body)).transpose(),
            Ok((_, body)) => return Err(protocol::decode_error(&body)),
            Err(cause) => cause,
        };
        if let Some(settings) = settings_without_daemon(call, &settings) {
            tracing::warn!("the daemon is not answering ({cause}), so the shim acts alone");
            let paths = SearchPaths::inherited(call);
            return Engine::new(&settings, &HostRoot::default(), None, &paths, deadline).serve(call);
        }
        if call.verb != Verb::Add || start.elapsed() >= settings.daemon_wait() || deadline.time_left().is_zero() {
            let code = if call.verb == Verb::Status { Code::NOT_AVAILABLE } else { Code::TRY_AGAIN };
            let socket = socket.display();
            let message =
                format!("the Multus daemon is not answering on {socket}: {cause}; check its pod on this node");
            return Err(Error::new(code, message));
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

/// DEL and CHECK need only the sandbox's record. An ADD must be one for which the daemon would run just the primary.
fn settings_without_daemon(call: &Call, settings: &Settings) -> Option<Settings> {
    let fallback = FallbackConfig::load(&Store::at(settings.cni_dir.clone()));
    let allowed = match call.verb {
        Verb::Del | Verb::Check => true,
        Verb::Status | Verb::Gc => fallback.is_some(),
        Verb::Add => {
            let namespace = PodId::of_call(call)?.namespace;
            NetworkAnnotations::of_call(call)?.requests_no_networks()
                && fallback.as_ref()?.is_only_primary_in(&namespace)
                && settings.default_networks_in(&namespace).is_empty()
        }
    };
    let mut settings = settings.clone();
    if let Some(fallback) = fallback {
        fallback.apply_to(&mut settings);
    }
    allowed.then_some(settings)
}

/// One HTTP exchange, giving the status and the body. An error means that no whole reply came.
fn post(socket: &Path, route: &str, body: &str, timeout: Duration) -> io::Result<(u16, Vec<u8>)> {
    let mut stream = Connection::open(socket, timeout)?;
    // HTTP/1.0 keeps a Go server from chunking a long reply.
    let (json, length) = (protocol::JSON, body.len());
    let head = format!("Host: dummy\r\nAccept: {json}\r\nContent-Type: {json}\r\nContent-Length: {length}");
    let request = format!("POST {route} HTTP/1.0\r\n{head}\r\n\r\n{body}");
    stream.write_all(request.as_bytes())?;
    let reply = file::read_limited(stream, protocol::MAX_BODY)?;
    split_reply(&reply).ok_or_else(|| io::Error::other("it closed the connection"))
}

fn split_reply(reply: &[u8]) -> Option<(u16, Vec<u8>)> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_length) = head.parse(reply).ok()? else { return None };
    let body = &reply[head_length..];
    let announced = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let is_complete = announced.is_none_or(|header| header.value == body.len().to_string().as_bytes());
    is_complete.then_some((head.code?, body.to_vec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_was_cut_short_is_no_reply() {
        let reply = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}";
        assert_eq!(split_reply(reply), Some((200, b"{}".to_vec())));
        assert!((0..reply.len()).all(|length| split_reply(&reply[..length]).is_none()));
    }
}
