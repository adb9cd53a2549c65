//! One ADD's search for a free address in one range.
//!
//! It starts from the controller's hint, or with no usable hint from a listing of the reservations. A wrong belief costs
//! one refused create. The range is full only if the API server has just said so of every address.

use std::net::IpAddr;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::OwnedMutexGuard;

use super::Target;
use super::pools::{Known, Listing, PoolState};
use crate::address_set::AddressSet;
use crate::node::Node;
use crate::node::controller::{self, Subscription};
use crate::protocol::Mode;
use crate::store::hint::{ControllerStatus, Hint};
use crate::{Error, Network, Storage, lock, progress};

/// A range of up to this many addresses is cheaper to try one by one than to list.
pub(super) const SMALL_RANGE: u128 = 16;
/// After this many refusals the search waits for the next hint, and after the second number it lists.
const REFUSALS_PER_HINT: usize = 3;
const REFUSALS_PER_LISTING: usize = 12;
/// The controller publishes at least this often while a range is running out.
const NEXT_HINT: Duration = Duration::from_millis(400);
/// How long the rest of a burst waits to hear whether the lowest address is being fought over.
const FIRST_CLAIM: Duration = Duration::from_secs(1);
/// A listing is used for at least this long, and for a hundred times as long as it took.
const LISTING_LIFETIME: Duration = Duration::from_secs(10);
/// In a burst a pool changes all the time, and is not read again sooner than this.
const ENTRIES_LIFETIME: Duration = Duration::from_secs(2);

pub(super) struct Search<'a> {
    pub(super) target: &'a Target,
    pub(super) mode: Mode,
    node: &'a Node,
    network: Network,
    state: Arc<PoolState>,
    /// The hint that the search started from, if it is usable.
    hint: Option<Arc<Hint>>,
    subscription: Option<Subscription>,
    left_behind: Arc<AddressSet>,
    tried: AddressSet,
    picked: Option<IpAddr>,
    first_claim: Option<OwnedMutexGuard<()>>,
    /// Since the last listing.
    refusals: usize,
    /// The start of the search, or the last refusal. Only a listing that began later can show the range to be full.
    since: Instant,
    is_listed: bool,
    /// Whether it has found that no address is left.
    pub(super) is_exhausted: bool,
}

impl<'a> Search<'a> {
    pub(super) async fn start(node: &'a Node, network: &Network, target: &'a Target) -> Result<Self, Error> {
        let (since, pool, status) = (Instant::now(), &target.pool, node.controller.status().await?);
        let state = node.pool_state(target, network.storage)?;
        let (received, subscription) = if status == ControllerStatus::default() || network.storage == Storage::PoolOnly
        {
            (None, None)
        } else if node.controller.is_watched {
            let mut subscription = state.subscription.get_or_init(|| node.controller.subscribe(pool)).clone();
            subscription.first().await;
            (subscription.latest(), Some(subscription))
        } else {
            (node.controller.read_hint(pool).await?.map(|hint| (Arc::new(hint), since)), None)
        };
        let mode = controller::mode(network.storage, &status, received.as_ref().map(|(hint, _)| &**hint));
        // Even an old hint is better than listing a pool that is too large to mirror.
        let received = received.filter(|(hint, _)| status.is_alive() || hint.too_large);
        let (hint, subscription) = (received.clone().map(|(hint, _)| hint), subscription.filter(|_| status.is_alive()));
        lock(&state.known).take_in(pool, received);

        let (left_behind, tried, picked, first_claim, refusals, is_listed, is_exhausted) = Default::default();
        let network = network.clone();
        let mut search = Self {
            target,
            mode,
            node,
            network,
            state,
            hint,
            subscription,
            left_behind,
            tried,
            picked,
            first_claim,
            refusals,
            since,
            is_listed,
            is_exhausted,
        };
        if search.hint.is_none() || search.may_have_left_addresses_behind() {
            search.list(|listing| listing.expires > Instant::now()).await?;
        }
        let is_active = search.known().space.is_active();
        search.read_entries(since.checked_sub(ENTRIES_LIFETIME).filter(|_| is_active).unwrap_or(since), false).await?;
        Ok(search)
    }

    /// The next address to try, which is not one of `chosen`. Asking for another means that the last was refused.
    pub(super) async fn next(&mut self, chosen: &[IpAddr]) -> Result<Option<IpAddr>, Error> {
        self.first_claim = None;
        if let Some(refused) = self.picked.take() {
            self.known().space.unpick(refused);
            self.tried.insert(refused);
            (self.refusals, self.since, self.is_listed) = (self.refusals + 1, Instant::now(), false);
            // A lone ADD's first refusal is no sign of contention, unless more calls or a new hint show it to be.
            if !self.is_in_burst() && self.refusals == 1 {
                self.wait_for_hint(NEXT_HINT / 8).await;
            }
            if self.is_in_burst() || self.refusals > 1 {
                self.known().space.note_contention();
            }
            if self.refusals >= REFUSALS_PER_LISTING && self.target.range.capacity() > SMALL_RANGE {
                self.list_afresh().await?;
            } else if self.refusals.is_multiple_of(REFUSALS_PER_HINT) {
                self.catch_up().await?;
            }
        } else {
            chosen.iter().for_each(|&address| self.tried.insert(address));
            self.wait_for_first_claim().await;
        }
        self.pick();
        if self.picked.is_none() && self.target.range.capacity() > SMALL_RANGE && !self.is_listed {
            self.catch_up().await?;
            self.pick();
        }
        if self.picked.is_none() && !self.is_listed {
            self.list_afresh().await?;
            self.pick();
        }
        self.is_exhausted = self.picked.is_none();
        Ok(self.picked)
    }

