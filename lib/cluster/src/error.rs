//! Failed requests, sorted by what the caller can do about them.

use std::fmt::Display;
use std::time::{Duration, Instant};

/// Why a request failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Failure {
    NotFound,
    AlreadyExists,
    /// A precondition on the object's version or UID did not hold.
    Conflict,
    /// The object or the patch was refused. A failed `test` in a JSON Patch is this too.
    Invalid,
    /// The credentials were refused.
    Unauthorized,
    /// RBAC or admission does not allow it.
    Forbidden,
    /// The server turned the request away without acting on it.
    Busy,
    /// No answer came, or the server failed midway. A write may or may not have been applied.
    Unavailable,
    /// Anything else, which a retry will not cure.
    Other,
}

/// A failed request. The message gives the cause, then what was being done.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause} (trying to {action})")]
pub struct ApiError {
    pub failure: Failure,
    /// Whether the server itself said no, so that it is there to be asked more.
    pub answered: bool,
    /// When the server wants the next try, if that was too late for the caller to wait for.
    pub retry_at: Option<Instant>,
    cause: String,
    action: String,
}

impl ApiError {
    /// Classifies kube's error. `action` reads like "create IPPool kube-system/10.0.0.0-24".
    pub fn new(action: impl Display, error: &kube::Error) -> Self {
        let (failure, cause) = match error {
            kube::Error::Api(status) => classify_status(status),
            kube::Error::Service(_) | kube::Error::HyperError(_) | kube::Error::ReadEvents(_) => {
                (Failure::Unavailable, format!("the API server is unreachable: {}", root_cause(error)))
            }
            kube::Error::SerdeError(cause) => {
                (Failure::Other, format!("the API server's reply is unreadable: {cause}"))
            }
            other => (Failure::Other, other.to_string()),
        };
        Self {
            failure,
            answered: matches!(error, kube::Error::Api(_)),
            retry_at: None,
            cause,
            action: action.to_string(),
        }
    }

    /// For a request that was given up after `waited`.
    pub fn unanswered(action: impl Display, waited: Duration) -> Self {
        let cause = format!("the API server did not answer in {waited:.1?}");
        Self { failure: Failure::Unavailable, answered: false, retry_at: None, cause, action: action.to_string() }
    }

    pub(crate) fn with_retry_at(self, retry_at: Option<Instant>) -> Self {
        Self { retry_at, ..self }
    }

    /// Whether the same request may succeed later. Refused credentials count, since they are rotated.
    pub fn is_transient(&self) -> bool {
        matches!(self.failure, Failure::Busy | Failure::Unavailable | Failure::Unauthorized)
    }
}

fn classify_status(status: &kube::core::Status) -> (Failure, String) {
    let message = status.message.trim();
    match status.code {
        401 => (Failure::Unauthorized, "the API server refused the credentials as unauthorized".to_owned()),
        403 => (Failure::Forbidden, message.to_owned()),
        404 => (Failure::NotFound, message.to_owned()),
        409 if status.is_already_exists() => (Failure::AlreadyExists, message.to_owned()),
        409 => (Failure::Conflict, message.to_owned()),
        422 => (Failure::Invalid, message.to_owned()),
        429 => (Failure::Busy, format!("the API server is overloaded: {message}")),
        408 | 500.. => (Failure::Unavailable, format!("the API server failed: {message}")),
        code => (Failure::Other, format!("the API server answered {code}: {message}")),
    }
}

/// The layers around it only say that there was an error.
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn only_failures_that_can_pass_are_transient() {
        for (code, reason, failure, transient) in [
            (401, "Unauthorized", Failure::Unauthorized, true),
            (403, "Forbidden", Failure::Forbidden, false),
            (409, "AlreadyExists", Failure::AlreadyExists, false),
            (409, "Conflict", Failure::Conflict, false),
            (429, "TooManyRequests", Failure::Busy, true),
            (504, "Timeout", Failure::Unavailable, true),
        ] {
            let error = ApiError::new("read", &kube::Error::Api(Status::failure("m", reason).with_code(code).boxed()));
            assert_eq!((error.failure, error.is_transient()), (failure, transient), "{reason}");
        }
    }
}
