//! Checking that the API server still has every address that a live sandbox has.
//!
//! It may not: the node was declared dead while it was away, upstream's reconciler ran, or somebody edited the objects.
//! The address is then claimed again. If it has a new holder, the interface here gives way.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use braid_cluster::IpPool;
use braid_host::sandbox::Liveness;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tracing::Instrument;

use super::rivals::PodState;
use super::{Round, Sweep, interface, own};
use crate::agent::wire::span;
use crate::names::PoolId;
use crate::protocol::{Claimed, Holder, Storage};
use crate::record::{Holding, Record};
use crate::{Allocator, Error, absence};

const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// What the API server has of one holding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Found {
    Whole,
    Part,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    Claim,
    /// The address was released with good reason, and the sandbox is to do without it.
    Concede,
}

impl Found {
    fn of(us: &Holder, storage: Storage, reserved: bool, entry: Option<&Holder>) -> Self {
        let entered = entry.is_some_and(|entry| entry.is(us));
        let whole = match storage {
            Storage::Pool => reserved && entered,
            Storage::PerAddress => reserved && (entered || entry.is_none()),
            Storage::PoolOnly => entered,
        };
        match (whole, reserved || entered) {
            (true, _) => Self::Whole,
            (_, true) => Self::Part,
            _ => Self::Nothing,
        }
    }

    /// Claiming for a finished pod would only undo the reconciler's work. Claiming for a deleted pod whose sandbox
    /// cannot be seen would leave no way to release its address.
    fn remedy(self, pod: PodState, liveness: Liveness) -> Remedy {
        match (pod, liveness, self) {
            (PodState::Finished, ..) | (PodState::Gone, Liveness::Unknown, Self::Nothing) => Remedy::Concede,
            _ => Remedy::Claim,
        }
    }
}

impl Sweep {
    pub(super) async fn audit(&self) -> Result<(), Error> {
        // The records are read first, so that the objects cannot be older than the ADDs that are checked against them.
        let live = self.live_records()?;
        if live.is_empty() {
            return Ok(());
        }
        let reserved = own::list(&self.allocator).await?;
        let mut by_pool = HashMap::<&PoolId, Vec<(&Record, IpAddr)>>::new();
        for record in &live {
            record.holdings.iter().for_each(|held| by_pool.entry(&held.pool).or_default().push((record, held.address)));
        }
        let mut round = Round::default();
        for (pool, holdings) in by_pool {
            let entries = self.allocator.store.entries(pool).await?;
            for &(record, address) in &holdings {
                let is_reserved = reserved.iter().any(|(at, marks)| *at == address && marks.holder.is(&record.holder));
                let found = Found::of(&record.holder, record.network.storage, is_reserved, entries.get(&address));
                if found != Found::Whole {
                    let repair = self.repair(record, pool, address, found);
                    round.note(repair.instrument(span(&record.holder, &record.network.name)).await)?;
                }
            }
            round.note(self.vouch(pool, &holdings, &entries).await)?;
        }
        round.finish()
    }

    async fn repair(&self, seen: &Record, pool: &PoolId, address: IpAddr, found: Found) -> Result<(), Error> {
        let Allocator { records, store, node, host, .. } = &*self.allocator;
        let _lock = records.lock(&seen.holder.id, LOCK_PATIENCE).await?;
        let is_it = |holding: &Holding| holding.pool == *pool && holding.address == address;
        let current = records.find(&seen.holder, &seen.network.name)?.filter(Record::is_settled);
        let Some(mut record) = current.filter(|record| record.holdings.iter().any(is_it)) else {
            return Ok(());
        };
        let liveness = record.sandbox.as_ref().map_or(Liveness::Unknown, |sandbox| sandbox.liveness(host));
        if liveness == Liveness::Gone {
            return Ok(());
        }
        let marks = record.marks(node, pool);
        if found.remedy(self.pod_state(&record).await?, liveness) == Remedy::Concede {
            tracing::info!("{address} was released, and its pod has finished or is gone");
            self.take_down(&record, address, liveness);
        } else if let Claimed::Held(receipt) = store.restore(&marks, address).await? {
            tracing::warn!("the records of {address} were missing or incomplete, and are written again");
            self.repaired.inc();
            record.hold(pool, address, Some(receipt));
            return records.update(&record);
        } else {
            // An entry outranks a reservation, whose writer is about to see the entry and back off.
            let entered = store.entries(pool).await?.get(&address).is_some_and(|entry| entry.is(&record.holder));
            if entered {
                tracing::warn!("{address} is in the pool as this sandbox's, but another holder has its reservation");
                return Ok(());
            }
            let Some(rival) = self.rival(&record, pool, address).await? else {
                return Err(Error::Contended(address.to_string()));
            };
            let down = self.take_down(&record, address, liveness);
            // A pod's new sandbox is meant to take its old one's address.
            if rival.pod_uid.is_empty() || rival.pod_uid != record.pod_uid {
                self.report(&record, address, &rival, down).await;
            }
        }
        store.release(&marks, address, None, store.disposal(&marks).await?).await?;
        record.forget(pool, address);
        records.save(&record).await
    }

