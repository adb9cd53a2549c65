//! Keeping the [`State`] current.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use braid_cluster::{Change, IpPool, NetworkAttachmentDefinition, Reservation};
use braid_ipam::store::hint::{HINT, HINT_PREFIX};
use braid_ipam::store::pools::generation_of;
use braid_ipam::verdicts::Definition;
use braid_netconf::whereabouts::names::pool_readings;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::Controller;
use super::election::Promise;
use super::reservations::Update;
use super::state::{State, Watch};

/// Each may have a megabyte of text, and a page is in memory three times while it is read.
const DEFINITIONS_PER_PAGE: u32 = 10;
/// For each page etcd counts all the keys that remain, so small pages make a large listing slow.
const RESERVATIONS_PER_PAGE: u32 = 2000;
/// How long a pool may go unwritten before the nodes are told to write their own entries.
const FAILURE_TOLERANCE: Duration = Duration::from_secs(10);

impl Controller {
    pub(super) async fn watch(&self) {
        let (api, running) =
            (&self.store.api, Config::default().fields("status.phase!=Succeeded,status.phase!=Failed"));
        tokio::join!(
            self.follow(
                Watch::Reservations,
                api.of(),
                Config::default().page_size(RESERVATIONS_PER_PAGE),
                |state| state.reservations = Default::default(),
                note_reservation
            ),
            self.follow(
                Watch::Pools,
                api.of(),
                Config::default(),
                |state| state.stored_pools = Default::default(),
                note_pool
            ),
            self.follow(Watch::Leases, api.of(), Config::default(), |state| state.stored_hints.clear(), note_lease),
            self.follow(
                Watch::Pods,
                api.of(),
                running,
                |state| state.upstream.pods.clear(),
                |state, pod: PartialObjectMeta<Pod>, exists| {
                    state.upstream.note_pod(pod.name_any(), pod.labels(), exists);
                }
            ),
            self.watch_definitions(),
            crate::ipam_claims::free_for_ever(
                &self.store,
                |test| self.state().reservations.unattached(test),
                |error| self.note_failure(error)
            ),
        );
    }

    /// What to tell the nodes.
    pub(super) fn promise(&self) -> Promise {
        let state = self.state();
        let flag = self.upstream_nodes.then(|| "upstreamNodes is set in the chart".to_owned());
        let is_failing = |since: std::time::Instant| since.elapsed() > FAILURE_TOLERANCE;
        let failing = state.pools.iter().filter(|(_, pool)| pool.failing_since.is_some_and(is_failing));
        let failing =
            failing.map(|(pool, _)| format!("IPPool {} cannot be written; see the controller's log", pool.name()));
        let hints = state.hints_failing_since.filter(|since| is_failing(*since));
        let failing = failing.chain(hints.map(|_| "hints cannot be written; see the controller's log".to_owned()));
        match flag.or_else(|| state.upstream.sign()).or(failing.min()) {
            Some(reason) => Promise::Withheld(reason),
            None if state.has_caught_up => Promise::Made,
            None => Promise::Undecided,
        }
    }

    async fn follow<K>(
        &self,
        watch: Watch,
        api: Api<K>,
        config: Config,
        clear: impl Fn(&mut State),
        note: impl Fn(&mut State, K, bool),
    ) where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        braid_cluster::watch(api, config, |change| {
            let mut state = self.state();
            match change {
                // The objects may come back older, after a restore of etcd, so every pool is examined again.
                Change::Reset => {
                    clear(&mut state);
                    state.current.remove(&watch);
                    state.pools.clear();
                    (state.has_caught_up, state.needs_update) = (false, true);
                }
                Change::Listed => _ = state.current.insert(watch),
                Change::Applied(object) => note(&mut state, object, true),
                Change::Deleted(object) => note(&mut state, object, false),
            }
            self.wake();
            if watch != Watch::Reservations {
                self.status_changed.notify_one();
            }
        })
        .await;
    }

    /// Whereabouts can run without Multus, so a watch that fails leaves the definitions as they were last listed.
    async fn watch_definitions(&self) {
        let (mut by_name, mut is_listed, mut has_started) = (BTreeMap::new(), false, false);
        let api = Api::<NetworkAttachmentDefinition>::all(self.store.api.client.clone());
        braid_cluster::watch(api, Config::default().page_size(DEFINITIONS_PER_PAGE), |change| {
            let key = |nad: &NetworkAttachmentDefinition| (nad.namespace().unwrap_or_default(), nad.name_any());
            let mut state = self.state();
            match change {
                Change::Reset if !std::mem::replace(&mut has_started, true) => return,
                Change::Reset => (by_name, is_listed) = (BTreeMap::new(), false),
                Change::Listed => is_listed = true,
                Change::Applied(nad) => {
                    let (namespace, name) = key(&nad);
                    let networks = Definition::all_in(&namespace, &name, &nad.spec.config, None);
                    if by_name.insert((namespace, name), networks.clone()).unwrap_or_default() == networks || !is_listed
                    {
                        return;
                    }
                }
                Change::Deleted(nad) => _ = by_name.remove(&key(&nad)),
            }
            if is_listed {
                state.definitions = by_name.values().flatten().cloned().collect();
            }
            state.current.insert(Watch::Definitions);
            state.needs_update = true;
            self.wake();
        })
        .await;
    }

    fn wake(&self) {
        self.hints_due.notify_one();
        self.mirror_due.notify_one();
    }
}

fn note_reservation(state: &mut State, reservation: Reservation, exists: bool) {
    let Update { readings, node, has_new_origin } = state.reservations.set(reservation, exists);
    state.needs_update |= has_new_origin;
    readings.iter().for_each(|(network_name, address)| state.note_change(network_name, *address, node.as_deref()));
}

fn note_pool(state: &mut State, stored: PartialObjectMeta<IpPool>, exists: bool) {
    let (name, generation) = (stored.name_any(), exists.then(|| generation_of(&stored.metadata)));
    let subnets: Vec<_> = pool_readings(&name).map(|(_, subnet)| subnet).collect();
    let known = state.pools.iter_mut().find(|(pool, _)| subnets.contains(&pool.subnet) && pool.name() == name);
    state.needs_update |= !exists || (known.is_none() && generation.as_ref().is_some_and(|(_, number)| *number == 1));
    if let Some((_, pool)) =
        known.filter(|(_, pool)| pool.examined.as_ref().is_none_or(|it| it.generation != generation))
    {
        pool.schedule_mirror();
    }
    state.stored_pools.set(&name, generation.as_ref());
}

fn note_lease(state: &mut State, lease: Lease, exists: bool) {
    let name = lease.name_any();
    if !name.starts_with(HINT_PREFIX) {
        let just_changed = state.current.contains(&Watch::Leases);
        return if exists {
            state.upstream.note_lease(&lease, just_changed)
        };
    }
    let text = lease.annotations().get(HINT).cloned().unwrap_or_default();
    let stored = (lease.resource_version().unwrap_or_default(), text);
    let known =
        if exists { state.stored_hints.insert(name.clone(), stored.clone()) } else { state.stored_hints.remove(&name) };
    // Somebody else has changed it, such as a leader that was paused.
    if !exists || known != Some(stored) {
        state.pools.values_mut().filter(|pool| pool.lease_name == name).for_each(|pool| pool.changes += 1);
    }
}