    pub(super) fn note_claim(&self, address: IpAddr, won: bool) {
        self.known().space.note_claim(address, won);
    }

    /// Whether a record with no UID may name the pod.
    pub(super) fn may_inherit(&self, podref: &str) -> bool {
        match self.hint.as_ref().filter(|_| self.mode == Mode::Mirrored) {
            Some(hint) => hint.inheritable.contains(podref),
            None => self.node.store.may_have_entry_of(&self.target.pool, podref),
        }
    }

    pub(super) fn is_left_behind(&self, address: IpAddr) -> bool {
        self.left_behind.contains(address)
    }

    fn pick(&mut self) {
        let (range, in_burst) = (&self.target.range, self.is_in_burst());
        let (avoid, space) = ([&self.tried, &*self.left_behind], &mut lock(&self.state.known).space);
        self.picked = space.pick(range, &avoid, in_burst).or_else(|| {
            let is_cheap = self.mode == Mode::Mirrored && range.capacity() <= SMALL_RANGE;
            range
                .free(&avoid, if is_cheap { usize::MAX } else { 0 })
                .into_iter()
                .find(|&address| space.pick_exactly(address))
        });
        // Every address has been refused, or is this node's.
        self.is_listed |= self.picked.is_none() && self.mode == Mode::Mirrored && range.free(&avoid, 1).is_empty();
    }

    /// Every node starts with the lowest address. If a whole burst did, most of its first claims would be refused.
    async fn wait_for_first_claim(&mut self) {
        if !self.known().space.is_active() {
            let first = tokio::time::timeout(FIRST_CLAIM, Arc::clone(&self.state.first_claim).lock_owned()).await;
            self.first_claim = first.ok().filter(|_| !self.known().space.is_active());
        }
    }

    /// Takes in what can be learnt without a listing.
    async fn catch_up(&mut self) -> Result<(), Error> {
        self.wait_for_hint(NEXT_HINT).await;
        self.read_entries(self.since, false).await
    }

    async fn wait_for_hint(&mut self, timeout: Duration) {
        if let Some(subscription) = &mut self.subscription
            && subscription.has_news_within(timeout).await
        {
            lock(&self.state.known).take_in(&self.target.pool, subscription.latest());
        }
    }

    async fn list_afresh(&mut self) -> Result<(), Error> {
        let since = self.since;
        self.read_entries(Instant::now(), true).await?;
        // The listing comes last, so that no hint replaces it before the next pick.
        self.list(|listing| listing.began.is_some_and(|began| began >= since)).await?;
        (self.refusals, self.is_listed) = (0, true);
        Ok(())
    }

    /// Lists the reservations, unless there is a listing that `will_do`.
    async fn list(&mut self, will_do: impl Fn(&Listing) -> bool) -> Result<(), Error> {
        let (node, state, pool) = (self.node, Arc::clone(&self.state), &self.target.pool);
        let find = || {
            lock(&state.known)
                .listings
                .get(&self.network.name)
                .filter(|it| will_do(it))
                .map(|it| Arc::clone(&it.left_behind))
        };
        progress::waiting_for("the API server (trying to list reservations)");
        let _one_at_a_time = if find().is_none() { Some(state.listing.lock().await) } else { None };
        if let Some(left_behind) = find() {
            self.left_behind = left_behind;
            return Ok(());
        }
        let (began, own) = (Instant::now(), node.addresses_in(pool)?);
        lock(&state.known).space.own = own;
        let (reserved, left_behind) =
            node.list_addresses(&self.network, pool, self.may_have_left_addresses_behind()).await?;
        self.left_behind = Arc::new(left_behind);
        let expires = Instant::now() + LISTING_LIFETIME.max(began.elapsed() * 100);
        let mut known = lock(&state.known);
        known.space.replace(reserved, began);
        known.listings.insert(
            self.network.name.clone(),
            Listing { began: Some(began), expires, left_behind: Arc::clone(&self.left_behind) },
        );
        Ok(())
    }

    /// A mirrored pool's entries tell nothing that its reservations do not.
    async fn read_entries(&self, since: Instant, afresh: bool) -> Result<(), Error> {
        let (store, pool, mut entries) = (&self.node.store, &self.target.pool, AddressSet::default());
        if self.mode != Mode::Mirrored {
            let names = if afresh { store.list_pools().await? } else { store.pool_names().await? };
            let others = names.overlapping(pool).filter(|_| self.mode != Mode::PoolOnly);
            let pools: Vec<_> = others.chain([pool.clone()]).collect();
            entries = store.addresses_with_entries(&pools, &names, since, self.mode).await?;
        }
        self.known().space.replace_entries(entries);
        Ok(())
    }

    fn may_have_left_addresses_behind(&self) -> bool {
        let separate = self.hint.as_ref().map(|hint| hint.separate_networks.as_ref());
        separate.is_none_or(|names| names.is_some_and(|names| !names.contains(&self.network.name)))
    }

    fn is_in_burst(&self) -> bool {
        // One reference is the node's, and one is this search's.
        Arc::strong_count(&self.state) > 2
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        lock(&self.state.known)
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        self.picked.inspect(|&address| self.known().space.unpick(address));
    }
}
