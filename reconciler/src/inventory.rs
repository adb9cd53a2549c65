//! Reading who holds what.
//!
//! The records are read before the pods and nodes. A pod is older than its addresses, so a record whose pod is not in
//! the later listing has lost it, and an address that is allocated meanwhile is not judged at all.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use braid_cluster::{Failure, IpPool, Node, NodeState, Object, Pod, PoolSpec, Query, Reservation, ReservationSpec};
use braid_ipam::protocol::{Entry, Mode, Version};
use braid_ipam::store::absence;
use braid_ipam::store::ownership::{Ownership, holder_in};
use braid_ipam::store::pools::entries_of;
use braid_ipam::verdicts::{
    Evidence, Owner, PodSummary, Reachability, Reserved, identify_pool, node_of, uses_reservations,
};
use braid_netconf::whereabouts::names::{PoolId, reservation_readings};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;

use crate::duplicates::Unrecorded;
use crate::{Definition, Error, Gap, Held, Policy, Reclaimer, Verdict};

/// Every held address of a namespace, with the pods and nodes that bear on them. Only complete listings make one.
#[derive(Default)]
pub struct Inventory {
    /// In order of network name and address.
    pub held: Vec<Held>,
    /// Every IPPool, empty ones too.
    pub pools: Vec<Arc<PoolId>>,
    pub definitions: Vec<Definition>,
    /// When the listing of pods had ended.
    pub taken: Timestamp,
    /// The controller's copies of reservations that have gone. They hold nothing.
    pub(crate) stale_copies: Vec<Held>,
    pub(crate) network_names: BTreeSet<String>,
    pub(crate) unrecorded: Vec<Unrecorded>,
    /// The keys of the absence notes on each pool that has some.
    pub(crate) notes: HashMap<String, Vec<String>>,
    pub(crate) reachability: Reachability,
    pods: HashMap<Box<str>, Option<PodSummary>>,
    nodes: HashMap<String, NodeState>,
    /// The pods, by name, whose parked addresses are still wanted, with the UID of their set.
    wanted: HashSet<(String, String)>,
    /// The addresses that IPAMClaims hold and still list, each with the holder's ID.
    listed: HashSet<(String, IpAddr)>,
    policy: Policy,
}

impl Reclaimer {
    /// Lists the networks, pools, reservations, pods and nodes. It writes nothing.
    pub async fn inventory(&self) -> Result<Inventory, Error> {
        let (reader, namespace) = (&self.reader, Query::within(&self.store.api.namespace));
        let mut inventory = Inventory { policy: self.policy, ..Inventory::default() };
        inventory.definitions = Definition::list(&self.store, None).await?;
        match reader.each::<IpPool, _>(namespace, |pool| inventory.note_pool(pool)).await {
            Err(error) if error.failure == Failure::NotFound => return Err(Error::NoCrds),
            listed => _ = listed?,
        }
        inventory.held.sort_unstable_by_key(|held| held.address);
        let entries = inventory.held.len();
        reader.each::<Reservation, _>(namespace, |found| inventory.note_reservation(entries, found)).await?;
        inventory.stale_copies =
            inventory.held.extract_if(.., |held| held.is_copy && held.reservation.is_none()).collect();
        inventory.held.sort_unstable_by(|a, b| (a.key(), &a.holder.podref).cmp(&(b.key(), &b.holder.podref)));

        inventory.network_names = inventory.held.iter().map(|held| held.network_name.clone()).collect();
        inventory.listed = self.listed(&inventory.held).await?;
        inventory.pods = inventory
            .held
            .iter()
            .flat_map(Held::users)
            .map(|held| (held.holder.podref.as_str().into(), None))
            .collect();
        reader.each::<Pod, _>(Query::default(), |pod| inventory.note_pod(&pod)).await?;
        inventory.taken = Timestamp::now();
        reader.each::<Node, _>(Query::default(), |node| inventory.note_node(&node)).await?;
        inventory.wanted = self.wanted(&inventory.held).await?;
        Ok(inventory)
    }

