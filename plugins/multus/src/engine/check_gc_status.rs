//! CHECK, GC and STATUS.

use std::collections::BTreeSet;

use braid_cni::runtime::Network;
use braid_cni::{AttachmentId, Call, Code, Error, Failures, Result};

use super::Engine;
use crate::catalog::{self, ResolvedNetwork};
use crate::delegate::{self, Delegate};

impl Engine<'_> {
    pub(super) fn check(&self, call: &Call) -> Result<()> {
        let _lock = self.lock(&call.container_id)?;
        let record = self.store.load(&delegate::sandbox_of(call)?)?;
        if record.delegates.is_empty() {
            let message = format!("sandbox {} was not given its networks by Multus", call.container_id);
            return Err(Error::new(Code::UNKNOWN_CONTAINER, message));
        }
        let check =
            |each: &Delegate| self.runtime.check(&each.network, &each.attachment).map_err(|e| each.add_context(e));
        record.delegates.iter().try_for_each(check)?;
        self.check_cluster_routes(&record.delegates)
    }

    /// A failure makes the node unready, so the primary's answer decides. A default network that only cannot take new
    /// pods, as when its range is full, fails those pods instead: every node shares it, and system pods do without it.
    pub(super) fn status(&self) -> Result<()> {
        let ask = |ResolvedNetwork { name, network, .. }: &ResolvedNetwork| {
            self.runtime.status(network).map_err(|error| error.within(format_args!("network {name}")))
        };
        let primary = self.readiness().and_then(|()| self.catalog().primary());
        let primary = primary.and_then(|found| catalog::refuse_recursion(&found.network).map(|()| found));
        ask(&primary.map_err(|error| Error { code: Code::NOT_AVAILABLE, ..error })?)?;
        let defaults = self.catalog().defaults("").unwrap_or_default();
        let broken =
            defaults.iter().filter_map(|found| ask(found).err()).find(|e| e.code == Code::LIMITED_CONNECTIVITY);
        broken.map_or(Ok(()), Err)
    }

    /// Deletes the sandboxes that the runtime has forgotten, then tells each network which attachments remain.
    pub(super) fn gc(&self, call: &Call) -> Result<()> {
        let valid = call.valid_attachments()?;
        let mut failures = Failures::default();
        let node_networks = failures.note(self.node_networks()).unwrap_or_default();
        let mut networks: Vec<Network> = node_networks.into_iter().map(|found| found.network).collect();
        // Pods from before Multus have the primary and no record.
        let primary = networks.first().map(|network| network.name.clone()).unwrap_or_default();
        let mut remaining: Vec<_> = valid.iter().map(|id| (primary.clone(), id.clone())).collect();

        let cached = self.runtime.cache.list(None)?.into_iter().map(|cached| cached.attachment.container_id);
        for container_id in cached.chain(self.store.sandboxes()?).collect::<BTreeSet<_>>() {
            let _lock = self.lock(&container_id)?;
            let mut record = self.store.load_by_id(&container_id)?;
            for delegate in &record.delegates {
                if !networks.contains(&delegate.network) {
                    networks.push(delegate.network.clone());
                }
            }
            if !valid.iter().any(|id| id.container_id == container_id) {
                failures.note(self.detach_all(&mut record, |delegate| !delegate.network.disable_gc));
                failures.note(self.store.save(&container_id, &record));
            }
            for Delegate { network, attachment, .. } in record.delegates {
                let id = AttachmentId { container_id: attachment.container_id, ifname: attachment.ifname };
                remaining.push((network.name, id));
            }
        }
        for network in networks.iter().filter(|network| network.version >= call.verb.since()) {
            let mut ids = Vec::new();
            for (_, id) in remaining.iter().filter(|(name, _)| *name == network.name) {
                if !ids.contains(id) {
                    ids.push(id.clone());
                }
            }
            failures
                .note(self.runtime.gc(network, &ids).map_err(|e| e.within(format_args!("network {}", network.name))));
        }
        failures.finish()
    }

    fn node_networks(&self) -> Result<Vec<ResolvedNetwork>> {
        let catalog = self.catalog();
        let networks = [vec![catalog.primary()?], catalog.defaults("")?].concat();
        networks.iter().try_for_each(|found| catalog::refuse_recursion(&found.network))?;
        Ok(networks)
    }
}
