//! Connections to the API server, and noticing that one has died.

use std::sync::Arc;
use std::time::Duration;

use http::uri::Scheme;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::legacy::{Builder, Client as Pool};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder, ServiceExt};

use crate::request::is_watch;

/// An API server that is down must be reported within seconds. This covers the TLS handshake too, which a node that is
/// starting many pods at once can be slow to finish.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(7);
/// A connection that has been quiet for this long is probed, and is dead if the answer takes as long again.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
/// The most that the server may send ahead of a watcher's reading.
const WATCH_WINDOW: u32 = 256 << 10;

type Connector = TimeoutConnector<HttpsConnector<HttpConnector>>;

/// Differs from kube's own client in four ways:
///
/// - It retries nothing. A hidden retry would keep the caller from knowing that a write may have been applied twice.
/// - It uses no proxy. Plugins inherit the runtime's `HTTPS_PROXY`, which is meant for pulling images.
/// - It sends at once. Nagle's algorithm would hold a connection's first request until the server has acknowledged the
///   end of the TLS handshake, which the server puts off for 40 ms.
/// - It pings the server under each watch.
pub(crate) fn client_for(config: Config) -> Result<Client, BoxError> {
    let pool = Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector(&config, &[])?);
    let (shared, namespace) = (Arc::new(config.clone()), config.default_namespace.clone());
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |request| send(Arc::clone(&shared), pool.clone(), request));
    Ok(Client::new(service, namespace))
}

/// A watch gets an HTTP/2 connection of its own, for the sake of its pings. They cost the server no request, and unlike
/// TCP's probes they are not answered by a load balancer that has lost the server, or by a frozen server's kernel.
async fn send(
    config: Arc<Config>,
    pool: Pool<Connector, Body>,
    request: Request<Body>,
) -> Result<Response<Incoming>, BoxError> {
    if is_watch(&request) && request.uri().scheme() == Some(&Scheme::HTTPS) {
        let stream = connector(&config, &["h2", "http/1.1"])?.oneshot(request.uri().clone()).await?;
        if stream.connected().is_negotiated_h2() {
            let mut options = http2::Builder::new(TokioExecutor::new());
            options.timer(TokioTimer::new()).initial_stream_window_size(WATCH_WINDOW);
            options
                .keep_alive_interval(KEEPALIVE_AFTER)
                .keep_alive_timeout(KEEPALIVE_AFTER)
                .keep_alive_while_idle(true);
            let (mut sender, connection) = options.handshake(stream).await?;
            // It ends with the response's body, which also reports its failure.
            tokio::spawn(connection);
            return Ok(sender.send_request(request).await?);
        }
    }
    Ok(pool.request(request).await?)
}

fn connector(config: &Config, protocols: &[&str]) -> Result<Connector, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // Otherwise each pooled connection to a server that has vanished would cost a request its whole timeout.
    tcp.set_keepalive(Some(KEEPALIVE_AFTER));
    tcp.set_keepalive_interval(Some(KEEPALIVE_AFTER / 4));
    tcp.set_keepalive_retries(Some(4));
    let mut tls = config.rustls_client_config()?;
    tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    let server_name: Arc<dyn ResolveServerName + Send + Sync> = match config.tls_server_name.clone() {
        Some(name) => Arc::new(FixedServerNameResolver::new(name.try_into()?)),
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    let mut connector = TimeoutConnector::new(HttpsConnector::new(tcp, tls, false, server_name));
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    Ok(connector)
}
