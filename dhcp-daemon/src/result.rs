//! The CNI result of a lease, with its routes in an order that the kernel accepts.

use std::net::{IpAddr, Ipv4Addr};

use braid_cni::{CniResult, Dns, IpConfig, Route};
use braid_netconf::dhcp::Config;

use crate::lease::IpSettings;

const LINK_SCOPE: u8 = 253;

pub(crate) fn of_leases(config: &Config, leases: &[IpSettings]) -> CniResult {
    let mut result = CniResult::default();
    for lease in leases {
        result.ips.push(IpConfig { interface: None, address: lease.address, gateway: lease.gateway });
        let route = |destination, router, priority| Route { priority, ..Route::new(destination, Some(router)) };
        result
            .routes
            .extend(lease.routes.iter().map(|&(destination, router)| route(destination, router, config.priority)));
        // A router that is no default router is left alone, and so is a route that would need one.
        let configured = config.routes.iter().filter(|_| lease.address.addr().is_ipv6()).filter_map(|wanted| {
            let priority = if wanted.priority == 0 { config.priority } else { wanted.priority };
            Some(route(wanted.dst, wanted.gw.or(lease.gateway)?, priority))
        });
        result.routes.extend(configured);
        if config.use_dns {
            let Dns { nameservers, domain, search, .. } = &mut result.dns;
            nameservers.extend(lease.nameservers.iter().map(ToString::to_string));
            lease.domain.iter().for_each(|name| domain.clone_from(name));
            search.retain(|name| !lease.search.contains(name));
            search.extend(lease.search.iter().cloned());
        }
    }
    adjust_routes(config, result)
}

/// Both the daemon and the plugin do this, since either may be upstream's.
pub(crate) fn adjust_routes(config: &Config, mut result: CniResult) -> CniResult {
    if config.suppress_gateway {
        result.ips.iter_mut().for_each(|ip| ip.gateway = None);
        result.routes.retain(|route| route.dst.prefix_len() != 0);
    }
    reach_routers_first(&mut result);
    result
}

/// Interface plugins add routes one by one, and the kernel refuses a route until its router is known to be on the link.
/// So the on-link route to a router comes first. A router that has none, as with a /32 lease, gets a host route: DHCP
/// names only routers that are on the client's link.
fn reach_routers_first(result: &mut CniResult) {
    // Only a route of this scope shows that a router is on the link, and upstream's older daemons give none.
    for route in result.routes.iter_mut().filter(|route| route.gw.is_some_and(|router| router.is_unspecified())) {
        route.scope = Some(LINK_SCOPE);
        // The kernel refuses `::` as a router, and upstream's interface plugins pass it on.
        route.gw.take_if(|router| router.is_ipv6());
    }
    let mut ordered: Vec<Route> = Vec::new();
    for route in &result.routes {
        if let Some(router) = router(route) {
            let reaches = |route: &&Route| self::router(route).is_none() && route.dst.contains(&router);
            let is_link_local = matches!(router, IpAddr::V6(router) if router.is_unicast_link_local());
            let in_subnet = is_link_local || result.ips.iter().any(|ip| ip.address.contains(&router));
            let on_link = router.is_ipv4().then_some(IpAddr::from(Ipv4Addr::UNSPECIFIED));
            if !in_subnet && !ordered.iter().any(|route| reaches(&route)) {
                ordered.push(result.routes.iter().find(reaches).cloned().unwrap_or_else(|| Route {
                    priority: route.priority,
                    scope: Some(LINK_SCOPE),
                    ..Route::new(router.into(), on_link)
                }));
            }
        }
        if !ordered.contains(route) {
            ordered.push(route.clone());
        }
    }
    result.routes = ordered;
}

fn router(route: &Route) -> Option<IpAddr> {
    route.gw.filter(|router| !router.is_unspecified())
}
