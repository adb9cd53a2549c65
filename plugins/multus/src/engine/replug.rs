//! Work on running pods: following edits of their annotation, and catching up on their status.

use std::time::Duration;

use braid_cluster::{NetworkStatus, Pod};
use braid_cni::runtime::Attachment;
use braid_cni::{Error, Failures, Result};
use braid_netlink::Netlink;

use super::Engine;
use super::add::Failed;
use crate::api::Unwritten;
use crate::delegate::{Delegate, Origin};
use crate::gateway::Steering;
use crate::plan::{self, Changes, Planner};
use crate::pod::{self, PodId};
use crate::record::Record;
use crate::selection::{self, Selection};

const FAILED_ADDING: &str = "FailedAddingInterface";

impl Engine<'_> {
    /// Makes a running sandbox's networks those of its pod's annotation, and says whether there was anything to do.
    pub(crate) fn replug(&self, container_id: &str, seen: &Pod) -> Result<bool> {
        let id = PodId::of_pod(seen);
        let _span = tracing::error_span!("hot-plug", pod = %id, sandbox = container_id).entered();
        let _lock = self.lock(container_id)?;
        let mut record = self.running_record(container_id, seen)?;
        let Some(primary) = record.delegates.first().filter(|first| first.origin == Origin::Primary) else {
            return Ok(false);
        };
        // Without its result, the sandbox's ADD was cut short or its DEL has begun.
        if self.result_of(primary).is_none() || self.changes(&record, seen).is_ok_and(|edit| edit == Changes::default())
        {
            return Ok(false);
        }
        let sandbox = Attachment { capability_args: Default::default(), ..primary.attachment.clone() };
        // The watch may be behind the read that the sandbox's ADD went by.
        let fresh = self.api.map(|api| api.fresh_pod(&id, self.essential())).transpose()?.flatten();
        let Some(pod) = fresh.filter(|pod| pod.uid() == id.uid && pod::is_started(pod)) else { return Ok(false) };
        let edit = self.changes(&record, &pod).inspect_err(|error| self.warn(Some(&id), FAILED_ADDING, error))?;
        let netlink = self.enter(&sandbox.netns)?;

        self.store.owe_status(container_id)?;
        let mut failures = Failures::default();
        for ifname in &edit.remove {
            failures.note(self.unplug(&mut record, &id, ifname));
            self.store.save(container_id, &record)?;
        }
        for (item, ifname) in edit.add {
            let plugged = self.plug(&netlink, &mut record, &id, &item, Attachment { ifname, ..sandbox.clone() });
            failures.note(plugged.inspect_err(|error| self.warn(Some(&id), FAILED_ADDING, error)));
        }
        failures.note(self.report(container_id, &record, &pod));
        failures.finish().map(|()| true)
    }

    /// Writes the network-status that an ADD or a hot-plug could not.
    pub(crate) fn catch_up_status(&self, container_id: &str, pod: &Pod) -> Result<()> {
        // A hot-plug that is waiting for its network must not hold up other pods' statuses.
        let Ok(_lock) = self.store.lock(container_id, Duration::ZERO) else { return Ok(()) };
        let record = self.running_record(container_id, pod)?;
        if record.found { self.report(container_id, &record, pod) } else { self.store.settle_status(container_id) }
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
        let is_whole = |each: &Delegate| each.origin != Origin::Annotation || self.result_of(each).is_some();
        let (whole, cut_short): (Vec<_>, Vec<_>) = record.delegates.iter().cloned().partition(is_whole);
        let mut edit = plan::changes(&whole, &wanted);
        edit.remove.splice(..0, cut_short.into_iter().map(|each| each.attachment.ifname));
        Ok(edit)
    }

    fn unplug(&self, record: &mut Record, pod: &PodId, ifname: &str) -> Result<()> {
        let is_meant = |each: &Delegate| each.origin == Origin::Annotation && each.ifname() == ifname;
        let name =
            record.delegates.iter().find(|each| is_meant(each)).map(|each| each.name.clone()).unwrap_or_default();
        self.detach_all(record, is_meant).inspect_err(|error| self.warn(Some(pod), super::del::FAILED, error))?;
        let message = format!("pod [{pod}]: removed interface {ifname} from network: {name}");
        self.tell(Some(pod), "RemovedInterface", message);
        Ok(())
    }

    fn plug(
        &self,
        netlink: &Netlink,
        record: &mut Record,
        pod: &PodId,
        item: &Selection,
        at: Attachment,
    ) -> Result<()> {
        let devices = || self.devices(PodId::from_args(&at.args).as_ref());
        let mut planner = Planner::new(self.catalog(), &at, &pod.namespace, &devices);
        let delegate = planner.selected(item, Origin::Annotation, at.ifname.clone(), &record.delegates)?;
        self.advise(Some(pod), &planner.findings);
        self.verify(netlink, &delegate)?;

        record.delegates.push(delegate.clone());
        let saved = self.store.save(&at.container_id, record).map_err(|error| Failed { error, remains: None });
        match saved.and_then(|()| self.attach_beside(netlink, &delegate, &record.delegates)) {
            Ok(result) => {
                self.announce(Some(pod), &delegate, &result);
                Ok(())
            }
            Err(Failed { error, remains }) => {
                record.delegates.pop();
                record.delegates.extend(remains.map(|remains| *remains));
                self.store.save(&at.container_id, record).and(Err(error))
            }
        }
    }

    /// Attaches one network to a pod that is using its others, and so must get its routes back after a failure.
    fn attach_beside(
        &self,
        netlink: &Netlink,
        new: &Delegate,
        all: &[Delegate],
    ) -> Result<braid_cni::CniResult, Failed> {
        let Some(mut steering) = Steering::new(netlink, std::slice::from_ref(new)) else {
            return self.attach(netlink, new);
        };
        let cleared = steering.settle(None).map_err(|error| Failed { error, remains: None });
        let outcome = cleared.and_then(|()| self.attach(netlink, new)).and_then(|result| {
            let others = all.iter().map(|each| Delegate { default_route: None, ..each.clone() });
            let all: Vec<_> = others.map(|each| if each.holds(new.ifname()) { new.clone() } else { each }).collect();
            match steering.settle(Some(new)).and_then(|()| self.conclude_steering(&mut steering, &all)) {
                Ok(()) => Ok(result),
                Err(error) => {
                    Err(Failed { error: new.blame(error), remains: self.detach(new).err().map(|_| new.clone().into()) })
                }
            }
        });
        if let Some(Err(error)) = outcome.is_err().then(|| steering.abandon()) {
            tracing::error!("cannot restore the pod's default routes: {error}");
        }
        outcome
    }

    fn report(&self, container_id: &str, record: &Record, pod: &Pod) -> Result<()> {
        let ours = record.delegates.iter().filter(|each| each.origin != Origin::External);
        let entries: Vec<_> =
            ours.filter_map(|each| Some(self.status_entries(each, &self.result_of(each)?))).flatten().collect();
        let text = NetworkStatus::render(&entries);
        let api = self.api.ok_or_else(|| Error::other("network-status needs the API server"))?;
        let is_outdated = pod.network_status_annotation() != Some(&text);
        match is_outdated.then(|| api.write_status(&PodId::of_pod(pod), &text, self.essential())) {
            Some(Err(Unwritten::Failed(error))) => Err(error),
            // A static pod's mirror is replaced from time to time, and the next one is still owed its status.
            Some(Err(Unwritten::NoSuchPod)) => Ok(()),
            Some(Ok(())) | None => self.store.settle_status(container_id),
        }
    }
}
