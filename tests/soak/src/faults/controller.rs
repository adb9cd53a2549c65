//! Faults of braid-controller, which has a replica on each node.

use std::time::Duration;

use braid_testkit::NODES;

use super::Choices;
use crate::{Soak, kernel};

/// Longer than the leader's Lease and than its promise to mirror, so that it wakes up having lost both.
const PAUSE: Duration = Duration::from_secs(30);

/// A replica's node, and its process id there.
type Replica = (&'static str, u32);

impl Soak {
    pub(super) fn kill_controller(&self, mut choices: Choices) {
        for (node, id) in self.leader_or_all_replicas(&mut choices) {
            self.signal("KILL", (node, id));
            self.wait(&format!("the controller on {node} to end"), || {
                (self.controller_on(node) != Some((node, id))).then_some(())
            });
        }
    }

    pub(super) fn pause_controller(&self, mut choices: Choices) {
        let replicas = self.leader_or_all_replicas(&mut choices);
        replicas.iter().for_each(|replica| self.signal("STOP", *replica));
        std::thread::sleep(PAUSE + choices.outage);
        replicas.iter().for_each(|replica| self.signal("CONT", *replica));
    }

    /// Without the leader, the other replica takes over. Without both, the nodes go back to writing the pools.
    fn leader_or_all_replicas(&self, choices: &mut Choices) -> Vec<Replica> {
        let leads = |node: &&str| {
            let script = "curl -fsS --max-time 5 http://127.0.0.1:9634/metrics | grep -x 'braid_controller_leader 1'";
            self.cluster.try_on_node(node, script).is_ok()
        };
        let leader = self.wait("a controller to lead", || self.controller_on(NODES.into_iter().find(leads)?));
        let others = NODES.into_iter().filter(|node| *node != leader.0).filter_map(|node| self.controller_on(node));
        let replicas = if choices.random.bool() { vec![leader] } else { others.chain([leader]).collect() };
        self.say(format_args!("  the leader is on {}; replicas hit: {}", leader.0, replicas.len()));
        replicas
    }

    fn controller_on(&self, node: &'static str) -> Option<Replica> {
        Some((node, kernel::process_id(&kernel::root(&self.cluster, node)?, "/braid-controller\0")?))
    }

    /// The other lane may have cut the node's power meanwhile, and then there is nothing to signal.
    fn signal(&self, signal: &str, (node, id): Replica) {
        if self.controller_on(node) == Some((node, id))
            && let Err(error) = self.cluster.try_on_node(node, &format!("kill -{signal} {id}"))
        {
            assert_ne!(self.controller_on(node), Some((node, id)), "SIG{signal} was not sent: {error}");
        }
    }
}
