//! `detect_conflicts`: asking on the link whether a foreign host has the chosen addresses.
//!
//! An address that is answered for is released, and then claimed in the name of that host for a while, so that no node
//! chooses it again. Both steps are the ordinary ones. A node that takes it in between finds the same host.

use std::net::IpAddr;

use braid_cluster::EventKind;
use braid_netlink::Namespace;
use braid_probe::Conflict;
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};

use super::{Allocation, Target, ipam_claim};
use crate::Error;
use crate::protocol::{Claim, Claimed, Disposal};
use crate::store::ownership::{Ownership, SetAside};

const SET_ASIDE_FOR: SignedDuration = SignedDuration::from_mins(15);
/// After this many an ADD gives up, and the kubelet's pauses slow the loss of the range.
const MAX_SET_ASIDE: usize = 16;

impl Allocation<'_> {
    /// Those of the chosen addresses for which only a foreign host can answer. An interface may have had its own for a
    /// long time when an ADD is repeated, and so may an IPAMClaim's guest. A migration's target must send nothing.
    pub(super) fn to_be_probed(&self, targets: &[Target]) -> Vec<IpNet> {
        let record = &self.record;
        if !record.network.detect_conflicts || self.in_use || record.is_migration_target() {
            return Vec::new();
        }
        let is_new = |net: &IpNet| self.ipam_claim.as_ref().is_none_or(|known| !known.had(net.addr(), &record.holder));
        self.with_prefixes(targets).into_iter().filter(is_new).collect()
    }

    /// Says whether the chosen addresses may be used. If not, some have been set aside, and counted in `set_aside`.
    pub(super) async fn probe(&mut self, targets: &[Target], set_aside: &mut usize) -> Result<bool, Error> {
        let addresses = self.to_be_probed(targets);
        if addresses.is_empty() {
            return Ok(true);
        }
        let conflicts = match self.ask_the_link(addresses).await {
            Ok(conflicts) => conflicts,
            Err(cause) => return Ok(self.use_unchecked(&cause).await),
        };
        let (proxies, owners): (Vec<_>, Vec<_>) = conflicts.into_iter().partition(|it| it.answers_for_every_address);
        // A failure waits for the other addresses. Undoing the ADD would park them, foreign or not, if they are sticky.
        let (mut is_clear, mut failure) = (true, None);
        for (address, target) in self.chosen.clone().into_iter().zip(targets) {
            let Some(owner) = owners.iter().find(|owner| owner.address == address) else { continue };
            let (mac, is_listed) =
                (owner.mac.to_string(), self.ipam_claim.as_ref().is_some_and(|it| it.lists(address)));
            self.node.address_conflicts.inc();
            if is_listed {
                // If the IPAMClaim kept it, its next pod would not probe.
                self.give_back(target, address).await?;
            }
            if is_listed || target.wanted.is_some() || self.is_sticky(address) {
                failure = Some(Error::InUseOnLink { address, mac });
                continue;
            }
            self.set_aside(target, address, &mac).await?;
            self.ipam_claim.iter_mut().for_each(ipam_claim::Known::forget_reservations);
            (is_clear, *set_aside) = (false, *set_aside + 1);
            if *set_aside >= MAX_SET_ASIDE {
                failure.get_or_insert(Error::TooManyInUse { count: *set_aside, address, mac });
            }
            if *set_aside > 1 {
                // Another cluster on the same range has its lowest addresses too.
                self.node.pools.spread_choices(&target.pool);
            }
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        Ok(match proxies.first().filter(|_| is_clear) {
            Some(Conflict { mac, .. }) => self.use_unchecked(&format!("host {mac} answers for every address")).await,
            None => is_clear,
        })
    }

    async fn ask_the_link(&self, addresses: Vec<IpNet>) -> Result<Vec<Conflict>, String> {
        let netns = self.record.sandbox.as_ref().and_then(|sandbox| Namespace::of_sandbox(sandbox, &self.node.host));
        let netns = netns.ok_or("the pod's network namespace cannot be entered")?;
        let ifname = self.record.holder.ifname.clone();
        let probed = tokio::task::spawn_blocking(move || braid_probe::probe(&netns, &ifname, &addresses)).await;
        probed.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
    }

    /// A probe that can show nothing stops no pod.
    async fn use_unchecked(&self, cause: &str) -> bool {
        let (addresses, ifname) = (&self.chosen, &self.record.holder.ifname);
        self.warn("AddressNotChecked", &format!("{ifname} uses {addresses:?} with no check for conflicts: {cause}"))
            .await;
        true
    }

    /// Frees a chosen address, and returns the owner that it had.
    async fn give_back(&mut self, Target { pool, .. }: &Target, address: IpAddr) -> Result<Option<Ownership>, Error> {
        let (node, record) = (self.node, &mut self.record);
        let held = record.holdings.iter().find(|holding| holding.pool == *pool && holding.address == address);
        let Some((mode, receipt)) = held.map(|holding| (record.mode_of(holding), holding.receipt())) else {
            return Ok(None);
        };
        let owner = record.ownership(&node.name, pool, node.controller.mode_of_held(mode).await?);
        node.store.release(&owner, address, receipt.as_ref(), Disposal::Free).await?;
        record.forget(pool, address);
        node.pools.note_release(pool, address, false);
        Ok(Some(owner))
    }

    async fn set_aside(&mut self, target: &Target, address: IpAddr, mac: &str) -> Result<(), Error> {
        let Some(owner) = self.give_back(target, address).await? else { return Ok(()) };
        let (node, record) = (self.node, &self.record);
        let until = Timestamp::now() + SET_ASIDE_FOR;
        let foreign = owner.setting_aside(address, SetAside { mac: mac.to_owned(), until });
        if node.store.claim(Claim::of_free_address(), &foreign, address).await? == Claimed::Contested {
            node.store.release(&foreign.in_mode(foreign.mode.unmirrored()), address, None, Disposal::Free).await?;
        }
        let message = format!("host {mac} on the link of {} has {address}, which is set aside", record.holder.ifname);
        self.warn("AddressConflict", &format!("{message} until {until:.0}; exclude it from the range")).await;
        Ok(())
    }

    async fn warn(&self, reason: &str, message: &str) {
        tracing::warn!("{message}");
        self.node.publish(&self.record.holder.podref, &self.record.pod_uid, EventKind::Warning, reason, message).await;
    }
}
