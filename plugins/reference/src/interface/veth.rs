//! The veth pair that `bridge` and `ptp` share.

use braid_cni::{Call, CniResult, Error, Mac, Result, quote};
use braid_netlink::{Link, LinkKind, Netlink, NewLink};

use crate::pod::Pod;
use crate::{altname, owners, sysctl};

pub(super) fn random_name() -> String {
    format!("veth{:08x}", fastrand::u32(..))
}

/// A locally administered unicast address.
pub(super) fn random_mac() -> Mac {
    let mut bytes: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(6).collect();
    bytes[0] = bytes[0] & 0xfc | 2;
    bytes.into()
}

/// Creates a pair with one end as `CNI_IFNAME` in the pod, and returns the node's end, which is up.
pub(super) fn create(pod: &Pod, mtu: Option<u32>, mac: Option<Mac>) -> Result<Link> {
    let end = NewLink { name: &pod.call.ifname, mtu, mac, namespace: Some(&pod.namespace), ..NewLink::default() };
    let node_end = create_with(&pod.host, &end)?;
    altname::add(&pod.host, &node_end, &node_end_altname(pod.call));
    Ok(node_end)
}

/// Creates `end` with a peer of a random name on the node, and returns that peer, which is up.
pub(super) fn create_with(host: &Netlink, end: &NewLink) -> Result<Link> {
    let name = random_name();
    // udev replaces a MAC address that the kernel chose, even once the pod has learnt it, but not one that was set.
    let mac = Some(random_mac());
    host.add_veth(&NewLink { name: &name, mac, mtu: end.mtu, tx_queue_len: Some(0), ..NewLink::default() }, end)?;
    // A pod's router advertisements must not reroute the node.
    sysctl::write_best_effort(&format!("ipv6/conf/{name}/accept_ra"), "0");
    let link = host.link(&name)?;
    host.set_up(&link)?;
    Ok(link)
}

/// The node's end of the pod's veth, which the result must list unless it is marked as this attachment's.
pub(crate) fn node_end(pod: &Pod, link: &Link, result: &CniResult) -> Result<Link> {
    let is_listed =
        |peer: &Link| result.interfaces.iter().any(|listed| listed.sandbox.is_empty() && listed.name == peer.name);
    let found = match pod.peer_on_node(link)? {
        Some(peer) if is_listed(&peer) => Some(peer),
        Some(peer) => pod.host.find_link(&node_end_altname(pod.call))?.filter(|marked| marked.index == peer.index),
        None => None,
    };
    found.ok_or_else(|| {
        Error::other(format!("interface {} is not a veth whose peer on the node prevResult lists", quote(&link.name)))
    })
}

/// The pod's end may be out of reach: a namespace whose path is gone lives on while a process is in it, and KubeVirt
/// renames the interface. Deleting the node's end still takes the pod's address off the network before it is released.
pub(super) fn remove_node_end(call: &Call) -> Result<()> {
    let host = Netlink::open()?;
    for name in [Some(node_end_altname(call)), listed_name(call)].into_iter().flatten() {
        if let Some(link) = host.find_link(&name)?.filter(|link| link.kind == LinkKind::Veth && link.parent_is_foreign)
        {
            host.delete_link(&link)?;
        }
    }
    Ok(())
}

/// The alternative name of the node's end.
fn node_end_altname(call: &Call) -> String {
    format!("braid-{}", owners::hash(&format!("{}/{}/{}", call.network, call.container_id, call.ifname), 32))
}

/// The node's end as `prevResult` names it. Only a random name counts, since another kind may have been used again.
fn listed_name(call: &Call) -> Option<String> {
    let interfaces = call.prev_result().ok()??.interfaces;
    let ours = interfaces.iter().position(|listed| listed.name == call.ifname && !listed.sandbox.is_empty())?;
    let listed = interfaces.into_iter().nth(ours.checked_sub(1)?)?;
    let digits = listed.name.strip_prefix("veth")?;
    let is_random = digits.len() == 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_random && listed.sandbox.is_empty()).then_some(listed.name)
}
