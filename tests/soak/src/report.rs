//! What a soak did, as counts that can be added to those of other runs.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde_json::{Value, json};

use crate::{Soak, lock};

/// Pods that were seen running with all their networks, and then deleted.
pub(crate) const LIFECYCLES: &str = "pods.lifecycles";

#[derive(Debug)]
pub struct Report {
    pub seed: u64,
    /// Each name is `GROUP.WHAT`.
    pub counts: BTreeMap<String, usize>,
}

impl Report {
    pub fn lifecycles(&self) -> usize {
        self.counts.get(LIFECYCLES).copied().unwrap_or_default()
    }

    pub fn to_json(&self) -> Value {
        json!({"seed": self.seed, "counts": self.counts})
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (name, count) in &self.counts {
            let (group, what) = name.split_once('.').expect("a count has a group");
            groups.entry(format!("{group}:")).or_default().push(format!("{what} {count}"));
        }
        write!(f, "{:16}{}", "seed:", self.seed)?;
        groups.iter().try_for_each(|(group, counts)| write!(f, "\n{group:16}{}", counts.join(", ")))
    }
}

impl Soak {
    /// What has been done so far.
    pub fn report(&self) -> Report {
        let mut counts = lock(&self.counts).clone();
        let server = self.checker.server();
        let lost = server.leases.unreleased().1.into_iter();
        counts.extend(lost.map(|(fault, count)| (format!("leases-lost.{fault:?}"), count)));
        counts.insert("features.dhcp-declines".into(), server.leases.declines);
        drop(server);
        let expectations = self.checker.expectations();
        counts.insert("features.repaired-pods".into(), expectations.repaired);
        counts.insert("features.addresses-kept".into(), expectations.addresses_kept);
        counts.insert("run.scans".into(), expectations.scans);
        counts.insert("run.seconds".into(), self.started.elapsed().as_secs().try_into().unwrap_or(usize::MAX));
        Report { seed: self.plan.seed, counts }
    }

    pub(crate) fn count(&self, name: &str, more: usize) {
        *lock(&self.counts).entry(name.to_owned()).or_default() += more;
    }

    pub(crate) fn lifecycles(&self) -> usize {
        lock(&self.counts).get(LIFECYCLES).copied().unwrap_or_default()
    }

    /// What has been counted so far proves nothing about this build, so only two sums of it are kept.
    pub(crate) fn put_counts_down_to_last_release(&self) {
        let mut counts = lock(&self.counts);
        let sum = |prefix: &str| -> usize {
            counts.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, count)| count).sum()
        };
        let sums = [("last-release.lifecycles", sum(LIFECYCLES)), ("last-release.faults", sum("faults."))];
        *counts = sums.map(|(name, count)| (name.to_owned(), count)).into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_has_a_line_for_each_group() {
        let counts = [(LIFECYCLES, 9), ("pods.forced", 2), ("faults.CutNode", 1)];
        let report = Report { seed: 7, counts: counts.map(|(name, count)| (name.to_owned(), count)).into() };
        let lines = ["seed:           7", "faults:         CutNode 1", "pods:           forced 2, lifecycles 9"];
        assert_eq!((report.lifecycles(), report.to_string()), (9, lines.join("\n")));
    }
}
