//! Writing pools. The edits that arrive while one patch is on its way all go in the next.
//!
//! Each edit is guarded by a `test` of its own entry, so other nodes' writes to other entries do not void it.
//!
//! When patches of one pool overlap, the API server redoes all but one, so its work grows with the square of the writers.
//! So an agent also names the pool's version, which has the server refuse the patch instead, and then backs off.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use braid_cluster::{ApiError, Failure, IpPool, PoolEntry, PoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::Store;
use super::pools::{MAX_BYTES, stored_bytes, write_timeout};
use crate::names::{PoolId, entry_key};
use crate::protocol::{Entry, Holder};
use crate::{Error, lock};

const MAX_EDITS: usize = 500;
/// How often a patch may be refused although its guards hold when we look.
const MAX_SURPRISES: usize = 4;
/// After this many collisions in a row a patch names no version, and the server redoes it until it gets through.
const MAX_COLLISIONS: usize = 16;
/// The longest backoff leaves room for this many other nodes' writes, within the bounds. A slow server needs more.
const WRITES_PER_BACKOFF: u32 = 20;
const LONGEST_BACKOFF: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(16));

/// The edits that wait, for each pool that is being written.
#[derive(Default)]
pub(super) struct Queues(Mutex<HashMap<PoolId, Vec<Edit>>>);

struct Edit {
    address: IpAddr,
    from: Option<Holder>,
    to: Option<Holder>,
    answer: oneshot::Sender<Outcome>,
}

/// The pool's new resource version, or `None` if the guard failed.
type Outcome = Result<Option<String>, Error>;

impl Queues {
    /// Moves waiting edits into `batch`. If that leaves it empty, the pool has no writer any more.
    fn refill(&self, pool: &PoolId, batch: &mut Vec<Edit>) {
        let mut queues = lock(&self.0);
        if let Some(queue) = queues.get_mut(pool) {
            batch.extend(queue.drain(..queue.len().min(MAX_EDITS - batch.len())));
        }
        if batch.is_empty() {
            queues.remove(pool);
        }
    }
}

impl Edit {
    fn finish(self, outcome: Outcome) {
        let _ = self.answer.send(outcome); // a caller that has gone finds out by reading, as after a crash
    }
}

impl Store {
    /// Changes one entry if it is still `from`, and returns the pool's new resource version.
    pub(super) async fn swap_entry(
        &self,
        pool: &PoolId,
        address: IpAddr,
        from: Option<Holder>,
        to: Option<Holder>,
    ) -> Outcome {
        let (answer, answered) = oneshot::channel();
        let start_writer = || {
            tokio::spawn(self.clone().write_until_idle(pool.clone()));
            Vec::new()
        };
        lock(&self.queues.0).entry(pool.clone()).or_insert_with(start_writer).push(Edit { address, from, to, answer });
        crate::progress::waiting_for(format_args!("the API server (trying to update IPPool {})", pool.name()));
        answered.await.unwrap_or(Err(Error::Abandoned))
    }

    async fn write_until_idle(self, pool: PoolId) {
        let (mut batch, mut surprises, mut collisions, mut backoff) = (Vec::new(), 0, 0, Duration::ZERO);
        loop {
            self.queues.refill(&pool, &mut batch);
            if batch.is_empty() {
                return;
            }
            let (size, started) = (batch.len(), Instant::now());
            let version = self.cache.newest_version(&pool).filter(|_| collisions < MAX_COLLISIONS);
            let written = self.write(&pool, &mut batch, version).await;
            if version.is_some() && written.as_ref().is_err_and(|error| error.failure == Failure::Conflict) {
                let took = started.elapsed();
                let longest = (took * WRITES_PER_BACKOFF).clamp(LONGEST_BACKOFF.0, LONGEST_BACKOFF.1);
                (collisions, backoff) = (collisions + 1, (backoff.max(took) * 2).min(longest));
                self.api.counters.conflicts.inc();
                tokio::time::sleep(backoff.mul_f64(fastrand::f64())).await;
                continue;
            }
            (collisions, backoff) = (0, backoff / 2);
            let failure = match written {
                Ok(()) => None,
                Err(error) => self.diagnose(&pool, &mut batch, error, surprises >= MAX_SURPRISES).await.err(),
            };
            surprises = if failure.is_none() && batch.len() == size { surprises + 1 } else { 0 };
            if let Some(error) = failure {
                batch.drain(..).for_each(|edit| edit.finish(Err(error.clone())));
            }
        }
    }

