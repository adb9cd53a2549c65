//! `ipvlan`: a link that shares its parent's MAC address.

use braid_cni::{Call, CniResult, Error, Interface, Result, Undo};
use braid_netconf::config::nonzero;
use braid_netconf::ipvlan::{Ipvlan, Mode};
use braid_netconf::master::Master;
use braid_netlink::{IpVlanMode, Link, LinkKind, NewLink};

use super::{Driver, addressing, master, node_access, shared_links};
use crate::pod::{Pod, expect};

impl Driver for Ipvlan {
    const KIND: Option<&'static str> = Some("ipvlan");

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let kind = LinkKind::Ipvlan { mode: kernel_mode(self)? };
        let child = NewLink { kind, mtu: nonzero(self.mtu), ..NewLink::default() };
        master::create_child(&choose_master(self, pod.call)?, pod, self.link_in_container, self.shared_links(), child)
            .map(|()| Vec::new())
    }

    fn without_ipam(&self, call: &Call) -> Result<CniResult> {
        let inherited = call.prev_result()?.filter(|result| !result.ips.is_empty());
        inherited.ok_or_else(|| Error::config("ipam.type is missing and no earlier plugin gave ipvlan an address"))
    }

    fn connect(&self, pod: &Pod, link: &Link, result: &mut CniResult) -> Result<()> {
        addressing::apply(pod, link, result)?;
        if self.shared_links().node_access { node_access::add_routes(pod, link, &result.ips) } else { Ok(()) }
    }

    fn verify(&self, pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        shared_links::verify(pod, link, self.shared_links())?;
        let LinkKind::Ipvlan { mode } = link.kind else { return Ok(()) };
        expect(link, "the mode", format!("{mode:?}"), format!("{:?}", kernel_mode(self)?))
    }

    fn clean_node(call: &Call) -> Result<()> {
        shared_links::del(call)
    }

    fn gc(call: &Call) -> Result<()> {
        shared_links::gc(call)
    }
}

/// An earlier plugin in the list may have made the master.
fn choose_master(config: &Ipvlan, call: &Call) -> Result<Master> {
    match call.prev_result()?.filter(|_| config.master.is_unset()).map(|result| result.interfaces).as_deref() {
        None => Ok(config.master.clone()),
        Some([only]) => Ok(Master::named(&only.name)),
        Some(listed) => Err(Error::config(format!(
            "master is not set and prevResult lists {} interfaces, not one; set master",
            listed.len()
        ))),
    }
}

fn kernel_mode(config: &Ipvlan) -> Result<IpVlanMode> {
    Ok(match config.mode()? {
        Mode::L2 => IpVlanMode::L2,
        Mode::L3 => IpVlanMode::L3,
        Mode::L3S => IpVlanMode::L3S,
    })
}
