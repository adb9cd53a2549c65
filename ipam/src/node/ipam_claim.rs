//! Which IPAMClaim a call names, and what the node does for one outside an ADD.

use std::net::IpAddr;
use std::time::Duration;

use braid_cluster::{Phase, Pod};
use braid_cni::{Args, Call, Result};
use braid_host::sandbox::Liveness;
use braid_netconf::ipam_claim::{ALLOW_KEY, ClaimReference};
use braid_netconf::whereabouts::{Keys, ipam_claim};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::record::{Holding, Record};
use super::{Node, plugin};
use crate::Error;
use crate::names::PoolId;
use crate::protocol::IpamClaimId;
use crate::store::ipam_claim::Report;
use crate::store::ownership::state_of;

/// The IPAMClaim that an attachment names. It is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NamedIpamClaim {
    /// The UID is empty until the ADD has read the object.
    pub(crate) id: IpamClaimId,
    /// The guest still runs elsewhere.
    #[serde(default)]
    pub(crate) migration_target: bool,
}

/// The IPAMClaim that the pod names for this interface. It is always in the pod's namespace.
pub(super) fn named(call: &Call, keys: &Keys, args: &Args, record: &Record) -> Result<Option<NamedIpamClaim>> {
    let (name, migration_target, item_has_ips) = match ClaimReference::read(call)? {
        Some(reference) => (reference.name, reference.migration_target, false),
        // Upstream's Multus does not pass the reference on.
        None if call.member(ALLOW_KEY).is_some_and(|value| *value == true) => {
            let read = async |node: &Node| node.store.pod(&record.holder.podref).await;
            let pod = plugin::alone(keys, &record.backend, plugin::deadline(), read)?;
            let annotation = pod.as_ref().and_then(|pod| pod.networks_annotation()).unwrap_or_default();
            let item = ipam_claim::item_of(annotation, &call.ifname, &call.network).unwrap_or_default();
            (item.ipam_claim_reference, false, !item.ips.is_empty())
        }
        None => return Ok(None),
    };
    if name.is_empty() {
        return Ok(None);
    }
    ipam_claim::check(&name, &record.network, item_has_ips || ipam_claim::asks_for_ips(&call.config, args)?)?;
    let namespace = args.get("K8S_POD_NAMESPACE").unwrap_or_default().to_owned();
    Ok(Some(NamedIpamClaim { id: IpamClaimId { namespace, name, uid: String::new() }, migration_target }))
}

impl Node {
    /// Adds to the record the IPAMClaim's addresses to which it is attached. So too those that have no attachment: its
    /// DEL may have been killed before it could free them, and a release leaves them alone if they are still listed.
    pub(super) async fn search_ipam_claim(&self, id: &IpamClaimId, record: &mut Record) -> Result<(), Error> {
        for found in self.store.reserved_for(id).await? {
            if found.attachments.is_empty() || found.attachments.iter().any(|it| it.holder.is(&record.holder)) {
                record.hold(&found.owner.pool, found.address, None);
            }
        }
        Ok(())
    }

    /// For a sandbox whose record was lost: the IPAMClaim on whose reservation it is an attachment.
    pub(super) async fn ipam_claim_of(
        &self,
        record: &Record,
        pool: &PoolId,
        address: IpAddr,
    ) -> Result<Option<NamedIpamClaim>, Error> {
        if record.is_pool_only() {
            return Ok(None);
        }
        let found = self.store.reservation(&pool.network_name, address).await?.map(state_of);
        let id = found.filter(|found| found.has_attachment(&record.holder)).and_then(|found| found.holder.ipam_claim());
        Ok(id.map(|id| NamedIpamClaim { id, migration_target: false }))
    }

    /// Follows a reservation that a later pod of the IPAMClaim has moved to another pool, after an edit of the subnet.
    pub(super) async fn follow_to_pool(&self, listed: &Record, holding: &Holding, pool: &PoolId) -> Result<(), Error> {
        let Ok(_lock) = self.records.lock(&listed.holder.id, Duration::ZERO).await else { return Ok(()) };
        let Some(mut record) = self.records.find(&listed.holder, &listed.network.name)? else { return Ok(()) };
        record.holdings.iter_mut().filter(|each| *each == holding).for_each(|each| each.pool = pool.clone());
        self.pools.note_release(&holding.pool, holding.address, false);
        self.records.update(&record)
    }

    /// Corrects a status that lacks an address of a live sandbox, as after a restore of etcd. The VM's next pod would
    /// otherwise get another.
    pub(super) async fn restore_ipam_claim_status(&self, record: &Record) -> Result<(), Error> {
        let Some(id) = record.attached_to().filter(|_| !record.holdings.is_empty()) else { return Ok(()) };
        let lacks_one = |listed: Vec<IpAddr>| record.holdings.iter().any(|holding| !listed.contains(&holding.address));
        let Some(object) = self.store.same_ipam_claim(id).await?.filter(|object| lacks_one(object.addresses())) else {
            return Ok(());
        };
        // The VM may have gone on elsewhere, with other addresses, while this node was away.
        let is_current =
            |pod: Pod| pod.has_uid(&record.pod_uid) && pod.phase() != Phase::Finished && !pod.is_terminating();
        let is_gone = record.sandbox.as_ref().is_some_and(|sandbox| sandbox.liveness(&self.host) == Liveness::Gone);
        // A restore may have lost the pod too, and an empty status contradicts nothing.
        let has_others = !object.status.ips.is_empty();
        if is_gone || (has_others && !self.store.pod(&record.holder.podref).await?.is_some_and(is_current)) {
            return Ok(());
        }
        let with_prefix = |Holding { pool, address, .. }: &Holding| IpNet::new(*address, pool.subnet.prefix_len());
        let addresses = Vec::from_iter(record.holdings.iter().flat_map(with_prefix));
        let pod = record.holder.podref.split_once('/').unwrap_or_default().1;
        if self.store.report(&object, Report::Allocated { addresses: &addresses, pod }).await? {
            tracing::warn!("the status of IPAMClaim {id} lacked an address, and is written again");
        }
        Ok(())
    }
}
