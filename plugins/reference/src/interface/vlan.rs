//! `vlan`: an 802.1Q link on a parent.

use braid_cni::{CniResult, Error, Interface, Result, Undo};
use braid_netlink::{Link, LinkKind, NewLink};
use serde::Deserialize;

use super::Driver;
use super::master::Master;
use crate::config::{Config, nonzero};
use crate::pod::{Pod, expect};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Vlan {
    master: Master,
    vlan_id: u16,
    mtu: u32,
    link_in_container: bool,
}

impl Config for Vlan {
    fn validate(&self) -> Result<()> {
        if self.master.is_unset() {
            return Err(Error::config("master is missing; name the link that carries the VLAN"));
        }
        if self.vlan_id > 4094 {
            return Err(Error::config(format!("vlanId {} is outside 0 to 4094", self.vlan_id)));
        }
        Ok(())
    }
}

impl Driver for Vlan {
    const KIND: Option<&'static str> = Some("vlan");
    const NEEDS_IPAM: bool = true;

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let child = NewLink { kind: LinkKind::Vlan { id: self.vlan_id }, mtu: nonzero(self.mtu), ..NewLink::default() };
        self.master.create_child(pod, self.link_in_container, child).map(|()| Vec::new())
    }

    fn verify(&self, _pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        let LinkKind::Vlan { id } = link.kind else { return Ok(()) };
        expect(link, "the VLAN id", id, self.vlan_id)?;
        expect(link, "the MTU", link.mtu, nonzero(self.mtu).unwrap_or(link.mtu))
    }
}
