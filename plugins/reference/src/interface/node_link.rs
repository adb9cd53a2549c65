//! Moving one of the node's links into a pod, and back.
//!
//! As upstream does, the link's alias records its name on the node. It travels with the link, and is set by the
//! same request that moves it.

use braid_cni::{Error, Failures, Result, Undo, quote};
use braid_netlink::{Link, Namespace, Route, Setting};
use nix::libc::RTPROT_KERNEL;

use super::addressing::ignore_exists;
use crate::pod::Pod;

/// Marks a route that came from a router advertisement.
const RTPROT_RA: u8 = 9;

/// Moves `link` into the pod as `name`. `undo` gets what a move loses: the link's state, alias, addresses and routes.
pub(super) fn move_to_pod<'a>(pod: &'a Pod, link: &Link, name: &str, undo: &mut Undo<'a>) -> Result<()> {
    if link.raw_name.to_str().is_none() {
        let name = quote(&link.name);
        return Err(Error::config(format!("the name of link {name} is not UTF-8, so it could not return; rename it")));
    }
    let addresses = pod.host.addresses(link)?;
    // Only the undoing needs the routes, so tables that will not hold still do not keep the pod from starting.
    let mut routes = if link.up { pod.host.all_routes().unwrap_or_default() } else { Vec::new() };
    // The kernel makes and learns its own routes again. A gateway must be reachable before a route can use it.
    routes.retain(|route| route.link == link.index && ![RTPROT_KERNEL, RTPROT_RA].contains(&route.protocol));
    routes.sort_by_key(|route| route.gateway.is_some());
    let before = link.clone();
    undo.push(move || -> Result<()> {
        let link = pod.host.link(&before.name)?;
        pod.host.set(&link, &[Setting::Alias(&before.alias), Setting::Up(before.up)])?;
        let mut global = addresses.iter().filter(|address| address.global);
        global.try_for_each(|address| ignore_exists(pod.host.add_address(&link, address.net)))?;
        // The link has a new index if the pod was using its old one.
        let mut failures = Failures::default();
        for route in routes {
            failures.note(ignore_exists(pod.host.add_route(&Route { link: link.index, ..route })));
        }
        failures.finish()
    });
    Ok(pod.host.set(link, &[Setting::Namespace(&pod.namespace), Setting::Name(name), Setting::Alias(&link.name)])?)
}

/// Moves `link` back to the node as `name`, and leaves it down.
pub(super) fn move_to_node(pod: &Pod, link: &Link, name: &str) -> Result<()> {
    if pod.host.find_link(name)?.is_some() {
        let (in_pod, name) = (quote(&link.name), quote(name));
        return Err(Error::other(format!(
            "the node has another link named {name}; rename it, so that {in_pod} can return"
        )));
    }
    let node = Namespace::current()?;
    let to_node = [Setting::Namespace(&node), Setting::Alias("")];
    if link.name == name {
        return Ok(pod.netlink.set(link, &to_node)?);
    }
    // The link must arrive under its final name, or udev and NetworkManager act on the pod's name for it. The pod
    // may use the final name itself, so the link is renamed on the way. If this process dies there, the kernel
    // returns hardware to the node.
    let temporary = Namespace::create()?;
    let in_temporary = temporary.netlink()?;
    pod.netlink.set(link, &[Setting::Namespace(&temporary), Setting::Name(name)])?;
    let renamed = in_temporary.link(name)?;
    Undo::on_failure(|undo| {
        undo.push(|| in_temporary.set(&renamed, &[Setting::Namespace(&pod.namespace), Setting::Name(&link.name)]));
        Ok(in_temporary.set(&renamed, &to_node)?)
    })
}
