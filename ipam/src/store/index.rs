//! What this process believes to be taken. It steers the choice of an address, and the guarded writes decide.
//!
//! Only the look for an entry that no guard covers relies on it, and that asks for [`Freshness::Exact`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::pools::{Freshness, Listing};
use crate::Range;
use crate::address_set::{AddressSet, number};
use crate::names::{PoolId, reservation_readings};
use crate::protocol::{Holder, Storage};

/// No event tells when an entry with no reservation goes, so a pool that has some is read again this often.
const ORPHAN_MEMORY: Duration = Duration::from_secs(30);
/// How long after losing a race we go on spreading our choices.
const RIVALRY_MEMORY: Duration = Duration::from_secs(1);
const WIDEST_SPREAD: usize = 1024;
/// etcd stores no more entries than this.
const LARGEST_POOL: u32 = 12_000;

#[derive(Default)]
pub(crate) struct Index {
    /// By `network_name`.
    reserved: HashMap<String, AddressSet>,
    /// By the pool's name.
    pools: HashMap<String, PoolState>,
    /// The pools' names and versions, if they are watched.
    pub(super) listing: Option<Listing>,
    /// How many reservations the watch has shown to go.
    pub(super) deletions: u64,
    /// How many it has shown to be written.
    pub(crate) arrivals: u64,
}

#[derive(Default)]
struct PoolState {
    view: Option<View>,
    /// Whether the pool has annotations, if that is known. A JSON Patch adds the first in another way than the rest.
    annotated: Option<bool>,
    /// This node, and the newest of its reservations whose turn has come.
    turn: Option<(String, u64)>,
    /// Addresses that an ADD of this process is claiming.
    picked: AddressSet,
    /// Races lost in a row, and when the last was.
    losses: Option<(u32, Instant)>,
}

/// A pool as it was read, with this process's later writes.
pub(super) struct View {
    /// `None` once the view is not exactly one version of the pool.
    version: Option<String>,
    read_at: Instant,
    /// `spec.range`, or `None` if the pool does not exist.
    pub(super) stored_range: Option<String>,
    entries: AddressSet,
    /// The entries that had no reservation that we knew of. The rest are free once their reservation goes.
    orphans: AddressSet,
    pods: HashSet<u64>,
    size: usize,
    /// Upstream has allocated since, so the pool may have entries to inherit that are not in `pods`.
    behind_upstream: bool,
}

impl Index {
    pub(super) fn note_reservation(&mut self, name: &str, exists: bool) {
        for (network_name, address) in reservation_readings(name) {
            let reserved = self.reserved.entry(network_name.to_owned()).or_default();
            if exists {
                reserved.insert(address)
            } else {
                reserved.remove(address)
            }
            if reserved.is_empty() {
                self.reserved.remove(network_name);
            }
        }
    }

    pub(super) fn note_upstream_activity(&mut self) {
        self.pools.values_mut().filter_map(|state| state.view.as_mut()).for_each(|view| view.behind_upstream = true);
    }

    pub(super) fn into_reserved(self) -> HashMap<String, AddressSet> {
        self.reserved
    }

    pub(super) fn replace_reserved(&mut self, listed: Index) {
        self.reserved = listed.reserved;
        self.note_upstream_activity();
    }

    /// `stored` is the pool's resource version and `spec.range`, if it exists.
    pub(super) fn note_pool(
        &mut self,
        pool: &PoolId,
        began: Instant,
        stored: Option<(String, String)>,
        held: &BTreeMap<IpAddr, Holder>,
    ) {
        let reserved = self.reserved.get(&pool.network_name);
        let (mut entries, mut orphans) = (AddressSet::default(), AddressSet::default());
        for &address in held.keys() {
            entries.insert(address);
            if !reserved.is_some_and(|reserved| reserved.contains(address)) {
                orphans.insert(address);
            }
        }
        let (version, stored_range) = stored.unzip();
        let (pods, size) = (held.values().map(|holder| pod_key(&holder.podref)).collect(), held.len());
        let view = View { version, read_at: began, stored_range, entries, orphans, pods, size, behind_upstream: false };
        self.state(pool).view = Some(view);
    }

