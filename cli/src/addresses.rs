//! Whereabouts' records, in whichever namespaces they are.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use braid_cluster::{Failure, IpPool, NetworkStatus, Pod, Reservation};
use braid_reconciler::{Definition, Held, Inventory, Policy, Reclaimer, Verdict};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use crate::error::{Error, Result};
use crate::options::Address;
use crate::pods::UNFINISHED;
use crate::session::Session;

/// The records of one namespace. Nearly every cluster keeps them all in one.
pub(crate) struct NamespaceRecords {
    pub(crate) namespace: String,
    pub(crate) reclaimer: Reclaimer,
    pub(crate) inventory: Inventory,
    /// Each leftover's place in the inventory, and its networks.
    leftovers: Vec<(usize, Vec<String>)>,
}

impl NamespaceRecords {
    fn new(namespace: String, reclaimer: Reclaimer, inventory: Inventory) -> Self {
        let is_current = |held: &Held| definitions_of_pool(&inventory, held).any(|each| issues(each, held.address));
        let leftovers = inventory.held.iter().enumerate().filter(|(_, held)| !is_current(held));
        let leftovers = leftovers.map(|(at, held)| (at, networks_of(&inventory, held))).collect();
        Self { namespace, reclaimer, inventory, leftovers }
    }

    /// The records that no network would write as it is defined now, each with the networks that it may be from.
    pub(crate) fn leftovers(&self) -> impl Iterator<Item = (&Held, &[String])> {
        self.leftovers.iter().map(|(at, networks)| (&self.inventory.held[*at], &networks[..]))
    }
}

/// None where Whereabouts is not installed.
pub(crate) async fn namespaces(session: &Session) -> Result<Vec<NamespaceRecords>> {
    let (of_pools, of_reservations) = tokio::try_join!(
        session.list(None, "", |pool: PartialObjectMeta<IpPool>| pool.namespace()),
        session.list(None, "", |reservation: PartialObjectMeta<Reservation>| reservation.namespace()),
    )?;
    let mut namespaces: BTreeSet<_> = of_pools.into_iter().chain(of_reservations).collect();
    if namespaces.is_empty() {
        // Nothing is held yet, and an inventory of any namespace has the ranges.
        namespaces.insert("kube-system".to_owned());
    }
    let mut all = Vec::new();
    for namespace in namespaces {
        let reclaimer = Reclaimer::new(session.client.clone(), &namespace, Policy::default());
        match reclaimer.inventory().await {
            Err(braid_reconciler::Error::NoCrds) => {}
            inventory => all.push(NamespaceRecords::new(namespace, reclaimer, inventory?)),
        }
    }
    trace_leftovers(session, &mut all).await?;
    Ok(all)
}

/// `None` for a user who may not read them, as a tenant may not.
pub(crate) async fn namespaces_if_permitted(session: &Session) -> Result<Option<Vec<NamespaceRecords>>> {
    match namespaces(session).await {
        Err(Error::Api(error) | Error::Store(braid_ipam::Error::Api(error))) if error.failure == Failure::Forbidden => {
            Ok(None)
        }
        read => read.map(Some),
    }
}

/// After an edit, only its pod's network-status tells which network a record is from.
async fn trace_leftovers(session: &Session, namespaces: &mut [NamespaceRecords]) -> Result<()> {
    let mut statuses = HashMap::<String, Vec<NetworkStatus>>::new();
    for records in &*namespaces {
        let in_use =
            records.leftovers().flat_map(|(held, _)| held.users()).filter(|user| records.inventory.pod(user).is_some());
        statuses.extend(in_use.map(|held| (held.holder.podref.clone(), Vec::new())));
    }
    if statuses.is_empty() {
        return Ok(());
    }
    let note = |pod: Pod| {
        statuses.get_mut(&format!("{}/{}", pod.namespace(), pod.name())).map(|status| *status = pod.network_status())
    };
    session.list(None, UNFINISHED, note).await?;
    for NamespaceRecords { inventory, leftovers, .. } in namespaces {
        for (at, networks) in leftovers {
            let held = &inventory.held[*at];
            let is_defined = |entry: &NetworkStatus| inventory.definitions.iter().any(|each| each.name == entry.name);
            let mut entries = held.users().filter_map(|user| statuses.get(&user.holder.podref)).flatten();
            if let Some(entry) = entries.find(|entry| entry.ips.contains(&held.address) && is_defined(entry)) {
                *networks = vec![entry.name.clone()];
            }
        }
    }
    Ok(())
}

