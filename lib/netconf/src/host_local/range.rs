//! Ranges of addresses, and the choice of the next free one.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use braid_cni::{Error, IpConfig, Result, ip};
use ipnet::IpNet;
use serde::Deserialize;

/// A range as a config gives it.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RangeKeys {
    #[serde(deserialize_with = "ip::cidr")]
    pub(super) subnet: IpNet,
    #[serde(default, deserialize_with = "ip::optional_addr")]
    pub(super) range_start: Option<IpAddr>,
    #[serde(default, deserialize_with = "ip::optional_addr")]
    pub(super) range_end: Option<IpAddr>,
    #[serde(default, deserialize_with = "ip::optional_addr")]
    pub(super) gateway: Option<IpAddr>,
}

/// `start` to `end` inclusive, in order and within the subnet.
#[derive(Clone, Copy, Debug)]
struct Range {
    subnet: IpNet,
    start: IpAddr,
    end: IpAddr,
    gateway: IpAddr,
}

/// One or more ranges of one family, from which a pod gets one address.
#[derive(Debug)]
pub struct RangeSet(Vec<Range>);

impl Range {
    fn new(keys: &RangeKeys) -> Result<Self> {
        let subnet = keys.subnet;
        let fault = |fault: String| Err(Error::config(fault));
        if subnet != subnet.trunc() {
            return fault(format!("subnet {subnet} has host bits set; write {}", subnet.trunc()));
        }
        if subnet.max_prefix_len() - subnet.prefix_len() < 2 {
            return fault(format!("subnet {subnet} is too small to allocate from"));
        }
        let first = with_number(subnet.addr(), number(subnet.network()) + 1);
        let last = with_number(subnet.addr(), number(subnet.broadcast()) - u128::from(subnet.addr().is_ipv4()));
        let (start, end) = (keys.range_start.unwrap_or(first), keys.range_end.unwrap_or(last));
        let gateway = keys.gateway.unwrap_or(first);
        for (key, bound) in [("rangeStart", start), ("rangeEnd", end)] {
            if !subnet.contains(&bound) {
                return fault(format!("{key} {bound} is outside subnet {subnet}"));
            }
        }
        if start > end {
            return fault(format!("rangeStart {start} is after rangeEnd {end}"));
        }
        if gateway.is_ipv4() != start.is_ipv4() {
            return fault(format!("gateway {gateway} is not of the same family as subnet {subnet}"));
        }
        Ok(Self { subnet, start, end, gateway })
    }

    fn contains(&self, address: IpAddr) -> bool {
        (self.start..=self.end).contains(&address)
    }
}

impl Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}

impl RangeSet {
    /// Checks all of a network's sets together, since no two ranges may overlap.
    pub(super) fn all(sets: &[Vec<RangeKeys>]) -> Result<Vec<Self>> {
        let sets: Vec<_> = sets.iter().map(|keys| Self::new(keys)).collect::<Result<_>>()?;
        let mut ranges: Vec<_> = sets.iter().flat_map(|set| &set.0).collect();
        ranges.sort_by_key(|range| range.start);
        match ranges.windows(2).find(|pair| pair[0].end >= pair[1].start) {
            Some(pair) => Err(Error::config(format!("ranges {} and {} overlap", pair[0], pair[1]))),
            None => Ok(sets),
        }
    }

    fn new(keys: &[RangeKeys]) -> Result<Self> {
        let set = Self(keys.iter().map(Range::new).collect::<Result<_>>()?);
        if set.0.is_empty() {
            return Err(Error::config("a set in ipam.ranges is empty"));
        }
        if set.0.iter().any(|range| range.start.is_ipv4() != set.first().is_ipv4()) {
            return Err(Error::config(format!("set {set} mixes IPv4 and IPv6; give each family its own list")));
        }
        Ok(set)
    }

    pub fn first(&self) -> IpAddr {
        self.0[0].start
    }

