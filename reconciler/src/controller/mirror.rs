//! Copying reservations to the IPPools, one pool at a time, and finding out whether nodes can do without reading them.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_ipam::Error;
use braid_ipam::protocol::mirror::{is_covered, wanted_entry};
use braid_ipam::protocol::{Entry, Holder, Mode};
use braid_ipam::store::ownership::{Ownership, annotation};
use braid_ipam::store::pools::{Entries, INCOMPLETE, MAX_BYTES, MAX_ENTRIES, Pool, generation_of, stored_bytes};
use braid_netconf::whereabouts::names::PoolId;
use futures::StreamExt;

use super::Controller;
use super::state::{Examined, State};

pub(super) const TOO_LARGE: &str = "the IPPool has passed its limit of 10,000 entries and is no longer written, so a rollback to upstream is not possible";
const UNCOVERED: &str = "may have entries with no reservation";
/// A pool rests for this many times as long as its last round took, up to the limit.
const REST: (u32, Duration) = (4, Duration::from_secs(10));
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// With more, a hint would no longer be small. The rest are inherited only from a node that reads the pool.
const MAX_INHERITABLE: usize = 1000;
/// The writes that confirm these entries are merged.
const REPAIRS_AT_ONCE: usize = 128;

/// What a round is to write.
struct Plan {
    /// `None` if they would be too many.
    entries: Option<Entries>,
    /// The entries that hold an address although no reservation does, and whether it has another holder's.
    uncovered: Vec<(IpAddr, Holder, bool)>,
    inheritable: Vec<String>,
}

impl Controller {
    pub(super) async fn keep_mirror(&self) {
        loop {
            match self.next_due() {
                Some((due, pool)) if due <= Instant::now() => self.mirror(&pool).await,
                Some((due, _)) => _ = tokio::time::timeout_at(due.into(), self.mirror_due.notified()).await,
                None => self.mirror_due.notified().await,
            }
        }
    }

    /// Writes every pool that has changes, without the usual rests.
    pub(super) async fn flush_mirror(&self) {
        // A round that was cut short has already taken its pool off the list.
        let pools: Vec<_> = self
            .state()
            .pools
            .iter()
            .filter(|(_, pool)| pool.mirror_due.is_some() || pool.is_being_mirrored)
            .map(|(pool, _)| pool.clone())
            .collect();
        for pool in pools {
            // Nodes write their own entries by now, and may get in first.
            for _ in 0..5 {
                self.mirror(&pool).await;
                if self.state().pools.get(&pool).is_none_or(|pool| pool.mirror_due.is_none()) {
                    break;
                }
            }
        }
    }

    fn next_due(&self) -> Option<(Instant, PoolId)> {
        let state = self.state();
        let due = state.pools.iter().filter_map(|(pool, state)| Some((state.mirror_due?, pool)));
        due.min_by_key(|(due, _)| *due).map(|(due, pool)| (due, pool.clone()))
    }

    async fn mirror(&self, pool: &PoolId) {
        let started = Instant::now();
        if let Some(state) = self.state().pools.get_mut(pool) {
            (state.mirror_due, state.is_being_mirrored) = (None, true);
        }
        let outcome = self.examine_and_write(pool).await;
        let mut all = self.state();
        let Some(state) = all.pools.get_mut(pool).filter(|state| state.is_being_mirrored) else { return };
        state.is_being_mirrored = false;
        state.resting_until = Instant::now() + (started.elapsed() * REST.0).min(REST.1);
        state.mirror_due = state.mirror_due.map(|due| due.max(state.resting_until));
        match outcome {
            Ok(Some(examined)) => {
                let before = state.examined.replace(examined.clone()).unwrap_or_default();
                state.failing_since = None;
                if examined.too_large && !before.too_large {
                    tracing::warn!(pool = pool.name(), "{TOO_LARGE}");
                }
                if let Some(cause) = examined.obstacle.as_ref().filter(|_| before.obstacle.is_none()) {
                    tracing::warn!("IPPool {} {cause}, so nodes write it themselves", pool.name());
                }
                // The pools that overlap it depend on it too.
                all.pools
                    .iter_mut()
                    .filter(|(other, _)| other.shares_addresses(pool))
                    .for_each(|(_, other)| other.changes += 1);
                self.hints_due.notify_one();
            }
            Ok(None) => state.schedule_mirror(),
            Err(error) => {
                state.mirror_due = Some(state.resting_until.max(Instant::now() + AFTER_FAILURE));
                if state.failing_since.is_none() {
                    state.failing_since = Some(started);
                    self.note_failure(&error);
                }
            }
        }
    }

