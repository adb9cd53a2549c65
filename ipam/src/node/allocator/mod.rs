//! ADD: the record on disk, then an address for each range, or else nothing.

mod choose;
mod free_space;
mod ipam_claim;
mod left_behind;
mod migration;
mod pools;
mod probe;
mod search;
mod sticky;
mod targets;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_cluster::Failure;
use ipnet::IpNet;
use tokio_util::sync::CancellationToken;

pub(super) use self::pools::Pools;
use self::targets::Target;
use super::Node;
use super::record::{LOCK_TIMEOUT, Record};
use super::retries::Retries;
use crate::Error;

/// Well inside the kubelet's four minutes for a whole sandbox.
const ADD_TIMEOUT: Duration = Duration::from_secs(90);

/// One ADD in progress.
struct Allocation<'a> {
    node: &'a Node,
    record: Record,
    /// For each range, the address that the pod asks for.
    wanted: &'a [Option<IpAddr>],
    /// What the earlier ranges gave.
    chosen: Vec<IpAddr>,
    sticky: Vec<sticky::StickyAddress>,
    ipam_claim: Option<ipam_claim::Known>,
    /// Whether the record is on disk, so that the API server may already have something for it.
    begun: bool,
    /// Whether an earlier ADD succeeded: the interface may then have its addresses, whatever happens now.
    in_use: bool,
    deadline: Instant,
    cancel: &'a CancellationToken,
}

impl Node {
    pub(super) async fn allocate(
        &self,
        mut record: Record,
        wanted: &[Option<IpAddr>],
        cancel: &CancellationToken,
    ) -> Result<Vec<IpNet>, Error> {
        let _lock = self.records.lock(&record.holder.id, LOCK_TIMEOUT).await?;
        let (begun, in_use) = match self.records.find(&record.holder, &record.network.name) {
            Ok(Some(earlier)) if earlier.queued => self.release(earlier).await.map(|_| (false, false))?,
            Ok(Some(earlier)) => {
                earlier.holdings.iter().for_each(|holding| record.hold(&holding.pool, holding.address, None));
                (record.holder, record.ipam_claim) = (earlier.holder, earlier.ipam_claim);
                (true, !record.holdings.is_empty())
            }
            Ok(None) => (false, false),
            Err(Error::Record(_)) => (true, true),
            Err(error) => return Err(error),
        };
        let (chosen, sticky, deadline) = (Vec::new(), Vec::new(), Instant::now() + ADD_TIMEOUT);
        let mut allocation = Allocation {
            node: self,
            record,
            wanted,
            chosen,
            sticky,
            ipam_claim: None,
            begun,
            in_use,
            deadline,
            cancel,
        };
        let mut retries = Retries::start();
        let error = loop {
            match allocation.attempt().await {
                Ok(addresses) => return Ok(addresses),
                Err(error) if retries.allow(&error, &self.store).await => tracing::debug!("{error}; trying again"),
                Err(error) => break error,
            }
        };
        allocation.report_failure(&error).await;
        if allocation.begun && !in_use {
            allocation.undo(&error).await;
        }
        Err(error)
    }
}

impl Allocation<'_> {
    async fn attempt(&mut self) -> Result<Vec<IpNet>, Error> {
        let node = self.node;
        // With no API server, fail before there is anything to undo.
        node.controller.status().await?;
        let targets = self.targets().await?;
        self.find_sticky_addresses().await?;
        self.read_ipam_claim().await?;
        self.record.complete = false;
        node.records.save(&self.record).await?;
        if std::mem::replace(&mut self.begun, true) {
            node.search(&mut self.record).await?;
        }
        let mut set_aside = 0;
        loop {
            self.chosen.clear();
            while self.chosen.len() < targets.len() {
                let address = self.choose(&targets).await?;
                self.chosen.push(address);
            }
            if self.probe(&targets, &mut set_aside).await? {
                break;
            }
        }
        self.free_replaced_sticky_addresses().await?;
        self.check_still_wanted()?;
        let (addresses, probed) = (self.with_prefixes(&targets), self.to_be_probed(&targets));
        self.report_addresses(&targets, &addresses).await?;
        self.record.complete = true;
        node.records.update(&self.record)?;
        if !probed.is_empty() {
            node.late_answers.expect(&self.record, &probed);
        }
        Ok(addresses)
    }

    fn with_prefixes(&self, targets: &[Target]) -> Vec<IpNet> {
        let with_prefix =
            |(address, target): (&IpAddr, &Target)| IpNet::new(*address, target.range.subnet().prefix_len());
        self.chosen.iter().zip(targets).flat_map(with_prefix).collect()
    }

    /// Called between claims. A request in flight is always waited for, so that its outcome is known.
    fn check_still_wanted(&self) -> Result<(), Error> {
        if self.cancel.is_cancelled() {
            return Err(Error::Abandoned);
        }
        if Instant::now() > self.deadline {
            return Err(Error::Contended(format!("network {}", self.record.network.name)));
        }
        Ok(())
    }

    /// What cannot be undone now is queued. The ADD's own error is the one to report.
    async fn undo(mut self, cause: &Error) {
        // These come only between claims, when every write so far is accounted for.
        self.record.complete = cause.is_for_want_of_an_address();
        let undone = match cause {
            Error::Api(error) if error.failure == Failure::Unavailable => self.node.records.queue(self.record).await,
            _ => self.node.release_or_queue(self.record).await.map(drop),
        };
        if let Err(error) = undone {
            tracing::error!("{error}; the failed ADD is left for DEL to undo");
        }
    }
}
