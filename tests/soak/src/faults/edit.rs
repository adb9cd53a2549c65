//! Edits of a network that is in use.

use std::sync::PoisonError;
use std::time::Duration;

use serde_json::json;

use crate::networks::{DEFINITIONS, EditedRange};
use crate::{Network, Soak, lock};

/// How long the nodes get to learn of an edit. The kernel cannot show when they have.
const PROPAGATION: Duration = Duration::from_secs(5);

impl Soak {
    pub(super) fn edit_network(&self, edit: impl FnOnce(&mut EditedRange)) {
        // A restore would undo the edit, and a node that is cut off would not hear of it.
        let _no_node_fault = lock(&self.node_fault);
        self.write_edit(edit);
    }

    /// No ADD of the network is under way meanwhile: docs/whereabouts.md names that as a limit.
    pub(super) fn rename_network(&self) {
        let _no_node_fault = lock(&self.node_fault);
        let _no_new_pods = self.renaming.write().unwrap_or_else(PoisonError::into_inner);
        self.wait("the edited network's pods to run", || {
            let mut pods = self.wanted_pods().into_iter().filter(|pod| pod.networks.contains(&Network::Edited));
            pods.all(|pod| self.checker.whole(pod.serial).is_some()).then_some(())
        });
        self.write_edit(|range| range.renames += 1);
    }

    fn write_edit(&self, edit: impl FnOnce(&mut EditedRange)) {
        let (mut range, _) = self.checker.expectations().edited.take().unwrap_or_default();
        edit(&mut range);
        let patch = json!({"spec": Network::Edited.definition_with(&range.ipam())["spec"]});
        self.wait("the edit", || self.request("PATCH", &format!("{DEFINITIONS}/{}", Network::Edited.name()), &patch));
        std::thread::sleep(PROPAGATION);
        self.checker.expectations().edited = Some((range, self.next_serial()));
    }
}