    /// `None` if the pool has changed meanwhile, and must be read again.
    async fn examine_and_write(&self, pool: &PoolId) -> Result<Option<Examined>, Error> {
        let (listed, last, is_pool_only) = {
            let state = self.state();
            let Some(known) = state.pools.get(pool) else { return Ok(None) };
            let (listed, last) = (state.stored_pools.generation(pool).cloned(), known.examined.clone());
            // Reading a pool of a megabyte would only show that it is still too large.
            if last.as_ref().is_some_and(|last| last.too_large && last.generation == listed)
                && state.to_mirror(pool).nth(MAX_ENTRIES).is_some()
            {
                return Ok(last);
            }
            (listed, last, known.pool_only.is_some())
        };
        let has_written = last.as_ref().is_some_and(|last| last.generation.is_some());
        let read = if listed.is_some() || has_written { self.store.read_pool(pool).await? } else { None };
        let mut examined =
            Examined { generation: read.as_ref().map(|read| generation_of(&read.metadata)), ..Examined::default() };
        if let Some(read) = read.as_ref().filter(|read| read.range.parse() != Ok(pool.subnet)) {
            let obstacle = Some(format!("has spec.range {:?} in place of {}", read.range, pool.subnet));
            return Ok(Some(Examined { obstacle, ..examined }));
        }
        let Some(Plan { entries, uncovered, inheritable }) = self.state().plan(pool, read.as_ref()) else {
            return Ok(None);
        };
        (examined.too_large, examined.inheritable) =
            (entries.is_none(), inheritable.into_iter().take(MAX_INHERITABLE).collect());

        let empty = Entries::new();
        let (before, was_incomplete) = read
            .as_ref()
            .map_or((&empty, false), |read| (&read.entries, annotation(&read.metadata, INCOMPLETE).is_some()));
        let entries = entries.as_ref().unwrap_or(before);
        if entries != before || was_incomplete != examined.too_large {
            let incomplete = examined.too_large.then_some(TOO_LARGE);
            let Some(generation) = self.store.write_copies(pool, read.as_ref(), entries, incomplete).await? else {
                return Ok(None);
            };
            examined.generation = Some(generation);
            self.metrics.pool_writes.inc();
        }
        // That obstacle outlasts an edit of the network, until its entries have been given their reservations.
        examined.obstacle = if is_pool_only { Some(UNCOVERED.to_owned()) } else { self.cover(pool, uncovered).await? };
        Ok(Some(examined))
    }

