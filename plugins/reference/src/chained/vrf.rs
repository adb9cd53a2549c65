//! `vrf`: puts the pod's interface in a VRF of the pod, with its addresses and routes.

use braid_cni::{Call, CniResult, Error, Result, Undo, Version, quote};
use braid_netconf::config::{key_or_default, nonzero};
use braid_netconf::vrf::Vrf;
use braid_netlink::{Link, LinkKind, MAIN_TABLE, Netlink, NewLink, Route, Setting};
use nix::libc::RTPROT_KERNEL;

use super::ChainedPlugin;
use crate::announce;
use crate::interface::wait_for_dad;
use crate::pod::Pod;

impl ChainedPlugin for Vrf {
    const OLDEST: Version = Version::V0_3_1;

    fn apply<'a>(&'a self, call: &'a Call, _result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()> {
        let pod = Pod::open(call)?;
        let link = pod.link()?;
        if link.controller.is_some() {
            return Err(Error::config(format!("interface {} already has a master", quote(&link.name))));
        }
        let before = Addressing::of(&pod.netlink, &link)?;
        let (vrf, table) = ensure_vrf(self, &pod.netlink)?;
        let (original, released) = (before.clone(), link.clone());
        undo.push(move || {
            let pod = Pod::open(call)?;
            leave(&pod)?;
            original.restore(&pod.netlink, &released, MAIN_TABLE)
        });
        pod.netlink.set_up(&vrf)?;
        pod.netlink.set(&link, &[Setting::Controller(Some(&vrf))])?;
        before.restore(&pod.netlink, &link, table)?;
        // Joining took the link down and up, and a switch forgets a port that loses its carrier.
        announce::send(&pod, &link, link.running)
    }

    fn verify(&self, call: &Call, _result: &CniResult) -> Result<()> {
        let pod = Pod::open(call)?;
        if pod.link()?.controller == Some(pod.netlink.link(&self.vrfname)?.index) {
            return Ok(());
        }
        Err(Error::other(format!("interface {} is not in VRF {}", quote(&call.ifname), quote(&self.vrfname))))
    }

    fn remove(call: &Call) -> Result<()> {
        let Some(pod) = Pod::find(call)? else { return Ok(()) };
        // Leaving takes the link down and up too.
        if let Some(link) = pod.find_link()?.filter(|link| link.controller.is_some()) {
            announce::disable(&pod, &link)?;
        }
        leave(&pod)
    }
}

/// The VRF and its table. It is created if the pod lacks it.
fn ensure_vrf(config: &Vrf, netlink: &Netlink) -> Result<(Link, u32)> {
    let name = quote(&config.vrfname);
    if let Some(link) = netlink.find_link(&config.vrfname)? {
        return match link.kind {
            LinkKind::Vrf { table } if config.table == 0 || config.table == table => Ok((link, table)),
            LinkKind::Vrf { table } => {
                Err(Error::config(format!("VRF {name} has table {table}, not {}", config.table)))
            }
            _ => Err(Error::config(format!("link {name} in the pod is not a VRF; change \"vrfname\""))),
        };
    }
    let links = netlink.links()?;
    let mut free = (1..).filter(|table| links.iter().all(|link| link.kind != LinkKind::Vrf { table: *table }));
    let table = nonzero(config.table).or_else(|| free.next()).unwrap_or_default();
    netlink.add_link(&NewLink { name: &config.vrfname, kind: LinkKind::Vrf { table }, ..NewLink::default() })?;
    Ok((netlink.link(&config.vrfname)?, table))
}

/// Takes the interface out of the VRF, which goes with its last member.
fn leave(pod: &Pod) -> Result<()> {
    let vrf = pod.netlink.find_link(&key_or_default::<String>(pod.call, "vrfname"))?;
    let Some(vrf) = vrf.filter(|link| matches!(link.kind, LinkKind::Vrf { .. })) else { return Ok(()) };
    let members = pod.netlink.links()?.into_iter().filter(|link| link.controller == Some(vrf.index));
    let (ours, others): (Vec<_>, Vec<_>) = members.partition(|link| link.name == pod.call.ifname);
    for link in ours {
        pod.netlink.set(&link, &[Setting::Controller(None)])?;
    }
    if others.is_empty() {
        pod.netlink.delete_link(&vrf)?;
    }
    Ok(())
}

/// What a link loses on joining or leaving a VRF, which takes it down and up.
#[derive(Clone)]
struct Addressing {
    addresses: Vec<ipnet::IpNet>,
    routes: Vec<Route>,
}

impl Addressing {
    fn of(netlink: &Netlink, link: &Link) -> Result<Self> {
        let addresses = netlink.addresses(link)?.iter().filter(|held| held.global).map(|held| held.net).collect();
        let mut routes = netlink.routes(MAIN_TABLE)?;
        // The kernel makes its own routes again. A gateway must be reachable before a route can use it.
        routes.retain(|route| route.link == link.index && route.protocol != RTPROT_KERNEL);
        routes.sort_by_key(|route| route.gateway.is_some());
        Ok(Self { addresses, routes })
    }

    fn restore(&self, netlink: &Netlink, link: &Link, table: u32) -> Result<()> {
        let held = netlink.addresses(link)?;
        for address in self.addresses.iter().filter(|address| held.iter().all(|held| held.net != **address)) {
            netlink.add_address(link, *address)?;
        }
        wait_for_dad(netlink, link, &self.addresses)?;
        for route in &self.routes {
            let route = Route { table, ..route.clone() };
            // In the main table, replacing would evict another interface's route to the same place.
            match table {
                MAIN_TABLE => crate::interface::ignore_exists(netlink.add_route(&route))?,
                _ => netlink.replace_route(&route)?,
            }
        }
        Ok(())
    }
}
