//! Work on running pods: following edits of their annotation, and writing their pending status.

use std::time::Duration;

use braid_cluster::{NetworkStatus, Pod};
use braid_cni::runtime::Attachment;
use braid_cni::{Error, Failures, Result};
use braid_netlink::Netlink;

use super::Engine;
use super::add::AttachError;
use crate::api::StatusWriteError;
use crate::delegate::{Delegate, Origin};
use crate::device::AttachmentNames;
use crate::gateway::DefaultRoutes;
use crate::plan::{self, Changes, Planner};
use crate::pod::{self, PodId};
use crate::record::Record;
use crate::selection;

const FAILED_ADDING: &str = "FailedAddingInterface";

impl Engine<'_> {
    /// Makes a running sandbox's networks those of its pod's annotation, and says whether there was anything to do.
    pub(crate) fn sync_networks(&self, container_id: &str, watched: &Pod) -> Result<bool> {
        let id = PodId::of_pod(watched);
        let _span = tracing::error_span!("hot-plug", pod = %id, sandbox = container_id).entered();
        let _lock = self.lock(container_id)?;
        let mut record = self.running_record(container_id, watched)?;
        let Some(primary) = record.delegates.first().filter(|first| first.origin == Origin::Primary) else {
            return Ok(false);
        };
        // Without its result, the sandbox's ADD was cut short or its DEL has begun.
        if self.result_of(primary).is_none()
            || self.changes(&record, watched).is_ok_and(|edit| edit == Changes::default())
        {
            return Ok(false);
        }
        let sandbox = Attachment { capability_args: Default::default(), ..primary.attachment.clone() };
        // The watch may be behind the read that the sandbox's ADD went by.
        let fresh = self.api.map(|api| api.fresh_pod(&id, self.required())).transpose()?.flatten();
        let Some(pod) = fresh.filter(|pod| pod.uid() == id.uid && pod::is_started(pod)) else { return Ok(false) };
        let edit =
            self.changes(&record, &pod).inspect_err(|error| self.warning_event(Some(&id), FAILED_ADDING, error))?;
        let netlink = self.open_netns(&sandbox.netns)?;

        self.store.mark_status_pending(container_id)?;
        let mut failures = Failures::default();
        for ifname in &edit.remove {
            failures.note(self.unplug(&mut record, &id, ifname));
            self.store.save(container_id, &record)?;
        }
        let devices = self.devices(&sandbox, Some(&id), pod.has_resource_claims());
        let names: Vec<_> = edit.add.iter().map(|(item, ifname)| AttachmentNames::new(&item.name, ifname)).collect();
        for (position, (item, ifname)) in edit.add.iter().enumerate() {
            let mut planner =
                Planner::new(self.catalog(), &sandbox, &id.namespace, &devices, pod.is_migration_target());
            let later = &names[position + 1..];
            let planned = planner.selected(item, Origin::Annotation, ifname.clone(), &record.delegates, later);
            let plugged = planned.map_err(Error::from).and_then(|delegate| {
                self.report_findings(Some(&id), &planner.findings);
                self.plug(&netlink, &mut record, &id, &delegate)
            });
            failures.note(plugged.inspect_err(|error| self.warning_event(Some(&id), FAILED_ADDING, error)));
        }
        failures.note(self.write_network_status(container_id, &record, &pod));
        failures.finish().map(|()| true)
    }

    /// Writes the network-status that an ADD or a hot-plug could not.
    pub(crate) fn write_pending_status(&self, container_id: &str, pod: &Pod) -> Result<()> {
        // A hot-plug that is waiting for its network must not hold up other pods' statuses.
        let Ok(_lock) = self.store.lock(container_id, Duration::ZERO) else { return Ok(()) };
        let record = self.running_record(container_id, pod)?;
        if record.found {
            self.write_network_status(container_id, &record, pod)
        } else {
            self.store.clear_pending_status(container_id)
        }
    }

    /// Writes the network-status of a running pod that has none, as after a restore of etcd.
    pub(crate) fn restore_status(&self, container_id: &str, pod: &Pod) -> Result<()> {
        let _lock = self.lock(container_id)?;
        let record = self.running_record(container_id, pod)?;
        // Only the lost status told which of upstream's attachments the pod had asked for.
        let is_known = record.found && record.delegates.iter().all(|each| each.origin != Origin::External);
        if is_known { self.write_network_status(container_id, &record, pod) } else { Ok(()) }
    }

    /// The record, with origins that upstream does not store worked out from the config and the pod's status.
    fn running_record(&self, container_id: &str, pod: &Pod) -> Result<Record> {
        let mut record = self.store.load_by_id(container_id)?;
        let listed = pod.network_status();
        let defaults = self.settings.default_networks_in(pod.namespace());
        for (position, delegate) in record.delegates.iter_mut().enumerate() {
            let default = position.checked_sub(1).and_then(|at| defaults.get(at));
            let entry = listed.iter().find(|entry| !entry.default && entry.interface == delegate.ifname());
            match (delegate.origin, default, entry) {
                (Origin::Annotation, Some(default), _)
                    if delegate.name == format!("{}/{default}", self.settings.multus_namespace) =>
                {
                    delegate.origin = Origin::Default;
                }
                (Origin::External, _, Some(entry)) if entry.name.contains('/') => {
                    (delegate.origin, delegate.name) = (Origin::Annotation, entry.name.clone());
                }
                _ => {}
            }
        }
        Ok(record)
    }

    /// An attachment without a result was cut short. It is removed first and, if still wanted, added afresh.
    fn changes(&self, record: &Record, pod: &Pod) -> Result<Changes> {
        let wanted =
            selection::parse_networks(pod.networks_annotation().unwrap_or_default(), pod.namespace(), &mut Vec::new())?;
        let is_complete = |each: &Delegate| each.origin != Origin::Annotation || self.result_of(each).is_some();
        let (whole, interrupted): (Vec<_>, Vec<_>) = record.delegates.iter().cloned().partition(is_complete);
        let mut edit = plan::changes(&whole, &wanted);
        edit.remove.splice(..0, interrupted.into_iter().map(|each| each.attachment.ifname));
        Ok(edit)
    }

    fn unplug(&self, record: &mut Record, pod: &PodId, ifname: &str) -> Result<()> {
        let is_target = |each: &Delegate| each.origin == Origin::Annotation && each.ifname() == ifname;
        let name =
            record.delegates.iter().find(|each| is_target(each)).map(|each| each.name.clone()).unwrap_or_default();
        let before = record.delegates.clone();
        self.detach_all(record, is_target)
            .and_then(|()| self.restore_routes_after_unplug(&before, &record.delegates))
            .inspect_err(|error| self.warning_event(Some(pod), super::del::FAILED, error))?;
        let message = format!("pod [{pod}]: removed interface {ifname} from network: {name}");
        self.normal_event(Some(pod), "RemovedInterface", message);
        Ok(())
    }

    fn plug(&self, netlink: &Netlink, record: &mut Record, pod: &PodId, delegate: &Delegate) -> Result<()> {
        self.verify(netlink, delegate)?;

        let at = &delegate.attachment;
        record.delegates.push(delegate.clone());
        let saved = self.store.save(&at.container_id, record).map_err(|error| AttachError { error, leftover: None });
        let attach = || self.attach_to_running_pod(netlink, delegate, &record.delegates);
        match saved.and_then(|()| self.plug_keeping_cluster_routes(netlink, delegate, &record.delegates, attach)) {
            Ok(result) => {
                self.report_attached(Some(pod), delegate, &result);
                Ok(())
            }
            Err(AttachError { error, leftover }) => {
                record.delegates.pop();
                record.delegates.extend(leftover.map(|leftover| *leftover));
                self.store.save(&at.container_id, record).and(Err(error))
            }
        }
    }

    /// Attaches one network to a pod that is using its others, and so must get its routes back after a failure.
    fn attach_to_running_pod(
        &self,
        netlink: &Netlink,
        new: &Delegate,
        all: &[Delegate],
    ) -> Result<braid_cni::CniResult, AttachError> {
        let Some(mut default_routes) = DefaultRoutes::new(netlink, std::slice::from_ref(new)) else {
            return self.attach(netlink, new);
        };
        let cleared = default_routes.update(None).map_err(|error| AttachError { error, leftover: None });
        let outcome = cleared.and_then(|()| self.attach(netlink, new)).and_then(|result| {
            let others = all.iter().map(|each| Delegate { default_route: None, ..each.clone() });
            let all: Vec<_> =
                others.map(|each| if each.uses_ifname(new.ifname()) { new.clone() } else { each }).collect();
            match default_routes.update(Some(new)).and_then(|()| self.finish_default_routes(&mut default_routes, &all))
            {
                Ok(()) => Ok(result),
                Err(error) => Err(AttachError {
                    error: new.add_context(error),
                    leftover: self.detach(new).err().map(|_| new.clone().into()),
                }),
            }
        });
        if let Some(Err(error)) = outcome.is_err().then(|| default_routes.restore()) {
            tracing::error!("cannot restore the pod's default routes: {error}");
        }
        outcome
    }

    fn write_network_status(&self, container_id: &str, record: &Record, pod: &Pod) -> Result<()> {
        let ours = record.delegates.iter().filter(|each| each.origin != Origin::External);
        let entries: Vec<_> =
            ours.filter_map(|each| Some(self.status_entries(each, &self.result_of(each)?))).flatten().collect();
        let text = NetworkStatus::render(&entries);
        let api = self.api.ok_or_else(|| Error::other("network-status needs the API server"))?;
        let is_outdated = pod.network_status_annotation() != Some(&text);
        match is_outdated.then(|| api.write_status(&PodId::of_pod(pod), &text, self.required())) {
            Some(Err(StatusWriteError::Failed(error))) => Err(error),
            // A static pod's mirror is replaced from time to time, and the next one still needs its status.
            Some(Err(StatusWriteError::NoSuchPod)) => Ok(()),
            Some(Ok(())) | None => self.store.clear_pending_status(container_id),
        }
    }
}
