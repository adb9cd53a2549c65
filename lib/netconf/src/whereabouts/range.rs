//! Which addresses a range may issue.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::address_set::{AddressSet, address, first_free_run, first_gap, number};

/// A subnet with its bounds and exclusions. Each range of a network yields one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Range {
    subnet: IpNet,
    first: IpAddr,
    last: IpAddr,
    excluded: Vec<IpNet>,
    node_selector: BTreeMap<String, String>,
}

impl Range {
    /// `None` if the subnet has no address between its first and its last.
    ///
    /// As upstream does, this ignores a bound that lies outside the subnet, and an end below the start.
    pub fn new(subnet: IpNet, start: Option<IpAddr>, end: Option<IpAddr>, excluded: Vec<IpNet>) -> Option<Self> {
        let subnet = subnet.trunc();
        let (lowest, highest) = usable(subnet)?;
        let first = start.map(number).filter(|n| (lowest..=highest).contains(n)).unwrap_or(lowest);
        let last = end.map(number).filter(|n| (first..=highest).contains(n)).unwrap_or(highest);
        Some(Self { subnet, first: address(first), last: address(last), excluded, node_selector: BTreeMap::new() })
    }

    /// The same range, for only the nodes that have all of these labels.
    pub fn on_nodes(self, node_selector: BTreeMap<String, String>) -> Self {
        Self { node_selector, ..self }
    }

    /// Empty if the range applies to every node.
    pub fn node_selector(&self) -> &BTreeMap<String, String> {
        &self.node_selector
    }

    /// The selector as `kubectl get nodes -l` takes it.
    pub fn node_selector_text(&self) -> String {
        Vec::from_iter(self.node_selector.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
    }

    /// Whether the range applies to a node, whose labels `label` looks up.
    pub fn applies_to<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.node_selector.iter().all(|(key, value)| label(key) == Some(value))
    }

    /// The address at this position among those that the range issues, counted from 0.
    pub fn nth(&self, mut position: u128) -> Option<IpAddr> {
        self.free_runs(&[]).find_map(|(first, last)| {
            let found = (position <= last - first).then(|| address(first + position));
            position = position.saturating_sub(last - first + 1);
            found
        })
    }

    /// All of a subnet, for a pool whose network is no longer defined.
    pub fn whole(subnet: IpNet) -> Option<Self> {
        Self::new(subnet, None, None, Vec::new())
    }

    /// The masked subnet, whose prefix length goes in the result.
    pub fn subnet(&self) -> IpNet {
        self.subnet
    }

    /// The lowest and highest address in bounds.
    pub fn bounds(&self) -> (IpAddr, IpAddr) {
        (self.first, self.last)
    }

    /// Whether the address is in bounds and not excluded.
    pub fn issues(&self, candidate: IpAddr) -> bool {
        (number(self.first)..=number(self.last)).contains(&number(candidate)) && !self.barred().contains(candidate)
    }

    /// How many addresses the range can issue.
    pub fn capacity(&self) -> u128 {
        let (first, last) = (number(self.first), number(self.last));
        last - first + 1 - self.barred().count(first, last)
    }

    /// The lowest address that the range issues, of those from `from` on.
    pub fn lowest_from(&self, from: IpAddr) -> Option<IpAddr> {
        self.first_from(number(from)).map(address).filter(|found| found.is_ipv4() == from.is_ipv4())
    }

