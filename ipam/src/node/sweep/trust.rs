//! Whether the store still has what this node wrote.
//!
//! A restore of etcd loses the newest writes first. So one read, of the node's newest address, tells whether any is lost.
//! A node makes it when it starts and whenever the API server has been away, before it issues an address.

use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use braid_cluster::Failure;

use super::audit::Depth;
use crate::node::Node;
use crate::protocol::Holder;
use crate::store::ownership::state_of;
use crate::{Error, lock, progress};

/// After an outage, how long a node leaves the others to claim their live addresses again before it issues any.
const HOLD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Trust(Mutex<Checks>);

#[derive(Default)]
struct Checks {
    /// The count of [interruptions](crate::store::ApiClient::interruptions) at the last check that passed.
    passed: Option<u64>,
    /// Whether the last check found no API server.
    is_outage: bool,
    /// Whether the API server has forbidden a check since the outage began.
    was_forbidden: bool,
    hold_until: Option<Instant>,
}

impl Node {
    pub(in crate::node) async fn wait_until_store_is_trusted(&self) -> Result<(), Error> {
        if lock(&self.sweep.trust.0).passed != Some(self.store.api.interruptions()) {
            self.check_store().await?;
        }
        let hold_until = lock(&self.sweep.trust.0).hold_until;
        if let Some(until) = hold_until.filter(|until| *until > Instant::now()) {
            progress::waiting_for("the other nodes to check their addresses after the API server's outage");
            tokio::time::sleep_until(until.into()).await;
        }
        Ok(())
    }

    /// Audits if the newest address is lost. It fails only for want of the API server.
    pub(super) async fn check_store(&self) -> Result<(), Error> {
        let interruptions = self.store.api.interruptions();
        let checked = async {
            if !self.newest_is_recorded(interruptions).await.map_err(|error| self.busy_if_starting(error))? {
                tracing::warn!("the API server has lost this node's newest address; checking them all");
                self.audit(Depth::Pools, &[]).await?;
            }
            Ok::<_, Error>(())
        };
        let (checked, mut checks) = (checked.await, lock(&self.sweep.trust.0));
        match checked {
            Err(Error::Api(error)) if error.is_transient() => {
                checks.is_outage |= error.failure == Failure::Unavailable && self.controller.is_watched;
                return Err(error.into());
            }
            Err(error) => tracing::warn!("{error}; the next audit will try again"),
            Ok(()) => {}
        }
        checks.passed = Some(interruptions);
        if std::mem::take(&mut checks.is_outage) {
            (checks.hold_until, checks.was_forbidden) = (Some(Instant::now() + HOLD), false);
        }
        Ok(())
    }

    /// An API server that has just started forbids every request until it has read the roles, so the outage lasts until
    /// then. The check needs no permission that an ADD can do without.
    fn busy_if_starting(&self, mut error: Error) -> Error {
        let mut checks = lock(&self.sweep.trust.0);
        if let Error::Api(refusal) = &mut error
            && refusal.failure == Failure::Forbidden
            && checks.is_outage
        {
            if !std::mem::replace(&mut checks.was_forbidden, true) {
                tracing::info!("{refusal}; waiting for the API server to read its roles");
            }
            refusal.failure = Failure::Busy;
        }
        error
    }

    async fn newest_is_recorded(&self, interruptions: u64) -> Result<bool, Error> {
        let live = self.live_records()?;
        let holdings = live.iter().flat_map(|record| record.holdings.iter().map(move |holding| (record, holding)));
        let Some((record, newest)) = holdings.max_by_key(|(_, holding)| holding.claimed) else {
            // A node with no address still has to know when an outage has ended, and any reservation's name will do.
            if interruptions > 0 {
                self.store.reservation("", Ipv4Addr::UNSPECIFIED.into()).await?;
            }
            return Ok(true);
        };
        let is_ours = |holder: &Holder| holder.is(&record.holder);
        Ok(match record.is_pool_only() {
            true => self.store.entries(&newest.pool).await?.get(&newest.address).is_some_and(|it| is_ours(&it.holder)),
            false => {
                let reservation = self.store.reservation(&newest.pool.network_name, newest.address).await?;
                reservation.map(state_of).is_some_and(|it| {
                    let is_successor = it.successor.as_ref().is_some_and(|named| named.is(&record.recorded_holder()));
                    is_ours(&it.holder) || it.has_attachment(&record.holder) || is_successor
                })
            }
        })
    }
}
