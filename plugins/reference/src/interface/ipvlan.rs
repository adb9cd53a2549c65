//! `ipvlan`: a link that shares its parent's MAC address.

use braid_cni::{Call, CniResult, Error, Interface, Result, Undo};
use braid_netlink::{IpVlanMode, Link, LinkKind, NewLink};
use serde::Deserialize;

use super::Driver;
use super::master::Master;
use crate::config::{Config, choice, nonzero};
use crate::pod::{Pod, expect};

const MODES: [(&str, IpVlanMode); 3] = [("l2", IpVlanMode::L2), ("l3", IpVlanMode::L3), ("l3s", IpVlanMode::L3S)];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Ipvlan {
    master: Master,
    mode: String,
    mtu: u32,
    link_in_container: bool,
}

impl Ipvlan {
    fn mode(&self) -> Result<IpVlanMode> {
        choice("mode", &self.mode, &MODES)
    }

    /// An earlier plugin in the list may have made the master.
    fn master(&self, call: &Call) -> Result<Master> {
        match call.prev_result()?.filter(|_| self.master.is_unset()).map(|result| result.interfaces).as_deref() {
            None => Ok(self.master.clone()),
            Some([only]) => Ok(Master::named(&only.name)),
            Some(listed) => Err(Error::config(format!(
                "master is not set and prevResult lists {} interfaces, not one; set master",
                listed.len()
            ))),
        }
    }
}

impl Config for Ipvlan {
    fn validate(&self) -> Result<()> {
        self.mode().map(drop)
    }
}

impl Driver for Ipvlan {
    const KIND: Option<&'static str> = Some("ipvlan");

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let kind = LinkKind::Ipvlan { mode: self.mode()? };
        let child = NewLink { kind, mtu: nonzero(self.mtu), ..NewLink::default() };
        self.master(pod.call)?.create_child(pod, self.link_in_container, child).map(|()| Vec::new())
    }

    fn without_ipam(&self, call: &Call) -> Result<CniResult> {
        let inherited = call.prev_result()?.filter(|result| !result.ips.is_empty());
        inherited.ok_or_else(|| Error::config("ipam.type is missing and no earlier plugin gave ipvlan an address"))
    }

    fn verify(&self, _pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        let LinkKind::Ipvlan { mode } = link.kind else { return Ok(()) };
        expect(link, "the mode", format!("{mode:?}"), format!("{:?}", self.mode()?))
    }
}
