//! The node as the gateway of a bridge's pods.

use std::net::IpAddr;

use braid_cni::{CniResult, Error, Mac, Result, Route, Undo, quote};
use braid_netconf::bridge::Bridge;
use braid_netlink::{Link, Netlink, NewLink, PortVlan, Setting};
use ipnet::{IpAdd, IpNet};

use crate::interface::addressing::ignore_exists;
use crate::interface::veth;
use crate::pod::host_interface;
use crate::sysctl;

/// Fills in missing gateways and, with `default_routes`, missing default routes.
pub(super) fn fill_in(result: &mut CniResult, default_routes: bool) {
    for ip in &mut result.ips {
        let (first, everything) = match ip.address {
            IpNet::V4(net) => (IpAddr::from(net.network().saturating_add(1)), IpNet::V4(Default::default())),
            IpNet::V6(net) => (IpAddr::from(net.network().saturating_add(1)), IpNet::V6(Default::default())),
        };
        let gateway = *ip.gateway.get_or_insert(first);
        if default_routes && !result.routes.iter().any(|route| route.dst == everything && route.gw.is_some()) {
            result.routes.push(Route::new(everything, Some(gateway)));
        }
    }
}

/// Puts the result's gateways on the bridge, or on the link that stands for it in the VLAN, and returns that link.
///
/// `earlier_mac` is the bridge's address from before the pod's port joined it.
pub(super) fn assign(
    config: &Bridge,
    host: &Netlink,
    earlier_mac: Option<Mac>,
    result: &mut CniResult,
) -> Result<Link> {
    let mut gateways = Vec::new();
    for ip in &result.ips {
        let gateway = ip.gateway.filter(|gateway| gateway.is_ipv4() == ip.address.addr().is_ipv4());
        let gateway = gateway.and_then(|gateway| IpNet::new(gateway, ip.address.prefix_len()).ok());
        gateways
            .push(gateway.ok_or_else(|| Error::config(format!("the gateway of {} is of another family", ip.address)))?);
    }
    let _lock = super::lock(config.name())?;
    let bridge = host.link(config.name())?;
    let (link, mac) = match config.vlan_gateway() {
        Some(name) => {
            let link = vlan_link(config, host, &bridge, &name)?;
            result.interfaces.push(host_interface(&link));
            (link, None)
        }
        None => (bridge, earlier_mac),
    };
    let held: Vec<_> = host.addresses(&link)?.into_iter().map(|address| address.net).collect();
    let missing: Vec<_> = gateways.iter().filter(|gateway| !held.contains(gateway)).collect();
    for address in held.iter().filter(|address| !gateways.contains(address)) {
        if let Some(gateway) = missing.iter().find(|gateway| conflict(address, gateway)) {
            if !config.force_address {
                let name = quote(&link.name);
                let message =
                    format!("{name} has address {address}, not gateway {gateway}; forceAddress would replace it");
                return Err(Error::config(message));
            }
            host.delete_address(&link, *address)?;
        }
    }
    for gateway in &missing {
        ignore_exists(host.add_address(&link, **gateway))?;
    }
    if !missing.is_empty() {
        // A bridge takes the lowest address among its ports unless it is given one, and pods would lose their
        // gateway as neighbours come and go. One that has lost all its ports has zeros.
        let mac = mac.filter(|mac| mac.as_bytes().iter().any(|byte| *byte != 0));
        host.set(&link, &[Setting::Mac(mac.as_ref().unwrap_or(&link.mac))])?;
    }
    gateways.iter().try_for_each(|gateway| sysctl::enable_forwarding(gateway.addr().is_ipv6()))?;
    Ok(link)
}

/// A gateway link has one IPv4 subnet, but any number of IPv6 subnets that do not overlap.
fn conflict(held: &IpNet, gateway: &IpNet) -> bool {
    match (held, gateway) {
        (IpNet::V4(_), IpNet::V4(_)) => true,
        _ => held.contains(&gateway.addr()) || gateway.contains(&held.addr()),
    }
}

fn vlan_link(config: &Bridge, host: &Netlink, bridge: &Link, name: &str) -> Result<Link> {
    // The link is set up last, so one that is down may be half made, and is finished here.
    let link = match host.find_link(name)? {
        Some(link) if link.up => return Ok(link),
        Some(link) => link,
        None => {
            veth::create_with(host, &NewLink { name, mtu: Some(bridge.mtu), ..NewLink::default() })?;
            host.link(name)?
        }
    };
    let peer = link.parent.filter(|_| link.kind.name() == "veth" && !link.parent_is_foreign);
    Undo::on_failure(|undo| {
        if let Some(port) = peer.map(|index| host.link_by_index(index)).transpose()?.flatten() {
            undo.push(|| host.delete_link(&link));
            super::join(config, host, bridge, &port, &[PortVlan::Native(config.vlan)])?;
            host.set_up(&port)?;
        }
        Ok(host.set_up(&link)?)
    })?;
    Ok(link)
}
