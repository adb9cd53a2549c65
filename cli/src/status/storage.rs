//! Which objects the nodes write for each pool, and why.

use std::collections::HashMap;

use braid_cluster::ApiError;
use braid_cni::json;
use braid_ipam::protocol::Mode;
use braid_ipam::store::hint::{CONTROLLER_LEASE, ControllerStatus, HINT, Hint};
use braid_netconf::whereabouts::Storage;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::Serialize;

use crate::components::Component;
use crate::networks::{Definition, Definitions};
use crate::pools::Usage;
use crate::session::Session;

/// What the controllers have published, by namespace and by `namespace/pool`.
#[derive(Default)]
pub(super) struct Published {
    pub(super) controllers: HashMap<String, ControllerStatus>,
    pub(super) hints: HashMap<String, Hint>,
}

/// The pools that are stored in one way for one reason.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub(super) struct InForce {
    /// The value of `storage`.
    pub(super) setting: &'static str,
    /// `mirrored`, `pool`, `per-address` or `pool-only`.
    pub(super) mode: &'static str,
    pub(super) reason: String,
    /// As `namespace/name`.
    pub(super) pools: Vec<String>,
    #[serde(skip)]
    pub(super) writes: &'static str,
}

impl Published {
    pub(super) async fn load(session: &Session) -> Result<Self, ApiError> {
        let controller = |lease: Lease| Some((lease.namespace()?, ControllerStatus::of(&lease)));
        let hint = |lease: Lease| {
            let hint = Hint::of(&lease)?;
            Some((format!("{}/{}", lease.namespace()?, hint.pool), hint))
        };
        let by_name = format!("metadata.name={CONTROLLER_LEASE}");
        let (controllers, hints) =
            tokio::try_join!(session.list(None, &by_name, controller), session.list_labelled(None, HINT, hint))?;
        Ok(Self { controllers: controllers.into_iter().collect(), hints: hints.into_iter().collect() })
    }
}

/// With no range yet, it is what the first would get. `agent` is the Whereabouts DaemonSet.
pub(super) fn in_force(
    agent: &Component,
    ranges: &[Usage],
    definitions: &Definitions,
    published: &Published,
) -> Vec<InForce> {
    let controller = published.controllers.get(&agent.namespace).cloned().unwrap_or_default();
    let default = match agent.storage.as_deref() {
        Some("pool") => Storage::Pool,
        Some("per-address") => Storage::PerAddress,
        _ => Storage::Auto,
    };
    let decide = |own: Option<Storage>, hint| match agent.is_braid {
        true => explain(own.unwrap_or(default), own.is_some(), &controller, hint),
        false => InForce {
            reason: "upstream's Whereabouts knows no other".into(),
            ..explain(own.filter(|own| *own == Storage::PoolOnly).unwrap_or(Storage::Pool), false, &controller, None)
        },
    };
    let mut all = Vec::<InForce>::new();
    for range in ranges {
        // Until something is held, the ranges do not know which namespace their pools will be in.
        let pool = format!("{}/{}", agent.namespace, range.pool_id.name());
        for definition in range.networks.iter().filter_map(|name| definitions.get(name)) {
            let found = decide(own_setting(definition), published.hints.get(&pool));
            match all
                .iter_mut()
                .find(|each| (each.setting, each.mode, &each.reason) == (found.setting, found.mode, &found.reason))
            {
                Some(same) if same.pools.contains(&pool) => {}
                Some(same) => same.pools.push(pool.clone()),
                None => all.push(InForce { pools: vec![pool.clone()], ..found }),
            }
        }
    }
    let first_hint = Hint { mirrored: true, ..Hint::default() };
    if all.is_empty() {
        all.push(decide(None, Some(&first_hint)));
    }
    all.sort_by_key(|each| std::cmp::Reverse(each.pools.len()));
    all
}