    /// How many of the addresses that the range issues are in one of the sets.
    pub fn count_held<'a>(&self, sets: impl IntoIterator<Item = &'a AddressSet>) -> u128 {
        let (first, last, mut unavailable) = (number(self.first), number(self.last), self.barred());
        let barred = unavailable.count(first, last);
        sets.into_iter().for_each(|set| unavailable.insert_all(set));
        unavailable.count(first, last) - barred
    }

    /// The part of the range inside a node's slice, less the slice's own first and last address.
    pub fn within(&self, slice: IpNet) -> Option<Self> {
        let (lowest, highest) = usable(slice)?;
        let (first, last) = (lowest.max(number(self.first)), highest.min(number(self.last)));
        (first <= last).then(|| Self { first: address(first), last: address(last), ..self.clone() })
    }

    /// The lowest `limit` addresses that the range issues and none of `taken` holds.
    pub fn free(&self, taken: &[&AddressSet], limit: usize) -> Vec<IpAddr> {
        self.free_runs(taken).flat_map(|(first, last)| first..=last).take(limit).map(address).collect()
    }

    /// The runs of addresses that the range issues and none of `taken` holds, ascending.
    pub fn free_runs(&self, taken: &[&AddressSet]) -> impl Iterator<Item = (u128, u128)> {
        let (barred, mut from, last) = (self.barred(), number(self.first), number(self.last));
        std::iter::from_fn(move || {
            let sets: Vec<_> = taken.iter().copied().chain([&barred]).collect();
            first_free_run(&sets, from, last).inspect(|(_, end)| from = end + 1)
        })
    }

    /// The addresses and subnets that it never issues, the gateways among them.
    pub fn excluded(&self) -> &[IpNet] {
        &self.excluded
    }

    /// The lowest address that the range issues from `from` on.
    pub fn first_from(&self, from: u128) -> Option<u128> {
        first_gap(&[&self.barred()], from.max(number(self.first)), number(self.last))
    }

    fn barred(&self) -> AddressSet {
        let mut barred = AddressSet::default();
        for net in self.excluded.iter().filter(|net| net.addr().is_ipv4() == self.subnet.addr().is_ipv4()) {
            barred.insert_run(number(net.network()), number(net.broadcast()));
        }
        if self.subnet.addr().is_ipv6() {
            // A range such as ::/64 spans the block that stands for IPv4.
            barred.insert_run(number(Ipv4Addr::UNSPECIFIED.into()), number(Ipv4Addr::BROADCAST.into()));
        }
        barred
    }
}