    pub(super) fn bounds(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> {
        self.0.iter().map(|range| range.start..=range.end)
    }

    pub(super) fn subnets(&self) -> impl Iterator<Item = (IpNet, Option<IpAddr>)> {
        self.0.iter().map(|range| (range.subnet, Some(range.gateway)))
    }

    pub(super) fn is_gateway(&self, address: IpAddr) -> bool {
        self.0.iter().any(|range| range.gateway == address)
    }

    /// The address with its prefix length and gateway, if it is in the set.
    pub fn describe(&self, address: IpAddr) -> Option<IpConfig> {
        let range = self.0.iter().find(|range| range.contains(address))?;
        let address = IpNet::new(address, range.subnet.prefix_len()).ok()?;
        Some(IpConfig { interface: None, address, gateway: Some(range.gateway) })
    }

    /// The first free address after `last`, wrapping around. Going round delays the reuse of a released address
    /// for as long as possible. The work is bounded by the number of addresses held, not by the size of the set.
    pub fn next_free(&self, last: Option<IpAddr>, is_held: impl Fn(IpAddr) -> bool) -> Option<IpAddr> {
        let position =
            last.and_then(|last| Some((self.0.iter().position(|range| range.contains(last))?, number(last))));
        let whole = |range: &Range| number(range.start)..=number(range.end);
        let order: Vec<_> = match position {
            None => self.0.iter().map(whole).collect(),
            Some((index, last)) => {
                let (start, end) = whole(&self.0[index]).into_inner();
                let rest = last.checked_add(1).map(|next| next..=end);
                let others = self.0[index + 1..].iter().chain(&self.0[..index]).map(whole);
                rest.into_iter().chain(others).chain([start..=last]).collect()
            }
        };
        let mut addresses = order.into_iter().flatten().map(|number| with_number(self.first(), number));
        addresses.find(|address| !self.is_gateway(*address) && !is_held(*address))
    }
}

impl Display for RangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.0.iter().take(2).map(Range::to_string).collect();
        write!(f, "{}{}", shown.join(","), if self.0.len() > shown.len() { ",…" } else { "" })
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn with_number(family: IpAddr, number: u128) -> IpAddr {
    match family {
        IpAddr::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn sets(ranges: Value) -> Result<Vec<RangeSet>> {
        RangeSet::all(&braid_cni::json::decode::<Vec<Vec<RangeKeys>>>(&ranges)?)
    }

    fn drain(set: &RangeSet, mut last: Option<IpAddr>) -> Vec<IpAddr> {
        let mut issued = Vec::new();
        while let Some(address) = set.next_free(last, |address| issued.contains(&address)) {
            issued.push(address);
            last = Some(address);
        }
        issued
    }

    #[test]
    fn ipv4_ends_before_the_broadcast_address_and_ipv6_at_all_ones() {
        for (subnet, expected) in [
            ("10.0.0.0/30", vec!["10.0.0.2"]),
            ("fd00::/126", vec!["fd00::2", "fd00::3"]),
            (
                "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffc/126",
                vec!["ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"],
            ),
        ] {
            let issued = drain(&sets(json!([[{"subnet": subnet}]])).unwrap()[0], None);
            assert_eq!(issued.iter().map(IpAddr::to_string).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn wrong_ranges_are_refused_with_the_reason() {
        for (ranges, reason) in [
            (json!([[{"subnet": "10.0.0.1/24"}]]), "write 10.0.0.0/24"),
            (json!([[{"subnet": "10.0.0.0/31"}]]), "too small"),
            (json!([[{"subnet": "10.0.0.0/24", "rangeEnd": "10.0.1.1"}]]), "rangeEnd 10.0.1.1 is outside"),
            (json!([[{"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.9", "rangeEnd": "10.0.0.8"}]]), "is after"),
            (json!([[{"subnet": "10.0.0.0/24", "gateway": "fd00::1"}]]), "same family"),
            (json!([[{"subnet": "10.0.0.0/24"}, {"subnet": "fd00::/64"}]]), "mixes"),
            (json!([[{"subnet": "10.0.0.0/16"}], [{"subnet": "10.0.7.0/24"}]]), "overlap"),
            (json!([[]]), "empty"),
        ] {
            let error = sets(ranges).unwrap_err();
            assert!(error.msg.contains(reason), "{error}");
        }
    }

    #[test]
    fn each_range_has_its_own_prefix_length_and_gateway_and_a_set_prints_its_first_two() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let ranges = [
            json!({"subnet": "10.0.0.0/24"}),
            json!({"subnet": "10.1.0.0/16", "rangeStart": "10.1.0.5", "rangeEnd": "10.1.0.9", "gateway": "10.1.9.9"}),
            json!({"subnet": "10.2.0.0/24"}),
        ];
        let [two, three] = [2, 3].map(|count| sets(json!([ranges[..count]])).unwrap().remove(0));
        assert!(two.bounds().eq([ip("10.0.0.1")..=ip("10.0.0.254"), ip("10.1.0.5")..=ip("10.1.0.9")]));
        let subnets = [("10.0.0.0/24", "10.0.0.1"), ("10.1.0.0/16", "10.1.9.9")];
        assert!(two.subnets().eq(subnets.map(|(subnet, gateway)| (subnet.parse().unwrap(), Some(ip(gateway))))));
        let describe = |text| two.describe(ip(text)).map(|found| (found.address.to_string(), found.gateway));
        assert_eq!(["10.1.0.9", "10.1.0.10"].map(describe), [Some(("10.1.0.9/16".into(), Some(ip("10.1.9.9")))), None]);
        assert_eq!(two.to_string(), "10.0.0.1-10.0.0.254,10.1.0.5-10.1.0.9");
        assert_eq!(three.to_string(), format!("{two},…"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn from_any_start_every_address_but_the_gateway_is_issued_once(
            bounds in prop::collection::btree_set(1u8..60, 2..8),
            gateway in 1u8..60,
            last in 0u8..64,
        ) {
            let address = |host: u8| IpAddr::from([10, 0, 0, host]);
            let bounds: Vec<_> = bounds.into_iter().collect();
            let pairs = || bounds.chunks_exact(2).rev();
            let range = |pair: &[u8]| {
                let (start, end) = (address(pair[0]), address(pair[1]));
                json!({"subnet": "10.0.0.0/26", "rangeStart": start, "rangeEnd": end, "gateway": address(gateway)})
            };
            let issued = drain(&sets(json!([pairs().map(range).collect::<Vec<_>>()])).unwrap()[0], Some(address(last)));
            let expected: BTreeSet<_> =
                pairs().flat_map(|pair| pair[0]..=pair[1]).filter(|host| *host != gateway).map(address).collect();
            prop_assert_eq!(&issued.iter().copied().collect::<BTreeSet<_>>(), &expected);
            if expected.contains(&address(last)) {
                prop_assert_eq!(issued.last(), Some(&address(last)));
            }
        }
    }
}
