//! ADD: a pod gets all of its networks, or none.

use std::sync::atomic::Ordering;
use std::time::Duration;

use braid_cluster::{NetworkStatus, Pod};
use braid_cni::runtime::Attachment;
use braid_cni::{Call, CniResult, Code, Error, Finding, Result, quote};
use braid_netlink::Netlink;

use super::Engine;
use crate::api::{Need, Unwritten};
use crate::delegate::{self, Delegate, Origin};
use crate::device;
use crate::gateway::Steering;
use crate::plan::{Planner, Refusal};
use crate::pod::{self, PodId, Wishes};
use crate::record::Record;

const READINESS_PATIENCE: Duration = Duration::from_secs(45);

/// The pod that an ADD is for.
struct Subject {
    wishes: Wishes,
    /// Its object on the API server, if that could be had.
    object: Option<PodId>,
}

/// A failed attachment, after the attempt to undo it.
pub(super) struct Failed {
    pub(super) error: Error,
    /// What a later DEL still has to remove.
    pub(super) remains: Option<Box<Delegate>>,
}

impl Engine<'_> {
    pub(super) fn add(&self, call: &Call) -> Result<CniResult> {
        self.await_readiness()?;
        let _lock = self.lock(&call.container_id)?;
        let sandbox = delegate::sandbox_of(call)?;
        let subject = self.identify(call)?;
        let plan = self.plan(&sandbox, &subject)?;
        let netlink = self.enter(&sandbox.netns)?;
        self.clear_interrupted_add(&sandbox)?;
        plan.iter().try_for_each(|delegate| self.verify(&netlink, delegate))?;

        let mut record = Record { delegates: plan, identity: self.identity_of(&sandbox.netns), ..Record::default() };
        self.store.save(&call.container_id, &record)?;
        let mut results = Vec::new();
        let outcome = self.attach_all(&netlink, &record.delegates, &mut results).and_then(|()| {
            let published = self.publish(call, &subject, &record.delegates, &results);
            published.map_err(|error| Failed { error, remains: None })
        });
        if let Err(Failed { error, remains }) = outcome {
            record.delegates.truncate(results.len());
            let undone = self.detach_all(&mut record, |_| true);
            record.delegates.extend(remains.map(|remains| *remains));
            if let Err(left) = undone.and(self.store.save(&call.container_id, &record)) {
                tracing::error!("the failed ADD is not wholly undone, and DEL will try again: {left}");
                self.warn(subject.object.as_ref(), super::del::FAILED, &left);
            }
            return Err(error);
        }
        for (delegate, result) in record.delegates.iter().zip(&results) {
            self.announce(subject.object.as_ref(), delegate, result);
        }
        Ok(results.swap_remove(0))
    }

    /// Refuses what is bound to fail, before anything has to be undone.
    pub(super) fn verify(&self, netlink: &Netlink, delegate: &Delegate) -> Result<()> {
        self.runtime.verify(&delegate.network).and_then(|()| vacant(netlink, delegate)).map_err(|e| delegate.blame(e))
    }

    /// Runs one network's ADD, and undoes it if it fails.
    pub(super) fn attach(&self, netlink: &Netlink, delegate: &Delegate) -> Result<CniResult, Failed> {
        let untouched = |error| Failed { error: delegate.blame(error), remains: None };
        // An earlier plugin may have made more links than its own, and undoing this ADD would delete that link.
        vacant(netlink, delegate).map_err(untouched)?;
        let attachment = delegate.attachment_for_add().map_err(untouched)?;
        device::lend_info(self.host, delegate).map_err(untouched)?;
        let mut succeeded = 0;
        self.runtime.add_counting(&delegate.network, &attachment, &mut succeeded).map_err(|error| {
            let remains = self.undo_partial(delegate, succeeded, &error).map(Box::new);
            Failed { error: delegate.blame(error), remains }
        })
    }

    /// Logs an attachment, and tells its pod.
    pub(super) fn announce(&self, pod: Option<&PodId>, delegate: &Delegate, result: &CniResult) {
        let addresses: Vec<_> = result.ips.iter().map(|ip| ip.address.to_string()).collect();
        let (interface, addresses) = (delegate.ifname(), addresses.join(" "));
        tracing::info!(network = delegate.name, interface, addresses, "added");
        if !result.interfaces.is_empty() || !result.ips.is_empty() {
            self.tell(pod, "AddedInterface", format!("Add {interface} [{addresses}] from {}", delegate.name));
        }
    }

    /// Gives the pod one Warning for all that looks wrong with what it asked for.
    pub(super) fn advise(&self, pod: Option<&PodId>, findings: &[Finding]) {
        if !findings.is_empty() {
            let message = findings.iter().map(|finding| finding.message.as_str()).collect::<Vec<_>>().join("; ");
            tracing::warn!("{message}");
            self.warn(pod, "SuspectNetworkConfig", &Error::config(message));
        }
    }

    /// Brings the cached results in line with the default routes that the pod ended up with.
    pub(super) fn conclude_steering(&self, steering: &mut Steering<'_>, delegates: &[Delegate]) -> Result<()> {
        steering.finish()?;
        for delegate in delegates {
            let Some(cached) = self.runtime.cache.get(&delegate.network.name, &delegate.attachment) else { continue };
            let amended = steering.amend(delegate, &cached.result);
            if amended != cached.result {
                self.runtime.cache.put(&cached.network, &cached.attachment, &amended)?;
            }
        }
        Ok(())
    }

    fn await_readiness(&self) -> Result<()> {
        let limit = self.deadline.within(Some(READINESS_PATIENCE));
        while self.readiness().is_err() && !limit.time_left().is_zero() {
            self.still_wanted()?;
            std::thread::sleep(Duration::from_millis(100));
        }
        self.readiness()
    }

    fn still_wanted(&self) -> Result<()> {
        if self.abandoned.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return Err(Error::new(Code::TRY_AGAIN, "the runtime stopped waiting for the ADD"));
        }
        Ok(())
    }

    /// The annotations that the runtime passes are enough for a pod that asks for nothing, and all there is for a static
    /// pod whose mirror does not exist yet.
    fn identify(&self, call: &Call) -> Result<Subject> {
        let told = Wishes::of_call(call);
        let Some(api) = self.api else { return Ok(Subject { wishes: told.unwrap_or_default(), object: None }) };
        let id = named_pod(call)?;
        let sufficient = told.clone().filter(|told| told.is_plain() || told.is_static);
        let need = if sufficient.is_some() { Need::Optional } else { self.essential() };
        match (api.pod(&id, told.as_ref(), need), sufficient) {
            (Ok(found), Some(wishes)) if wishes.is_static => {
                Ok(Subject { wishes, object: found.as_ref().filter(|found| pod::is_static(found)).map(PodId::of_pod) })
            }
            (Ok(found), _) => matching(found, &id)
                .map(|pod| Subject { wishes: Wishes::of_pod(&pod), object: Some(PodId::of_pod(&pod)) }),
            (Err(error), Some(wishes)) => {
                tracing::warn!("going by the runtime's copy of the pod's annotations: {error}");
                Ok(Subject { wishes, object: None })
            }
            (Err(error), None) => Err(error),
        }
    }

    fn plan(&self, sandbox: &Attachment, subject: &Subject) -> Result<Vec<Delegate>> {
        let pod = PodId::from_args(&sandbox.args);
        let namespace = pod.as_ref().map_or("", |pod| &pod.namespace);
        let devices = || self.devices(pod.as_ref());
        let mut planner = Planner::new(self.catalog(), sandbox, namespace, &devices);
        let plan = planner.plan(&subject.wishes);
        self.advise(subject.object.as_ref(), &planner.findings);
        plan.map_err(|refusal| {
            let is_missing = matches!(refusal, Refusal::NoSuchNetwork { .. });
            let error = refusal.into();
            if is_missing {
                self.warn(subject.object.as_ref(), "NoNetworkFound", &error);
            }
            error
        })
    }

    /// The shim repeats an ADD whose daemon died under it.
    fn clear_interrupted_add(&self, sandbox: &Attachment) -> Result<()> {
        if !self.store.has_record(&sandbox.container_id) {
            return Ok(());
        }
        let mut earlier = self.store.load(sandbox)?;
        if earlier.is_empty() {
            return Ok(());
        }
        if earlier.delegates.iter().all(|each| each.attachment.netns == sandbox.netns && self.result_of(each).is_some())
        {
            let message = format!("sandbox {} already has its networks; DEL must come first", sandbox.container_id);
            return Err(Error::new(Code::INVALID_ENVIRONMENT, message));
        }
        let undone = self.detach_all(&mut earlier, |_| true);
        self.store.save(&sandbox.container_id, &earlier).and(undone)
    }

    fn attach_all(&self, netlink: &Netlink, plan: &[Delegate], results: &mut Vec<CniResult>) -> Result<(), Failed> {
        let failed = |error| Failed { error, remains: None };
        let mut steering = Steering::new(netlink, plan);
        for delegate in plan {
            self.still_wanted().map_err(failed)?;
            results.push(self.attach(netlink, delegate)?);
            if let Some(steering) = &mut steering {
                steering.settle(Some(delegate)).map_err(|error| failed(delegate.blame(error)))?;
            }
        }
        let steered = steering.map_or(Ok(()), |mut steering| self.conclude_steering(&mut steering, plan));
        steered.and_then(|()| self.still_wanted()).map_err(failed)
    }

    /// Writes network-status. A pod that does not depend on the API server for its networks does not for this either.
    fn publish(&self, call: &Call, subject: &Subject, plan: &[Delegate], results: &[CniResult]) -> Result<()> {
        let Some((api, pod)) = self.api.zip(subject.object.as_ref()) else {
            return self.store.owe_status(&call.container_id);
        };
        let entries: Vec<_> =
            plan.iter().zip(results).flat_map(|(each, made)| self.status_entries(each, made)).collect();
        let Wishes { is_static, .. } = subject.wishes;
        let need = if is_static || subject.wishes.is_plain() { Need::Optional } else { self.essential() };
        match api.write_status(pod, &NetworkStatus::render(&entries), need) {
            Ok(()) => Ok(()),
            Err(Unwritten::NoSuchPod) if is_static => self.store.owe_status(&call.container_id),
            Err(Unwritten::NoSuchPod) => {
                Err(Error::new(Code::UNKNOWN_CONTAINER, format!("pod {pod} was deleted while its networks were added")))
            }
            Err(Unwritten::Failed(error)) if need == Need::Optional => {
                tracing::warn!("network-status is left for later: {error}");
                self.store.owe_status(&call.container_id)
            }
            Err(Unwritten::Failed(error)) => Err(error),
        }
    }
}

pub(super) fn named_pod(call: &Call) -> Result<PodId> {
    let unnamed = || Error::new(Code::INVALID_ENVIRONMENT, "CNI_ARGS must have K8S_POD_NAMESPACE and K8S_POD_NAME");
    PodId::of_call(call).ok_or_else(unnamed)
}

pub(super) fn matching(found: Option<Pod>, id: &PodId) -> Result<Pod> {
    let message = match found {
        Some(pod) if id.matches(&pod) => return Ok(pod),
        Some(other) => format!("expected pod UID {} but got {} from Kube API", quote(&id.uid), quote(other.uid())),
        None => format!("pod {id} does not exist on the API server"),
    };
    Err(Error::new(Code::UNKNOWN_CONTAINER, message))
}

fn vacant(netlink: &Netlink, delegate: &Delegate) -> Result<()> {
    if delegate.origin == Origin::Auxiliary || netlink.find_link(delegate.ifname()).map_err(Error::other)?.is_none() {
        return Ok(());
    }
    Err(Error::config(format!("interface {} already exists in the pod; choose another name", quote(delegate.ifname()))))
}
