//! Which routes and rules a pod should have, given those that it has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use braid_netlink::{MAIN_TABLE, Route, Rule};
use ipnet::IpNet;

/// A link's table is this plus its index, which is never 0. `sbr` and `vrf` count theirs up from 100 and from 1.
pub(super) const SAVED_DEFAULTS_TABLE: u32 = 10_000;
/// Behind the rule of VRFs, and ahead of the main table's.
pub(super) const RULE_PRIORITY: u32 = 32_000;
/// Marks the routes that are not copies of a plugin's. No routing daemon has registered the number.
const PROTOCOL: u8 = 177;
/// What the kernel makes of metric 0 in IPv6.
const DEFAULT_IPV6_METRIC: u32 = 1024;
const FAMILIES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Primary,
    /// Its network has the key.
    KeepsClusterRoutes,
    Other,
}

/// An attachment's link in the pod.
#[derive(Debug, Clone)]
pub(crate) struct Interface {
    pub(crate) role: Role,
    pub(crate) link: u32,
    pub(crate) addresses: Vec<IpAddr>,
    /// Those that IPAM named, whether or not a route uses them.
    pub(crate) gateways: Vec<IpAddr>,
    /// The pod's `default-route` for it.
    pub(crate) default_route: Option<Vec<IpAddr>>,
}

fn table_of(link: u32) -> u32 {
    SAVED_DEFAULTS_TABLE.saturating_add(link)
}

pub(super) fn is_in_source_table(route: &Route) -> bool {
    route.table == table_of(route.link)
}

pub(super) fn is_range_route(route: &Route) -> bool {
    route.table == MAIN_TABLE && route.protocol == PROTOCOL
}

pub(super) fn is_own_rule(rule: &Rule) -> bool {
    rule.priority == RULE_PRIORITY && rule.table > SAVED_DEFAULTS_TABLE
}

/// Whether the kernel could take one for a duplicate of the other.
pub(super) fn is_same_path(a: &Route, b: &Route) -> bool {
    (a.table, a.destination, a.link, a.gateway, a.priority) == (b.table, b.destination, b.link, b.gateway, b.priority)
}

/// The interfaces that get a table and rules. One that `sbr` routes by source already is left to it.
pub(super) fn source_routed<'a>(interfaces: &'a [Interface], rules: &[Rule]) -> Vec<&'a Interface> {
    let has_foreign_rule =
        |address: &IpAddr| rules.iter().any(|rule| !is_own_rule(rule) && rule.source == Some((*address).into()));
    interfaces.iter().filter(|each| each.role != Role::Other && !each.addresses.iter().any(has_foreign_rule)).collect()
}

/// Each as its source and its table.
pub(super) fn source_rules(interface: &Interface) -> impl Iterator<Item = (IpNet, u32)> {
    interface.addresses.iter().map(|address| ((*address).into(), table_of(interface.link)))
}

/// The link's routes and a default route for each family, in an order that the kernel accepts.
pub(super) fn source_table(interface: &Interface, routes: &[Route]) -> Vec<Route> {
    let mut copies: Vec<_> = specific_routes(interface, routes).cloned().collect();
    copies.sort_by_key(|route| route.gateway.is_some());
    copies.extend(FAMILIES.iter().filter_map(|family| default_route(interface, *family, routes)));
    copies.into_iter().map(|route| Route { table: table_of(interface.link), ..route }).collect()
}

/// Each is the primary's default route with another destination, so it keeps the MTU that Cilium sets there.
pub(super) fn range_routes(primary: &Interface, ranges: &[IpNet], routes: &[Route]) -> Vec<Route> {
    let is_routed = |range: &IpNet| specific_routes(primary, routes).any(|route| route.destination == *range);
    let route_to = |range: &IpNet| {
        let default = default_route(primary, range.addr(), routes)?;
        Some(Route { destination: *range, table: MAIN_TABLE, protocol: PROTOCOL, ..default })
    };
    ranges.iter().filter(|range| !is_routed(range)).filter_map(route_to).collect()
}

/// The primary's default routes that tie with one of a network that has the key. Left in place, IPv4 would use
/// whichever the plugins put first, and IPv6 would spread connections over both.
pub(super) fn displaced_default_routes(interfaces: &[Interface], routes: &[Route]) -> Vec<Route> {
    let defaults_of = |role| {
        let has_role = move |route: &&Route| interfaces.iter().any(|each| each.role == role && each.link == route.link);
        defaults(routes, MAIN_TABLE).filter(has_role)
    };
    let ties = |route: &&Route| {
        defaults_of(Role::KeepsClusterRoutes)
            .any(|other| (other.destination, other.priority) == (route.destination, route.priority))
    };
    defaults_of(Role::Primary).filter(ties).cloned().collect()
}

/// The saved default routes that the main table should have again. A family that an interface holds by `default-route`
/// gets only that interface's.
pub(super) fn restored_default_routes(interfaces: &[Interface], routes: &[Route]) -> Vec<Route> {
    let mut restored = Vec::new();
    for family in FAMILIES {
        let saved = || defaults(routes, SAVED_DEFAULTS_TABLE).filter(move |route| is_of_family(route, family));
        let is_requested_by = |interface: &Interface, route: &Route| {
            let names = |named: &Vec<IpAddr>| named.is_empty() || route.gateway.is_some_and(|to| named.contains(&to));
            route.link == interface.link && interface.default_route.as_ref().is_some_and(names)
        };
        let current = || defaults(routes, MAIN_TABLE).filter(move |route| is_of_family(route, family));
        let holder = interfaces.iter().rfind(|each| saved().chain(current()).any(|route| is_requested_by(each, route)));
        let allowed = saved().filter(|route| holder.is_none_or(|holder| is_requested_by(holder, route)));
        restored.extend(allowed.map(|route| Route { table: MAIN_TABLE, ..route.clone() }));
    }
    restored.retain(|route| !routes.iter().any(|other| is_same_path(other, route)));
    let displaced = displaced_default_routes(interfaces, &[routes, &restored].concat());
    restored.retain(|route| !displaced.contains(route));
    restored
}

