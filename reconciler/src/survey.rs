//! Reading who holds what.
//!
//! The records are read before the pods and nodes. A pod is older than its addresses, so a record whose pod is not in
//! the later listing has lost it, and an address that is allocated meanwhile is not judged at all.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use braid_cluster::{Failure, IpPool, NetworkAttachmentDefinition, NetworkSpec, PoolEntry, PoolSpec};
use braid_cluster::{Reservation, ReservationSpec};
use braid_ipam::marks::{self, Marks};
use braid_ipam::names::{PoolId, entry_address, reservation_readings};
use braid_ipam::protocol::{Holder, PARKED, Storage, Version};
use braid_ipam::{ConfigExcerpt, absence};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1 as core;

use crate::duplicates::Unrecorded;
use crate::evidence::{self, Attendance, Evidence, Node, NodeObject, PodObject, TrimNode, TrimPod, node_of};
use crate::{Definition, Error, Gap, Held, Owner, Pod, Policy, Reclaimer, Reserved, Verdict, networks};
use braid_cluster::Object;

/// Every held address of a namespace, with the pods and nodes that bear on them. Only complete listings make one.
pub struct Survey {
    /// In order of network name and address.
    pub held: Vec<Held>,
    /// Every IPPool, empty ones too.
    pub pools: Vec<Arc<PoolId>>,
    pub definitions: Vec<Definition>,
    /// When the listing of pods had ended.
    pub taken: Timestamp,
    pub(crate) unrecorded: Vec<Unrecorded>,
    /// The keys of the absence notes on each pool that has some.
    pub(crate) notes: HashMap<String, Vec<String>>,
    pub(crate) attendance: Attendance,
    pods: HashMap<Box<str>, Option<Pod>>,
    nodes: HashMap<String, Node>,
    /// The pods, by name, whose parked addresses are still wanted, with the UID of their set.
    wanted: HashSet<(String, String)>,
    policy: Policy,
}

