//! `/delegate`: one network's verbs, on behalf of another program.

use braid_cni::runtime::Network;
use braid_cni::{Call, CniResult, Code, Error, Result, Verb};

use super::Engine;
use super::add::{AttachError, require_pod_id, require_same_pod};
use crate::delegate::{self, Delegate, Origin};
use crate::ipam_claim;
use crate::pod::PodId;
use crate::selection::{self, Request};

impl Engine<'_> {
    /// Runs the network that is the call's config. Its cached result is what a later DEL of the sandbox finds it by.
    pub(crate) fn serve_delegate(&self, call: &Call, request: &Request) -> Result<Option<CniResult>> {
        super::with_call_span(call, || {
            let found = Network::new(call.config.clone())?.into();
            let delegate = Delegate::new(found, Origin::External, delegate::sandbox_of(call)?, request, None)?;
            let lock = || self.lock(&call.container_id);
            match call.verb {
                Verb::Add => return lock().and_then(|_held| self.add_external(call, delegate, request)).map(Some),
                Verb::Del => lock().and_then(|_held| self.del_external(&delegate))?,
                Verb::Check => lock().and_then(|_held| self.runtime.check(&delegate.network, &delegate.attachment))?,
                Verb::Status => self.runtime.status(&delegate.network)?,
                Verb::Gc => return Err(Error::new(Code::INVALID_ENVIRONMENT, "/delegate does not take GC; use /cni")),
            }
            Ok(None)
        })
    }

    fn add_external(&self, call: &Call, delegate: Delegate, request: &Request) -> Result<CniResult> {
        let id = require_pod_id(call)?;
        let pod =
            require_same_pod(self.api.map(|api| api.fresh_pod(&id, self.required())).transpose()?.flatten(), &id)?;
        // A hot-plug controller acts on the pod's annotation, and does not know of isolation.
        let asked =
            selection::parse_networks(pod.networks_annotation().unwrap_or_default(), &id.namespace, &mut Vec::new());
        if self.settings.namespace_isolation {
            for item in
                asked.clone()?.iter().filter(|item| item.interface.as_ref().is_none_or(|name| *name == call.ifname))
            {
                self.settings.check_isolation(item, &id.namespace)?;
            }
        }
        // Nor does it pass on the item's claim.
        let item = asked.into_iter().flatten().find(|item| item.interface.as_ref() == Some(&call.ifname));
        let request =
            Request { ipam_claim: item.map(|item| item.request.ipam_claim).unwrap_or_default(), ..request.clone() };
        let mut all = self.store.load_by_id(&call.container_id)?.delegates;
        let netlink = self.open_netns(&call.netns)?;
        self.verify(&netlink, &delegate)?;
        let delegate = &delegate.with_pod_identity(&request, pod.is_migration_target(), &all)?;
        let finding = ipam_claim::lint(&request, &delegate.name, &delegate.network);
        self.report_findings(Some(&PodId::of_pod(&pod)), finding.as_slice());
        all.push(delegate.clone());
        match self.plug_keeping_cluster_routes(&netlink, delegate, &all, || self.attach(&netlink, delegate)) {
            Ok(result) => {
                self.report_attached(Some(&PodId::of_pod(&pod)), delegate, &result);
                Ok(result)
            }
            Err(AttachError { error, leftover: None }) => Err(error),
            Err(AttachError { error, leftover: Some(leftover) }) => {
                let mut record = self.store.load_by_id(&call.container_id)?;
                record.delegates.push(*leftover);
                self.store.save(&call.container_id, &record).and(Err(error))
            }
        }
    }

    fn del_external(&self, delegate: &Delegate) -> Result<()> {
        let container_id = &delegate.attachment.container_id;
        let mut record = self.store.load_by_id(container_id)?;
        let is_target =
            |each: &Delegate| each.uses_ifname(delegate.ifname()) && each.network.name == delegate.network.name;
        let before = record.delegates.clone();
        let remaining: Vec<_> = before.iter().filter(|each| !is_target(each)).cloned().collect();
        let restore_routes = |()| self.restore_routes_after_unplug(&before, &remaining);
        if !record.found || !record.delegates.iter().any(is_target) {
            return self.detach(delegate).and_then(restore_routes);
        }
        let removed = self.detach_all(&mut record, is_target).and_then(restore_routes);
        self.store.save(container_id, &record).and(removed)
    }
}
