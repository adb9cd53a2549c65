//! Finding the parent link that `master` names, and creating a child of it in the pod.

use braid_cni::{Error, Result, quote};
use braid_netconf::master::{Candidate, Master, SharedLinks};
use braid_netlink::{Address, Link, MAIN_TABLE, Netlink, NewLink, Setting};
use ipnet::IpNet;
use nix::errno::Errno;

use super::{shared_links, veth};
use crate::pod::Pod;

/// Creates `child` in the pod, under `CNI_IFNAME`. With `in_pod` the master is sought there too.
pub(super) fn create_child(
    master: &Master,
    pod: &Pod,
    in_pod: bool,
    shared: SharedLinks,
    child: NewLink,
) -> Result<()> {
    let (netlink, place) = if in_pod { (&pod.netlink, "in the pod") } else { (&pod.host, "on this node") };
    let master = resolve(master, netlink, place)?;
    if let Some(mtu) = child.mtu.filter(|mtu| *mtu > master.mtu) {
        let (limit, name) = (master.mtu, quote(&master.name));
        return Err(Error::config(format!("mtu {mtu} is larger than the {limit} of master {name}; lower it")));
    }
    let master = shared_links::acquire(pod, master, shared, &child.kind)?;
    let name = pod.call.ifname.as_str();
    let namespace = (!in_pod).then_some(&pod.namespace);
    let child = NewLink { name, parent: Some(master.index), namespace, ..child };
    let created = match netlink.add_link(&child) {
        Err(error) if error.errno() == Some(Errno::EEXIST) && netlink.find_link(name)?.is_some() => {
            create_then_rename(pod, child)
        }
        other => other.map_err(Error::from),
    };
    created.map_err(|error| error.within(format_args!("on master {}", quote(&master.name))))
}

fn resolve(master: &Master, netlink: &Netlink, place: &str) -> Result<Link> {
    if master.is_unset() {
        let route = netlink.routes(MAIN_TABLE)?.into_iter().find(|route| route.is_default() && route.link != 0);
        let link = route.map(|route| netlink.link_by_index(route.link)).transpose()?.flatten();
        return link.ok_or_else(|| Error::config(format!("master is not set and there is no default route {place}")));
    }
    for candidate in master.candidates() {
        let found = match candidate {
            Candidate::Name(name) => netlink.find_link(name)?,
            Candidate::Subnet(subnet) => link_in(*subnet, netlink.links()?, &netlink.all_addresses()?)?,
        };
        if let Some(link) = found {
            return Ok(link);
        }
    }
    Err(Error::config(match master.candidates() {
        [Candidate::Name(name)] => format!("master {} does not exist {place}; name a link that does", quote(name)),
        [Candidate::Subnet(subnet)] => format!("no link {place} has an address in master subnet {subnet}"),
        several => {
            let names: Vec<_> = several.iter().map(Candidate::describe).collect();
            format!("no candidate for master exists {place}: {}", names.join(", "))
        }
    }))
}

/// Older kernels refuse a name that the node has, such as `eth0`, although the link is born in the pod.
fn create_then_rename(pod: &Pod, child: NewLink) -> Result<()> {
    let temporary = veth::random_name();
    pod.host.add_link(&NewLink { name: &temporary, ..child })?;
    let link = pod.netlink.link(&temporary)?;
    braid_cni::Undo::on_failure(|undo| {
        undo.push(|| pod.netlink.delete_link(&link));
        Ok(pod.netlink.set(&link, &[Setting::Name(&pod.call.ifname)])?)
    })
}

fn link_in(subnet: IpNet, mut links: Vec<Link>, addresses: &[Address]) -> Result<Option<Link>> {
    links.retain(|link| addresses.iter().any(|held| held.link == link.index && subnet.contains(&held.net.addr())));
    // A node often has a macvlan or ipvlan of its own beside the real link, to reach its pods.
    let indexes: Vec<_> = links.iter().map(|link| link.index).collect();
    links.retain(|link| {
        let sibling = matches!(link.kind.name(), "macvlan" | "ipvlan") && !link.parent_is_foreign;
        !(sibling && link.parent.is_some_and(|parent| indexes.contains(&parent)))
    });
    // kube-proxy and load balancers park single addresses on links that lead nowhere.
    let is_connected = |link: &Link| {
        addresses.iter().any(|held| {
            held.link == link.index
                && subnet.contains(&held.net.addr())
                && held.net.prefix_len() < held.net.max_prefix_len()
        })
    };
    if links.iter().any(is_connected) {
        links.retain(is_connected);
    }
    match links.as_slice() {
        [first, second, ..] => Err(Error::config(format!(
            "both {} and {} have an address in master subnet {subnet}; narrow it or name the link",
            quote(&first.name),
            quote(&second.name)
        ))),
        _ => Ok(links.pop()),
    }
}
