//! Following objects for as long as a program runs.

use std::convert::Infallible;
use std::fmt::{Debug, Display};
use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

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
    let mut backoff = Backoff::default();
    visit(Change::Reset);
    loop {
        let followed = watcher::watcher(api.clone(), config.clone()).try_for_each(|event| {
            match event {
                Event::Init => {}
                Event::InitApply(object) | Event::Apply(object) => visit(Change::Applied(object)),
                Event::InitDone => visit(Change::Listed),
                Event::Delete(object) => visit(Change::Deleted(object)),
            }
            std::future::ready(Ok(()))
        });
        let failure = followed.await.err();
        visit(Change::Reset);
        backoff.wait(&K::plural(&()), failure).await;
    }
}

/// Like [`watch`], but leaves out the objects that exist already, so that its start costs the same however many they are.
/// Every change that is made after [`Change::Listed`] is handed over.
pub async fn watch_changes<K>(api: Api<K>, mut visit: impl FnMut(Change<K>))
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut backoff = Backoff::default();
    visit(Change::Reset);
    loop {
        let Err(failure) = follow_changes(&api, &mut visit).await;
        visit(Change::Reset);
        backoff.wait(&K::plural(&()), Some(failure)).await;
    }
}

async fn follow_changes<K>(api: &Api<K>, visit: &mut impl FnMut(Change<K>)) -> kube::Result<Infallible>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let mut version = api.list(&ListParams::default().limit(1)).await?.metadata.resource_version.unwrap_or_default();
    visit(Change::Listed);
    loop {
        let mut events = pin!(api.watch(&WatchParams::default(), &version).await?);
        while let Some(event) = events.try_next().await? {
            let (object, change): (K, fn(K) -> Change<K>) = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Change::Applied),
                WatchEvent::Deleted(object) => (object, Change::Deleted),
                WatchEvent::Bookmark(bookmark) => {
                    version = bookmark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            };
            version = object.resource_version().unwrap_or(version);
            visit(change(object));
        }
    }
}

/// The pause between a watch's failure and its next start.
struct Backoff {
    pause: Duration,
    started: Instant,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { pause: FIRST_BACKOFF, started: Instant::now() }
    }
}

impl Backoff {
    async fn wait(&mut self, plural: &str, failure: Option<impl Display>) {
        if self.started.elapsed() > MAX_BACKOFF * 4 {
            self.pause = FIRST_BACKOFF;
        }
        if let Some(error) = failure.filter(|_| self.pause == FIRST_BACKOFF) {
            tracing::warn!("the watch on {plural} failed and will start again: {error}");
        }
        // The jitter keeps all of a cluster's nodes from returning at the same instant.
        tokio::time::sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        *self = Self { pause: (self.pause * 2).min(MAX_BACKOFF), started: Instant::now() };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Pod;
    use crate::mock_server::replying;

    /// Each change in ten minutes of paused time, with the time at which it came, and the URI of each request.
    async fn watch_for_a_while(
        replies: Vec<(u16, Value)>,
        changes_only: bool,
    ) -> (Vec<(String, Duration)>, Vec<String>) {
        let ((client, uris), mut changes, start) = (replying(replies), Vec::new(), Instant::now());
        let visit = |change: Change<Pod>| {
            let change = match change {
                Change::Applied(pod) => format!("+{}", pod.name()),
                Change::Deleted(pod) => format!("-{}", pod.name()),
                other => format!("{other:?}"),
            };
            changes.push((change, start.elapsed()));
        };
        let watching = async {
            match changes_only {
                true => watch_changes(Api::all(client), visit).await,
                false => watch(Api::all(client), watcher::Config::default(), visit).await,
            }
        };
        tokio::time::timeout(Duration::from_secs(600), watching).await.unwrap_err();
        (changes, uris.lock().unwrap().clone())
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_ends_is_resumed_and_one_that_fails_is_followed_by_a_new_listing() {
        let pod = |name, version| json!({"metadata": {"name": name, "resourceVersion": version}});
        let list = |name| (200, json!({"metadata": {"resourceVersion": "5"}, "items": [pod(name, "4")]}));
        let deleted = (200, json!({"type": "DELETED", "object": pod("a", "6")}));
        let failed = (200, json!({"type": "ERROR", "object": {"status": "Failure", "code": 500}}));
        let replies = vec![list("a"), deleted, failed, list("b")];
        for (changes_only, expected) in
            [(false, "Reset +a Listed -a Reset +b Listed"), (true, "Reset Listed -a Reset Listed")]
        {
            let (changes, uris) = watch_for_a_while(replies.clone(), changes_only).await;
            assert_eq!(Vec::from_iter(changes.into_iter().map(|(change, _)| change)).join(" "), expected);
            assert_eq!(uris[0].ends_with("limit=1"), changes_only, "{uris:?}");
            assert!(uris[1].contains("resourceVersion=5") && uris[2].contains("resourceVersion=6"), "{uris:?}");
            assert!(!uris[3].contains("watch="), "{uris:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_backoff_after_a_failure_doubles_up_to_its_limit() {
        let (changes, _) = watch_for_a_while(vec![(500, json!({})); 9], false).await;
        let backoffs: Vec<_> = changes[1..].windows(2).map(|pair| pair[1].1 - pair[0].1).collect();
        assert_eq!(backoffs.len(), 8);
        for (backoff, most) in backoffs.iter().zip([500, 1000, 2000, 4000, 8000, 10_000, 10_000, 10_000]) {
            assert!((most / 2..=most + 1).contains(&backoff.as_millis()), "{backoffs:?}");
        }
    }
}