/// Whether one of the network's ranges gives out the address.
pub(crate) fn issues(definition: &Definition, address: IpAddr) -> bool {
    definition.network.ranges.iter().any(|range| range.issues(address))
}

fn definitions_of_pool<'a>(inventory: &'a Inventory, held: &'a Held) -> impl Iterator<Item = &'a Definition> {
    inventory.definitions.iter().filter(|each| held.pool.as_ref().is_some_and(|pool| each.uses(pool)))
}

/// The networks that a record may be from: those that give out its address, or else all that use its pool.
pub(crate) fn networks_of(inventory: &Inventory, held: &Held) -> Vec<String> {
    let (issuing, others): (Vec<_>, _) =
        definitions_of_pool(inventory, held).partition(|each| issues(each, held.address));
    if issuing.is_empty() { others } else { issuing }.into_iter().map(|each| each.name.clone()).collect()
}

/// The holders of the address, within the `network_name` and the pod's namespace if the user gave them.
pub(crate) fn holders<'a>(
    namespaces: &'a [NamespaceRecords],
    session: &Session,
    asked: &Address,
) -> Vec<(&'a NamespaceRecords, &'a Held)> {
    let is_asked_for = |held: &Held| {
        held.address == asked.address && asked.network_name.as_ref().is_none_or(|name| *name == held.network_name)
    };
    all(namespaces)
        .filter(|(records, held)| is_asked_for(held) && is_covered(session, &records.inventory, held))
        .collect()
}

pub(crate) fn all(namespaces: &[NamespaceRecords]) -> impl Iterator<Item = (&NamespaceRecords, &Held)> {
    namespaces.iter().flat_map(|records| records.inventory.held.iter().map(move |held| (records, held)))
}

/// That of its pod or its IPAMClaim. Empty if it has neither.
pub(crate) fn namespace_of(held: &Held) -> String {
    let of_pod = || held.pod_name().unwrap_or_default().0.to_owned();
    held.ipam_claim().map_or_else(of_pod, |claim| claim.namespace)
}

/// The MAC of the host for whose sake the address is set aside.
pub(crate) fn foreign_mac(held: &Held) -> Option<&str> {
    Some(&held.owner()?.set_aside.as_ref()?.mac)
}

/// `pod ns/name`, `IPAMClaim ns/name` or `host MAC`.
pub(crate) fn owner_of(held: &Held) -> String {
    match (held.ipam_claim(), foreign_mac(held)) {
        (Some(claim), _) => format!("IPAMClaim {claim}"),
        (None, Some(mac)) => format!("host {mac}"),
        (None, None) => format!("pod {}", held.holder.podref),
    }
}

/// Whether -n leaves the record in. One that is set aside belongs to its networks.
pub(crate) fn is_covered(session: &Session, inventory: &Inventory, held: &Held) -> bool {
    let is_covered = |name: &String| session.target.covers(name.split('/').next().unwrap_or_default());
    session.target.covers(&namespace_of(held))
        || (foreign_mac(held).is_some() && networks_of(inventory, held).iter().any(is_covered))
}

/// Whether an interface may still have the address, so that only `--force` frees it.
pub(crate) fn may_be_live(verdict: &Verdict) -> bool {
    !verdict.may_go()
        && !matches!(verdict, Verdict::Absent { .. } | Verdict::Parked | Verdict::Persistent | Verdict::SetAside { .. })
}

/// A word for scripts to match.
pub(crate) fn state(verdict: &Verdict) -> &'static str {
    match verdict {
        Verdict::InUse => "InUse",
        Verdict::Terminating => "Terminating",
        Verdict::AwaitingNode { .. } => "AwaitingNode",
        Verdict::NodeUnreachable { .. } | Verdict::MaybeOnUnreachableNode { .. } => "NodeUnreachable",
        Verdict::Parked => "Sticky",
        Verdict::SetAside { .. } | Verdict::SetAsideOver => "SetAside",
        Verdict::Persistent => "Persistent",
        Verdict::Anonymous => "Unknown",
        _ => "Leaked",
    }
}

/// `192.0.2.7`, or `192.0.2.7 (network_name blue)`.
pub(crate) fn scoped(address: IpAddr, network_name: &str) -> String {
    if network_name.is_empty() { address.to_string() } else { format!("{address} (network_name {network_name})") }
}

/// As many as a message has room for.
pub(crate) fn first_few<'a>(addresses: impl ExactSizeIterator<Item = &'a IpAddr>) -> String {
    const SHOWN: usize = 5;
    let rest = if addresses.len() > SHOWN { ", ..." } else { "" };
    crate::output::listed(addresses.take(SHOWN), ", ") + rest
}
