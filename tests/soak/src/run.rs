//! The course of a soak, and how its threads end at the first failure.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use braid_testkit::NODES;

use crate::pod::PODS;
use crate::{Fault, Network, Soak, lock};

const SCAN_PAUSE: Duration = Duration::from_millis(400);
const POLL_PAUSE: Duration = Duration::from_millis(100);
/// Longer than any back-off of a kubelet's, with faults in between.
const WAIT_TIMEOUT: Duration = Duration::from_secs(420);

/// Unwinds a thread that is waiting when another has failed.
struct Abandoned;

/// What a clean soak did.
#[derive(Debug)]
pub struct Report {
    pub lifecycles: usize,
    pub forced: usize,
    pub cut_short: usize,
    pub faults: BTreeMap<Fault, usize>,
    pub scans: usize,
    /// Leases whose client a power cut or a kill took away. Only the server's clock can end those.
    pub leases_left_to_expire: BTreeMap<Fault, usize>,
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lifecycles, forced, cut_short, faults, scans, leases_left_to_expire } = self;
        let list = |counts: &BTreeMap<Fault, usize>| {
            counts.iter().map(|(fault, count)| format!("{fault:?} {count}")).collect::<Vec<_>>().join(", ")
        };
        writeln!(
            f,
            "Lifecycles: {lifecycles}, of which {forced} ended by force; {cut_short} more pods were cut short"
        )?;
        writeln!(f, "Faults:     {}", list(faults))?;
        writeln!(f, "Scans:      {scans}, with no duplicate address and no missing network")?;
        match list(leases_left_to_expire).as_str() {
            "" => write!(f, "Left over:  nothing"),
            leases => write!(f, "Left over:  nothing but DHCP leases that faults left to expire: {leases}"),
        }
    }
}

impl Soak {
    /// Churns under faults, deletes every pod, and waits until nothing is left. The error describes each failure.
    pub fn run(&self) -> Result<Report, Vec<String>> {
        self.checking(|| {
            let residents = NODES.map(|node| self.create_pod(&format!("resident-of-{node}"), node, &Network::ALL));
            residents.iter().for_each(|pod| drop(self.wait_running(pod)));
            lock(&self.residents).extend(residents);
            self.churn_under_faults();
            self.say("the churn is over");
            lock(&self.residents).iter().for_each(|pod| drop(self.wait_running(pod)));
            self.settle();
        })?;
        let count = |counter: &std::sync::atomic::AtomicUsize| counter.load(Ordering::Relaxed);
        Ok(Report {
            lifecycles: self.lifecycles(),
            forced: count(&self.pod_counts.forced),
            cut_short: count(&self.pod_counts.cut_short),
            faults: lock(&self.faults).clone(),
            scans: count(&self.checker.scans),
            leases_left_to_expire: self.checker.server().leases.unreleased().1,
        })
    }

    /// Runs `work` while the checker scans. A violation or a panic ends every wait, and is in the error.
    pub fn checking<T>(&self, work: impl FnOnce() -> T) -> Result<T, Vec<String>> {
        let done = AtomicBool::new(false);
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| {
                self.attempt(|| {
                    while !done.load(Ordering::Relaxed) {
                        let violations = self.violations();
                        lock(&self.failures).extend(violations);
                        self.pause(SCAN_PAUSE);
                    }
                })
            });
            let outcome = self.attempt(work);
            done.store(true, Ordering::Relaxed);
            outcome
        });
        let failures = std::mem::take(&mut *lock(&self.failures));
        outcome.filter(|_| failures.is_empty()).ok_or(failures)
    }

    /// Polls until `check` gives a value. Waiting too long fails the soak.
    pub fn wait<T>(&self, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = check() {
                return value;
            }
            assert!(start.elapsed() < WAIT_TIMEOUT, "timed out waiting for {what}");
            self.pause(POLL_PAUSE);
        }
    }

    /// Returns early if the churn is over. A pod that is stuck fails its own wait.
    pub(crate) fn wait_for_lifecycles(&self, count: usize) {
        while self.lifecycles() < count && !self.is_over() {
            self.pause(POLL_PAUSE);
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed) || self.started.elapsed() > self.plan.limit
    }

    fn churn_under_faults(&self) {
        let mut random = fastrand::Rng::with_seed(self.plan.seed);
        std::thread::scope(|scope| {
            let lanes = Fault::LANES.map(|lane| {
                let random = random.fork();
                scope.spawn(move || self.attempt(|| self.inject_faults(lane, random)))
            });
            for slot in 0..self.plan.width {
                let random = random.fork();
                scope.spawn(move || self.attempt(|| self.churn(slot, random)));
            }
            lanes.into_iter().for_each(|lane| drop(lane.join()));
            self.attempt(|| self.wait_for_lifecycles(self.plan.lifecycles));
            self.over.store(true, Ordering::Relaxed);
        });
    }

    /// No reconciler runs now: DEL and the nodes' agents must clean up by themselves.
    fn settle(&self) {
        let start = Instant::now();
        loop {
            self.pause(Duration::from_secs(1));
            self.list(PODS).iter().for_each(|pod| self.delete(PODS, pod, None));
            let left = self.leftovers();
            if left.is_empty() {
                return self.say("nothing is left");
            }
            if start.elapsed() > WAIT_TIMEOUT {
                return lock(&self.failures).extend(left.iter().map(|thing| format!("left over: {thing}")));
            }
            self.pause((start.elapsed() / 10).min(Duration::from_secs(5)));
        }
    }

    fn pause(&self, time: Duration) {
        if !lock(&self.failures).is_empty() {
            resume_unwind(Box::new(Abandoned));
        }
        std::thread::sleep(time);
    }

    fn attempt<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        if let Some(panic) = outcome.as_ref().err().filter(|panic| !panic.is::<Abandoned>()) {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            lock(&self.failures).push(message.unwrap_or("a thread panicked").to_owned());
        }
        outcome.ok()
    }
}
