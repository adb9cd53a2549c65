//! What the API server has received and sent, by its audit log and its own metrics.

use std::collections::BTreeMap;

use braid_testkit::ApiServer;

use super::site::RESERVATIONS;

/// Of a stretch of time. A request is `verb resource`.
pub(super) struct Traffic {
    pub(super) node_requests: Vec<String>,
    pub(super) controller_requests: Vec<String>,
    /// Watch events about reservations, pools and networks, to anyone.
    pub(super) record_events: usize,
    /// Watch events about the hints and the controller's Lease, to anyone.
    pub(super) lease_events: usize,
}

impl Traffic {
    pub(super) fn during<T>(api: &ApiServer, work: impl FnOnce() -> T) -> (T, Self) {
        let before = Self::so_far(api);
        let outcome = work();
        let mut after = Self::so_far(api);
        let traffic = Self {
            node_requests: after.node_requests.split_off(before.node_requests.len()),
            controller_requests: after.controller_requests.split_off(before.controller_requests.len()),
            record_events: after.record_events - before.record_events,
            lease_events: after.lease_events - before.lease_events,
        };
        (outcome, traffic)
    }

    fn so_far(api: &ApiServer) -> Self {
        let events = api.watch_events();
        let about = |plural: &str| events.get(plural).copied().unwrap_or(0);
        Self {
            node_requests: api.requests(),
            controller_requests: api.controller_requests(),
            record_events: [RESERVATIONS, "ippools", "network-attachment-definitions"].map(about).iter().sum(),
            lease_events: about("leases"),
        }
    }
}

/// How many requests there are of each kind, such as `3 create reservations, 1 get pods`.
pub(super) fn kinds(requests: &[String]) -> String {
    let mut counts = BTreeMap::<String, usize>::new();
    for request in requests {
        *counts.entry(request.replace(RESERVATIONS, "reservations").trim().to_owned()).or_default() += 1;
    }
    let kinds = Vec::from_iter(counts.iter().map(|(kind, count)| format!("{count} {kind}")));
    if kinds.is_empty() { "none".to_owned() } else { kinds.join(", ") }
}
