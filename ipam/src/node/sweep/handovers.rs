//! Waiting for another node to [hand over](crate::protocol::succession) a reservation.
//!
//! The address is safe meanwhile, so the ordinary audits are often enough.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::node::Node;
use crate::node::record::{Holding, Record};
use crate::protocol::Holder;
use crate::store::ownership::Ownership;
use crate::{Error, lock};

/// A handover is overdue after this time and two audits of the other node's.
const GRACE: Duration = Duration::from_secs(60);

/// Since when each sandbox has waited for each address, or `None` once the wait has been reported.
#[derive(Default)]
pub(super) struct Awaited(Mutex<HashMap<(String, IpAddr), Option<Instant>>>);

impl Awaited {
    pub(super) fn contains(&self, record: &Record, address: IpAddr) -> bool {
        lock(&self.0).contains_key(&(record.holder.id.clone(), address))
    }

    pub(super) fn keep_only(&self, waiting: &HashSet<(String, IpAddr)>) {
        lock(&self.0).retain(|key, _| waiting.contains(key));
    }
}

impl Node {
    /// Names the record's sandbox as the successor of `other` on `node`, and says whether it is.
    pub(super) async fn await_handover(
        &self,
        record: &Record,
        Holding { pool, address, .. }: &Holding,
        owner: &Ownership,
        (other, node): (Holder, &str),
    ) -> Result<bool, Error> {
        if !self.store.name_successor(owner, *address, other).await? {
            return Ok(false);
        }
        let begin = || {
            tracing::warn!("{address} is reserved on node {node}, which is asked to hand it over");
            Some(Instant::now())
        };
        let is_overdue = lock(&self.sweep.handovers.0)
            .entry((record.holder.id.clone(), *address))
            .or_insert_with(begin)
            .take_if(|since| since.elapsed() > GRACE + 2 * self.sweep.audit_period())
            .is_some();
        if is_overdue && let Some(other) = self.other_holder(record, pool, *address).await? {
            self.report_duplicate(record, *address, &other, false).await;
        }
        Ok(true)
    }
}
