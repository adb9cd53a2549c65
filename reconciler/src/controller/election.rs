//! The controller's Lease: who leads, and whether the leader promises to mirror.
//!
//! Two leaders at once would only repeat each other's work, since every write of theirs is guarded.

use std::time::{Duration, Instant};

use braid_cluster::{ApiError, Failure};
use braid_ipam::store::hint::{CONTROLLER_LEASE, MIRRORING, REASON, RESERVATIONS};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use kube::api::PostParams;

use super::Controller;

const RENEW_PERIOD: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// Short enough for a successor to renew the promise before it runs out.
const LEASE_SECONDS: u8 = 15;

/// What the leader has to say about mirroring.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Promise {
    Made,
    Withheld(String),
    /// It is still listing. An earlier promise stands, and runs out unless the leader catches up.
    Undecided,
}

pub(super) struct Election<'a> {
    controller: &'a Controller,
    identity: String,
}

impl<'a> Election<'a> {
    pub(super) fn new(controller: &'a Controller) -> Self {
        // Replicas on the host's network can share a host name, one after another.
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self { controller, identity: format!("{}_{:08x}", host.to_string_lossy(), fastrand::u32(..)) }
    }

    /// Ends once this replica leads.
    pub(super) async fn win(&self) {
        let (mut last_change, mut failing) = ((None, Instant::now()), false);
        loop {
            let has_expired = |lease: &Lease| {
                if last_change.0 != lease.resource_version() {
                    last_change = (lease.resource_version(), Instant::now());
                }
                let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
                // The first test needs no clock but ours, and the second spares a restart the wait.
                last_change.1.elapsed().as_secs() >= LEASE_SECONDS.into()
                    || renewed.is_some_and(|time| {
                        Timestamp::now().duration_since(time.0).as_secs() > 2 * i64::from(LEASE_SECONDS)
                    })
            };
            match self.write(has_expired, &Promise::Undecided, true).await {
                Ok(true) => break,
                Ok(false) => failing = false,
                Err(error) if !std::mem::replace(&mut failing, true) => self.controller.note_failure(&error),
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_PERIOD).await;
        }
        tracing::info!(identity = self.identity, "leading");
    }

    /// Renews the Lease, and ends once another replica has it.
    pub(super) async fn keep(&self) {
        let (controller, mut announced, mut failing) = (self.controller, Promise::Undecided, false);
        controller.metrics.leader.set(1);
        loop {
            let (promise, mut next) = (controller.promise(), Instant::now() + RENEW_PERIOD);
            match self.write(|_| false, &promise, true).await {
                Ok(false) => break,
                Ok(true) => failing = false,
                Err(error) => {
                    next = Instant::now() + RETRY_PERIOD;
                    if !std::mem::replace(&mut failing, true) {
                        controller.note_failure(&error);
                    }
                }
            }
            controller.metrics.mirroring.set((promise == Promise::Made && !failing).into());
            if !failing && std::mem::replace(&mut announced, promise.clone()) != promise {
                match &promise {
                    Promise::Made => tracing::info!("mirroring IPPools"),
                    Promise::Withheld(reason) => tracing::warn!("nodes write the IPPools themselves: {reason}"),
                    Promise::Undecided => {}
                }
            }
            let changed = async {
                while controller.promise() == promise {
                    controller.status_changed.notified().await;
                }
            };
            let _ = tokio::time::timeout_at(next.into(), changed).await;
        }
        tracing::warn!("another replica has taken the lead");
        controller.metrics.leader.set(0);
        controller.metrics.mirroring.set(0);
    }

    pub(super) async fn withdraw_promise(&self) {
        self.say_stopped(true).await;
    }

    pub(super) async fn resign(&self) {
        self.say_stopped(false).await;
    }

    async fn say_stopped(&self, hold: bool) {
        if let Err(error) = self.write(|_| false, &Promise::Withheld("braid-controller was stopped".into()), hold).await
        {
            tracing::warn!("{error}; the promise to mirror will run out");
        }
    }

    /// Writes the Lease unless another replica holds it and it has not expired, and says whether it did.
    async fn write(
        &self,
        has_expired: impl FnOnce(&Lease) -> bool,
        promise: &Promise,
        hold: bool,
    ) -> Result<bool, ApiError> {
        let (api, now) = (&self.controller.store.api, Timestamp::now());
        let (leases, options) = (api.of::<Lease>(), PostParams::default());
        let stored = api.send(format!("read Lease {CONTROLLER_LEASE}"), leases.get_opt(CONTROLLER_LEASE)).await?;
        let mut lease = stored.clone().unwrap_or_default();
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.clone()).unwrap_or_default();
        if !holder.is_empty() && holder != self.identity && !has_expired(&lease) {
            return Ok(false);
        }
        lease.metadata.name = Some(CONTROLLER_LEASE.to_owned());
        let spec = lease.spec.get_or_insert_default();
        if holder != self.identity {
            spec.acquire_time = Some(MicroTime(now));
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = hold.then(|| self.identity.clone());
        (spec.renew_time, spec.lease_duration_seconds) = (Some(MicroTime(now)), Some(LEASE_SECONDS.into()));
        let said = match promise {
            Promise::Made => Some((MIRRORING, now.to_string())),
            Promise::Withheld(reason) => Some((REASON, reason.clone())),
            Promise::Undecided => None,
        };
        if let Some((key, value)) = said {
            lease.annotations_mut().retain(|key, _| key != MIRRORING && key != REASON);
            lease.annotations_mut().insert(key.to_owned(), value);
        }
        if *promise != Promise::Undecided {
            let count = self.controller.state().reservations.len();
            lease.annotations_mut().insert(RESERVATIONS.to_owned(), count.to_string());
        }
        let action = format!("write Lease {CONTROLLER_LEASE}");
        let written = match stored {
            Some(_) => api.send(action, leases.replace(CONTROLLER_LEASE, &options, &lease)).await,
            None => api.send(action, leases.create(&options, &lease)).await,
        };
        match written {
            Err(error)
                if matches!(error.failure, Failure::Conflict | Failure::AlreadyExists) && holder != self.identity =>
            {
                Ok(false)
            }
            written => written.map(|_| true),
        }
    }
}
