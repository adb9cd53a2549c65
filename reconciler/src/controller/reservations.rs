//! Every reservation of the namespace, in about 250 bytes each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use braid_cluster::Reservation;
use braid_ipam::protocol::{Holder, Mode};
use braid_ipam::store::ownership::{Ownership, holder_in};
use braid_ipam::verdicts::Origin;
use braid_netconf::whereabouts::address_set::{AddressSet, address, number};
use braid_netconf::whereabouts::names::{PoolId, reservation_readings};

#[derive(Default)]
pub(super) struct Reservations {
    /// By `network_name`.
    scopes: HashMap<String, Scope>,
    /// Many reservations share one.
    origins: HashSet<Arc<Origin>>,
}

#[derive(Default)]
struct Scope {
    by_address: BTreeMap<u128, Reserved>,
    addresses: AddressSet,
    /// The addresses of IPAMClaims that no pod has.
    unattached: HashMap<IpAddr, Ownership>,
}

pub(super) struct Reserved {
    /// The container ID, the interface and the pod, with a line break between them. Only the last can have one itself.
    holder: Box<str>,
    origin: Arc<Origin>,
    pub(super) mode: Mode,
    /// Whether it has no pod UID, as a parked address has none, and so passes to the next pod of the same name.
    pub(super) is_inheritable: bool,
}

/// What a change to a reservation bears on.
pub(super) struct Update {
    /// Each `network_name` and address that its name stands for.
    pub(super) readings: Vec<(String, IpAddr)>,
    /// The node that has claimed it, unless it was released.
    pub(super) node: Option<String>,
    pub(super) has_new_origin: bool,
}

impl Reserved {
    pub(super) fn holder(&self) -> Holder {
        let mut parts = self.holder.splitn(3, '\n').map(str::to_owned);
        let [id, ifname, podref] = [(); 3].map(|()| parts.next().unwrap_or_default());
        Holder { id, podref, ifname }
    }

    /// Whether the controller is to copy it to this pool.
    pub(super) fn is_mirrored_to(&self, pool: &PoolId) -> bool {
        self.mode == Mode::Mirrored && self.origin.pool == *pool
    }
}

impl Reservations {
    /// Notes a reservation as it now is, or as gone.
    pub(super) fn set(&mut self, found: Reservation, exists: bool) -> Update {
        let (name, owner) = (found.metadata.name.as_deref().unwrap_or_default(), Ownership::of(&found.metadata));
        let holder = owner.as_ref().map_or_else(|| holder_in(found.spec), |owner| owner.holder.clone());
        let has_no_user =
            |owner: &&Ownership| found.metadata.annotations.iter().all(|all| owner.attachments(all).is_empty());
        let unattached = owner.as_ref().filter(|owner| owner.holder.is_ipam_claim()).filter(has_no_user);
        let (mut readings, known_origins) = (Vec::new(), self.origins.len());
        for (network_name, address) in reservation_readings(name) {
            let scope = self.scopes.entry(network_name.to_owned()).or_default();
            readings.push((network_name.to_owned(), address));
            scope.unattached.remove(&address);
            if !exists || owner.as_ref().is_some_and(|owner| owner.pool.network_name != network_name) {
                scope.by_address.remove(&number(address));
                scope.addresses.remove(address);
                continue;
            }
            let origin = Origin::of_reservation(network_name, address, owner.as_ref(), &holder.podref);
            let origin = self.origins.get(&origin).cloned().unwrap_or_else(|| Arc::new(origin));
            self.origins.insert(Arc::clone(&origin));
            let reserved = Reserved {
                holder: [&*holder.id, &holder.ifname, &holder.podref].join("\n").into(),
                origin,
                mode: owner.as_ref().map_or(Mode::Pool, |owner| owner.mode),
                is_inheritable: owner.as_ref().is_none_or(|owner| owner.pod_uid.is_empty()),
            };
            scope.by_address.insert(number(address), reserved);
            scope.addresses.insert(address);
            scope.unattached.extend(unattached.map(|owner| (address, owner.clone())));
        }
        let node = owner.map(|owner| owner.node).filter(|node| exists && !node.is_empty());
        Update { readings, node, has_new_origin: self.origins.len() > known_origins }
    }

    pub(super) fn get(&self, network_name: &str, address: IpAddr) -> Option<&Reserved> {
        self.scopes.get(network_name)?.by_address.get(&number(address))
    }

    /// Those in the pool's subnet, whichever pool they were claimed through.
    pub(super) fn within(&self, pool: &PoolId) -> impl Iterator<Item = (IpAddr, &Reserved)> {
        let subnet = number(pool.subnet.network())..=number(pool.subnet.broadcast());
        let scope = self.scopes.get(&pool.network_name).into_iter();
        scope
            .flat_map(move |scope| scope.by_address.range(subnet.clone()))
            .map(|(at, reserved)| (address(*at), reserved))
    }

    pub(super) fn addresses(&self, network_name: &str) -> &AddressSet {
        static NONE: LazyLock<AddressSet> = LazyLock::new(AddressSet::default);
        self.scopes.get(network_name).map_or(&NONE, |scope| &scope.addresses)
    }

    /// The addresses of IPAMClaims that no pod has, and that pass a test of the IPAMClaim's UID and the address.
    pub(super) fn unattached(&self, test: &dyn Fn(&str, IpAddr) -> bool) -> Vec<(IpAddr, Ownership)> {
        let all = self.scopes.values().flat_map(|scope| &scope.unattached);
        let passing = all.filter(|(address, owner)| test(&owner.pod_uid, **address));
        passing.map(|(address, owner)| (*address, owner.clone())).collect()
    }

    pub(super) fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.origins.iter().map(|origin| &**origin)
    }

    pub(super) fn len(&self) -> usize {
        self.scopes.values().map(|scope| scope.by_address.len()).sum()
    }

    /// Drops what no reservation refers to any more.
    pub(super) fn prune(&mut self) {
        self.origins.retain(|origin| Arc::strong_count(origin) > 1);
        self.scopes.retain(|_, scope| !scope.by_address.is_empty());
    }
}
