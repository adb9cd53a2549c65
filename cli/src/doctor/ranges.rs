//! Ranges that are running out, and pools that are slow or too large.

use std::collections::HashSet;

use braid_cluster::{Failure, Pager};
use braid_cni::json;
use braid_ipam::protocol::Mode;
use braid_ipam::store::hint::{CONTROLLER_LEASE, ControllerStatus, Hint};
use braid_ipam::store::pools::MAX_ENTRIES;
use braid_ipam::verdicts::Owner;
use braid_netconf::whereabouts::Storage;
use braid_reconciler::Policy;
use k8s_openapi::api::coordination::v1::Lease;

use super::view::View;
use super::{Check, Fault};
use crate::addresses;
use crate::error::Result;
use crate::output::{Severity, listed};
use crate::pools::{self, Usage};

/// The API server's work on each write to an IPPool grows with its entries, and by here it outweighs the rest of an ADD.
const LARGE_POOL: usize = 500;
const PER_ADDRESS: &str = "set \"storage\": \"per-address\" once no node runs upstream's Whereabouts";

/// What `braid-controller` does for a pool whose networks leave it the choice.
enum Mirroring {
    Active,
    /// The IPPool is no longer written.
    TooLarge,
    NoController,
    /// It runs, and gives this reason why nodes must write the pool themselves.
    Blocked(String),
}

pub(super) async fn check(view: &View<'_>) -> Result<Vec<Fault>> {
    let mut usage = pools::usage(&view.namespaces);
    usage.retain(|each| !each.networks.is_empty() && each.is_in_chosen_namespace(view.session));
    let mut faults: Vec<_> =
        usage.iter().filter(|each| each.is_nearly_full()).map(|each| nearly_full(view, each)).collect();
    // A pool that outgrew the limit in one step was left with few entries.
    let large = usage.iter().filter(|each| each.entries >= LARGE_POOL || each.used > MAX_ENTRIES as u128);
    let mut reported = HashSet::new();
    for each in large {
        faults.extend(large_pool(view, each).await?.filter(|fault| reported.insert(fault.subject.clone())));
    }
    Ok(faults)
}

fn nearly_full(view: &View<'_>, usage: &Usage) -> Fault {
    let Usage { label, used, size, free, networks, .. } = usage;
    let subject = format!("{label} of {}", listed(networks, ", "));
    let remedy = match &usage.node {
        None => "See who holds them, or widen the range; those in use stay valid:".to_owned(),
        Some(node) => {
            format!("This is the slice of {node}. Move pods to other nodes, or plan a larger node_slice_size:")
        }
    };
    let who = networks.first().map(|name| view.session.kubectl(&["braid", "who", name]));
    Fault {
        check: Check::NearlyFull,
        severity: if *free == 0 { Severity::Error } else { Severity::Warning },
        message: format!("range {subject} is {}% full: {used} of {size} addresses are held", usage.percent()),
        subject,
        remedy,
        commands: who.into_iter().chain(networks.iter().map(|name| view.edit_network(name))).collect(),
    }
}

