//! What a node remembers of the pools, for the calls that write or read entries. A mirrored ADD needs none of it.
//!
//! While such calls come, an agent watches the pools' metadata, so that it reads a pool only when that has changed.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use braid_cluster::{Change, Failure, IpPool};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use tokio::sync::{Notify, watch};

use super::digests::DigestSet;
use super::pools::{Entries, Generation, generation_of};
use super::{PoolNames, Store};
use crate::address_set::AddressSet;
use crate::names::PoolId;
use crate::protocol::Mode;
use crate::semaphores::PoolSemaphores;
use crate::{Error, lock};

/// How long the watch outlasts the last call that needed it.
const WATCH_IDLE: Duration = Duration::from_secs(60);
/// How long to wait for the watch to show our own write before doing without it.
const WATCH_LAG: Duration = Duration::from_millis(500);
/// How long to wait for another call's read of the same pool.
const SHARED_READ: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct PoolCache {
    state: Mutex<State>,
    /// Held while a pool is read for its summary, so that a burst reads it once.
    reading: PoolSemaphores<1>,
    /// The newest resource version that the watch has shown.
    watched_version: watch::Sender<u64>,
    needed: Notify,
    needless: Notify,
}

#[derive(Default)]
struct State {
    is_watching: bool,
    /// Present while the watch is current.
    names: Option<Arc<PoolNames>>,
    /// The newest resource version of each pool by its name, while there is a watch.
    versions: HashMap<String, u64>,
    summaries: HashMap<PoolId, Summary>,
}

/// A pool as it was read, with this process's later writes.
struct Summary {
    /// The generation up to which no write is missing. `None` if the pool does not exist.
    generation: Option<Generation>,
    read_at: Instant,
    stored_range: Option<String>,
    /// The entries that hold their addresses.
    entries: AddressSet,
    copies: AddressSet,
    pods: DigestSet,
    size: usize,
}

impl State {
    fn note_version(&mut self, pool: &ObjectMeta) -> u64 {
        let version = pool.resource_version.as_ref().and_then(|text| text.parse::<u64>().ok()).unwrap_or_default();
        if self.is_watching {
            let newest = self.versions.entry(pool.name.clone().unwrap_or_default()).or_default();
            *newest = version.max(*newest);
        }
        version
    }
}

impl PoolCache {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// `spec.range`, or `None` if the pool is known not to exist, and how many entries it has. Both are guesses.
    pub(super) fn range_and_size(&self, pool: &PoolId) -> (Option<String>, usize) {
        let known = |summary: &Summary| (summary.stored_range.clone(), summary.size);
        self.state().summaries.get(pool).map_or((Some(pool.subnet.to_string()), 0), known)
    }

    pub(super) fn newest_version(&self, pool: &PoolId) -> Option<u64> {
        let state = self.state();
        state.names.as_ref().and(state.versions.get(&pool.name()).copied())
    }

    /// Takes in a write of ours, with each address that it gave an entry or took one from.
    pub(super) fn note_write(
        &self,
        pool: &PoolId,
        stored_range: &str,
        written: &ObjectMeta,
        edits: impl Iterator<Item = (IpAddr, bool)>,
    ) {
        let mut state = self.state();
        state.note_version(written);
        let Some(summary) = state.summaries.get_mut(pool) else { return };
        let (uid, number) = generation_of(written);
        if summary.generation.as_ref().map_or(number == 1, |known| *known == (uid.clone(), number - 1)) {
            summary.generation = Some((uid, number));
        }
        summary.stored_range = Some(stored_range.to_owned());
        for (address, exists) in edits {
            summary.copies.remove(address);
            if exists { summary.entries.insert(address) } else { summary.entries.remove(address) }
        }
    }
}

impl Store {
    /// Reads a pool's entries. One that does not exist has none.
    pub async fn entries(&self, pool: &PoolId) -> Result<Entries, Error> {
        let (read_at, found) = (Instant::now(), self.read_pool(pool).await?);
        let generation = found.as_ref().map(|found| generation_of(&found.metadata));
        let (stored_range, entries) = found.map(|found| (found.range, found.entries)).unzip();
        let entries = entries.unwrap_or_default();
        self.cache.state().summaries.insert(pool.clone(), Summary::of(generation, read_at, stored_range, &entries));
        Ok(entries)
    }

    /// The addresses that have entries in these pools, which are read again if they have changed and the last read
    /// began before `since`. Copies count only for `PoolOnly`, which has no reservation to ask.
    pub(crate) async fn addresses_with_entries(
        &self,
        pools: &[PoolId],
        names: &PoolNames,
        since: Instant,
        mode: Mode,
    ) -> Result<AddressSet, Error> {
        let mut addresses = AddressSet::default();
        for pool in pools {
            self.refresh(pool, names.generation(pool), since).await?;
            if let Some(summary) = self.cache.state().summaries.get(pool) {
                addresses.insert_all(&summary.entries);
                if mode == Mode::PoolOnly {
                    addresses.insert_all(&summary.copies);
                }
            }
        }
        Ok(addresses)
    }

    async fn refresh(&self, pool: &PoolId, listed: Option<&Generation>, since: Instant) -> Result<(), Error> {
        let Some((uid, number)) = listed else {
            let absent = || Summary::of(None, Instant::now(), None, &Entries::new());
            self.cache.state().summaries.entry(pool.clone()).or_insert_with(absent);
            return Ok(());
        };
        let is_current = || {
            let state = self.cache.state();
            let known =
                state.summaries.get(pool).and_then(|summary| Some((summary.generation.as_ref()?, summary.read_at)));
            known.is_some_and(|(known, read_at)| (known.0 == *uid && known.1 >= *number) || read_at >= since)
        };
        if !is_current() {
            let reading = self.cache.reading.of(pool);
            let _permit = tokio::time::timeout(SHARED_READ, reading.acquire()).await;
            if !is_current() {
                self.entries(pool).await?;
            }
        }
        Ok(())
    }

