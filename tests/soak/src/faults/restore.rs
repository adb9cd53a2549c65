//! etcd goes back to a snapshot, and so forgets addresses that running pods have.

use braid_testkit::NODES;

use super::Choices;
use crate::leftovers::RESERVATIONS;
use crate::{Network, Pod, Soak, lock};

impl Soak {
    /// Pods that are newer than the snapshot end with the restore. So each node also gets one that is in the snapshot,
    /// and takes its addresses only afterwards.
    pub(super) fn restore_etcd(&self, choices: &Choices) {
        // A node that is cut off could not claim its addresses again, and its taint would come back with the snapshot.
        let _no_node_fault = lock(&self.node_fault);
        let gate = format!("/root/gate-{}", self.next_serial());
        let survivors = NODES.map(|node| self.create_gated_pod(&format!("survivor-on-{node}"), node, &gate));
        self.checker.expectations().forget_kept_addresses(u64::MAX);
        let snapshot = self.cluster.snapshot();
        for node in NODES {
            std::fs::write(self.cluster.node_path(node, &gate), "").expect("the file is made");
        }
        let sandboxes = survivors.each_ref().map(|pod| self.wait_running(pod));
        std::thread::sleep(choices.outage);

        self.keeping_objects(|| {
            self.cluster.restore(&snapshot);
            self.note_restored_entries();
        });
        for (pod, before) in survivors.iter().zip(sandboxes) {
            self.wait_for_reservations(pod);
            assert!(before.still_runs(), "{before} has not outlived the restore");
        }
        survivors.iter().for_each(|pod| self.delete_pod(pod));
        self.checker.expectations().forget_kept_addresses(self.next_serial());
    }

    fn wait_for_reservations(&self, pod: &Pod) {
        let (sandbox, owner) = (self.wait_running(pod), format!("default/{}", pod.tag.name));
        for network in [Network::Auto, Network::Pool, Network::PerAddress, Network::NodeAccess, Network::ByNode] {
            for address in &sandbox.interfaces[network.name()].addresses {
                let path = format!("{RESERVATIONS}/{}", address.to_string().replace(':', "-"));
                self.wait(&format!("{sandbox} to have {address} reserved again"), || {
                    self.get(&path).filter(|reservation| reservation["spec"]["podref"] == owner.as_str())
                });
            }
        }
    }
}
