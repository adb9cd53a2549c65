//! Which ranges give this pod an address on this node, and which address each must give.

use std::net::IpAddr;

use super::Allocation;
use crate::names::PoolId;
use crate::store::sticky::ordinal_of;
use crate::{Error, Range};

/// A range as it applies on this node.
pub(super) struct Target {
    pub(super) pool: PoolId,
    pub(super) range: Range,
    /// The address that the pod asks for, or that its ordinal gives it.
    pub(super) wanted: Option<IpAddr>,
    /// Present with `by_ordinal`.
    pub(super) ordinal: Option<u32>,
}

impl Allocation<'_> {
    pub(super) async fn targets(&self) -> Result<Vec<Target>, Error> {
        let (node, network) = (self.node, &self.record.network);
        let (applies, ordinal) = tokio::try_join!(self.which_ranges_apply(), self.ordinal())?;
        let mut targets = Vec::new();
        for (position, (mut pool, range)) in network.pools(&node.name).into_iter().zip(&network.ranges).enumerate() {
            let (mut range, mut wanted) = (range.clone(), self.wanted.get(position).copied().flatten());
            match (applies[position], wanted) {
                (true, _) => {}
                (false, None) => continue,
                (false, Some(address)) => {
                    let (selector, node) = (range.node_selector_text(), node.name.clone());
                    return Err(Error::RequestedOnOtherNodes { address, selector, node });
                }
            }
            if let Some(ordinal) = ordinal {
                let past_end =
                    || Error::OrdinalPastEnd { ordinal, range: range.to_string(), capacity: range.capacity() };
                wanted = Some(range.nth(ordinal.into()).ok_or_else(past_end)?);
            }
            if network.slice_length.is_some() {
                (pool.subnet, range) = node.slice(network, &range).await?;
            }
            targets.push(Target { pool, range, wanted, ordinal });
        }
        Ok(targets)
    }

    /// The labels are read for each ADD, so that a node that has just been relabelled issues no address of its old range.
    async fn which_ranges_apply(&self) -> Result<Vec<bool>, Error> {
        let (node, network) = (self.node, &self.record.network);
        // A repeated ADD, as in the repair of an interface, keeps its addresses whatever the labels say by then.
        if !network.selects_nodes() || (self.in_use && !self.record.holdings.is_empty()) {
            return Ok(network.ranges.iter().map(|range| self.record.draws_from(range)).collect());
        }
        let labelled = node.store.node(&node.name).await?;
        let applies = Vec::from_iter(network.ranges.iter().map(|range| range.applies_to(|key| labelled.label(key))));
        match network.ranges.first().filter(|_| !applies.contains(&true)) {
            Some(first) => Err(Error::NoRangeForNode { node: node.name.clone(), example: first.node_selector_text() }),
            None => Ok(applies),
        }
    }

    /// The name alone does not tell: a Deployment's pod can have one that ends in digits.
    async fn ordinal(&self) -> Result<Option<u32>, Error> {
        let podref = &self.record.holder.podref;
        if !self.record.network.by_ordinal {
            return Ok(None);
        }
        let ordinal = self.node.store.stateful_set_of(podref).await?.and_then(|_| ordinal_of(podref));
        ordinal.map(Some).ok_or_else(|| Error::NoOrdinal(podref.clone()))
    }
}
