//! Applying an IPAM result to the pod's link, and verifying that it is still applied.

use std::time::Duration;

use braid_cni::{CniResult, Error, IpConfig, Result, quote};
use braid_netlink::{Link, LinkKind, Netlink, Route};
use ipnet::IpNet;
use nix::errno::Errno;

use super::routes;
use crate::pod::{Pod, addresses_on};
use crate::{kubevirt, sysctl, wait};

const DAD_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn apply(pod: &Pod, link: &Link, result: &CniResult) -> Result<()> {
    assign(pod, link, &result.ips, &[])?;
    routes::add(pod, link, result, &[])
}

/// Gives the link its addresses and brings it up. `ipv6_settings` are further sysctls of the link, set first.
pub(super) fn assign(pod: &Pod, link: &Link, ips: &[IpConfig], ipv6_settings: &[(&str, &str)]) -> Result<()> {
    let addresses: Vec<_> = ips.iter().map(|ip| ip.address).collect();
    if !addresses.is_empty() {
        let ipv6 = addresses.iter().any(|address| address.addr().is_ipv6());
        // The guest that a migration's target waits for has these addresses, and may announce them at any time.
        let no_detection: &[_] = if kubevirt::must_be_silent(pod.call)? { &[("accept_dad", "0")] } else { &[] };
        pod.inside(|| prepare(&link.name, ipv6, &[ipv6_settings, no_detection].concat()))?;
    }
    for address in &addresses {
        pod.netlink.add_address(link, *address)?;
    }
    pod.netlink.set_up(link)?;
    wait_for_dad(&pod.netlink, link, &addresses)
}

/// The `dhcp` plugin does this itself, but a repair makes the link again without calling it.
pub(super) fn prepare_for_dhcp(pod: &Pod, link: &Link) -> Result<()> {
    match braid_netconf::dhcp::ipv6_link_settings(&pod.call.config) {
        [] => Ok(()),
        settings => pod.inside(|| prepare(&link.name, false, settings)),
    }
}

fn prepare(name: &str, ipv6: bool, ipv6_settings: &[(&str, &str)]) -> Result<()> {
    for (setting, value) in ipv6_settings {
        sysctl::write_best_effort(&format!("ipv6/conf/{name}/{setting}"), value);
    }
    if ipv6 {
        sysctl::ensure("ipv6/conf/lo/disable_ipv6", "0")?;
        sysctl::ensure(format!("ipv6/conf/{name}/disable_ipv6"), "0")?;
        sysctl::write(format!("ipv6/conf/{name}/keep_addr_on_down"), "1")?;
    }
    Ok(())
}

/// Waits for duplicate address detection. Until it ends, a program cannot bind to an IPv6 address.
pub(crate) fn wait_for_dad(netlink: &Netlink, link: &Link, addresses: &[IpNet]) -> Result<()> {
    // A tap has no carrier, and so no detection, until a program in the pod opens it.
    if link.kind == LinkKind::Tun || addresses.iter().all(|address| address.addr().is_ipv4()) {
        return Ok(());
    }
    let finished = wait::until(DAD_TIMEOUT, || {
        let mut held = netlink.addresses(link)?;
        held.retain(|held| addresses.contains(&held.net));
        match held.iter().find(|held| held.duplicate) {
            Some(taken) => Err(Error::other(format!(
                "address {} is already in use on the network of {}; exclude it from the range",
                taken.net.addr(),
                quote(&link.name)
            ))),
            None => Ok(held.iter().all(|held| !held.tentative)),
        }
    })?;
    if !finished && netlink.link(&link.name)?.operational {
        let message = format!("IPv6 duplicate address detection on {} did not end in time", quote(&link.name));
        return Err(Error::other(message));
    }
    Ok(())
}

/// Treats "already there" as success.
pub(crate) fn ignore_exists(outcome: braid_netlink::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.errno() != Some(Errno::EEXIST) => Err(error.into()),
        _ => Ok(()),
    }
}

pub(super) fn verify_addresses(pod: &Pod, link: &Link, result: &CniResult) -> Result<()> {
    let held = pod.netlink.addresses(link)?;
    match addresses_on(result, &link.name).iter().find(|ip| !held.iter().any(|held| held.net == ip.address)) {
        Some(ip) => Err(Error::other(format!("address {} is missing from {}", ip.address, quote(&link.name)))),
        None => Ok(()),
    }
}

/// Routes count in any table, because `sbr` and `vrf` move them.
pub(super) fn verify_routes(pod: &Pod, link: &Link, result: &CniResult) -> Result<()> {
    let missing = |what: String| Err(Error::other(format!("{what} is missing from {}", quote(&link.name))));
    let routes = pod.netlink.all_routes()?;
    for ip in addresses_on(result, &link.name) {
        let subnet = ip.address.trunc();
        let routed = routes.iter().any(|route| route.link == link.index && route.destination == subnet);
        if !routed && subnet.prefix_len() < subnet.max_prefix_len() {
            return missing(format!("the route to {subnet}"));
        }
    }
    for wanted in &result.routes {
        let gateway = wanted.gw.filter(|gateway| !gateway.is_unspecified() && wanted.dst != IpNet::from(*gateway));
        let matches = |route: &Route| {
            route.destination == wanted.dst.trunc()
                && gateway.map_or(route.link == link.index, |_| route.gateway == gateway)
        };
        if !routes.iter().any(matches) {
            return missing(format!("the route to {}", wanted.dst));
        }
    }
    Ok(())
}
