//! The node's routes to pods whose gateway is outside their subnet, so that the gateway's own subnet misses them.

use braid_cni::{Call, Failures, IpConfig, Result};
use braid_netconf::bridge::Bridge;
use braid_netconf::config::Config;
use braid_netlink::{Link, Netlink, Route, Scope};

use crate::interface::addressing::ignore_exists;
use crate::owners::{Owner, OwnerStore};
use crate::pod::Pod;

const OWNERS: OwnerStore = OwnerStore("host-routes");

pub(super) fn add(pod: &Pod, gateway_link: &Link, ips: &[IpConfig]) -> Result<()> {
    let outside = ips.iter().filter(|ip| ip.gateway.is_some_and(|gateway| !ip.address.contains(&gateway)));
    let addresses: Vec<_> = outside.map(|ip| ip.address.addr()).collect();
    if addresses.is_empty() {
        return Ok(());
    }
    let mut owner = OWNERS.owner(pod.call)?;
    owner.addresses = addresses;
    let _lock = crate::owners::lock(OWNERS.0)?;
    OWNERS.write(&owner)?;
    routes(&owner, gateway_link).try_for_each(|route| ignore_exists(pod.host.add_route(&route)))
}

pub(super) fn del(call: &Call) -> Result<()> {
    let owner = OWNERS.owner(call)?;
    if owner.addresses.is_empty() { Ok(()) } else { remove(call, owner) }
}

pub(super) fn gc(call: &Call) -> Result<()> {
    let mut failures = Failures::default();
    for owner in OWNERS.stale(call)? {
        failures.note(remove(call, owner));
    }
    failures.finish()
}

/// A route names only an address, so it stays if that has since been issued to another pod.
fn remove(call: &Call, mut owner: Owner) -> Result<()> {
    let _lock = crate::owners::lock(OWNERS.0)?;
    let mut others = OWNERS.all()?;
    others.retain(|other| other.network == owner.network && !other.is(&owner));
    owner.addresses.retain(|address| others.iter().all(|other| !other.addresses.contains(address)));
    let (config, host) = (Bridge::read(call).unwrap_or_default(), Netlink::open()?);
    if let Some(link) = host.find_link(config.vlan_gateway().as_deref().unwrap_or(config.name()))? {
        routes(&owner, &link).try_for_each(|route| host.delete_route(&route))?;
    }
    OWNERS.remove(&owner)
}

fn routes(owner: &Owner, link: &Link) -> impl Iterator<Item = Route> {
    owner.addresses.iter().map(|address| Route { scope: Scope::Link, ..Route::new((*address).into(), link.index) })
}
