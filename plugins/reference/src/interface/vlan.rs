//! `vlan`: an 802.1Q link on a parent.

use braid_cni::{CniResult, Interface, Result, Undo};
use braid_netconf::config::nonzero;
use braid_netconf::master::SharedLinks;
use braid_netconf::vlan::Vlan;
use braid_netlink::{Link, LinkKind, NewLink};

use super::{Driver, master};
use crate::pod::{Pod, expect};

impl Driver for Vlan {
    const KIND: Option<&'static str> = Some("vlan");
    const NEEDS_IPAM: bool = true;

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let child = NewLink { kind: LinkKind::Vlan { id: self.vlan_id }, mtu: nonzero(self.mtu), ..NewLink::default() };
        master::create_child(&self.master, pod, self.link_in_container, SharedLinks::default(), child)
            .map(|()| Vec::new())
    }

    fn verify(&self, _pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        let LinkKind::Vlan { id } = link.kind else { return Ok(()) };
        expect(link, "the VLAN id", id, self.vlan_id)?;
        expect(link, "the MTU", link.mtu, nonzero(self.mtu).unwrap_or(link.mtu))
    }
}
