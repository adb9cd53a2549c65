//! A client that outlives its credentials.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use http::{Request, Response, StatusCode};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::error::root_cause;
use crate::transport::client_for;
use crate::with_limits;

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
        client_for(self.config().await?).map_err(|error| self.unusable(root_cause(&*error)))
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

/// Makes a client, with no traffic yet. When the server refuses its credentials, it reads them again and repeats the
/// request once. It also has [limits](with_limits). No request that the server may have acted on is repeated.
///
/// Its default namespace is the service account's, or the context's, or else `kube-system`.
pub async fn connect(credentials: Credentials) -> Result<Client, ConnectError> {
    let first = credentials.load().await?;
    let namespace = first.default_namespace().to_owned();
    let renewing = Arc::new(RenewingClient { credentials, current: Mutex::new(first) });
    Ok(with_limits(Client::new(tower::service_fn(move |request| Arc::clone(&renewing).send(request)), namespace)))
}

struct RenewingClient {
    credentials: Credentials,
    current: Mutex<Client>,
}

impl RenewingClient {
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
