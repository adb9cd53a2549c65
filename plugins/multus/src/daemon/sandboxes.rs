//! Which pod each recorded sandbox belongs to. The records say so, whoever wrote them, so no runtime is asked.

use std::collections::HashMap;

use braid_cluster::Pod;
use braid_cni::Result;

use crate::engine::Engine;
use crate::pod::PodId;

/// The pod and the network namespace of each sandbox, by container id. Neither ever changes.
#[derive(Default)]
pub(super) struct Sandboxes(HashMap<String, (PodId, String)>);

impl Sandboxes {
    /// Reads the records that have appeared, and forgets those that have gone.
    pub(super) fn refresh(&mut self, engine: &Engine<'_>) -> Result<()> {
        let mut current = HashMap::new();
        for container_id in engine.store().sandboxes()? {
            let read = || {
                let first = engine.store().load_by_id(&container_id).ok()?.delegates.into_iter().next()?;
                Some((first.pod()?, first.attachment.netns))
            };
            if let Some(known) = self.0.remove(&container_id).or_else(read) {
                current.insert(container_id, known);
            }
        }
        self.0 = current;
        Ok(())
    }

    /// The sandbox in which `pod` is running.
    pub(super) fn of(&self, engine: &Engine<'_>, pod: &Pod) -> Option<String> {
        let mut all = self.0.iter();
        all.find(|(_, (owner, netns))| owner.matches(pod) && engine.is_alive(netns)).map(|(id, _)| id.clone())
    }

    /// The pod of a sandbox that still exists.
    pub(super) fn owner(&self, engine: &Engine<'_>, container_id: &str) -> Option<PodId> {
        self.0.get(container_id).filter(|(_, netns)| engine.is_alive(netns)).map(|(owner, _)| owner.clone())
    }
}
