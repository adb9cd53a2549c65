//! ADD: a pod gets all of its networks, or none.

use std::sync::atomic::Ordering;
use std::time::Duration;

use braid_cluster::{NetworkStatus, Pod};
use braid_cni::runtime::{Attachment, Preloader};
use braid_cni::{Call, CniResult, Code, Error, Finding, Result, quote};
use braid_netlink::Netlink;

use super::Engine;
use crate::api::{Importance, StatusWriteError};
use crate::delegate::{self, Delegate, Origin};
use crate::gateway::DefaultRoutes;
use crate::plan::{PlanError, Planner};
use crate::pod::{self, NetworkAnnotations, PodId};
use crate::record::Record;
use crate::{device, stable_mac};

const READINESS_TIMEOUT: Duration = Duration::from_secs(45);

/// The pod that an ADD is for.
struct TargetPod {
    annotations: NetworkAnnotations,
    /// Its object on the API server, if that could be had.
    object: Option<PodId>,
    has_claims: bool,
}

/// A failed attachment, after the attempt to undo it.
pub(super) struct AttachError {
    pub(super) error: Error,
    /// What a later DEL still has to remove.
    pub(super) leftover: Option<Box<Delegate>>,
}

impl Engine<'_> {
    pub(super) fn add(&self, call: &Call) -> Result<CniResult> {
        self.await_readiness()?;
        let _lock = self.lock(&call.container_id)?;
        let sandbox = delegate::sandbox_of(call)?;
        let target = self.resolve_pod(call)?;
        let plan = self.plan(&sandbox, &target)?;
        let preloader = self.preload(&plan);
        let netlink = self.open_netns(&sandbox.netns)?;
        self.clear_interrupted_add(&sandbox)?;
        plan.iter().try_for_each(|delegate| self.verify(&netlink, delegate))?;

        let mut record = Record { delegates: plan, identity: self.identity_of(&sandbox.netns), ..Record::default() };
        self.store.save(&call.container_id, &record)?;
        let mut results = Vec::new();
        let outcome = self.attach_all(&netlink, &record.delegates, preloader, &mut results).and_then(|()| {
            let published = self.publish_status(call, &target, &record.delegates, &results);
            published.map_err(|error| AttachError { error, leftover: None })
        });
        if let Err(AttachError { error, leftover }) = outcome {
            record.delegates.truncate(results.len());
            let undone = self.detach_all(&mut record, |_| true);
            record.delegates.extend(leftover.map(|leftover| *leftover));
            if let Err(left) = undone.and(self.store.save(&call.container_id, &record)) {
                tracing::error!("the failed ADD is not wholly undone, and DEL will try again: {left}");
                self.warning_event(target.object.as_ref(), super::del::FAILED, &left);
            }
            return Err(error);
        }
        for (delegate, result) in record.delegates.iter().zip(&results) {
            self.report_attached(target.object.as_ref(), delegate, result);
        }
        Ok(results.swap_remove(0))
    }

    /// Refuses what is bound to fail, before anything has to be undone.
    pub(super) fn verify(&self, netlink: &Netlink, delegate: &Delegate) -> Result<()> {
        self.runtime
            .verify(&delegate.network)
            .and_then(|()| check_ifname_is_free(netlink, delegate))
            .map_err(|e| delegate.add_context(e))
    }

    /// Runs one network's ADD, and undoes it if it fails.
    pub(super) fn attach(&self, netlink: &Netlink, delegate: &Delegate) -> Result<CniResult, AttachError> {
        self.attach_preloaded(netlink, delegate, &mut Preloader::default())
    }

    fn attach_preloaded(
        &self,
        netlink: &Netlink,
        delegate: &Delegate,
        preloader: &mut Preloader,
    ) -> Result<CniResult, AttachError> {
        let untouched = |error| AttachError { error: delegate.add_context(error), leftover: None };
        // An earlier plugin may have made more links than its own, and undoing this ADD would delete that link.
        check_ifname_is_free(netlink, delegate).map_err(untouched)?;
        let attachment = delegate.attachment_for_add().map_err(untouched)?;
        device::copy_info(self.host, delegate).map_err(untouched)?;
        let mut succeeded = 0;
        let added = self.runtime.add_counting(&delegate.network, &attachment, preloader, &mut succeeded);
        added.and_then(|result| self.record_new_parent(netlink, delegate, &result).map(|()| result)).map_err(|error| {
            let leftover = self.undo_partial(delegate, succeeded, &error).map(Box::new);
            AttachError { error: delegate.add_context(device::explain_failure(delegate, error)), leftover }
        })
    }

    /// Logs an attachment, and tells its pod.
    pub(super) fn report_attached(&self, pod: Option<&PodId>, delegate: &Delegate, result: &CniResult) {
        let addresses: Vec<_> = result.ips.iter().map(|ip| ip.address.to_string()).collect();
        let (interface, addresses) = (delegate.ifname(), addresses.join(" "));
        tracing::info!(network = delegate.name, interface, addresses, "added");
        if !result.interfaces.is_empty() || !result.ips.is_empty() {
            self.normal_event(pod, "AddedInterface", format!("Add {interface} [{addresses}] from {}", delegate.name));
        }
        self.report_findings(pod, stable_mac::lint_result(delegate, result).as_slice());
    }

    /// Gives the pod one Warning for all that looks wrong with what it asked for.
    pub(super) fn report_findings(&self, pod: Option<&PodId>, findings: &[Finding]) {
        if !findings.is_empty() {
            let message = findings.iter().map(|finding| finding.message.as_str()).collect::<Vec<_>>().join("; ");
            tracing::warn!("{message}");
            self.warning_event(pod, "SuspectNetworkConfig", &Error::config(message));
        }
    }

    /// Brings the cached results in line with the default routes that the pod ended up with.
    pub(super) fn finish_default_routes(
        &self,
        default_routes: &mut DefaultRoutes<'_>,
        delegates: &[Delegate],
    ) -> Result<()> {
        default_routes.finish()?;
        for delegate in delegates {
            let Some(cached) = self.runtime.cache.get(&delegate.network.name, &delegate.attachment) else { continue };
            let corrected = default_routes.corrected_result(delegate, &cached.result);
            if corrected != cached.result {
                self.runtime.cache.put(&cached.network, &cached.attachment, &corrected)?;
            }
        }
        Ok(())
    }

    fn await_readiness(&self) -> Result<()> {
        let limit = self.deadline.within(Some(READINESS_TIMEOUT));
        while self.readiness().is_err() && !limit.time_left().is_zero() {
            self.check_not_cancelled()?;
            std::thread::sleep(Duration::from_millis(100));
        }
        self.readiness()
    }

    fn check_not_cancelled(&self) -> Result<()> {
        if self.cancelled.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return Err(Error::new(Code::TRY_AGAIN, "the runtime stopped waiting for the ADD"));
        }
        Ok(())
    }

    /// The annotations that the runtime passes are enough for a pod that asks for nothing, and all there is for a static
    /// pod whose mirror does not exist yet.
    fn resolve_pod(&self, call: &Call) -> Result<TargetPod> {
        let from_runtime = NetworkAnnotations::of_call(call);
        let Some(api) = self.api else {
            return Ok(TargetPod { annotations: from_runtime.unwrap_or_default(), object: None, has_claims: false });
        };
        let id = require_pod_id(call)?;
        let sufficient =
            from_runtime.clone().filter(|from_runtime| from_runtime.requests_no_networks() || from_runtime.is_static);
        let importance = if sufficient.is_some() { Importance::Optional } else { self.required() };
        match (api.pod(&id, from_runtime.as_ref(), importance), sufficient) {
            (Ok(found), Some(annotations)) if annotations.is_static => Ok(TargetPod {
                annotations,
                object: found.as_ref().filter(|found| pod::is_static(found)).map(PodId::of_pod),
                has_claims: false,
            }),
            (Ok(found), _) => require_same_pod(found, &id).map(|pod| TargetPod {
                annotations: NetworkAnnotations::of_pod(&pod),
                object: Some(PodId::of_pod(&pod)),
                has_claims: pod.has_resource_claims(),
            }),
            (Err(error), Some(annotations)) => {
                tracing::warn!("going by the runtime's copy of the pod's annotations: {error}");
                Ok(TargetPod { annotations, object: None, has_claims: false })
            }
            (Err(error), None) => Err(error),
        }
    }

    fn plan(&self, sandbox: &Attachment, target: &TargetPod) -> Result<Vec<Delegate>> {
        let pod = PodId::from_args(&sandbox.args);
        let namespace = pod.as_ref().map_or("", |pod| &pod.namespace);
        let devices = self.devices(sandbox, target.object.as_ref(), target.has_claims);
        let mut planner =
            Planner::new(self.catalog(), sandbox, namespace, &devices, target.annotations.is_migration_target);
        let plan = planner.plan(&target.annotations);
        self.report_findings(target.object.as_ref(), &planner.findings);
        plan.map_err(|failure| {
            let is_missing = matches!(failure, PlanError::NoSuchNetwork { .. });
            let error = failure.into();
            if is_missing {
                self.warning_event(target.object.as_ref(), "NoNetworkFound", &error);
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

    fn preload(&self, plan: &[Delegate]) -> Preloader {
        if !self.preloads_plugins {
            return Preloader::default();
        }
        Preloader::new(
            &self.runtime,
            plan.iter().map_while(|each| Some((&each.network, each.attachment_for_add().ok()?))),
        )
    }

    fn attach_all(
        &self,
        netlink: &Netlink,
        plan: &[Delegate],
        mut preloader: Preloader,
        results: &mut Vec<CniResult>,
    ) -> Result<(), AttachError> {
        let failed = |error| AttachError { error, leftover: None };
        let cluster_ranges = self.cluster_ranges_for(plan).map_err(failed)?;
        let mut default_routes = DefaultRoutes::new(netlink, plan);
        for delegate in plan {
            self.check_not_cancelled().map_err(failed)?;
            results.push(self.attach_preloaded(netlink, delegate, &mut preloader)?);
            if cluster_ranges.is_some() {
                super::cluster_routes::save_default_routes(netlink).map_err(failed)?;
            }
            if let Some(default_routes) = &mut default_routes {
                default_routes.update(Some(delegate)).map_err(|error| failed(delegate.add_context(error)))?;
            }
        }
        let routed =
            default_routes.map_or(Ok(()), |mut default_routes| self.finish_default_routes(&mut default_routes, plan));
        let keep_cluster_routes =
            |()| cluster_ranges.map_or(Ok(()), |ranges| self.apply_with_ranges(netlink, plan, Some(&ranges)));
        routed.and_then(keep_cluster_routes).and_then(|()| self.check_not_cancelled()).map_err(failed)
    }

    /// Writes network-status. A pod that does not depend on the API server for its networks does not for this either.
    fn publish_status(&self, call: &Call, target: &TargetPod, plan: &[Delegate], results: &[CniResult]) -> Result<()> {
        let Some((api, pod)) = self.api.zip(target.object.as_ref()) else {
            return self.store.mark_status_pending(&call.container_id);
        };
        let entries: Vec<_> =
            plan.iter().zip(results).flat_map(|(each, made)| self.status_entries(each, made)).collect();
        let NetworkAnnotations { is_static, .. } = target.annotations;
        let importance =
            if is_static || target.annotations.requests_no_networks() { Importance::Optional } else { self.required() };
        match api.write_status(pod, &NetworkStatus::render(&entries), importance) {
            Ok(()) => Ok(()),
            Err(StatusWriteError::NoSuchPod) if is_static => self.store.mark_status_pending(&call.container_id),
            Err(StatusWriteError::NoSuchPod) => {
                Err(Error::new(Code::UNKNOWN_CONTAINER, format!("pod {pod} was deleted while its networks were added")))
            }
            Err(StatusWriteError::Failed(error)) if importance == Importance::Optional => {
                tracing::warn!("network-status is left for later: {error}");
                self.store.mark_status_pending(&call.container_id)
            }
            Err(StatusWriteError::Failed(error)) => Err(error),
        }
    }
}

pub(super) fn require_pod_id(call: &Call) -> Result<PodId> {
    let unnamed = || Error::new(Code::INVALID_ENVIRONMENT, "CNI_ARGS must have K8S_POD_NAMESPACE and K8S_POD_NAME");
    PodId::of_call(call).ok_or_else(unnamed)
}

pub(super) fn require_same_pod(found: Option<Pod>, id: &PodId) -> Result<Pod> {
    let message = match found {
        Some(pod) if id.matches(&pod) => return Ok(pod),
        Some(other) => format!("expected pod UID {} but got {} from Kube API", quote(&id.uid), quote(other.uid())),
        None => format!("pod {id} does not exist on the API server"),
    };
    Err(Error::new(Code::UNKNOWN_CONTAINER, message))
}

fn check_ifname_is_free(netlink: &Netlink, delegate: &Delegate) -> Result<()> {
    if delegate.origin == Origin::Auxiliary || netlink.find_link(delegate.ifname()).map_err(Error::other)?.is_none() {
        return Ok(());
    }
    Err(Error::config(format!("interface {} already exists in the pod; choose another name", quote(delegate.ifname()))))
}
