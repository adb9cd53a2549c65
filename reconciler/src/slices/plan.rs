//! Which node gets which slice.

use std::collections::BTreeSet;

use braid_cluster::SliceAllocation;
use ipnet::IpNet;

use braid_netconf::whereabouts::Range;
use braid_netconf::whereabouts::address_set::{address, number};

/// A range with more slices than this lists only those that are assigned.
const MAX_LISTED: usize = 4096;

pub(super) struct Plan {
    pub(super) allocations: Vec<SliceAllocation>,
    /// The nodes for which no slice is left.
    pub(super) unserved: Vec<String>,
}

/// Keeps every assignment that still fits, and gives each other node the lowest slice that is free.
///
/// `occupied` has the subnets of the pools that still hold addresses, with their nodes. Such a slice goes to no other
/// node, and stays with its own even if that has vanished, since its pods may not have.
pub(super) fn plan(
    ranges: &[Range],
    length: u8,
    current: &[SliceAllocation],
    nodes: &BTreeSet<String>,
    occupied: &[(String, IpNet)],
) -> Plan {
    let usable = |slice: &IpNet| {
        let issues = |range: &Range| {
            range.subnet().contains(slice) && range.within(*slice).is_some_and(|part| part.capacity() > 0)
        };
        slice.prefix_len() == length && ranges.iter().any(issues)
    };
    let overlaps = |a: &IpNet, b: &IpNet| a.contains(b) || b.contains(a);
    let mut assigned: Vec<(IpNet, String)> = Vec::new();
    let listed = current.iter().filter_map(|slice| Some((slice.node_name.clone(), slice.slice_range.parse().ok()?)));
    let listed = listed.filter(|(node, _)| nodes.contains(node));
    for (node, slice) in listed.chain(occupied.iter().cloned()).filter(|(_, slice)| usable(slice)) {
        if assigned.iter().all(|(other, holder)| *other != slice && *holder != node) {
            assigned.push((slice, node));
        }
    }
    let mut unserved = Vec::new();
    for node in nodes {
        if assigned.iter().any(|(_, holder)| holder == node) {
            continue;
        }
        let free = |slice: &IpNet| {
            assigned.iter().all(|(other, _)| other != slice)
                && occupied.iter().all(|(holder, held)| holder == node || !overlaps(held, slice))
        };
        match ranges.iter().filter_map(|range| issuing_slices(range, length).find(free)).min() {
            Some(slice) => assigned.push((slice, node.clone())),
            None => unserved.push(node.clone()),
        }
    }
    let all = ranges.first().and_then(|range| range.subnet().subnets(length).ok());
    let all: Vec<_> = all.into_iter().flatten().take(MAX_LISTED + 1).collect();
    let mut slices: std::collections::BTreeMap<_, _> =
        all.iter().filter(|_| all.len() <= MAX_LISTED).map(|slice| (*slice, String::new())).collect();
    slices.extend(assigned);
    let allocations =
        slices.into_iter().map(|(slice, node_name)| SliceAllocation { node_name, slice_range: slice.to_string() });
    Plan { allocations: allocations.collect(), unserved }
}

/// The slices in which the range issues something, ascending. Exclusions are jumped over, however wide.
fn issuing_slices(range: &Range, length: u8) -> impl Iterator<Item = IpNet> {
    let slice_from = move |from: u128| Some(IpNet::new(address(range.first_from(from)?), length).ok()?.trunc());
    std::iter::successors(slice_from(0), move |slice| slice_from(number(slice.broadcast()).checked_add(1)?))
        .filter(|slice| range.within(*slice).is_some_and(|part| part.capacity() > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(
        range: (&str, &[&str]),
        length: u8,
        current: &[(&str, &str)],
        nodes: &[&str],
        occupied: &[(&str, &str)],
    ) -> Vec<String> {
        let excluded = range.1.iter().map(|net| net.parse().unwrap()).collect();
        let ranges = [Range::new(range.0.parse().unwrap(), None, None, excluded).unwrap()];
        let current: Vec<_> = current
            .iter()
            .map(|&(node, slice)| SliceAllocation { node_name: node.into(), slice_range: slice.into() })
            .collect();
        let occupied: Vec<_> =
            occupied.iter().map(|&(node, slice)| (node.to_owned(), slice.parse().unwrap())).collect();
        let plan = plan(&ranges, length, &current, &nodes.iter().map(|&node| node.to_owned()).collect(), &occupied);
        let listed = plan.allocations.iter().map(|slice| format!("{}={}", slice.slice_range, slice.node_name));
        listed.chain(plan.unserved).collect()
    }

    #[test]
    fn assignments_stay_and_a_vanished_nodes_empty_slice_is_reused() {
        let current = [("gone", "10.0.0.0/25"), ("a", "10.0.0.128/25")];
        assert_eq!(
            planned(("10.0.0.0/24", &[]), 25, &current, &["a", "b", "c"], &[]),
            ["10.0.0.0/25=b", "10.0.0.128/25=a", "c"]
        );
    }

    #[test]
    fn a_slice_that_still_holds_addresses_goes_to_nobody_else() {
        let held = [("gone", "10.0.0.0/25")];
        assert_eq!(planned(("10.0.0.0/24", &[]), 25, &held, &["b"], &held), ["10.0.0.0/25=gone", "10.0.0.128/25=b"]);
        let resized = planned(("10.0.0.0/24", &[]), 26, &held, &["b"], &held);
        assert_eq!(resized, ["10.0.0.0/26=", "10.0.0.64/26=", "10.0.0.128/26=b", "10.0.0.192/26="]);
    }

    #[test]
    fn a_wide_ipv6_range_lists_only_assigned_slices_and_skips_what_is_excluded() {
        let planned = planned(("fd00::/48", &["fd00::/49"]), 112, &[], &["a", "b"], &[]);
        assert_eq!(planned, ["fd00:0:0:8000::/112=a", "fd00::8000:0:0:1:0/112=b"]);
    }
}
