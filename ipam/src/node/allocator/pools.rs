//! What a process keeps for each pool that it allocates from, for as long as the node uses the pool.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use braid_cluster::NodeSlicePool;
use braid_host::lock::Lock;
use ipnet::IpNet;

use super::Target;
use super::free_space::{FreeSpace, NOTE_LIFETIME};
use crate::address_set::AddressSet;
use crate::names::PoolId;
use crate::node::Node;
use crate::node::controller::{Received, Subscription};
use crate::store::hint::Hint;
use crate::{Error, Network, Range, Storage, lock};

/// How long a pool in which the node has no address is remembered after its last ADD.
const IDLE: Duration = Duration::from_secs(60);
/// How long a plugin with no agent waits for another one before it competes instead.
const POOL_LOCK_TIMEOUT: Duration = Duration::from_secs(45);
/// A slice changes hands only when its node is deleted, and reservations keep addresses unique even then.
const SLICE_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(in crate::node) struct Pools {
    by_id: Mutex<HashMap<PoolId, Arc<PoolState>>>,
    /// This node's slice in each NodeSlicePool, and when it was read.
    slices: Mutex<HashMap<String, (IpNet, Instant)>>,
}

pub(super) struct PoolState {
    pub(super) known: Mutex<Known>,
    pub(super) subscription: OnceLock<Subscription>,
    /// Held while the reservations are listed, so that a burst lists them once.
    pub(super) listing: tokio::sync::Mutex<()>,
    /// Held during the first claim after a quiet time.
    pub(super) first_claim: Arc<tokio::sync::Mutex<()>>,
}

pub(super) struct Known {
    pub(super) space: FreeSpace,
    /// The hint that `space` last took in.
    pub(super) hint: Option<Arc<Hint>>,
    /// By the CNI network for which each was made.
    pub(super) listings: HashMap<String, Listing>,
    /// The range and the storage of the last ADD, and its time.
    last_add: (Range, Storage, Instant),
}

pub(super) struct Listing {
    /// `None` once a hint has replaced what it showed to be free.
    pub(super) began: Option<Instant>,
    pub(super) expires: Instant,
    /// The addresses that the network's pods have under its earlier definitions.
    pub(super) left_behind: Arc<AddressSet>,
}

impl Known {
    pub(super) fn take_in(&mut self, pool: &PoolId, received: Received) {
        let is_new = |(hint, _): &(Arc<Hint>, _)| self.hint.as_ref().is_none_or(|known| !Arc::ptr_eq(known, hint));
        if let Some((hint, at)) = received.filter(is_new) {
            self.space.replace(hint.not_free(pool.subnet), at.checked_sub(NOTE_LIFETIME).unwrap_or(at));
            if self.hint.as_ref().is_some_and(|last| last.separate_networks != hint.separate_networks) {
                self.listings.clear();
            }
            self.hint = Some(hint);
            self.listings.values_mut().for_each(|listing| listing.began = None);
        }
        if self.hint.as_ref().is_some_and(|hint| hint.is_contended()) {
            self.space.note_contention();
        }
    }
}

impl Pools {
    pub(in crate::node) fn note_release(&self, pool: &PoolId, address: IpAddr, freed: bool) {
        lock(&self.by_id).get(pool).inspect(|state| lock(&state.known).space.note_release(address, freed));
    }

    /// Has the next choices in the pool spread over its free addresses.
    pub(super) fn spread_choices(&self, pool: &PoolId) {
        lock(&self.by_id).get(pool).inspect(|state| lock(&state.known).space.note_contention());
    }

    /// The storage that the last ADD on the pool asked for.
    pub(in crate::node) fn last_storage(&self, pool: &PoolId) -> Option<Storage> {
        lock(&self.by_id).get(pool).map(|state| lock(&state.known).last_add.1)
    }

    /// Drops the pools that the node no longer uses, and with them the watches on their hints.
    pub(in crate::node) fn forget_unused(&self) {
        lock(&self.by_id).retain(|_, state| {
            let mut known = lock(&state.known);
            known.listings.retain(|_, listing| listing.expires.elapsed() < IDLE);
            Arc::strong_count(state) > 1 || !known.space.own.is_empty() || known.last_add.2.elapsed() < IDLE
        });
        lock(&self.slices).retain(|_, (_, read)| read.elapsed() < SLICE_LIFETIME);
    }

