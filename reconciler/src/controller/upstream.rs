//! Signs of upstream's Whereabouts, which reads the IPPools as the truth and so cannot live with a mirror.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use braid_netconf::whereabouts::names::pool_readings;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

/// Upstream's ADD can take this long. So can a claim of ours that it has interfered with.
const QUIET: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Upstream {
    /// Its pods in the namespace that have not finished.
    pub(super) pods: BTreeSet<String>,
    /// Which of its Leases was last used, and until when that counts.
    lease: Option<(String, Instant)>,
}

impl Upstream {
    pub(super) fn note_pod(&mut self, name: String, labels: &BTreeMap<String, String>, exists: bool) {
        let has = |key: &str, test: fn(&str) -> bool| labels.get(key).is_some_and(|value| test(value));
        let is_whereabouts = ["name", "app"].iter().any(|key| has(key, |value| value.contains("whereabouts")));
        if exists && is_whereabouts && !has("app.kubernetes.io/part-of", |value| value == "braid") {
            self.pods.insert(name);
        } else {
            self.pods.remove(&name);
        }
    }

    /// `just_changed` is false for a Lease of the first listing, whose own time must tell when it was used.
    pub(super) fn note_lease(&mut self, lease: &Lease, just_changed: bool) {
        let name = lease.name_any();
        // With node slices, the Lease is named after the node's pool.
        if name != "whereabouts" && pool_readings(&name).next().is_none() {
            return;
        }
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref().or(spec.acquire_time.as_ref()));
        let age = renewed.map(|time| Timestamp::now().duration_since(time.0).try_into().unwrap_or_default());
        let left = if just_changed { QUIET } else { QUIET.saturating_sub(age.unwrap_or(QUIET)) };
        if self.lease.as_ref().is_none_or(|(_, until)| *until < Instant::now() + left) {
            self.lease = Some((name, Instant::now() + left));
        }
    }

    pub(super) fn sign(&self) -> Option<String> {
        let lease = self.lease.as_ref().filter(|(_, until)| *until > Instant::now());
        let lease =
            lease.map(|(name, _)| format!("upstream's Whereabouts has used its Lease {name} in the last 2 minutes"));
        self.pods.first().map(|pod| format!("pod {pod} runs upstream's Whereabouts")).or(lease)
    }
}
