//! The time of one CNI call.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use braid_testkit::Cni;
use serde_json::Value;

use crate::Side;

/// One side's call, which is repeated if it fails.
pub(crate) struct Call {
    pub(crate) cni: Cni,
    is_braid: bool,
}

/// Upstream's, then Braid's.
static FAILED: [AtomicUsize; 2] = [AtomicUsize::new(0), AtomicUsize::new(0)];

impl Call {
    pub(crate) fn new(side: Side<'_>, cni: Cni) -> Self {
        Self { cni, is_braid: side.is_braid }
    }

    /// Under contention upstream's call can fail. It is then repeated, as the kubelet would, and all tries count.
    pub(crate) fn timed(&self, verb: &str) -> (Value, Duration) {
        let mut took = Duration::ZERO;
        for _ in 0..5 {
            let outcome = self.cni.run(verb);
            took += outcome.took;
            match outcome.answer {
                Ok(result) => return (result, took),
                Err(error) => eprintln!("{verb} failed, and is repeated: {}", error.msg),
            }
            FAILED[usize::from(self.is_braid)].fetch_add(1, Ordering::Relaxed);
        }
        panic!("{verb} failed five times")
    }
}

/// How many of the side's calls have failed so far.
pub(crate) fn failed(side: Side<'_>) -> usize {
    FAILED[usize::from(side.is_braid)].load(Ordering::Relaxed)
}
