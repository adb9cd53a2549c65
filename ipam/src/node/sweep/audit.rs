//! Checking that the API server still has every address that a live sandbox has.
//!
//! It may not: etcd was restored, the node was declared dead while it was away, upstream's reconciler ran, or somebody
//! edited the objects. The address is then claimed again. If the records name another holder, that is a
//! [conflict](super::conflicts).

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use braid_cluster::IpPool;
use braid_host::sandbox::Liveness;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryFutureExt};
use serde_json::Value;
use tracing::Instrument;

use super::{LOCK_TIMEOUT, Round};
use crate::names::PoolId;
use crate::node::Node;
use crate::node::agent::wire::span;
use crate::node::record::{Holding, Record};
use crate::protocol::conflict::{PodState, Resolution};
use crate::protocol::{Claim, Claimed, Entry, Holder, Mode, succession};
use crate::store::absence;
use crate::store::ownership::{self, Ownership};
use crate::store::pools::Entries;
use crate::{Error, lock};

/// A reservation that names this node.
pub(super) type Owned = (IpAddr, Ownership);

/// What an audit reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Depth {
    Reservations,
    /// The pools too, apart from those in which the node has only mirrored addresses.
    Pools,
}

/// What the API server has of one holding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Found {
    Whole,
    Part,
    Nothing,
    /// The reservation, for which a successor waits.
    Successor,
}

/// How a repair ended.
enum Repaired {
    Kept,
    GivenUp,
    Undecided,
    AwaitsHandover,
}

impl Found {
    /// `entry` is `None` if the pool was not read.
    fn of(us: &Holder, mode: Mode, reserved: bool, entry: Option<Option<&Entry>>) -> Self {
        let entered = entry.flatten().is_some_and(|entry| entry.holder.is(us));
        let whole = match (mode, entry) {
            (Mode::PoolOnly, _) => entered || entry.is_none(),
            (Mode::Mirrored, _) | (_, None) => reserved,
            (Mode::Pool, _) => reserved && entered,
            (Mode::PerAddress, Some(entry)) => reserved && (entered || entry.is_none_or(|entry| entry.is_copy)),
        };
        match (whole, reserved || entered) {
            (true, _) => Self::Whole,
            (_, true) => Self::Part,
            _ => Self::Nothing,
        }
    }

    /// Claiming for a finished pod would only undo the reconciler's work. Claiming for a deleted pod whose sandbox
    /// cannot be seen would leave no way to release its address.
    fn was_rightly_released(self, pod: PodState, liveness: Liveness) -> bool {
        matches!((pod, liveness, self), (PodState::Finished, ..) | (PodState::Gone, Liveness::Unknown, Self::Nothing))
            || (self == Self::Successor && succession::holder_gives_way(pod))
    }
}

