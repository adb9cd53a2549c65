//! What a node hears from `braid-controller`, and the one place that decides which objects the node writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_cluster::{Change, Failure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::runtime::watcher::Config;
use tokio::sync::watch::{self, Receiver, Sender};

use crate::names::PoolId;
use crate::protocol::Mode;
use crate::store::hint::{CONTROLLER_LEASE, ControllerStatus, Hint};
use crate::{Error, Storage, Store};

/// How long a call waits for a watch's first listing before it does without.
const FIRST_LISTING: Duration = Duration::from_secs(2);
const HINT_POLL: Duration = Duration::from_millis(500);

/// The mode in which to claim an address. Without a hint that says otherwise, `auto` writes both objects.
pub fn mode(storage: Storage, status: &ControllerStatus, hint: Option<&Hint>) -> Mode {
    match storage {
        // A pool that is too large cannot be written by a node either.
        Storage::Auto if hint.is_some_and(|hint| hint.mirrored && (hint.too_large || status.is_mirroring())) => {
            Mode::Mirrored
        }
        Storage::Auto | Storage::Pool => Mode::Pool,
        Storage::PerAddress => Mode::PerAddress,
        Storage::PoolOnly => Mode::PoolOnly,
    }
}

/// A hint, and when it came.
pub(super) type Received = Option<(Arc<Hint>, Instant)>;

/// The agent watches the Leases. The plugin, when it acts alone, reads each once.
pub(super) struct Controller {
    store: Store,
    pub(super) is_watched: bool,
    /// `None` until it is first known.
    status: Sender<Option<ControllerStatus>>,
}

/// One pool's hint. The watch ends when this is dropped.
#[derive(Clone)]
pub(super) struct Subscription(Receiver<Option<Received>>);

impl Controller {
    pub(super) fn new(store: Store, is_watched: bool) -> Self {
        Self { store, is_watched, status: Sender::new(None) }
    }

    /// Follows the controller's Lease for ever. `interrupted` is called when the watch breaks.
    pub(super) async fn watch(&self, interrupted: impl Fn()) {
        let update = |lease: Option<&Lease>| _ = self.status.send_replace(Some(status_of(lease)));
        follow(&self.store, CONTROLLER_LEASE, update, interrupted).await;
    }

    /// The default if there has never been a controller.
    pub(super) async fn status(&self) -> Result<ControllerStatus, Error> {
        if self.is_watched {
            let _ = tokio::time::timeout(FIRST_LISTING, self.status.subscribe().wait_for(Option::is_some)).await;
        } else if self.status.borrow().is_none() {
            self.status.send_replace(Some(status_of(self.read(CONTROLLER_LEASE).await?.as_ref())));
        }
        Ok(self.status.borrow().clone().unwrap_or_default())
    }

    /// By the status that was last seen.
    pub(super) fn is_alive(&self) -> bool {
        self.status.borrow().as_ref().is_some_and(ControllerStatus::is_alive)
    }

    /// The mode in which to go on with an address that was claimed in `claimed`.
    pub(super) async fn mode_of_held(&self, claimed: Mode) -> Result<Mode, Error> {
        let is_mirrored = claimed == Mode::Mirrored && self.status().await?.is_mirroring();
        Ok(if is_mirrored { claimed } else { claimed.unmirrored() })
    }

    pub(super) async fn read_hint(&self, pool: &PoolId) -> Result<Option<Hint>, Error> {
        Ok(self.read(&Hint::lease_name(pool)).await?.as_ref().and_then(Hint::of))
    }

    /// For a network that writes entries with no reservations, which other nodes do not see in a mirrored pool. Waits
    /// until the controller has reacted to the network, or its promise has run out, and says whether the pool may have
    /// mirrored reservations.
    pub(super) async fn wait_until_unmirrored(&self, pool: &PoolId) -> Result<bool, Error> {
        let first = self.status().await?;
        let (mut status, mut was_mirrored) = (first.clone(), false);
        while status != ControllerStatus::default() {
            let Some(hint) = self.read_hint(pool).await? else { break };
            was_mirrored |= hint.mirrored || hint.held > 0;
            // A controller that renews its promise and leaves the hint alone does not know the network.
            if !hint.mirrored || !status.is_mirroring() || status.promised != first.promised {
                break;
            }
            crate::progress::waiting_for(format_args!("the controller to stop mirroring IPPool {}", hint.pool));
            tokio::time::sleep(HINT_POLL).await;
            status = status_of(self.read(CONTROLLER_LEASE).await?.as_ref());
        }
        Ok(was_mirrored)
    }