    /// Whether the pool had an entry for a pod of this name when it was last read.
    pub(crate) fn may_have_entry_of(&self, pool: &PoolId, podref: &str) -> bool {
        self.cache.state().summaries.get(pool).is_some_and(|summary| summary.pods.contains(podref))
    }

    /// Whether a pool that overlaps `pool`, or with `own_pool` that pool itself, has an entry that holds the address.
    pub(crate) async fn find_entry(
        &self,
        pool: &PoolId,
        address: IpAddr,
        own_pool: bool,
        mode: Mode,
    ) -> Result<bool, Error> {
        // Only upstream writes an entry before its reservation. Per-address storage is for clusters that it has left,
        // so there the watch's slight delay hides nothing.
        let names = if mode == Mode::PerAddress { self.pool_names().await? } else { self.list_pools().await? };
        let others = names.overlapping(pool).filter(|other| other.subnet.contains(&address));
        let pools: Vec<_> = others.chain(own_pool.then(|| pool.clone())).collect();
        Ok(self.addresses_with_entries(&pools, &names, Instant::now(), mode).await?.contains(address))
    }

    /// The pools as the watch last showed them, or with no watch as they are now.
    pub(crate) async fn pool_names(&self) -> Result<Arc<PoolNames>, Error> {
        self.cache.needed.notify_one();
        let watched = self.cache.state().names.clone();
        match watched {
            Some(names) => Ok(names),
            None => self.list_pools().await,
        }
    }

    /// The pools as they are now.
    pub(crate) async fn list_pools(&self) -> Result<Arc<PoolNames>, Error> {
        let (mut names, query) = (PoolNames::default(), self.small_objects());
        let note = |pool: PartialObjectMeta<IpPool>| names.set(&pool.name_any(), Some(&generation_of(&pool.metadata)));
        match self.api.list::<PartialObjectMeta<IpPool>, _>(query, note).await {
            Err(error) if error.failure == Failure::NotFound => Err(Error::NoCrds),
            listed => Ok(listed.map(|()| Arc::new(names))?),
        }
    }

    /// The pools, no earlier than our write of one at `version`. A watch delivers in order, so once it has shown that
    /// write it has shown every pool that was made before, and the answer costs no request.
    pub(super) async fn pool_names_since(&self, version: Option<&str>) -> Result<Arc<PoolNames>, Error> {
        let is_watched = self.cache.state().names.is_some();
        if let Some(version) = version.and_then(|text| text.parse::<u64>().ok()).filter(|_| is_watched) {
            let mut watched = self.cache.watched_version.subscribe();
            if tokio::time::timeout(WATCH_LAG, watched.wait_for(|watched| *watched >= version)).await.is_ok() {
                return self.pool_names().await;
            }
        }
        self.list_pools().await
    }

    /// Watches the pools whenever calls need them, for ever.
    pub(crate) async fn watch_pools_on_demand(&self) {
        let cache = &self.cache;
        loop {
            if tokio::time::timeout(WATCH_IDLE, cache.needed.notified()).await.is_ok() {
                let idle = async { while tokio::time::timeout(WATCH_IDLE, cache.needed.notified()).await.is_ok() {} };
                tokio::select! {
                    () = self.watch_pools() => {}
                    () = idle => {}
                    () = cache.needless.notified() => {}
                }
            }
            *cache.state() = State::default();
        }
    }

    /// Ends the watch until a call next needs it. Each of the controller's writes would otherwise be an event.
    pub(crate) fn stop_watching_pools(&self) {
        self.cache.needless.notify_waiters();
    }

    async fn watch_pools(&self) {
        let (api, mut listing) = (self.api.of::<PartialObjectMeta<IpPool>>(), None::<PoolNames>);
        braid_cluster::watch(api, Default::default(), |change| {
            let mut state = self.cache.state();
            let (pool, exists) = match change {
                Change::Reset => {
                    // After a restore of etcd, versions start again from lower down.
                    if state.names.is_some() {
                        *state = State::default();
                    }
                    (state.is_watching, state.versions) = (true, HashMap::new());
                    self.cache.watched_version.send_replace(0);
                    return listing = Some(PoolNames::default());
                }
                Change::Listed => return state.names = listing.take().map(Arc::new),
                Change::Applied(pool) => (pool, true),
                Change::Deleted(pool) => (pool, false),
            };
            let (name, generation) = (pool.name_any(), exists.then(|| generation_of(&pool.metadata)));
            if let Some(names) = listing.as_mut().or(state.names.as_mut().map(Arc::make_mut)) {
                names.set(&name, generation.as_ref());
            }
            let version = state.note_version(&pool.metadata);
            if !exists {
                state.versions.remove(&name);
                state.summaries.retain(|pool, _| pool.name() != name);
            }
            self.cache.watched_version.send_modify(|newest| *newest = version.max(*newest));
        })
        .await;
    }
}

impl Summary {
    fn of(generation: Option<Generation>, read_at: Instant, stored_range: Option<String>, all: &Entries) -> Self {
        let addresses =
            |copies| all.iter().filter(move |(_, entry)| entry.is_copy == copies).map(|(address, _)| *address);
        let pods = all.values().map(|entry| &entry.holder.podref).collect();
        let (entries, copies) = (addresses(false).collect(), addresses(true).collect());
        Self { generation, read_at, stored_range, entries, copies, pods, size: all.len() }
    }
}
