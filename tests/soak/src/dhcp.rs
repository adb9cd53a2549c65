//! The DHCP server and router, and what its log says is leased.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use braid_testkit::{Cluster, FabricProcess, tool};

use crate::Fault;

/// How much earlier or later than it happened the soak may learn of a thing, on a busy machine.
const LOSS_WINDOW: Duration = Duration::from_secs(5);

pub(crate) struct Server {
    _process: FabricProcess,
    log: BufReader<File>,
    /// A line that is not yet whole.
    line: String,
    pub(crate) leases: Leases,
}

#[derive(Default)]
pub(crate) struct Leases {
    held: BTreeMap<IpAddr, Lease>,
    losses: Vec<Loss>,
    pub(crate) declines: usize,
}

/// A fault that can take a node's clients away before they have said goodbye.
pub(crate) struct Loss {
    pub(crate) fault: Fault,
    pub(crate) node: &'static str,
    pub(crate) time: Range<Instant>,
}

struct Lease {
    /// A MAC address, or in IPv6 a DUID.
    client: String,
    /// Unknown until it has been seen on an interface.
    node: Option<&'static str>,
    /// When it was last acknowledged, or seen on an interface.
    last_sign: Instant,
}

impl Server {
    /// IPv4 leases are renewed every few seconds. All outlast any outage of the soak's.
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let log = cluster.folder().join("log/dnsmasq.log");
        let flags = "--keep-in-foreground --user=root --pid-file= --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
                     --interface=br-secondary --dhcp-range=10.50.1.0,10.50.16.255,255.255.0.0,1h --dhcp-lease-max=8192 \
                     --interface=br-dhcpv6 --dhcp-range=10.62.1.0,10.62.2.255,255.255.0.0,1h \
                     --enable-ra --quiet-ra --ra-param=*,0,0 --dhcp-range=fd00:62::1:0,fd00:62::1:ffff,64,10m \
                     --interface=br-slaac --dhcp-range=fd00:63::,ra-only,64,1h \
                     --dhcp-option=option:router --dhcp-option=option:T1,5 --dhcp-option=option:T2,10";
        let (program, facility) = (tool("dnsmasq"), format!("--log-facility={}", log.display()));
        let argv = [program.to_str().expect("a plain path"), &facility].into_iter().chain(flags.split_whitespace());
        let process = cluster.spawn_on_fabric(&argv.collect::<Vec<_>>());
        let log = BufReader::new(cluster.wait("the DHCP server's log", || File::open(&log).ok()));
        Self { _process: process, log, line: String::new(), leases: Leases::default() }
    }

    /// The server logs an answer before it sends it, so this learns of every lease that an interface already has.
    pub(crate) fn catch_up(&mut self) {
        while self.log.read_line(&mut self.line).expect("the server's log") > 0 && self.line.ends_with('\n') {
            self.leases.follow(&std::mem::take(&mut self.line), Instant::now());
        }
    }
}

impl Leases {
    fn follow(&mut self, line: &str, now: Instant) {
        let words: Vec<_> = line.split_whitespace().skip_while(|word| !word.starts_with("DHCP")).collect();
        let Some((event, _)) = words.first().and_then(|word| word.split_once('(')) else { return };
        match (event, words.get(1).and_then(|word| word.parse().ok()), &words[1..]) {
            ("DHCPACK" | "DHCPREPLY", Some(address), [_, client, ..]) => {
                let node = self.held.get(&address).filter(|lease| lease.client == *client).and_then(|lease| lease.node);
                self.held.insert(address, Lease { client: (*client).to_owned(), node, last_sign: now });
            }
            ("DHCPRELEASE", Some(address), [_, _]) | ("DHCPDECLINE", Some(address), _) => {
                self.held.remove(&address);
            }
            ("DHCPRELEASE" | "DHCPDECLINE", None, [duid]) => self.held.retain(|_, lease| lease.client != *duid),
            _ => {}
        }
        self.declines += usize::from(event == "DHCPDECLINE");
    }

    /// Notes that an interface has the address, and says whether the server has leased it to that interface.
    /// A DUID does not tell the interface, so any lease of an IPv6 address will do.
    pub(crate) fn observe(&mut self, address: IpAddr, mac: &str, node: &'static str, now: Instant) -> bool {
        let lease = self.held.get_mut(&address).filter(|lease| address.is_ipv6() || lease.client == mac);
        lease.map(|lease| (lease.node, lease.last_sign) = (Some(node), now)).is_some()
    }

    pub(crate) fn note(&mut self, loss: Loss) {
        self.losses.push(loss);
    }

    /// The leases that should have been released, and the number that each kind of fault left to expire.
    pub(crate) fn unreleased(&self) -> (Vec<IpAddr>, BTreeMap<Fault, usize>) {
        let (mut leaked, mut lost) = (Vec::new(), BTreeMap::new());
        for (address, lease) in &self.held {
            let explains = |Loss { node, time, .. }: &&Loss| {
                lease.node.is_none_or(|home| home == *node)
                    && (time.start - LOSS_WINDOW..time.end + LOSS_WINDOW).contains(&lease.last_sign)
            };
            // Of two faults close together, the heavier is blamed.
            match self.losses.iter().filter(explains).map(|loss| loss.fault).max() {
                Some(fault) => *lost.entry(fault).or_default() += 1,
                None => leaked.push(*address),
            }
        }
        (leaked, lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_ends_the_ipv6_lease_of_its_duid_and_a_decline_ends_any() {
        let mut leases = Leases::default();
        for line in [
            "DHCPREPLY(br) fd00:62::1:1 00:04:aa",
            "DHCPREPLY(br) fd00:62::1:2 00:04:bb",
            "DHCPREPLY(br) 00:04:cc no addresses available",
            "DHCPRELEASE(br) 00:04:aa",
            "DHCPACK(br) 10.62.1.8 02:aa",
            "DHCPDECLINE(br) 10.62.1.8 02:aa",
        ] {
            leases.follow(&format!("Jan  1 00:00:00 dnsmasq-dhcp[9]: {line}\n"), Instant::now());
        }
        assert_eq!((leases.unreleased().0, leases.declines), (vec!["fd00:62::1:2".parse().unwrap()], 1));
    }

    #[test]
    fn a_lease_is_excused_only_if_its_last_sign_of_life_was_during_a_loss_on_its_node() {
        let (start, mut leases) = (Instant::now(), Leases::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        let address = |last: u8| IpAddr::from([10, 50, 1, last]);
        let mut log = |seconds, event: &str, last: u8, remark: &str| {
            let line = format!("Jan  1 00:00:00 dnsmasq-dhcp[9]: {event}(br) {} 02:aa {remark}\n", address(last));
            leases.follow(&line, at(seconds));
        };
        (1..=5).for_each(|last| log(0, "DHCPACK", last, ""));
        log(1, "DHCPRELEASE", 1, "");
        log(1, "DHCPRELEASE", 2, "unknown lease");
        log(200, "DHCPACK", 4, "");
        let mut observe = |last, mac, node, seconds| leases.observe(address(last), mac, node, at(seconds));
        assert!(
            observe(2, "02:aa", "struck", 50)
                && observe(3, "02:aa", "struck", 100)
                && observe(5, "02:aa", "other", 100)
        );
        assert!(!observe(2, "02:bb", "struck", 100) && !observe(1, "02:aa", "struck", 100));
        leases.note(Loss { fault: Fault::RebootNode, node: "struck", time: at(100)..at(110) });
        assert_eq!(leases.unreleased(), (vec![address(2), address(4), address(5)], [(Fault::RebootNode, 1)].into()));
    }
}
