//! Lending one of the node's links to a pod, and taking it back.
//!
//! As upstream does, the link's alias records its name on the node. It travels with the link, and is set by the
//! same request that moves it.

use braid_cni::{Error, Result, Undo, quote};
use braid_netlink::{Link, Namespace, Setting};

use super::addressing::unless_present;
use crate::pod::Pod;

/// Moves `link` into the pod as `name`. `undo` gets what a move loses: the link's state, alias and addresses.
pub(super) fn lend<'a>(pod: &'a Pod, link: &Link, name: &str, undo: &mut Undo<'a>) -> Result<()> {
    let addresses = pod.host.addresses(link)?;
    let before = link.clone();
    undo.push(move || -> Result<()> {
        let link = pod.host.link(&before.name)?;
        pod.host.set(&link, &[Setting::Alias(&before.alias), Setting::Up(before.up)])?;
        let mut global = addresses.iter().filter(|address| address.global);
        global.try_for_each(|address| unless_present(pod.host.add_address(&link, address.net)))
    });
    Ok(pod.host.set(link, &[Setting::Namespace(&pod.namespace), Setting::Name(name), Setting::Alias(&link.name)])?)
}

/// Moves `link` back to the node as `name`, and leaves it down.
pub(super) fn take_back(pod: &Pod, link: &Link, name: &str) -> Result<()> {
    if pod.host.find_link(name)?.is_some() {
        let (lent, name) = (quote(&link.name), quote(name));
        return Err(Error::other(format!(
            "the node has another link named {name}; rename it, so that {lent} can return"
        )));
    }
    let node = Namespace::current()?;
    let homeward = [Setting::Namespace(&node), Setting::Alias("")];
    if link.name == name {
        return Ok(pod.netlink.set(link, &homeward)?);
    }
    // The link must arrive under its final name, or udev and NetworkManager act on the pod's name for it. The pod
    // may use the final name itself, so the link is renamed on the way. If this process dies there, the kernel
    // returns hardware to the node.
    let waypoint = Namespace::create()?;
    let there = waypoint.netlink()?;
    pod.netlink.set(link, &[Setting::Namespace(&waypoint), Setting::Name(name)])?;
    let renamed = there.link(name)?;
    Undo::on_failure(|undo| {
        undo.push(|| there.set(&renamed, &[Setting::Namespace(&pod.namespace), Setting::Name(&link.name)]));
        Ok(there.set(&renamed, &homeward)?)
    })
}
