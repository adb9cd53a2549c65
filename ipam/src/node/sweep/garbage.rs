//! Releasing what has no sandbox any more, and what a DEL had to queue.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use braid_cluster::EventKind;
use braid_host::sandbox::{Liveness, SandboxIdentity};
use futures::future::join_all;
use jiff::Timestamp;
use tracing::Instrument;

use super::Round;
use super::audit::Owned;
use crate::Error;
use crate::node::Node;
use crate::node::agent::wire::span;
use crate::node::record::Record;
use crate::protocol::{Holder, Released};

/// Releases that run together share their writes to a pool.
const AT_ONCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Queued,
    SandboxGone,
    /// The reservation outlived the node's disk, came back with a restore of etcd, or was written after its ADD had
    /// been given up.
    NoRecord,
    SetAsideOver,
}

impl Cause {
    pub(super) const ALL: [Self; 4] = [Self::Queued, Self::SandboxGone, Self::NoRecord, Self::SetAsideOver];

    pub(super) fn labels(self) -> [(&'static str, &'static str); 1] {
        let reason = match self {
            Self::Queued => "queued",
            Self::SandboxGone => "sandbox-gone",
            Self::NoRecord => "no-record",
            Self::SetAsideOver => "set-aside-over",
        };
        [("reason", reason)]
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queued => "its DEL was queued",
            Self::SandboxGone => "its sandbox is gone",
            Self::NoRecord => "its sandbox is gone, and the node had no record of it",
            Self::SetAsideOver => "it was set aside for a foreign host, and that time is over",
        })
    }
}

enum Garbage<'a> {
    Record(&'a Record, Cause),
    Reservation(&'a Owned),
}

impl Garbage<'_> {
    fn holder(&self) -> &Holder {
        match self {
            Self::Record(record, _) => &record.holder,
            Self::Reservation((_, owner)) => &owner.holder,
        }
    }
}

impl Node {
    /// Releases all garbage whose sandbox's lock can be had within `lock_timeout`, and returns how many addresses that
    /// freed. `owned` are reservations to look at besides the records. A failure does not undo the rest.
    pub(super) async fn collect_garbage(&self, owned: &[Owned], lock_timeout: Duration) -> Result<usize, Error> {
        let records: Vec<_> = self.records.all()?.into_iter().flatten().collect();
        let recorded = records.iter().filter_map(|record| Some(Garbage::Record(record, self.cause(record)?)));
        let unrecorded = owned.iter().filter(|(_, owner)| match &owner.set_aside {
            Some(set_aside) => set_aside.until <= Timestamp::now(),
            None => !records.iter().any(|it| it.holder.is(&owner.holder)) && self.is_gone(owner.sandbox.as_ref()),
        });
        let mut garbage: Vec<_> = recorded.chain(unrecorded.map(Garbage::Reservation)).collect();
        garbage.sort_by(|a, b| a.holder().id.cmp(&b.holder().id));
        let sandboxes: Vec<_> = garbage.chunk_by(|a, b| a.holder().id == b.holder().id).collect();
        let (mut round, mut freed) = (Round::default(), 0);
        for batch in sandboxes.chunks(AT_ONCE) {
            let mut collections = Vec::new();
            for sandbox in batch {
                collections.push(self.collect_sandbox(sandbox, lock_timeout));
            }
            for outcome in join_all(collections).await {
                round.note(outcome.map(|count| freed += count))?;
            }
        }
        round.finish().map(|()| freed)
    }

    fn cause(&self, record: &Record) -> Option<Cause> {
        let is_gone = || self.is_gone(record.sandbox.as_ref()).then_some(Cause::SandboxGone);
        record.backend.is(&self.backend).then(|| record.queued.then_some(Cause::Queued).or_else(is_gone))?
    }

    fn is_gone(&self, sandbox: Option<&SandboxIdentity>) -> bool {
        sandbox.is_some_and(|sandbox| sandbox.liveness(&self.host) == Liveness::Gone)
    }

    async fn collect_sandbox(&self, garbage: &[Garbage<'_>], lock_timeout: Duration) -> Result<usize, Error> {
        // Whoever has the lock is adding or deleting, and the next sweep will see what came of it.
        let Ok(_lock) = self.records.lock(&garbage[0].holder().id, lock_timeout).await else { return Ok(0) };
        let (mut round, mut freed) = (Round::default(), 0);
        for each in garbage {
            let (network, pod_uid, cause) = match each {
                Garbage::Record(record, cause) => (&record.network.name, &record.pod_uid, *cause),
                Garbage::Reservation((_, owner)) => {
                    let cause = if owner.set_aside.is_some() { Cause::SetAsideOver } else { Cause::NoRecord };
                    (&owner.network, &owner.pod_uid, cause)
                }
            };
            let (holder, span) = (each.holder(), span(each.holder(), network));
            let released = self.release_garbage(each, network).instrument(span.clone()).await;
            if let Some(addresses) = released.as_ref().ok().filter(|addresses| !addresses.is_empty()) {
                span.in_scope(|| tracing::info!("reclaimed {addresses:?}: {cause}"));
                self.sweep.metrics.reclaimed.get_or_create(&cause.labels()).inc_by(addresses.len() as u64);
                freed += addresses.len();
                if cause != Cause::Queued {
                    let message = format!("released {addresses:?}: {cause}");
                    self.publish(&holder.podref, pod_uid, EventKind::Normal, "IPAddressGarbageCollected", &message)
                        .await;
                }
            }
            round.note(released.map(drop))?;
        }
        round.finish().map(|()| freed)
    }

    /// Now that the lock is held it may be no garbage: somebody has released it, or an ADD has used the container ID again.
    async fn release_garbage(&self, garbage: &Garbage<'_>, network: &str) -> Result<Vec<IpAddr>, Error> {
        let current = match self.records.find(garbage.holder(), network) {
            Err(Error::Record(_)) => None,
            found => found?,
        };
        match (current, garbage) {
            (Some(record), _) if self.cause(&record).is_some() => self.release(record).await,
            (None, Garbage::Reservation((address, owner))) => {
                let owner = owner.in_mode(owner.mode.unmirrored());
                let released = self.store.release(&owner, *address, None, self.store.disposal(&owner).await?).await?;
                self.pools.note_release(&owner.pool, *address, released == Released::Freed);
                self.records.remove(&owner.holder, network)?;
                Ok(Vec::from_iter((released != Released::NotHeld).then_some(*address)))
            }
            _ => Ok(Vec::new()),
        }
    }
}
