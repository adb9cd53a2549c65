//! The end of a live migration, from which on the target pod's claimed addresses are its own to use.

use braid_cni::Result;
use braid_netconf::ipam_claim::ClaimReference;
use braid_netlink::{Neighbour, Netlink};

use super::Engine;
use crate::delegate::Delegate;
use crate::ipam_claim::{reference_of, with_reference};

impl Engine<'_> {
    /// Lets the sandbox's silenced links send, and keeps a later repair from silencing them again.
    ///
    /// The record changes last, so a call that is cut short is done again.
    pub(crate) fn end_migration(&self, container_id: &str) -> Result<()> {
        let _lock = self.lock(container_id)?;
        let mut record = self.store.load_by_id(container_id)?;
        let is_silent = |each: &Delegate| reference_of(&each.network).migration_target;
        let Some(first) = record.delegates.iter().find(|each| is_silent(each)) else { return Ok(()) };
        unsilence_links(&self.open_netns(&first.attachment.netns)?)?;
        for delegate in record.delegates.iter_mut().filter(|each| is_silent(each)) {
            let reference = ClaimReference { migration_target: false, ..reference_of(&delegate.network) };
            delegate.network = with_reference(&delegate.network, Some(&reference))?;
            if let Some(cached) = self.runtime.cache.get(&delegate.network.name, &delegate.attachment) {
                self.runtime.cache.put(&delegate.network, &cached.attachment, &cached.result)?;
            }
        }
        tracing::info!(sandbox = container_id, "the migration is over, and the pod's interfaces may send");
        self.store.save(container_id, &record)
    }
}

/// The links are known by their filter, since KubeVirt renames them.
fn unsilence_links(pod: &Netlink) -> Result<()> {
    for link in pod.links()? {
        if pod.is_silenced(&link)? {
            // Announcing empties the neighbour table, in which `nodeAccess` has entries.
            let neighbours = pod.neighbours(&link)?;
            pod.unsilence(&link)?;
            pod.notify_neighbours(&link)?;
            for Neighbour { address, mac, .. } in neighbours.iter().filter(|neighbour| neighbour.permanent) {
                pod.set_neighbour(&link, *address, mac)?;
            }
        }
    }
    Ok(())
}
