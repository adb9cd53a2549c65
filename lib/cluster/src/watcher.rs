//! Following objects for as long as a program runs.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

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
    let mut pause = FIRST_PAUSE;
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
                    if started.elapsed() > LONGEST_PAUSE * 4 {
                        pause = FIRST_PAUSE;
                    }
                    if pause == FIRST_PAUSE {
                        tracing::warn!("the watch on {} failed and will start again: {error}", K::plural(&()));
                    }
                    break;
                }
            }
        }
        visit(Change::Reset);
        // The spread keeps all of a cluster's nodes from returning at the same instant.
        tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
