//! Pods that come and go.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use braid_testkit::NODES;

use crate::{Network, Soak};

/// How the pods so far have ended.
#[derive(Default)]
pub(crate) struct PodCounts {
    /// Seen running with all their networks, and then deleted.
    pub(crate) lifecycles: AtomicUsize,
    /// Those of them that were deleted by force.
    pub(crate) forced: AtomicUsize,
    /// Deleted without waiting for them to run.
    pub(crate) cut_short: AtomicUsize,
}

impl Soak {
    /// Runs one pod after another until the soak is over.
    pub(crate) fn churn(&self, slot: usize, mut random: fastrand::Rng) {
        let count = |counter: &AtomicUsize| _ = counter.fetch_add(1, Ordering::Relaxed);
        // A slot mostly keeps to one node, so that the other's outage does not hold it up.
        let home = NODES[slot % NODES.len()];
        let (mut generation, mut node) = (0, home);
        while !self.is_over() {
            let networks = Network::draw(&mut random);
            let (stay, fate) = (Duration::from_millis(random.u64(..1500)), random.u8(..20));
            let pod = self.create_pod(&format!("churn-{slot}-{generation}"), node, &networks);
            let waits = fate != 0;
            if waits {
                self.wait_running(&pod);
            }
            std::thread::sleep(stay);
            if random.u8(..5) == 0 {
                // The next pod takes the name at once, as a StatefulSet's would, while this one may still run.
                self.force_delete_pod(&pod);
                waits.then(|| count(&self.pod_counts.forced));
                node = NODES[random.usize(..NODES.len())];
            } else {
                self.delete_pod(&pod);
                (generation, node) = (generation + 1, home);
            }
            count(if waits { &self.pod_counts.lifecycles } else { &self.pod_counts.cut_short });
        }
    }
}
