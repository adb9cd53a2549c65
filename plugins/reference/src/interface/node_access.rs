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
use braid_netlink::{Address, IpVlanMode, Link, LinkKind, MAIN_TABLE, Netlink, NewLink, Route, Scope, Setting};
use ipnet::IpNet;
use sha2::{Digest, Sha512};

use super::addressing::{ignore_exists, wait_for_dad};
use super::shared_links::{self, OWNERS};
use crate::owners::{self, NodeAccess, Owner, hash};
use crate::pod::Pod;
use crate::sysctl;

/// Set by Multus's daemon in a CHECK's config, to have [`restore`] run in place of [`verify`].
pub(super) const RESTORE_KEY: &str = "restoreNodeAccess";

pub(super) fn link_name(parent: &Link) -> String {
    format!("braid-{}", hash(&parent.name, 9))
}

/// Gives the node its child of `parent`. `kind` is the pod's, since all ipvlans of a parent have the last one's mode.
pub(super) fn ensure_link(host: &Netlink, name: &str, parent: &Link, kind: &LinkKind) -> Result<Link> {
    let link = match shared_links::find(host, name)? {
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
            let new = NewLink { name, kind, mac, parent: Some(parent.index), ..NewLink::default() };
            let on_parent = |error| Error::from(error).within(format_args!("on master {}", quote(&parent.name)));
            shared_links::create(host, new).map_err(on_parent)?
        }
    };
    if !link.up {
        shared_links::keep_unaddressed(&link)?;
        // With multicast, it would join the routers' group, and say so, whenever forwarding is turned on for all links.
        host.set(&link, &[Setting::Arp(false), Setting::Multicast(false), Setting::Up(true)])?;
    }
    Ok(link)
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
    let candidates = parent_addresses(&pod.host, &parent)?;
    for ip in ips {
        let chosen = choose_address(pod, link, &candidates, ip.address)?;
        // No route can have a tentative source, and a parent that has just come up has only those.
        if let Some(chosen) = chosen.filter(|chosen| chosen.tentative) {
            wait_for_dad(&pod.host, &parent, &[chosen.net])?;
        }
        owner.addresses.push(ip.address.addr());
        access.node_addresses.push(route_to_node(pod, link, &parent, &node_link, ip.address, chosen)?);
    }
    owner.node_access = Some(access.clone());
    let _lock = owners::lock(OWNERS.0)?;
    OWNERS.write(&owner)?;
    let mut pairs = owner.addresses.iter().zip(access.node_addresses);
    pairs.try_for_each(|(address, source)| route_to_pod(&pod.host, link, &node_link, *address, source))
}

/// Fits a running pod's access to the addresses and MACs that both ends have now. What is still right is not touched.
///
/// The kernel drops a route along with its source address, and a link's neighbour entries along with its last address.
pub(super) fn restore(pod: &Pod, link: &Link) -> Result<()> {
    let _lock = owners::lock(OWNERS.0)?;
    let mut owner = OWNERS.owner(pod.call)?;
    let mut access = recorded(&owner)?.clone();
    let renamed = link.parent.map(|index| pod.host.link_by_index(index)).transpose()?.flatten();
    let parent = pod.host.find_link(&access.parent)?.or(renamed).ok_or_else(|| Error::other("the parent is gone"))?;
    let node_link = ensure_link(&pod.host, &access.link, &parent, &link.kind)?;
    let (held, routes) = (pod.netlink.addresses(link)?, pod.host.routes(MAIN_TABLE)?);
    let mut candidates = parent_addresses(&pod.host, &parent)?;
    candidates.retain(|candidate| !candidate.tentative);

    let (earlier, mut lost) = (access.node_addresses.clone(), Vec::new());
    for (&address, node_address) in owner.addresses.iter().zip(&mut access.node_addresses) {
        let Some(held) = held.iter().find(|held| held.net.addr() == address) else {
            lost.push(address);
            continue;
        };
        let kept = candidates.iter().find(|candidate| candidate.net.addr() == *node_address);
        let chosen = kept.map_or_else(|| choose_address(pod, link, &candidates, held.net), |_| Ok(kept))?;
        *node_address = route_to_node(pod, link, &parent, &node_link, held.net, chosen)?;
        introduce(pod, link, &node_link, address, *node_address)?;
        if !has_route(&routes, &node_link, address, *node_address) {
            route_to_pod(&pod.host, link, &node_link, address, *node_address)?;
        }
    }
    // An address that has left the parent may turn up on another host. The child's own stay, as do their connections.
    let own: Vec<_> = pod.host.addresses(&node_link)?.iter().map(|own| own.net.addr()).collect();
    for gone in earlier.iter().filter(|each| !access.node_addresses.contains(each) && !own.contains(each)) {
        pod.netlink.delete_neighbour(link, *gone)?;
    }
    // So may one whose lease the pod has lost.
    if !lost.is_empty() {
        remove_routes(&pod.host, &owner, &lost, &shared_links::others(&owner)?)?;
    }
    owner.node_access = Some(access);
    OWNERS.write(&owner)
}