    /// Says whether the interface had the address, and has it no longer.
    fn take_down(&self, record: &Record, address: IpAddr, liveness: Liveness) -> bool {
        let Some(sandbox) = record.sandbox.as_ref().filter(|_| liveness == Liveness::Alive) else {
            return false;
        };
        let down = interface::take_down(&self.allocator.host, sandbox, &record.holder.ifname, address);
        down.inspect_err(|error| tracing::error!("{error}; the interface keeps {address}")).unwrap_or(false)
    }

    /// An entry with no reservation names no node, so the reconciler would free it some time after its pod is deleted.
    /// Removing the reconciler's note for as long as the sandbox runs keeps that time from coming.
    async fn vouch(
        &self,
        pool: &PoolId,
        holdings: &[(&Record, IpAddr)],
        entries: &BTreeMap<IpAddr, Holder>,
    ) -> Result<(), Error> {
        let Allocator { store, host, .. } = &*self.allocator;
        let runs = |record: &Record| record.sandbox.as_ref().is_some_and(|it| it.liveness(host) == Liveness::Alive);
        let mut keys = Vec::new();
        for (record, address) in holdings.iter().filter(|(it, _)| it.network.storage == Storage::PoolOnly && runs(it)) {
            let entry = entries.get(address).filter(|entry| entry.is(&record.holder));
            keys.extend(entry.map(|entry| absence::key(*address, entry)));
        }
        if keys.is_empty() {
            return Ok(());
        }
        let (pools, name) = (Api::<IpPool>::namespaced(store.client(), store.namespace()), pool.name());
        let stored = store.send(format!("read IPPool {name}"), pools.get_metadata(&name)).await?;
        keys.retain(|key| crate::marks::annotation(&stored.metadata, key).is_some());
        if !keys.is_empty() {
            let removals: Value = keys.into_iter().map(|key| (key, Value::Null)).collect();
            let (patch, options) =
                (Patch::Merge(json!({"metadata": {"annotations": removals}})), PatchParams::default());
            store.send(format!("update IPPool {name}"), pools.patch_metadata(&name, &options, &patch)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_storage_is_whole_with_its_own_objects_and_no_strangers_entry() {
        use Found::*;
        let holder = |id: &str| Holder { id: id.into(), podref: "ns/p".into(), ifname: "net1".into() };
        let (us, heir) = (holder("us"), holder("heir"));
        for (storage, expected) in [
            (Storage::Pool, [Whole, Part, Part, Part, Nothing]),
            (Storage::PerAddress, [Whole, Whole, Part, Part, Nothing]),
            (Storage::PoolOnly, [Whole, Part, Part, Whole, Nothing]),
        ] {
            let states =
                [(true, Some(&us)), (true, None), (true, Some(&heir)), (false, Some(&us)), (false, Some(&heir))];
            assert_eq!(states.map(|(reserved, entry)| Found::of(&us, storage, reserved, entry)), expected);
        }
    }

    #[test]
    fn a_released_address_is_claimed_again_unless_its_pod_finished_or_nothing_is_seen_of_it() {
        for (found, pod, liveness, remedy) in [
            (Found::Nothing, PodState::Live, Liveness::Unknown, Remedy::Claim),
            (Found::Nothing, PodState::Gone, Liveness::Alive, Remedy::Claim),
            (Found::Part, PodState::Gone, Liveness::Unknown, Remedy::Claim),
            (Found::Nothing, PodState::Gone, Liveness::Unknown, Remedy::Concede),
            (Found::Nothing, PodState::Finished, Liveness::Alive, Remedy::Concede),
        ] {
            assert_eq!(found.remedy(pod, liveness), remedy, "{found:?} {pod:?} {liveness:?}");
        }
    }
}
