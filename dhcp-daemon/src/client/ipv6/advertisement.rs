//! Router advertisements (RFC 4861), with their routes (RFC 4191) and DNS settings (RFC 8106).

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use braid_probe::frame::{NeighbourDiscovery, neighbour_discovery_options};
use ipnet::Ipv6Net;

use super::{MAX_LISTED, addresses, domain_names, is_global};
use crate::client::distinct;
use crate::lease::IpSettings;

pub(crate) const ROUTER_ADVERTISEMENT: u8 = 134;
const PREFIX_INFORMATION: u8 = 3;
const ROUTE_INFORMATION: u8 = 24;
const RECURSIVE_DNS_SERVER: u8 = 25;
const DNS_SEARCH_LIST: u8 = 31;
/// That of `fc00::/7`. A wider prefix, such as `2000::/3` or `::/1`, does the work of a default route and outranks the
/// pod's own. Whether the pod gets one is for its network's config to say.
const SHORTEST_PREFIX: u8 = 7;

/// What one router has said, or several.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Advertisement {
    /// The first of them.
    pub(crate) router: Ipv6Addr,
    /// The first that offers to be a default router.
    pub(crate) gateway: Option<Ipv6Addr>,
    /// Addresses come from DHCPv6.
    pub(crate) managed: bool,
    pub(crate) prefixes: Vec<Prefix>,
    /// Destination and router, without the default route.
    pub(crate) routes: Vec<(Ipv6Net, Ipv6Addr)>,
    pub(crate) nameservers: Vec<Ipv6Addr>,
    pub(crate) search: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Prefix {
    pub(crate) net: Ipv6Net,
    pub(crate) router: Ipv6Addr,
    pub(crate) on_link: bool,
    /// Hosts form addresses in it, and its length leaves room for their identifiers.
    pub(crate) autonomous: bool,
    pub(crate) valid: Duration,
    pub(crate) preferred: Duration,
}

impl Advertisement {
    /// `None` unless `frame` passes the checks of RFC 4861, section 6.1.2. An option that makes no sense is left out.
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let NeighbourDiscovery { source: router, kind, body, .. } = NeighbourDiscovery::parse(frame)?;
        let (&[_, flags, high, low, ..], options) = body.split_first_chunk::<12>()?;
        if kind != ROUTER_ADVERTISEMENT || !router.is_unicast_link_local() {
            return None;
        }
        let options = neighbour_discovery_options(options)?;
        let all = |wanted: u8| options.iter().filter(move |(kind, _)| *kind == wanted).map(|(_, value)| *value);
        let routes = all(ROUTE_INFORMATION).filter_map(route).map(|destination| (destination, router));
        Some(Self {
            router,
            gateway: ([high, low] != [0, 0]).then_some(router),
            managed: flags & 0x80 != 0,
            prefixes: all(PREFIX_INFORMATION).filter_map(|value| Prefix::parse(value, router)).collect(),
            routes: routes.collect(),
            nameservers: all(RECURSIVE_DNS_SERVER).filter_map(unless_withdrawn).flat_map(addresses).collect(),
            search: all(DNS_SEARCH_LIST).filter_map(unless_withdrawn).flat_map(domain_names).collect(),
        })
    }

    /// Adds what another advertisement says. A router may split its options over several, and a link may have many routers.
    pub(crate) fn merge(&mut self, other: Self) {
        fn extend<T: Clone + Ord>(list: &mut Vec<T>, more: Vec<T>) {
            *list = distinct(list.drain(..).chain(more));
            list.truncate(MAX_LISTED);
        }
        self.gateway = self.gateway.or(other.gateway);
        self.managed |= other.managed;
        self.prefixes.retain(|older| other.prefixes.iter().all(|newer| newer.net != older.net));
        extend(&mut self.prefixes, other.prefixes);
        extend(&mut self.routes, other.routes);
        extend(&mut self.nameservers, other.nameservers);
        extend(&mut self.search, other.search);
    }

    /// The prefix in which to form an address: the first that is not deprecated, and a global one before a unique local one.
    pub(crate) fn slaac_prefix(&self) -> Option<Prefix> {
        let usable = self.prefixes.iter().filter(|prefix| prefix.autonomous && !prefix.preferred.is_zero());
        usable.min_by_key(|prefix| prefix.net.addr().is_unique_local()).copied()
    }

    /// Whether it points to DHCPv6 or has a prefix for SLAAC.
    pub(crate) fn leads_to_address(&self) -> bool {
        self.managed || self.slaac_prefix().is_some()
    }

    /// The settings of a pod with `address`. An address implies no subnet (RFC 5942), so it gets the length of an on-link
    /// prefix that covers it, and is otherwise alone.
    pub(crate) fn ip_settings(&self, address: Ipv6Addr, nameservers: &[Ipv6Addr], search: &[String]) -> IpSettings {
        let on_link = self.prefixes.iter().filter(|prefix| prefix.on_link && !prefix.valid.is_zero());
        let on_link = distinct(on_link.map(|prefix| prefix.net));
        let subnet = on_link.iter().filter(|net| net.contains(&address)).max_by_key(|net| net.prefix_len());
        let others = on_link.iter().filter(|net| Some(*net) != subnet).map(|net| (*net, Ipv6Addr::UNSPECIFIED));
        let routes = others.take(MAX_LISTED).chain(self.routes.iter().take(MAX_LISTED).copied());
        // Upstream's interface plugins fail on a second route to one destination.
        let mut reached: BTreeSet<Ipv6Net> = subnet.into_iter().copied().collect();
        let routes = routes.filter(|(destination, _)| reached.insert(*destination));
        // A result has no place for the interface that a link-local name server would need.
        let nameservers = nameservers.iter().chain(&self.nameservers).filter(|server| is_global(**server));
        let address =
            subnet.and_then(|subnet| Ipv6Net::new(address, subnet.prefix_len()).ok()).unwrap_or(address.into());
        IpSettings {
            address: address.into(),
            autoconfigured: !self.managed,
            gateway: self.gateway.map(Into::into),
            routes: routes.map(|(destination, router)| (destination.into(), router.into())).collect(),
            nameservers: distinct(nameservers.take(MAX_LISTED).copied().map(IpAddr::from)),
            domain: None,
            search: distinct(search.iter().chain(&self.search).take(MAX_LISTED).cloned()),
        }
    }
}

