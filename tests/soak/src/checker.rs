//! What must hold at every moment. A scan takes time, so each suspicion is confirmed by a second look.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use braid_testkit::Cluster;

use crate::kernel::{self, Sandbox};
use crate::{Network, dhcp, lock};

pub(crate) struct Checker {
    server: Mutex<dhcp::Server>,
    /// The sandboxes of the last scan, by the number of the pod that ran in each.
    running: Mutex<HashMap<u64, Sandbox>>,
    pub(crate) scans: AtomicUsize,
}

impl Checker {
    pub(crate) fn new(server: dhcp::Server) -> Self {
        Self { server: Mutex::new(server), running: Mutex::default(), scans: AtomicUsize::new(0) }
    }

    /// Looks at both nodes once, and describes each broken promise.
    pub(crate) fn scan(&self, cluster: &Cluster) -> Vec<String> {
        let sandboxes = kernel::sandboxes(cluster);
        let mut broken = duplicates(&sandboxes);
        broken.extend(sandboxes.iter().flat_map(missing_networks));
        broken.extend(self.unleased(&sandboxes));
        let running = sandboxes.into_iter().filter_map(|sandbox| Some((sandbox.pod.as_ref()?.0.serial, sandbox)));
        *lock(&self.running) = running.collect();
        self.scans.fetch_add(1, Ordering::Relaxed);
        broken
    }

    pub(crate) fn sandbox_of(&self, serial: u64) -> Option<Sandbox> {
        lock(&self.running).get(&serial).cloned()
    }

    /// The DHCP server, with its log read to the end.
    pub(crate) fn server(&self) -> MutexGuard<'_, dhcp::Server> {
        let mut server = lock(&self.server);
        server.catch_up();
        server
    }

    fn unleased(&self, sandboxes: &[Sandbox]) -> Vec<String> {
        let (mut server, mut broken) = (self.server(), Vec::new());
        for (sandbox, name, address) in
            addresses_in_use(sandboxes).filter(|(.., address)| Network::Dhcp.contains(*address))
        {
            let is_leased = server.leases.observe(address, &sandbox.interfaces[name].mac, sandbox.node, Instant::now());
            if !is_leased && sandbox.still_runs() {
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
    let (mut holders, mut broken) = (HashMap::new(), Vec::new());
    for (sandbox, name, address) in addresses_in_use(sandboxes) {
        if let Some((first, its_name)) = holders.insert(address, (sandbox, name))
            && first.still_has(its_name, address)
        {
            broken.push(format!("{address} is on two live interfaces: {its_name} of {first}, and {name} of {sandbox}"));
        }
    }
    broken
}

/// A runtime adds a pod's networks before it starts a container, and stops the containers before it removes them.
fn missing_networks(sandbox: &Sandbox) -> Vec<String> {
    let Some((tag, _)) = &sandbox.pod else { return Vec::new() };
    let addresses = |name: &str| sandbox.interfaces.get(name).map_or(&[][..], |interface| &interface.addresses);
    let is_whole = |network: &Network| {
        let (subnets, addresses) = (network.subnets(), addresses(network.name()));
        subnets.iter().all(|subnet| addresses.iter().filter(|address| subnet.contains(*address)).count() == 1)
    };
    let extra = tag.networks.iter().filter(|network| !is_whole(network)).map(|network| network.name());
    let missing = extra.chain(addresses("eth0").is_empty().then_some("eth0")).filter(|_| sandbox.still_runs());
    missing.map(|name| format!("{sandbox} runs without its network {name}, which has {:?}", addresses(name))).collect()
}
