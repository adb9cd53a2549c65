//! Whether an operation that failed is tried again within the same call.

use std::time::{Duration, Instant};

use braid_cluster::{ApiError, Failure};

use crate::error::IpamClaimFault;
use crate::{Error, Store};

pub(super) struct Retries {
    started: Instant,
    /// When the last try began.
    tried: Instant,
    pause: Duration,
}

impl Retries {
    pub(super) fn start() -> Self {
        Self { started: Instant::now(), tried: Instant::now(), pause: Duration::from_millis(100) }
    }

    /// Pauses and says yes for a dropped connection or a busy server. An outage is for the caller to hear about.
    pub(super) async fn allow(&mut self, error: &Error, store: &Store) -> bool {
        let replied = store.api.last_reply();
        let server_is_there = replied > self.tried && replied.elapsed() < Duration::from_secs(3);
        if let Error::Api(ApiError { retry_at: Some(at), .. }) = error {
            self.pause = self.pause.max(at.saturating_duration_since(Instant::now()));
        }
        let limit = match error {
            Error::Api(error) if error.failure == Failure::Busy => Duration::from_secs(30),
            Error::Api(error) if error.is_transient() && !error.answered && server_is_there => Duration::from_secs(60),
            Error::Api(error) if error.is_transient() => Duration::from_secs(1),
            // KubeVirt makes the pod and its IPAMClaim at about the same time.
            Error::IpamClaim { fault: IpamClaimFault::Missing, .. } => Duration::from_secs(4),
            Error::IpamClaim { fault: IpamClaimFault::Changed, .. } => Duration::from_secs(30),
            _ => return false,
        };
        if self.started.elapsed() + self.pause > limit {
            return false;
        }
        tokio::time::sleep(self.pause.mul_f64(1.0 + fastrand::f64() / 2.0)).await;
        (self.pause, self.tried) = (self.pause * 3, Instant::now());
        true
    }
}
