//! The memory of a daemon together with the plugins that it is running.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use braid_testkit::Daemon;

const SAMPLE_EVERY: Duration = Duration::from_millis(25);

/// Does `work`, and gives the highest sample in MiB.
///
/// The daemon counts with all that it has resident. Its descendants count with their proportional share, since many
/// copies of one plugin hold its code only once.
pub(super) fn peak_with_children<T>(daemon: &Daemon, work: impl FnOnce() -> T) -> (T, f64) {
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let sampler = scope.spawn(move || {
            let mut peak = 0.0_f64;
            while done.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(daemon.resident_mib() + descendants_mib(&daemon.id().to_string()));
            }
            peak
        });
        let answer = work();
        drop(working);
        (answer, sampler.join().expect("the sampler ends").max(daemon.peak_mib()))
    })
}

/// Any of these processes may end while it is being read, and then counts for nothing.
fn descendants_mib(process: &str) -> f64 {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    children.split_whitespace().map(|child| share_mib(process, child).unwrap_or(0.0) + descendants_mib(child)).sum()
}

fn share_mib(parent: &str, child: &str) -> Option<f64> {
    let command = |process: &str| fs::read(format!("/proc/{process}/cmdline")).ok();
    // Between fork and exec, its memory is the parent's.
    if command(child)? == command(parent)? {
        return None;
    }
    let rollup = fs::read_to_string(format!("/proc/{child}/smaps_rollup")).ok()?;
    let kib: f64 =
        rollup.lines().find_map(|line| line.strip_prefix("Pss:"))?.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}