    /// Reads each StatefulSet that has parked addresses once.
    pub(crate) async fn wanted(&self, all: &[Held]) -> Result<HashSet<(String, String)>, Error> {
        let mut by_set = BTreeMap::<_, Vec<_>>::new();
        for held in all.iter().filter(|held| held.is_parked()) {
            let set = held.owner().and_then(|owner| owner.stateful_set.as_deref());
            if let (Some(set), Some((namespace, _))) = (set, held.pod_name()) {
                by_set.entry((namespace, &set.name)).or_default().push((set, &held.holder.podref));
            }
        }
        let mut wanted = HashSet::new();
        for ((namespace, name), mut pods) in by_set {
            match self.reader.get::<StatefulSet, StatefulSet>(Some(namespace), name).await {
                Ok(current) => pods.retain(|(set, podref)| set.still_wants(podref, current.as_ref())),
                // Keeping the address is the choice that can be undone.
                Err(error) if error.failure == Failure::Forbidden => {}
                Err(error) => return Err(error.into()),
            }
            wanted.extend(pods.into_iter().map(|(set, podref)| (podref.clone(), set.uid.clone())));
        }
        Ok(wanted)
    }
}

impl Inventory {
    /// Why the address is kept or may go, by what the inventory saw.
    pub fn verdict(&self, held: &Held) -> Verdict {
        if held.holder.is_ipam_claim() {
            return Verdict::of_ipam_claim(held.users().map(|user| self.verdict(user)), self.is_listed(held));
        }
        let pod = self.namesake(held);
        let node = node_of(held, pod).and_then(|name| self.nodes.get(name)).copied();
        let set = held.owner().and_then(|owner| owner.stateful_set.as_ref());
        let wanted = set.is_some_and(|set| self.wanted.contains(&(held.holder.podref.clone(), set.uid.clone())));
        Verdict::of(
            held,
            Evidence { pod, node, reachability: &self.reachability, wanted },
            self.policy.unreachable_node_timeout,
            self.taken,
        )
    }

    /// Whether the holder is an IPAMClaim that exists and has the address in its status.
    pub fn is_listed(&self, held: &Held) -> bool {
        self.listed.contains(&(held.holder.id.clone(), held.address))
    }

    /// The holder's pod, if it exists. A later pod of the same name does not count.
    pub fn pod(&self, held: &Held) -> Option<&PodSummary> {
        self.namesake(held).filter(|pod| !held.is_parked() && pod.owns(held))
    }

    /// The holder's node, from its pod or else its records.
    pub fn node<'a>(&'a self, held: &'a Held) -> Option<&'a str> {
        node_of(held, self.pod(held))
    }

    /// Which of its two records the holder lacks. An ADD or DEL in progress lacks one for a moment.
    pub fn gap(&self, held: &Held) -> Option<Gap> {
        match &held.reservation {
            None => uses_reservations(&self.definitions, held.pool.as_ref()?)?.then_some(Gap::Reservation),
            Some(_) if held.in_pool => None,
            Some(_) => held.owner().is_none_or(|owner| owner.mode == Mode::Pool).then_some(Gap::Entry),
        }
    }

    /// The holders of an address in the network of that name.
    pub fn holders(&self, network_name: &str, address: IpAddr) -> &[Held] {
        let key = (network_name, address);
        let rest = &self.held[self.held.partition_point(|held| held.key() < key)..];
        &rest[..rest.partition_point(|held| held.key() == key)]
    }

    fn namesake(&self, held: &Held) -> Option<&PodSummary> {
        self.pods.get(held.holder.podref.as_str())?.as_ref()
    }

    fn note_pool(&mut self, Object { metadata, spec, .. }: Object<PoolSpec>) {
        let Some(pool) =
            spec.range.parse().ok().and_then(|range| identify_pool(&self.definitions, &metadata.name, range))
        else {
            return tracing::warn!("IPPool {} has no usable name or spec.range, and is left alone", metadata.name);
        };
        let pool = Arc::new(pool);
        for (address, Entry { holder, is_copy }) in entries_of(spec, &metadata.annotations) {
            self.held.push(Held {
                address,
                is_copy,
                network_name: pool.network_name.clone(),
                pool: Some(Arc::clone(&pool)),
                absent_since: absence::since(&metadata.annotations, address, &holder),
                holder,
                in_pool: true,
                reservation: None,
            });
        }
        let notes: Vec<_> = metadata.annotations.into_keys().filter(|key| absence::is_note(key)).collect();
        if !notes.is_empty() {
            self.notes.insert(metadata.name, notes);
        }
        self.pools.push(pool);
    }

