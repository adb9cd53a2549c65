//! What the leader knows, and what is due to be done about each pool.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_ipam::protocol::Holder;
use braid_ipam::store::PoolNames;
use braid_ipam::store::digests::DigestSet;
use braid_ipam::store::hint::{CONTENTION_LIFETIME, Hint};
use braid_ipam::store::pools::Generation;
use braid_ipam::verdicts::{Definition, Relation, Source, identify_pool};
use braid_netconf::whereabouts::names::PoolId;
use braid_netconf::whereabouts::{Range, Storage};
use jiff::Timestamp;

use super::reservations::Reservations;
use super::upstream::Upstream;

/// How long the changes to a pool are collected before they are mirrored together.
const BATCH: Duration = Duration::from_secs(1);
/// A pool is contended when this many nodes claim in it within this time.
const CONTENDERS: (usize, Duration) = (3, Duration::from_secs(1));
/// A hint serves at most this many ranges and names, which keeps it small.
const MAX_LISTED: usize = 64;

#[derive(Default)]
pub(super) struct State {
    pub(super) reservations: Reservations,
    pub(super) definitions: Vec<Definition>,
    pub(super) stored_pools: PoolNames,
    /// The resource version and the text of each hint, by its Lease's name.
    pub(super) stored_hints: HashMap<String, (String, String)>,
    pub(super) upstream: Upstream,
    /// The watches that have listed, and have not failed since.
    pub(super) current: HashSet<Watch>,
    /// Whether each pool has been examined, and its hint published, since the watches were last interrupted.
    pub(super) has_caught_up: bool,
    pub(super) hints_failing_since: Option<Instant>,
    /// Whether `pools` must be worked out again.
    pub(super) needs_update: bool,
    /// Every pool that exists, or that a definition or a reservation names.
    pub(super) pools: HashMap<PoolId, PoolState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Watch {
    Reservations,
    Pools,
    Definitions,
    Leases,
    Pods,
}

pub(super) struct PoolState {
    pub(super) lease_name: String,
    /// The definitions' ranges, or the whole subnet if there are none.
    pub(super) ranges: Vec<Range>,
    /// Whether a definition or a reservation names it, or a pool that overlaps it. If not, it may be the pool of a
    /// network that uses no reservations and has no definition.
    pub(super) is_in_use: bool,
    /// A definition that writes the pool's entries with no reservations.
    pub(super) pool_only: Option<String>,
    pub(super) separate_networks: Option<Vec<String>>,
    pub(super) examined: Option<Examined>,
    /// The entries that had no reservation when it was.
    pub(super) uncovered: HashMap<IpAddr, Holder>,
    pub(super) is_being_mirrored: bool,
    pub(super) mirror_due: Option<Instant>,
    /// The pool is left alone until then, so that a large one cannot occupy the API server.
    pub(super) resting_until: Instant,
    pub(super) failing_since: Option<Instant>,
    /// The last few nodes that claimed, each once, and when.
    claimants: Vec<(String, Instant)>,
    pub(super) contended: Option<Timestamp>,
    /// Whether no hint has said so yet.
    pub(super) is_newly_contended: bool,
    /// How much has happened since the hint was published.
    pub(super) changes: u128,
    /// When the hint was published, and how many free addresses it offered.
    pub(super) published: Option<(Instant, u128)>,
}

/// What the mirror found when it last read the IPPool.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Examined {
    pub(super) generation: Option<Generation>,
    /// Why a node cannot do without reading the pool.
    pub(super) obstacle: Option<String>,
    pub(super) too_large: bool,
    pub(super) inheritable: DigestSet,
}

impl PoolState {
    fn new(pool: &PoolId) -> Self {
        Self {
            lease_name: Hint::lease_name(pool),
            ranges: Vec::new(),
            is_in_use: false,
            pool_only: None,
            separate_networks: None,
            examined: None,
            uncovered: HashMap::new(),
            is_being_mirrored: false,
            mirror_due: Some(Instant::now()),
            resting_until: Instant::now(),
            failing_since: None,
            claimants: Vec::new(),
            contended: None,
            is_newly_contended: false,
            changes: 0,
            published: None,
        }
    }

    fn note_claim(&mut self, node: &str) {
        self.claimants.retain(|(other, at)| other != node && at.elapsed() < CONTENDERS.1);
        self.claimants.push((node.to_owned(), Instant::now()));
        if self.claimants.len() == CONTENDERS.0 {
            self.claimants.remove(0);
            let (now, before) = (Timestamp::now(), self.contended.replace(Timestamp::now()));
            self.is_newly_contended |=
                before.is_none_or(|time| now.duration_since(time).unsigned_abs() > CONTENTION_LIFETIME);
        }
    }

    pub(super) fn schedule_mirror(&mut self) {
        self.schedule_mirror_after(BATCH);
    }

    pub(super) fn schedule_mirror_after(&mut self, pause: Duration) {
        let due = self.resting_until.max(Instant::now() + pause);
        self.mirror_due = Some(self.mirror_due.map_or(due, |earlier| earlier.min(due)));
    }
}

impl State {
    pub(super) fn is_current(&self) -> bool {
        self.current.len() == [Watch::Reservations, Watch::Pools, Watch::Definitions, Watch::Leases, Watch::Pods].len()
    }

    /// Notes that a reservation was deleted, or written for `node`.
    pub(super) fn note_change(&mut self, network_name: &str, address: IpAddr, node: Option<&str>) {
        let has_it = |pool: &PoolId| pool.subnet.contains(&address) && pool.network_name == network_name;
        for (_, pool) in self.pools.iter_mut().filter(|(pool, _)| has_it(pool)) {
            pool.changes += 1;
            pool.schedule_mirror();
            node.inspect(|node| pool.note_claim(node));
        }
    }

