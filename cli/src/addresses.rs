//! Whereabouts' records, in whichever namespaces they are.

use std::collections::BTreeSet;
use std::net::IpAddr;

use braid_cluster::{IpPool, Reservation};
use braid_reconciler::{Held, Inventory, Policy, Reclaimer, Verdict};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use crate::error::Result;
use crate::options::Address;
use crate::session::Session;

/// The records of one namespace. Nearly every cluster keeps them all in one.
pub(crate) struct NamespaceRecords {
    pub(crate) namespace: String,
    pub(crate) reclaimer: Reclaimer,
    pub(crate) inventory: Inventory,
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
            inventory => all.push(NamespaceRecords { namespace, inventory: inventory?, reclaimer }),
        }
    }
    Ok(all)
}

/// The holders of the address, within the `network_name` and the pod's namespace if the user gave them.
pub(crate) fn holders<'a>(
    namespaces: &'a [NamespaceRecords],
    session: &Session,
    asked: &Address,
) -> Vec<(&'a NamespaceRecords, &'a Held)> {
    let is_asked_for = |held: &Held| {
        held.address == asked.address
            && asked.network_name.as_ref().is_none_or(|name| *name == held.network_name)
            && session.target.covers(namespace_of(held))
    };
    all(namespaces).filter(|(_, held)| is_asked_for(held)).collect()
}

pub(crate) fn all(namespaces: &[NamespaceRecords]) -> impl Iterator<Item = (&NamespaceRecords, &Held)> {
    namespaces.iter().flat_map(|records| records.inventory.held.iter().map(move |held| (records, held)))
}

pub(crate) fn namespace_of(held: &Held) -> &str {
    held.pod_name().map_or("", |(namespace, _)| namespace)
}

/// Whether an interface may still have the address, so that only `--force` frees it.
pub(crate) fn may_be_live(verdict: &Verdict) -> bool {
    !verdict.may_go() && !matches!(verdict, Verdict::Absent { .. } | Verdict::Parked | Verdict::SetAside { .. })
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
        Verdict::Anonymous => "Unknown",
        _ => "Leaked",
    }
}

/// `192.0.2.7`, or `192.0.2.7 (network_name blue)`.
pub(crate) fn scoped(address: IpAddr, network_name: &str) -> String {
    if network_name.is_empty() { address.to_string() } else { format!("{address} (network_name {network_name})") }
}
