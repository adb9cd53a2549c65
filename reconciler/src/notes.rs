//! Keeping the [absence notes](braid_ipam::absence) by which a later pass knows that a grace period is over.

use std::collections::BTreeMap;

use braid_cluster::{Failure, IpPool, Reservation, request};
use braid_ipam::absence;
use braid_ipam::names::reservation_name;
use jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Map, Value, json};

use crate::pass::{During, Failed, Stage};
use crate::{Held, Reclaimer, Survey, Verdict};

/// Every node watches the pools' metadata, so the rest of a large leak waits for a later pass.
const MAX_NOTES_PER_POOL: usize = 1000;

/// To the second, and never earlier than it was.
fn stamp(time: Timestamp) -> Value {
    json!(Timestamp::from_second(time.as_second() + 1).unwrap_or(time))
}

impl Survey {
    /// The annotations to change on each pool, by its name. Every note but those of waiting holders is removed.
    pub(crate) fn pool_notes(&self) -> BTreeMap<String, Map<String, Value>> {
        let removals = |keys: &Vec<String>| keys.iter().map(|key| (key.clone(), Value::Null)).collect();
        let mut changes: BTreeMap<_, Map<_, _>> =
            self.notes.iter().map(|(pool, keys)| (pool.clone(), removals(keys))).collect();
        let mut absent: Vec<_> = (self.held.iter().filter(|held| held.in_pool))
            .filter(|held| matches!(self.verdict(held), Verdict::Absent { .. }))
            .filter_map(|held| Some((held.pool.as_ref()?.name(), held)))
            .collect();
        absent.sort_by(|(a, first), (b, second)| {
            (a, first.absent_since.is_none()).cmp(&(b, second.absent_since.is_none()))
        });
        for (pool, held) in absent.chunk_by(|a, b| a.0 == b.0).flat_map(|pool| pool.iter().take(MAX_NOTES_PER_POOL)) {
            let (changes, key) = (changes.entry(pool.clone()).or_default(), absence::key(held.address, &held.holder));
            match held.absent_since {
                Some(_) => changes.remove(&key),
                None => changes.insert(key, stamp(self.taken)),
            };
        }
        changes.retain(|_, changes| !changes.is_empty());
        changes
    }
}

impl Reclaimer {
    pub(crate) async fn annotate_pool(&self, name: &str, changes: Map<String, Value>) -> Result<(), Failed> {
        let pools = Api::<IpPool>::namespaced(self.store.client(), self.store.namespace());
        // The reply would otherwise name the manager of every entry.
        let patch = Patch::Merge(json!({"metadata": {"annotations": changes, "managedFields": [{}]}}));
        let options = PatchParams::default();
        match request(
            format!("update IPPool {name}"),
            self.policy.request_timeout,
            pools.patch_metadata(name, &options, &patch),
        )
        .await
        {
            Err(error) if error.failure == Failure::NotFound => Ok(()),
            written => written.map(drop).during(Stage::Pool),
        }
    }

    /// Adds or removes the note of a holder that has no pool entry.
    pub(crate) async fn note_reservation(&self, held: &Held, verdict: &Verdict, seen: Timestamp) -> Result<(), Failed> {
        let note = match (matches!(verdict, Verdict::Absent { .. }), held.absent_since) {
            _ if held.in_pool => return Ok(()),
            (true, None) => stamp(seen),
            (false, Some(_)) => Value::Null,
            _ => return Ok(()),
        };
        self.annotate_reservation(held, json!({absence::key(held.address, &held.holder): note})).await.map(drop)
    }

    /// Says whether the reservation was still the one that was examined.
    pub(crate) async fn annotate_reservation(&self, held: &Held, changes: Value) -> Result<bool, Failed> {
        let Some(examined) = &held.reservation else { return Ok(false) };
        let reservations = Api::<Reservation>::namespaced(self.store.client(), self.store.namespace());
        let metadata = json!({"resourceVersion": examined.version.resource_version, "annotations": changes});
        let (name, patch) =
            (reservation_name(&held.network_name, held.address), Patch::Merge(json!({"metadata": metadata})));
        let options = PatchParams::default();
        let call = reservations.patch_metadata(&name, &options, &patch);
        match std::convert::identity(request(format!("update reservation {name}"), self.policy.request_timeout, call))
            .await
        {
            Err(error) if matches!(error.failure, Failure::Conflict | Failure::NotFound) => Ok(false),
            written => written.map(|_| true).during(Stage::Reservation),
        }
    }
}