impl Prefix {
    fn parse(value: &[u8], router: Ipv6Addr) -> Option<Self> {
        let &[length, flags] = value.first_chunk()?;
        let seconds =
            |at: usize| Some(Duration::from_secs(u32::from_be_bytes(*value.get(at..)?.first_chunk()?).into()));
        let (valid, preferred) = (seconds(2)?, seconds(6)?);
        let net = Ipv6Net::new(addresses(value.get(14..)?).next()?, length).ok()?.trunc();
        let autonomous = flags & 0x40 != 0 && length == 64 && preferred <= valid;
        let is_usable = length >= SHORTEST_PREFIX && is_global(net.addr());
        is_usable.then_some(Self { net, router, on_link: flags & 0x80 != 0, autonomous, valid, preferred })
    }
}

/// The destination in a route option.
fn route(value: &[u8]) -> Option<Ipv6Net> {
    let (&[length, flags], prefix) = (value.first_chunk()?, unless_withdrawn(value)?);
    let (significant, mut octets) = (prefix.get(..usize::from(length.div_ceil(8)))?, [0; 16]);
    octets.get_mut(..significant.len())?.copy_from_slice(significant);
    let has_reserved_preference = flags & 0x18 == 0x10;
    let destination = Ipv6Net::new(octets.into(), length).ok()?.trunc();
    let is_special = destination.addr().is_multicast() || destination.addr().is_unicast_link_local();
    (length >= SHORTEST_PREFIX && !has_reserved_preference && !is_special).then_some(destination)
}

/// What follows the lifetime of a route or DNS option, unless that is zero.
fn unless_withdrawn(value: &[u8]) -> Option<&[u8]> {
    let (&[_, _, lifetime @ ..], rest) = value.split_first_chunk::<6>()?;
    (lifetime != [0; 4]).then_some(rest)
}

#[cfg(test)]
pub(crate) mod tests {
    use braid_probe::frame::{ALL_NODES, neighbour_discovery};

    use super::*;

    pub(crate) const ROUTER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
    pub(crate) const ON_LINK: u8 = 0x80;
    pub(crate) const AUTONOMOUS: u8 = 0x40;

    pub(crate) fn frame(source: Ipv6Addr, flags: u8, lifetime: u8, options: &[u8]) -> Vec<u8> {
        let body = [&[64, flags, 0, lifetime][..], &[0; 8], options].concat();
        neighbour_discovery([2, 0, 0, 0, 0, 0xfe], source, ALL_NODES, ROUTER_ADVERTISEMENT, &body)
    }

    pub(crate) fn prefix(net: &str, flags: u8, valid: u32, preferred: u32) -> Vec<u8> {
        let net: Ipv6Net = net.parse().unwrap();
        let lifetimes = [valid, preferred, 0].map(u32::to_be_bytes).concat();
        [&[PREFIX_INFORMATION, 4, net.prefix_len(), flags][..], &lifetimes, &net.addr().octets()].concat()
    }

    /// One option of each kind.
    pub(crate) fn options() -> Vec<u8> {
        let route = [24, 2, 48, 0, 0, 0, 1, 0, 0x20, 1, 0x0d, 0xb8, 0, 9, 0, 0];
        let nameserver = [&[25, 3, 0, 0, 0, 0, 1, 0, 0x20, 1, 0x0d, 0xb8][..], &[0; 11], &[0x53]].concat();
        let search = b"\x1f\x03\0\0\0\0\x01\0\x03lan\x04test\0\x03a b\0\0";
        [&prefix("2001:db8::/64", ON_LINK | AUTONOMOUS, 900, 600)[..], &route, &nameserver, search].concat()
    }