    pub(super) fn note_annotations(&mut self, pool: &ObjectMeta) {
        let annotated = pool.annotations.as_ref().is_some_and(|annotations| !annotations.is_empty());
        self.pools.entry(pool.name.clone().unwrap_or_default()).or_default().annotated = Some(annotated);
    }

    pub(super) fn note_turn(&mut self, pool: &PoolId, node: &str, version: u64) {
        let turn = &mut self.state(pool).turn;
        *turn = Some((node.to_owned(), turn.as_ref().map_or(version, |(_, earlier)| version.max(*earlier))));
    }

    /// As the pool's annotation has it.
    pub(super) fn last_turn(&self, pool: &PoolId) -> Option<String> {
        self.pools.get(&pool.name())?.turn.as_ref().map(|(node, version)| format!("{node} {version}"))
    }

    pub(super) fn is_annotated(&self, pool: &PoolId) -> Option<bool> {
        self.pools.get(&pool.name())?.annotated
    }

    pub(super) fn note_entry(&mut self, pool: &PoolId, stored_range: &str, address: IpAddr, exists: bool) {
        let Some(view) = &mut self.state(pool).view else { return };
        (view.version, view.stored_range) = (None, Some(stored_range.to_owned()));
        if exists {
            view.size += usize::from(!view.entries.contains(address));
            view.entries.insert(address);
        } else {
            view.size = view.size.saturating_sub(1);
            view.entries.remove(address);
            view.orphans.remove(address);
        }
    }

    /// Our own reservation hid this entry when the pool was last read.
    pub(crate) fn note_contested(&mut self, pool: &PoolId, address: IpAddr) {
        if let Some(view) = self.state(pool).view.as_mut().filter(|view| view.entries.contains(address)) {
            view.orphans.insert(address);
        }
    }

    pub(super) fn view(&self, pool: &PoolId) -> Option<&View> {
        self.pools.get(&pool.name())?.view.as_ref()
    }

    /// Whether the view of a pool that is listed at `version` will do for a caller that asked at `asked`.
    pub(super) fn is_fresh(&self, pool: &PoolId, version: &str, freshness: Freshness, asked: Instant) -> bool {
        self.view(pool).is_some_and(|view| {
            let outdated = view.behind_upstream || (!view.orphans.is_empty() && view.read_at.elapsed() > ORPHAN_MEMORY);
            let recent = view.read_at >= asked || (freshness == Freshness::Hint && !outdated);
            // That the pool does not exist may have been taken from an older listing than the caller's, with no read.
            view.version.as_deref() == Some(version) || (recent && view.stored_range.is_some())
        })
    }

    pub(crate) fn has_entry(&self, pool: &PoolId, address: IpAddr) -> bool {
        self.view(pool).is_some_and(|view| view.entries.contains(address))
    }

    /// Whether the pool had an entry for a pod of this name when it was last read.
    pub(crate) fn may_know_pod(&self, pool: &PoolId, podref: &str) -> bool {
        self.view(pool).is_some_and(|view| view.pods.contains(&pod_key(podref)))
    }

    pub(crate) fn reserved_in(&self, network_name: &str, subnet: IpNet) -> u128 {
        let count = |reserved: &AddressSet| reserved.count(number(subnet.network()), number(subnet.broadcast()));
        self.reserved.get(network_name).map_or(0, count)
    }

    /// About how many entries the pool has. Other nodes' are known only by their reservations.
    pub(super) fn likely_size(&self, pool: &PoolId) -> u32 {
        let read = self.view(pool).map_or(0, |view| view.size as u128);
        let size = read.max(self.reserved_in(&pool.network_name, pool.subnet));
        u32::try_from(size).unwrap_or(u32::MAX).min(LARGEST_POOL)
    }