/// Upstream keeps back the first and last address of IPv6 subnets too.
fn usable(subnet: IpNet) -> Option<(u128, u128)> {
    let (lowest, highest) = (number(subnet.network()).checked_add(1)?, number(subnet.broadcast()).checked_sub(1)?);
    (lowest <= highest).then_some((lowest, highest))
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if usable(self.subnet) == Some((number(self.first), number(self.last))) {
            write!(f, "{}", self.subnet)
        } else {
            write!(f, "{} ({} to {})", self.subnet, self.first, self.last)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn range(subnet: &str, start: &str, end: &str, excluded: &[&str]) -> Option<Range> {
        let excluded = excluded.iter().map(|net| net.parse().unwrap()).collect();
        Range::new(subnet.parse().unwrap(), start.parse().ok(), end.parse().ok(), excluded)
    }

    #[test]
    fn subnets_without_a_host_address_are_refused() {
        for subnet in
            ["10.0.0.0/31", "10.0.0.1/32", "::/128", "fd00::/127", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128"]
        {
            assert_eq!(range(subnet, "", "", &[]), None, "{subnet}");
        }
    }

    #[test]
    fn bounds_outside_the_subnet_or_in_the_wrong_order_are_ignored() {
        assert_eq!(range("10.0.0.77/24", "10.0.1.1", "fd00::1", &[]).unwrap().to_string(), "10.0.0.0/24");
        let reversed = range("10.0.0.0/24", "10.0.0.9", "10.0.0.3", &[]).unwrap();
        assert_eq!(reversed.to_string(), "10.0.0.0/24 (10.0.0.9 to 10.0.0.254)");
    }

    #[test]
    fn the_subnet_has_no_host_bits_and_a_slice_keeps_its_prefix_length() {
        let whole = range("10.0.7.7/16", "", "", &[]).unwrap();
        let slice = whole.within("10.0.3.0/24".parse().unwrap()).unwrap();
        assert_eq!([whole.subnet(), slice.subnet()], ["10.0.0.0/16".parse().unwrap(); 2]);
    }

    #[test]
    fn a_huge_exclusion_is_jumped_over() {
        let wide = range("2001:db8::/32", "", "", &["2001:db8::/33"]).unwrap();
        assert_eq!(wide.free(&[], 1), ["2001:db8:8000::".parse::<IpAddr>().unwrap()]);
        assert_eq!(wide.capacity(), (1 << 95) - 1);
        assert_eq!(range("::/0", "", "", &[]).unwrap().capacity(), u128::MAX - 1 - (1 << 32));
    }

    #[test]
    fn an_exclusion_of_the_other_family_changes_nothing() {
        assert_eq!(range("10.0.0.0/24", "", "", &["::/0"]).unwrap().capacity(), 254);
    }

    #[test]
    fn a_whole_subnet_has_no_bounds_or_exclusions_of_its_own() {
        assert_eq!(Range::whole("10.0.0.0/24".parse().unwrap()), range("10.0.0.0/24", "10.0.0.1", "10.0.0.254", &[]));
    }

    #[test]
    fn the_lowest_address_from_a_given_one_is_in_bounds_not_excluded_and_of_its_family() {
        let range = range("10.0.0.0/24", "10.0.0.5", "10.0.0.20", &["10.0.0.8/30"]).unwrap();
        assert_eq!(range.excluded(), ["10.0.0.8/30".parse().unwrap()]);
        for (from, expected) in [
            ("9.0.0.0", Some("10.0.0.5")),
            ("10.0.0.8", Some("10.0.0.12")),
            ("10.0.0.20", Some("10.0.0.20")),
            ("10.0.0.21", None),
            ("::1", None),
        ] {
            assert_eq!(range.lowest_from(from.parse().unwrap()), expected.map(|text| text.parse().unwrap()), "{from}");
        }
    }

    #[test]
    fn a_range_applies_to_the_nodes_that_have_every_label_of_its_selector() {
        let everywhere = range("10.0.0.0/24", "", "", &[]).unwrap();
        assert!(everywhere.applies_to(|_| None));
        let selector = BTreeMap::from([("rack".into(), "1".into()), ("zone".into(), "a".into())]);
        let selected = everywhere.on_nodes(selector.clone());
        assert_eq!((selected.node_selector(), selected.node_selector_text()), (&selector, "rack=1,zone=a".into()));
        let applies = |zone| selected.applies_to(|key| if key == "zone" { zone } else { Some("1") });
        assert_eq!([Some("a"), Some("b"), None].map(applies), [true, false, false]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn free_addresses_are_those_found_by_trying_each_one(
            seed in any::<IpAddr>(),
            bits in 2..7u8,
            (start, end) in (0..70u128, 0..70u128),
            holes in prop::collection::vec((0..64u128, 0..4u8), 0..4),
            held in prop::collection::vec(0..64u128, 0..20),
            slice in prop::option::of(0..8u128),
        ) {
            let seed = seed.to_canonical();
            let width = IpNet::from(seed).max_prefix_len();
            let subnet = IpNet::new(seed, width - bits).unwrap().trunc();
            let size = 1u128 << bits;
            let at = |offset: u128| address(number(subnet.network()) + offset % size);
            let excluded: Vec<_> = holes.iter().map(|&(n, b)| IpNet::new(at(n), width - b).unwrap()).collect();
            let mut taken = AddressSet::default();
            held.iter().for_each(|&n| taken.insert(at(n)));
            let slice = slice.map(|n| IpNet::new(at(n * 4), width - 2).unwrap());

            let first = Some(start % size).filter(|n| (1..size - 1).contains(n)).unwrap_or(1);
            let last = Some(end % size).filter(|n| (first..size - 1).contains(n)).unwrap_or(size - 2);
            let issued: Vec<_> = (first..=last)
                .map(at)
                .filter(|a| !excluded.iter().any(|net| net.contains(a)))
                .filter(|a| slice.is_none_or(|s| s.hosts().any(|h| h == *a) && *a != s.network() && *a != s.broadcast()))
                .collect();

            let whole = Range::new(subnet, Some(at(start)), Some(at(end)), excluded).unwrap();
            let Some(range) = slice.map_or(Some(whole.clone()), |slice| whole.within(slice)) else {
                prop_assert!(issued.is_empty());
                return Ok(());
            };
            prop_assert_eq!(range.capacity(), issued.len() as u128);
            prop_assert_eq!((0..size).map_while(|n| range.nth(n)).collect::<Vec<_>>(), issued.clone());
            prop_assert_eq!((0..size).map(at).filter(|&a| range.issues(a)).collect::<Vec<_>>(), issued.clone());
            let free: Vec<_> = issued.into_iter().filter(|&a| !taken.contains(a)).collect();
            prop_assert_eq!(range.count_held([&taken]), range.capacity() - free.len() as u128);
            prop_assert_eq!(range.free(&[&taken], 100), free);
        }
    }
}
