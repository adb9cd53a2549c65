//! The node's leases. Each has one task, which takes the calls for it one at a time.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use braid_cni::{AttachmentId, Code, Error, Result};
use braid_host::file::{self, FileError};
use braid_host::root::HostRoot;
use tokio::sync::{mpsc, oneshot};
use tracing::{Instrument, Span};

use super::adopt::ResultCaches;
use super::conflict::Claim;
use super::declines::DeclineLimit;
use super::events::EventRecorder;
use super::lease_task::{Command, LeaseTask};
use super::metrics::Metrics;
use crate::client::machine::Timing;
use crate::client::reply::IpSettings;
use crate::interface::run_blocking;
use crate::packet_socket::PacketSocket;
use crate::store::{AttachmentKey, Owner, ReadError, Record, Store};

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
    entries: Mutex<HashMap<AttachmentKey, Entry>>,
}

/// Takes a lease off the list however its task ends.
struct EntryGuard(Arc<Leases>, AttachmentKey);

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
            caches.unrecorded_leases(&leases.settings.host, |key| leases.entries().contains_key(key))
        });
        for record in found.await {
            if self.entries().contains_key(&record.owner.key) {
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
        socket: PacketSocket,
        timeout: Duration,
    ) -> Result<IpSettings> {
        let command = |answer| Command::Allocate(Box::new(owner.interface.clone()), answer);
        if let Some(outcome) = self.ask(&owner.key, command).await {
            return outcome;
        }
        let (answer, outcome) = oneshot::channel();
        self.start(LeaseTask::acquiring(Arc::clone(self), owner, socket, timeout, answer), None);
        outcome.await.map_err(|_| Error::new(Code::TRY_AGAIN, "the DHCP daemon is stopping; try again"))?
    }

    pub(super) async fn check(&self, key: &AttachmentKey) -> Result<IpSettings> {
        self.ask(key, Command::Check).await.unwrap_or_else(|| {
            let message = format!("the DHCP daemon holds no lease for interface {}; recreate the pod", key.ifname);
            Err(Error::new(Code::UNKNOWN_CONTAINER, message))
        })
    }

    pub(super) async fn release(&self, key: &AttachmentKey) -> Result<()> {
        self.ask(key, Command::Release).await.unwrap_or_else(|| Ok(self.settings.store.remove(key)?))
    }

    /// What a GC ends. An acquisition is spared: it may have begun after the runtime made its list.
    pub(super) fn garbage(&self, network: &str, valid: &[AttachmentId]) -> Vec<AttachmentKey> {
        let entries = self.entries();
        let leased = entries.iter().filter(|(_, entry)| entry.claim.is_some()).map(|(key, _)| key);
        leased.filter(|key| key.is_garbage(network, valid)).cloned().collect()
    }

    pub(super) fn claims_on(&self, address: Ipv4Addr) -> Vec<(AttachmentKey, Claim)> {
        let entries = self.entries();
        let claims = entries.iter().filter_map(|(key, entry)| Some((key, entry.claim.as_ref()?)));
        claims.filter(|(_, claim)| claim.address == address).map(|(key, claim)| (key.clone(), claim.clone())).collect()
    }

    pub(super) fn set_claim(&self, key: &AttachmentKey, claim: Claim) {
        if let Some(entry) = self.entries().get_mut(key) {
            entry.claim = Some(claim);
        }
    }

    /// Gives a command to the task of `key`. `None` if there is none, or it ended rather than answer.
    pub(super) async fn ask<T>(
        &self,
        key: &AttachmentKey,
        command: impl Fn(oneshot::Sender<T>) -> Command,
    ) -> Option<T> {
        loop {
            let (answer, outcome) = oneshot::channel();
            self.entries().get(key)?.commands.send(command(answer)).ok()?;
            if let Ok(outcome) = outcome.await {
                return Some(outcome);
            }
        }
    }

    fn resume_task(self: &Arc<Self>, record: Record) {
        let claim = Claim::new(&record.owner, record.ip_settings.address.addr());
        self.start(LeaseTask::resuming(Arc::clone(self), record), Some(claim));
    }

    fn start(self: &Arc<Self>, task: LeaseTask, claim: Option<Claim>) {
        let Owner { key, pod, .. } = task.owner();
        let (span, guard) = (span(key, pod), EntryGuard(Arc::clone(self), key.clone()));
        let (commands, inbox) = mpsc::unbounded_channel();
        self.entries().insert(key.clone(), Entry { commands, claim });
        let mut task = Box::new(task);
        let run = async move {
            let _guard = guard;
            task.run(inbox).await;
        };
        tokio::spawn(run.instrument(span));
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<AttachmentKey, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
