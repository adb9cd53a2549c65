//! A pod's interface, seen from outside. Every call here blocks.
//!
//! An open namespace, or a socket in it, keeps it alive. So a lease holds only a description of its interface, and
//! enters the namespace afresh for each piece of work.

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use braid_cni::{Code, Error, quote};
use braid_host::file::FileError;
use braid_host::root::HostRoot;
use braid_host::sandbox::{Liveness, SandboxIdentity};
use braid_netlink::{Link, LinkKind, MAIN_TABLE, Namespace, Netlink, Route};
use braid_probe::LinkProbe;
use ipnet::IpNet;
use nix::errno::Errno;
use nix::libc::RTPROT_KERNEL;

/// The protocol of the routes that the kernel takes from router advertisements.
const RTPROT_RA: u8 = 9;

/// A link by its number, which survives renaming and is not given to a successor with the same name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) sandbox: SandboxIdentity,
    pub(crate) index: u32,
    /// For a link that the kernel deletes along with one of the node's. Older records lack it.
    pub(crate) parent: Option<Parent>,
}

/// Once the parent is deleted, Multus makes the pod's link again under the same name, and the lease passes to that.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Parent {
    pub(crate) index: u32,
    pub(crate) child_name: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InterfaceError {
    #[error("the interface no longer exists")]
    Gone,
    #[error("the interface went with its parent link, and is not repaired yet")]
    AwaitingRepair,
    #[error("{0}; the DHCP daemon must see the host's network namespaces (mount them with HostToContainer)")]
    NamespacesNotMounted(FileError),
    #[error("the pod's network namespace may still exist, but is not seen at {}; recreate the pod", .0.display())]
    NamespaceNotVisible(std::path::PathBuf),
    #[error("interface {} does not exist in the pod; dhcp is an IPAM plugin for one that makes it", quote(.0))]
    NoSuchLink(String),
    #[error("interface {} is not an Ethernet interface, so DHCP cannot run on it", quote(.0))]
    NotEthernet(String),
    #[error(
        "interface {} has no usable IPv6 link-local address; check its carrier, and that addr_gen_mode is not 1", quote(.0)
    )]
    NoLinkLocal(String),
    #[error("{0} while using a packet socket in the pod")]
    Socket(#[from] std::io::Error),
    #[error(transparent)]
    Netlink(#[from] braid_netlink::Error),
    #[error(transparent)]
    Probe(#[from] braid_probe::Error),
    #[error(transparent)]
    File(#[from] FileError),
}

impl From<InterfaceError> for Error {
    fn from(error: InterfaceError) -> Self {
        let code = match error {
            InterfaceError::NamespacesNotMounted(_) => Code::INVALID_NETNS,
            InterfaceError::File(_) => Code::IO,
            _ => Code::OTHER,
        };
        Self::new(code, error)
    }
}

/// An interface, for as long as one piece of work takes.
pub(crate) struct OpenInterface {
    pub(crate) namespace: Namespace,
    netlink: Netlink,
    pub(crate) link: Link,
}

impl Interface {
    pub(crate) fn find(host: &HostRoot, netns: &str, name: &str) -> Result<(Self, OpenInterface), InterfaceError> {
        let sandbox = SandboxIdentity::capture(host, Path::new(netns)).map_err(InterfaceError::NamespacesNotMounted)?;
        let namespace = Namespace::open(host.locate(sandbox.netns()))?;
        let netlink = namespace.netlink()?;
        let link = netlink.find_link(name)?.ok_or_else(|| InterfaceError::NoSuchLink(name.to_owned()))?;
        let opened = OpenInterface { namespace, netlink, link };
        Ok((Self { sandbox, index: opened.link.index, parent: opened.parent()? }, opened))
    }

    /// Adds to an earlier release's description what it takes to prove, later, that the sandbox or the parent is gone.
    pub(crate) fn upgrade(&mut self, host: &HostRoot) -> bool {
        let sandbox = self.sandbox.upgraded(host).map(|sandbox| self.sandbox = sandbox);
        let parent = self.parent.is_none().then(|| self.open(host).ok()?.parent().ok()?).flatten();
        parent.map(|parent| self.parent = Some(parent)).or(sandbox).is_some()
    }

    /// The link that leads to the network, given the one that has an attachment's name. KubeVirt's bridge binding
    /// renames the real link, and leaves a dummy that has its name and its address.
    pub(crate) fn behind_dummy(self, opened: &OpenInterface) -> Result<Self, InterfaceError> {
        let name = &opened.link.name;
        let renamed = opened.netlink.find_link(&format!("{}-nic", name.strip_prefix("pod").unwrap_or(name)))?;
        let index = renamed.filter(|link| link.controller.is_some()).map_or(self.index, |link| link.index);
        Ok(Self { index, ..self })
    }

    pub(crate) fn open(&self, host: &HostRoot) -> Result<OpenInterface, InterfaceError> {
        let Some(namespace) = Namespace::of_sandbox(&self.sandbox, host) else {
            let is_gone = self.sandbox.liveness(host) == Liveness::Gone;
            return Err(if is_gone {
                InterfaceError::Gone
            } else {
                InterfaceError::NamespaceNotVisible(self.sandbox.netns().into())
            });
        };
        let netlink = namespace.netlink()?;
        let link = netlink.link_by_index(self.index)?.map_or_else(|| self.successor(&netlink), Ok)?;
        Ok(OpenInterface { namespace, netlink, link })
    }

    /// The link that a repair has made. It is sought anew each time, since a repair that is cut short starts over.
    fn successor(&self, pod: &Netlink) -> Result<Link, InterfaceError> {
        let parent = self.parent.as_ref().ok_or(InterfaceError::Gone)?;
        if Netlink::open()?.link_by_index(parent.index)?.is_some() {
            return Err(InterfaceError::Gone);
        }
        match pod.find_link(&parent.child_name)? {
            Some(link) if link.up && pod.parent_on_node(&link)?.is_some() => Ok(link),
            _ => Err(InterfaceError::AwaitingRepair),
        }
    }
}

impl OpenInterface {
    fn parent(&self) -> Result<Option<Parent>, InterfaceError> {
        Ok(self.netlink.parent_on_node(&self.link)?.map(|index| Parent { index, child_name: self.link.name.clone() }))
    }

    pub(crate) fn set_up(&self) -> Result<(), InterfaceError> {
        Ok(if self.link.up { Ok(()) } else { self.netlink.set_up(&self.link) }?)
    }

    pub(crate) fn has(&self, address: IpNet) -> Result<bool, InterfaceError> {
        Ok(self.netlink.addresses(&self.link)?.iter().any(|found| found.net == address))
    }

    /// The kernel makes one when the link has a carrier.
    pub(crate) fn link_local(&self) -> Result<Ipv6Addr, InterfaceError> {
        let usable = self.netlink.addresses(&self.link)?.into_iter().find_map(|found| match found.net.addr() {
            IpAddr::V6(address) if address.is_unicast_link_local() && !found.tentative => Some(address),
            _ => None,
        });
        usable.ok_or_else(|| InterfaceError::NoLinkLocal(self.link.name.clone()))
    }

    /// On a link that was up before ADD, the kernel may have made `address`, which the interface plugin would then fail
    /// to add, addresses in other prefixes, which would be in no result, and a default route.
    pub(crate) fn undo_autoconfiguration(&self, address: IpAddr) -> Result<(), InterfaceError> {
        let identifier = self.link_local().ok().map(|link_local| link_local.to_bits() as u64);
        for found in self.netlink.addresses(&self.link)? {
            let IpAddr::V6(held) = found.net.addr() else { continue };
            let is_autoconfigured = found.global && (found.secondary || Some(held.to_bits() as u64) == identifier);
            if is_autoconfigured || found.net.addr() == address {
                self.remove_address(found.net)?;
            }
        }
        let mut routes = self.netlink.routes(MAIN_TABLE)?;
        routes.retain(|route| route.link == self.link.index && route.protocol == RTPROT_RA && route.is_default());
        Ok(routes.iter().try_for_each(|route| self.netlink.delete_route(route))?)
    }

    /// Whether the link is a port of a bridge in the pod, as it is when a KubeVirt guest has taken its place.
    pub(crate) fn is_bridged(&self) -> Result<bool, InterfaceError> {
        let Some(controller) = self.link.controller else { return Ok(false) };
        Ok(self.netlink.link_by_index(controller)?.is_some_and(|link| matches!(link.kind, LinkKind::Bridge { .. })))
    }

    /// A probe for `address`, unless a guest behind the link is using it in any case.
    pub(crate) fn probe(&self, address: IpNet) -> Result<Option<LinkProbe>, InterfaceError> {
        let open = || LinkProbe::open(&self.namespace, &self.netlink, &self.link, &[address]);
        Ok((!self.is_bridged()?).then(open).transpose()?)
    }

    /// The routes that go along with the address, and that the kernel would not bring back with it. They are read, not
    /// derived from the lease, because Multus and chained plugins edit them.
    pub(crate) fn routes(&self, address: IpAddr) -> Result<Vec<Route>, InterfaceError> {
        let mut routes = self.netlink.all_routes()?;
        routes.retain(|route| route.link == self.link.index && route.destination.addr().is_ipv4() == address.is_ipv4());
        routes.retain(|route| route.protocol != RTPROT_KERNEL || route.table != MAIN_TABLE);
        // A gateway may be reachable only by one of the routes without one.
        routes.sort_by_key(|route| route.gateway.is_some());
        Ok(routes)
    }

    pub(crate) fn remove_address(&self, address: IpNet) -> Result<(), InterfaceError> {
        Ok(self.netlink.delete_address(&self.link, address)?)
    }

    /// IPv6 routes outlive the link's address, and would draw traffic that has another link's address as its source.
    pub(crate) fn remove_ipv6_routes(&self, routes: &[Route]) -> Result<(), InterfaceError> {
        for route in routes.iter().filter(|route| route.destination.addr().is_ipv6() && route.protocol != RTPROT_KERNEL)
        {
            self.netlink.delete_route(&Route { link: self.link.index, ..route.clone() })?;
        }
        Ok(())
    }

    pub(crate) fn restore(&self, address: IpNet, routes: &[Route]) -> Result<(), InterfaceError> {
        let ignore_exists = |outcome: braid_netlink::Result<()>| match outcome {
            Err(error) if error.errno() == Some(Errno::EEXIST) => Ok(()),
            other => other,
        };
        ignore_exists(self.netlink.add_address(&self.link, address))?;
        for route in routes {
            if let Err(error) = ignore_exists(self.netlink.add_route(&Route { link: self.link.index, ..route.clone() }))
            {
                tracing::warn!("a route is not restored: {error}");
            }
        }
        Ok(())
    }
}

/// Holds packet sockets. Closing one waits out an RCU grace period, some tens of milliseconds, which nobody should share.
pub(crate) struct DropInBackground<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DropInBackground<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    /// `None` only while being dropped.
    pub(crate) fn get(&self) -> Option<&T> {
        self.0.as_ref()
    }

    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        self.0.as_mut()
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        if let (Some(value), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}

/// Runs blocking work away from the thread that serves every lease.
pub(crate) async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let span = tracing::Span::current();
    match tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops the caller next.
        Err(Err(_)) => std::future::pending().await,
    }
}
