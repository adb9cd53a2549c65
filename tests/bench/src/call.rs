//! The time of one CNI call.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use braid_testkit::Cni;
use serde_json::Value;

static FAILED: AtomicUsize = AtomicUsize::new(0);

/// Under contention upstream's call can run out of time. It is then repeated, as the kubelet would, and all tries count.
pub(crate) fn timed(call: &Cni, verb: &str) -> (Value, Duration) {
    let mut took = Duration::ZERO;
    for _ in 0..5 {
        let outcome = call.run(verb);
        took += outcome.took;
        match outcome.answer {
            Ok(result) => return (result, took),
            Err(error) => eprintln!("{verb} failed, and is repeated: {}", error.msg),
        }
        FAILED.fetch_add(1, Ordering::Relaxed);
    }
    panic!("{verb} failed five times")
}

/// How many calls have failed so far.
pub(crate) fn failed() -> usize {
    FAILED.load(Ordering::Relaxed)
}
