//! The node's leases. Each has one task, which takes the calls for it one at a time.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use braid_cni::{AttachmentId, Code, Error, Result};
use braid_host::file::{self, FileError};
use braid_host::root::HostRoot;
use braid_netconf::dhcp::Family;
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span};

use super::adopt::ResultCaches;
use super::conflict::Claim;
use super::declines::DeclineLimit;
use super::events::EventRecorder;
use super::lease_task::{Command, LeaseTask};
use super::metrics::Metrics;
use crate::client::{Protocol, Timing, ipv4, ipv6};
use crate::interface::run_blocking;
use crate::lease::IpSettings;
use crate::packet_socket::PacketSocket;
use crate::store::{AttachmentKey, LeaseKey, Owner, ReadError, Record, Store};

type Ipv4Task = LeaseTask<ipv4::machine::StateMachine>;
type Ipv6Task = LeaseTask<ipv6::machine::StateMachine>;

pub(super) struct Settings {
    pub(super) host: HostRoot,
    pub(super) store: Store,
    pub(super) timing: Timing,
    pub(super) broadcast: bool,
    pub(super) metrics: Metrics,
    pub(super) recorder: EventRecorder,
}

struct Entry {
    commands: mpsc::UnboundedSender<Command>,
    /// `None` until there is a lease.
    claim: Option<Claim>,
}

pub(super) struct Leases {
    pub(super) settings: Settings,
    pub(super) declines: DeclineLimit,
    entries: Mutex<HashMap<LeaseKey, Entry>>,
}

/// Takes a lease off the list however its task ends.
struct EntryGuard(Arc<Leases>, LeaseKey);

impl Drop for EntryGuard {
    fn drop(&mut self) {
        self.0.entries().remove(&self.1);
    }
}

pub(super) fn span(key: &AttachmentKey, pod: &str) -> Span {
    // At this level, the fields also appear when only errors are logged.
    tracing::error_span!(parent: None, "lease", pod, network = key.network, sandbox = key.container_id, interface = key.ifname)
}

