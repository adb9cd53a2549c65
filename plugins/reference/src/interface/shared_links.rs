//! The links on the node that `macvlan` and `ipvlan` pods share: a parent for `vlanId`, and a child for `nodeAccess`.
//!
//! An attachment names them in its record before it makes or uses them, and the last one to leave deletes them. Both
//! happen under one lock. A record does not show that its links exist: they go with their parent, and ADD makes them again.

use braid_cni::{Call, Failures, Result};
use braid_netconf::master::SharedLinks;
use braid_netlink::{Link, LinkKind, Netlink, NewLink, SHARED_LINK_GROUP};

use super::{node_access, vlan_parent};
use crate::owners::{self, NodeAccess, Owner, OwnerStore};
use crate::pod::Pod;
use crate::sysctl;

pub(super) const OWNERS: OwnerStore = OwnerStore("shared-links");

/// Makes the links that the attachment needs and the node lacks. Returns the parent for the pod's link of this `kind`.
pub(super) fn acquire(pod: &Pod, master: Link, wanted: SharedLinks, kind: &LinkKind) -> Result<Link> {
    if wanted == SharedLinks::default() {
        return Ok(master);
    }
    // An ADD that repeats one whose link was lost may now find another master, or get other addresses.
    del(pod.call)?;
    let mut owner = OWNERS.owner(pod.call)?;
    let _lock = owners::lock(OWNERS.0)?;
    let mut parent = master;
    if let Some(id) = wanted.vlan_id {
        owner.shared_links.push(vlan_parent::name(&parent, id));
        OWNERS.write(&owner)?;
        parent =
            vlan_parent::ensure(&pod.host, parent, id).map_err(|error| error.within(format_args!("vlanId {id}")))?;
    }
    if wanted.node_access {
        let link = node_access::link_name(&parent);
        owner.shared_links.push(link.clone());
        owner.node_access = Some(NodeAccess { parent: parent.name.clone(), link: link.clone(), ..Default::default() });
        OWNERS.write(&owner)?;
        node_access::ensure_link(&pod.host, &link, &parent, kind).map_err(|error| error.within("nodeAccess"))?;
    }
    Ok(parent)
}

/// Creates a shared link. It is down, and is set up last, so one that a killed call left half made is still down.
pub(super) fn create(host: &Netlink, link: NewLink) -> braid_netlink::Result<Link> {
    let link = NewLink { group: Some(SHARED_LINK_GROUP), ..link };
    host.add_link(&link)?;
    host.link(link.name)
}

/// The link of this name, if Braid made it.
pub(super) fn find(host: &Netlink, name: &str) -> Result<Option<Link>> {
    Ok(host.find_link(name)?.filter(|link| link.group == SHARED_LINK_GROUP))
}

/// Keeps a link from putting the node on its network: it takes no address by itself, and answers ARP for no other link's.
pub(super) fn keep_unaddressed(link: &Link) -> Result<()> {
    // Without forwarding it leaves the routers' multicast group. Only under MLDv1 does it keep that to itself.
    for (setting, value) in
        [("addr_gen_mode", "1"), ("accept_ra", "0"), ("force_mld_version", "1"), ("forwarding", "0")]
    {
        sysctl::write_best_effort(&format!("ipv6/conf/{}/{setting}", link.name), value);
    }
    sysctl::write(format!("ipv4/conf/{}/arp_ignore", link.name), "1")
}

pub(super) fn verify(pod: &Pod, link: &Link, wanted: SharedLinks) -> Result<()> {
    if pod.call.member(node_access::RESTORE_KEY) == Some(&true.into()) {
        return node_access::restore(pod, link);
    }
    wanted.vlan_id.map_or(Ok(()), |id| vlan_parent::verify(&pod.host, link, id))?;
    if wanted.node_access { node_access::verify(pod, link).map_err(|error| error.within("nodeAccess")) } else { Ok(()) }
}

/// Goes by the record alone, since the config may have been edited since ADD.
pub(super) fn del(call: &Call) -> Result<()> {
    let owner = OWNERS.owner(call)?;
    if owner.shared_links.is_empty() { Ok(()) } else { release(&owner) }
}

pub(super) fn gc(call: &Call) -> Result<()> {
    let mut failures = Failures::default();
    for owner in OWNERS.stale(call)? {
        failures.note(release(&owner));
    }
    failures.finish()
}

pub(super) fn others(owner: &Owner) -> Result<Vec<Owner>> {
    Ok(OWNERS.all()?.into_iter().filter(|other| !other.is(owner)).collect())
}

fn release(owner: &Owner) -> Result<()> {
    let _lock = owners::lock(OWNERS.0)?;
    let (host, others) = (Netlink::open()?, others(owner)?);
    node_access::remove_routes(&host, owner, &owner.addresses, &others)?;
    let is_unused = |name: &&String| others.iter().all(|other| !other.shared_links.contains(name));
    for name in owner.shared_links.iter().rev().filter(is_unused) {
        find(&host, name)?.map_or(Ok(()), |link| host.delete_link(&link))?;
    }
    OWNERS.remove(owner)
}