impl Reclaimer {
    /// Lists the networks, pools, reservations, pods and nodes. It writes nothing.
    pub async fn survey(&self) -> Result<Survey, Error> {
        let (reader, namespace) = (&self.reader, Some(self.store.namespace()));
        let mut survey = Survey::empty(self.policy);
        match reader
            .each::<NetworkAttachmentDefinition, _>(Default::default(), |nad| survey.note_definition(&nad))
            .await
        {
            // Whereabouts can run without Multus, and definitions only serve to repair.
            Err(error) if matches!(error.failure, Failure::NotFound | Failure::Forbidden) => survey.definitions.clear(),
            listed => _ = listed?,
        }
        match reader
            .each::<IpPool, _>(braid_cluster::Query { namespace, ..Default::default() }, |pool| survey.note_pool(pool))
            .await
        {
            Err(error) if error.failure == Failure::NotFound => return Err(Error::NoCrds),
            listed => _ = listed?,
        }
        survey.held.sort_unstable_by_key(|held| held.address);
        let entries = survey.held.len();
        reader
            .each::<Reservation, _>(braid_cluster::Query { namespace, ..Default::default() }, |found| {
                survey.note_reservation(entries, found)
            })
            .await?;
        survey.held.sort_unstable_by(|a, b| (a.key(), &a.holder.podref).cmp(&(b.key(), &b.holder.podref)));

        survey.pods = survey.held.iter().map(|held| (held.holder.podref.as_str().into(), None)).collect();
        reader.each::<core::Pod, _>(Default::default(), |pod| survey.note_pod(&pod)).await?;
        survey.taken = Timestamp::now();
        reader.each::<core::Node, _>(Default::default(), |node| survey.note_node(&node)).await?;
        survey.wanted = self.wanted(&survey.held).await?;
        Ok(survey)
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

impl Survey {
    /// Why the address is kept or may go, by what the survey saw.
    pub fn verdict(&self, held: &Held) -> Verdict {
        let pod = self.namesake(held);
        let node = node_of(held, pod).and_then(|name| self.nodes.get(name)).copied();
        let set = held.owner().and_then(|owner| owner.stateful_set.as_ref());
        let wanted = set.is_some_and(|set| self.wanted.contains(&(held.holder.podref.clone(), set.uid.clone())));
        Verdict::of(held, Evidence { pod, node, attendance: &self.attendance, wanted }, &self.policy, self.taken)
    }

    /// The holder's pod, if it exists. A later pod of the same name does not count.
    pub fn pod(&self, held: &Held) -> Option<&Pod> {
        self.namesake(held).filter(|pod| !held.is_parked() && pod.owns(held))
    }

    /// The holder's node, from its pod or else its records.
    pub fn node<'a>(&'a self, held: &'a Held) -> Option<&'a str> {
        node_of(held, self.pod(held))
    }

    /// Which of its two records the holder lacks. An ADD or DEL in progress lacks one for a moment.
    pub fn gap(&self, held: &Held) -> Option<Gap> {
        match &held.reservation {
            None => networks::reserves(&self.definitions, held.pool.as_ref()?)?.then_some(Gap::Reservation),
            Some(_) if held.in_pool => None,
            Some(_) => held.owner().is_none_or(|owner| owner.storage == Storage::Pool).then_some(Gap::Entry),
        }
    }

    /// The holders of an address in the network of that name.
    pub fn holders(&self, network_name: &str, address: IpAddr) -> &[Held] {
        let key = (network_name, address);
        let rest = &self.held[self.held.partition_point(|held| held.key() < key)..];
        &rest[..rest.partition_point(|held| held.key() == key)]
    }

    fn namesake(&self, held: &Held) -> Option<&Pod> {
        self.pods.get(held.holder.podref.as_str())?.as_ref()
    }

    fn empty(policy: Policy) -> Self {
        let (held, pools, definitions, taken, unrecorded, notes, attendance, pods, nodes, wanted) = Default::default();
        Self { held, pools, definitions, taken, unrecorded, notes, attendance, pods, nodes, wanted, policy }
    }

    fn note_definition(&mut self, Object { metadata, spec, .. }: &Object<NetworkSpec>) {
        let name = format!("{}/{}", metadata.namespace, metadata.name);
        let Some(excerpt) = ConfigExcerpt::of(&spec.config, &name) else { return };
        let networks = excerpt.networks(&metadata.name, None).into_iter();
        self.definitions.extend(networks.map(|network| Definition { name: name.clone(), network }));
    }

    fn note_pool(&mut self, Object { metadata, spec, .. }: Object<PoolSpec>) {
        let identify = |range| Some((range, Arc::new(networks::identify(&self.definitions, &metadata.name, range)?)));
        let Some((range, pool)) = spec.range.parse().ok().and_then(identify) else {
            return tracing::warn!("IPPool {} has no usable name or spec.range, and is left alone", metadata.name);
        };
        for (key, PoolEntry { id, podref, ifname }) in spec.allocations {
            let Some(address) = entry_address(range, &key) else { continue };
            let holder = Holder { id, podref, ifname };
            self.held.push(Held {
                address,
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
        let marks = metadata.annotations.get(marks::MARKS).and_then(|text| serde_json::from_str::<Marks>(text).ok());
        let written = Holder { id: spec.containerid, podref: spec.podref, ifname: spec.ifname };
        let mut readings: Vec<_> = reservation_readings(&metadata.name).collect();
        readings.retain(|(scope, _)| marks.as_ref().is_none_or(|marks| marks.pool.network_name == *scope));
        let agrees = |entry: &Held, scope: &str| match (&marks, &entry.pool) {
            (Some(marks), Some(pool)) => {
                let parking = entry.holder.id == PARKED && entry.holder.is_namesake(&marks.holder);
                (entry.holder.is(&marks.holder) || parking) && pool.name() == marks.pool.name()
            }
            _ => entry.network_name == scope && entry.holder.is_namesake(&written),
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
                let holder = marks.as_ref().map_or(written, |marks| marks.holder.clone());
                let (network_name, absent_since) =
                    (scope.to_owned(), absence::since(&metadata.annotations, address, &holder));
                self.held.push(Held {
                    address,
                    network_name,
                    pool,
                    holder,
                    in_pool: false,
                    reservation: None,
                    absent_since,
                });
                self.held.len() - 1
            }
        };
        let held = &mut self.held[at];
        let owner = marks.map(|Marks { holder, pod_uid, node, pool, storage, stateful_set, .. }| {
            if held.pool.as_deref() != Some(&pool) {
                (held.network_name, held.pool) = (pool.network_name.clone(), Some(Arc::new(pool)));
            }
            if held.is_parked() {
                held.holder = holder;
            }
            Owner { pod_uid, node, storage, stateful_set: stateful_set.map(Box::new) }
        });
        let version = Version { uid: metadata.uid, resource_version: metadata.resource_version };
        held.reservation = Some(Reserved { version, created: metadata.creation_timestamp.unwrap_or_default(), owner });
    }

    /// The narrowest pool of the network that has room for the address.
    pub(crate) fn covering(&self, (scope, address): (&str, IpAddr)) -> Option<Arc<PoolId>> {
        let pools = self.pools.iter().filter(|pool| pool.network_name == scope && pool.subnet.contains(&address));
        pools.max_by_key(|pool| pool.subnet.prefix_len()).cloned()
    }

    fn note_node(&mut self, object: &NodeObject) {
        self.nodes.insert(object.metadata.name.clone(), object.trim());
        self.attendance.note(object);
    }

    fn note_pod(&mut self, object: &PodObject) {
        let podref = format!("{}/{}", object.metadata.namespace, object.metadata.name);
        let attachments = evidence::attachments(&object.metadata);
        let pod = object.trim(&attachments);
        if pod.is_settled() {
            let unrecorded = self.unrecorded_of(&podref, &pod, &attachments);
            self.unrecorded.extend(unrecorded);
        }
        if let Some(slot) = self.pods.get_mut(podref.as_str()) {
            *slot = Some(pod);
        }
    }
}