impl Node {
    /// Returns how many addresses it gave up. `listed` are reservations that need not be read again.
    pub(super) async fn audit(&self, depth: Depth, listed: &[Owned]) -> Result<usize, Error> {
        let _one_at_a_time = self.sweep.auditing.lock().await;
        // The records are read first, so that the objects cannot be older than the ADDs that are checked against them.
        let live = self.live_records()?;
        let owned = self.read_unlisted(&live, listed.to_vec()).await?;
        let mut by_pool = HashMap::<&PoolId, Vec<(&Record, &Holding)>>::new();
        for record in &live {
            record
                .holdings
                .iter()
                .for_each(|holding| by_pool.entry(&holding.pool).or_default().push((record, holding)));
        }
        let (mut round, mut repairs) = (Round::default(), FuturesUnordered::new());
        for (pool, holdings) in by_pool {
            let has_entries = holdings.iter().any(|(record, holding)| record.mode_of(holding) != Mode::Mirrored);
            let entries =
                if depth == Depth::Pools && has_entries { Some(self.store.entries(pool).await?) } else { None };
            for &(record, holding) in &holdings {
                let is_it = |(address, owner): &&Owned| *address == holding.address && owner.holder.is(&record.holder);
                let owner = owned.iter().find(is_it).map(|(_, owner)| owner);
                let has_moved = |owner: &&Ownership| {
                    owner.attached_to.is_some() && owner.pool != *pool && owner.pool.network_name == pool.network_name
                };
                if let Some(moved) = owner.filter(has_moved) {
                    round.note(self.follow_to_pool(record, holding, &moved.pool).await)?;
                    continue;
                }
                let reserved = owner.map(|owner| owner.mode);
                let entry = entries.as_ref().map(|entries| entries.get(&holding.address));
                let mode = reserved.unwrap_or(record.mode_of(holding));
                let found = match Found::of(&record.recorded_holder(), mode, reserved.is_some(), entry) {
                    _ if owner.is_some_and(|owner| owner.successor.is_some()) => Found::Successor,
                    // A handover writes no entry, and leaves the record's receipt out of date.
                    Found::Whole if self.sweep.handovers.contains(record, holding.address) => Found::Part,
                    found => found,
                };
                if found != Found::Whole {
                    let repair =
                        self.repair(record, holding, found).instrument(span(&record.holder, &record.network.name));
                    repairs.push(async move { ((record.holder.id.clone(), holding.address), repair.await) });
                }
            }
            if let Some(entries) = &entries {
                round.note(self.remove_absence_notes(pool, &holdings, entries).await)?;
            }
        }
        // A repair that is dropped may have a write on its way, so all are waited for.
        let (mut given_up, mut open, mut waiting, mut away) = (0, HashSet::new(), HashSet::new(), Ok(()));
        while let Some((key, outcome)) = repairs.next().await {
            given_up += usize::from(matches!(outcome, Ok(Repaired::GivenUp)));
            waiting.extend(
                matches!(outcome, Ok(Repaired::AwaitsHandover | Repaired::Undecided) | Err(_)).then(|| key.clone()),
            );
            open.extend(matches!(outcome, Ok(Repaired::Undecided)).then_some(key));
            away = away.and(round.note(outcome.map(drop)));
        }
        *lock(&self.sweep.open_conflicts) = open;
        self.sweep.handovers.keep_only(&waiting);
        away?;
        if depth == Depth::Pools {
            let live = self.live_records()?;
            for outcome in join_all(live.iter().map(|record| self.restore_ipam_claim_status(record))).await {
                round.note(outcome)?;
            }
        }
        round.finish().map(|()| given_up)
    }

    /// Adds the reservations of the records' addresses that `owned` lacks.
    async fn read_unlisted(&self, live: &[Record], mut owned: Vec<Owned>) -> Result<Vec<Owned>, Error> {
        let mut reads = Vec::new();
        for record in live.iter().filter(|record| !record.is_pool_only()) {
            for Holding { pool, address, .. } in &record.holdings {
                if !owned.iter().any(|(at, owner)| at == address && owner.holder.is(&record.holder)) {
                    reads.push(self.store.reservation(&pool.network_name, *address).map_ok(|found| (*address, found)));
                }
            }
        }
        for (address, found) in try_join_all(reads).await? {
            let annotations = found.and_then(|found| found.metadata.annotations).unwrap_or_default();
            let users = Ownership::in_annotations(&annotations).map(|owner| owner.users(&annotations));
            owned.extend(users.into_iter().flatten().map(|user| (address, user)));
        }
        Ok(owned)
    }

    async fn repair(&self, listed: &Record, holding: &Holding, found: Found) -> Result<Repaired, Error> {
        let (Holding { pool, address, .. }, store) = (holding, &self.store);
        let _lock = self.records.lock(&listed.holder.id, LOCK_TIMEOUT).await?;
        let current = self.records.find(&listed.holder, &listed.network.name)?.filter(Record::is_settled);
        let Some(mut record) = current.filter(|record| record.holdings.contains(holding)) else {
            return Ok(Repaired::Kept);
        };
        let liveness = record.sandbox.as_ref().map_or(Liveness::Unknown, |sandbox| sandbox.liveness(&self.host));
        if liveness == Liveness::Gone {
            return Ok(Repaired::Kept);
        }
        let owner = record.ownership(&self.name, pool, self.controller.mode_of_held(record.mode_of(holding)).await?);
        let our_pod = self.pod_state(&record).await?;
        if found.was_rightly_released(our_pod, liveness) {
            tracing::info!("{address} was released, and its pod has finished or is gone");
            self.take_down(&record, *address);
        } else {
            let mut displaced = None::<Holder>;
            // The entry and the reservation can name two different holders.
            for _ in 0..3 {
                let claim = displaced.clone().map_or_else(Claim::of_own_address, Claim::displacing);
                let claimed = match (store.claim(claim, &owner, *address).await, displaced.take()) {
                    (Err(Error::OfOtherNode { node, .. }), Some(other)) => {
                        let is_named = self.await_handover(&record, holding, &owner, (other, &node)).await?;
                        if is_named {
                            return Ok(Repaired::AwaitsHandover);
                        }
                        continue;
                    }
                    (claimed, _) => claimed?,
                };
                if let Claimed::Held(receipt) = claimed {
                    tracing::warn!("the records of {address} were missing or incomplete, and are written again");
                    self.sweep.metrics.repaired.inc();
                    record.hold(pool, *address, Some(receipt));
                    return self.records.update(&record).map(|()| Repaired::Kept);
                }
                match self.resolve_conflict(&record, holding, our_pod).await? {
                    Some((Resolution::TakeOver, other)) => displaced = Some(other),
                    Some((Resolution::GiveUp, _)) => return self.give_up(record, holding, &owner).await,
                    Some((Resolution::Wait, _)) => break,
                    None => {}
                }
            }
            return Ok(Repaired::Undecided);
        }
        self.give_up(record, holding, &owner).await
    }

