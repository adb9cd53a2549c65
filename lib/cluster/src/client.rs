//! A client that outlives its credentials.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http::{Request, Response, StatusCode};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use crate::error::root_cause;

/// An API server that is down must be reported within seconds. This covers the TLS handshake too, which a node that is
/// starting many pods at once can be slow to finish.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(7);

/// Where the server's address and our identity come from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Credentials {
    /// The pod's service account.
    InCluster,
    /// The current context of a kubeconfig file.
    Kubeconfig(PathBuf),
}

/// Credentials that could not be loaded.
#[derive(Debug, thiserror::Error)]
#[error("cannot load {what}: {cause}")]
pub struct ConnectError {
    what: String,
    cause: String,
}

impl Credentials {
    /// The file at `path`, or the service account if there is no path or it is empty.
    pub fn from_flag(path: Option<impl Into<PathBuf>>) -> Self {
        path.map(Into::into).filter(|path| !path.as_os_str().is_empty()).map_or(Self::InCluster, Self::Kubeconfig)
    }

    async fn load(&self) -> Result<Client, ConnectError> {
        client_for(self.config().await?).map_err(|error| self.unusable(root_cause(&error)))
    }

    async fn config(&self) -> Result<Config, ConnectError> {
        let Self::Kubeconfig(path) = self else {
            return Config::incluster().map_err(|error| self.unusable(error.to_string()));
        };
        let mut file = Kubeconfig::read_from(path).map_err(|error| match error {
            kube::config::KubeconfigError::ReadConfig(cause, _) => self.unusable(cause.to_string()),
            // The parser's message quotes the file, token and all.
            _ => self.unusable("it is not a valid kubeconfig".to_owned()),
        })?;
        for context in file.contexts.iter_mut().filter_map(|named| named.context.as_mut()) {
            context.namespace = context.namespace.take().filter(|name| !name.is_empty()).or(Some("kube-system".into()));
        }
        let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        config.map_err(|error| self.unusable(error.to_string()))
    }

    fn unusable(&self, cause: String) -> ConnectError {
        let what = match self {
            Self::InCluster => "the service account's credentials".to_owned(),
            Self::Kubeconfig(path) => format!("kubeconfig {}", path.display()),
        };
        ConnectError { what, cause }
    }
}

/// Differs from kube's own client in three ways:
///
/// - It retries nothing. A hidden retry would keep the caller from knowing that a write may have been applied twice.
/// - It uses no proxy. Plugins inherit the runtime's `HTTPS_PROXY`, which is meant for pulling images.
/// - It sends at once. Nagle's algorithm would hold a connection's first request until the server has acknowledged the
///   end of the TLS handshake, which the server puts off for 40 ms.
fn client_for(config: Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.set_write_timeout(config.write_timeout);
    let mut pool = hyper_util::client::legacy::Builder::new(TokioExecutor::new());
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool.pool_timer(TokioTimer::new()).build(connector));
    Ok(Client::new(service, config.default_namespace))
}

/// Makes a client, with no traffic yet. When the server refuses its credentials, it reads them again and repeats the
/// request once. Nothing else is retried.
///
/// Its default namespace is the service account's, or the context's, or else `kube-system`.
pub async fn connect(credentials: Credentials) -> Result<Client, ConnectError> {
    let first = credentials.load().await?;
    let namespace = first.default_namespace().to_owned();
    let renewing = Arc::new(Renewing { credentials, current: Mutex::new(first) });
    Ok(Client::new(tower::service_fn(move |request| Arc::clone(&renewing).send(request)), namespace))
}

struct Renewing {
    credentials: Credentials,
    current: Mutex<Client>,
}

impl Renewing {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, kube::Error> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let copy = || Request::from_parts(head.clone(), Body::from(body.clone()));
        let client = self.current.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let response = client.send(copy()).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        match self.credentials.load().await {
            Ok(renewed) => {
                *self.current.lock().unwrap_or_else(PoisonError::into_inner) = renewed.clone();
                renewed.send(copy()).await
            }
            Err(error) => {
                tracing::warn!("{error}");
                Ok(response)
            }
        }
    }
}
