//! Which ranges give this pod an address on this node, and which address each must give.

use std::net::IpAddr;

use super::Allocation;
use crate::names::PoolId;
use crate::node::record::Holding;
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
        let (wanted, mut targets) = (self.place_requests(&applies)?, Vec::new());
        for (position, (mut pool, range)) in network.pools(&node.name).into_iter().zip(&network.ranges).enumerate() {
            if !applies[position] {
                continue;
            }
            let (mut range, mut wanted) = (range.clone(), wanted[position]);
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

    /// For each range, the address that the pod asks for. The plugin has placed them without knowing the node's labels,
    /// and several ranges may issue one address.
    fn place_requests(&self, applies: &[bool]) -> Result<Vec<Option<IpAddr>>, Error> {
        let ranges = &self.record.network.ranges;
        let mut placed = Vec::from_iter((0..ranges.len()).map(|at| self.wanted.get(at).copied().flatten()));
        for from in (0..ranges.len()).filter(|&at| !applies[at]) {
            let Some(address) = placed[from].take() else { continue };
            let Some(to) =
                (0..ranges.len()).find(|&at| applies[at] && placed[at].is_none() && ranges[at].issues(address))
            else {
                let (selector, node) = (ranges[from].node_selector_text(), self.node.name.clone());
                return Err(Error::RequestedOnOtherNodes { address, selector, node });
            };
            placed[to] = Some(address);
        }
        Ok(placed)
    }

    /// The labels are read for each ADD, so that a node that has just been relabelled issues no address of its old range.
    async fn which_ranges_apply(&self) -> Result<Vec<bool>, Error> {
        let (node, network) = (self.node, &self.record.network);
        // A repeated ADD, as in the repair of an interface, keeps its addresses whatever the labels say by then.
        let is_covered =
            |holding: &Holding| network.ranges.iter().any(|range| range.subnet().contains(&holding.address));
        let holdings = &self.record.holdings;
        if !network.selects_nodes() || (self.in_use && !holdings.is_empty() && holdings.iter().all(is_covered)) {
            return Ok(self.record.draws_from(&network.ranges));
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
