//! The DHCP server, and what its log says is leased.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use braid_testkit::{Cluster, FabricProcess, tool};

/// How much earlier or later than it happened the soak may learn of a thing, on a busy machine.
const BLUR: Duration = Duration::from_secs(5);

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
    /// The start and end of each fault that can take a client away before it has said goodbye.
    losses: Vec<(Instant, Instant)>,
}

struct Lease {
    mac: String,
    /// When it was last acknowledged, or seen on an interface.
    last_sign: Instant,
}

impl Server {
    /// Leases are renewed every few seconds, and outlast any outage of the soak's.
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let log = cluster.folder().join("log/dnsmasq.log");
        cluster.on_fabric("ip address add 10.50.0.1/16 dev br-secondary");
        let flags = "--keep-in-foreground --user=root --pid-file= --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
                     --interface=br-secondary --dhcp-range=10.50.1.0,10.50.16.255,255.255.0.0,1h --dhcp-lease-max=4096 \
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
        let [event, address, mac, remark @ ..] = &words[..] else { return };
        let Ok(address) = address.parse() else { return };
        if event.starts_with("DHCPACK(") {
            self.held.insert(address, Lease { mac: (*mac).to_owned(), last_sign: now });
        } else if event.starts_with("DHCPRELEASE(") && remark.is_empty() {
            self.held.remove(&address);
        }
    }

    /// Notes that an interface has the address, and says whether the server has leased it to that interface.
    pub(crate) fn witness(&mut self, address: IpAddr, mac: &str, now: Instant) -> bool {
        let lease = self.held.get_mut(&address).filter(|lease| lease.mac == mac);
        lease.map(|lease| lease.last_sign = now).is_some()
    }

    pub(crate) fn note_loss(&mut self, start: Instant, end: Instant) {
        self.losses.push((start, end));
    }

    /// The leases that should have been released, and the number that a fault left to expire.
    pub(crate) fn unreleased(&self) -> (Vec<IpAddr>, usize) {
        let is_lost = |lease: &Lease| {
            self.losses.iter().any(|(start, end)| (*start - BLUR..*end + BLUR).contains(&lease.last_sign))
        };
        let leaked: Vec<_> = self.held.iter().filter(|(_, lease)| !is_lost(lease)).map(|(at, _)| *at).collect();
        let lost = self.held.len() - leaked.len();
        (leaked, lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_excused_only_if_its_last_sign_of_life_was_during_a_loss() {
        let (start, mut leases) = (Instant::now(), Leases::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        let address = |last: u8| IpAddr::from([10, 50, 1, last]);
        let mut log = |seconds, event: &str, last: u8, remark: &str| {
            let line = format!("Jan  1 00:00:00 dnsmasq-dhcp[9]: {event}(br) {} 02:aa {remark}\n", address(last));
            leases.follow(&line, at(seconds));
        };
        (1..=4).for_each(|last| log(0, "DHCPACK", last, ""));
        log(1, "DHCPRELEASE", 1, "");
        log(1, "DHCPRELEASE", 2, "unknown lease");
        log(200, "DHCPACK", 4, "");
        assert!(leases.witness(address(3), "02:aa", at(100)) && leases.witness(address(2), "02:aa", at(50)));
        assert!(!leases.witness(address(2), "02:bb", at(100)) && !leases.witness(address(1), "02:aa", at(100)));
        leases.note_loss(at(100), at(110));
        assert_eq!(leases.unreleased(), (vec![address(2), address(4)], 1));
    }
}