    /// Works out which pools there are, and what the definitions say of each.
    pub(super) fn update_pools(&mut self) {
        self.needs_update = false;
        self.reservations.prune();
        let mut used_by = HashMap::<PoolId, Vec<&Definition>>::new();
        let (sliced, whole): (Vec<_>, Vec<_>) =
            self.definitions.iter().partition(|each| each.network.slice_length.is_some());
        for definition in whole {
            definition.network.pools("").into_iter().for_each(|pool| used_by.entry(pool).or_default().push(definition));
        }
        for origin in self.reservations.origins().filter(|origin| origin.names_pool) {
            let slicers = || sliced.iter().copied().filter(|each| each.uses(&origin.pool)).collect();
            used_by.entry(origin.pool.clone()).or_insert_with(slicers);
        }
        let overlapping: Vec<_> = used_by.keys().flat_map(|pool| self.stored_pools.overlapping(pool)).collect();
        overlapping.into_iter().for_each(|pool| _ = used_by.entry(pool).or_default());
        // Any other pool may have copies to lose, or entries that a network has left behind.
        let in_use: HashSet<_> = used_by.keys().map(PoolId::name).collect();
        let unused: HashMap<_, _> = self.stored_pools.all().filter(|(name, _)| !in_use.contains(name)).collect();
        for pool in unused.iter().filter_map(|(name, subnet)| identify_pool(&self.definitions, name, *subnet)) {
            let slicers = sliced.iter().copied().filter(|each| each.uses(&pool)).collect();
            used_by.entry(pool).or_insert(slicers);
        }
        self.pools.retain(|pool, _| used_by.contains_key(pool));

        // Nearly always there is one `network_name`, or no subnet is shared, and no definition has to be searched.
        let mut sources = HashMap::new();
        for (pool, definitions) in used_by {
            let others = self.reservations.origins();
            let others =
                others.filter(|origin| origin.pool.network_name != pool.network_name && origin.touches(pool.subnet));
            let others: Vec<Source<'_>> = others
                .map(|origin| *sources.entry(origin).or_insert_with(|| origin.defined_by(&self.definitions)))
                .collect();
            let is_separate =
                |name: &String| others.iter().all(|source| source.relation_to(name) == Relation::Separate);
            let separate = definitions.iter().map(|each| each.network.name.clone()).filter(is_separate);
            let separate_networks = (!others.is_empty()).then(|| separate.take(MAX_LISTED).collect());
            let pool_only = definitions.iter().find(|each| each.network.storage == Storage::PoolOnly);
            let (ranges, pool_only) = (ranges_of(&pool, &definitions), pool_only.map(|each| each.name.clone()));

            let is_in_use = !definitions.is_empty() || in_use.contains(&pool.name());
            let state = self.pools.entry(pool).or_insert_with_key(PoolState::new);
            if std::mem::replace(&mut state.is_in_use, is_in_use) != is_in_use || state.pool_only != pool_only {
                state.schedule_mirror();
            }
            (state.ranges, state.pool_only, state.separate_networks) = (ranges, pool_only, separate_networks);
            state.changes += 1;
        }
    }

    /// The size and the use of the pool's fullest range. A pool with no reservations is left to the nodes to count.
    pub(super) fn usage(&self, pool: &PoolId) -> Option<[u128; 2]> {
        let known = self.pools.get(pool).filter(|known| known.pool_only.is_none())?;
        let taken = self.reservations.addresses(&pool.network_name);
        let each = known.ranges.iter().map(|range| [range.capacity(), range.count_held([taken])]);
        each.min_by_key(|[size, used]| size - used)
    }

    /// [`Hint::separate_networks`]. Entries with no reservations under another `network_name` clear no network.
    pub(super) fn separate_networks(&self, pool: &PoolId) -> Option<Vec<String>> {
        let has_bare_entries = |known: &PoolState| known.examined.as_ref().is_none_or(|it| it.obstacle.is_some());
        let mut others = self.pools.iter().filter(|(other, _)| other.shares_addresses(pool) && !other.touches(pool));
        if others.any(|(_, known)| has_bare_entries(known)) {
            Some(Vec::new())
        } else {
            self.pools.get(pool)?.separate_networks.clone()
        }
    }

    /// Why nodes must write the pool themselves, if they must. `None` until it and its neighbours have been examined.
    pub(super) fn obstacle(&self, pool: &PoolId) -> Option<Option<String>> {
        let mut found = (!self.pools.get(pool)?.is_in_use).then(|| "no network is known to use it".to_owned());
        for (other, state) in self.pools.iter().filter(|(other, _)| other.touches(pool)) {
            let pool_only = |name| format!("network {name} has \"enable_overlapping_ranges\": false");
            let obstacle =
                state.examined.as_ref()?.obstacle.as_ref().map(|cause| format!("IPPool {} {cause}", other.name()));
            found = found.into_iter().chain(state.pool_only.as_ref().map(pool_only).or(obstacle)).min();
        }
        Some(found)
    }
}

fn ranges_of(pool: &PoolId, definitions: &[&Definition]) -> Vec<Range> {
    let mut ranges = Vec::new();
    for range in definitions.iter().flat_map(|each| &each.network.ranges) {
        let own = match pool.slice_of {
            Some(_) => range.within(pool.subnet),
            None => Some(range.clone()).filter(|range| range.subnet() == pool.subnet),
        };
        ranges.extend(own.filter(|own| ranges.len() < MAX_LISTED && !ranges.contains(own)));
    }
    if ranges.is_empty() { Vec::from_iter(Range::whole(pool.subnet)) } else { ranges }
}