    fn parse(options: &[u8]) -> Advertisement {
        Advertisement::parse(&frame(ROUTER, 0, 30, options)).unwrap()
    }

    #[test]
    fn an_advertisement_gives_the_subnet_routes_and_dns_but_no_default_route() {
        let default_route = [24, 1, 0, 0, 0, 0, 1, 0];
        let other = prefix("fd00::/64", ON_LINK, 900, 600);
        let address = "2001:db8::9".parse().unwrap();
        let settings = parse(&[&options()[..], &default_route, &other].concat()).ip_settings(address, &[], &[]);
        assert_eq!((settings.address.to_string(), settings.gateway), ("2001:db8::9/64".into(), Some(ROUTER.into())));
        let routes: Vec<_> =
            settings.routes.iter().map(|(destination, router)| format!("{destination} {router}")).collect();
        assert_eq!(routes, ["fd00::/64 ::", "2001:db8:9::/48 fe80::1"]);
        assert_eq!(
            (settings.nameservers[0].to_string(), settings.search),
            ("2001:db8::53".into(), vec!["lan.test".into()])
        );

        let off_link = parse(&prefix("2001:db8::/64", AUTONOMOUS, 900, 600));
        assert_eq!(off_link.ip_settings(address, &[], &[]).address.prefix_len(), 128);
    }

    #[test]
    fn a_route_or_prefix_that_stands_for_a_default_route_is_left_out() {
        let route = |first: u8, length: u8| vec![24, 2, length, 0, 0, 0, 1, 0, first, 0, 0, 0, 0, 0, 0, 0];
        let on_link = prefix("2000::/3", ON_LINK, 900, 600);
        let heard = parse(&[route(0, 1), route(0x80, 1), route(0x20, 3), route(0xfc, 7), on_link].concat());
        let settings = heard.ip_settings("2001:db8::9".parse().unwrap(), &[], &[]);
        assert_eq!(settings.routes, [("fc00::/7".parse().unwrap(), IpAddr::from(ROUTER))]);
        assert_eq!(settings.address.prefix_len(), 128);
    }

    #[test]
    fn each_destination_has_one_route_and_the_link_comes_before_a_router() {
        let route = [24, 2, 64, 0, 0, 0, 1, 0, 0xfd, 0, 0, 0, 0, 0, 0, 0];
        let options = [&options()[..], &route, &prefix("fd00::/64", ON_LINK, 900, 600)].concat();
        let mut heard = parse(&options);
        heard.merge(Advertisement::parse(&frame("fe80::2".parse().unwrap(), 0, 30, &options)).unwrap());
        let routes = heard.ip_settings("2001:db8::9".parse().unwrap(), &[], &[]).routes;
        let routes: Vec<_> = routes.iter().map(|(destination, router)| format!("{destination} {router}")).collect();
        assert_eq!(routes, ["fd00::/64 ::", "2001:db8:9::/48 fe80::1"]);
    }

    #[test]
    fn only_a_preferred_autonomous_64_gives_an_address_and_a_global_one_comes_first() {
        let unusable = [
            prefix("2001:db8:1::/64", ON_LINK, 900, 600),
            prefix("2001:db8:2::/56", AUTONOMOUS, 900, 600),
            prefix("2001:db8:3::/64", AUTONOMOUS, 900, 0),
            prefix("2001:db8:4::/64", AUTONOMOUS, 600, 900),
            prefix("fe80::/64", AUTONOMOUS, 900, 600),
            prefix("ff02::/64", AUTONOMOUS, 900, 600),
        ];
        assert_eq!(parse(&unusable.concat()).slaac_prefix(), None);
        let both = [prefix("fd00::/64", AUTONOMOUS, 900, 600), options()].concat();
        assert_eq!(parse(&both).slaac_prefix().unwrap().net.to_string(), "2001:db8::/64");
    }

    #[test]
    fn an_advertisement_from_off_the_link_or_with_an_empty_option_is_dropped() {
        assert_eq!(Advertisement::parse(&frame("2001:db8::1".parse().unwrap(), 0, 30, &options())), None);
        assert_eq!(
            Advertisement::parse(&frame(ROUTER, 0, 30, &[options(), vec![99, 0, 0, 0, 0, 0, 0, 0]].concat())),
            None
        );
    }

    #[test]
    fn a_flood_of_prefixes_takes_bounded_room() {
        let mut heard = parse(&options());
        (1..1000).for_each(|index| heard.merge(parse(&prefix(&format!("2001:db8:{index}::/64"), ON_LINK, 9, 9))));
        assert_eq!((heard.prefixes.len(), heard.slaac_prefix().is_some()), (MAX_LISTED, true));
    }
}
