//! When to send which probe, and what the answers mean. It has no socket and no clock: time is counted from the first probe.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;

use crate::Conflict;
use crate::frame::{self, Answer, Mac};

/// Silence for this long means that an address is free.
const WINDOW: Duration = Duration::from_millis(80);
/// Between repeats of a probe, which may be lost.
const INTERVAL: Duration = Duration::from_millis(20);
/// For a host's answers about other addresses. Linux delays a proxy's answer by up to 0.8 s.
const LONGEST_CONTROL_WAIT: Duration = Duration::from_secs(1);
/// A host that has answered is asked about this many other addresses.
const CONTROLS: u128 = 8;
/// The host bits that are assumed of an address that comes without its subnet.
const USUAL_HOST_BITS: u8 = 8;
/// So that a flood of answers takes bounded memory, and draws a bounded number of frames.
const MAX_RESPONDERS_PER_ADDRESS: usize = 8;

pub(crate) struct Detection {
    mac: Mac,
    addresses: Vec<IpNet>,
    responders: Vec<Responder>,
    next_probe: Duration,
}

/// A host that has answered for one of the addresses.
struct Responder {
    answer: Answer,
    heard_at: Duration,
    next_probe: Duration,
    /// The other addresses that it is asked about, and whether it has answered for each.
    controls: Vec<(IpAddr, bool)>,
}

impl Responder {
    /// One control may be an address that even a proxy leaves alone, such as the gateway's.
    fn answers_for_every_address(&self) -> bool {
        let unanswered = self.controls.iter().filter(|(_, answered)| !answered).count();
        self.controls.len() >= 3 && unanswered <= self.controls.len() / CONTROLS as usize
    }

    /// It gets as long for the controls as it had for the address. With no limit, each late host would double the wait.
    fn is_classified(&self, now: Duration) -> bool {
        self.controls.is_empty()
            || self.answers_for_every_address()
            || now >= self.heard_at + self.heard_at.clamp(WINDOW, LONGEST_CONTROL_WAIT) + INTERVAL
    }
}

impl Detection {
    pub(crate) fn new(mac: Mac, addresses: &[IpNet]) -> Self {
        Self { mac, addresses: addresses.to_vec(), responders: Vec::new(), next_probe: Duration::ZERO }
    }

    /// The frames to send now.
    pub(crate) fn due(&mut self, now: Duration) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        if self.next_probe <= now && self.next_probe < WINDOW {
            self.next_probe = now + INTERVAL;
            frames.extend(self.addresses.iter().map(|address| frame::probe(self.mac, address.addr(), None)));
        }
        for responder in &mut self.responders {
            if responder.next_probe <= now && responder.next_probe < responder.heard_at + WINDOW / 2 {
                responder.next_probe = now + INTERVAL;
                // To it alone: a host that is probing for one of these would take a broadcast for a conflict.
                let unanswered = responder.controls.iter().filter(|(_, answered)| !answered);
                frames.extend(
                    unanswered.map(|(control, _)| frame::probe(self.mac, *control, Some(responder.answer.mac))),
                );
            }
        }
        frames
    }

    pub(crate) fn receive(&mut self, answer: Answer, now: Duration) {
        for responder in self.responders.iter_mut().filter(|responder| responder.answer.mac == answer.mac) {
            for (control, answered) in &mut responder.controls {
                *answered |= *control == answer.address;
            }
        }
        if let Some(&address) = self.addresses.iter().find(|address| address.addr() == answer.address) {
            self.add_responder(answer, now, || controls(address));
        }
    }

    /// Notes an owner that is known without asking.
    pub(crate) fn add_owner(&mut self, answer: Answer) {
        self.add_responder(answer, Duration::ZERO, Vec::new);
    }

    fn add_responder(&mut self, answer: Answer, now: Duration, controls: impl FnOnce() -> Vec<IpAddr>) {
        let earlier = || self.responders.iter().filter(|responder| responder.answer.address == answer.address);
        if earlier().all(|responder| responder.answer != answer) && earlier().count() < MAX_RESPONDERS_PER_ADDRESS {
            let controls = controls().into_iter().map(|control| (control, false)).collect();
            self.responders.push(Responder { answer, heard_at: now, next_probe: now, controls });
        }
    }

    /// The window stays open after a proxy has answered, since the real owner may be slower. A later answer opens it again.
    pub(crate) fn is_finished(&self, now: Duration) -> bool {
        now >= WINDOW && self.responders.iter().all(|responder| responder.is_classified(now))
    }

    pub(crate) fn conflicts(&self) -> Vec<Conflict> {
        let conflict = |responder: &Responder| Conflict {
            address: responder.answer.address,
            mac: responder.answer.mac.to_vec().into(),
            answers_for_every_address: responder.answers_for_every_address(),
        };
        let mut conflicts: Vec<_> = self.responders.iter().map(conflict).collect();
        conflicts.sort_by_key(|conflict| conflict.answers_for_every_address);
        conflicts
    }
}