/// `None` if the network leaves it to the chart.
pub(super) fn own_setting(definition: &Definition) -> Option<Storage> {
    let is_set = definition
        .ipam_sections()
        .any(|ipam| json::get(ipam, "storage").and_then(|value| value.as_str()).is_some_and(|value| !value.is_empty()));
    definition
        .whereabouts
        .first()
        .map(|network| network.storage)
        .filter(|storage| is_set || *storage == Storage::PoolOnly)
}

fn explain(storage: Storage, is_networks_own: bool, controller: &ControllerStatus, hint: Option<&Hint>) -> InForce {
    let mode = braid_ipam::node::storage_mode(storage, controller, hint);
    let reason = match (storage, hint) {
        (Storage::PoolOnly, _) => "the network sets enable_overlapping_ranges to false".to_owned(),
        (Storage::Pool | Storage::PerAddress, _) if is_networks_own => "the network sets it".to_owned(),
        (Storage::Pool | Storage::PerAddress, _) => "the chart sets it".to_owned(),
        (Storage::Auto, Some(hint)) if mode == Mode::Mirrored && hint.too_large => {
            "the IPPool is too large to store".to_owned()
        }
        _ if mode == Mode::Mirrored => "the controller mirrors them to the IPPools".to_owned(),
        _ if *controller == ControllerStatus::default() => "no controller has run".to_owned(),
        _ if !controller.is_alive() => "no controller leads".to_owned(),
        _ if !controller.is_mirroring() => {
            controller.reason.clone().unwrap_or_else(|| "the controller is still starting".to_owned())
        }
        (_, Some(hint)) => hint.condition.clone(),
        (_, None) => "the controller has not examined the pool yet".to_owned(),
    };
    let setting = match storage {
        Storage::Auto => "auto",
        Storage::Pool | Storage::PoolOnly => "pool",
        Storage::PerAddress => "per-address",
    };
    let (mode, writes) = match mode {
        Mode::Mirrored => ("mirrored", "only reservations"),
        Mode::Pool => ("pool", "reservations and IPPools"),
        Mode::PerAddress => ("per-address", "only reservations"),
        Mode::PoolOnly => ("pool-only", "only IPPools"),
    };
    InForce { setting, mode, reason, pools: Vec::new(), writes }
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};

    use super::*;

    #[test]
    fn each_mode_comes_with_the_reason_that_decides_it() {
        let (now, earlier) = (Some(Timestamp::now()), Some(Timestamp::now() - SignedDuration::from_mins(5)));
        let mirroring = ControllerStatus { renewed: now, promised: now, ..ControllerStatus::default() };
        let dead = ControllerStatus { renewed: earlier, promised: earlier, ..ControllerStatus::default() };
        let wary =
            ControllerStatus { renewed: now, reason: Some("upstream runs".into()), ..ControllerStatus::default() };
        let mirrored = Hint { mirrored: true, ..Hint::default() };
        let (large, uncovered) = (
            Hint { too_large: true, ..mirrored.clone() },
            Hint { condition: "a bare entry".into(), ..Hint::default() },
        );
        for (storage, controller, hint, mode, reason) in [
            (Storage::Auto, &mirroring, Some(&mirrored), "mirrored", "the controller mirrors"),
            (Storage::Auto, &mirroring, Some(&uncovered), "pool", "a bare entry"),
            (Storage::Auto, &mirroring, None, "pool", "the controller has not examined"),
            (Storage::Auto, &dead, Some(&mirrored), "pool", "no controller leads"),
            (Storage::Auto, &dead, Some(&large), "mirrored", "the IPPool is too large"),
            (Storage::Auto, &wary, Some(&mirrored), "pool", "upstream runs"),
            (Storage::Auto, &ControllerStatus::default(), None, "pool", "no controller has run"),
            (Storage::PerAddress, &mirroring, Some(&mirrored), "per-address", "the chart sets it"),
            (
                Storage::PoolOnly,
                &mirroring,
                Some(&uncovered),
                "pool-only",
                "the network sets enable_overlapping_ranges",
            ),
        ] {
            let found = explain(storage, false, controller, hint);
            assert!(found.mode == mode && found.reason.starts_with(reason), "{found:?}");
        }
    }
}
