//! `firewall`: lets the pod's traffic through the node's forwarding filter.

mod dbus;
mod firewalld;
mod iptables;

use std::net::IpAddr;

use braid_cni::{Call, CniResult, Error, Failures, Result, Undo, Version};
use braid_netconf::config::key_or_default;
use braid_netconf::firewall::{Firewall, Policy};
use braid_netconf::netfilter::check_name;

use self::firewalld::Firewalld;
use super::ChainedPlugin;
use crate::owners::{self, Owner, OwnerStore};

const OWNERS: OwnerStore = OwnerStore("firewall");

impl ChainedPlugin for Firewall {
    const OLDEST: Version = Version::V0_4_0;

    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()> {
        let (isolation, mut firewalld) = (isolation(self, result)?, chosen_firewalld(self)?);
        let mut owner = OWNERS.owner(call)?;
        owner.addresses = addresses(result);
        owner.zone = firewalld.as_ref().map(|_| zone(&self.firewalld_zone).to_owned());
        let _lock = owners::lock("firewall")?;
        OWNERS.write(&owner)?;
        undo.push(|| Self::remove(call));
        if let Some(firewalld) = &mut firewalld {
            owner.addresses.iter().try_for_each(|address| firewalld.add(zone(&self.firewalld_zone), *address))?;
        }
        iptables::add(&owner.addresses, firewalld.is_none().then(|| self.admin_chain()), isolation)
    }

    fn verify(&self, _call: &Call, result: &CniResult) -> Result<()> {
        let mut firewalld = chosen_firewalld(self)?;
        for address in addresses(result) {
            let admitted = match &mut firewalld {
                Some(firewalld) => firewalld.has(zone(&self.firewalld_zone), address)?,
                None => iptables::accepts(address, self.admin_chain())?,
            };
            if !admitted {
                return Err(Error::other(format!("the firewall rules that admit {address} are missing")));
            }
        }
        Ok(())
    }

    fn remove(call: &Call) -> Result<()> {
        let mut owner = OWNERS.owner(call)?;
        if owner.addresses.is_empty() {
            // Upstream added it, or nobody did.
            owner.addresses = addresses(&call.prev_result().unwrap_or_default().unwrap_or_default());
            owner.zone = (key_or_default::<String>(call, "backend") != "iptables" && Firewalld::find().is_ok())
                .then(|| zone(&key_or_default::<String>(call, "firewalldZone")).to_owned());
        }
        remove(&owner)
    }

    fn gc(call: &Call) -> Result<()> {
        // A pod without a record may hold a stale record's address by now. The records stay for a later GC.
        if !OWNERS.has_all_valid(call)? {
            return Ok(());
        }
        let mut failures = Failures::default();
        for owner in OWNERS.stale(call)? {
            failures.note(remove(&owner));
        }
        failures.finish()
    }
}

/// firewalld, if the addresses go there and not to iptables.
fn chosen_firewalld(config: &Firewall) -> Result<Option<Firewalld>> {
    match config.backend.as_str() {
        "iptables" => Ok(None),
        "firewalld" => Firewalld::find()?.map(Some).ok_or_else(|| {
            Error::other("firewalld is not running on this node; start it or set \"backend\": \"iptables\"")
        }),
        _ => Ok(Firewalld::find().unwrap_or_default()),
    }
}

/// The bridge to isolate, which `bridge` lists first in its result.
fn isolation<'r>(config: &Firewall, result: &'r CniResult) -> Result<Option<(&'r str, Policy)>> {
    let policy = config.policy()?;
    if policy == Policy::Open {
        return Ok(None);
    }
    let bridge = result.interfaces.first().filter(|interface| interface.sandbox.is_empty());
    let bridge = bridge.ok_or_else(|| Error::config("ingressPolicy needs a bridge; list firewall after bridge"))?;
    check_name("bridge", &bridge.name).map(|()| Some((bridge.name.as_str(), policy)))
}

fn addresses(result: &CniResult) -> Vec<IpAddr> {
    result.ips.iter().map(|ip| ip.address.addr()).collect()
}

fn zone(configured: &str) -> &str {
    if configured.is_empty() { "trusted" } else { configured }
}

/// Rules name only an address, so they stay if it has since been issued to another pod.
fn remove(owner: &Owner) -> Result<()> {
    let _lock = owners::lock("firewall")?;
    let records = OWNERS.all()?;
    let mut addresses = owner.addresses.clone();
    addresses.retain(|address| records.iter().all(|record| record.is(owner) || !record.addresses.contains(address)));
    // A firewalld that has stopped has forgotten them.
    if let Some(zone) = &owner.zone
        && let Some(mut firewalld) = Firewalld::find()?
    {
        addresses.iter().try_for_each(|address| firewalld.remove(zone, *address))?;
    }
    iptables::remove(&addresses)?;
    OWNERS.remove(owner)
}
