//! `sbr`: source-based routing, so that replies leave by the interface whose address they carry.

use std::net::IpAddr;
use std::path::Path;

use braid_cni::{Call, CniResult, Error, IpConfig, Result, Undo, quote};
use braid_host::lock::Lock;
use braid_netconf::config::key_or_default;
use braid_netconf::sbr::Sbr;
use braid_netlink::{MAIN_TABLE, Netlink, Route, Rule};
use ipnet::IpNet;
use nix::libc::RTPROT_KERNEL;

use super::ChainedPlugin;
use crate::pod::{Pod, addresses_on};

const FIRST_TABLE: u32 = 100;
/// `default`, `main` and `local`.
const RESERVED_TABLES: std::ops::RangeInclusive<u32> = 253..=255;

impl ChainedPlugin for Sbr {
    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, _undo: &mut Undo<'a>) -> Result<()> {
        if result.ips.is_empty() {
            return Err(Error::config(format!("interface {} has no address for sbr to route by", quote(&call.ifname))));
        }
        let ips = addresses_on(result, &call.ifname);
        let pod = Pod::open(call)?;
        let _lock = lock(call)?;
        // The undoing needs the lock too, so it has a list of its own.
        Undo::on_failure(|undo| match self.table {
            Some(table) => ips.iter().try_for_each(|ip| add_rule(&pod.netlink, ip, table, undo)),
            None => move_routes(&pod.netlink, pod.link()?.index, &ips, undo),
        })
    }

    fn verify(&self, call: &Call, result: &CniResult) -> Result<()> {
        let rules = Pod::open(call)?.netlink.rules()?;
        let has_rule = |ip: &&&IpConfig| rules.iter().any(|rule| selects(rule, &[ip.address], self.table));
        match addresses_on(result, &call.ifname).iter().find(|ip| !has_rule(ip)) {
            Some(ip) => Err(Error::other(format!("the routing rule for source {} is missing", ip.address.addr()))),
            None => Ok(()),
        }
    }

    /// The routes go with the interface.
    fn remove(call: &Call) -> Result<()> {
        let Some(pod) = Pod::find(call)? else { return Ok(()) };
        let _lock = lock(call)?;
        let result = call.prev_result().unwrap_or_default().unwrap_or_default();
        let mut addresses: Vec<_> = addresses_on(&result, &call.ifname).iter().map(|ip| ip.address).collect();
        if let Some(link) = pod.find_link()? {
            addresses.extend(pod.netlink.addresses(&link)?.iter().map(|address| address.net));
        }
        let table = key_or_default(call, "table");
        for rule in pod.netlink.rules()?.iter().filter(|rule| selects(rule, &addresses, table)) {
            rule.source.map_or(Ok(()), |source| pod.netlink.delete_rule(source, rule.table))?;
        }
        Ok(())
    }
}

/// Two interfaces of a pod must not pick the same table. Upstream locks the same file.
fn lock(call: &Call) -> Result<Lock> {
    Ok(Lock::on_existing(Path::new(&call.netns), crate::wait::lock_timeout())?)
}

fn selects(rule: &Rule, addresses: &[IpNet], table: Option<u32>) -> bool {
    addresses.iter().any(|address| rule.source == Some(address.addr().into())) && table.is_none_or(|t| t == rule.table)
}

fn add_rule<'a>(netlink: &'a Netlink, ip: &IpConfig, table: u32, undo: &mut Undo<'a>) -> Result<()> {
    let source = ip.address.addr().into();
    netlink.add_rule(source, table)?;
    undo.push(move || netlink.delete_rule(source, table));
    Ok(())
}

/// Gives each address a table of its own, and takes the link's routes out of the main table.
fn move_routes<'a>(netlink: &'a Netlink, link: u32, ips: &[&IpConfig], undo: &mut Undo<'a>) -> Result<()> {
    let (rules, all) = (netlink.rules()?, netlink.all_routes()?);
    let in_use = |table: &u32| {
        RESERVED_TABLES.contains(table)
            || rules.iter().any(|r| r.table == *table)
            || all.iter().any(|r| r.table == *table)
    };
    let mut routes: Vec<_> = all.iter().filter(|route| route.table == MAIN_TABLE && route.link == link).collect();
    // A gateway must be reachable before a route can use it.
    routes.sort_by_key(|route| route.gateway.is_some());

    // Such a gateway belongs to no one address, and is reached by a route that was added for the purpose.
    let is_outside_subnets = |gateway: IpAddr| {
        let leads_there = |route: &&Route| {
            route.gateway.is_none() && route.protocol != RTPROT_KERNEL && route.destination.contains(&gateway)
        };
        ips.iter().all(|ip| !ip.address.contains(&gateway)) && routes.iter().any(leads_there)
    };

    for (ip, table) in ips.iter().zip((FIRST_TABLE..).filter(|table| !in_use(table))) {
        add_rule(netlink, ip, table, undo)?;
        let belongs = |route: &&&Route| match (route.source, route.gateway) {
            (None, None) => true,
            (None, Some(gateway)) if is_outside_subnets(gateway) => gateway.is_ipv4() == ip.address.addr().is_ipv4(),
            (source, gateway) => source.into_iter().chain(gateway).any(|address| ip.address.contains(&address)),
        };
        let default = ip.gateway.map(|gateway| Route::default_via(gateway, link));
        for route in default.iter().chain(routes.iter().filter(belongs).copied()) {
            let copy = Route { table, ..route.clone() };
            netlink.replace_route(&copy)?;
            undo.push(move || netlink.delete_route(&copy));
        }
    }
    for route in routes.into_iter().rev() {
        netlink.delete_route(route)?;
        let route = route.clone();
        undo.push(move || netlink.add_route(&route));
    }
    Ok(())
}
