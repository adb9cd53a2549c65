//! Host ports on nftables, in upstream's tables.

use std::net::{IpAddr, SocketAddr};

use braid_cni::Result;
use braid_netconf::portmap::Portmap;
use braid_netlink::{NftFamily, NftRule, NftTable};
use ipnet::IpNet;

use crate::netfilter::nft;
use crate::owners::Owner;

const NAME: &str = "cni_hostport";
const PORTS: &str = "hostports";
const MASQUERADING: &str = "masquerading";
/// Only older releases put rules here.
const BOUND_PORTS: &str = "hostip_hostports";

pub(super) fn add(config: &Portmap, owner: &Owner, targets: &[IpNet]) -> Result<()> {
    let comment = nft::comment(&owner.container_id);
    let mut commands = Vec::new();
    for target in targets {
        let ipv6 = target.addr().is_ipv6();
        let (table, present) = (table(ipv6), read(ipv6)?);
        commands.extend(shared_chains(&table, &present, config.snat()));
        let earlier = present.rules.iter().filter(|rule| rule.comment == comment && mentions(rule, target.addr()));
        commands.extend(earlier.map(|rule| nft::delete(&table, rule)));
        for (chain, rule) in rules(config, *target) {
            commands.push(format!("add rule {table} {chain} {rule} comment \"{comment}\""));
        }
    }
    nft::apply(&commands)
}

pub(super) fn is_present(config: &Portmap, owner: &Owner, target: IpNet) -> Result<bool> {
    let comment = nft::comment(&owner.container_id);
    let mut present = read(target.addr().is_ipv6())?.rules;
    present.retain(|rule| rule.comment == comment && mentions(rule, target.addr()));
    let forwarded = config.mappings_to(target).all(|mapping| {
        let port = mapping.host_port.get().to_be_bytes().to_vec();
        present.iter().any(|rule| rule.chain != MASQUERADING && rule.constants.contains(&port))
    });
    Ok(forwarded && (!config.snat() || present.iter().any(|rule| rule.chain == MASQUERADING)))
}

/// A rule's comment names only the container, so `records` tell which belong to its other attachments.
pub(super) fn remove(owner: &Owner, records: &[Owner]) -> Result<()> {
    let comment = nft::comment(&owner.container_id);
    let others: Vec<_> =
        records.iter().filter(|record| !record.is(owner)).flat_map(|record| &record.addresses).collect();
    let is_ours = |rule: &&NftRule| match owner.addresses.as_slice() {
        [] => !others.iter().any(|address| mentions(rule, **address)),
        addresses => addresses.iter().any(|address| mentions(rule, *address)),
    };
    let mut commands = Vec::new();
    for ipv6 in [false, true] {
        let mut rules = read(ipv6)?.rules;
        rules.retain(|rule| {
            rule.comment == comment && [PORTS, BOUND_PORTS, MASQUERADING].contains(&rule.chain.as_str())
        });
        commands.extend(rules.iter().filter(is_ours).map(|rule| nft::delete(&table(ipv6), rule)));
    }
    nft::apply(&commands)
}

fn table(ipv6: bool) -> String {
    format!("{} {NAME}", nft::ip(ipv6))
}

fn read(ipv6: bool) -> Result<NftTable> {
    Ok(NftTable::read(if ipv6 { NftFamily::Ip6 } else { NftFamily::Ip }, NAME)?)
}

fn mentions(rule: &NftRule, address: IpAddr) -> bool {
    rule.constants.contains(&match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    })
}

/// Creates only what is missing. Rewriting a chain makes the kernel wait, and upstream may have put conditions
/// there that its running pods rely on. The flushes make two simultaneous first calls harmless.
fn shared_chains(table: &str, present: &NftTable, snat: bool) -> Vec<String> {
    let mut commands = Vec::new();
    if !["prerouting", "output"].iter().all(|chain| present.rules.iter().any(|rule| rule.chain == *chain)) {
        commands.push(format!("add table {table}"));
        commands.extend([PORTS, BOUND_PORTS, "hostports_all"].map(|chain| format!("add chain {table} {chain}")));
        commands.push(format!("flush chain {table} hostports_all"));
        commands.extend([BOUND_PORTS, PORTS].map(|chain| format!("add rule {table} hostports_all jump {chain}")));
        for hook in ["prerouting", "output"] {
            commands.push(format!("add chain {table} {hook} {{ type nat hook {hook} priority -100; }}"));
            commands.push(format!("flush chain {table} {hook}"));
            commands.push(format!("add rule {table} {hook} fib daddr type local jump hostports_all"));
        }
    }
    if snat && !present.chains.iter().any(|chain| chain == MASQUERADING) {
        commands.push(format!("add chain {table} {MASQUERADING} {{ type nat hook postrouting priority 100; }}"));
    }
    commands
}

/// The pod's own rules, each with its chain.
fn rules(config: &Portmap, target: IpNet) -> Vec<(&'static str, String)> {
    let (ip, pod) = (nft::ip(target.addr().is_ipv6()), target.addr());
    let conditions: String = config.conditions(target).iter().map(|word| format!("{word} ")).collect();
    let mut rules = Vec::new();
    for mapping in config.mappings_to(target) {
        let (protocol, host_port) = (mapping.protocol.name(), mapping.host_port);
        let address = mapping.bound_to().map(|address| format!("{ip} daddr {address} ")).unwrap_or_default();
        let destination = SocketAddr::new(pod, mapping.container_port.get());
        rules.push((PORTS, format!("{conditions}{address}{protocol} dport {host_port} dnat to {destination}")));
        if config.snat() && config.masq_all {
            let forwarded = format!("meta l4proto {protocol} ct status dnat ct original proto-dst {host_port}");
            rules.push((MASQUERADING, format!("{ip} daddr {pod} {forwarded} masquerade")));
        }
    }
    if config.snat() {
        rules.push((MASQUERADING, format!("{ip} saddr {pod} {ip} daddr {pod} masquerade")));
        if pod.is_ipv4() {
            rules.push((MASQUERADING, format!("ip saddr 127.0.0.1 ip daddr {pod} masquerade")));
        }
    }
    rules
}