async fn large_pool(view: &View<'_>, usage: &Usage) -> Result<Option<Fault>> {
    let Usage { pool, entries, networks, .. } = usage;
    let with_storage = |storage| Vec::from_iter(networks.iter().filter(|name| uses_storage(view, name, storage)));
    let [pool_only, pool_storage, auto] = [Storage::PoolOnly, Storage::Pool, Storage::Auto].map(with_storage);
    let fault = |message, remedy, commands| {
        let (check, severity) = (Check::LargePool, Severity::Warning);
        Some(Fault { check, severity, subject: pool.clone(), message, remedy, commands })
    };
    let slow = |cause: &str, remedy, commands| {
        fault(
            format!("IPPool {pool} has {entries} entries, and each one slows every ADD and DEL: {cause}"),
            remedy,
            commands,
        )
    };
    let edit = |names: &[&String]| Vec::from_iter(names.iter().map(|name| view.edit_network(name)));
    if !pool_only.is_empty() {
        let cause = format!("\"enable_overlapping_ranges\" is false in {}", listed(&pool_only, ", "));
        let remedy = "Remove that key, and give networks that reuse a subnet a network_name each. Running pods keep \
                      their addresses:";
        return Ok(slow(&cause, remedy.to_owned(), edit(&pool_only)));
    }
    if !pool_storage.is_empty() {
        let remedy = format!(
            "Set \"storage\": \"auto\", so that braid-controller writes the pool, or {PER_ADDRESS}. Running pods keep \
             their addresses:"
        );
        return Ok(slow(
            &format!("\"storage\" is \"pool\" in {}", listed(&pool_storage, ", ")),
            remedy,
            edit(&pool_storage),
        ));
    }
    if auto.is_empty() {
        return Ok(None);
    }
    Ok(match mirroring(view, usage).await? {
        Mirroring::Active => None,
        Mirroring::TooLarge => fault(
            format!(
                "IPPool {pool} is too large to store and is no longer written, so a rollback to upstream is not possible"
            ),
            format!(
                "Braid is not affected. Before a rollback, bring the pool below {MAX_ENTRIES} addresses, or fewer if \
                 the pods' names are long. If you plan none, {PER_ADDRESS}:"
            ),
            edit(&auto),
        ),
        Mirroring::NoController => slow(
            "no braid-controller mirrors it",
            format!(
                "Install Braid's chart with its controller, or find out why that is not running. Failing that, {PER_ADDRESS}:"
            ),
            vec![view.session.kubectl(&["get", "deployments", "-n", namespace_of(usage)])],
        ),
        Mirroring::Blocked(reason) => slow(
            &format!("braid-controller does not mirror it, because {reason}"),
            "Remove that cause; the controller then takes the pool over by itself.".to_owned(),
            Vec::new(),
        ),
    })
}

/// A network that names no storage has the chart's.
fn uses_storage(view: &View<'_>, network: &str, storage: Storage) -> bool {
    let Some(definition) = view.definitions.get(network) else { return false };
    let names_one = definition.ipam_sections().any(|ipam| json::get(ipam, "storage").is_some_and(|name| name != ""));
    let is_per_address = !names_one && view.workloads.iter().any(|workload| workload.stores_per_address);
    definition.whereabouts.iter().any(|each| each.storage == storage && !(storage == Storage::Auto && is_per_address))
}

async fn mirroring(view: &View<'_>, usage: &Usage) -> Result<Mirroring> {
    let (pager, namespace) =
        (Pager::new(view.session.client.clone(), Policy::default().request_timeout), namespace_of(usage));
    let hint_name = Hint::lease_name(&usage.pool_id);
    let read = |name| pager.get::<Lease, Lease>(Some(namespace), name);
    let (controller, hint) = match tokio::try_join!(read(CONTROLLER_LEASE), read(&hint_name)) {
        Err(error) if error.failure == Failure::Forbidden => return Ok(mirroring_by_records(view, usage)),
        leases => leases?,
    };
    let status = controller.as_ref().map(ControllerStatus::of).unwrap_or_default();
    Ok(match hint.as_ref().and_then(Hint::of) {
        Some(hint) if hint.too_large => Mirroring::TooLarge,
        _ if !status.is_alive() => Mirroring::NoController,
        _ if !status.is_mirroring() => Mirroring::Blocked(status.reason.unwrap_or("it is still starting".to_owned())),
        Some(hint) if hint.mirrored => Mirroring::Active,
        Some(hint) => Mirroring::Blocked(hint.condition),
        None => Mirroring::Blocked("it has not examined the pool yet".to_owned()),
    })
}

/// For a user who may not read Leases. The newest reservation shows how nodes claim addresses at present.
fn mirroring_by_records(view: &View<'_>, usage: &Usage) -> Mirroring {
    let in_pool = addresses::all(&view.namespaces).filter(|(records, held)| {
        records.namespace == namespace_of(usage) && held.pool.as_deref() == Some(&usage.pool_id)
    });
    let reservations = in_pool.filter_map(|(_, held)| held.reservation.as_ref());
    let is_mirrored = |owner: &Owner| owner.mode == Mode::Mirrored;
    match reservations.map(|each| (each.created, each.owner.as_ref().is_some_and(is_mirrored))).max() {
        _ if usage.used > MAX_ENTRIES as u128 => Mirroring::TooLarge,
        Some((_, true)) => Mirroring::Active,
        _ => Mirroring::NoController,
    }
}

fn namespace_of(usage: &Usage) -> &str {
    usage.pool.split_once('/').unwrap_or_default().0
}