/// The default route that the link has, or had, or could have.
fn default_route(interface: &Interface, family: IpAddr, routes: &[Route]) -> Option<Route> {
    let mut known = defaults(routes, MAIN_TABLE).chain(defaults(routes, SAVED_DEFAULTS_TABLE));
    if let Some(route) = known.find(|route| route.link == interface.link && is_of_family(route, family)) {
        return Some(route.clone());
    }
    let own = || specific_routes(interface, routes).filter(move |route| is_of_family(route, family));
    let on_link = || own().filter(|route| route.gateway.is_none()).map(|route| route.destination);
    // Calico's result names no gateway, but its link has a route to just that one address.
    let is_neighbour = |to: &IpNet| interface.role == Role::Primary && to.prefix_len() == 32 && to.addr().is_ipv4();
    let candidates = interface.gateways.iter().copied().chain(on_link().filter(is_neighbour).map(|to| to.addr()));
    let mut reachable = candidates.filter(|gateway| on_link().any(|subnet| subnet.contains(gateway)));
    let gateway = reachable.find(|gateway| !interface.addresses.contains(gateway))?;
    let priority = if gateway.is_ipv6() { DEFAULT_IPV6_METRIC } else { 0 };
    Some(Route { protocol: PROTOCOL, priority, ..Route::default_via(gateway, interface.link) })
}

/// What the plugins have put in the main table for the link, other than default routes.
fn specific_routes<'a>(interface: &Interface, routes: &'a [Route]) -> impl Iterator<Item = &'a Route> + use<'a> {
    let link = interface.link;
    let on_link = routes.iter().filter(move |route| route.table == MAIN_TABLE && route.link == link);
    on_link.filter(|route| !route.is_default() && !is_range_route(route))
}

fn defaults(routes: &[Route], table: u32) -> impl Iterator<Item = &Route> {
    routes.iter().filter(move |route| route.table == table && route.is_default())
}

pub(super) fn is_of_family(route: &Route, family: IpAddr) -> bool {
    route.destination.addr().is_ipv4() == family.is_ipv4()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(role: Role, link: u32) -> Interface {
        Interface { role, link, addresses: Vec::new(), gateways: Vec::new(), default_route: None }
    }

    fn on_link(destination: &str, link: u32) -> Route {
        Route::new(destination.parse().unwrap(), link)
    }

    fn default_via(gateway: &str, link: u32) -> Route {
        Route::default_via(gateway.parse().unwrap(), link)
    }

    #[test]
    fn a_primary_that_lost_its_default_route_before_the_key_came_still_has_a_gateway() {
        let ranges = ["10.43.0.0/16", "fd00:43::/112"].map(|range| range.parse().unwrap());
        let planned = |primary: &Interface, route| {
            let routes = range_routes(primary, &ranges, &[route, default_via("192.168.1.1", 3)]);
            routes.iter().map(ToString::to_string).collect::<Vec<_>>()
        };
        let calico = interface(Role::Primary, 2);
        assert_eq!(planned(&calico, on_link("169.254.1.1/32", 2)), ["10.43.0.0/16 via 169.254.1.1"]);
        let bridge = Interface { gateways: vec!["10.42.0.1".parse().unwrap()], ..calico };
        assert_eq!(planned(&bridge, on_link("10.42.0.0/24", 2)), ["10.43.0.0/16 via 10.42.0.1"]);
        assert_eq!(planned(&bridge, on_link("10.9.0.0/24", 2)), [""; 0]);
    }

    #[test]
    fn the_primary_keeps_its_default_route_unless_a_network_with_the_key_has_the_same_metric() {
        let displaced = |role, priority| {
            let routes = [default_via("10.42.0.1", 2), Route { priority, ..default_via("192.168.1.1", 3) }];
            displaced_default_routes(&[interface(Role::Primary, 2), interface(role, 3)], &routes)
        };
        assert_eq!(displaced(Role::KeepsClusterRoutes, 0), [default_via("10.42.0.1", 2)]);
        assert_eq!([displaced(Role::KeepsClusterRoutes, 100), displaced(Role::Other, 0)], [[], []]);
    }

    #[test]
    fn an_unplug_gives_the_default_route_back_to_the_last_interface_that_asked_for_it() {
        let saved = [default_via("192.168.1.1", 3), default_via("10.42.0.1", 2), default_via("fd00::1", 2)]
            .map(|route| Route { table: SAVED_DEFAULTS_TABLE, ..route });
        let asked =
            Interface { default_route: Some(vec!["192.168.1.1".parse().unwrap()]), ..interface(Role::Other, 3) };
        assert_eq!(
            restored_default_routes(&[interface(Role::Primary, 2), asked], &saved),
            [default_via("192.168.1.1", 3), default_via("fd00::1", 2)]
        );
    }
}
