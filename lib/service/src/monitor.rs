//! A daemon's HTTP port: `/healthz`, `/readyz` and `/metrics`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode, header};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;

/// The port is open to the node's network, so a client can hold only so much, for so long.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 1024;

/// A port that could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot serve probes and metrics on {address}: {source}")]
pub struct ListenError {
    address: String,
    source: io::Error,
}

impl ListenError {
    /// For a caller that wants the port for something else.
    pub fn cause(&self) -> &io::Error {
        &self.source
    }
}

/// Opens `host:port`, or with `:port` or `[::]:port` all of the node's addresses of both families.
pub async fn listen(address: &str) -> Result<TcpListener, ListenError> {
    let listener = match address.trim_start_matches("[::]").strip_prefix(':').and_then(|port| port.parse().ok()) {
        // The second is for a kernel without IPv6.
        Some(port) => match listen_dual_stack(port) {
            Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await,
            bound => bound,
        },
        None => TcpListener::bind(address).await,
    };
    listener.map_err(|source| ListenError { address: address.to_owned(), source })
}

fn listen_dual_stack(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    // The default is the node's `net.ipv6.bindv6only`.
    setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

/// Serves for ever. `/readyz` answers 503 with the reason for as long as `ready` gives one.
pub async fn serve(
    listener: TcpListener,
    registry: Registry,
    ready: impl Fn() -> Result<(), String> + Send + Sync + 'static,
) {
    let shared = Arc::new((registry, ready));
    accept(listener, MAX_CONNECTIONS, |stream| {
        let shared = Arc::clone(&shared);
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &shared.0, &shared.1)))
        });
        async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), service);
            // A client that goes away or dawdles is not our fault.
            let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
        }
    })
    .await;
}

/// Serves each connection in a task of its own, for ever, and at most `limit` at once.
pub async fn accept<F>(listener: TcpListener, limit: usize, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                crate::socket::pause_after(&error).await;
                continue;
            }
        };
        // The oldest gives way. If the newest had to wait, idle clients could fail the kubelet's probe.
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= limit
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            let _ = oldest.await; // its socket is then closed, and the others have had a turn
        }
        connections.push_back(tokio::spawn(serve(stream)));
    }
}

fn answer(path: &str, registry: &Registry, ready: &impl Fn() -> Result<(), String>) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let (status, kind, body) = match path {
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/readyz" => match ready() {
            Ok(()) => (StatusCode::OK, TEXT, "ok\n".to_owned()),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, reason + "\n"),
        },
        "/metrics" => {
            let mut text = String::new();
            match prometheus_client::encoding::text::encode(&mut text, registry) {
                Ok(()) => (StatusCode::OK, OPEN_METRICS, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
            }
        }
        _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz or /metrics\n".to_owned()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::metrics;

    #[tokio::test]
    async fn a_daemon_that_is_not_ready_is_still_alive_and_measured() {
        let listener = listen("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut registry = metrics::registry("test");
        metrics::Calls::register(&mut registry, "braid_test").observe("ADD", false, Duration::from_millis(3));
        tokio::spawn(serve(listener, registry, || Err("no primary".to_owned())));
        for (path, status, text) in [
            ("/healthz", 200, "ok"),
            ("/readyz", 503, "no primary"),
            ("/metrics", 200, r#"braid_test_call_duration_seconds_count{verb="ADD",outcome="failure"} 1"#),
            ("/other", 404, "/metrics"),
        ] {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).await.unwrap();
            let mut reply = String::new();
            stream.read_to_string(&mut reply).await.unwrap();
            assert!(reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.contains(text), "{reply}");
        }
    }
}
