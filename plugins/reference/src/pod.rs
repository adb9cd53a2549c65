//! The two namespaces that a call works in.

use braid_cni::{Call, CniResult, Code, Error, Interface, IpConfig, Result, quote};
use braid_netlink::{Link, LinkKind, Namespace, Netlink};

pub(crate) struct Pod<'a> {
    pub(crate) call: &'a Call,
    pub(crate) namespace: Namespace,
    /// A socket in the pod.
    pub(crate) netlink: Netlink,
    /// A socket on the node.
    pub(crate) host: Netlink,
}

impl<'a> Pod<'a> {
    pub(crate) fn open(call: &'a Call) -> Result<Self> {
        Self::find(call)?.ok_or_else(|| {
            Error::new(Code::INVALID_NETNS, format!("network namespace {} does not exist", quote(&call.netns)))
        })
    }

    /// `None` if the namespace is gone, as it may be on DEL.
    pub(crate) fn find(call: &'a Call) -> Result<Option<Self>> {
        let Some(namespace) = Namespace::find(&call.netns)? else { return Ok(None) };
        Ok(Some(Self { call, netlink: namespace.netlink()?, host: Netlink::open()?, namespace }))
    }

    /// The link named by `CNI_IFNAME`.
    pub(crate) fn link(&self) -> Result<Link> {
        self.find_link()?.ok_or_else(|| Error::other(format!("the pod has no interface {}", quote(&self.call.ifname))))
    }

    pub(crate) fn find_link(&self) -> Result<Option<Link>> {
        Ok(self.netlink.find_link(&self.call.ifname)?)
    }

    pub(crate) fn refuse_existing_link(&self) -> Result<()> {
        if self.find_link()?.is_none() {
            return Ok(());
        }
        let ifname = quote(&self.call.ifname);
        Err(Error::other(format!("interface {ifname} already exists in the pod; ask for another name")))
    }

    /// The other end of a veth of the pod, if the node seems to have it. Indexes repeat across namespaces.
    pub(crate) fn peer_on_node(&self, link: &Link) -> Result<Option<Link>> {
        let index = link.parent.filter(|_| link.kind == LinkKind::Veth && link.parent_is_foreign);
        let peer = index.map(|index| self.host.link_by_index(index)).transpose()?.flatten();
        Ok(peer.filter(|peer| peer.parent == Some(link.index)))
    }

    /// Runs `work` in the pod's namespace.
    pub(crate) fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.namespace.run(work)?
    }
}

/// A link on the node, as a result lists it.
pub(crate) fn host_interface(link: &Link) -> Interface {
    Interface { name: link.name.clone(), mac: link.mac.to_string(), ..Interface::default() }
}

/// The result that a chained plugin or a CHECK works on.
pub(crate) fn previous_result(call: &Call) -> Result<CniResult> {
    call.prev_result()?.ok_or_else(|| match call.verb {
        braid_cni::Verb::Add => {
            Error::config("there is no prevResult: list this plugin after one that creates an interface")
        }
        _ => Error::config("there is no prevResult: CHECK needs the result of ADD"),
    })
}

/// The addresses of a result that are on the pod's `ifname`, or that name no interface.
pub(crate) fn addresses_on<'r>(result: &'r CniResult, ifname: &str) -> Vec<&'r IpConfig> {
    let is_ours = |ip: &&IpConfig| {
        let interface = ip.interface.and_then(|index| result.interfaces.get(index));
        interface.is_none_or(|interface| interface.name == ifname && !interface.sandbox.is_empty())
    };
    result.ips.iter().filter(is_ours).collect()
}

/// A CHECK's comparison of one attribute of the pod's interface.
pub(crate) fn expect<T: PartialEq + std::fmt::Display>(link: &Link, what: &str, found: T, wanted: T) -> Result<()> {
    if found == wanted {
        return Ok(());
    }
    Err(Error::other(format!("{what} of link {} is {found}, not {wanted}", quote(&link.name))))
}
