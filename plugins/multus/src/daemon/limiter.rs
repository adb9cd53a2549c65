//! The bound on work in progress, which is what bounds the memory of the daemon's children.
//!
//! A call first queues with the calls that are like it: the same verb for the same set of networks. So a network that
//! hangs delays only the ADDs of its own pods. Calls with extra networks then share a pool of slots, and one that is
//! taking long gives its slot back, so that several hung networks do not fill the pool either.

use std::collections::HashMap;
use std::convert::Infallible;
use std::num::NonZeroU16;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use braid_cni::{Result, Verb};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock, Semaphore};

use super::queue::Queue;
use crate::deadline::Deadline;

/// How many calls of one queue run at once, for pods without and with extra networks.
const PRIMARY_ONLY_CONCURRENCY: usize = 4;
const EXTRA_NETWORKS_CONCURRENCY: usize = 8;
/// More than one queue can take.
const SHARED_SLOTS: usize = 12;
/// A call that has run this long is waiting for something, and not using the processor.
const SLOW_AFTER: Duration = Duration::from_secs(1);
const MAX_SLOW_CALLS: usize = 64;
const GC_POLL: Duration = Duration::from_millis(20);

pub(super) struct CallLimiter {
    /// `connectionLimit`, which counts every call that runs, however slow.
    limit: Option<usize>,
    queues: Mutex<HashMap<Queue, Weak<Semaphore>>>,
    slots: Arc<Semaphore>,
    slow_calls: Arc<Semaphore>,
    /// GC holds it alone, because it would take an attachment that is being made for a stale one.
    attachments: Arc<RwLock<()>>,
    waiting: Gauge,
    /// Held shared by whatever must end before the daemon does.
    busy: Arc<RwLock<()>>,
}

/// What a call holds until it ends.
struct Permits {
    _permit: OwnedSemaphorePermit,
    _shared: Option<OwnedRwLockReadGuard<()>>,
    _exclusive: Option<OwnedRwLockWriteGuard<()>>,
    _busy: OwnedRwLockReadGuard<()>,
}

struct WaitingGuard<'a>(&'a Gauge);

impl Drop for WaitingGuard<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl CallLimiter {
    pub(super) fn new(limit: Option<NonZeroU16>, waiting: Gauge) -> Self {
        let limit = limit.map(|limit| usize::from(limit.get()));
        Self {
            limit,
            queues: Mutex::default(),
            slots: Semaphore::new(limit.unwrap_or(SHARED_SLOTS)).into(),
            slow_calls: Semaphore::new(if limit.is_some() { 0 } else { MAX_SLOW_CALLS }).into(),
            attachments: Arc::default(),
            waiting,
            busy: Arc::default(),
        }
    }

    /// Runs `work` on a blocking thread, if its turn comes before the deadline. Gives nothing if the limiter closed first.
    ///
    /// Dropping the future gives up a place in the queue, but work that has begun runs to its end.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        queue: &Queue,
        deadline: Deadline,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Option<Result<T>> {
        let Ok(acquired) = tokio::time::timeout_at(deadline.instant().into(), self.acquire(queue)).await else {
            return Some(Err(queue.timeout_error()));
        };
        let (permits, slot) = acquired?;
        let slow_calls = Arc::clone(&self.slow_calls);
        let holder = tokio::spawn(async move {
            let _permits = permits;
            tokio::select! {
                finished = tokio::task::spawn_blocking(work) => finished,
                never = hold_until_slow(slot, &slow_calls) => match never {},
            }
        });
        holder.await.flatten().inspect_err(|error| tracing::error!("{error}")).ok()
    }

    /// Whether a call that runs is the only one. Each call holds a reference to its queue's semaphore.
    pub(super) fn has_only_one_call(&self) -> bool {
        self.queues().values().map(Weak::strong_count).sum::<usize>() == 1
    }

    /// Keeps the daemon from exiting, unless it has begun to.
    pub(super) fn hold(&self) -> Option<OwnedRwLockReadGuard<()>> {
        Arc::clone(&self.busy).try_read_owned().ok()
    }

    /// Turns away what is queued, and waits for what has begun.
    pub(super) async fn close(&self) {
        self.slots.close();
        self.queues().values().filter_map(Weak::upgrade).for_each(|semaphore| semaphore.close());
        drop(self.busy.write().await);
    }

    async fn acquire(&self, queue: &Queue) -> Option<(Permits, Option<OwnedSemaphorePermit>)> {
        self.waiting.inc();
        let _waiting = WaitingGuard(&self.waiting);
        let queue_permit = self.semaphore_of(queue).acquire_owned().await.ok()?;
        // The node is not ready while STATUS waits.
        let needs_slot = queue.verb != Verb::Status && (self.limit.is_some() || !queue.is_primary_only());
        let (shared, exclusive) = match queue.verb {
            Verb::Status => (None, None),
            Verb::Gc => (None, Some(self.exclusive().await)),
            _ => (Some(Arc::clone(&self.attachments).read_owned().await), None),
        };
        let slot = if needs_slot { Some(Arc::clone(&self.slots).acquire_owned().await.ok()?) } else { None };
        Some((Permits { _permit: queue_permit, _shared: shared, _exclusive: exclusive, _busy: self.hold()? }, slot))
    }

    /// Polls, because a writer that queued behind a hung network would hold up every later call.
    async fn exclusive(&self) -> OwnedRwLockWriteGuard<()> {
        loop {
            match Arc::clone(&self.attachments).try_write_owned() {
                Ok(guard) => return guard,
                Err(_) => tokio::time::sleep(GC_POLL).await,
            }
        }
    }

    /// A queue lasts as long as it has a call.
    fn semaphore_of(&self, queue: &Queue) -> Arc<Semaphore> {
        let mut queues = self.queues();
        if let Some(semaphore) = queues.get(queue).and_then(Weak::upgrade) {
            return semaphore;
        }
        let concurrency = match self.limit {
            Some(limit) => (limit - 1).max(1),
            None if queue.is_primary_only() => PRIMARY_ONLY_CONCURRENCY,
            None => EXTRA_NETWORKS_CONCURRENCY,
        };
        let semaphore = Arc::new(Semaphore::new(concurrency));
        queues.retain(|_, semaphore| semaphore.strong_count() > 0);
        queues.insert(queue.clone(), Arc::downgrade(&semaphore));
        semaphore
    }

    fn queues(&self) -> MutexGuard<'_, HashMap<Queue, Weak<Semaphore>>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps the slot, or in its stead a place among the slow calls, until it is dropped.
async fn hold_until_slow(slot: Option<OwnedSemaphorePermit>, slow_calls: &Semaphore) -> Infallible {
    let _permit = match slot {
        Some(_slot) => {
            tokio::time::sleep(SLOW_AFTER).await;
            slow_calls.acquire().await.ok()
        }
        None => None,
    };
    std::future::pending().await
}
