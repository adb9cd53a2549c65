//! `bridge`: a veth pair into a Linux bridge on the node.

mod gateway;
mod host_routes;

use std::time::Duration;

use braid_cni::{Call, CniResult, Error, Failures, Interface, Result, Undo, quote};
use braid_host::lock::Lock;
use braid_netconf::bridge::{self, Bridge};
use braid_netconf::config::{choose_mac, key_or_default, nonzero};
use braid_netconf::pod_identity::interface_mac;
use braid_netlink::{Link, LinkKind, Netlink, NewLink, PortVlan, Setting};

use super::addressing::{self, ignore_exists};
use super::{Driver, routes, veth};
use crate::netfilter::{masquerade, spoof};
use crate::pod::{Pod, expect, host_interface};
use crate::{owners, sysctl, wait};

const PORT_TIMEOUT: Duration = Duration::from_secs(5);

impl Driver for Bridge {
    const KIND: Option<&'static str> = Some("veth");

    fn create<'a>(&self, pod: &'a Pod, undo: &mut Undo<'a>) -> Result<Vec<Interface>> {
        let mac =
            choose_mac(pod.call, &None, &[&self.args.cni.mac, &self.runtime_config.mac, &interface_mac(pod.call)?])?;
        let vlans = port_vlans(self)?;
        let port = veth::create(pod, nonzero(self.mtu), mac)?;
        if self.macspoofchk {
            spoof::add(pod.call, &port.name, &pod.link()?.mac)?;
        }
        let _lock = lock(self.name())?;
        let bridge = ensure_bridge(self, &pod.host, !vlans.is_empty(), undo)?;
        join(self, &pod.host, &bridge, &port, &vlans)?;
        if self.hairpin_mode || self.port_isolation {
            pod.host.set_bridge_port(&port, self.hairpin_mode, self.port_isolation)?;
        }
        Ok(vec![host_interface(&bridge), host_interface(&port)])
    }

    fn connect(&self, pod: &Pod, link: &Link, result: &mut CniResult) -> Result<()> {
        if self.is_gateway() {
            gateway::fill_in(result, self.is_default_gateway);
        }
        if !self.disable_container_interface {
            // Hairpin and promiscuous modes reflect a probe to its sender; enhanced DAD recognises its own.
            let dad: &[_] =
                if self.enabledad { &[("enhanced_dad", "1"), ("accept_dad", "1")] } else { &[("accept_dad", "0")] };
            addressing::assign(pod, link, &result.ips, dad)?;
            routes::add(pod, link, result, &[])?;
            await_port(pod, link, result)?;
        }
        if self.ip_masq && !result.ips.is_empty() {
            masquerade::add(pod.call, self.ip_masq_backend, &result.ips)?;
        }
        if self.is_gateway() && !result.ips.is_empty() {
            let on_node = gateway::assign(self, &pod.host, result.interfaces[0].mac.parse().ok(), result)?;
            host_routes::add(pod, &on_node, &result.ips)?;
        }
        result.interfaces[0] = host_interface(&pod.host.link(self.name())?);
        Ok(())
    }

    fn verify(&self, pod: &Pod, link: &Link, result: &CniResult) -> Result<()> {
        let bridge = pod.host.link(self.name())?;
        let port = veth::node_end(pod, link, result)?;
        if port.controller != Some(bridge.index) {
            return Err(Error::other(format!("port {} has left bridge {}", quote(&port.name), quote(&bridge.name))));
        }
        if self.promisc_mode {
            expect(&bridge, "promiscuous mode", bridge.promiscuous, true)?;
        }
        if let LinkKind::Bridge { vlan_filtering } = bridge.kind
            && !self.port_vlans()?.is_empty()
        {
            expect(&bridge, "VLAN filtering", vlan_filtering, true)?;
        }
        if self.macspoofchk {
            spoof::check(pod.call)?;
        }
        if result.ips.is_empty() { Ok(()) } else { masquerade::check(pod.call) }
    }

    fn clean_node(call: &Call) -> Result<()> {
        let mut failures = Failures::default();
        if key_or_default(call, "macspoofchk") {
            failures.note(spoof::del(call));
        }
        failures.note(masquerade::del(call));
        failures.note(host_routes::del(call));
        failures.finish()
    }

    fn gc(call: &Call) -> Result<()> {
        let mut failures = Failures::default();
        if key_or_default(call, "macspoofchk") {
            failures.note(spoof::gc());
        }
        failures.note(masquerade::gc(call));
        failures.note(host_routes::gc(call));
        failures.finish()
    }
}

fn ensure_bridge<'a>(config: &Bridge, host: &'a Netlink, vlans: bool, undo: &mut Undo<'a>) -> Result<Link> {
    let name = config.name();
    let bridge = match host.find_link(name)? {
        Some(existing) => existing,
        None => {
            let kind = LinkKind::Bridge { vlan_filtering: false };
            ignore_exists(host.add_link(&NewLink { name, kind, mtu: nonzero(config.mtu), ..NewLink::default() }))?;
            let created = host.link(name)?;
            let unwanted = created.clone();
            undo.push(move || remove_if_unused(host, &unwanted));
            created
        }
    };
    let LinkKind::Bridge { vlan_filtering } = bridge.kind else {
        return Err(Error::config(format!("link {} exists and is not a bridge; change \"bridge\"", quote(name))));
    };
    if vlans && !vlan_filtering {
        host.enable_vlan_filtering(&bridge)?;
    }
    if config.promisc_mode && !bridge.promiscuous {
        host.set(&bridge, &[Setting::Promiscuous(true)])?;
    }
    sysctl::write_best_effort(&format!("ipv6/conf/{name}/accept_ra"), "0");
    if !bridge.up {
        host.set_up(&bridge)?;
    }
    Ok(bridge)
}

fn port_vlans(config: &Bridge) -> Result<Vec<PortVlan>> {
    let for_kernel = |vlan| match vlan {
        bridge::PortVlan::Native(id) => PortVlan::Native(id),
        bridge::PortVlan::Tagged(ids) => PortVlan::Tagged(ids),
    };
    Ok(config.port_vlans()?.into_iter().map(for_kernel).collect())
}

/// Held from finding a bridge until it has our port, so that another pod's failed ADD cannot remove it between.
fn lock(bridge: &str) -> Result<Lock> {
    owners::lock(&format!("bridge-{bridge}"))
}

fn remove_if_unused(host: &Netlink, bridge: &Link) -> Result<()> {
    let _lock = lock(&bridge.name)?;
    if host.links()?.iter().all(|link| link.controller != Some(bridge.index)) {
        host.delete_link(bridge)?;
    }
    Ok(())
}

fn join(config: &Bridge, host: &Netlink, bridge: &Link, port: &Link, vlans: &[PortVlan]) -> Result<()> {
    host.set(port, &[Setting::Controller(Some(bridge))])?;
    if vlans.is_empty() {
        return Ok(());
    }
    if !config.preserve_default_vlan {
        host.clear_port_vlans(port)?;
    }
    Ok(host.add_port_vlans(port, vlans)?)
}

/// The bridge drops a port's frames until the kernel has noticed its carrier.
fn await_port(pod: &Pod, link: &Link, result: &CniResult) -> Result<()> {
    if wait::until(PORT_TIMEOUT, || Ok(veth::node_end(pod, link, result)?.operational))? {
        return Ok(());
    }
    Err(Error::other(format!("the bridge port of {} did not come up in time", quote(&link.name))))
}
