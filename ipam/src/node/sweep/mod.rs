//! The node's own sweep: only the node can tell whether a sandbox is alive.
//!
//! Three loops run side by side, so that a slow one never delays a release:
//!
//! - One collects the [`garbage`] of sandboxes that are gone. It makes no request unless there is some.
//! - One [adopts](adopt) upstream's sandboxes, and [audits](audit) the records of the live ones.
//! - One writes the pool [`entries`] that nobody else will.

mod adopt;
mod audit;
mod conflicts;
mod departures;
mod entries;
mod garbage;
mod handovers;
mod interface;
mod node_labels;
mod trust;

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::Notify;

use self::audit::Depth;
use self::garbage::Cause;
use super::Node;
use super::record::Record;
use crate::store::ownership;
use crate::{Error, Network, Storage, lock};

/// How often the sandboxes are looked at, besides whenever one goes.
const PERIOD: Duration = Duration::from_secs(5);
/// Lets a burst of deletions share one look.
const SETTLE: Duration = Duration::from_millis(250);
/// How often the API server is tried while it is away. The other nodes wait for this one's audit only so long.
const OUTAGE_PERIOD: Duration = Duration::from_secs(1);
/// To list a node's reservations the API server goes through all of them. So the time between audits grows with their
/// number, between these bounds.
const AUDIT_PERIODS: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(300));
const RESERVATIONS_PER_AUDIT_SECOND: u64 = 100;
/// Between audits, the newest reservation is read this often.
const SPOT_CHECK_PERIOD: Duration = Duration::from_secs(20);
/// Entries with no reservation must be confirmed within the reconciler's grace period.
const POOL_ONLY_PERIOD: Duration = Duration::from_secs(60);
/// Whoever has a sandbox's lock for longer is busy with the API server, and the next round will see what came of it.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct State {
    trust: trust::Trust,
    /// Held during an audit.
    auditing: tokio::sync::Mutex<()>,
    /// The seconds between audits, by the number of reservations at the last one.
    audit_seconds: AtomicU64,
    /// The sandboxes and addresses of the conflicts that the last audit left open.
    open_conflicts: Mutex<HashSet<(String, IpAddr)>>,
    handovers: handovers::Awaited,
    /// The sandboxes and addresses whose ranges no longer applied to the node at the last audit.
    misplaced: Mutex<HashSet<(String, IpAddr)>>,
    interrupted: Notify,
    metrics: Metrics,
}

#[derive(Default)]
struct Metrics {
    reclaimed: Family<[(&'static str, &'static str); 1], Counter>,
    adopted: Counter,
    repaired: Counter,
    lost: Counter,
    failures: Counter,
    unfilled: Gauge,
    misplaced: Gauge,
}

impl State {
    pub(super) fn register(&self, registry: &mut Registry) {
        let Metrics { reclaimed, adopted, repaired, lost, failures, unfilled, misplaced } = &self.metrics;
        // A series that starts at 1 shows no increase.
        Cause::ALL.iter().for_each(|cause| _ = reclaimed.get_or_create(&cause.labels()));
        registry.register("reclaimed", "Addresses that the sweep released, by reason", reclaimed.clone());
        for (name, help, counter) in [
            ("adopted", "Addresses that upstream allocated and this node took charge of", adopted),
            ("repaired", "Addresses of live sandboxes whose records were written again", repaired),
            ("lost_addresses", "Addresses of live sandboxes that turned out to have another holder", lost),
            ("sweep_failures", "Sweeps and audits that failed, and will be repeated", failures),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register(
            "unfilled_attachments",
            "Attachments that lack the pool entries which they should have",
            unfilled.clone(),
        );
        registry.register(
            "misplaced_addresses",
            "Addresses of live sandboxes from a range whose nodeSelector no longer matches this node",
            misplaced.clone(),
        );
    }

    fn audit_period(&self) -> Duration {
        let by_size = Duration::from_secs(self.audit_seconds.load(Ordering::Relaxed));
        by_size.clamp(AUDIT_PERIODS.0, AUDIT_PERIODS.1)
    }
}

impl Node {
    /// Runs for as long as the agent does.
    pub(super) async fn sweep_for_ever(&self) {
        let interrupted = || {
            self.store.api.note_interruption();
            self.sweep.interrupted.notify_one();
        };
        tokio::join!(
            self.controller.watch(interrupted),
            self.keep_collecting(),
            self.keep_auditing(),
            self.keep_entries()
        );
    }

    /// Sweeps once for an ADD that has found no address, and says whether any has come free.
    pub(super) async fn make_room(&self, network: &Network) -> bool {
        let depth = if network.storage == Storage::PoolOnly { Depth::Pools } else { Depth::Reservations };
        // The agent may be freeing the very address that is needed, so it is waited for.
        let before = self.records.count();
        let freed = self.audit_and_collect(depth, PERIOD).await.inspect_err(|error| tracing::warn!("{error}"));
        freed.is_ok_and(|count| count > 0) || self.records.count() < before
    }

