//! Upstream's Lease, which we only ever read: it tells when one of upstream's operations has ended.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;

use super::Store;
use crate::Error;

const POLL: Duration = Duration::from_millis(50);
/// Upstream rounds the duration that it writes down to whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
/// Longer than upstream's whole ADD, and than any skew between clocks that TLS would let pass unnoticed for long.
const LONG_DEAD: jiff::SignedDuration = jiff::SignedDuration::from_mins(5);

/// The Lease's resource version, and when we first saw that.
pub(super) type LastChange = Mutex<Option<(String, Instant)>>;

impl Store {
    /// Names the operation that holds the Lease, if one does.
    pub(super) async fn upstream_term(&self, pause_first: bool) -> Result<Option<String>, Error> {
        if pause_first {
            crate::progress::waiting_for("upstream's Whereabouts to release its Lease");
            tokio::time::sleep(POLL).await;
        }
        let leases = self.api.of::<Lease>();
        let Some(lease) = self.api.send("read Lease whereabouts", leases.get_opt("whereabouts")).await? else {
            return Ok(None);
        };
        let (version, spec) = (lease.metadata.resource_version.unwrap_or_default(), lease.spec.unwrap_or_default());

        // As upstream's own contenders do, take a holder to be dead once the record has stood still by our clock.
        let mut last_change = crate::lock(&self.upstream_lease);
        last_change.take_if(|(earlier, _)| *earlier != version);
        let (_, since) = last_change.get_or_insert((version, Instant::now()));
        let duration = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(1).unsigned_abs().into());
        let abandoned = since.elapsed() > duration + ROUNDING
            || spec.renew_time.is_some_and(|renewed| jiff::Timestamp::now().duration_since(renewed.0) > LONG_DEAD);
        let holder = spec.holder_identity.filter(|holder| !holder.is_empty() && !abandoned);
        Ok(holder.map(|holder| format!("{holder} {:?}", spec.acquire_time.map(|time| time.0))))
    }
}
