//! `nodeAccess`: the node and its own `macvlan` or `ipvlan` pods reach each other.
//!
//! A parent cannot reach its children, but children reach each other. So the node gets a child of its own, and a host
//! route over it to each pod. That child must not speak ARP or neighbour discovery: its requests and answers would give
//! the LAN a second MAC address for the node. Both ends have permanent neighbour entries instead.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use braid_cni::{Error, IpConfig, Mac, Result, quote};
use braid_netconf::master::SharedLinks;
use braid_netlink::{IpVlanMode, Link, LinkKind, MAIN_TABLE, Netlink, NewLink, Route, Scope, Setting};
use sha2::{Digest, Sha512};

use super::addressing::{ignore_exists, wait_for_dad};
use super::shared_links::{self, OWNERS};
use crate::owners::{self, NodeAccess, Owner, hash};
use crate::pod::Pod;
use crate::sysctl;

pub(super) fn link_name(parent: &Link) -> String {
    format!("braid-{}", hash(&parent.name, 9))
}

/// Gives the node its child of `parent`. `kind` is the pod's, since all ipvlans of a parent have the last one's mode.
pub(super) fn ensure_link(host: &Netlink, parent: &Link, kind: &LinkKind) -> Result<()> {
    let name = link_name(parent);
    let link = match shared_links::find(host, &name)? {
        Some(link) => link,
        None => {
            let (kind, mac) = match *kind {
                // udev replaces a MAC address that the kernel chose, and the pods' entries would then be wrong.
                LinkKind::Macvlan { mode, .. } => {
                    let [a, b, c, d, e, ..] = digest(parent);
                    (LinkKind::Macvlan { mode, broadcast_queue_len: None }, Some(Mac::from(vec![2, a, b, c, d, e])))
                }
                _ => (kind.clone(), None),
            };
            let new = NewLink { name: &name, kind, mac, parent: Some(parent.index), ..NewLink::default() };
            let on_parent = |error| Error::from(error).within(format_args!("on master {}", quote(&parent.name)));
            shared_links::create(host, new).map_err(on_parent)?
        }
    };
    if !link.up {
        shared_links::keep_unaddressed(&link)?;
        // With multicast, it would join the routers' group, and say so, whenever forwarding is turned on for all links.
        host.set(&link, &[Setting::Arp(false), Setting::Multicast(false), Setting::Up(true)])?;
    }
    Ok(())
}

/// Adds the routes in both directions. [`set_neighbours`] follows, as part of announcing the pod's addresses.
pub(super) fn add_routes(pod: &Pod, link: &Link, ips: &[IpConfig]) -> Result<()> {
    if ips.is_empty() {
        return Err(SharedLinks::no_address());
    }
    route_both_ways(pod, link, ips).map_err(|error| error.within("nodeAccess"))
}

fn route_both_ways(pod: &Pod, link: &Link, ips: &[IpConfig]) -> Result<()> {
    let mut owner = OWNERS.owner(pod.call)?;
    let mut access = recorded(&owner)?.clone();
    let (parent, node_link) = (pod.host.link(&access.parent)?, pod.host.link(&access.link)?);
    for ip in ips {
        if ip.address.addr().is_ipv6() {
            sysctl::ensure(format!("ipv6/conf/{}/disable_ipv6", node_link.name), "0")?;
        }
        let node_address = match parent_address(pod, link, &parent, ip)? {
            Some(address) => check_reverse_path(link, &parent, address).map(|()| address)?,
            None => add_own_address(&pod.host, &node_link, ip)?,
        };
        if !ip.address.contains(&node_address) {
            ignore_exists(pod.netlink.add_route(&host_route(node_address, link)))?;
        }
        owner.addresses.push(ip.address.addr());
        access.node_addresses.push(node_address);
    }
    owner.node_access = Some(access.clone());
    let _lock = owners::lock(OWNERS.0)?;
    OWNERS.write(&owner)?;
    for (address, source) in owner.addresses.iter().zip(access.node_addresses) {
        // A lost pod's route to the address may have another source or MTU.
        let route = host_route(*address, &node_link);
        pod.host.delete_route(&route)?;
        let mtu = Some(link.mtu).filter(|mtu| *mtu < node_link.mtu);
        pod.host.add_route(&Route { source: Some(source), mtu, ..route })?;
    }
    Ok(())
}

/// The parent's address for talking to `ip`. Only one that the pod already routes over `link` will do: taking another
/// away from the primary network would send the replies to the kubelet's probes the wrong way.
fn parent_address(pod: &Pod, link: &Link, parent: &Link, ip: &IpConfig) -> Result<Option<IpAddr>> {
    let mut held = pod.host.addresses(parent)?;
    held.retain(|held| {
        held.global && !held.secondary && !held.duplicate && held.net.addr().is_ipv4() == ip.address.addr().is_ipv4()
    });
    // A single address may be a load balancer's, which moves between nodes.
    held.sort_by_key(|held| {
        (!ip.address.contains(&held.net.addr()), held.net.prefix_len() == held.net.max_prefix_len())
    });
    for held in held {
        let address = held.net.addr();
        if ip.address.contains(&address) || pod.netlink.route_to(address)?.is_some_and(|route| route.link == link.index)
        {
            // No route can have a tentative source, and a parent that has just come up has only those.
            if held.tentative {
                wait_for_dad(&pod.host, parent, &[held.net])?;
            }
            return Ok(Some(address));
        }
    }
    Ok(None)
}