    /// Lists the node's reservations for both, and returns how many addresses it has let go.
    async fn audit_and_collect(&self, depth: Depth, lock_timeout: Duration) -> Result<usize, Error> {
        let listed = self.store.owned(ownership::NODE, &ownership::digest(&self.name), true).await?;
        let mut owned = Vec::new();
        for (address, owner, metadata) in listed {
            // An IPAMClaim's other attachments are for their own nodes to judge.
            let users = owner.users(&metadata.annotations).into_iter().filter(|user| user.node == self.name);
            owned.extend(users.map(|user| (address, user)));
        }
        let given_up = self.audit(depth, &owned).await;
        Ok(self.collect_garbage(&owned, lock_timeout).await? + given_up?)
    }

    async fn keep_collecting(&self) {
        let (departures, mut failing) = (departures::Departures::start(), false);
        self.records.remove_abandoned_locks();
        loop {
            departures.watch(&self.host);
            self.note_outcome(self.collect_garbage(&[], Duration::ZERO).await.map(drop), &mut failing);
            self.pools.forget_unused();
            if tokio::time::timeout(PERIOD, departures.next()).await.is_ok() {
                tokio::time::sleep(SETTLE).await;
            }
        }
    }

    async fn keep_auditing(&self) {
        let (mut failing, started) = (false, Instant::now());
        // Nodes that were started together drift apart.
        let stretch = 0.8 + 0.2 * fastrand::f64();
        let is_due = |last: Instant, period: Duration| last.elapsed() > period.mul_f64(stretch);
        let (mut checked, mut audited, mut read_pools, mut interruptions) = (started, started, started, None);
        // This needs no API server, so it does not wait for the first audit.
        self.note_outcome(self.upgrade_records().await, &mut failing);
        loop {
            let round = async {
                let now = (Instant::now(), self.store.api.interruptions());
                if is_due(checked, SPOT_CHECK_PERIOD) || interruptions.is_some_and(|known| known != now.1) {
                    checked = now.0;
                    self.check_store().await?;
                }
                let has_pool_only = || self.live_records().is_ok_and(|live| live.iter().any(Record::is_pool_only));
                let is_full = interruptions != Some(now.1)
                    || !lock(&self.sweep.open_conflicts).is_empty()
                    || is_due(read_pools, AUDIT_PERIODS.1)
                    || (is_due(read_pools, POOL_ONLY_PERIOD) && has_pool_only());
                let mut outcome = Ok(());
                if is_full {
                    // All nodes start, or find the API server again, at once. Reads by name cost it less than listings.
                    outcome = self.upgrade_records().await.and(self.adopt().await);
                    outcome = self.audit(Depth::Pools, &[]).await.and(outcome);
                }
                if is_due(audited, self.sweep.audit_period()) {
                    (checked, audited) = (now.0, now.0);
                    outcome = self.audit_and_collect(Depth::Reservations, Duration::ZERO).await.and(outcome);
                    outcome = self.audit_node_labels().await.and(outcome);
                    self.pace_audits().await?;
                }
                if is_full && !outcome.as_ref().is_err_and(Error::is_transient) {
                    (read_pools, interruptions) = (now.0, Some(now.1));
                }
                outcome
            };
            let outcome = round.await;
            let is_away = matches!(&outcome, Err(Error::Api(error)) if error.is_transient());
            self.note_outcome(outcome, &mut failing);
            let _ =
                tokio::time::timeout(if is_away { OUTAGE_PERIOD } else { PERIOD }, self.sweep.interrupted.notified())
                    .await;
        }
    }

    async fn pace_audits(&self) -> Result<(), Error> {
        let status = self.controller.status().await?;
        let count = match status.reservations.filter(|_| status.is_alive()) {
            Some(count) => count,
            None => self.store.count_reservations().await?,
        };
        self.sweep.audit_seconds.store(count / RESERVATIONS_PER_AUDIT_SECOND, Ordering::Relaxed);
        Ok(())
    }

    /// The records of finished ADDs that have had no DEL.
    fn live_records(&self) -> Result<Vec<Record>, Error> {
        self.own_records(Record::is_settled)
    }

    /// Logs the first of a run of failures.
    fn note_outcome(&self, outcome: Result<(), Error>, failing: &mut bool) {
        match &outcome {
            Err(error) if !*failing => tracing::warn!("{error}; the sweep will keep trying"),
            Ok(()) if *failing => tracing::info!("the sweep works again"),
            _ => {}
        }
        *failing = outcome.is_err();
        self.sweep.metrics.failures.inc_by(u64::from(*failing));
    }
}

/// Folds the outcomes of independent steps: the first failure is kept, and only an absent server ends the round.
#[derive(Default)]
struct Round(Option<Error>);

impl Round {
    fn note(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        match outcome {
            Err(error @ Error::Api(_)) if error.is_transient() => return Err(error),
            Err(error) => _ = self.0.get_or_insert(error),
            Ok(()) => {}
        }
        Ok(())
    }

    fn finish(self) -> Result<(), Error> {
        self.0.map_or(Ok(()), Err)
    }
}
