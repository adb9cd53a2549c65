//! Reporting the addresses of ranges that applied to this node only under its earlier labels.
//!
//! The pods keep them: a label does not move a cable, and whether they still work is for an operator to say.

use std::collections::HashSet;

use braid_cluster::EventKind;

use crate::node::Node;
use crate::{Error, lock};

impl Node {
    /// Makes no request unless a pod here has a network with a `nodeSelector`.
    pub(super) async fn audit_node_labels(&self) -> Result<(), Error> {
        let records = self.own_records(|record| record.is_settled() && record.network.selects_nodes())?;
        let labelled = if records.is_empty() { Default::default() } else { self.store.node(&self.name).await? };
        let mut misplaced = HashSet::new();
        for record in &records {
            for address in record.holdings.iter().map(|holding| holding.address) {
                let issuing = Vec::from_iter(record.network.ranges.iter().filter(|range| range.issues(address)));
                let still_applies = issuing.iter().any(|range| range.applies_to(|key| labelled.label(key)));
                let Some(range) = issuing.first().filter(|_| !still_applies) else { continue };
                let key = (record.holder.id.clone(), address);
                if !lock(&self.sweep.misplaced).contains(&key) {
                    let message = format!(
                        "{} keeps {address}, though node {} no longer has the labels {} of range {range}; \
                         if the node has moved, delete this pod",
                        record.holder.ifname,
                        self.name,
                        range.node_selector_text()
                    );
                    tracing::warn!(pod = record.holder.podref, "{message}");
                    let podref = &record.holder.podref;
                    self.publish(podref, &record.pod_uid, EventKind::Warning, "NodeLeftRange", &message).await;
                }
                misplaced.insert(key);
            }
        }
        self.sweep.metrics.misplaced.set(misplaced.len().try_into().unwrap_or(i64::MAX));
        *lock(&self.sweep.misplaced) = misplaced;
        Ok(())
    }
}