    /// How many of the range's addresses are believed to be held.
    pub(crate) fn used(&self, pool: &PoolId, range: &Range, storage: Storage) -> u128 {
        let view = self.view(pool);
        let sets = match storage {
            Storage::PoolOnly => [view.map(|view| &view.entries), None],
            _ => [self.reserved.get(&pool.network_name), view.map(|view| &view.orphans)],
        };
        range.count_held(sets.into_iter().flatten())
    }

    /// Whether watches keep it current.
    pub(crate) fn is_watched(&self) -> bool {
        self.listing.is_some()
    }

    /// Chooses a free address, and keeps this process's other ADDs off it until [`Index::unpick`].
    ///
    /// `pools` starts with the range's own. A `census` stands in for what is believed of reservations, and comes with
    /// pools that were just read.
    pub(crate) fn pick(
        &mut self,
        range: &Range,
        pools: &[PoolId],
        storage: Storage,
        census: Option<&AddressSet>,
        tried: &AddressSet,
    ) -> Option<IpAddr> {
        let own = pools.first()?;
        let mut taken = vec![tried];
        for state in pools.iter().filter_map(|pool| self.pools.get(&pool.name())) {
            let exact = storage == Storage::PoolOnly || census.is_some();
            taken.push(&state.picked);
            taken.extend(state.view.as_ref().map(|view| if exact { &view.entries } else { &view.orphans }));
        }
        if storage != Storage::PoolOnly {
            taken.extend(census.or(self.reserved.get(&own.network_name)));
        }
        let losses = self.pools.get(&own.name()).map_or(0, PoolState::recent_losses);
        let mut candidates = Vec::new();
        let racing = census.is_some() && self.is_watched() && storage != Storage::PoolOnly;
        if let Some(reserved) = self.reserved.get(&own.network_name).filter(|_| racing) {
            // In a burst a census is old when it arrives, and its lowest addresses are the ones taken meanwhile.
            let known: Vec<&AddressSet> = taken.iter().copied().chain([reserved]).collect();
            candidates = range.free(&known, WIDEST_SPREAD);
        }
        if candidates.is_empty() {
            candidates = range.free(&taken, spread(losses));
        }
        let address = fastrand::choice(candidates)?;
        self.state(own).picked.insert(address);
        Some(address)
    }

    /// `lost_race` is for an address that was free as far as a current index knew.
    pub(crate) fn unpick(&mut self, pool: &PoolId, address: IpAddr, lost_race: bool) {
        let state = self.state(pool);
        state.picked.remove(address);
        if lost_race {
            state.losses = Some((state.recent_losses() + 1, Instant::now()));
        }
    }

    fn state(&mut self, pool: &PoolId) -> &mut PoolState {
        self.pools.entry(pool.name()).or_default()
    }
}

impl PoolState {
    fn recent_losses(&self) -> u32 {
        self.losses.filter(|(_, last)| last.elapsed() < RIVALRY_MEMORY).map_or(0, |(count, _)| count)
    }
}

/// Among how many of the lowest free addresses to choose. One loss is no sign of a rival: news takes a moment to come.
fn spread(losses: u32) -> usize {
    match losses {
        0 | 1 => 1,
        2 => WIDEST_SPREAD / 16,
        3 => WIDEST_SPREAD / 4,
        _ => WIDEST_SPREAD,
    }
}

fn pod_key(podref: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    podref.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_that_has_no_pool_never_does_for_a_caller_whose_listing_has_it() {
        let pool = PoolId { network_name: String::new(), slice_of: None, subnet: "10.0.0.0/24".parse().unwrap() };
        let (mut index, asked) = (Index::default(), Instant::now());
        for (stored, fresh) in [(None, false), (Some(("8".into(), "10.0.0.0/24".into())), true)] {
            index.note_pool(&pool, asked, stored, &BTreeMap::new());
            assert_eq!(index.is_fresh(&pool, "7", Freshness::Exact, asked), fresh);
        }
    }
}
