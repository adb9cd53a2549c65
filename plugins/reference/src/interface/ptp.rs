//! `ptp`: a routed veth pair, with the node as the pod's only neighbour.

use braid_cni::{Call, CniResult, Error, Interface, Result, Undo};
use braid_netconf::config::nonzero;
use braid_netconf::ptp::Ptp;
use braid_netlink::{Link, Route, Scope};
use ipnet::IpNet;

use super::addressing::{self, ignore_exists};
use super::{Driver, routes, veth};
use crate::netfilter::masquerade;
use crate::pod::{Pod, host_interface};
use crate::sysctl;

impl Driver for Ptp {
    const KIND: Option<&'static str> = Some("veth");
    const NEEDS_IPAM: bool = true;

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        Ok(vec![host_interface(&veth::create(pod, nonzero(self.mtu), None)?)])
    }

    fn connect(&self, pod: &Pod, link: &Link, result: &mut CniResult) -> Result<()> {
        let mut pairs = Vec::new();
        for ip in &result.ips {
            let needed = || Error::config(format!("address {} has no gateway, which ptp needs", ip.address));
            pairs.push((ip.address, IpNet::from(ip.gateway.ok_or_else(needed)?)));
        }
        let node_end = veth::node_end(pod, link, result)?;
        // The node's side comes first, so that both ends run duplicate address detection at the same time.
        for (address, gateway) in &pairs {
            ignore_exists(pod.host.add_address(&node_end, *gateway))?;
            let to_pod = Route { scope: Scope::Host, ..Route::new(address.addr().into(), node_end.index) };
            ignore_exists(pod.host.add_route(&to_pod))?;
        }
        addressing::assign(pod, link, &result.ips, &[])?;

        // The rest of the subnet is behind the node, not on the link.
        for (address, _) in &pairs {
            pod.netlink.delete_route(&Route::new(address.trunc(), link.index))?;
        }
        for (address, gateway) in &pairs {
            let from_pod = |destination| Route { source: Some(address.addr()), ..Route::new(destination, link.index) };
            ignore_exists(pod.netlink.add_route(&Route { scope: Scope::Link, ..from_pod(*gateway) }))?;
            ignore_exists(
                pod.netlink.add_route(&Route { gateway: Some(gateway.addr()), ..from_pod(address.trunc()) }),
            )?;
        }
        routes::add(pod, link, result, &Vec::from_iter(pairs.iter().map(|(_, gateway)| *gateway)))?;

        if self.ip_masq {
            masquerade::add(pod.call, self.ip_masq_backend, &result.ips)?;
        }
        pairs.iter().try_for_each(|(address, _)| sysctl::enable_forwarding(address.addr().is_ipv6()))
    }

    fn verify(&self, pod: &Pod, link: &Link, result: &CniResult) -> Result<()> {
        veth::node_end(pod, link, result)?;
        masquerade::check(pod.call)
    }

    fn clean_node(call: &Call) -> Result<()> {
        masquerade::del(call)
    }

    fn gc(call: &Call) -> Result<()> {
        masquerade::gc(call)
    }
}