    async fn give_up(&self, mut record: Record, holding: &Holding, owner: &Ownership) -> Result<Repaired, Error> {
        let disposal = self.store.disposal(owner).await?;
        self.store.release(&owner.in_mode(owner.mode.unmirrored()), holding.address, None, disposal).await?;
        record.forget(&holding.pool, holding.address);
        self.records.save(&record).await?;
        self.pools.note_release(&holding.pool, holding.address, false);
        Ok(Repaired::GivenUp)
    }

    /// An entry with no reservation names no node, so the reconciler would free it some time after its pod is deleted.
    /// Removing the reconciler's note for as long as the sandbox runs keeps that time from coming.
    async fn remove_absence_notes(
        &self,
        pool: &PoolId,
        holdings: &[(&Record, &Holding)],
        entries: &Entries,
    ) -> Result<(), Error> {
        let runs =
            |record: &Record| record.sandbox.as_ref().is_some_and(|it| it.liveness(&self.host) == Liveness::Alive);
        let mut keys = Vec::new();
        for (record, Holding { address, .. }) in holdings.iter().filter(|(it, _)| it.is_pool_only() && runs(it)) {
            let entry = entries.get(address).filter(|entry| entry.holder.is(&record.holder));
            keys.extend(entry.map(|entry| absence::key(*address, &entry.holder)));
        }
        if keys.is_empty() {
            return Ok(());
        }
        let (api, name) = (&self.store.api, pool.name());
        let stored = api.send(format!("read IPPool {name}"), api.of::<IpPool>().get_metadata(&name)).await?;
        keys.retain(|key| ownership::annotation(&stored.metadata, key).is_some());
        if keys.is_empty() {
            return Ok(());
        }
        self.store.annotate_pool(&name, keys.into_iter().map(|key| (key, Value::Null)).collect()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_is_whole_with_its_own_objects_and_no_strangers_entry() {
        use Found::*;
        let holder = |id: &str| Holder { id: id.into(), podref: "ns/p".into(), ifname: "net1".into() };
        let (us, heir) = (Entry::of(holder("us")), Entry::of(holder("heir")));
        for (mode, expected) in [
            (Mode::Mirrored, [Whole, Whole, Whole, Part, Nothing]),
            (Mode::Pool, [Whole, Part, Part, Part, Nothing]),
            (Mode::PerAddress, [Whole, Whole, Part, Part, Nothing]),
            (Mode::PoolOnly, [Whole, Part, Part, Whole, Nothing]),
        ] {
            let states =
                [(true, Some(&us)), (true, None), (true, Some(&heir)), (false, Some(&us)), (false, Some(&heir))];
            assert_eq!(states.map(|(reserved, entry)| Found::of(&us.holder, mode, reserved, Some(entry))), expected);
        }
    }

    #[test]
    fn a_released_address_is_claimed_again_unless_its_pod_finished_or_nothing_is_seen_of_it() {
        for (found, pod, liveness, expected) in [
            (Found::Nothing, PodState::Running, Liveness::Unknown, false),
            (Found::Nothing, PodState::Gone, Liveness::Alive, false),
            (Found::Part, PodState::Gone, Liveness::Unknown, false),
            (Found::Nothing, PodState::Gone, Liveness::Unknown, true),
            (Found::Nothing, PodState::Finished, Liveness::Alive, true),
            (Found::Successor, PodState::Gone, Liveness::Alive, true),
            (Found::Successor, PodState::Starting, Liveness::Unknown, false),
        ] {
            assert_eq!(found.was_rightly_released(pod, liveness), expected, "{found:?} {pod:?} {liveness:?}");
        }
    }
}
