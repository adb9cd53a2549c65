//! Telling a link's neighbours which MAC address has its IP addresses, since they may remember an earlier holder.
//!
//! The kernel sends the frames. Left to itself it does so as the link is set up, which is too early for a bridge port or
//! a carrier, and never for an IPv4 address that comes to a link that is already up, as one from DHCP does.

use std::time::Duration;

use braid_cni::Result;
use braid_netlink::Link;

use crate::interface::node_access;
use crate::pod::Pod;
use crate::{sysctl, wait};

/// A link that has no carrier by then may have no cable, and must not hold the pod up.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(1);

/// From now on the kernel also announces a new MAC address, and an IPv6 address once it is known to be no duplicate.
pub(crate) fn enable(pod: &Pod, link: &Link) -> Result<()> {
    set(pod, link, "1")
}

/// For a link that is about to go. Its addresses may already have their next holder.
pub(crate) fn disable(pod: &Pod, link: &Link) -> Result<()> {
    set(pod, link, "0")
}

fn set(pod: &Pod, link: &Link, value: &str) -> Result<()> {
    pod.inside(|| {
        sysctl::write_best_effort(&format!("ipv4/conf/{}/arp_notify", link.name), value);
        sysctl::write_best_effort(&format!("ipv6/conf/{}/ndisc_notify", link.name), value);
        Ok(())
    })
}

/// Announces the link's addresses now, if that is enabled. With `await_carrier`, it first waits for frames to pass.
pub(crate) fn send(pod: &Pod, link: &Link, await_carrier: bool) -> Result<()> {
    if await_carrier {
        wait::until(CARRIER_TIMEOUT, || {
            let port = pod.peer_on_node(link)?.filter(|peer| peer.controller.is_some());
            Ok(pod.link()?.running && port.is_none_or(|port| port.operational))
        })?;
    }
    // The pod works without it, once its neighbours have asked again.
    if let Err(error) = pod.netlink.notify_neighbours(link) {
        crate::print_to_stderr(format_args!("warning: {error}"));
    }
    // The node's link for `nodeAccess` does not listen, and announcing has emptied the pod's neighbour table.
    node_access::set_neighbours(pod)
}
