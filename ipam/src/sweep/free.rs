//! Releasing what has no sandbox any more, and what a DEL had to queue.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use braid_host::sandbox::{Liveness, SandboxIdentity};
use futures::future::join_all;
use tracing::Instrument;

use super::Round;
use super::own::Marked;
use crate::agent::wire::span;
use crate::protocol::{Holder, Released};
use crate::record::Record;
use crate::{Allocator, Error};

/// Releases that run together share their writes to a pool.
const AT_ONCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Queued,
    SandboxGone,
    /// The reservation outlived the node's disk, or was written after its ADD had been given up.
    NoRecord,
}

impl Cause {
    pub(super) const ALL: [Self; 3] = [Self::Queued, Self::SandboxGone, Self::NoRecord];

    pub(super) fn labels(self) -> [(&'static str, &'static str); 1] {
        let reason = match self {
            Self::Queued => "queued",
            Self::SandboxGone => "sandbox-gone",
            Self::NoRecord => "no-record",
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
        })
    }
}

/// A holder that has nothing any more. `addresses` is empty if somebody else did the releasing.
pub(super) struct Freed {
    pub(super) holder: Holder,
    pub(super) pod_uid: String,
    pub(super) cause: Cause,
    pub(super) addresses: Vec<IpAddr>,
}

enum Leftover<'a> {
    Record(&'a Record, Cause),
    Reservation(&'a Marked),
}

/// Releases every leftover whose sandbox's lock can be had within `patience`. A failure does not undo the rest.
pub(super) async fn sweep(
    allocator: &Allocator,
    own: &[Marked],
    patience: Duration,
) -> (Vec<Freed>, Result<(), Error>) {
    let mut freed = Vec::new();
    let all = async {
        let records: Vec<_> = allocator.records.all()?.into_iter().flatten().collect();
        let ours = records.iter().filter(|record| record.backend.is(&allocator.backend));
        let recorded = ours.filter_map(|record| Some(Leftover::Record(record, cause(allocator, record)?)));
        let stray = own.iter().filter(|(_, marks)| {
            !records.iter().any(|record| record.holder.is(&marks.holder)) && is_gone(allocator, marks.sandbox.as_ref())
        });
        let mut leftovers: Vec<_> = recorded.chain(stray.map(Leftover::Reservation)).collect();
        leftovers.sort_by(|a, b| a.holder().id.cmp(&b.holder().id));
        let sandboxes: Vec<_> = leftovers.chunk_by(|a, b| a.holder().id == b.holder().id).collect();
        let mut round = Round::default();
        for batch in sandboxes.chunks(AT_ONCE) {
            let mut releases = Vec::new();
            for sandbox in batch {
                releases.push(release_sandbox(allocator, sandbox, patience));
            }
            let (done, outcomes): (Vec<_>, Vec<_>) = join_all(releases).await.into_iter().unzip();
            freed.extend(done.into_iter().flatten());
            outcomes.into_iter().try_for_each(|outcome| round.note(outcome))?;
        }
        round.finish()
    };
    let outcome = all.await;
    (freed, outcome)
}

fn cause(allocator: &Allocator, record: &Record) -> Option<Cause> {
    if record.queued {
        return Some(Cause::Queued);
    }
    is_gone(allocator, record.sandbox.as_ref()).then_some(Cause::SandboxGone)
}

fn is_gone(allocator: &Allocator, sandbox: Option<&SandboxIdentity>) -> bool {
    sandbox.is_some_and(|sandbox| sandbox.liveness(&allocator.host) == Liveness::Gone)
}

impl Leftover<'_> {
    fn holder(&self) -> &Holder {
        match self {
            Self::Record(record, _) => &record.holder,
            Self::Reservation((_, marks)) => &marks.holder,
        }
    }
}

/// The leftovers are one sandbox's.
async fn release_sandbox(
    allocator: &Allocator,
    leftovers: &[Leftover<'_>],
    patience: Duration,
) -> (Vec<Freed>, Result<(), Error>) {
    let (mut freed, mut outcome) = (Vec::new(), Ok(()));
    // Whoever has the lock is adding or deleting, and the next sweep will see what came of it.
    let Ok(_lock) = allocator.records.lock(&leftovers[0].holder().id, patience).await else {
        return (freed, outcome);
    };
    for leftover in leftovers {
        let (network, pod_uid, cause) = match leftover {
            Leftover::Record(record, cause) => (&record.network.name, &record.pod_uid, *cause),
            Leftover::Reservation((_, marks)) => (&marks.network, &marks.pod_uid, Cause::NoRecord),
        };
        let (holder, span) = (leftover.holder().clone(), span(leftover.holder(), network));
        match release(allocator, leftover, network).instrument(span.clone()).await {
            Ok(Some(addresses)) => {
                if !addresses.is_empty() {
                    span.in_scope(|| tracing::info!("reclaimed {addresses:?}: {cause}"));
                    allocator.reclaimed.get_or_create(&cause.labels()).inc_by(addresses.len() as u64);
                }
                freed.push(Freed { holder, pod_uid: pod_uid.clone(), cause, addresses });
            }
            Ok(None) => {}
            Err(error) => outcome = Err(error),
        }
    }
    (freed, outcome)
}

/// `None` if, now that the lock is held, it is no leftover: an ADD has used the container ID again.
async fn release(allocator: &Allocator, leftover: &Leftover<'_>, network: &str) -> Result<Option<Vec<IpAddr>>, Error> {
    let Allocator { records, store, .. } = allocator;
    let current = match records.find(leftover.holder(), network) {
        Err(Error::Record(_)) => None,
        found => found?,
    };
    match (current, leftover) {
        (Some(record), _) if cause(allocator, &record).is_some() && record.backend.is(&allocator.backend) => {
            allocator.release(record).await.map(Some)
        }
        (Some(_), _) => Ok(None),
        (None, Leftover::Record(..)) => Ok(Some(Vec::new())),
        (None, Leftover::Reservation((address, marks))) => {
            let released = store.release(marks, *address, None, store.disposal(marks).await?).await?;
            records.remove(&marks.holder, network)?;
            Ok(Some(Vec::from_iter((released != Released::NotHeld).then_some(*address))))
        }
    }
}
