//! Keeping the [absence notes](braid_ipam::store::absence) by which a later pass knows that a grace period is over.

use std::collections::BTreeMap;

use braid_ipam::store::absence;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::pass::{During, Failed, Stage};
use crate::{Held, Inventory, Reclaimer, Verdict};

/// An object's annotations may take 256 KiB, so the rest of a large leak waits for a later pass.
const MAX_NOTES_PER_POOL: usize = 1000;

/// To the second, and never earlier than it was.
fn stamp(time: Timestamp) -> Value {
    json!(Timestamp::from_second(time.as_second() + 1).unwrap_or(time))
}

impl Inventory {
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
    /// Adds or removes the note of a holder that has no pool entry.
    pub(crate) async fn note_reservation(&self, held: &Held, verdict: &Verdict, now: Timestamp) -> Result<(), Failed> {
        let note = match (matches!(verdict, Verdict::Absent { .. }), held.absent_since) {
            _ if held.in_pool => return Ok(()),
            (true, None) => stamp(now),
            (false, Some(_)) => Value::Null,
            _ => return Ok(()),
        };
        let Some(examined) = &held.reservation else { return Ok(()) };
        let changes = json!({absence::key(held.address, &held.holder): note});
        let noted = self.store.annotate_reservation(&held.network_name, held.address, &examined.version, changes).await;
        noted.map(drop).during(Stage::Reservation)
    }
}
