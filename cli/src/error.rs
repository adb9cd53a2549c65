//! Why a command gave no answer.

use std::io;
use std::path::PathBuf;

use braid_cluster::ApiError;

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
    /// The command ran, and there is no such object or it declines to act.
    #[error("{0}")]
    Declined(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