/// An l2 ipvlan hands a packet for the parent's address to the parent, while the route back is over the node's child.
fn check_reverse_path(link: &Link, parent: &Link, address: IpAddr) -> Result<()> {
    if address.is_ipv6() || link.kind != (LinkKind::Ipvlan { mode: IpVlanMode::L2 }) {
        return Ok(());
    }
    let filter = |name: &OsStr| sysctl::read(Path::new("ipv4/conf").join(name).join("rp_filter"));
    if filter("all".as_ref())?.max(filter(&parent.raw_name)?) != "1" {
        return Ok(());
    }
    Err(Error::other(format!(
        "the strict rp_filter of master {} would drop an ipvlan's packets to the node; set net.ipv4.conf.{}.rp_filter to 2",
        quote(&parent.name),
        parent.name.replace('.', "/")
    )))
}

/// Gives the node's child a link-local address. Only this node's pods ever see it, so it needs no allocation.
fn add_own_address(host: &Netlink, node_link: &Link, ip: &IpConfig) -> Result<IpAddr> {
    let [a, b, c, d, ..] = digest(node_link);
    let address = match ip.address.addr() {
        // 169.254.64.0/18 is clear of cloud metadata services, node-local DNS, and Calico's gateway.
        IpAddr::V4(_) => Ipv4Addr::new(169, 254, 64 + a % 64, 1 + b % 254).into(),
        IpAddr::V6(_) => Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d]).into(),
    };
    ignore_exists(host.add_link_local_address(node_link, address)).map(|()| address)
}

/// Tells the node and the pod each other's MAC address, if the attachment has `nodeAccess`.
///
/// Whatever changes the pod's MAC address, announces it, or takes its link down must call this afterwards.
pub(crate) fn set_neighbours(pod: &Pod) -> Result<()> {
    let owner = OWNERS.owner(pod.call)?;
    let Some(access) = &owner.node_access else { return Ok(()) };
    let (link, node_link) = (pod.link()?, pod.host.link(&access.link)?);
    for (address, node_address) in owner.addresses.iter().zip(&access.node_addresses) {
        pod.host.set_neighbour(&node_link, *address, &link.mac)?;
        pod.netlink.set_neighbour(&link, *node_address, &node_link.mac)?;
    }
    Ok(())
}

pub(super) fn verify(pod: &Pod, link: &Link) -> Result<()> {
    let owner = OWNERS.owner(pod.call)?;
    let access = recorded(&owner)?;
    let (node_link, routes) = (pod.host.link(&access.link)?, pod.host.routes(MAIN_TABLE)?);
    let missing = |what: String| Err(Error::other(format!("{what} is missing or wrong; recreate the pod")));
    for (&address, &node_address) in owner.addresses.iter().zip(&access.node_addresses) {
        let wanted = (address.into(), node_link.index, Some(node_address));
        if !routes.iter().any(|route| (route.destination, route.link, route.source) == wanted) {
            return missing(format!("the node's route to {address}"));
        }
        if pod.host.permanent_neighbour(&node_link, address)?.as_ref() != Some(&link.mac) {
            return missing(format!("the node's neighbour entry for {address}"));
        }
        if pod.netlink.permanent_neighbour(link, node_address)?.as_ref() != Some(&node_link.mac) {
            return missing(format!("the pod's neighbour entry for {node_address}"));
        }
    }
    Ok(())
}

/// A route names only an address, so it stays if that has since been issued to one of the `others`.
pub(super) fn remove_routes(host: &Netlink, owner: &Owner, others: &[Owner]) -> Result<()> {
    let Some(access) = &owner.node_access else { return Ok(()) };
    let Some(node_link) = shared_links::find(host, &access.link)? else { return Ok(()) };
    for address in &owner.addresses {
        if !others.iter().any(|other| other.shared_links.contains(&access.link) && other.addresses.contains(address)) {
            host.delete_route(&host_route(*address, &node_link))?;
            host.delete_neighbour(&node_link, *address)?;
        }
    }
    Ok(())
}

fn recorded(owner: &Owner) -> Result<&NodeAccess> {
    owner
        .node_access
        .as_ref()
        .ok_or_else(|| Error::other("the node has no record of it for this pod; recreate the pod"))
}

fn host_route(address: IpAddr, link: &Link) -> Route {
    Route { scope: Scope::Link, ..Route::new(address.into(), link.index) }
}

/// Bytes that differ between links and between nodes, and are the same after a reboot.
fn digest(link: &Link) -> [u8; 64] {
    Sha512::new().chain_update(&link.name).chain_update(link.mac.as_bytes()).finalize().into()
}
