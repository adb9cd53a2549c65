//! The `filter` table's rules, in upstream's chains.

use std::net::IpAddr;

use braid_cni::Result;
use braid_netconf::firewall::Policy;
use ipnet::IpNet;

use crate::netfilter::iptables::{Edit, Table, comment};

const FORWARD: &str = "FORWARD";
const PODS: &str = "CNI-FORWARD";
const LEAVING: &str = "CNI-ISOLATION-STAGE-1";
const ENTERING: &str = "CNI-ISOLATION-STAGE-2";

/// Admits the addresses, unless there is no `admin` chain because firewalld does that, and isolates a bridge.
/// Only the families in use are touched.
pub(super) fn add(addresses: &[IpAddr], admin: Option<&str>, isolation: Option<(&str, Policy)>) -> Result<()> {
    let mut chains = vec![FORWARD];
    chains.extend(admin.into_iter().flat_map(|admin| [PODS, admin]));
    chains.extend(isolation.into_iter().flat_map(|_| [LEAVING, ENTERING]));
    for (table, addresses) in by_family(addresses).filter(|_| chains.len() > 1) {
        table.edit(&chains, |edit| {
            if let Some(admin) = admin {
                edit.ensure_chain(PODS);
                edit.ensure_chain(admin);
                jumps(admin).iter().for_each(|(chain, rule)| edit.ensure_first(chain, rule));
                addresses.iter().copied().flat_map(accept_rules).for_each(|rule| edit.ensure_last(PODS, &rule));
            }
            if let Some((bridge, policy)) = isolation {
                isolate(edit, bridge, policy);
            }
        })?;
    }
    Ok(())
}

pub(super) fn accepts(address: IpAddr, admin: &str) -> Result<bool> {
    Table::filter(address.is_ipv6()).has_all(&[jumps(admin), accept_rules(address).map(|rule| (PODS, rule))].concat())
}

/// The shared chains and a bridge's isolation stay, as the bridge does.
pub(super) fn remove(addresses: &[IpAddr]) -> Result<()> {
    for (table, addresses) in by_family(addresses) {
        let is_ours = |constant: &Vec<u8>| addresses.iter().any(|address| octets(*address) == *constant);
        table.require_program_for(|rule| rule.chain == PODS && rule.constants.iter().any(is_ours))?;
        let rules: Vec<_> = addresses.into_iter().flat_map(accept_rules).collect();
        if table.chain(PODS)?.is_some() {
            table.edit(&[PODS], |edit| edit.remove(PODS, |rule| rules.iter().any(|ours| ours == rule)))?;
        }
    }
    Ok(())
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn by_family(addresses: &[IpAddr]) -> impl Iterator<Item = (Table, Vec<IpAddr>)> {
    let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = addresses.iter().partition(|address| address.is_ipv4());
    [(Table::filter(false), v4), (Table::filter(true), v6)].into_iter().filter(|(_, addresses)| !addresses.is_empty())
}

fn jumps(admin: &str) -> [(&'static str, String); 2] {
    [
        (FORWARD, format!("{} -j {PODS}", comment("CNI firewall plugin rules"))),
        (PODS, format!("{} -j {admin}", comment("CNI firewall plugin admin overrides"))),
    ]
}

fn accept_rules(address: IpAddr) -> [String; 2] {
    let address = IpNet::from(address);
    [format!("-d {address} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"), format!("-s {address} -j ACCEPT")]
}

/// Two stages keep the number of rules linear in the number of bridges.
fn isolate(edit: &mut Edit, bridge: &str, policy: Policy) {
    let named = |policy| comment(&format!("CNI firewall plugin rules (ingressPolicy: {policy})"));
    let own = named(if policy == Policy::Isolated { "isolated" } else { "same-bridge" });
    let shared = named("same-bridge|isolated");
    for chain in [LEAVING, ENTERING] {
        edit.ensure_chain(chain);
        edit.ensure_last(chain, &format!("{shared} -j RETURN"));
    }
    edit.ensure_first(FORWARD, &format!("{shared} -j {LEAVING}"));
    edit.ensure_first(LEAVING, &format!("-i {bridge} ! -o {bridge} {own} -j {ENTERING}"));
    if policy == Policy::Isolated {
        edit.ensure_first(LEAVING, &format!("-i {bridge} -o {bridge} {own} -j DROP"));
    }
    edit.ensure_first(ENTERING, &format!("-o {bridge} {shared} -j DROP"));
}
