//! When a plugin must have answered.
//!
//! A plugin that is killed at its caller's timeout cannot say what it was waiting for. So a caller with a timeout puts
//! a slightly earlier deadline in the plugin's environment, where the plugin's own delegates inherit it, also through
//! plugins that are not Braid's.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// Holds the deadline, in milliseconds of `CLOCK_MONOTONIC`.
pub(crate) const VARIABLE: &str = "BRAID_PLUGIN_DEADLINE";

/// The most of a timeout that is kept back for undoing the work and printing the error.
const LONGEST_MARGIN: Duration = Duration::from_secs(5);

/// When this process should stop waiting and report why, if its caller has said.
pub fn answer_by() -> Option<Instant> {
    let deadline = Duration::from_millis(std::env::var(VARIABLE).ok()?.parse().ok()?);
    Instant::now().checked_add(deadline.saturating_sub(monotonic_now()?))
}

/// `timeout`, or the time left until [`answer_by`] if that is less.
pub fn limit(timeout: Duration) -> Duration {
    answer_by().map_or(timeout, |deadline| timeout.min(deadline.saturating_duration_since(Instant::now())))
}

/// The value of [`VARIABLE`] for a plugin that starts now and is killed after `timeout`.
pub(crate) fn for_timeout(timeout: Duration) -> Option<String> {
    Some((monotonic_now()? + timeout - LONGEST_MARGIN.min(timeout / 4)).as_millis().to_string())
}

fn monotonic_now() -> Option<Duration> {
    clock_gettime(ClockId::CLOCK_MONOTONIC).ok().map(Duration::from)
}
