//! Host ports on iptables, in upstream's chains.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use braid_cni::{Call, Result};
use braid_netconf::netfilter::CHAIN_LEN;
use braid_netconf::portmap::Portmap;
use ipnet::IpNet;

use crate::netfilter::iptables::{self, Table, comment, pod_comment, quote_argument};
use crate::owners::Owner;

const DNAT: &str = "CNI-HOSTPORT-DNAT";
const SET_MARK: &str = "CNI-HOSTPORT-SETMARK";
const MASQUERADE: &str = "CNI-HOSTPORT-MASQ";
/// Only releases from before 2018 wrote here.
const OLD_SNAT: &str = "CNI-HOSTPORT-SNAT";
const DEFAULT_MARK_BIT: u8 = 13;
const MULTIPORT_LIMIT: usize = 15;

pub(super) fn add(config: &Portmap, owner: &Owner, target: IpNet) -> Result<()> {
    let chain = chain(owner);
    let marks = config.snat() && config.external_set_mark_chain.is_none();
    let mut shared = vec!["PREROUTING", "OUTPUT", DNAT];
    if marks {
        shared.extend(["POSTROUTING", SET_MARK, MASQUERADE]);
    }
    Table::nat(target.addr().is_ipv6()).edit(&shared, |edit| {
        if marks {
            let mark = format!("{0:#x}/{0:#x}", 1u32 << config.mark_masq_bit.unwrap_or(DEFAULT_MARK_BIT));
            edit.ensure_chain(SET_MARK);
            edit.ensure_last(
                SET_MARK,
                &format!("{} -j MARK --set-xmark {mark}", comment("CNI portfwd masquerade mark")),
            );
            edit.ensure_chain(MASQUERADE);
            edit.ensure_last(MASQUERADE, &format!("-m mark --mark {mark} -j MASQUERADE"));
            edit.ensure_first(
                "POSTROUTING",
                &format!("{} -j {MASQUERADE}", comment("CNI portfwd requiring masquerade")),
            );
        }
        edit.ensure_chain(DNAT);
        for hook in ["PREROUTING", "OUTPUT"] {
            edit.ensure_last(hook, &format!("-m addrtype --dst-type LOCAL -j {DNAT}"));
        }
        edit.reset_chain(&chain, DNAT);
        for (chain, rule) in rules(config, owner, &chain, target) {
            edit.ensure_last(chain, &rule);
        }
    })
}

pub(super) fn is_present(config: &Portmap, owner: &Owner, target: IpNet) -> Result<bool> {
    Table::nat(target.addr().is_ipv6()).has_all(&rules(config, owner, &chain(owner), target))
}

pub(super) fn remove(owner: &Owner) -> Result<()> {
    for table in [Table::nat(false), Table::nat(true)] {
        table.remove_chain(&chain(owner), DNAT)?;
        table.remove_chain(&owner.name("CNI-SN-", CHAIN_LEN), OLD_SNAT)?;
    }
    Ok(())
}

pub(super) fn stale_owners(call: &Call) -> Result<Vec<Owner>> {
    iptables::stale_owners(call, DNAT)
}

fn chain(owner: &Owner) -> String {
    owner.name("CNI-DN-", CHAIN_LEN)
}

/// The pod's own rules, each with its chain.
fn rules<'a>(config: &Portmap, owner: &Owner, chain: &'a str, target: IpNet) -> Vec<(&'a str, String)> {
    // Replies must come back through the node, which those to the pod's own subnet or to 127.0.0.1 would not.
    let masqueraded = match (config.snat(), config.masq_all, target) {
        (false, ..) => vec![],
        (_, true, _) => vec![String::new()],
        (_, _, IpNet::V4(_)) => vec![format!("-s {} ", target.trunc()), "-s 127.0.0.1/32 ".to_owned()],
        (_, _, IpNet::V6(_)) => vec![format!("-s {} ", target.trunc())],
    };
    let set_mark = config.external_set_mark_chain.as_deref().unwrap_or(SET_MARK);
    let mut rules = Vec::new();
    for mapping in config.mappings_to(target) {
        let address = mapping.bound_to().map(|address| format!("-d {address} ")).unwrap_or_default();
        let port = format!("{address}-p {} --dport {}", mapping.protocol.name(), mapping.host_port);
        rules.extend(masqueraded.iter().map(|source| (chain, format!("{source}{port} -j {set_mark}"))));
        let destination = SocketAddr::new(target.addr(), mapping.container_port.get());
        rules.push((chain, format!("{port} -j DNAT --to-destination {destination}")));
    }

    // Upstream's CHECK looks for jumps that list every port, also those bound to the other family.
    let mappings = &config.runtime_config.port_mappings;
    let comment = pod_comment("dnat ", owner);
    let conditions: String = config.conditions(target).iter().map(|text| quote_argument(text) + " ").collect();
    for protocol in mappings.iter().map(|mapping| mapping.protocol).collect::<BTreeSet<_>>() {
        let ports: Vec<_> =
            mappings.iter().filter(|m| m.protocol == protocol).map(|m| m.host_port.to_string()).collect();
        for group in ports.chunks(MULTIPORT_LIMIT).map(|group| group.join(",")) {
            rules.push((
                DNAT,
                format!("-p {} {comment} -m multiport --dports {group} {conditions}-j {chain}", protocol.name()),
            ));
        }
    }
    rules
}