/// Other addresses, spread evenly over the subnet, so that a host with a block of them, such as a load balancer or a
/// node with ipvlan pods, is not taken for one that has them all.
fn controls(address: IpNet) -> Vec<IpAddr> {
    let host_bits = match address.max_prefix_len() - address.prefix_len() {
        0 => USUAL_HOST_BITS,
        bits => bits.min(64),
    };
    let size = 1_u128 << host_bits;
    let own = match address.addr() {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let mut hosts: Vec<_> = (1..=CONTROLS).map(|step| (own % size + step * size / (CONTROLS + 1)) % size).collect();
    hosts.dedup();
    hosts.retain(|host| ![0, size - 1, own % size].contains(host));
    let in_subnet = |host| match address {
        IpNet::V4(_) => IpAddr::from(Ipv4Addr::from_bits((own - own % size + host) as u32)),
        IpNet::V6(_) => IpAddr::from(Ipv6Addr::from_bits(own - own % size + host)),
    };
    hosts.into_iter().map(in_subnet).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last byte of its MAC, its delay in milliseconds, and the last bytes of its addresses.
    type Host = (u8, u64, std::ops::RangeInclusive<u8>);

    /// Probes for `address` among simulated `hosts`. Returns each conflict's MAC and verdict, and the milliseconds taken.
    fn run(address: &str, hosts: &[Host]) -> (Vec<(u8, bool)>, u64) {
        let mut detection = Detection::new([2, 0, 0, 0, 0, 0], &[address.parse().unwrap()]);
        let mut in_flight: Vec<(u64, Answer)> = Vec::new();
        for millisecond in (0..1000).step_by(5) {
            let now = Duration::from_millis(millisecond);
            for (_, answer) in in_flight.extract_if(.., |(at, _)| *at <= millisecond) {
                detection.receive(answer, now);
            }
            if detection.is_finished(now) {
                let verdict = |conflict: &Conflict| (conflict.mac.as_bytes()[5], conflict.answers_for_every_address);
                return (detection.conflicts().iter().map(verdict).collect(), millisecond);
            }
            for frame in detection.due(now) {
                for (id, delay, addresses) in hosts {
                    if [0xff, *id].contains(&frame[5]) && addresses.contains(&frame[41]) {
                        let answer = Answer { address: [192, 0, 2, frame[41]].into(), mac: [2, 0, 0, 0, 0, *id] };
                        in_flight.push((millisecond + delay, answer));
                    }
                }
            }
        }
        panic!("the probe does not end");
    }

    #[test]
    fn silence_ends_the_probe_with_the_window() {
        assert_eq!(run("192.0.2.9/32", &[(1, 0, 10..=20)]), (vec![], 80));
    }

    #[test]
    fn a_host_with_half_the_subnet_is_an_owner() {
        assert_eq!(run("192.0.2.9/32", &[(1, 0, 1..=128)]).0, [(1, false)]);
    }

    #[test]
    fn a_proxy_is_recognised_at_any_address_and_when_it_is_slow() {
        for (host, delay) in (1..=254).zip([0, 30, 75].into_iter().cycle()) {
            assert_eq!(run(&format!("192.0.2.{host}/32"), &[(1, delay, 1..=254)]).0, [(1, true)], "{host}");
        }
    }

    #[test]
    fn a_proxy_for_a_small_subnet_is_recognised_by_that_subnet() {
        assert_eq!(run("192.0.2.19/28", &[(1, 0, 17..=30)]).0, [(1, true)]);
        assert_eq!(run("192.0.2.1/30", &[(1, 0, 1..=2)]).0, [(1, false)]);
    }

    #[test]
    fn a_proxy_does_not_hide_a_slower_owner() {
        assert_eq!(run("192.0.2.9/24", &[(1, 0, 0..=255), (2, 60, 9..=9)]).0, [(2, false), (1, true)]);
    }

    #[test]
    fn hosts_that_each_answer_at_the_last_moment_cannot_hold_the_probe_for_long() {
        let mut detection = Detection::new([2, 0, 0, 0, 0, 0], &["192.0.2.9/24".parse().unwrap()]);
        let (mut now, step) = (Duration::ZERO, Duration::from_millis(5));
        for id in 1..100 {
            while !detection.is_finished(now + step) {
                now += step;
            }
            detection.receive(Answer { address: [192, 0, 2, 9].into(), mac: [2, 0, 0, 0, 0, id] }, now);
        }
        assert!(now < Duration::from_secs(6), "{now:?}");
    }

    #[test]
    fn a_flood_of_answers_is_cut_off() {
        let hosts: Vec<Host> = (1..200).map(|id| (id, u64::from(id), 9..=9)).collect();
        assert_eq!(run("192.0.2.9/24", &hosts).0.len(), MAX_RESPONDERS_PER_ADDRESS);
    }
}
