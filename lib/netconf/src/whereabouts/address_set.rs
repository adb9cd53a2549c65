//! Sets of addresses, kept as runs so that size and search cost follow the gaps and not the number of addresses.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

/// An address as a number. IPv4 lives in the IPv4-mapped block, so one set can hold both families.
pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// The inverse of [`number`].
pub fn address(number: u128) -> IpAddr {
    Ipv6Addr::from_bits(number).to_canonical()
}

/// Disjoint, non-adjacent, inclusive runs, keyed by their first member.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet(BTreeMap<u128, u128>);

impl AddressSet {
    pub fn insert(&mut self, member: IpAddr) {
        self.insert_run(number(member), number(member));
    }

    pub fn insert_run(&mut self, mut first: u128, mut last: u128) {
        while let Some((&start, &end)) = self.0.range(..=last.saturating_add(1)).next_back() {
            if end.saturating_add(1) < first {
                break;
            }
            self.0.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.0.insert(first, last);
    }

    pub fn insert_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(&first, &last)| self.insert_run(first, last));
    }

    pub fn remove(&mut self, member: IpAddr) {
        self.remove_run(number(member), number(member));
    }

    pub fn remove_run(&mut self, first: u128, last: u128) {
        while let Some((&start, &end)) = self.0.range(..=last).next_back().filter(|&(_, &end)| end >= first) {
            self.0.remove(&start);
            if start < first {
                self.0.insert(start, first - 1);
            }
            if last < end {
                self.0.insert(last + 1, end);
            }
        }
    }

    pub fn remove_all(&mut self, other: &Self) {
        other.runs().for_each(|(first, last)| self.remove_run(first, last));
    }

    /// The first and last member of each run, ascending.
    pub fn runs(&self) -> impl Iterator<Item = (u128, u128)> {
        self.0.iter().map(|(&first, &last)| (first, last))
    }

    /// The end of the last run that starts at or below `limit`.
    pub fn end_of_last_run(&self, limit: u128) -> Option<u128> {
        self.0.range(..=limit).next_back().map(|(_, &end)| end)
    }

    pub fn contains(&self, member: IpAddr) -> bool {
        self.run_around(number(member)).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many members lie in `first..=last`.
    pub fn count(&self, first: u128, last: u128) -> u128 {
        let inside = self.0.range(..=last).filter(|&(_, &end)| end >= first);
        inside.map(|(&start, &end)| (end.min(last) - start.max(first)).saturating_add(1)).fold(0, u128::saturating_add)
    }

    fn run_around(&self, member: u128) -> Option<(u128, u128)> {
        let (&start, &end) = self.0.range(..=member).next_back()?;
        (member <= end).then_some((start, end))
    }
}

impl FromIterator<(u128, u128)> for AddressSet {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(runs: I) -> Self {
        let mut set = Self::default();
        runs.into_iter().for_each(|(first, last)| set.insert_run(first, last));
        set
    }
}

impl FromIterator<IpAddr> for AddressSet {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(members: I) -> Self {
        members.into_iter().map(|member| (number(member), number(member))).collect()
    }
}

/// The lowest run of numbers in `from..=last` that none of `sets` holds.
pub fn first_free_run(sets: &[&AddressSet], from: u128, last: u128) -> Option<(u128, u128)> {
    let first = first_gap(sets, from, last)?;
    let ends = sets.iter().filter_map(|set| set.0.range(first..).next()).map(|(&start, _)| start - 1);
    Some((first, ends.fold(last, u128::min)))
}

/// The lowest number in `from..=last` that none of `sets` holds.
pub fn first_gap(sets: &[&AddressSet], mut from: u128, last: u128) -> Option<u128> {
    while from <= last {
        match sets.iter().find_map(|set| set.run_around(from)) {
            Some((_, end)) => from = end.checked_add(1)?,
            None => return Some(from),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn addresses_and_whole_sets_go_in_and_out_and_neighbours_make_one_run() {
        let host = |last: u8| IpAddr::from([10, 0, 0, last]);
        let run = |first, last| (number(host(first)), number(host(last)));
        let mut set = AddressSet::from_iter([1, 2, 4, 5, 9].map(host));
        set.insert(host(3));
        set.remove(host(2));
        assert_eq!(Vec::from_iter(set.runs()), [run(1, 1), run(3, 5), run(9, 9)]);
        let ends = [0, 3, 8, 9].map(|limit| set.end_of_last_run(number(host(limit))).map(address));
        assert_eq!(ends, [None, Some(host(5)), Some(host(5)), Some(host(9))]);
        assert!(!set.is_empty());
        set.remove_all(&AddressSet::from_iter([run(0, 5), run(9, 20)]));
        assert!(set.is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn runs_behave_as_a_plain_set_even_at_both_ends_of_the_number_line(
            base in prop::sample::select(vec![0, 1 << 64, u128::MAX - 47]),
            edits in prop::collection::vec((any::<bool>(), 0..40u128, 0..8u128), 0..40),
            from in 0..48u128,
        ) {
            let (mut runs, mut plain) = (AddressSet::default(), BTreeSet::new());
            for (insert, start, length) in edits {
                if insert {
                    runs.insert_run(base + start, base + start + length);
                    plain.extend(base + start..=base + start + length);
                } else {
                    runs.remove_run(base + start, base + start + length);
                    plain.retain(|n| !(base + start..=base + start + length).contains(n));
                }
            }
            let (from, last) = (base + from, base + 47);
            prop_assert_eq!(first_gap(&[&runs], from, last), (from..=last).find(|n| !plain.contains(n)));
            prop_assert_eq!(runs.count(from, last), plain.range(from..).count() as u128);
            let starts = plain.iter().filter(|&&n| n == 0 || !plain.contains(&(n - 1))).count();
            prop_assert_eq!(runs.0.len(), starts);
        }
    }
}
