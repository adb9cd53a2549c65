//! Whether a live migration may go ahead although no other pod has the addresses of the target's IPAMClaim.
//!
//! It must not if the source has an address of its own on that interface: the guest would go on using it, and the
//! source's DEL would free it. But KubeVirt also migrates a VM to give it a new interface, which the source lacks.

use std::collections::BTreeSet;

use braid_cluster::{Object, Phase, Pod, ReservationSpec};
use futures::future::try_join_all;

use super::Allocation;
use super::left_behind::POD_READS_AT_ONCE;
use crate::Error;
use crate::protocol::Holder;
use crate::store::ownership::{Ownership, holder_in};

impl Allocation<'_> {
    /// Whether another pod of the same VirtualMachineInstance has a reservation for this interface. `None` if the pod
    /// has no controller to tell its source by.
    pub(super) async fn source_has_other_address(&self) -> Result<Option<bool>, Error> {
        let (store, us) = (&self.node.store, &self.record.holder);
        let target = store.pod(&us.podref).await?;
        let Some(instance) = target.as_ref().and_then(Pod::controller) else { return Ok(None) };
        let may_be_source = |other: &Holder| {
            let is_same_interface = other.ifname.is_empty() || other.ifname == us.ifname;
            is_same_interface
                && other.podref != us.podref
                && other.podref.split('/').next() == us.podref.split('/').next()
        };
        let mut podrefs = BTreeSet::new();
        let note = |Object { metadata, spec, .. }: Object<ReservationSpec>| {
            let holders = match Ownership::in_annotations(&metadata.annotations) {
                Some(owner) => owner.users(&metadata.annotations).into_iter().map(|user| user.holder).collect(),
                None => vec![holder_in(spec)],
            };
            podrefs.extend(holders.into_iter().filter(may_be_source).map(|holder| holder.podref));
        };
        store.each_reservation(None, note).await?;
        for batch in Vec::from_iter(podrefs).chunks(POD_READS_AT_ONCE) {
            let pods = try_join_all(batch.iter().map(|podref| store.pod(podref))).await?;
            if pods.iter().flatten().any(|pod| pod.controller() == Some(instance) && pod.phase() != Phase::Finished) {
                return Ok(Some(true));
            }
        }
        Ok(Some(false))
    }
}
