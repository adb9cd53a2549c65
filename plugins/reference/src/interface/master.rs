//! The `master` key: choosing a parent link, and creating a child of it in the pod.

use braid_cni::{Error, Result, ip, quote};
use braid_netlink::{Address, Link, MAIN_TABLE, Netlink, NewLink, Setting};
use ipnet::IpNet;
use nix::errno::Errno;
use serde::Deserialize;
use serde_json::Value;

use super::veth;
use crate::pod::Pod;

/// Candidates, of which the first that this node has is used. With none, it is the default route's link.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Master(Vec<Candidate>);

#[derive(Clone, Debug)]
enum Candidate {
    Name(String),
    /// The link that has an address in this subnet. No link's name can hold a slash.
    Subnet(IpNet),
}

impl TryFrom<Value> for Master {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let candidate = |value: &Value| match value.as_str() {
            Some(text) if text.contains('/') => ip::parse_cidr(text).map(|net| Candidate::Subnet(net.trunc())),
            Some(name) if !name.is_empty() => Ok(Candidate::Name(name.to_owned())),
            _ => Err(Error::config("expected a link's name, a subnet, or a list of those")),
        };
        match &value {
            Value::String(text) if text.is_empty() => Ok(Self::default()),
            Value::Array(items) if !items.is_empty() => items.iter().map(candidate).collect::<Result<_>>().map(Self),
            other => Ok(Self(vec![candidate(other)?])),
        }
    }
}

impl Master {
    pub(super) fn named(name: &str) -> Self {
        Self(vec![Candidate::Name(name.to_owned())])
    }

    pub(super) fn is_unset(&self) -> bool {
        self.0.is_empty()
    }

    /// Creates `child` in the pod, under `CNI_IFNAME`. With `in_pod` the master is sought there too.
    pub(super) fn create_child(&self, pod: &Pod, in_pod: bool, child: NewLink) -> Result<()> {
        let (netlink, place) = if in_pod { (&pod.netlink, "in the pod") } else { (&pod.host, "on this node") };
        let master = self.resolve(netlink, place)?;
        if let Some(mtu) = child.mtu.filter(|mtu| *mtu > master.mtu) {
            let (limit, name) = (master.mtu, quote(&master.name));
            return Err(Error::config(format!("mtu {mtu} is larger than the {limit} of master {name}; lower it")));
        }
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

    fn resolve(&self, netlink: &Netlink, place: &str) -> Result<Link> {
        if self.is_unset() {
            let route = netlink.routes(MAIN_TABLE)?.into_iter().find(|route| route.is_default() && route.link != 0);
            let link = route.map(|route| netlink.link_by_index(route.link)).transpose()?.flatten();
            return link
                .ok_or_else(|| Error::config(format!("master is not set and there is no default route {place}")));
        }
        for candidate in &self.0 {
            let found = match candidate {
                Candidate::Name(name) => netlink.find_link(name)?,
                Candidate::Subnet(subnet) => link_in(*subnet, netlink.links()?, &netlink.all_addresses()?)?,
            };
            if let Some(link) = found {
                return Ok(link);
            }
        }
        Err(Error::config(match self.0.as_slice() {
            [Candidate::Name(name)] => format!("master {} does not exist {place}; name a link that does", quote(name)),
            [Candidate::Subnet(subnet)] => format!("no link {place} has an address in master subnet {subnet}"),
            several => {
                let names: Vec<_> = several.iter().map(Candidate::describe).collect();
                format!("no candidate for master exists {place}: {}", names.join(", "))
            }
        }))
    }
}

impl Candidate {
    fn describe(&self) -> String {
        match self {
            Self::Name(name) => quote(name),
            Self::Subnet(subnet) => subnet.to_string(),
        }
    }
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
