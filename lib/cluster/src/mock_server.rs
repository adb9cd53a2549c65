//! A stand-in for the API server in unit tests.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use http::{Request, Response};
use kube::Client;
use kube::client::Body;
use serde_json::Value;

/// A client whose requests get `replies` in order, and then no answer. The list has the URI of each request.
pub(crate) fn replying(replies: Vec<(u16, Value)>) -> (Client, Arc<Mutex<Vec<String>>>) {
    let (uris, mut replies) = (Arc::new(Mutex::new(Vec::new())), replies.into_iter());
    let log = Arc::clone(&uris);
    let serve = move |request: Request<Body>| {
        log.lock().unwrap().push(request.uri().to_string());
        let reply = replies.next();
        async move {
            let Some((code, body)) = reply else { return std::future::pending().await };
            let body = Body::from(format!("{body}\n").into_bytes());
            Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
        }
    };
    (Client::new(tower::service_fn(serve), "default"), uris)
}
