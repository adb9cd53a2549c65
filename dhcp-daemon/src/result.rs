//! The CNI result of a lease, with its routes in an order that the kernel accepts.

use std::net::{IpAddr, Ipv4Addr};

use braid_cni::{CniResult, Dns, IpConfig, Route};
use braid_netconf::dhcp::Config;

use crate::client::reply::IpSettings;

const LINK_SCOPE: u8 = 253;

pub(crate) fn of_lease(config: &Config, ip_settings: &IpSettings) -> CniResult {
    let routes = ip_settings.routes.iter().map(|&(destination, router)| Route {
        priority: config.priority,
        ..Route::new(destination.into(), Some(router.into()))
    });
    let dns = config.use_dns.then(|| Dns {
        nameservers: ip_settings.nameservers.iter().map(ToString::to_string).collect(),
        domain: ip_settings.domain.clone().unwrap_or_default(),
        search: ip_settings.search.clone(),
        options: Vec::new(),
    });
    adjust_routes(
        config,
        CniResult {
            interfaces: Vec::new(),
            ips: vec![IpConfig {
                interface: None,
                address: ip_settings.address.into(),
                gateway: ip_settings.gateway.map(Into::into),
            }],
            routes: routes.collect(),
            dns: dns.unwrap_or_default(),
        },
    )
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
    }
    let mut ordered: Vec<Route> = Vec::new();
    for route in &result.routes {
        if let Some(router) = router(route) {
            let reaches = |route: &&Route| self::router(route).is_none() && route.dst.contains(&router);
            let in_subnet = result.ips.iter().any(|ip| ip.address.contains(&router));
            if !in_subnet && !ordered.iter().any(|route| reaches(&route)) {
                ordered.push(result.routes.iter().find(reaches).cloned().unwrap_or_else(|| Route {
                    priority: route.priority,
                    scope: Some(LINK_SCOPE),
                    ..Route::new(router.into(), Some(Ipv4Addr::UNSPECIFIED.into()))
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
