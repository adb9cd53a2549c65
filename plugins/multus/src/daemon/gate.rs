//! The bound on work in progress, which is what bounds the memory of the daemon's children.

use std::num::NonZeroU16;
use std::sync::Arc;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit, RwLock, Semaphore};

const PLAIN_SLOTS: u16 = 4;
const EXTRA_SLOTS: u16 = 8;

/// Pods that ask for nothing have slots of their own, so that a hung secondary network cannot hold them up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Plain,
    Extra,
    /// Nothing else runs meanwhile: GC would take an attachment that is being made for a stale one.
    Alone,
}

pub(super) struct Gate {
    /// One pool for each lane, or a single one for both, with its size.
    pools: Vec<(Arc<Semaphore>, u16)>,
    waiting: Gauge,
    /// Held shared by whatever must end before the daemon does.
    busy: Arc<RwLock<()>>,
}

struct Waiting<'a>(&'a Gauge);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Gate {
    pub(super) fn new(limit: Option<NonZeroU16>, waiting: Gauge) -> Self {
        let sizes = limit.map_or(vec![PLAIN_SLOTS, EXTRA_SLOTS], |limit| vec![limit.get()]);
        let pools = sizes.into_iter().map(|size| (Arc::new(Semaphore::new(size.into())), size)).collect();
        Self { pools, waiting, busy: Arc::default() }
    }

    /// Runs `work` on a blocking thread when its turn comes. Gives nothing if the gate closed first.
    ///
    /// Dropping the future gives up a place in the queue, but work that has begun runs to its end.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let held = (self.admit(lane).await?, self.hold()?);
        let finished = tokio::task::spawn_blocking(move || (work(), held).0).await;
        finished.inspect_err(|error| tracing::error!("{error}")).ok()
    }

    /// Keeps the daemon from exiting, unless it has begun to.
    pub(super) fn hold(&self) -> Option<OwnedRwLockReadGuard<()>> {
        Arc::clone(&self.busy).try_read_owned().ok()
    }

    /// Turns away what is queued, and waits for what has begun.
    pub(super) async fn close(&self) {
        self.pools.iter().for_each(|(pool, _)| pool.close());
        drop(self.busy.write().await);
    }

    async fn admit(&self, lane: Lane) -> Option<Vec<OwnedSemaphorePermit>> {
        self.waiting.inc();
        let _waiting = Waiting(&self.waiting);
        let pools = match lane {
            Lane::Plain => &self.pools[..1],
            Lane::Extra => &self.pools[self.pools.len() - 1..],
            Lane::Alone => &self.pools,
        };
        let mut permits = Vec::new();
        // The slow lane first, so that plain pods go on while it empties.
        for (pool, size) in pools.iter().rev() {
            let slots = if lane == Lane::Alone { *size } else { 1 };
            permits.push(Arc::clone(pool).acquire_many_owned(slots.into()).await.ok()?);
        }
        Some(permits)
    }
}
