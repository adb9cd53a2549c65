//! Publishing each pool's [`Hint`], at a bounded size and rate.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use braid_cluster::{ApiError, Failure};
use braid_ipam::store::hint::{HINT, Hint};
use braid_netconf::whereabouts::address_set::{AddressSet, number};
use braid_netconf::whereabouts::names::PoolId;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};

use super::Controller;
use super::mirror::TOO_LARGE;
use super::state::{PoolState, State};

/// The shortest time between two hints of a pool. The first change after a quiet time is published at once, and so is
/// the start of contention.
const INTERVAL: Duration = Duration::from_secs(1);
/// The same, once an eighth of the addresses that the last hint offered may have gone.
const URGENT_INTERVAL: Duration = Duration::from_millis(200);
/// A hint has the lowest runs of free addresses, up to this many, and the highest of each range.
const MAX_RUNS: usize = 512;
/// How often the pools that nothing names any more are forgotten.
const CLEANUP_PERIOD: Duration = Duration::from_secs(30);

impl Controller {
    pub(super) async fn keep_hints(&self) {
        let (mut cleaned, mut failing) = (Instant::now(), false);
        loop {
            self.state().needs_update |= cleaned.elapsed() > CLEANUP_PERIOD;
            if cleaned.elapsed() > CLEANUP_PERIOD {
                cleaned = Instant::now();
            }
            let published = self.publish_due_hints().await;
            if let Some(error) = published.as_ref().err().filter(|_| !failing) {
                self.note_failure(error);
            }
            failing = published.is_err();
            let since = self.state().hints_failing_since.unwrap_or_else(Instant::now);
            self.state().hints_failing_since = failing.then_some(since);
            // This also bounds the work of a burst of events.
            tokio::time::sleep(if failing { INTERVAL } else { URGENT_INTERVAL / 10 }).await;
            let is_waiting = self.state().pools.values().any(|pool| pool.changes > 0);
            let _ = tokio::time::timeout(
                if is_waiting { URGENT_INTERVAL / 4 } else { CLEANUP_PERIOD },
                self.hints_due.notified(),
            )
            .await;
        }
    }

    async fn publish_due_hints(&self) -> Result<(), ApiError> {
        let (due, unwanted): (Vec<_>, Vec<_>) = {
            let mut state = self.state();
            if !state.is_current() {
                return Ok(());
            }
            let mut unwanted = Vec::new();
            if state.needs_update {
                state.update_pools();
                self.mirror_due.notify_one();
                let wanted: HashSet<_> = state.pools.values().map(|pool| &pool.lease_name).collect();
                unwanted.extend(state.stored_hints.keys().filter(|name| !wanted.contains(name)).cloned());
            }
            (state.pools.iter().filter(|(_, pool)| is_due(pool)).map(|(pool, _)| pool.clone()).collect(), unwanted)
        };
        let (api, leases) = (&self.store.api, self.store.api.of::<Lease>());
        for pool in due {
            self.publish(&pool).await?;
        }
        for name in unwanted {
            match api.send(format!("delete Lease {name}"), leases.delete(&name, &DeleteParams::default())).await {
                Err(error) if error.failure != Failure::NotFound => return Err(error),
                _ => {}
            }
        }
        let mut state = self.state();
        if !state.has_caught_up
            && state.is_current()
            && !state.needs_update
            && state.pools.values().all(|pool| pool.published.is_some())
        {
            state.has_caught_up = true;
            self.status_changed.notify_one();
        }
        Ok(())
    }

    async fn publish(&self, pool: &PoolId) -> Result<(), ApiError> {
        let Some((hint, offered, changes)) = self.state().hint(pool) else { return Ok(()) };
        let (name, text) = (Hint::lease_name(pool), serde_json::json!(hint).to_string());
        let (version, stored) = self.state().stored_hints.get(&name).cloned().unzip();
        let is_changed = stored.as_ref() != Some(&text);
        if is_changed {
            let mut lease = Lease::default();
            (lease.metadata.name, lease.metadata.resource_version) = (Some(name.clone()), version.clone());
            lease.labels_mut().insert(HINT.to_owned(), String::new());
            lease.annotations_mut().insert(HINT.to_owned(), text.clone());
            let (api, leases, options) = (&self.store.api, self.store.api.of::<Lease>(), PostParams::default());
            let action = format!("write the hint of IPPool {}", hint.pool);
            let written = match version {
                Some(_) => api.send(action, leases.replace(&name, &options, &lease)).await,
                None => api.send(action, leases.create(&options, &lease)).await,
            };
            let version = match written {
                // The watch is about to show the other write.
                Err(error) if error.failure == Failure::Conflict => return Ok(()),
                written => written?.resource_version().unwrap_or_default(),
            };
            self.metrics.hint_writes.inc();
            self.state().stored_hints.insert(name, (version, text));
        }
        if let Some(state) = self.state().pools.get_mut(pool) {
            state.is_newly_contended &= !hint.is_contended() && state.changes > changes;
            let last_write = state.published.filter(|_| !is_changed).map_or_else(Instant::now, |(at, _)| at);
            (state.changes, state.published) = (state.changes.saturating_sub(changes), Some((last_write, offered)));
        }
        Ok(())
    }
}

fn is_due(pool: &PoolState) -> bool {
    let interval = |offered| match pool.changes > offered / 8 {
        _ if pool.is_newly_contended => Duration::ZERO,
        true => URGENT_INTERVAL,
        false => INTERVAL,
    };
    pool.examined.is_some()
        && pool.changes > 0
        && pool.published.is_none_or(|(at, offered)| at.elapsed() >= interval(offered))
}

impl State {
    /// The pool's hint, how many addresses it offers, and how many changes it covers. `None` until it is examined.
    fn hint(&self, pool: &PoolId) -> Option<(Hint, u128, u128)> {
        let (state, taken) = (self.pools.get(pool)?, self.reservations.addresses(&pool.network_name));
        let (examined, obstacle) = (state.examined.as_ref()?, self.obstacle(pool)?);
        let (mut free, mut complete, sets) = (AddressSet::default(), true, [taken]);
        for range in &state.ranges {
            let mut runs = range.free_runs(&sets);
            runs.by_ref().take(MAX_RUNS / state.ranges.len()).for_each(|(first, last)| free.insert_run(first, last));
            if runs.next().is_some() {
                complete = false;
                let last = number(range.bounds().1);
                let highest_taken = taken.end_of_last_run(last).filter(|end| *end < last);
                highest_taken.inspect(|end| free.insert_run(end + 1, last));
            }
        }
        let (first, last) = (number(pool.subnet.network()), number(pool.subnet.broadcast()));
        let hint = Hint {
            pool: pool.name(),
            mirrored: obstacle.is_none(),
            too_large: examined.too_large,
            condition: obstacle.or(examined.too_large.then(|| TOO_LARGE.to_owned())).unwrap_or_default(),
            held: taken.count(first, last).try_into().unwrap_or(u64::MAX),
            usage: self.usage(pool).map(|usage| usage.map(|count| count.to_string())),
            free: Hint::encode_free(pool.subnet, &free),
            complete,
            contended: state.contended,
            inheritable: examined.inheritable.clone(),
            separate_networks: self.separate_networks(pool),
        };
        Some((hint, free.count(first, last), state.changes))
    }
}
