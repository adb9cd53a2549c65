//! The veth pair that `bridge` and `ptp` share.

use braid_cni::{Call, CniResult, Error, Mac, Result, quote};
use braid_netlink::{Link, LinkKind, Netlink, NewLink};

use crate::pod::Pod;
use crate::sysctl;

pub(super) fn random_name() -> String {
    format!("veth{:08x}", fastrand::u32(..))
}

/// Creates a pair with one end as `CNI_IFNAME` in the pod, and returns the node's end, which is up.
pub(super) fn create(pod: &Pod, mtu: Option<u32>, mac: Option<Mac>) -> Result<Link> {
    let end = NewLink { name: &pod.call.ifname, mtu, mac, namespace: Some(&pod.namespace), ..NewLink::default() };
    create_with(&pod.host, &end)
}

/// Creates `end` with a peer of a random name on the node, and returns that peer, which is up.
pub(super) fn create_with(host: &Netlink, end: &NewLink) -> Result<Link> {
    let name = random_name();
    host.add_veth(&NewLink { name: &name, mtu: end.mtu, tx_queue_len: Some(0), ..NewLink::default() }, end)?;
    // A pod's router advertisements must not reroute the node.
    sysctl::prefer(&format!("ipv6/conf/{name}/accept_ra"), "0");
    let link = host.link(&name)?;
    host.set_up(&link)?;
    Ok(link)
}

/// The node's end of the pod's veth, which the result must list.
pub(crate) fn node_end(pod: &Pod, link: &Link, result: &CniResult) -> Result<Link> {
    let index = link.parent.filter(|_| link.kind == LinkKind::Veth && link.parent_is_foreign);
    let peer = index.map(|index| pod.host.link_by_index(index)).transpose()?.flatten();
    let is_listed =
        |peer: &Link| result.interfaces.iter().any(|listed| listed.sandbox.is_empty() && listed.name == peer.name);
    peer.filter(|peer| peer.parent == Some(link.index) && is_listed(peer)).ok_or_else(|| {
        Error::other(format!("interface {} is not a veth whose peer on the node prevResult lists", quote(&link.name)))
    })
}

/// A namespace whose path is gone lives on while a process is in it. Deleting the node's end still takes the
/// pod's address off the network before it is released.
pub(super) fn remove_by_node_end(call: &Call) -> Result<()> {
    let interfaces = call.prev_result().unwrap_or_default().unwrap_or_default().interfaces;
    let ours = interfaces.iter().position(|listed| listed.name == call.ifname && !listed.sandbox.is_empty());
    let Some(listed) = ours.and_then(|index| interfaces.get(index.checked_sub(1)?)) else { return Ok(()) };
    let host = Netlink::open()?;
    match host.find_link(&listed.name)? {
        Some(link) if link.kind == LinkKind::Veth && link.parent_is_foreign && link.mac.to_string() == listed.mac => {
            Ok(host.delete_link(&link)?)
        }
        _ => Ok(()),
    }
}
