//! `detect_conflicts`: asking on the link whether a foreign host has the chosen addresses.
//!
//! An address that is answered for is released, and then claimed in the name of that host for a while, so that no node
//! chooses it again. Both steps are the ordinary ones. A node that takes it in between finds the same host.

use std::net::IpAddr;

use braid_cluster::EventKind;
use braid_probe::Conflict;
use jiff::{SignedDuration, Timestamp};

use super::{Allocation, Target, ipam_claim};
use crate::Error;
use crate::protocol::{Claim, Claimed, Disposal};
use crate::store::ownership::SetAside;

const SET_ASIDE_FOR: SignedDuration = SignedDuration::from_mins(15);
/// After this many an ADD gives up, and the kubelet's pauses slow the loss of the range.
const MAX_SET_ASIDE: usize = 16;

impl Allocation<'_> {
    /// A repeated ADD is not: its interface may have had the addresses for a long time. Nor are the addresses that an
    /// IPAMClaim already has, for which its own guest may answer.
    pub(super) fn is_to_be_probed(&self) -> bool {
        self.record.network.detect_conflicts && !self.in_use && !self.shares_chosen_address()
    }

    /// Says whether the chosen addresses may be used. If not, some have been set aside, and counted in `set_aside`.
    pub(super) async fn probe(&mut self, targets: &[Target], set_aside: &mut usize) -> Result<bool, Error> {
        if !self.is_to_be_probed() {
            return Ok(true);
        }
        let conflicts = match self.ask_the_link(targets).await {
            Ok(conflicts) => conflicts,
            Err(cause) => return Ok(self.use_unchecked(&cause).await),
        };
        let (proxies, owners): (Vec<_>, Vec<_>) = conflicts.into_iter().partition(|it| it.answers_for_every_address);
        let mut is_clear = true;
        for (address, target) in self.chosen.clone().into_iter().zip(targets) {
            let Some(owner) = owners.iter().find(|owner| owner.address == address) else { continue };
            let mac = owner.mac.to_string();
            self.node.address_conflicts.inc();
            if target.wanted.is_some() || self.is_sticky(address) {
                return Err(Error::InUseOnLink { address, mac });
            }
            self.set_aside(target, address, &mac).await?;
            self.ipam_claim.iter_mut().for_each(ipam_claim::Known::forget_reservations);
            (is_clear, *set_aside) = (false, *set_aside + 1);
            if *set_aside >= MAX_SET_ASIDE {
                return Err(Error::TooManyInUse { count: *set_aside, address, mac });
            }
            if *set_aside > 1 {
                // Another cluster on the same range has its lowest addresses too.
                self.node.pools.spread_choices(&target.pool);
            }
        }
        Ok(match proxies.first().filter(|_| is_clear) {
            Some(Conflict { mac, .. }) => self.use_unchecked(&format!("host {mac} answers for every address")).await,
            None => is_clear,
        })
    }

    async fn ask_the_link(&self, targets: &[Target]) -> Result<Vec<Conflict>, String> {
        let netns = self.record.sandbox.as_ref().and_then(|sandbox| sandbox.locate(&self.node.host));
        let netns = netns.ok_or("the pod's network namespace cannot be entered")?;
        let (ifname, addresses) = (self.record.holder.ifname.clone(), self.with_prefixes(targets));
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

    async fn set_aside(&mut self, Target { pool, .. }: &Target, address: IpAddr, mac: &str) -> Result<(), Error> {
        let (node, record) = (self.node, &mut self.record);
        let held = record.holdings.iter().find(|holding| holding.pool == *pool && holding.address == address);
        let Some((mode, receipt)) = held.map(|holding| (record.mode_of(holding), holding.receipt())) else {
            return Ok(());
        };
        let owner = record.ownership(&node.name, pool, node.controller.mode_of_held(mode).await?);
        node.store.release(&owner, address, receipt.as_ref(), Disposal::Free).await?;
        record.forget(pool, address);
        node.pools.note_release(pool, address, false);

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
