//! Why a command gave no answer.

use std::io;
use std::path::PathBuf;

use braid_cluster::{ApiError, Failure};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{0} holds nothing to check")]
    Empty(String),
    #[error("{0}")]
    Kubeconfig(String),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Store(#[from] braid_ipam::Error),
    #[error("cannot print the answer: {0}")]
    Print(io::Error),
    #[error("cannot start: {0}")]
    Start(io::Error),
    #[error("cannot write a probe's manifest: {0}")]
    Manifest(serde_json::Error),
    /// The command cannot do what the flags ask for.
    #[error("{0}")]
    Usage(String),
    #[error(
        "this command must read the whole cluster, and you may not. Within one namespace, `status` shows its networks \
         and `pod NAME` a pod's addresses; `lint` and `check` work there too. The server said: {0}"
    )]
    NeedsCluster(ApiError),
    /// By this signal.
    #[error("interrupted")]
    Interrupted(i32),
    /// The command ran, and there is no such object or it declines to act.
    #[error("{0}")]
    Declined(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    fn refusal(&self) -> Option<&ApiError> {
        match self {
            Self::Api(error) | Self::Store(braid_ipam::Error::Api(error)) => Some(error),
            _ => None,
        }
        .filter(|error| error.failure == Failure::Forbidden)
    }

    /// For a command that reads every namespace whatever `-n` says.
    pub(crate) fn across_cluster(self) -> Self {
        self.refusal().cloned().map_or(self, Self::NeedsCluster)
    }
}

/// `None` if the user may not, for a command that can do without.
pub(crate) fn permitted<T>(outcome: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match outcome.map_err(Into::into) {
        Err(error) if error.refusal().is_some() => Ok(None),
        outcome => outcome.map(Some),
    }
}
