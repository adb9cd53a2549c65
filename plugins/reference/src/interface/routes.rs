//! Turning an IPAM result's routes into ones that the kernel accepts.
//!
//! The kernel takes a route only if an on-link route already leads to its gateway. A result promises no order, and the
//! subnet of a /32 or /128 address leads nowhere.

use std::net::IpAddr;

use braid_cni::{CniResult, IpConfig, Result};
use braid_netconf::config::nonzero;
use braid_netlink::{Link, MAIN_TABLE, Route, Scope};
use ipnet::IpNet;

use super::addressing::ignore_exists;
use crate::pod::Pod;

/// Adds the result's routes. The link already has on-link routes to its addresses' subnets, and to `connected`.
pub(super) fn add(pod: &Pod, link: &Link, result: &CniResult, connected: &[IpNet]) -> Result<()> {
    plan(result, link.index, connected).iter().try_for_each(|route| ignore_exists(pod.netlink.add_route(route)))
}

/// The routes to add, in order.
fn plan(result: &CniResult, link: u32, connected: &[IpNet]) -> Vec<Route> {
    let ips = &result.ips;
    let is_connected = |gateway: &IpAddr| {
        matches!(gateway, IpAddr::V6(gateway) if gateway.is_unicast_link_local())
            || ips.iter().map(|ip| &ip.address).chain(connected).any(|subnet| subnet.contains(gateway))
    };
    let routes = result.routes.iter().map(|route| kernel_route(route, link, ips, is_connected));
    let (mut on_link, indirect): (Vec<_>, Vec<_>) = routes.partition(|route| route.gateway.is_none());

    let used = indirect.iter().filter_map(|route| Some((route.gateway?, route.table)));
    // Even if no route uses these yet: `sbr` and a pod's `default-route` may.
    let of_single_addresses =
        ips.iter().filter(|ip| is_single_address(ip)).filter_map(|ip| Some((ip.gateway?, MAIN_TABLE)));
    for (gateway, table) in used.chain(of_single_addresses) {
        let leads_there =
            |route: &Route| route.destination.contains(&gateway) && [table, MAIN_TABLE].contains(&route.table);
        if !is_connected(&gateway) && !on_link.iter().any(leads_there) && is_neighbour(gateway, ips) {
            on_link.push(Route { scope: Scope::Link, ..Route::new(gateway.into(), link) });
        }
    }
    [on_link, indirect].concat()
}

/// Whether the address is alone in its subnet.
fn is_single_address(ip: &IpConfig) -> bool {
    ip.address.prefix_len() == ip.address.max_prefix_len()
}

/// Whether a gateway outside the subnets is meant to be on the link. Any other is a mistake, which the kernel reports.
fn is_neighbour(gateway: IpAddr, ips: &[IpConfig]) -> bool {
    let mut family = ips.iter().filter(|ip| ip.address.addr().is_ipv4() == gateway.is_ipv4());
    !gateway.is_unspecified() && family.any(|ip| ip.gateway == Some(gateway) || is_single_address(ip))
}

fn kernel_route(
    route: &braid_cni::Route,
    link: u32,
    ips: &[IpConfig],
    is_connected: impl Fn(&IpAddr) -> bool,
) -> Route {
    let scope = route.scope.map_or(Scope::Universe, Scope::from);
    let same_family = |gateway: &IpAddr| gateway.is_ipv4() == route.dst.addr().is_ipv4();
    let inherited = || match scope {
        Scope::Link | Scope::Host => None,
        _ => ips.iter().filter_map(|ip| ip.gateway).find(same_family),
    };
    let is_way_to_itself = |gateway: &IpAddr| route.dst == IpNet::from(*gateway) && !is_connected(gateway);
    let gateway = route.gw.or_else(inherited).filter(|gateway| !gateway.is_unspecified() && !is_way_to_itself(gateway));
    Route {
        gateway,
        table: route.table.filter(|table| *table != 0).unwrap_or(MAIN_TABLE),
        priority: route.priority,
        // IPv4 looks for a gateway only among the routes of link scope.
        scope: if gateway.is_none() && scope == Scope::Universe { Scope::Link } else { scope },
        mtu: nonzero(route.mtu),
        advmss: nonzero(route.advmss),
        ..Route::new(route.dst.trunc(), link)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn gateway_of(route: Value) -> Option<String> {
        let ips: Vec<IpConfig> = serde_json::from_value(json!([
            {"address": "10.0.0.2/24"},
            {"address": "fd00::2/64", "gateway": "fd00::1"},
            {"address": "10.1.0.2/24", "gateway": "10.1.0.1"},
        ]))
        .unwrap();
        kernel_route(&serde_json::from_value(route).unwrap(), 1, &ips, |_| true)
            .gateway
            .map(|gateway| gateway.to_string())
    }

    #[test]
    fn a_route_without_a_gateway_takes_the_first_of_its_family() {
        assert_eq!(gateway_of(json!({"dst": "0.0.0.0/0"})).unwrap(), "10.1.0.1");
        assert_eq!(gateway_of(json!({"dst": "::/0"})).unwrap(), "fd00::1");
        assert_eq!(gateway_of(json!({"dst": "0.0.0.0/0", "gw": "10.0.0.9"})).unwrap(), "10.0.0.9");
    }

    #[test]
    fn link_scope_or_an_all_zero_gateway_means_on_link() {
        assert_eq!(gateway_of(json!({"dst": "10.9.0.0/16", "scope": 253})), None);
        assert_eq!(gateway_of(json!({"dst": "10.9.0.0/16", "gw": "0.0.0.0"})), None);
    }
}
