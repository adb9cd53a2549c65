//! `dummy`: a link that only holds addresses.

use braid_cni::{CniResult, Interface, Result, Undo};
use braid_netconf::dummy::Dummy;
use braid_netlink::{Link, LinkKind, NewLink};

use super::Driver;
use crate::pod::{Pod, expect};

impl Driver for Dummy {
    const KIND: Option<&'static str> = Some("dummy");
    const NEEDS_IPAM: bool = true;

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        pod.netlink.add_link(&NewLink { name: &pod.call.ifname, kind: LinkKind::Dummy, ..NewLink::default() })?;
        Ok(Vec::new())
    }

    fn verify(&self, _pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        expect(link, "the state", if link.up { "up" } else { "down" }, "up")
    }
}
