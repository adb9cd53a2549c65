//! A pod that holds a KubeVirt guest: silence while it is a live migration's target, and the takeover of its link.
//!
//! A target has the addresses, and often the MAC address, of a guest that still runs elsewhere, so any frame from it
//! may draw that guest's traffic. Its link must be up all the same, since KubeVirt reads the guest's addresses and routes
//! from it. Sysctls cannot stop every kind of frame, so a filter drops what the pod's own stack sends, whichever plugin
//! or program causes it. The guest's frames come through a bridge, and pass.

use braid_cni::ipam::Ipam;
use braid_cni::{Call, Error, Result, quote};
use braid_netconf::ipam_claim::{ClaimReference, bridge_binding_links};
use braid_netlink::Link;

use crate::pod::Pod;
use crate::sysctl;

const ARP_IGNORE: &str = "ipv4/conf/all/arp_ignore";

/// Whether the link must send nothing. `dhcp` cannot work that way, and gives each pod an address of its own.
pub(crate) fn must_be_silent(call: &Call) -> Result<bool> {
    let is_target = ClaimReference::read(call)?.is_some_and(|reference| reference.migration_target);
    Ok(is_target && Ipam::of(call)?.is_none_or(|ipam| ipam.kind() != "dhcp"))
}

pub(crate) fn silence(pod: &Pod, link: &Link) -> Result<()> {
    pod.netlink.silence(link)?;
    // Otherwise any other link of the pod would answer for this one's addresses. The bridge binding sets it too.
    pod.inside(|| if sysctl::read(ARP_IGNORE)? == "0" { sysctl::write(ARP_IGNORE, "1") } else { Ok(()) })
}

pub(crate) fn verify_silence(pod: &Pod, link: &Link) -> Result<()> {
    if !must_be_silent(pod.call)? || pod.netlink.is_silenced(link)? {
        return Ok(());
    }
    Err(Error::other(format!("link {} has lost the filter that keeps a migration's target silent", quote(&link.name))))
}

/// The attachment's link, if the bridge binding has renamed it and made it a port. A dummy link then has the name
/// `CNI_IFNAME` and the addresses, and there are no routes.
pub(crate) fn bridged_link(pod: &Pod) -> Result<Option<Link>> {
    let (port, bridge) = bridge_binding_links(&pod.call.ifname);
    let Some(link) = pod.netlink.find_link(&port)? else { return Ok(None) };
    let bridge = pod.netlink.find_link(&bridge)?;
    Ok(bridge.filter(|bridge| link.controller == Some(bridge.index)).map(|_| link))
}
