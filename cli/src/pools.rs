//! `pools`: how full each range is.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use braid_netconf::whereabouts::Range;
use braid_netconf::whereabouts::Storage;
use braid_netconf::whereabouts::names::PoolId;
use braid_reconciler::{Definition, Held, Inventory};
use ipnet::IpNet;
use serde::Serialize;

use crate::addresses::{self, NamespaceRecords};
use crate::error::Result;
use crate::output::{BAD, GOOD, Page, Report, Span, WARY, cell, counted, listed, plain, span};
use crate::session::Session;

const BAR_WIDTH: u128 = 20;

#[derive(Serialize)]
pub(crate) struct PoolsReport {
    items: Vec<Usage>,
    outside: Vec<Outside>,
}

/// The addresses that a network's pods hold, and that its ranges no longer have.
#[derive(Serialize)]
struct Outside {
    network: String,
    addresses: BTreeSet<IpAddr>,
}

/// One range, or one node's slice of it.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Usage {
    range: IpNet,
    first: IpAddr,
    last: IpAddr,
    pub(crate) network_name: String,
    pub(crate) node: Option<String>,
    /// The labels of the nodes on which it applies. Empty for all.
    pub(crate) node_selector: BTreeMap<String, String>,
    by_ordinal: bool,
    /// The definitions that give it out, as `namespace/name`. None if it has outlived them.
    pub(crate) networks: Vec<String>,
    pub(crate) size: u128,
    pub(crate) used: u128,
    pub(crate) free: u128,
    /// How many of the used addresses belong to IPAMClaims, and how many are set aside for foreign hosts.
    ipam_claims: u128,
    set_aside: u128,
    /// The IPPool, as `namespace/name`, and how many entries it has.
    pub(crate) pool: String,
    pub(crate) entries: usize,
    /// The range in words, with its bounds if it has any.
    #[serde(skip)]
    pub(crate) label: String,
    #[serde(skip)]
    pub(crate) pool_id: PoolId,
}

pub(crate) async fn run(session: &Session) -> Result<PoolsReport> {
    let namespaces = addresses::namespaces(session).await?;
    let (mut items, mut outside) = (usage(&namespaces), outside(&namespaces));
    items.retain(|usage| usage.is_in_chosen_namespace(session));
    outside.retain(|each| each.network.split_once('/').is_some_and(|(namespace, _)| session.target.covers(namespace)));
    Ok(PoolsReport { items, outside })
}

fn outside(namespaces: &[NamespaceRecords]) -> Vec<Outside> {
    let mut by_network = BTreeMap::<&String, BTreeSet<_>>::new();
    for records in namespaces {
        for (held, networks) in records.leftovers().filter(|(held, _)| addresses::foreign_mac(held).is_none()) {
            let mut its_own = records.inventory.definitions.iter().filter(|each| networks.contains(&each.name));
            if !its_own.any(|each| addresses::issues(each, held.address)) {
                networks.iter().for_each(|name| _ = by_network.entry(name).or_default().insert(held.address));
            }
        }
    }
    by_network.into_iter().map(|(network, addresses)| Outside { network: network.clone(), addresses }).collect()
}

pub(crate) fn usage(namespaces: &[NamespaceRecords]) -> Vec<Usage> {
    let mut all: Vec<_> = namespaces.iter().flat_map(usage_in_namespace).collect();
    // Each namespace of records lists every definition's range. One that is in use in another needs no row of zeros.
    let in_use: HashSet<_> = all.iter().filter(|usage| usage.used > 0).map(Usage::key).collect();
    let mut shown = HashSet::new();
    all.retain(|usage| usage.used > 0 || (!in_use.contains(&usage.key()) && shown.insert(usage.key())));
    all.sort_by_key(Usage::key);
    all
}