    /// The first `entries` of `held` are the pools' entries, in order of address.
    fn note_reservation(&mut self, entries: usize, Object { metadata, spec, .. }: Object<ReservationSpec>) {
        let owner = Ownership::in_annotations(&metadata.annotations);
        let written = holder_in(spec);
        let mut readings: Vec<_> = reservation_readings(&metadata.name).collect();
        readings.retain(|(scope, _)| owner.as_ref().is_none_or(|owner| owner.pool.network_name == *scope));
        let agrees = |entry: &Held, scope: &str| match (&owner, &entry.pool) {
            (Some(owner), Some(pool)) => {
                let parking = entry.holder.is_parked() && entry.holder.is_namesake(&owner.holder);
                (entry.holder.is(&owner.holder) || parking) && pool.name() == owner.pool.name()
            }
            _ => !entry.is_copy && entry.network_name == scope && entry.holder.is_namesake(&written),
        };
        let partner = readings.iter().find_map(|&(scope, address)| {
            let first = self.held[..entries].partition_point(|entry| entry.address < address);
            let mut same_address = (first..entries).take_while(|&at| self.held[at].address == address);
            same_address.find(|&at| self.held[at].reservation.is_none() && agrees(&self.held[at], scope))
        });
        let at = match partner {
            Some(at) => at,
            None => {
                let known = readings.iter().find_map(|&reading| Some((reading, Some(self.covering(reading)?))));
                let Some(((scope, address), pool)) = known.or_else(|| Some((*readings.first()?, None))) else {
                    return tracing::warn!("reservation {} names no address, and is left alone", metadata.name);
                };
                let holder = owner.as_ref().map_or(written, |owner| owner.holder.clone());
                let (network_name, absent_since) =
                    (scope.to_owned(), absence::since(&metadata.annotations, address, &holder));
                self.held.push(Held {
                    address,
                    network_name,
                    pool,
                    holder,
                    in_pool: false,
                    is_copy: false,
                    reservation: None,
                    absent_since,
                });
                self.held.len() - 1
            }
        };
        let held = &mut self.held[at];
        let version = Version { uid: metadata.uid, resource_version: metadata.resource_version };
        let created = metadata.creation_timestamp.unwrap_or_default();
        let attachments = owner.iter().flat_map(|owner| owner.attachments(&metadata.annotations));
        let attachments = attachments.map(|Ownership { holder, pod_uid, node, pool, mode, .. }| {
            let owner =
                Some(Owner { pod_uid, node, mode, stateful_set: None, set_aside: None, attachments: Box::default() });
            let reservation = Some(Reserved { version: version.clone(), created, owner });
            Held { holder, reservation, pool: Some(Arc::new(pool)), ..held.clone() }
        });
        let attachments = attachments.collect();
        let owner = owner.map(|Ownership { holder, pod_uid, node, pool, mode, stateful_set, set_aside, .. }| {
            if held.pool.as_deref() != Some(&pool) {
                (held.network_name, held.pool) = (pool.network_name.clone(), Some(Arc::new(pool)));
            }
            if held.is_parked() {
                held.holder = holder;
            }
            Owner {
                pod_uid,
                node,
                mode,
                stateful_set: stateful_set.map(Box::new),
                set_aside: set_aside.map(Box::new),
                attachments,
            }
        });
        held.reservation = Some(Reserved { version, created, owner });
    }

    /// The narrowest pool of the network that has room for the address.
    pub(crate) fn covering(&self, (scope, address): (&str, IpAddr)) -> Option<Arc<PoolId>> {
        let pools = self.pools.iter().filter(|pool| pool.network_name == scope && pool.subnet.contains(&address));
        pools.max_by_key(|pool| pool.subnet.prefix_len()).cloned()
    }

    fn note_node(&mut self, node: &Node) {
        self.nodes.insert(node.name().to_owned(), node.state());
        self.reachability.note(node);
    }

    fn note_pod(&mut self, pod: &Pod) {
        let (podref, attachments) = (format!("{}/{}", pod.namespace(), pod.name()), pod.network_status());
        let (annotation, pod) = (pod.networks_annotation().unwrap_or_default(), PodSummary::of(pod, &attachments));
        if pod.is_settled() {
            let unrecorded = self.unrecorded_of(&podref, &pod, &attachments, annotation);
            self.unrecorded.extend(unrecorded);
        }
        if let Some(slot) = self.pods.get_mut(podref.as_str()) {
            *slot = Some(pod);
        }
    }
}
