//! Pods that come and go. Each slot runs one pod after another until the soak is over.

use std::time::Duration;

use braid_testkit::NODES;
use fastrand::Rng;

use crate::report::LIFECYCLES;
use crate::{Network, Pod, Soak};

/// Of this many slots, one is a StatefulSet's replica and one a virtual machine.
const SLOTS_IN_GROUP: usize = 8;

impl Soak {
    pub(crate) fn churn(&self, slot: usize, mut random: Rng) {
        // A slot mostly keeps to one node, so that the other's outage does not hold it up.
        let home = NODES[slot % NODES.len()];
        let (mut generation, mut node) = (0, home);
        while !self.is_over() {
            // Each turn has its own choices, so that one which a fault or the upgrade changes does not shift the rest.
            let mut random = random.fork();
            match slot % SLOTS_IN_GROUP {
                0 => self.run_replica(slot / SLOTS_IN_GROUP, &mut random),
                1 if self.is_current() => self.run_virtual_machine(&mut random),
                _ if self.run_pod(&format!("churn-{slot}-{generation}"), node, &mut random) => {
                    // The next pod takes the name at once, as a StatefulSet's would, while this one may still run.
                    node = NODES[random.usize(..NODES.len())];
                }
                _ => (generation, node) = (generation + 1, home),
            }
        }
    }

    /// Says whether it was deleted by force.
    fn run_pod(&self, name: &str, node: &'static str, random: &mut Rng) -> bool {
        let mut networks = Network::draw(random);
        let [is_cut_short, is_forced, plugs, unplugs, is_looked_up] =
            [20, 5, 12, 2, 4].map(|odds| random.u8(..odds) == 0);
        // No ADD may be under way while `network_name` changes. That of a pod which is cut short can outlast the pod.
        let no_rename = self.renaming.try_read().ok().filter(|_| !is_cut_short);
        networks.retain(|network| *network != Network::Edited || no_rename.is_some());
        let pod = self.create_pod(name, node, &networks);
        drop(no_rename);
        if is_cut_short {
            std::thread::sleep(Duration::from_millis(random.u64(..1500)));
        } else {
            self.wait_running(&pod);
            if plugs {
                self.hot_plug(&pod, true);
                self.count("features.hot-plugs", 1);
            }
            if plugs && unplugs {
                self.hot_plug(&pod, false);
                self.count("features.unplugs", 1);
            }
            if is_looked_up && pod.tag.networks.contains(&Network::NodeAccess) {
                self.wait_published(&pod);
            }
            self.stay(&pod, random);
        }
        if is_forced {
            self.force_delete_pod(&pod);
        } else {
            self.delete_pod(&pod);
        }
        if is_cut_short {
            self.count("pods.cut-short", 1);
        } else {
            self.count_lifecycle(&pod, is_forced);
        }
        is_forced
    }

    /// After a forced deletion the next replica must wait for its addresses, which takes the kubelet another try.
    fn run_replica(&self, ordinal: usize, random: &mut Rng) {
        let (node, is_forced) = (NODES[random.usize(..NODES.len())], random.u8(..10) == 0);
        let pod = self.create_replica(ordinal, node);
        self.wait_running(&pod);
        self.stay(&pod, random);
        if is_forced {
            self.force_delete_pod(&pod);
        } else {
            self.delete_pod_and_wait(&pod);
        }
        self.count_lifecycle(&pod, is_forced);
    }

    /// It restarts or migrates a few times. Its claim goes before or after its last pod.
    fn run_virtual_machine(&self, random: &mut Rng) {
        let (claim, mut nodes) = (self.create_claim(), NODES);
        random.shuffle(&mut nodes);
        let mut pod = self.create_launcher(claim, nodes[0], false);
        self.wait_running(&pod);
        for _ in 0..random.u8(1..=4) {
            self.stay(&pod, random);
            let next = if random.bool() {
                nodes.reverse();
                self.migrate(claim, &pod, nodes[0])
            } else {
                self.delete_pod_and_wait(&pod);
                random.shuffle(&mut nodes);
                self.create_launcher(claim, nodes[0], false)
            };
            self.count_lifecycle(&std::mem::replace(&mut pod, next), false);
            self.wait_running(&pod);
        }
        let claim_goes_first = random.bool();
        claim_goes_first.then(|| self.discard(claim, None));
        self.delete_pod(&pod);
        (!claim_goes_first).then(|| self.discard(claim, None));
        self.count_lifecycle(&pod, false);
        self.count("features.claims", 1);
    }

    fn migrate(&self, claim: u64, source: &Pod, to: &'static str) -> Pod {
        let target = self.create_launcher(claim, to, true);
        self.wait_running(&target);
        self.end_migration(&target);
        self.delete_pod_and_wait(source);
        self.count("features.migrations", 1);
        target
    }

    /// If a fault breaks the pod meanwhile, half the time it is kept until it is whole again.
    fn stay(&self, pod: &Pod, random: &mut Rng) {
        std::thread::sleep(Duration::from_millis(random.u64(..1500)));
        if random.bool() {
            self.wait_running(pod);
        }
    }

    fn count_lifecycle(&self, pod: &Pod, is_forced: bool) {
        self.count(LIFECYCLES, 1);
        self.count("pods.forced", is_forced.into());
        pod.tag.networks.iter().for_each(|network| self.count(&format!("networks.{}", network.name()), 1));
    }
}