fn usage_in_namespace(records: &NamespaceRecords) -> Vec<Usage> {
    let NamespaceRecords { namespace, inventory, .. } = records;
    let mut entries: HashMap<&PoolId, usize> = inventory.pools.iter().map(|pool| (&**pool, 0)).collect();
    for (held, pool) in inventory.held.iter().filter_map(|held| Some((held, held.pool.as_deref()?))) {
        *entries.entry(pool).or_default() += usize::from(held.in_pool);
    }
    let row = |pool: &PoolId, range: &Range, Counts { used, ipam_claims, set_aside }| Usage {
        range: range.subnet(),
        first: range.bounds().0,
        last: range.bounds().1,
        network_name: pool.network_name.clone(),
        node: pool.slice_of.clone(),
        node_selector: range.node_selector().clone(),
        by_ordinal: false,
        networks: Vec::new(),
        size: range.capacity(),
        used,
        free: range.capacity() - used,
        ipam_claims,
        set_aside,
        pool: format!("{namespace}/{}", pool.name()),
        entries: entries.get(pool).copied().unwrap_or(0),
        label: label(range),
        pool_id: pool.clone(),
    };
    let mut rows = BTreeMap::new();
    for definition in &inventory.definitions {
        for (pool, range) in pools_and_ranges(definition, entries.keys().copied()) {
            let reserves = definition.network.storage != Storage::PoolOnly;
            let left_over = records.leftovers().filter(|(_, networks)| networks.contains(&definition.name));
            let taken = recorded_in(inventory, &pool, &range, reserves).chain(left_over.map(|(held, _)| held));
            let usage =
                Usage { by_ordinal: definition.network.by_ordinal, ..row(&pool, &range, count_issued(&range, taken)) };
            let networks = &mut rows.entry((usage.key(), usage.used)).or_insert(usage).networks;
            if !networks.contains(&definition.name) {
                networks.push(definition.name.clone());
            }
        }
    }
    let undefined = entries.keys().filter(|pool| !inventory.definitions.iter().any(|each| each.uses(pool)));
    let undefined = undefined.filter_map(|pool| {
        let range = Range::whole(pool.subnet)?;
        let orphans = records.leftovers().filter(|(held, of)| of.is_empty() && held.pool.as_deref() == Some(*pool));
        Some(row(pool, &range, count_issued(&range, orphans.map(|(held, _)| held)))).filter(|usage| usage.used > 0)
    });
    rows.into_values().chain(undefined).collect()
}

/// The subnet with the bounds that narrow it, as briefly as is clear.
fn label(range: &Range) -> String {
    let (subnet, (first, last)) = (range.subnet(), range.bounds());
    let brief = |bound: IpAddr| match bound {
        IpAddr::V4(bound) if subnet.prefix_len() >= 24 => format!(".{}", bound.octets()[3]),
        other => other.to_string(),
    };
    let bounded = match Range::whole(subnet).map(|whole| whole.bounds()) {
        Some(whole) if whole == (first, last) => subnet.to_string(),
        Some((_, end)) if end == last => format!("{subnet} (from {})", brief(first)),
        _ => format!("{subnet} ({} to {})", brief(first), brief(last)),
    };
    if range.node_selector().is_empty() { bounded } else { format!("{bounded} on {}", range.node_selector_text()) }
}

/// A definition's ranges, or their slices once some node has used one.
fn pools_and_ranges<'a>(definition: &Definition, pools: impl Iterator<Item = &'a PoolId>) -> Vec<(PoolId, Range)> {
    let network = &definition.network;
    let slices = pools.filter(|pool| pool.slice_of.is_some() && definition.uses(pool));
    let slices: Vec<_> =
        slices.filter_map(|pool| Some((pool.clone(), network.ranges.first()?.within(pool.subnet)?))).collect();
    let whole = network.pools("").into_iter().map(|pool| PoolId { slice_of: None, ..pool });
    if slices.is_empty() { whole.zip(network.ranges.clone()).collect() } else { slices }
}

/// An address is taken by an entry in the range's own pool, or by a reservation made through any.
fn recorded_in<'a>(
    inventory: &'a Inventory,
    pool: &'a PoolId,
    range: &Range,
    reserves: bool,
) -> impl Iterator<Item = &'a Held> {
    let (first, last) = range.bounds();
    let scope = pool.network_name.as_str();
    let start = inventory.held.partition_point(|held| (held.network_name.as_str(), held.address) < (scope, first));
    let inside =
        inventory.held[start..].iter().take_while(move |held| held.network_name == scope && held.address <= last);
    inside.filter(move |held| held.pool.as_deref() == Some(pool) || (reserves && held.reservation.is_some()))
}

