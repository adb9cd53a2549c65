//! Gives running pods with `keepClusterRoutes` the ServiceCIDRs that are added after they started.

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::ServiceCIDR;
use braid_cni::{Error, Failures, Result, Verb};
use kube::Client;
use kube::runtime::watcher;
use tokio::sync::Notify;

use super::Daemon;
use crate::deadline::Deadline;

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// Updates the pods once, for what changed while the daemon was down, and then after each change.
pub(super) async fn follow(daemon: Arc<Daemon>, client: Client) {
    let (cache, changed) = (&daemon.api.service_ranges, Notify::new());
    let watch = async {
        cache.start_watch.notified().await;
        let objects = kube::Api::<ServiceCIDR>::all(client);
        cache.objects.watch(objects, watcher::Config::default(), || changed.notify_one()).await;
    };
    let update = async {
        // Until then the daemon has not read the runtime's config, which may name ranges.
        while daemon.health.get().is_err() {
            tokio::time::sleep(FIRST_BACKOFF).await;
        }
        // Only the sandboxes that failed are tried again. On a busy node some newer one is always in its ADD.
        let (mut backoff, mut outdated) = (FIRST_BACKOFF, None);
        loop {
            let daemon = Arc::clone(&daemon);
            let round = tokio::task::spawn_blocking(move || (update_pods(&daemon, &mut outdated), outdated)).await;
            let outcome;
            (outcome, outdated) = round.unwrap_or_else(|error| (Err(Error::other(error)), None));
            if let Err(error) = outcome {
                // The first failure is usually a sandbox whose ADD is still running.
                if backoff > FIRST_BACKOFF {
                    tracing::warn!("the cluster routes of running pods may be out of date: {error}");
                }
                if tokio::time::timeout(backoff, changed.notified()).await.is_err() {
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                    continue;
                }
            } else {
                changed.notified().await;
            }
            (backoff, outdated) = (FIRST_BACKOFF, None);
        }
    };
    tokio::join!(watch, update);
}

/// Updates the `outdated` sandboxes, or with `None` all of them, and leaves there those that it could not.
fn update_pods(daemon: &Daemon, outdated: &mut Option<Vec<String>>) -> Result<()> {
    let (settings, mut failures) = (daemon.settings(), Failures::default());
    let engine = daemon.engine(&settings, Deadline::of(Verb::Add, &settings));
    let sandboxes = match outdated {
        Some(sandboxes) => sandboxes,
        None => outdated.insert(engine.store().sandboxes()?),
    };
    sandboxes.retain(|container_id| failures.note(engine.update_cluster_ranges(container_id)).is_none());
    failures.finish()
}
