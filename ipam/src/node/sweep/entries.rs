//! Writing the pool entries that nobody else will: when the controller has stopped mirroring, and when a network has
//! left per-address storage.
//!
//! Only the node can add an entry without racing the address's DEL.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures::future::join_all;
use jiff::SignedDuration;

use super::LOCK_TIMEOUT;
use crate::names::{PoolId, reservation_readings};
use crate::node::record::{Holding, Record};
use crate::node::{Node, flat_file};
use crate::protocol::{Claim, Claimed, Mode};
use crate::store::ownership::version_of;
use crate::store::pools::MAX_ENTRIES;
use crate::verdicts::Definition;
use crate::{Error, Storage, lock};

const PERIOD: Duration = Duration::from_secs(2);
/// How long a node waits, at least and at most, for another controller before it does the mirror's work.
const SUCCESSOR_SECONDS: std::ops::Range<u64> = 4..12;
/// A controller that promises to mirror this long after a release has removed its copy.
const MIRROR_LAG: SignedDuration = SignedDuration::from_secs(60);
/// How often, at most, a node with per-address attachments reads the networks' definitions.
const SWITCH_PERIOD: Duration = Duration::from_secs(30);

impl Node {
    pub(super) async fn keep_entries(&self) {
        let wait = Duration::from_secs(fastrand::u64(SUCCESSOR_SECONDS));
        let (mut lapsed, mut filled, mut switched, mut failing) = (None::<Instant>, None, None::<Instant>, false);
        loop {
            let round = async {
                let status = self.controller.status().await?;
                if let Some(promised) = status.promised.filter(|_| status.is_mirroring()) {
                    lock(&self.released_copies).retain(|(at, ..)| promised.duration_since(*at) < MIRROR_LAG);
                    (lapsed, filled) = (None, None);
                } else if lapsed.get_or_insert_with(Instant::now).elapsed() > wait {
                    // An ADD or DEL that began while the promise held may end after the first round.
                    let is_last = lapsed.is_some_and(|since| since.elapsed() > wait + Duration::from_secs(90));
                    if filled != Some(is_last) || !lock(&self.released_copies).is_empty() {
                        self.stand_in_for_mirror().await?;
                        filled = Some(is_last);
                    }
                }
                if switched.is_none_or(|at| at.elapsed() > SWITCH_PERIOD.max(self.sweep.audit_period())) {
                    switched = Some(Instant::now());
                    if let Err(error) = self.leave_per_address_storage().await {
                        tracing::error!("{error}; pool entries cannot be filled in");
                    }
                }
                Ok(())
            };
            self.note_outcome(round.await, &mut failing);
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// Removes the copies of what this node has released, and adds the entries of what it holds.
    async fn stand_in_for_mirror(&self) -> Result<(), Error> {
        let (live, released) = (self.live_records()?, lock(&self.released_copies).clone());
        let mut pools = HashMap::<&PoolId, Vec<_>>::new();
        released.iter().for_each(|(_, owner, _)| _ = pools.entry(&owner.pool).or_default());
        for record in &live {
            for holding in record.holdings.iter().filter(|holding| record.mode_of(holding) == Mode::Mirrored) {
                pools.entry(&holding.pool).or_default().push((record, holding));
            }
        }
        for (pool, mut lacking) in pools {
            if self.controller.read_hint(pool).await?.is_some_and(|hint| hint.too_large) {
                continue;
            }
            let entries = self.store.entries(pool).await?;
            let stale = released.iter().filter(|(_, owner, address)| {
                let is_held = live.iter().any(|record| record.holder.is(&owner.holder));
                owner.pool == *pool
                    && !is_held
                    && entries.get(address).is_some_and(|it| it.is_copy && it.holder == owner.holder)
            });
            let removals = join_all(stale.map(|(_, owner, address)| self.store.collect(owner, *address, true, None)));
            removals.await.into_iter().try_for_each(|removed| removed.map(drop))?;
            lacking.retain(|(record, holding)| {
                entries.get(&holding.address).is_none_or(|it| !it.holder.is(&record.recorded_holder()))
            });
            self.fill_in(lacking, None).await?;
        }
        lock(&self.released_copies).drain(..released.len());
        Ok(())
    }

    /// A node learns of the switch from the networks' definitions, or for a network that has none, from its next ADD.
    async fn leave_per_address_storage(&self) -> Result<(), Error> {
        let records =
            self.own_records(|record| record.network.storage == Storage::PerAddress && record.is_settled())?;
        let mut pools = HashMap::<&PoolId, Vec<_>>::new();
        for record in &records {
            record.holdings.iter().for_each(|holding| pools.entry(&holding.pool).or_default().push((record, holding)));
        }
        if pools.is_empty() {
            return Ok(());
        }
        let defaults = flat_file::installed();
        let (definitions, mut outcome) = (Definition::list(&self.store, defaults.as_ref()).await?, Ok(()));
        for (pool, holdings) in pools {
            // Of two definitions that share a pool and disagree, the one that wants entries wins.
            let defined = definitions.iter().filter(|each| each.uses(pool)).map(|each| each.network.storage);
            let wants_entries = |storage: &Storage| matches!(storage, Storage::Auto | Storage::Pool);
            if let Some(storage) =
                defined.max_by_key(wants_entries).or(self.pools.last_storage(pool)).filter(wants_entries)
            {
                self.sweep.metrics.unfilled.set(holdings.len().try_into().unwrap_or(i64::MAX));
                let filled =
                    async { self.check_room(pool).await.map(|()| self.fill_in(holdings, Some(storage)))?.await };
                outcome = outcome.and(filled.await);
            }
        }
        if outcome.is_ok() {
            self.sweep.metrics.unfilled.set(0);
        }
        outcome
    }

    async fn check_room(&self, pool: &PoolId) -> Result<(), Error> {
        let mut held = 0;
        match self.controller.read_hint(pool).await? {
            Some(hint) if hint.held > 0 => held = usize::try_from(hint.held).unwrap_or(usize::MAX),
            _ => {
                let is_in_pool = |(scope, address): (&str, _)| {
                    scope == pool.network_name && pool.subnet.contains::<&std::net::IpAddr>(&address)
                };
                let count = |found: braid_cluster::Object<_>| {
                    held += reservation_readings(&found.metadata.name).filter(|it| is_in_pool(*it)).count()
                };
                self.store.each_reservation(None, count).await?;
            }
        }
        if held > MAX_ENTRIES { Err(Error::TooManyToFill { pool: pool.name(), held }) } else { Ok(()) }
    }

    /// Gives each holding its entry. The writes to one pool are merged. `storage` becomes that of the records.
    async fn fill_in(&self, mut lacking: Vec<(&Record, &Holding)>, storage: Option<Storage>) -> Result<(), Error> {
        let unfilled = &self.sweep.metrics.unfilled;
        unfilled.set(lacking.len().try_into().unwrap_or(i64::MAX));
        let fill = async |(listed, holding): (&Record, &Holding)| {
            let _lock = self.records.lock(&listed.holder.id, LOCK_TIMEOUT).await?;
            let current = self.records.find(&listed.holder, &listed.network.name)?.filter(Record::is_settled);
            if let Some(record) = current.filter(|record| record.holdings.contains(holding)) {
                self.give_entry(record, holding, storage).await?;
            }
            unfilled.dec();
            Ok::<(), Error>(())
        };
        // Those of one sandbox would only wait for its lock, and the last of many would time out.
        let fill_sandbox = async |holdings: &[(&Record, &Holding)]| {
            for holding in holdings {
                fill(*holding).await?;
            }
            Ok(())
        };
        lacking.sort_by_key(|(record, _)| &record.holder.id);
        let sandboxes = lacking.chunk_by(|(a, _), (b, _)| a.holder.id == b.holder.id);
        join_all(sandboxes.map(fill_sandbox)).await.into_iter().collect()
    }

    async fn give_entry(&self, mut record: Record, holding: &Holding, storage: Option<Storage>) -> Result<(), Error> {
        let Holding { pool, address, .. } = holding;
        let owner = record.ownership(&self.name, pool, Mode::Pool);
        if record.network.storage == Storage::PerAddress {
            // A receipt would tell DEL that there is no entry to remove.
            record.hold(pool, *address, None);
            self.records.save(&record).await?;
            // Operators wait for the label to change, so the entry comes first.
            let reservation = self.store.reservation(&pool.network_name, *address).await?;
            if let Some(found) = reservation.filter(|found| found.spec.containerid == record.recorded_holder().id) {
                self.store.add_entry(&owner, *address, version_of(&found.metadata)).await?;
            }
        }
        match self.store.claim(Claim::of_own_address(), &owner, *address).await? {
            Claimed::Held(receipt) => record.hold(pool, *address, Some(receipt)),
            _ => tracing::error!(pod = record.holder.podref, "{address} has another holder and gets no entry"),
        }
        if record.holdings.iter().all(|holding| holding.receipt().is_some_and(|receipt| receipt.entry)) {
            record.network.storage = storage.unwrap_or(record.network.storage);
        }
        self.records.update(&record)
    }
}