    /// Gives reservations to the entries that had none at the last round either, and returns the pool's obstacle. At
    /// first sight such an entry is more likely that of a DEL in progress, or of a reservation that the watch has yet to
    /// show.
    async fn cover(&self, pool: &PoolId, uncovered: Vec<(IpAddr, Holder, bool)>) -> Result<Option<String>, Error> {
        let (lasting, may_repair) = {
            let mut state = self.state();
            // Upstream's ADD creates the reservation last, and fails if it exists.
            let has_upstream = self.upstream_nodes || state.upstream.sign().is_some();
            // The entries are then likely that network's from before an edit, and its DEL would leave a reservation.
            let is_beside_pool_only =
                state.pools.iter().any(|(other, it)| it.pool_only.is_some() && other.touches(pool));
            let may_repair =
                !has_upstream && !is_beside_pool_only && state.pools.get(pool).is_some_and(|it| it.is_in_use);
            let Some(known) = state.pools.get_mut(pool) else { return Ok(None) };
            let found = uncovered.iter().map(|(address, holder, _)| (*address, holder.clone())).collect();
            let earlier = std::mem::replace(&mut known.uncovered, found);
            if uncovered.is_empty() {
                return Ok(None);
            }
            // Nothing else would bring the pool up again if a repair is not possible yet.
            if earlier != known.uncovered {
                known.schedule_mirror_after(Duration::ZERO);
            } else if known.is_in_use {
                known.schedule_mirror_after(REST.1);
            }
            if earlier.is_empty() {
                // What was said of the pool stands for one more round.
                return Ok(known.examined.as_ref().map_or(Some(UNCOVERED.to_owned()), |said| said.obstacle.clone()));
            }
            let lasting = uncovered.into_iter().filter(|(address, holder, _)| earlier.get(address) == Some(holder));
            (Vec::from_iter(lasting), may_repair)
        };
        let obstacle = lasting
            .first()
            .map(|(address, holder, _)| format!("gives {address} to pod {}, and no reservation does", holder.podref));
        let bare = lasting.into_iter().filter(|(.., is_reserved)| may_repair && !is_reserved);
        let repair = async |(address, holder, _)| {
            self.store.add_reservation(&Ownership::bare(holder, pool.clone()), address).await
        };
        let outcomes: Vec<_> =
            futures::stream::iter(bare).map(repair).buffer_unordered(REPAIRS_AT_ONCE).collect().await;
        let repaired = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().filter(|done| *done).count();
        if repaired > 0 {
            tracing::info!("gave {repaired} entries of IPPool {} their reservations", pool.name());
            self.state().pools.get_mut(pool).into_iter().for_each(|known| known.schedule_mirror_after(Duration::ZERO));
        }
        Ok(obstacle)
    }
}

impl State {
    fn to_mirror(&self, pool: &PoolId) -> impl Iterator<Item = IpAddr> {
        self.reservations.within(pool).filter(|(_, reserved)| reserved.is_mirrored_to(pool)).map(|(address, _)| address)
    }

    /// `None` if a watch has failed since the round began.
    fn plan(&self, pool: &PoolId, read: Option<&Pool>) -> Option<Plan> {
        self.pools.get(pool).filter(|known| known.is_being_mirrored)?;
        let stored = |address: &IpAddr| read?.entries.get(address);
        let mut plan = Plan { entries: None, uncovered: Vec::new(), inheritable: Vec::new() };
        let mut addresses: Vec<_> = self.to_mirror(pool).take(MAX_ENTRIES + 1).collect();
        addresses.extend(read.into_iter().flat_map(|read| read.entries.keys()));
        addresses.sort_unstable();
        addresses.dedup();
        let mut entries = Entries::new();
        for address in addresses {
            let reserved = self.reservations.get(&pool.network_name, address);
            // One that is mirrored to another pool is not this pool's to copy.
            let held = reserved
                .filter(|it| it.mode != Mode::Mirrored || it.is_mirrored_to(pool))
                .map(|it| (it.holder(), it.mode));
            let held = held.as_ref().map(|(holder, mode)| (holder, *mode));
            let Some(entry): Option<Entry> = wanted_entry(held, stored(&address)) else { continue };
            if !is_covered(held, &entry) {
                plan.uncovered.push((address, entry.holder.clone(), reserved.is_some()));
            }
            if reserved.is_some_and(|reserved| reserved.is_inheritable) {
                plan.inheritable.push(entry.holder.podref.clone());
            }
            entries.insert(address, entry);
        }
        let fits =
            entries.len() <= MAX_ENTRIES && stored_bytes(entries.values().map(|entry| &entry.holder)) <= MAX_BYTES;
        plan.entries = fits.then_some(entries);
        Some(plan)
    }
}
