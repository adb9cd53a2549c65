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
        let mut backoff = FIRST_BACKOFF;
        loop {
            let daemon = Arc::clone(&daemon);
            let outcome = tokio::task::spawn_blocking(move || update_pods(&daemon)).await.map_err(Error::other);
            if let Err(error) = outcome.and_then(|updated| updated) {
                // The first failure is usually a sandbox whose ADD is still running.
                if backoff > FIRST_BACKOFF {
                    tracing::warn!("the cluster routes of running pods may be out of date: {error}");
                }
                let _ = tokio::time::timeout(backoff, changed.notified()).await; // either is a reason to try again
                backoff = (backoff * 2).min(MAX_BACKOFF);
            } else {
                backoff = FIRST_BACKOFF;
                changed.notified().await;
            }
        }
    };
    tokio::join!(watch, update);
}

fn update_pods(daemon: &Daemon) -> Result<()> {
    let (settings, mut failures) = (daemon.settings(), Failures::default());
    let engine = daemon.engine(&settings, Deadline::of(Verb::Add, &settings));
    for container_id in engine.store().sandboxes()? {
        failures.note(engine.update_cluster_ranges(&container_id));
    }
    failures.finish()
}