    /// The name, size and use of each pool. Without the controller's word, a node knows only the range of its last ADD.
    pub(in crate::node) fn usage(&self, controller_is_alive: bool) -> Vec<(String, u128, u128)> {
        let usage = |(pool, state): (&PoolId, &Arc<PoolState>)| {
            let mut known = lock(&state.known);
            known.take_in(pool, state.subscription.get().cloned().and_then(|mut hints| hints.latest()));
            let told = known.hint.as_ref().filter(|_| controller_is_alive).and_then(|hint| hint.usage.as_ref());
            if let Some([Ok(size), Ok(used)]) = told.map(|usage| usage.each_ref().map(|count| count.parse())) {
                return (pool.name(), size, used);
            }
            let (range, partial) = (&known.last_add.0, known.hint.as_ref().filter(|hint| !hint.complete));
            let used = known.space.used(range).min(partial.map_or(u128::MAX, |hint| hint.held.into()));
            (pool.name(), range.capacity(), used)
        };
        lock(&self.by_id).iter().map(usage).collect()
    }
}

impl Node {
    pub(super) fn pool_state(
        &self,
        Target { pool, range, .. }: &Target,
        storage: Storage,
    ) -> Result<Arc<PoolState>, Error> {
        let (mut by_id, last_add) = (lock(&self.pools.by_id), (range.clone(), storage, Instant::now()));
        if let Some(state) = by_id.get(pool) {
            lock(&state.known).last_add = last_add;
            return Ok(Arc::clone(state));
        }
        let mut known = Known { space: FreeSpace::default(), hint: None, listings: HashMap::new(), last_add };
        known.space.own = self.addresses_in(pool)?;
        let (subscription, listing, first_claim) = Default::default();
        let state = Arc::new(PoolState { known: Mutex::new(known), subscription, listing, first_claim });
        by_id.insert(pool.clone(), Arc::clone(&state));
        Ok(state)
    }

    /// The pool's addresses in this node's records.
    pub(super) fn addresses_in(&self, pool: &PoolId) -> Result<AddressSet, Error> {
        let holdings = self.own_records(|_| true)?.into_iter().flat_map(|record| record.holdings);
        Ok(holdings.filter(|holding| holding.pool == *pool).map(|holding| holding.address).collect())
    }

    /// Separate processes cannot merge their writes, and are quicker in a row than racing. Safety does not rest on it.
    pub(in crate::node) async fn lock_pool_if_alone(&self, pool: &PoolId) -> Option<Lock> {
        if self.controller.is_watched {
            return None;
        }
        self.records.lock(&format!("pool {}", pool.name()), POOL_LOCK_TIMEOUT).await.ok()
    }

    pub(super) async fn slice(&self, network: &Network, range: &Range) -> Result<(IpNet, Range), Error> {
        let (name, api) = (network.slice_pool_name(), &self.store.api);
        let narrow = |slice: IpNet| Some((slice, range.within(slice).filter(|_| range.subnet().contains(&slice))?));
        let remembered = lock(&self.pools.slices).get(name).copied();
        let is_usable =
            |(_, read): &(_, Instant)| read.elapsed() < SLICE_LIFETIME && network.storage != Storage::PoolOnly;
        if let Some(found) = remembered.filter(is_usable).and_then(|(slice, _)| narrow(slice)) {
            return Ok(found);
        }
        let pool = api.send(format!("read NodeSlicePool {name}"), api.of::<NodeSlicePool>().get_opt(name)).await?;
        let mut own =
            pool.iter().flat_map(|pool| &pool.status.allocations).filter(|slice| slice.node_name == self.name);
        let found = own.find_map(|slice| narrow(slice.slice_range.parse::<IpNet>().ok()?.trunc()));
        let found = found.ok_or_else(|| Error::NoSlice { node: self.name.clone(), pool: name.to_owned() })?;
        lock(&self.pools.slices).insert(name.to_owned(), (found.0, Instant::now()));
        Ok(found)
    }
}
