//! Where the whole machine's time goes while some work runs.

use std::time::{Duration, Instant};

pub(crate) struct Times {
    pub(crate) elapsed: Duration,
    /// The part of `elapsed` that the average processor spent in the kernel.
    pub(crate) in_kernel: Duration,
    /// The part of that in soft interrupts, where the kernel delivers packets.
    pub(crate) on_packets: Duration,
}

impl Times {
    pub(crate) fn of<T>(work: impl FnOnce() -> T) -> Self {
        let (before, started) = (ticks(), Instant::now());
        work();
        let (elapsed, after) = (started.elapsed(), ticks());
        let spent: [f64; 8] = std::array::from_fn(|column| after[column] - before[column]);
        let [_user, _nice, system, _idle, _iowait, irq, softirq, _steal] = spent;
        let share = |part: f64| elapsed.mul_f64(part / spent.iter().sum::<f64>().max(1.0));
        Self { elapsed, in_kernel: share(system + irq + softirq), on_packets: share(softirq) }
    }
}

/// The first columns of all processors' line in /proc/stat.
fn ticks() -> [f64; 8] {
    let stat = std::fs::read_to_string("/proc/stat").expect("the kernel's counters");
    let mut columns = stat.split_whitespace().skip(1).map(|column| column.parse().expect("a number"));
    std::array::from_fn(|_| columns.next().expect("eight columns"))
}
