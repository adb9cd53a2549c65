//! Ranges that are running out, and pools that have grown slow.

use std::collections::HashSet;

use braid_cni::json;
use braid_netconf::whereabouts::Storage;

use super::view::View;
use super::{Check, Fault};
use crate::networks::Definition;
use crate::output::{Severity, listed};
use crate::pools::{self, Usage};

/// The API server's work on each write to an IPPool grows with its entries, and by here it outweighs the rest of an ADD.
const LARGE_POOL: usize = 500;

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let mut usage = pools::usage(&view.namespaces);
    usage.retain(|each| !each.networks.is_empty() && each.concerns(view.session));
    let mut faults: Vec<_> =
        usage.iter().filter(|each| each.is_nearly_full()).map(|each| nearly_full(view, each)).collect();
    let mut pools = HashSet::new();
    let large = usage.iter().filter(|each| each.entries >= LARGE_POOL).filter_map(|each| large_pool(view, each));
    faults.extend(large.filter(|fault| pools.insert(fault.subject.clone())));
    faults
}

fn nearly_full(view: &View<'_>, usage: &Usage) -> Fault {
    let Usage { label, used, size, free, networks, .. } = usage;
    let subject = format!("{label} of {}", listed(networks, ", "));
    let remedy = match &usage.node {
        None => "Free addresses, or widen the range; those in use stay valid:".to_owned(),
        Some(node) => {
            format!("This is the slice of {node}. Move pods to other nodes, or plan a larger node_slice_size:")
        }
    };
    Fault {
        check: Check::NearlyFull,
        severity: if *free == 0 { Severity::Error } else { Severity::Warning },
        message: format!("range {subject} is {}% full: {used} of {size} addresses are held", usage.percent()),
        subject,
        remedy,
        commands: networks.iter().map(|name| view.edit_network(name)).collect(),
    }
}

fn large_pool(view: &View<'_>, usage: &Usage) -> Option<Fault> {
    let by_default = view.workloads.iter().any(|workload| workload.stores_per_address);
    let writes_pool = |definition: &Definition| {
        let chooses = definition.ipam_sections().any(|ipam| json::get(ipam, "storage").is_some_and(|name| name != ""));
        definition.whereabouts.iter().any(|network| match network.storage {
            Storage::Auto | Storage::Pool => chooses || !by_default,
            other => other == Storage::PoolOnly,
        })
    };
    let networks = usage.networks.iter().filter(|name| view.definitions.get(*name).is_some_and(writes_pool));
    let commands: Vec<_> = networks.map(|name| view.edit_network(name)).collect();
    (!commands.is_empty()).then(|| Fault {
        check: Check::LargePool,
        severity: Severity::Warning,
        subject: usage.pool.clone(),
        message: format!("IPPool {} has {} entries, and each one slows every ADD and DEL", usage.pool, usage.entries),
        remedy:
            "Once no node runs upstream's Whereabouts, set \"storage\": \"per-address\" in the ipam section, and leave \
                 enable_overlapping_ranges on. Running pods keep their addresses:"
                .to_owned(),
        commands,
    })
}
