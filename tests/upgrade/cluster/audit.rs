//! Compares the kernels, the wire and Braid's records with the workload, and with what an earlier audit saw.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use braid_testkit::{Cluster, items, text};
use ipnet::IpNet;
use serde_json::Value;

use super::kernel::{self, Sandbox};
use super::networks::Network;
use super::wire::{self, DhcpServer, Lease};
use super::workload::{STICKY_POD, Workload};
use crate::wait::wait_for_equal;

/// No pod may get one of these events.
const FORBIDDEN_EVENTS: [&str; 4] = ["AddressLost", "DuplicateAddress", "DHCPLeaseLost", "NetworksMissing"];

pub struct Auditor<'a> {
    cluster: &'a Cluster,
    dhcp: DhcpServer,
    /// These three are what the last audit saw.
    pub sandboxes: BTreeMap<String, Sandbox>,
    leases: BTreeMap<IpAddr, Lease>,
    slices: BTreeMap<String, IpNet>,
}

/// The pod and the MAC address that have each address of the extra networks.
type Holders = BTreeMap<IpAddr, (String, String)>;

impl<'a> Auditor<'a> {
    pub fn new(cluster: &'a Cluster, dhcp: DhcpServer) -> Self {
        let slices = cluster.wait("a slice for each node", || Some(slices(cluster)).filter(|slices| slices.len() == 2));
        Self { cluster, dhcp, sandboxes: BTreeMap::new(), leases: BTreeMap::new(), slices }
    }

    pub fn audit(&mut self, workload: &Workload) {
        let statuses = workload.settle();
        let sandboxes = kernel::sandboxes(self.cluster);
        assert_eq!(Vec::from_iter(sandboxes.keys()), Vec::from_iter(workload.pods.keys()));
        for (name, sandbox) in &sandboxes {
            self.check_interfaces(name, sandbox, &workload.pods[name].networks, &statuses[name]);
            self.check_undisturbed(name, sandbox);
        }
        let holders = holders(&sandboxes);
        let macs = holders.iter().map(|(address, (_, mac))| (*address, mac.clone())).collect();
        assert_eq!(wire::neighbours(self.cluster, &holders.keys().copied().collect()), macs, "the fabric's neighbours");
        self.check_records(&holders);
        self.check_leases(&holders);
        let events = self.cluster.get(&["events"]);
        let harm: Vec<_> =
            items(&events["items"]).filter(|event| FORBIDDEN_EVENTS.contains(&text(&event["reason"]))).collect();
        assert!(harm.is_empty(), "{harm:#?}");
        self.sandboxes = sandboxes;
    }

    /// The pod has the interfaces that it asked for and no others, as its network-status describes them.
    fn check_interfaces(&self, pod: &str, sandbox: &Sandbox, networks: &BTreeMap<String, Network>, status: &Value) {
        let reported = items(status).map(|entry| {
            let addresses: Vec<IpAddr> = items(&entry["ips"]).map(|ip| text(ip).parse().unwrap()).collect();
            (text(&entry["interface"]), (text(&entry["mac"]), addresses))
        });
        let found = sandbox.interfaces.iter().map(|(name, link)| (&**name, (&*link.mac, link.addresses.clone())));
        assert_eq!(BTreeMap::from_iter(found), BTreeMap::from_iter(reported), "the kernel and the status of {pod}");
        for (name, network) in networks {
            let addresses = &sandbox.interfaces[name].addresses;
            let subnets = if *network == Network::Sliced { vec![self.slices[sandbox.node]] } else { network.subnets() };
            let fits =
                addresses.len() == subnets.len() && subnets.iter().zip(addresses).all(|(net, ip)| net.contains(ip));
            assert!(fits, "{name} of {pod} has {addresses:?}, and should have one from each of {subnets:?}");
        }
    }

    /// A pod's container and interfaces are the very ones that it had. The sticky pod's successor has its address.
    fn check_undisturbed(&self, pod: &str, now: &Sandbox) {
        let Some(before) = self.sandboxes.get(pod) else { return };
        if pod == STICKY_POD && before.node != now.node {
            return assert_eq!(now.interfaces["sticky"].addresses, before.interfaces["sticky"].addresses);
        }
        assert_eq!(now.process, before.process, "{pod} was restarted");
        for (name, interface) in &now.interfaces {
            assert_eq!(interface, before.interfaces.get(name).unwrap_or(interface), "{name} of {pod} has changed");
        }
    }

