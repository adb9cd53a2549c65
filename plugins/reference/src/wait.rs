//! Waiting for work that the kernel finishes in the background.

use std::time::{Duration, Instant};

use braid_cni::Result;

/// Polls until `done` says so, and reports whether that happened in time.
///
/// Most waits end within a millisecond, so the pause starts far below that and grows with the time spent.
pub(crate) fn until(patience: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    loop {
        let late = start.elapsed() >= patience;
        if done()? {
            return Ok(true);
        }
        if late {
            return Ok(false);
        }
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_micros(100), Duration::from_millis(20)));
    }
}
