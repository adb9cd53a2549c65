//! How long a request may take, and waiting as an overloaded server asks.
//!
//! The client below does the waiting, since only it sees the `Retry-After` header. The caller above sets the limit. kube's
//! API lies between them and passes nothing down, so they share a task-local value.

mod body;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Request, Response, StatusCode};
use kube::Client;
use kube::client::Body;
use tokio::time::{Instant, sleep_until, timeout_at};

use self::body::Limited;
use crate::ApiError;

/// For each try of a request whose caller sets no limit, from the connection to the last byte of the response.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long such a request goes on waiting as it is told.
const DEFAULT_THROTTLING_TIMEOUT: Duration = Duration::from_secs(120);
/// For the server to accept a watch. Until this fails, a watcher takes its objects for current.
const WATCH_START_TIMEOUT: Duration = Duration::from_secs(10);
/// The server usually sends a bookmark each minute, but does not promise to. So a watch that is quiet for longer is not
/// failed but ended, and its watcher starts another where it left off.
const WATCH_IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// For `Retry-After: 0`.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);

tokio::task_local! {
    static CALLER: Arc<Caller>;
}

struct Caller {
    deadline: Instant,
    /// When the server last allowed another try.
    retry_at: Mutex<Option<Instant>>,
}

impl Caller {
    fn retry_at(&self) -> Option<Instant> {
        *self.retry_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Awaits one of kube's calls for at most `timeout`, waits for an overloaded server included, and classifies its failure.
pub async fn request<T>(
    action: impl Display,
    timeout: Duration,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let deadline = (Instant::now() + timeout).into_std();
    request_until(action, deadline, |_| deadline, call).await
}

/// Like [`request`], for a caller that gives up on a silent server sooner than on one that asks it to wait.
///
/// Nothing goes on past `deadline`. A try that was sent at `sent` is given up at `give_up_at(sent)`, which is asked again
/// each second. During a wait that the server asked for, `sent` is the end of that wait.
pub async fn request_until<T>(
    action: impl Display,
    deadline: std::time::Instant,
    give_up_at: impl Fn(std::time::Instant) -> std::time::Instant,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let (started, caller) =
        (Instant::now(), Arc::new(Caller { deadline: deadline.into(), retry_at: Mutex::default() }));
    let mut call = std::pin::pin!(CALLER.scope(Arc::clone(&caller), call));
    loop {
        let sent = caller.retry_at().unwrap_or(started);
        let limit = Instant::from_std(give_up_at(sent.into_std()).min(deadline));
        if limit <= Instant::now() {
            return Err(ApiError::unanswered(action, sent.elapsed()));
        }
        if let Ok(answer) = timeout_at(limit.min(Instant::now() + Duration::from_secs(1)), &mut call).await {
            let retry_at = caller.retry_at().filter(|at| *at > Instant::now()).map(Instant::into_std);
            return answer.map_err(|error| ApiError::new(action, &error).with_retry_at(retry_at));
        }
    }
}

/// Gives each request of `client` a limit, and repeats one that the server turned away with `Retry-After`.
pub fn with_limits(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    Client::new(tower::service_fn(move |request| send(client.clone(), request)), namespace)
}

pub(crate) fn is_watch<B>(request: &Request<B>) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Limited>> {
    let (watch, caller) = (is_watch(&request), CALLER.try_with(Arc::clone).ok());
    let (timeout, throttling) =
        if watch { (WATCH_START_TIMEOUT, WATCH_START_TIMEOUT) } else { (DEFAULT_TIMEOUT, DEFAULT_THROTTLING_TIMEOUT) };
    let deadline = caller.as_ref().map_or(Instant::now() + throttling, |caller| caller.deadline);
    let (head, content) = request.into_parts();
    let content = content.collect_bytes().await?;
    loop {
        let sent = Instant::now();
        // A caller's own timer comes first, and has the better message.
        let limit = if caller.is_some() { deadline + MIN_RETRY_DELAY } else { sent + timeout };
        let copy = Request::from_parts(head.clone(), Body::from(content.clone()));
        let timed_out = || kube::Error::Service(format!("it did not answer in {:.1?}", limit - sent).into());
        let response = timeout_at(limit, client.send(copy)).await.map_err(|_| timed_out())??;
        let retry_at = retry_after(&response).map(|pause| Instant::now() + pause);
        if let Some(caller) = caller.as_ref().filter(|_| retry_at.is_some()) {
            *caller.retry_at.lock().unwrap_or_else(PoisonError::into_inner) = retry_at;
        }
        // If the wait would outlast the caller, the refusal is a better answer than a timeout.
        let Some(retry_at) = retry_at.filter(|at| *at + MIN_RETRY_DELAY < deadline) else {
            return Ok(match watch && response.status().is_success() {
                true => Limited::until_idle_for(response, WATCH_IDLE_TIMEOUT),
                false => Limited::until(response, limit),
            });
        };
        // A body that is read leaves its connection fit for the next try.
        let _ = timeout_at(retry_at, response.into_body().collect_bytes()).await;
        sleep_until(retry_at).await;
    }
}

/// The server sends these two with `Retry-After` when it has not acted on the request, so a write may be repeated too.
fn retry_after<B>(response: &Response<B>) -> Option<Duration> {
    if !matches!(response.status(), StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        return None;
    }
    let seconds: u32 = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()?;
    // The jitter keeps those who were refused together from returning together.
    Some(Duration::from_secs(seconds.into()).max(MIN_RETRY_DELAY) + MIN_RETRY_DELAY.mul_f64(fastrand::f64()))
}