impl Leases {
    pub(super) fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { settings, declines: DeclineLimit::default(), entries: Mutex::default() })
    }

    pub(super) fn count(&self) -> usize {
        self.entries().len()
    }

    pub(super) fn has(&self, key: &LeaseKey) -> bool {
        self.entries().contains_key(key)
    }

    /// Starts a task for each record. One whose interface is gone ends at once.
    pub(super) fn resume(self: &Arc<Self>) -> Result<(), FileError> {
        for record in self.settings.store.all()? {
            match record {
                Ok(mut record) => {
                    if record.owner.interface.upgrade(&self.settings.host) {
                        self.settings.store.put(&record).unwrap_or_else(|error| tracing::warn!("{error}"));
                    }
                    self.resume_task(record);
                }
                Err(error) => {
                    tracing::warn!("{error}");
                    if let ReadError::Damaged { path, .. } = error {
                        file::remove(&path)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Takes over the leases that the result caches show and no task has.
    pub(super) async fn adopt(self: &Arc<Self>, caches: &ResultCaches) {
        let (leases, caches) = (Arc::clone(self), caches.clone());
        let found = run_blocking(move || {
            caches.unrecorded_leases(&leases.settings.host, |key| leases.has(&key.lease(Family::Ipv4)))
        });
        for record in found.await {
            if self.has(&record.key()) {
                continue;
            }
            let span = span(&record.owner.key, &record.owner.pod);
            tracing::info!(parent: &span, "adopting {} from the CNI result cache", record.ip_settings.address);
            if let Err(error) = self.settings.store.put(&record) {
                tracing::warn!(parent: &span, "{error}");
            }
            self.resume_task(record);
        }
    }

    /// The lease of `owner`, acquired through `socket` within `timeout` unless it exists. Dropping the future cancels
    /// an acquisition.
    pub(super) async fn allocate(
        self: &Arc<Self>,
        owner: Owner,
        family: Family,
        socket: PacketSocket,
        timeout: Duration,
    ) -> Result<IpSettings> {
        let command = |answer| Command::Allocate(Box::new(owner.interface.clone()), answer);
        if let Some(outcome) = self.ask(&owner.key.lease(family), command).await {
            return outcome;
        }
        let (leases, (answer, outcome)) = (Arc::clone(self), oneshot::channel());
        match family {
            Family::Ipv4 => self.start(Ipv4Task::acquiring(leases, owner, socket, timeout, answer), None),
            Family::Ipv6 => self.start(Ipv6Task::acquiring(leases, owner, socket, timeout, answer), None),
        }
        outcome.await.map_err(|_| Error::new(Code::TRY_AGAIN, "the DHCP daemon is stopping; try again"))?
    }

    pub(super) async fn check(&self, key: &LeaseKey) -> Result<IpSettings> {
        self.ask(key, Command::Check).await.unwrap_or_else(|| {
            let message =
                format!("the DHCP daemon holds no lease for interface {}; recreate the pod", key.attachment.ifname);
            Err(Error::new(Code::UNKNOWN_CONTAINER, message))
        })
    }

    pub(super) async fn release(&self, key: &LeaseKey) -> Result<()> {
        self.ask(key, Command::Release).await.unwrap_or_else(|| Ok(self.settings.store.remove(key)?))
    }

    /// What a GC ends. An acquisition is spared: it may have begun after the runtime made its list.
    pub(super) fn garbage(&self, network: &str, valid: &[AttachmentId]) -> Vec<LeaseKey> {
        let entries = self.entries();
        let leased = entries.iter().filter(|(_, entry)| entry.claim.is_some()).map(|(key, _)| key);
        leased.filter(|key| key.attachment.is_garbage(network, valid)).cloned().collect()
    }

    pub(super) fn claims_on(&self, address: IpAddr) -> Vec<(LeaseKey, Claim)> {
        let entries = self.entries();
        let claims = entries.iter().filter_map(|(key, entry)| Some((key, entry.claim.as_ref()?)));
        claims.filter(|(_, claim)| claim.address == address).map(|(key, claim)| (key.clone(), claim.clone())).collect()
    }

    pub(super) fn set_claim(&self, key: &LeaseKey, claim: Claim) {
        if let Some(entry) = self.entries().get_mut(key) {
            entry.claim = Some(claim);
        }
    }

    /// Gives a command to the task of `key`. `None` if there is none, or it ended rather than answer.
    pub(super) async fn ask<T>(&self, key: &LeaseKey, command: impl Fn(oneshot::Sender<T>) -> Command) -> Option<T> {
        loop {
            let (answer, outcome) = oneshot::channel();
            self.entries().get(key)?.commands.send(command(answer)).ok()?;
            if let Ok(outcome) = outcome.await {
                return Some(outcome);
            }
        }
    }

    fn resume_task(self: &Arc<Self>, record: Record) {
        let (leases, key) = (Arc::clone(self), record.key());
        let claim = Some(Claim::new(&record.owner, record.ip_settings.address.addr()));
        let started = match key.family {
            Family::Ipv4 => Ipv4Task::resuming(leases, record).map(|task| self.start(task, claim)),
            Family::Ipv6 => Ipv6Task::resuming(leases, record).map(|task| self.start(task, claim)),
        };
        if started.is_none() {
            tracing::warn!("the lease record of {} mixes IPv4 and IPv6, and is not resumed", key.attachment);
        }
    }

    fn start<P: Protocol>(self: &Arc<Self>, task: LeaseTask<P>, claim: Option<Claim>) {
        let key = task.key();
        let (span, guard) = (span(&key.attachment, &task.owner().pod), EntryGuard(Arc::clone(self), key.clone()));
        let (commands, inbox) = mpsc::unbounded_channel();
        self.entries().insert(key, Entry { commands, claim });
        let mut task = Box::new(task);
        let run = async move {
            let _guard = guard;
            task.run(inbox).await;
        };
        tokio::spawn(run.instrument(span));
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<LeaseKey, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
