//! The sources of a firewalld zone.

use std::net::IpAddr;

use braid_cni::{Error, Result, quote};
use ipnet::IpNet;

use super::dbus::{self, Bus, BusError, Interface};

const ZONES: Interface = Interface {
    service: "org.fedoraproject.FirewallD1",
    object: "/org/fedoraproject/FirewallD1",
    name: "org.fedoraproject.FirewallD1.zone",
};

pub(super) struct Firewalld(Bus);

impl Firewalld {
    /// `None` if the node has no system bus, or firewalld is not on it.
    pub(super) fn find() -> Result<Option<Self>> {
        let find = || {
            let Some(mut bus) = Bus::system()? else { return Ok(None) };
            Ok(bus.call(&dbus::DAEMON, "NameHasOwner", &[ZONES.service])?.is_true().then_some(Self(bus)))
        };
        find().map_err(|error: BusError| Error::other(error).within("looking for firewalld"))
    }

    pub(super) fn has(&mut self, zone: &str, address: IpAddr) -> Result<bool> {
        self.call("querySource", zone, address).map(|reply| reply.is_true()).map_err(|e| failure(&e, zone, address))
    }

    pub(super) fn add(&mut self, zone: &str, address: IpAddr) -> Result<()> {
        if !self.has(zone, address)? {
            self.call("addSource", zone, address).map_err(|error| failure(&error, zone, address))?;
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, zone: &str, address: IpAddr) -> Result<()> {
        let removed = match self.call("querySource", zone, address) {
            Ok(reply) if reply.is_true() => self.call("removeSource", zone, address).map(drop),
            // It refuses the question about a zone that does not exist, and such a zone holds nothing.
            Ok(_) | Err(BusError::Refused(_)) => Ok(()),
            Err(error) => Err(error),
        };
        removed.map_err(|error| failure(&error, zone, address))
    }

    fn call(&mut self, method: &str, zone: &str, address: IpAddr) -> Result<dbus::Reply, BusError> {
        self.0.call(&ZONES, method, &[zone, &IpNet::from(address).to_string()])
    }
}

fn failure(error: &BusError, zone: &str, address: IpAddr) -> Error {
    Error::other(error).within(format_args!("{address} in firewalld zone {}", quote(zone)))
}
