//! `ipMasq`: traffic that leaves a pod's subnet takes the node's address.

use braid_cni::{Call, Error, Failures, IpConfig, Result, quote};
use braid_netconf::config::key_or_default;
use braid_netconf::netfilter::{Backend, CHAIN_LEN};
use braid_netlink::{NftFamily, NftRule, NftTable};
use ipnet::IpNet;

use super::iptables::{self, Table};
use super::{nft, with_backend};
use crate::owners::{Owner, OwnerStore, hash};

const OWNERS: OwnerStore = OwnerStore("masquerade");
const ENTRY: &str = "POSTROUTING";
const NFT_NAME: &str = "cni_plugins_masquerade";
const NFT_TABLE: &str = "inet cni_plugins_masquerade";

pub(crate) fn add(call: &Call, backend: Option<Backend>, ips: &[IpConfig]) -> Result<()> {
    let owner = OWNERS.owner(call)?;
    OWNERS.write(&owner)?;
    let addresses: Vec<_> = ips.iter().map(|ip| ip.address).collect();
    with_backend(backend, |backend| match backend {
        Backend::Iptables => [false, true].into_iter().try_for_each(|ipv6| add_iptables(&owner, ipv6, &addresses)),
        Backend::Nftables => nft::apply(&nft_commands(&owner, &addresses, &read_nft()?)),
    })
}

/// Cleans both back ends, since the choice may have changed since ADD.
pub(crate) fn del(call: &Call) -> Result<()> {
    if !key_or_default::<bool>(call, "ipMasq") {
        return Ok(());
    }
    let owner = OWNERS.owner(call)?;
    let tag = tag(&call.network, &call.ifname, &call.container_id);
    remove_nft(|rule| rule.comment.starts_with(&tag))?;
    remove_iptables(&owner)
}

pub(crate) fn check(call: &Call) -> Result<()> {
    let tag = tag(&call.network, &call.ifname, &call.container_id);
    if !key_or_default::<bool>(call, "ipMasq") || read_nft()?.rules.iter().any(|rule| rule.comment.starts_with(&tag)) {
        return Ok(());
    }
    let jump = format!("-j {}", chain(&OWNERS.owner(call)?));
    for ipv6 in [false, true] {
        if Table::nat(ipv6).chain(ENTRY)?.unwrap_or_default().iter().any(|rule| rule.ends_with(&jump)) {
            return Ok(());
        }
    }
    Err(Error::other(format!("the masquerading rules of {} are missing", quote(&call.ifname))))
}

pub(crate) fn gc(call: &Call) -> Result<()> {
    if !key_or_default::<bool>(call, "ipMasq") {
        return Ok(());
    }
    let valid = call.valid_attachments()?;
    let mut failures = Failures::default();
    let network = format!("{}-", hash(&call.network, 16));
    let tags: Vec<_> = valid.iter().map(|id| tag(&call.network, &id.ifname, &id.container_id)).collect();
    failures.note(remove_nft(|rule| {
        rule.comment.starts_with(&network) && !tags.iter().any(|tag| rule.comment.starts_with(tag))
    }));
    for owner in OWNERS.stale(call)? {
        failures.note(remove_iptables(&owner));
    }
    for owner in failures.note(iptables::stale_owners(call, ENTRY)).unwrap_or_default() {
        failures.note(remove_iptables(&owner));
    }
    failures.finish()
}

fn chain(owner: &Owner) -> String {
    owner.name("CNI-", CHAIN_LEN)
}

fn add_iptables(owner: &Owner, ipv6: bool, addresses: &[IpNet]) -> Result<()> {
    let addresses: Vec<_> = addresses.iter().filter(|address| address.addr().is_ipv6() == ipv6).collect();
    if addresses.is_empty() {
        return Ok(());
    }
    let (chain, comment) = (chain(owner), iptables::pod_comment("", owner));
    let multicast = if ipv6 { "ff00::/8" } else { "224.0.0.0/4" };
    Table::nat(ipv6).edit(&[ENTRY], |edit| {
        edit.reset_chain(&chain, ENTRY);
        for address in &addresses {
            edit.ensure_last(&chain, &format!("-d {} {comment} -j ACCEPT", address.trunc()));
            edit.ensure_last(ENTRY, &format!("-s {} {comment} -j {chain}", IpNet::from(address.addr())));
        }
        edit.ensure_last(&chain, &format!("! -d {multicast} {comment} -j MASQUERADE"));
    })
}

fn remove_iptables(owner: &Owner) -> Result<()> {
    [false, true].into_iter().try_for_each(|ipv6| Table::nat(ipv6).remove_chain(&chain(owner), ENTRY))?;
    OWNERS.remove(owner)
}

/// The start of the comment on an attachment's nftables rules.
fn tag(network: &str, ifname: &str, container_id: &str) -> String {
    format!("{}-{}", hash(network, 16), hash(&format!("{ifname}:{container_id}"), 16))
}

fn read_nft() -> Result<NftTable> {
    Ok(NftTable::read(NftFamily::Inet, NFT_NAME)?)
}

fn nft_commands(owner: &Owner, addresses: &[IpNet], table: &NftTable) -> Vec<String> {
    let mut commands = Vec::new();
    if !table.rules.iter().any(|rule| rule.chain == "postrouting") {
        commands.extend([
            format!("add table {NFT_TABLE}"),
            format!("add chain {NFT_TABLE} masq_checks"),
            format!("add chain {NFT_TABLE} postrouting {{ type nat hook postrouting priority 100; }}"),
            format!("flush chain {NFT_TABLE} postrouting"),
            format!("add rule {NFT_TABLE} postrouting ip daddr 224.0.0.0/4 return"),
            format!("add rule {NFT_TABLE} postrouting ip6 daddr ff00::/8 return"),
            format!("add rule {NFT_TABLE} postrouting goto masq_checks"),
        ]);
    }
    let Owner { network, ifname, container_id, .. } = owner;
    let tag = tag(network, ifname, container_id);
    commands.extend(table.rules.iter().filter(|r| r.comment.starts_with(&tag)).map(|r| nft::delete(NFT_TABLE, r)));
    let comment = nft::comment(&format!("{tag}, net: {network}, if: {ifname}, id: {container_id}"));
    for address in addresses {
        let (ip, source, subnet) = (nft::ip(address.addr().is_ipv6()), address.addr(), address.trunc());
        let rule = format!("{ip} saddr {source} {ip} daddr != {subnet} masquerade comment \"{comment}\"");
        commands.push(format!("add rule {NFT_TABLE} masq_checks {rule}"));
    }
    commands
}

fn remove_nft(unwanted: impl Fn(&NftRule) -> bool) -> Result<()> {
    let rules = read_nft()?.rules.into_iter().filter(|rule| rule.chain == "masq_checks" && unwanted(rule));
    nft::apply(&rules.map(|rule| nft::delete(NFT_TABLE, &rule)).collect::<Vec<_>>())
}
