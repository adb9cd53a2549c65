//! `portmap`: forwards ports of the node to the pod.

mod iptables;
mod nftables;

use std::path::Path;

use braid_cni::{Call, CniResult, Error, Failures, Result, Undo};
use braid_netconf::config::key_or_default;
use braid_netconf::netfilter::Backend;
use braid_netconf::portmap::{Portmap, Protocol, RuntimeConfig};
use braid_netlink::Netlink;
use ipnet::IpNet;

use super::ChainedPlugin;
use crate::netfilter::with_backend;
use crate::owners::{Owner, OwnerStore};
use crate::pod::addresses_on;
use crate::sysctl;

const OWNERS: OwnerStore = OwnerStore("portmap");

impl ChainedPlugin for Portmap {
    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()> {
        let targets = targets(self, call, result);
        if targets.is_empty() {
            return Ok(());
        }
        let mut owner = OWNERS.owner(call)?;
        owner.addresses = targets.iter().map(IpNet::addr).collect();
        OWNERS.write(&owner)?;
        undo.push(|| Self::remove(call));
        with_backend(self.backend, |backend| {
            self.check_syntax(backend)?;
            match backend {
                Backend::Iptables => targets.iter().try_for_each(|target| iptables::add(self, &owner, *target)),
                Backend::Nftables => nftables::add(self, &owner, &targets),
            }
        })?;
        targets.iter().try_for_each(|target| let_traffic_reach_rules(self, *target))
    }

    fn verify(&self, call: &Call, result: &CniResult) -> Result<()> {
        let owner = OWNERS.owner(call)?;
        for target in targets(self, call, result) {
            with_backend(self.backend, |backend| {
                let present = match backend {
                    Backend::Iptables => iptables::is_present(self, &owner, target)?,
                    Backend::Nftables => nftables::is_present(self, &owner, target)?,
                };
                let missing =
                    || Error::other(format!("rules that forward host ports to {} are missing", target.addr()));
                present.then_some(()).ok_or_else(missing)
            })?;
        }
        Ok(())
    }

    fn remove(call: &Call) -> Result<()> {
        let owner = OWNERS.owner(call)?;
        // Most pods have no host port, and their DEL should not cost half a dozen processes.
        if owner.addresses.is_empty() && key_or_default::<RuntimeConfig>(call, "runtimeConfig").port_mappings.is_empty()
        {
            return Ok(());
        }
        remove(&owner)
    }

    fn gc(call: &Call) -> Result<()> {
        let mut failures = Failures::default();
        for owner in OWNERS.stale(call)? {
            failures.note(remove(&owner));
        }
        for owner in failures.note(iptables::stale_owners(call)).unwrap_or_default() {
            failures.note(iptables::remove(&owner));
        }
        failures.finish()
    }
}

/// The pod's first address of each family, if there is anything to forward.
fn targets(config: &Portmap, call: &Call, result: &CniResult) -> Vec<IpNet> {
    if config.runtime_config.port_mappings.is_empty() {
        return Vec::new();
    }
    let ips = addresses_on(result, &call.ifname);
    let first = |ipv6| ips.iter().map(|ip| ip.address).find(|address| address.addr().is_ipv6() == ipv6);
    [first(false), first(true)].into_iter().flatten().collect()
}

/// Lets traffic reach the rules. Neither step is undone: both are harmless, and shared with other pods.
fn let_traffic_reach_rules(config: &Portmap, target: IpNet) -> Result<()> {
    let udp: Vec<_> =
        config.mappings_to(target).filter(|m| m.protocol == Protocol::Udp).map(|m| m.host_port.get()).collect();
    if !udp.is_empty()
        && let Err(error) = braid_netlink::delete_udp_flows(target.addr().is_ipv6(), &udp)
    {
        crate::print_to_stderr(format_args!("warning: {error}"));
    }
    // Connections to 127.0.0.1 may leave the node only by a link that allows it.
    let host = Netlink::open()?;
    if config.snat()
        && target.addr().is_ipv4()
        && let Some(route) = host.route_to(target.addr()).unwrap_or_default()
        && let Some(link) = host.link_by_index(route.link)?
    {
        sysctl::ensure(Path::new("ipv4/conf").join(&link.raw_name).join("route_localnet"), "1")?;
    }
    Ok(())
}

/// Cleans both back ends, since the choice may have changed since ADD.
fn remove(owner: &Owner) -> Result<()> {
    let mut failures = Failures::default();
    failures.note(nftables::remove(owner, &OWNERS.of_container(&owner.container_id)?));
    failures.note(iptables::remove(owner));
    failures.finish()?;
    OWNERS.remove(owner)
}
