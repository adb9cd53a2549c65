//! The admission webhook, which gives lint's findings to whoever applies a network, a pod or a workload.
//!
//! Every replica serves it. The chart has the API server ignore its failures, so whatever goes wrong here costs only
//! the findings.

mod certificate;
mod cluster_ranges;
mod registration;
mod review;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use braid_cluster::Pager;
use braid_service::monitor;
use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use self::review::Review;
use super::Controller;

/// An API server opens one for each request that it has in flight.
const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than Go's 90 seconds, so that it is the API server that closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A review holds the new object and the old one, each of at most 3 MiB.
const MAX_BODY_BYTES: usize = 7 << 20;
/// For what a review reads from the API server, within the shortest timeout that a webhook can have.
const READ_TIMEOUT: Duration = Duration::from_millis(700);
/// A config of a megabyte takes a while, so lint runs beside the controller's one thread.
const LINT_THREADS: usize = 2;
const LISTEN_RETRY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "admission")]
pub(super) struct Flags {
    /// Where to serve the admission webhook; empty for nowhere
    #[arg(long, value_name = "[HOST]:PORT", default_value = "")]
    admission_address: String,
    /// Which of lint's findings make the webhook refuse an object
    #[arg(long, value_enum, default_value = "never")]
    admission_refuse: Refuse,
    /// How long each of the webhook's certificates is valid
    #[arg(long, value_name = "SECONDS", default_value_t = 30 * 24 * 3600, value_parser = clap::value_parser!(u32).range(1..))]
    admission_certificate_seconds: u32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Refuse {
    Never,
    Errors,
    /// Errors too
    Warnings,
}

struct Webhook {
    controller: Arc<Controller>,
    refuse: Refuse,
    pager: Pager,
    cluster_ranges: cluster_ranges::Cache,
    lint_threads: Arc<Semaphore>,
    credentials: Mutex<Credentials>,
}

/// How the webhook and the API server know each other.
#[derive(Default)]
struct Credentials {
    server: Option<Arc<ServerConfig>>,
    path: Option<String>,
}

/// Serves for ever if the flags ask for it. A failure is logged, and leaves the controller's other loops running.
pub(super) async fn run(controller: &Arc<Controller>, flags: &Flags, namespace: &str) {
    if flags.admission_address.is_empty() {
        return;
    }
    let mut has_failed = false;
    let listener = loop {
        match monitor::listen(&flags.admission_address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_failed, true) => {
                let (address, cause) = (&flags.admission_address, error.cause());
                controller.note_failure(&format_args!(
                    "cannot serve admission on {address}: {cause}; free the port, or choose another"
                ));
            }
            Err(_) => {}
        }
        tokio::time::sleep(LISTEN_RETRY).await;
    };
    controller.networks.start();
    let webhook = Arc::new(Webhook {
        controller: Arc::clone(controller),
        refuse: flags.admission_refuse,
        pager: Pager::new(controller.store.api.client.clone(), READ_TIMEOUT),
        cluster_ranges: cluster_ranges::Cache::default(),
        lint_threads: Arc::new(Semaphore::new(LINT_THREADS)),
        credentials: Mutex::default(),
    });
    let lifetime = Duration::from_secs(flags.admission_certificate_seconds.into());
    tokio::select! {
        () = monitor::accept(listener, MAX_CONNECTIONS, |stream| Arc::clone(&webhook).serve(stream)) => {}
        Err(error) = registration::keep(&webhook, namespace, lifetime) => {
            controller.metrics.admission_registered.set(0);
            controller.note_failure(&format_args!("admission has stopped, for want of a certificate: {error}"));
        }
    }
}

impl Webhook {
    fn credentials(&self) -> MutexGuard<'_, Credentials> {
        self.credentials.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let Some(server) = self.credentials().server.clone() else { return };
        let _ = stream.set_nodelay(true);
        let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(server).accept(stream)).await
        else {
            return;
        };
        let service = service_fn(|request| {
            let webhook = Arc::clone(&self);
            async move { Ok::<_, Infallible>(respond(webhook.answer(request).await)) }
        });
        let mut options = http1::Builder::new();
        options.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(64 << 10);
        // A client that goes away or dawdles is not our fault.
        let _ = options.serve_connection(TokioIo::new(stream), service).await;
    }

    async fn answer(self: Arc<Self>, request: http::Request<Incoming>) -> Result<String, StatusCode> {
        if !self.credentials().path.as_ref().is_some_and(|path| is_same_secret(path, request.uri().path())) {
            return Err(StatusCode::NOT_FOUND);
        }
        let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await;
        let body = body.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?.to_bytes();
        let Review { request } = serde_json::from_slice(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
        let named = request.named_networks(&self.controller.networks, &self.pager).await;
        let cluster = if request.is_network() {
            self.cluster_ranges.get(&self.controller.store.api.client, READ_TIMEOUT).await
        } else {
            Arc::default()
        };
        let thread = Arc::clone(&self.lint_threads).acquire_owned().await;
        let lint = tokio::task::spawn_blocking(move || {
            let (_thread, findings) = (thread, request.findings(&self.controller.networks, named, &cluster));
            let is_clean = findings.is_empty();
            let answer = request.answer(findings, self.refuse);
            let is_allowed = answer["response"]["allowed"] == true;
            let outcome = if is_clean {
                "clean"
            } else if is_allowed {
                "warned"
            } else {
                "refused"
            };
            tracing::debug!(outcome, "reviewed {}", request.subject());
            self.controller.metrics.admission_reviews.get_or_create(&[("outcome", outcome)]).inc();
            answer.to_string()
        });
        lint.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    }
}

/// Takes the same time wherever they differ.
fn is_same_secret(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.bytes().zip(other.bytes()).fold(0, |differing, (a, b)| differing | (a ^ b)) == 0
}

fn respond(answer: Result<String, StatusCode>) -> Response<Full<Bytes>> {
    let status = answer.as_ref().err().copied().unwrap_or(StatusCode::OK);
    let mut response = Response::new(Full::from(answer.unwrap_or_default()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