    pub(super) fn subscribe(&self, pool: &PoolId) -> Subscription {
        let (store, name, (sender, receiver)) =
            (self.store.clone(), Hint::lease_name(pool), watch::channel(None::<Received>));
        tokio::spawn(async move {
            let update = |lease: Option<&Lease>| {
                let hint = lease.and_then(Hint::of);
                let was_mirrored = sender.borrow().iter().flatten().any(|(hint, _)| hint.mirrored);
                if !was_mirrored && hint.as_ref().is_some_and(|hint| hint.mirrored) {
                    store.stop_watching_pools();
                }
                sender.send_replace(Some(hint.map(|hint| (Arc::new(hint), Instant::now()))));
            };
            tokio::select! {
                () = follow(&store, &name, update, || ()) => {}
                () = sender.closed() => {}
            }
        });
        Subscription(receiver)
    }

    /// A node that may not read Leases does without the controller.
    pub(super) async fn read(&self, name: &str) -> Result<Option<Lease>, Error> {
        match self.store.api.send(format!("read Lease {name}"), self.store.api.of().get_opt(name)).await {
            Err(error) if error.failure == Failure::Forbidden => Ok(None),
            read => Ok(read?),
        }
    }
}

impl Subscription {
    pub(super) async fn first(&mut self) {
        let _ = tokio::time::timeout(FIRST_LISTING, self.0.wait_for(Option::is_some)).await;
    }

    pub(super) fn latest(&mut self) -> Received {
        self.0.borrow_and_update().clone().flatten()
    }

    /// Says whether a hint came after the [latest](Self::latest) that was taken, waiting up to `timeout` for one.
    pub(super) async fn has_news_within(&mut self, timeout: Duration) -> bool {
        matches!(tokio::time::timeout(timeout, self.0.changed()).await, Ok(Ok(())))
    }
}

fn status_of(lease: Option<&Lease>) -> ControllerStatus {
    lease.map(ControllerStatus::of).unwrap_or_default()
}

/// Follows one Lease. While the watch is broken the last state stands, since a promise runs out by itself.
async fn follow(store: &Store, name: &str, update: impl Fn(Option<&Lease>), interrupted: impl Fn()) {
    let (config, mut resets) = (Config::default().fields(&format!("metadata.name={name}")), 0_u32);
    let (mut is_current, mut exists) = (false, None);
    braid_cluster::watch(store.api.of(), config, |change| match change {
        Change::Reset => {
            resets = resets.saturating_add(1);
            match exists {
                Some(_) => exists = Some(false),
                // No call should wait for a watch that cannot start.
                None if resets > 1 => update(None),
                None => {}
            }
            if std::mem::take(&mut is_current) {
                interrupted();
            }
        }
        Change::Listed => {
            is_current = true;
            if !*exists.get_or_insert(false) {
                update(None);
            }
        }
        Change::Applied(lease) => {
            exists = Some(true);
            update(Some(&lease));
        }
        Change::Deleted(_) => update(None),
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_leaves_the_entry_to_the_controller_and_only_on_its_word_for_that_pool() {
        let promising = ControllerStatus { promised: Some(jiff::Timestamp::now()), ..ControllerStatus::default() };
        let (silent, unmirrored) = (ControllerStatus::default(), Hint::default());
        let mirrored = Hint { mirrored: true, ..Hint::default() };
        let too_large = Hint { too_large: true, ..mirrored.clone() };
        for (storage, status, hint, expected) in [
            (Storage::Auto, &promising, Some(&mirrored), Mode::Mirrored),
            (Storage::Auto, &promising, Some(&unmirrored), Mode::Pool),
            (Storage::Auto, &promising, None, Mode::Pool),
            (Storage::Auto, &silent, Some(&mirrored), Mode::Pool),
            (Storage::Auto, &silent, Some(&too_large), Mode::Mirrored),
            (Storage::Pool, &promising, Some(&too_large), Mode::Pool),
        ] {
            assert_eq!(mode(storage, status, hint), expected, "{storage:?} {status:?} {hint:?}");
        }
    }
}
