//! The node's own sweep: only the node can tell that a sandbox is gone.

use std::sync::Arc;
use std::time::Duration;

use braid_host::sandbox::Liveness;
use prometheus_client::registry::Registry;

use crate::{Allocator, Error};

const PERIOD: Duration = Duration::from_secs(5);

/// Why a sweep runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// The agent has started, or time has passed.
    Periodic,
    /// An ADD, in the agent or in the plugin, has found no address. It holds its own sandbox's lock.
    RangeIsDry,
}

/// Registers the sweep's metrics, and returns the task that the agent runs for as long as it lives.
pub(crate) fn task(allocator: Arc<Allocator>, _registry: &mut Registry) -> impl Future<Output = ()> + use<> {
    async move {
        loop {
            run(&allocator, Occasion::Periodic).await;
            tokio::time::sleep(PERIOD).await;
        }
    }
}

/// Sweeps once, and returns how many addresses that freed.
pub(crate) async fn run(allocator: &Allocator, occasion: Occasion) -> usize {
    free_gone(allocator).await.unwrap_or_else(|error| {
        tracing::warn!(?occasion, "{error}; the sweep will run again");
        0
    })
}

async fn free_gone(allocator: &Allocator) -> Result<usize, Error> {
    let mut freed = allocator.release_queued().await?;
    for seen in allocator.records.all()?.into_iter().flatten().filter(|record| record.backend.is(&allocator.backend)) {
        if seen.sandbox.as_ref().is_none_or(|sandbox| sandbox.liveness(&allocator.host) != Liveness::Gone) {
            continue;
        }
        let Ok(_lock) = allocator.records.lock(&seen.holder.id, Duration::ZERO).await else { continue };
        if let Some(record) =
            allocator.records.find(&seen.holder, &seen.network.name)?.filter(|now| now.sandbox == seen.sandbox)
        {
            freed += allocator.release(record).await?.len();
        }
    }
    Ok(freed)
}