    /// Answers the edits if the write succeeds, and otherwise leaves them in `batch`.
    async fn write(&self, pool: &PoolId, batch: &mut Vec<Edit>, version: Option<u64>) -> Result<(), ApiError> {
        let (name, pools, (stored, size)) = (pool.name(), self.api.of::<IpPool>(), self.cache.range_and_size(pool));
        let range = stored.clone().unwrap_or_else(|| pool.subnet.to_string());
        let key = |edit: &Edit| entry_key(range.parse().ok()?, edit.address);
        for edit in batch.extract_if(.., |edit| key(edit).is_none()) {
            let address = edit.address;
            edit.finish(Err(Error::PoolRange { pool: name.clone(), range: range.clone(), address }));
        }
        if stored.is_none() {
            // A pool that does not exist has no entry to change, and is not made for the sake of a release.
            let mut added = HashSet::new();
            let is_first = |edit: &mut Edit| edit.from.is_none() && edit.to.is_some() && added.insert(edit.address);
            let kept = batch.extract_if(.., is_first).collect();
            std::mem::replace(batch, kept).into_iter().for_each(|edit| edit.finish(Ok(None)));
        }
        if batch.is_empty() {
            return Ok(());
        }
        let keyed = batch.iter().filter_map(|edit| Some((key(edit)?, edit)));
        self.api.counters.pool_writes.inc();
        let written = if stored.is_some() {
            let (patch, options) = (patch(&range, version, keyed), PatchParams::default());
            let call = async {
                let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
                pools.patch_metadata(&name, &options, &patch).await
            };
            self.api.send_within(write_timeout(size), format!("update IPPool {name}"), call).await?.metadata
        } else {
            let (object, options) = (new_pool(&name, &range, keyed), PostParams::default());
            self.api.send(format!("create IPPool {name}"), pools.create(&options, &object)).await?.metadata
        };
        self.cache.note_write(pool, &range, &written, batch.iter().map(|edit| (edit.address, edit.to.is_some())));
        for edit in batch.drain(..) {
            self.api.counters.pool_edits.inc();
            edit.finish(Ok(Some(written.resource_version.clone().unwrap_or_default())));
        }
        Ok(())
    }

    /// Finds out why a write failed, and refuses the edits whose guard does not hold. The rest can be sent again.
    async fn diagnose(
        &self,
        pool: &PoolId,
        batch: &mut Vec<Edit>,
        error: ApiError,
        give_up: bool,
    ) -> Result<(), Error> {
        let refused =
            matches!(error.failure, Failure::Invalid | Failure::NotFound | Failure::AlreadyExists | Failure::Conflict);
        let server_failed = error.answered && error.failure == Failure::Unavailable;
        if give_up || !(refused || server_failed) {
            return Err(error.into());
        }
        let mut entries = self.entries(pool).await?;
        if server_failed {
            // A failed write to a pool whose entries come near etcd's limit is put down to that.
            let holders = entries.values().map(|entry| &entry.holder);
            let bytes = stored_bytes(holders.chain(batch.iter().filter_map(|edit| edit.to.as_ref())));
            if bytes <= MAX_BYTES || batch.iter().all(|edit| edit.from.is_some()) {
                return Err(error.into());
            }
            // The releases that shared the patch are what makes room.
            for edit in batch.extract_if(.., |edit| edit.from.is_none()) {
                edit.finish(Err(Error::PoolTooLarge(pool.name())));
            }
        }
        for edit in std::mem::take(batch) {
            if entries.get(&edit.address).map(|entry| &entry.holder) != edit.from.as_ref() {
                edit.finish(Ok(None));
                continue;
            }
            entries.remove(&edit.address);
            entries.extend(edit.to.clone().map(|holder| (edit.address, Entry::of(holder))));
            batch.push(edit);
        }
        Ok(())
    }
}

fn new_pool<'a>(name: &str, range: &str, edits: impl Iterator<Item = (String, &'a Edit)>) -> IpPool {
    let entries = edits.filter_map(|(key, edit)| {
        edit.to.clone().map(|Holder { id, podref, ifname }| (key, PoolEntry { id, podref, ifname }))
    });
    IpPool {
        metadata: ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() },
        spec: PoolSpec { range: range.to_owned(), allocations: entries.collect() },
    }
}

fn patch<'a>(stored_range: &str, version: Option<u64>, edits: impl Iterator<Item = (String, &'a Edit)>) -> Value {
    let mut operations = vec![
        // The keys are offsets from this.
        json!({"op": "test", "path": "/spec/range", "value": stored_range}),
        // Tracking the manager of every entry doubles the server's work, and the pool's size with it.
        json!({"op": "add", "path": "/metadata/managedFields", "value": [{}]}),
    ];
    let guard = |version: u64| json!({"op": "add", "path": "/metadata/resourceVersion", "value": version.to_string()});
    operations.extend(version.map(guard));
    for (key, edit) in edits {
        let path = format!("/spec/allocations/{key}");
        operations.push(json!({"op": "test", "path": path, "value": edit.from}));
        operations.push(match &edit.to {
            Some(holder) => json!({"op": "add", "path": path, "value": holder}),
            None => json!({"op": "remove", "path": path}),
        });
    }
    operations.into()
}
