//! What must hold at every moment. A scan takes time, so each suspicion is confirmed by a second look.

mod expectations;
mod features;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use braid_testkit::Cluster;

pub(crate) use self::expectations::Expectations;
use crate::kernel::{self, Sandbox};
use crate::{Network, dhcp, lock};

pub(crate) struct Checker {
    server: Mutex<dhcp::Server>,
    expectations: Mutex<Expectations>,
    /// The sandboxes of the last scan by the number of the pod that ran in each, and whether they lacked nothing.
    running: Mutex<HashMap<u64, (Sandbox, bool)>>,
}

impl Checker {
    pub(crate) fn new(server: dhcp::Server) -> Self {
        Self { server: Mutex::new(server), expectations: Mutex::default(), running: Mutex::default() }
    }

    /// Looks at both nodes and the foreign host once, and describes each broken promise.
    pub(crate) fn scan(&self, cluster: &Cluster) -> Vec<String> {
        let (began, sandboxes) = (Instant::now(), kernel::sandboxes(cluster));
        let mut broken = duplicates(&sandboxes);
        broken.extend(self.unleased(&sandboxes));
        let (mut expectations, mut running) = (self.expectations(), HashMap::new());
        expectations.begin_scan(&sandboxes);
        for sandbox in sandboxes {
            let Some((tag, _)) = &sandbox.pod else { continue };
            let lacks = features::lacks(&sandbox, tag);
            let is_whole = lacks.is_empty();
            let mut found = expectations.unexcused(&sandbox, tag, lacks, began);
            found.extend(features::wrong_values(&sandbox, tag));
            found.extend(expectations.check(&sandbox, tag, is_whole));
            // A runtime adds a pod's networks before it starts a container, and stops the containers before it removes them.
            if !found.is_empty() && sandbox.still_runs() {
                broken.extend(found.iter().map(|what| format!("{sandbox} {what}")));
            }
            running.insert(tag.serial, (sandbox, is_whole));
        }
        *lock(&self.running) = running;
        broken
    }

    pub(crate) fn runs(&self, serial: u64) -> bool {
        lock(&self.running).contains_key(&serial)
    }

    /// The pod's sandbox, if it ran with all its networks.
    pub(crate) fn whole(&self, serial: u64) -> Option<Sandbox> {
        lock(&self.running).get(&serial).filter(|(_, is_whole)| *is_whole).map(|(sandbox, _)| sandbox.clone())
    }

    pub(crate) fn running(&self) -> Vec<Sandbox> {
        lock(&self.running).values().map(|(sandbox, _)| sandbox.clone()).collect()
    }

    pub(crate) fn expectations(&self) -> MutexGuard<'_, Expectations> {
        lock(&self.expectations)
    }

    /// The DHCP server, with its log read to the end.
    pub(crate) fn server(&self) -> MutexGuard<'_, dhcp::Server> {
        let mut server = lock(&self.server);
        server.catch_up();
        server
    }

    fn unleased(&self, sandboxes: &[Sandbox]) -> Vec<String> {
        let (mut server, mut broken) = (self.server(), Vec::new());
        let subnets = [Network::Dhcp, Network::Dhcpv6].map(|network| network.subnets("")).concat();
        for (sandbox, name, address) in
            addresses_in_use(sandboxes).filter(|(.., address)| subnets.iter().any(|subnet| subnet.contains(address)))
        {
            let is_leased = server.leases.observe(address, &sandbox.interfaces[name].mac, sandbox.node, Instant::now());
            if !is_leased && sandbox.still_runs() && sandbox.still_has(name, address) {
                broken.push(format!("{address} is on {name} of {sandbox}, to which the DHCP server has not leased it"));
            }
        }
        broken
    }
}

fn addresses_in_use(sandboxes: &[Sandbox]) -> impl Iterator<Item = (&Sandbox, &str, IpAddr)> {
    sandboxes.iter().flat_map(|sandbox| {
        sandbox.interfaces.iter().flat_map(move |(name, interface)| {
            interface.addresses.iter().map(move |address| (sandbox, name.as_str(), *address))
        })
    })
}

/// If the interface that was read first still has the address, it had it while the other was read.
fn duplicates(sandboxes: &[Sandbox]) -> Vec<String> {
    // The pods of one IPAMClaim share its address. Their MAC address tells them, also before a container runs.
    let machine =
        |sandbox: &Sandbox, name: &str| (name == Network::Claimed.name()).then(|| sandbox.interfaces[name].mac.clone());
    let (mut holders, mut broken) = (HashMap::<_, Vec<(&Sandbox, &str)>>::new(), Vec::new());
    for (sandbox, name, address) in addresses_in_use(sandboxes) {
        let earlier = holders.entry(address).or_default();
        for (first, its_name) in earlier.iter() {
            let is_shared = machine(sandbox, name).is_some_and(|mac| machine(first, its_name) == Some(mac));
            if !is_shared && first.still_has(its_name, address) {
                let both = format!("{its_name} of {first}, and {name} of {sandbox}");
                broken.push(format!("{address} is on two live interfaces: {both}"));
            }
        }
        earlier.push((sandbox, name));
    }
    broken
}
