//! CHECK, which changes nothing.

use std::net::IpAddr;

use super::Node;
use super::record::{Holding, Record};
use crate::protocol::Mode;
use crate::store::ownership::state_of;
use crate::{Error, Storage};

impl Node {
    /// The addresses that the API server has wholly recorded for the attachment.
    pub(super) async fn recorded(&self, mut record: Record) -> Result<Vec<IpAddr>, Error> {
        let stored = self.records.find(&record.holder, &record.network.name).ok().flatten();
        record.ipam_claim = stored.and_then(|stored| stored.ipam_claim);
        self.search(&mut record).await?;
        let (us, mut whole) = (&record.recorded_holder(), Vec::new());
        let pool_only = record.network.storage == Storage::PoolOnly;
        for Holding { pool, address, .. } in &record.holdings {
            let entry = self.store.entries(pool).await?.remove(address);
            let entry = entry.filter(|entry| !entry.is_copy || entry.holder.is(us));
            let reservation = match pool_only {
                true => None,
                false => self.store.reservation(&pool.network_name, *address).await?.map(state_of),
            };
            let is_attached = reservation.as_ref().is_some_and(|found| found.has_attachment(&record.holder));
            let is_whole = match (entry, reservation) {
                _ if us.is_ipam_claim() && !is_attached => false,
                (Some(entry), Some(reservation)) => entry.holder.is(us) && reservation.holder.is_namesake(us),
                (Some(entry), None) => entry.holder.is(us) && pool_only,
                (None, Some(reservation)) => reservation.holder.is(us) && reservation.mode != Mode::Pool,
                (None, None) => false,
            };
            whole.extend(is_whole.then_some(*address));
        }
        Ok(whole)
    }
}
