//! Finds out whether another host on a pod's link has an address, before the pod uses it.
//!
//! The frames are those of RFC 5227 and RFC 4862: an ARP request from 0.0.0.0 and a neighbour solicitation from `::`,
//! from which no neighbour learns anything. Their timers are not, because they take seconds.
//!
//! [`probe`] does it all and blocks. A caller with a scheduler of its own drives a [`LinkProbe`].

mod detection;
pub mod filter;
pub mod frame;
mod link;
pub mod sys;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_cni::{Code, Mac, quote};
use braid_netlink::{Link, LinkKind, Namespace, Netlink};
use ipnet::IpNet;

pub use link::{LinkProbe, POLL_INTERVAL};

/// A physical port negotiates for some seconds after it is raised. A virtual link is ready at once.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(4);

/// A host that has answered for an address. There is one for each address and MAC.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Conflict {
    pub address: IpAddr,
    pub mac: Mac,
    /// It answers for the addresses around this one too, as with proxy ARP, so its answer does not show that the
    /// address is in use, and no other address would fare better.
    pub answers_for_every_address: bool,
}

/// Why nothing is known of the addresses.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("interface {} is not an Ethernet interface, so it cannot probe for address conflicts", quote(.0))]
    NotEthernet(String),
    #[error("interface {} has no carrier, so it cannot probe for address conflicts", quote(.0))]
    NoCarrier(String),
    #[error("cannot probe for address conflicts on interface {}: {cause}", quote(.link))]
    Socket { link: String, cause: std::io::Error },
    #[error(transparent)]
    Netlink(#[from] braid_netlink::Error),
}

impl From<Error> for braid_cni::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Netlink(error) => error.into(),
            other => Self::new(Code::OTHER, other),
        }
    }
}

/// Probes for all of `addresses` at once from the link `ifname` in `namespace`, which is raised for that long if it is down.
/// Each has the prefix length of its subnet, if that is known. Call it from the node's network namespace.
///
/// It takes about 100 ms, and longer when a host is slow to answer. Real owners come first in the list.
pub fn probe(namespace: &Namespace, ifname: &str, addresses: &[IpNet]) -> Result<Vec<Conflict>, Error> {
    if addresses.is_empty() {
        return Ok(Vec::new());
    }
    let pod = namespace.netlink()?;
    let link = pod.link(ifname)?;
    // Nothing is behind a tap until a program in the pod opens it.
    if link.kind == LinkKind::Tun {
        return Ok(Vec::new());
    }
    if !link.up {
        pod.set_up(&link)?;
    }
    let outcome = wait_for_carrier(&pod, &link).and_then(|()| {
        let mut probe = LinkProbe::open(namespace, &pod, &link, addresses)?;
        while !probe.poll()? {
            std::thread::sleep(POLL_INTERVAL);
        }
        let conflicts = probe.conflicts();
        probe.close_in_background();
        Ok(conflicts)
    });
    if !link.up {
        pod.set_down(&link)?;
    }
    outcome
}

/// Until the kernel has seen the carrier, on both ends of a veth, a link or its bridge drops frames without an error.
fn wait_for_carrier(pod: &Netlink, link: &Link) -> Result<(), Error> {
    let peer = link.parent.filter(|_| link.kind == LinkKind::Veth && link.parent_is_foreign);
    let (node, started) = (Netlink::open()?, Instant::now());
    loop {
        let peer = peer.map(|index| node.link_by_index(index)).transpose()?.flatten();
        let peer = peer.filter(|peer| peer.kind == LinkKind::Veth && peer.parent == Some(link.index));
        if pod.link(&link.name)?.running && peer.is_none_or(|peer| peer.running) {
            return Ok(());
        }
        if started.elapsed() > CARRIER_TIMEOUT {
            return Err(Error::NoCarrier(link.name.clone()));
        }
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}