    /// Each Whereabouts address has a reservation, and a pool entry unless it is stored per address. There are no others.
    fn check_records(&self, holders: &Holders) {
        let held_in = |networks: &[Network]| -> BTreeMap<_, _> {
            let held = holders.iter().filter(|(address, _)| networks.contains(&Network::of(**address).unwrap()));
            held.map(|(address, (pod, _))| (*address, format!("default/{pod}"))).collect()
        };
        let reserved = held_in(&[Network::Auto, Network::Pool, Network::Sticky, Network::Sliced, Network::PerAddress]);
        wait_for_equal("the reservations", &reserved, || {
            let reservations = self.cluster.get(&["overlappingrangeipreservations", "-A"]);
            let holder = |reservation: &Value| {
                let address = text(&reservation["metadata"]["name"]).replace('-', ":").parse().unwrap();
                (address, text(&reservation["spec"]["podref"]).to_owned())
            };
            items(&reservations["items"]).map(holder).collect()
        });
        wait_for_equal(
            "the pools' entries",
            &held_in(&[Network::Auto, Network::Pool, Network::Sticky, Network::Sliced]),
            || {
                let mut entries = BTreeMap::new();
                for pool in items(&self.cluster.get(&["ippools", "-A"])["items"]) {
                    let range: IpNet = text(&pool["spec"]["range"]).parse().unwrap();
                    for (offset, entry) in pool["spec"]["allocations"].as_object().into_iter().flatten() {
                        let address = match range.addr() {
                            IpAddr::V4(first) => IpAddr::V4((first.to_bits() + offset.parse::<u32>().unwrap()).into()),
                            IpAddr::V6(first) => IpAddr::V6((first.to_bits() + offset.parse::<u128>().unwrap()).into()),
                        };
                        entries.insert(address, text(&entry["podref"]).to_owned());
                    }
                }
                entries
            },
        );
        assert_eq!(slices(self.cluster), self.slices);
    }

    /// The server has a lease for each DHCP interface and no other, and each is renewed under its first client id.
    fn check_leases(&mut self, holders: &Holders) {
        let leased = holders.iter().filter(|(address, _)| Network::of(**address) == Some(Network::Dhcp));
        let expected: BTreeMap<_, _> = leased.map(|(address, (_, mac))| (*address, mac.clone())).collect();
        let mut leases = BTreeMap::new();
        wait_for_equal("the server's leases", &expected, || {
            leases = self.dhcp.leases();
            leases.iter().map(|(address, lease)| (*address, lease.mac.clone())).collect()
        });
        wait_for_equal("the leases that were renewed", &expected.keys().copied().collect::<BTreeSet<_>>(), || {
            let is_renewed =
                |address: &IpAddr, now: &Lease| leases.get(address).is_some_and(|then| now.expires > then.expires);
            self.dhcp
                .leases()
                .into_iter()
                .filter(|(address, now)| is_renewed(address, now))
                .map(|(address, _)| address)
                .collect()
        });
        for (address, lease) in &leases {
            let before = self.leases.get(address).filter(|before| before.mac == lease.mac).unwrap_or(lease);
            assert_eq!(lease.client_id, before.client_id, "the client id of {address}");
        }
        self.dhcp.assert_refused_nothing();
        self.leases = leases;
    }
}

fn holders(sandboxes: &BTreeMap<String, Sandbox>) -> Holders {
    let mut holders = Holders::new();
    for (pod, sandbox) in sandboxes {
        for interface in sandbox.interfaces.values() {
            for address in &interface.addresses {
                let other = holders.insert(*address, (pod.clone(), interface.mac.clone()));
                assert_eq!(other, None, "{pod} has {address} too");
            }
        }
    }
    holders.retain(|address, _| Network::of(*address).is_some());
    holders
}

fn slices(cluster: &Cluster) -> BTreeMap<String, IpNet> {
    let pools = cluster.get(&["nodeslicepools", "-A"]);
    let slices = items(&pools["items"]).flat_map(|pool| items(&pool["status"]["allocations"]));
    let assigned = slices.filter(|slice| !text(&slice["nodeName"]).is_empty());
    assigned.map(|slice| (text(&slice["nodeName"]).to_owned(), text(&slice["sliceRange"]).parse().unwrap())).collect()
}
