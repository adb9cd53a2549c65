//! Listing what is held, and with it the addresses that a network's pods have under its earlier definitions.
//!
//! A new `network_name` gives a network new reservations, and a new subnet gives it a new pool. No guard then keeps a
//! new pod off the addresses of the old ones. Only a call that began before the edit can add to those, so a listing stays true.

use std::collections::HashMap;
use std::net::IpAddr;

use braid_cluster::{NetworkAttachmentDefinition, NetworkStatus, Object};
use futures::future::try_join_all;
use kube::Api;

use crate::address_set::AddressSet;
use crate::names::{PoolId, reservation_readings};
use crate::node::Node;
use crate::protocol::Mode;
use crate::store::ownership::Ownership;
use crate::verdicts::{Definition, Origin, Relation, Source, uses_reservations};
use crate::{Error, Network, Storage};

pub(super) const POD_READS_AT_ONCE: usize = 16;

/// Addresses of the subnet that other records hold, each with its pod.
type Others = HashMap<Origin, Vec<(IpAddr, String)>>;

impl Node {
    /// The pool's addresses that are reserved, and if `look_behind`, those that the network has left behind.
    pub(super) async fn list_addresses(
        &self,
        network: &Network,
        pool: &PoolId,
        look_behind: bool,
    ) -> Result<(AddressSet, AddressSet), Error> {
        let (mut reserved, mut unentered, mut others) = (AddressSet::default(), AddressSet::default(), Others::new());
        let is_pool_only = network.storage == Storage::PoolOnly;
        if !is_pool_only || self.controller.wait_until_unmirrored(pool).await? {
            let note = |Object { metadata, spec, .. }: Object<braid_cluster::ReservationSpec>| {
                let owner = || Ownership::in_annotations(&metadata.annotations);
                for (scope, address) in reservation_readings(&metadata.name).filter(|(_, at)| pool.subnet.contains(at))
                {
                    if scope != pool.network_name && look_behind {
                        let origin = Origin::of_reservation(scope, address, owner().as_ref(), &spec.podref);
                        others.entry(origin).or_default().push((address, spec.podref.clone()));
                    } else if scope == pool.network_name && !is_pool_only {
                        reserved.insert(address);
                    } else if is_pool_only && owner().is_some_and(|it| it.pool == *pool && it.mode == Mode::Mirrored) {
                        // The controller may not have made its copy yet.
                        unentered.insert(address);
                    }
                }
            };
            self.store.each_reservation(None, note).await?;
        }
        // The guards of a claim with a reservation cover the other pools of its own network.
        let is_unguarded =
            |other: &PoolId| other.name() != pool.name() && (is_pool_only || other.network_name != pool.network_name);
        let mut pools = Vec::new();
        if look_behind {
            pools.extend(self.store.pool_names().await?.touching(pool.subnet).filter(is_unguarded));
        }
        if others.is_empty() && pools.is_empty() {
            return Ok((reserved, unentered));
        }
        let definitions = Definition::list(&self.store, None).await?;
        for other in pools.iter().filter(|other| is_pool_only || uses_reservations(&definitions, other) != Some(true)) {
            for (address, entry) in self.store.read_pool(other).await?.into_iter().flat_map(|read| read.entries) {
                let podref = entry.holder.podref;
                others.entry(Origin::of_entry(other, &podref)).or_default().push((address, podref));
            }
        }
        unentered.insert_all(&self.left_behind(network, pool, others, &definitions).await?);
        Ok((reserved, unentered))
    }

    async fn left_behind(
        &self,
        network: &Network,
        pool: &PoolId,
        others: Others,
        definitions: &[Definition],
    ) -> Result<AddressSet, Error> {
        let mut addresses = AddressSet::default();
        let ours: Vec<_> =
            definitions.iter().filter(|each| each.network.name == network.name && each.uses(pool)).collect();
        // A network that no NetworkAttachmentDefinition defines has no identity but its keys.
        if ours.is_empty() {
            return Ok(addresses);
        }
        let (mut unclear, mut of_neighbours) = (Vec::new(), Vec::new());
        for (origin, held) in others {
            let source = origin.defined_by(definitions);
            match source.relation_to(&network.name) {
                Relation::Same => held.into_iter().for_each(|(address, _)| addresses.insert(address)),
                Relation::Unclear if matches!(source, Source::OwnNamespace(_)) => of_neighbours.extend(held),
                Relation::Unclear => unclear.extend(held),
                Relation::Separate => {}
            }
        }
        // Networks that have always been separate are spared a read of each other's pods.
        if !of_neighbours.is_empty() && self.is_any_edited(&ours).await? {
            unclear.extend(of_neighbours);
        }
        for batch in unclear.chunks(POD_READS_AT_ONCE) {
            let pods = try_join_all(batch.iter().map(|(_, podref)| self.store.pod(podref))).await?;
            for ((address, podref), pod) in batch.iter().zip(pods) {
                let is_on_ours = |status: &NetworkStatus| {
                    status.addresses().contains(address) && ours.iter().any(|each| each.name == status.name)
                };
                // An IPAMClaim's record names no pod that could show it to be another network's.
                if podref.is_empty() || pod.is_some_and(|pod| pod.network_status().iter().any(is_on_ours)) {
                    addresses.insert(*address);
                }
            }
        }
        Ok(addresses)
    }

    async fn is_any_edited(&self, definitions: &[&Definition]) -> Result<bool, Error> {
        let api = &self.store.api;
        for (namespace, name) in definitions.iter().filter_map(|each| each.name.split_once('/')) {
            let all = Api::<NetworkAttachmentDefinition>::namespaced(api.client.clone(), namespace);
            let action = format!("read NetworkAttachmentDefinition {namespace}/{name}");
            if api.send(action, all.get_metadata_opt(name)).await?.is_none_or(|it| it.metadata.generation != Some(1)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
