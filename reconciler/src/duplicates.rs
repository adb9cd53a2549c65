//! Addresses that two running pods have.

use std::collections::BTreeMap;
use std::net::IpAddr;

use braid_cluster::{NetworkStatus, PodRef};
use braid_ipam::verdicts::{PodSummary, uses_reservations};
use braid_netconf::whereabouts::{Storage, ipam_claim};
use ipnet::IpNet;

use crate::{Held, Inventory, IpamClaimId};

/// One address of one network, and the running pods that have it by the records or by their own status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Duplicate {
    pub address: IpAddr,
    pub network_name: String,
    /// At least two. Those that the records name come first.
    pub users: Vec<User>,
}

/// A pod that has an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub pod: PodRef,
    pub node: String,
    pub interface: String,
    /// Whether a pool entry or a reservation names it.
    pub recorded: bool,
}

/// An address in a pod's status that no record gives to that pod.
pub(crate) struct Unrecorded {
    scope: Scope,
    user: User,
}

/// With no reservations, an address is unique only within its pool's subnet.
type Scope = (String, IpAddr, Option<IpNet>);

impl Inventory {
    /// The addresses that more than one running pod has.
    pub fn duplicates(&self) -> Vec<Duplicate> {
        let mut users = BTreeMap::<Scope, Vec<User>>::new();
        let mut unrecorded = BTreeMap::<_, Vec<_>>::new();
        for each in &self.unrecorded {
            unrecorded.entry((each.scope.0.as_str(), each.scope.1)).or_default().push(each);
        }
        let disputed = |holders: &&[Held]| holders.len() > 1 || unrecorded.contains_key(&holders[0].key());
        for held in self.held.chunk_by(|a, b| a.key() == b.key()).filter(disputed).flatten() {
            // The pods of one IPAMClaim are meant to share its address, so the first stands for them all.
            let running = |user| Some((user, self.pod(user).filter(|pod| pod.is_settled() && !pod.disowns(user))?));
            let Some((held, pod)) = held.users().find_map(running) else { continue };
            let alone = held
                .pool
                .as_ref()
                .filter(|pool| held.reservation.is_none() && uses_reservations(&self.definitions, pool) != Some(true));
            let scope = (held.network_name.clone(), held.address, alone.map(|pool| pool.subnet));
            users.entry(scope).or_default().push(user(&held.holder.podref, pod, &held.holder.ifname, true));
        }
        for Unrecorded { scope, user } in unrecorded.into_values().flatten() {
            users.entry(scope.clone()).or_default().push(user.clone());
        }
        users.retain(|(network_name, address, _), users| {
            // To this namespace, the pods of a network whose records are in another all look unrecorded.
            let is_ours = users[0].recorded || self.covering((network_name, *address)).is_some();
            is_ours && users.iter().any(|user| user.pod != users[0].pod)
        });
        users
            .into_iter()
            .map(|((network_name, address, _), users)| Duplicate { address, network_name, users })
            .collect()
    }

    pub(crate) fn unrecorded_of(
        &self,
        podref: &str,
        pod: &PodSummary,
        attachments: &[NetworkStatus],
        networks_annotation: &str,
    ) -> Vec<Unrecorded> {
        // A migration's target may have attached since the reservations were listed.
        let is_named = |id: IpamClaimId| {
            podref.split('/').next() == Some(&id.namespace)
                && ipam_claim::items(networks_annotation).iter().any(|item| item.ipam_claim_reference == id.name)
        };
        let addresses = attachments
            .iter()
            .flat_map(|attachment| attachment.addresses().into_iter().map(move |ip| (attachment, ip)));
        let unrecorded = addresses.filter_map(|(attachment, address)| {
            let mut defined = self.definitions.iter().filter(|definition| definition.name == attachment.name);
            let (network, subnet) = defined.find_map(|each| Some((&each.network, each.subnet_of(address)?)))?;
            let is_own = |held: &Held| {
                held.users().any(|user| user.holder.podref == podref && pod.owns(user))
                    || held.ipam_claim().is_some_and(is_named)
            };
            let subnet =
                network.slice_length.map_or(Some(subnet), |length| Some(IpNet::new(address, length).ok()?.trunc()));
            // Its record may be under the `network_name` that the network had when the pod started.
            let is_recorded = || self.network_names.iter().any(|name| self.holders(name, address).iter().any(is_own));
            (!self.holders(&network.network_name, address).iter().any(is_own)).then(|| Unrecorded {
                scope: (network.network_name.clone(), address, subnet.filter(|_| network.storage == Storage::PoolOnly)),
                user: user(podref, pod, &attachment.interface, is_recorded()),
            })
        });
        unrecorded.collect()
    }
}

fn user(podref: &str, pod: &PodSummary, interface: &str, recorded: bool) -> User {
    let (namespace, name) = podref.split_once('/').unwrap_or_default();
    User {
        pod: PodRef { namespace: namespace.to_owned(), name: name.to_owned(), uid: pod.uid.to_string() },
        node: pod.node.to_string(),
        interface: interface.to_owned(),
        recorded,
    }
}
