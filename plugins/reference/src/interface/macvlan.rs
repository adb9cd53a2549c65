//! `macvlan`: a link with its own MAC address on a parent's segment.

use braid_cni::{Call, CniResult, Interface, Result, Undo};
use braid_netconf::config::{choose_mac, nonzero};
use braid_netconf::macvlan::{Macvlan, Mode};
use braid_netconf::pod_identity::interface_mac;
use braid_netlink::{Link, LinkKind, MacVlanMode, NewLink};

use super::{Driver, addressing, master, node_access, shared_links};
use crate::pod::{Pod, expect};

impl Driver for Macvlan {
    const KIND: Option<&'static str> = Some("macvlan");

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let requested = choose_mac(pod.call, &self.mac, &[&self.runtime_config.mac])?;
        // The kernel notices that a sibling has an address when it is changed, but not when the link is made with it.
        let is_set_later = interface_mac(pod.call)?.is_some();
        let child = NewLink {
            kind: LinkKind::Macvlan { mode: kernel_mode(self)?, broadcast_queue_len: nonzero(self.bcqueuelen) },
            mtu: nonzero(self.mtu),
            mac: requested.filter(|_| !is_set_later),
            ..NewLink::default()
        };
        master::create_child(&self.master, pod, self.link_in_container, self.shared_links(), child).map(|()| Vec::new())
    }

    fn connect(&self, pod: &Pod, link: &Link, result: &mut CniResult) -> Result<()> {
        addressing::apply(pod, link, result)?;
        if self.shared_links().node_access { node_access::add_routes(pod, link, &result.ips) } else { Ok(()) }
    }

    fn verify(&self, pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        shared_links::verify(pod, link, self.shared_links())?;
        let LinkKind::Macvlan { mode, .. } = link.kind else { return Ok(()) };
        expect(link, "the mode", format!("{mode:?}"), format!("{:?}", kernel_mode(self)?))
    }

    fn clean_node(call: &Call) -> Result<()> {
        shared_links::del(call)
    }

    fn gc(call: &Call) -> Result<()> {
        shared_links::gc(call)
    }
}

fn kernel_mode(config: &Macvlan) -> Result<MacVlanMode> {
    Ok(match config.mode()? {
        Mode::Bridge => MacVlanMode::Bridge,
        Mode::Private => MacVlanMode::Private,
        Mode::Vepa => MacVlanMode::Vepa,
        Mode::Passthrough => MacVlanMode::Passthrough,
    })
}
