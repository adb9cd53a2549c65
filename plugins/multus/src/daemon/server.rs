//! HTTP on the daemon's socket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use braid_cni::{Call, Code, Error, Result, Verb, Version};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::UnixListener;

use super::Daemon;
use super::queue::Queue;
use crate::deadline::Deadline;
use crate::engine::Engine;
use crate::pod::{NetworkAnnotations, PodId};
use crate::protocol::{self, ReceivedCall};
use crate::search_paths::SearchPaths;
use crate::settings::Settings;

/// For a request's head, and again for its body.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Ends a connection with no reply, which tells the shim to wait for the next daemon or to act alone.
#[derive(Debug, thiserror::Error)]
#[error("the daemon is shutting down")]
struct ShuttingDown;

/// Raises its flag when the client hangs up, since hyper then drops the request's future.
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub(super) async fn serve(daemon: &Arc<Daemon>, listener: UnixListener) {
    loop {
        let stream = braid_service::socket::accept(&listener).await;
        let (held, daemon) = (daemon.limiter.hold(), Arc::clone(daemon));
        tokio::spawn(async move {
            let mut http = http1::Builder::new();
            http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
            let connection = http.serve_connection(TokioIo::new(stream), service_fn(|request| route(&daemon, request)));
            if let Err(error) = connection.await {
                tracing::debug!("a connection ended early: {error}");
            }
            drop(held);
        });
    }
}

async fn route(daemon: &Arc<Daemon>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, ShuttingDown> {
    let known = ["/cni", "/delegate", "/healthz", "/readyz"].into_iter().find(|path| *path == request.uri().path());
    let (handler, method) = (known.unwrap_or("NotFound"), request.method().clone());
    let (status, body) = match (handler, &method) {
        ("NotFound", _) => (StatusCode::NOT_FOUND, "try /cni, /delegate, /healthz or /readyz\n".to_owned()),
        // A shim asks this whether it may send its call, and a DEL must be served with or without a primary.
        ("/healthz" | "/readyz", &Method::GET | &Method::POST) => {
            // Closing a socket with unread input would reset the connection before the client has the reply.
            let _ = read_body(request).await;
            (StatusCode::OK, String::new())
        }
        ("/cni" | "/delegate", &Method::POST) => answer(daemon, request, handler == "/delegate").await?,
        _ => (StatusCode::METHOD_NOT_ALLOWED, "use POST\n".to_owned()),
    };
    daemon.metrics.count_request(handler, &method, status);
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    Ok(response)
}

async fn answer(
    daemon: &Arc<Daemon>,
    request: Request<Incoming>,
    single: bool,
) -> Result<(StatusCode, String), ShuttingDown> {
    let mut as_object = request.headers().get(header::ACCEPT).is_some_and(|kind| kind == protocol::JSON);
    let outcome = match read_body(request).await.and_then(|body| Ok((protocol::decode_call(&body)?, body))) {
        Ok((received, body)) => {
            let verb = received.call.verb;
            as_object |= verb == Verb::Status;
            let outcome = match Job::new(daemon, received, body, single) {
                Ok(job) => job.run(daemon).await?,
                Err(error) => Err(error),
            };
            outcome.map_err(|error| error.for_runtime(verb))
        }
        Err(error) => Err(error),
    };
    Ok(match outcome {
        Ok(body) => (StatusCode::OK, body),
        Err(error) if as_object => (StatusCode::BAD_REQUEST, error.to_json(Version::LATEST).to_string()),
        Err(error) => (StatusCode::BAD_REQUEST, format!("{error}\n")),
    })
}

/// Gives a copy. To share the connection's buffer would make hyper allocate another while the call waits.
async fn read_body(request: Request<Incoming>) -> Result<Vec<u8>> {
    let invalid = |cause: &dyn std::fmt::Display| Error::new(Code::DECODING, format!("invalid request: {cause}"));
    let collected = tokio::time::timeout(READ_TIMEOUT, Limited::new(request.into_body(), protocol::MAX_BODY).collect());
    Ok(collected.await.map_err(|late| invalid(&late))?.map_err(|error| invalid(&error))?.to_bytes().to_vec())
}

/// A call that waits for its turn.
struct Job {
    /// It is decoded again when its turn comes. A decoded call is several times as large, and hundreds may wait.
    body: Vec<u8>,
    /// Whether the call's config is the one network that `/delegate` is to run.
    single: bool,
    settings: Arc<Settings>,
    paths: SearchPaths,
    queue: Queue,
    deadline: Deadline,
}

impl Job {
    fn new(daemon: &Daemon, received: ReceivedCall, body: Vec<u8>, single: bool) -> Result<Self> {
        let ReceivedCall { call, mut paths, time_left, .. } = received;
        let settings = if single { daemon.settings() } else { daemon.config.settings(&call.config)?.into() };
        // Only the shim has the runtime's PATH, and an older one does not send it.
        if !single && paths.path.is_some() {
            daemon.set_search_paths(&paths);
        } else {
            paths.path = daemon.search_paths().path;
        }
        let deadline = Deadline::of(call.verb, &settings).within(time_left);
        let queue =
            if single { Queue::of_network(call.verb, &call.network) } else { queue_for(daemon, &settings, &call) };
        Ok(Self { body, single, settings, paths, queue, deadline })
    }

    async fn run(self, daemon: &Arc<Daemon>) -> Result<Result<String>, ShuttingDown> {
        let Self { body, single, settings, paths, queue, deadline } = self;
        let (start, cancel_on_drop) = (Instant::now(), CancelOnDrop(Arc::default()));
        let (shared, cancelled) = (Arc::clone(daemon), Arc::clone(&cancel_on_drop.0));
        let work = move || {
            let ReceivedCall { call, request, .. } = protocol::decode_call(&body)?;
            let mut engine = Engine::new(&settings, &shared.host, Some(&shared.api), &paths, deadline);
            engine.cancelled = Some(&cancelled);
            engine.preloads_plugins = shared.limiter.has_only_one_call();
            let result = if single { engine.serve_delegate(&call, &request) } else { engine.serve(&call) }?;
            protocol::encode_result(result.as_ref())
        };
        let outcome = daemon.limiter.run(&queue, deadline, work).await.ok_or(ShuttingDown)?;
        daemon.metrics.calls.observe(queue.verb.as_str(), outcome.is_ok(), start.elapsed());
        Ok(outcome)
    }
}

fn queue_for(daemon: &Daemon, settings: &Settings, call: &Call) -> Queue {
    let Some(PodId { namespace, name, .. }) = PodId::of_call(call) else { return Queue::of_node(call.verb) };
    let watched = || daemon.api.pods.get(&namespace, &name).map(|pod| NetworkAnnotations::of_pod(&pod));
    Queue::of_pod(call.verb, settings, &namespace, NetworkAnnotations::of_call(call).or_else(watched).as_ref())
}
