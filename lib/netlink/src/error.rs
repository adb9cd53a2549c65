//! What can go wrong, with the operation and the object in every message.

use std::path::PathBuf;

use braid_cni::Code;
use nix::errno::Errno;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("link {0:?} does not exist")]
    NoSuchLink(String),
    /// The path is absent, or is the plain file that an unmounted namespace leaves.
    #[error("network namespace {0:?} does not exist")]
    NoSuchNamespace(PathBuf),
    #[error("{} while {operation}", detail.as_deref().unwrap_or(errno.desc()))]
    Kernel {
        operation: String,
        errno: Errno,
        /// The kernel's own explanation (an extended acknowledgement), which says more than the errno.
        detail: Option<String>,
    },
    #[error("the kernel's tables kept changing while {operation}; try again")]
    Interrupted { operation: String },
    #[error("unreadable answer from the kernel while {operation}: {reason}")]
    Unreadable { operation: String, reason: String },
}

impl Error {
    /// The kernel's error number, for callers to whom "exists" or "gone" is success.
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::NoSuchLink(_) => Some(Errno::ENODEV),
            Self::Kernel { errno, .. } => Some(*errno),
            Self::NoSuchNamespace(_) | Self::Interrupted { .. } | Self::Unreadable { .. } => None,
        }
    }

    pub(crate) fn io(operation: impl Into<String>, error: &std::io::Error) -> Self {
        let errno = error.raw_os_error().map_or(Errno::EIO, Errno::from_raw);
        Self::Kernel { operation: operation.into(), errno, detail: None }
    }

    pub(crate) fn unreadable(operation: &str, reason: impl ToString) -> Self {
        Self::Unreadable { operation: operation.to_owned(), reason: reason.to_string() }
    }
}

impl From<Error> for braid_cni::Error {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::NoSuchNamespace(_) => Code::INVALID_NETNS,
            Error::Interrupted { .. } => Code::TRY_AGAIN,
            Error::NoSuchLink(_) | Error::Kernel { .. } | Error::Unreadable { .. } => Code::OTHER,
        };
        Self::new(code, error)
    }
}

/// Turns the errors that mean "already done" into success, which makes removals repeatable.
pub(crate) fn ignore_errors(result: Result<()>, harmless: &[Errno]) -> Result<()> {
    match result {
        Err(error) if error.errno().is_some_and(|errno| harmless.contains(&errno)) => Ok(()),
        other => other,
    }
}
