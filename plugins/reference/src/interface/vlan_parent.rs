//! `vlanId` on `macvlan` and `ipvlan`: the parent is a VLAN of the master.

use braid_cni::{Error, Result, quote};
use braid_netlink::{Link, LinkKind, Netlink, NewLink, SHARED_LINK_GROUP, Setting};
use nix::errno::Errno;

use super::shared_links;
use crate::owners::hash;

/// Fits in 15 bytes for any master. It is not `MASTER.ID`, since a network without `vlanId` may name that as its master,
/// and its pods would lose their links when this one is deleted.
pub(super) fn name(master: &Link, id: u16) -> String {
    format!("braid{}.{id}", hash(&master.name, 5))
}

/// The master's link for the VLAN. One that the node's owner made is used as it is, under any name.
pub(super) fn ensure(host: &Netlink, master: Link, id: u16) -> Result<Link> {
    let (name, kind) = (name(&master, id), LinkKind::Vlan { id });
    // Upstream ignores the key, so a config may have both "eth1.7" and 7. It does not mean a second tag.
    if master.kind == kind {
        return Ok(master);
    }
    let is_wanted = |link: &Link| link.kind == kind && link.parent == Some(master.index) && !link.parent_is_foreign;
    let link = match host.find_link(&name)?.filter(is_wanted) {
        Some(link) => link,
        None => {
            let new = NewLink { name: &name, kind: kind.clone(), parent: Some(master.index), ..NewLink::default() };
            match shared_links::create(host, new) {
                Err(error) if error.errno() == Some(Errno::EEXIST) => {
                    host.links()?.into_iter().find(is_wanted).ok_or(error)?
                }
                other => other?,
            }
        }
    };
    if link.group == SHARED_LINK_GROUP && !link.up {
        if !master.up {
            return Err(Error::other(format!("master {} is down; set it up", quote(&master.name))));
        }
        shared_links::keep_unaddressed(&link)?;
        host.set_up(&link)?;
    }
    // The kernel lowers a VLAN's MTU with its master's, and never raises it.
    if link.group == SHARED_LINK_GROUP && link.mtu < master.mtu {
        // A master that needs room for the tag refuses, and the VLAN then has the most that it can.
        let _ = host.set(&link, &[Setting::Mtu(master.mtu)]);
    }
    Ok(link)
}

pub(super) fn verify(host: &Netlink, link: &Link, id: u16) -> Result<()> {
    match link.parent.map(|index| host.link_by_index(index)).transpose()?.flatten() {
        Some(parent) if parent.kind == (LinkKind::Vlan { id }) => Ok(()),
        _ => Err(Error::other(format!("the parent of link {} is not a link for vlanId {id}", quote(&link.name)))),
    }
}