fn parent_addresses(host: &Netlink, parent: &Link) -> Result<Vec<Address>> {
    let mut held = host.addresses(parent)?;
    held.retain(|held| held.global && !held.secondary && !held.duplicate);
    Ok(held)
}

/// The parent's address for talking to `ip`. Only one that the pod already routes over `link` will do: taking another
/// away from the primary network would send the replies to the kubelet's probes the wrong way.
fn choose_address<'a>(pod: &Pod, link: &Link, candidates: &'a [Address], ip: IpNet) -> Result<Option<&'a Address>> {
    let mut candidates: Vec<_> =
        candidates.iter().filter(|each| each.net.addr().is_ipv4() == ip.addr().is_ipv4()).collect();
    // A single address may be a load balancer's, which moves between nodes.
    candidates.sort_by_key(|each| (!ip.contains(&each.net.addr()), each.net.prefix_len() == each.net.max_prefix_len()));
    for candidate in candidates {
        let address = candidate.net.addr();
        // The last is a route from an earlier choice, which `sbr` or `vrf` has moved out of the main table.
        if ip.contains(&address)
            || pod.netlink.route_to(address)?.is_some_and(|route| route.link == link.index)
            || !tables_with_route(pod, link, address.into())?.is_empty()
        {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}

/// Gives the pod its way to the node, and returns the node's address: the `chosen` one, or else one of the child's own.
fn route_to_node(
    pod: &Pod,
    link: &Link,
    parent: &Link,
    node_link: &Link,
    ip: IpNet,
    chosen: Option<&Address>,
) -> Result<IpAddr> {
    if ip.addr().is_ipv6() {
        sysctl::ensure(format!("ipv6/conf/{}/disable_ipv6", node_link.name), "0")?;
    }
    let address = match chosen.map(|chosen| chosen.net.addr()) {
        Some(address) => check_reverse_path(link, parent, address).map(|()| address)?,
        None => add_own_address(&pod.host, node_link, ip.addr())?,
    };
    if !ip.contains(&address) {
        // In a running pod, `sbr`, `vrf` or `keepClusterRoutes` may have moved or copied the link's routes.
        let tables = Some(tables_with_route(pod, link, ip.trunc())?).filter(|tables| !tables.is_empty());
        for table in tables.unwrap_or_else(|| vec![MAIN_TABLE]) {
            ignore_exists(pod.netlink.add_route(&Route { table, ..host_route(address, link) }))?;
        }
    }
    Ok(address)
}

fn tables_with_route(pod: &Pod, link: &Link, destination: IpNet) -> Result<Vec<u32>> {
    let routes = pod.netlink.all_routes()?.into_iter();
    Ok(routes.filter(|route| (route.link, route.destination) == (link.index, destination)).map(|r| r.table).collect())
}

fn route_to_pod(host: &Netlink, link: &Link, node_link: &Link, address: IpAddr, source: IpAddr) -> Result<()> {
    // A lost pod's route to the address may have another source or MTU.
    let route = host_route(address, node_link);
    host.delete_route(&route)?;
    let mtu = Some(link.mtu).filter(|mtu| *mtu < node_link.mtu);
    Ok(host.add_route(&Route { source: Some(source), mtu, ..route })?)
}

fn has_route(routes: &[Route], node_link: &Link, address: IpAddr, source: IpAddr) -> bool {
    let wanted = (address.into(), node_link.index, Some(source));
    routes.iter().any(|route| (route.destination, route.link, route.source) == wanted)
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
fn add_own_address(host: &Netlink, node_link: &Link, family: IpAddr) -> Result<IpAddr> {
    let [a, b, c, d, ..] = digest(node_link);
    let address = match family {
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
    let mut pairs = owner.addresses.iter().zip(&access.node_addresses);
    pairs.try_for_each(|(address, node_address)| introduce(pod, &link, &node_link, *address, *node_address))
}

fn introduce(pod: &Pod, link: &Link, node_link: &Link, address: IpAddr, node_address: IpAddr) -> Result<()> {
    pod.host.set_neighbour(node_link, address, &link.mac)?;
    Ok(pod.netlink.set_neighbour(link, node_address, &node_link.mac)?)
}

pub(super) fn verify(pod: &Pod, link: &Link) -> Result<()> {
    let owner = OWNERS.owner(pod.call)?;
    let access = recorded(&owner)?;
    let (node_link, routes) = (pod.host.link(&access.link)?, pod.host.routes(MAIN_TABLE)?);
    let missing = |what: String| Err(Error::other(format!("{what} is missing or wrong; recreate the pod")));
    for (&address, &node_address) in owner.addresses.iter().zip(&access.node_addresses) {
        if !has_route(&routes, &node_link, address, node_address) {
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
pub(super) fn remove_routes(host: &Netlink, owner: &Owner, addresses: &[IpAddr], others: &[Owner]) -> Result<()> {
    let Some(access) = &owner.node_access else { return Ok(()) };
    let Some(node_link) = shared_links::find(host, &access.link)? else { return Ok(()) };
    for address in addresses {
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
