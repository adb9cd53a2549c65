//! The course of a soak, and how its threads end at the first failure.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use braid_testkit::NODES;

use crate::pod::PODS;
use crate::{Fault, Network, Report, Soak, lock};

const SCAN_PAUSE: Duration = Duration::from_millis(400);
const POLL_PAUSE: Duration = Duration::from_millis(100);
/// Longer than any back-off of a kubelet's, with faults in between.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(420);

/// Unwinds a thread that is waiting when another has failed.
struct Abandoned;

impl Soak {
    /// Churns under faults, deletes every pod, and waits until nothing is left. The error describes each failure.
    pub fn run(&self) -> Result<Report, Vec<String>> {
        self.checking(|| {
            let residents = NODES.map(|node| self.create_pod(&format!("resident-of-{node}"), node, &Network::GENERAL));
            residents.iter().for_each(|pod| drop(self.wait_running(pod)));
            lock(&self.residents).extend(residents);
            self.churn_under_faults();
            self.say("the churn is over");
            lock(&self.residents).iter().for_each(|pod| drop(self.wait_running(pod)));
            self.wait_for_none(|| self.service_differences());
            self.wait("the admission webhook to answer", || self.admission_warns().then_some(()));
            self.settle();
        })?;
        Ok(self.report())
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
            for slot in 0..self.plan.width {
                let random = random.fork();
                scope.spawn(move || self.attempt(|| self.churn(slot, random)));
            }
            scope.spawn(|| self.attempt(|| self.compare_service_until_over()));
            self.attempt(|| {
                if !self.is_current() {
                    self.inject_faults_until(self.plan.upgrade_after, &mut random);
                    self.upgrade();
                }
                self.inject_faults_until(self.plan.lifecycles, &mut random);
            });
            self.over.store(true, Ordering::Relaxed);
        });
    }

    fn inject_faults_until(&self, lifecycles: usize, random: &mut fastrand::Rng) {
        std::thread::scope(|scope| {
            for lane in Fault::LANES {
                let random = random.fork();
                scope.spawn(move || self.attempt(|| self.inject_faults(lane, lifecycles, random)));
            }
        });
        self.pause(Duration::ZERO);
        self.wait_for_lifecycles(lifecycles);
    }

    /// DEL, the nodes' agents and the controller must clean up by themselves. Only then does the reconciler run, to free
    /// what only it can. An entry with no reservation takes two passes, with the grace period between them.
    fn settle(&self) {
        self.wait_for_none(|| {
            self.list(PODS).iter().for_each(|pod| self.delete(PODS, pod, None));
            let left = self.leftovers().into_iter().filter(|thing| !self.is_left_to_reconciler(thing));
            left.map(|thing| format!("left over: {thing}")).collect()
        });
        self.count_addresses_set_aside();
        self.scale_stateful_set_to_zero();
        self.wait_for_none(|| {
            self.reconcile(NODES[0]);
            self.leftovers().iter().map(|thing| format!("left over: {thing}")).collect()
        });
        self.say("nothing is left");
    }

    /// What `find` still gives when the time is up is what the soak fails with.
    fn wait_for_none(&self, find: impl Fn() -> Vec<String>) {
        let (start, mut told) = (Instant::now(), false);
        loop {
            let found = find();
            if found.is_empty() {
                return;
            }
            if start.elapsed() > WAIT_TIMEOUT {
                lock(&self.failures).extend(found);
            } else if start.elapsed() > WAIT_TIMEOUT / 14 && !std::mem::replace(&mut told, true) {
                found.iter().take(10).for_each(|thing| self.say(format_args!("  so far, {thing}")));
            }
            self.pause((start.elapsed() / 10).clamp(Duration::from_secs(1), Duration::from_secs(5)));
        }
    }

    pub(crate) fn pause(&self, time: Duration) {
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
