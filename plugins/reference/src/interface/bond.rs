//! `bond`: joins two or more links, of the node or already in the pod, into one.

use braid_cni::{CniResult, Error, Interface, Result, Undo, quote};
use braid_netconf::bond::{Bond, Options, Port};
use braid_netconf::config::{key_or_default, nonzero};
use braid_netlink::{Link, LinkKind, NewLink, Setting};

use super::veth::random_mac;
use super::{Driver, node_link};
use crate::pod::{Pod, expect};

const DEFAULT_MTU: u32 = 1500;

impl Driver for Bond {
    const KIND: Option<&'static str> = Some("bond");
    const NEGOTIATES_CARRIER: bool = true;

    fn create<'a>(&self, pod: &'a Pod, undo: &mut Undo<'a>) -> Result<Vec<Interface>> {
        let ports = find_ports(self, pod)?;
        let kind = link_kind(&self.options()?);
        pod.netlink.add_link(&NewLink {
            name: &pod.call.ifname,
            kind,
            mtu: nonzero(self.mtu),
            ..NewLink::default()
        })?;
        let bond = pod.link()?;
        for (position, port) in ports.iter().enumerate() {
            if !self.links_in_container {
                node_link::move_to_pod(pod, port, &port.name, undo)?;
            }
            let link = pod.netlink.link(&port.name)?;
            pod.netlink.set_down(&link)?;
            // A virtual function can keep the address of an earlier bond, and two equal ones break fail-over.
            if ports[..position].iter().any(|earlier| earlier.mac == port.mac) {
                pod.netlink.set(&link, &[Setting::Mac(&random_mac())])?;
            }
            pod.netlink.set(&link, &[Setting::Controller(Some(&bond))])?;
            pod.netlink.set_up(&link)?;
        }
        Ok(Vec::new())
    }

    fn verify(&self, pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        let LinkKind::Bond(found) = &link.kind else { return Ok(()) };
        expect(link, "the mode", found.mode, self.options()?.mode)?;
        for Port { name } in &self.links {
            if pod.netlink.link(name)?.controller != Some(link.index) {
                return Err(Error::other(format!("link {} has left bond {}", quote(name), quote(&link.name))));
            }
        }
        Ok(())
    }

    fn remove(pod: &Pod) -> Result<()> {
        let bond = pod.find_link()?.filter(|link| matches!(link.kind, LinkKind::Bond(_)));
        let from_node = !key_or_default::<bool>(pod.call, "linksInContainer");
        // A bond that is up announces its addresses each time that it loses its active port.
        bond.as_ref().map_or(Ok(()), |bond| pod.netlink.set_down(bond))?;
        // The ports go first: while the bond exists, a repeated DEL can tell them from the pod's other links.
        for Port { name } in key_or_default::<Vec<Port>>(pod.call, "links") {
            let Some(port) = pod.netlink.find_link(&name)? else { continue };
            let bonded = bond.as_ref().is_some_and(|bond| port.controller == Some(bond.index));
            if bonded {
                pod.netlink.set(&port, &[Setting::Controller(None)])?;
                pod.netlink.set_up(&port)?;
            }
            if from_node && (bonded || (bond.is_some() && port.alias == port.name)) {
                node_link::move_to_node(pod, &port, &port.name)?;
            }
        }
        Ok(bond.map_or(Ok(()), |bond| pod.netlink.delete_link(&bond))?)
    }
}

/// Finds every port before any is touched.
fn find_ports(config: &Bond, pod: &Pod) -> Result<Vec<Link>> {
    let (netlink, place) =
        if config.links_in_container { (&pod.netlink, "in the pod") } else { (&pod.host, "on this node") };
    let mtu = nonzero(config.mtu).unwrap_or(DEFAULT_MTU);
    let find = |Port { name }: &Port| {
        let fault = match netlink.find_link(name)? {
            None => format!("does not exist {place}"),
            Some(link) if link.mtu < mtu => format!("has MTU {}, less than the bond's {mtu}; lower mtu", link.mtu),
            Some(link) if link.controller.is_some() => "already has a master".to_owned(),
            Some(link) if !config.links_in_container && pod.netlink.find_link(&link.name)?.is_some() => {
                "has the same name as an interface in the pod".to_owned()
            }
            Some(link) => return Ok(link),
        };
        Err(Error::config(format!("link {} {fault}", quote(name))))
    };
    config.links.iter().map(find).collect()
}

fn link_kind(options: &Options) -> LinkKind {
    let &Options { mode, miimon_ms, fail_over_mac, all_ports_active, tlb_dynamic_lb, xmit_hash_policy } = options;
    LinkKind::Bond(braid_netlink::Bond {
        mode,
        miimon_ms,
        fail_over_mac,
        all_ports_active,
        tlb_dynamic_lb,
        xmit_hash_policy,
    })
}
