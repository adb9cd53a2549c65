//! Following objects for as long as a program runs.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// What a watch has to tell.
#[derive(Debug)]
pub enum Change<K> {
    /// The watch starts, or has failed and will start again. What it told before may be out of date.
    Reset,
    /// An object of the first listing, or one that has been created or changed since.
    Applied(K),
    /// The listing is complete, and from now on the objects are current.
    Listed,
    Deleted(K),
}

/// Hands over each change for ever.
///
/// After a failure it lists again, and does not resume. If etcd was restored meanwhile, the server would accept the old
/// resource version and then say nothing until its own had caught up.
pub async fn watch<K>(api: Api<K>, config: watcher::Config, mut visit: impl FnMut(Change<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut backoff = FIRST_BACKOFF;
    visit(Change::Reset);
    loop {
        let mut events = pin!(watcher::watcher(api.clone(), config.clone()));
        let started = tokio::time::Instant::now();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => {}
                Ok(Event::InitApply(object) | Event::Apply(object)) => visit(Change::Applied(object)),
                Ok(Event::InitDone) => visit(Change::Listed),
                Ok(Event::Delete(object)) => visit(Change::Deleted(object)),
                Err(error) => {
                    if started.elapsed() > MAX_BACKOFF * 4 {
                        backoff = FIRST_BACKOFF;
                    }
                    if backoff == FIRST_BACKOFF {
                        tracing::warn!("the watch on {} failed and will start again: {error}", K::plural(&()));
                    }
                    break;
                }
            }
        }
        visit(Change::Reset);
        // The jitter keeps all of a cluster's nodes from returning at the same instant.
        tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        backoff = (backoff * 2).min(MAX_BACKOFF);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Pod;
    use crate::mock_server::replying;

    /// Each change in ten minutes of paused time, with the time at which it came, and the URI of each request.
    async fn watch_for_a_while(replies: Vec<(u16, Value)>) -> (Vec<(String, Duration)>, Vec<String>) {
        let ((client, uris), mut changes, start) = (replying(replies), Vec::new(), tokio::time::Instant::now());
        let watching = watch(Api::<Pod>::all(client), watcher::Config::default(), |change| {
            let change = match change {
                Change::Applied(pod) => format!("+{}", pod.name()),
                Change::Deleted(pod) => format!("-{}", pod.name()),
                other => format!("{other:?}"),
            };
            changes.push((change, start.elapsed()));
        });
        tokio::time::timeout(Duration::from_secs(600), watching).await.unwrap_err();
        (changes, uris.lock().unwrap().clone())
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_ends_is_resumed_and_one_that_fails_is_followed_by_a_new_listing() {
        let pod = |name, version| json!({"metadata": {"name": name, "resourceVersion": version}});
        let list = |name| (200, json!({"metadata": {"resourceVersion": "5"}, "items": [pod(name, "4")]}));
        let deleted = (200, json!({"type": "DELETED", "object": pod("a", "6")}));
        let failed = (200, json!({"type": "ERROR", "object": {"status": "Failure", "code": 500}}));
        let (changes, uris) = watch_for_a_while(vec![list("a"), deleted, failed, list("b")]).await;
        let changes: Vec<_> = changes.into_iter().map(|(change, _)| change).collect();
        assert_eq!(changes, ["Reset", "+a", "Listed", "-a", "Reset", "+b", "Listed"]);
        assert!(uris[2].contains("resourceVersion=6") && !uris[3].contains("watch="), "{uris:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn the_backoff_after_a_failure_doubles_up_to_its_limit() {
        let (changes, _) = watch_for_a_while(vec![(500, json!({})); 9]).await;
        let backoffs: Vec<_> = changes[1..].windows(2).map(|pair| pair[1].1 - pair[0].1).collect();
        assert_eq!(backoffs.len(), 8);
        for (backoff, most) in backoffs.iter().zip([500, 1000, 2000, 4000, 8000, 10_000, 10_000, 10_000]) {
            assert!((most / 2..=most + 1).contains(&backoff.as_millis()), "{backoffs:?}");
        }
    }
}