struct Counts {
    used: u128,
    ipam_claims: u128,
    set_aside: u128,
}

fn count_issued<'a>(range: &Range, taken: impl Iterator<Item = &'a Held>) -> Counts {
    let taken: BTreeMap<_, _> =
        taken.filter(|held| range.issues(held.address)).map(|held| (held.address, held)).collect();
    let count = |is_counted: fn(&Held) -> bool| taken.values().filter(|held| is_counted(held)).count() as u128;
    Counts {
        used: taken.len() as u128,
        ipam_claims: count(|held| held.holder.is_ipam_claim()),
        set_aside: count(|held| addresses::foreign_mac(held).is_some()),
    }
}

impl Usage {
    fn key(&self) -> (String, IpAddr, IpAddr, IpNet, u128, BTreeMap<String, String>) {
        (self.network_name.clone(), self.first, self.last, self.range, self.size, self.node_selector.clone())
    }

    pub(crate) fn is_in_chosen_namespace(&self, session: &Session) -> bool {
        let chosen =
            |name: &String| name.split_once('/').is_some_and(|(namespace, _)| session.target.covers(namespace));
        session.target.chosen_namespace().is_none() || self.networks.iter().any(chosen)
    }

    /// Rounded down, so that only a full range shows 100.
    pub(crate) fn percent(&self) -> u128 {
        (self.used * 100).checked_div(self.size).unwrap_or(100)
    }

    /// A range of one, or one by ordinal, is a way to fix pods' addresses, and is meant to be full.
    pub(crate) fn is_meant_to_be_full(&self) -> bool {
        self.size == 1 || self.by_ordinal
    }

    pub(crate) fn is_nearly_full(&self) -> bool {
        !self.is_meant_to_be_full() && self.percent() >= 90
    }

    pub(crate) fn bar(&self) -> Span {
        let filled = (self.percent() * BAR_WIDTH / 100).max(u128::from(self.used > 0));
        let bar: String = (0..BAR_WIDTH).map(|place| if place < filled { '#' } else { '.' }).collect();
        let style = match (self.is_nearly_full(), self.free) {
            (false, _) => GOOD,
            (true, 0) => BAD,
            (true, _) => WARY,
        };
        span(style, format_args!("[{bar}] {:>3}%", self.percent()))
    }
}

/// The size of an IPv6 range can have 39 digits.
fn format_count(count: u128) -> Span {
    if count < 1 << 32 { plain(count) } else { plain(format_args!("{:.1e}", count as f64)) }
}

impl Report for PoolsReport {
    fn write(&self, page: &mut Page) {
        if self.items.is_empty() {
            return page.line([plain("No network has a Whereabouts range.")]);
        }
        let row = |usage: &Usage| {
            let slice = usage.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
            vec![
                plain(format_args!("{}{slice}", usage.label)),
                cell(listed(&usage.networks, ",")),
                format_count(usage.used),
                format_count(usage.free),
                usage.bar(),
                format_count(usage.size),
                cell(&usage.network_name),
                plain(&usage.pool),
                plain(usage.entries),
                format_count(usage.ipam_claims),
                format_count(usage.set_aside),
            ]
        };
        let wide = ["SIZE", "NETWORK-NAME", "IPPOOL", "ENTRIES", "IPAMCLAIMS", "SET-ASIDE"];
        page.table(&["RANGE", "NETWORKS", "USED", "FREE", "USAGE"], &wide, self.items.iter().map(row));
        if !self.outside.is_empty() {
            page.line([]);
        }
        for Outside { network, addresses } in &self.outside {
            let (count, some) = (counted(addresses.len(), "address"), addresses::first_few(addresses.iter()));
            page.line([span(WARY, format_args!("{network} also has {count} held outside its ranges: {some}"))]);
        }
    }
}
