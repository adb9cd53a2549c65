//! Looking at an address inside a sandbox, and taking it away.

use std::net::IpAddr;

use braid_host::root::HostRoot;
use braid_host::sandbox::SandboxIdentity;
use braid_netconf::ipam_claim::bridge_binding_links;
use braid_netlink::{Address, Error, Namespace, Netlink, Result};

fn find(host: &HostRoot, sandbox: &SandboxIdentity, address: IpAddr) -> Result<(Netlink, Vec<Address>)> {
    let namespace = Namespace::of_sandbox(sandbox, host);
    let netlink = namespace.ok_or_else(|| Error::NoSuchNamespace(sandbox.netns().to_owned()))?.netlink()?;
    let mut found = netlink.all_addresses()?;
    found.retain(|each| each.net.addr() == address);
    Ok((netlink, found))
}

/// Whether a link of the sandbox has the address. Not so if it was handed on to a virtual machine or a driver.
pub(super) fn has(host: &HostRoot, sandbox: &SandboxIdentity, address: IpAddr) -> Result<bool> {
    Ok(!find(host, sandbox, address)?.1.is_empty())
}

/// Sets the interface down and removes the address, and says whether the interface had it. Another interface with the
/// same address may be on another network, and one that lacks it may have been plugged in since, so both are spared.
pub(super) fn take_down(host: &HostRoot, sandbox: &SandboxIdentity, ifname: &str, address: IpAddr) -> Result<bool> {
    let (netlink, found) = find(host, sandbox, address)?;
    let Some(link) = netlink.find_link(ifname)? else {
        return Ok(false);
    };
    let Some(held) = found.iter().find(|each| each.link == link.index) else {
        return Ok(false);
    };
    // A KubeVirt guest sends through the port, whatever becomes of the link that shows its address.
    let (port, bridge) = bridge_binding_links(ifname);
    if let (Some(port), Some(_)) = (netlink.find_link(&port)?, netlink.find_link(&bridge)?) {
        netlink.set_down(&port)?;
    }
    netlink.set_down(&link)?;
    netlink.delete_address(&link, held.net)?;
    Ok(true)
}
