//! ICMP echo over a ping socket, which needs no capability: only a group within `net.ipv4.ping_group_range`.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::{Duration, Instant};

use braid_netlink::Link;
use socket2::{Domain, Protocol, Socket, Type};

use crate::message::{LOSS_SAMPLES, Replies, Target};

const REPLY_TIMEOUT: Duration = Duration::from_millis(250);
/// Six seconds, which is two whole attempts at resolving a neighbour.
const FIRST_REPLY_TRIES: usize = 24;
const TRIES_FOR_A_SIZE: usize = 3;
/// Routers limit how fast they answer.
const PAUSE: Duration = Duration::from_millis(20);
/// Every link carries an IP packet of this size.
const SMALL_PACKET: u32 = 68;
const ICMP_HEADER: usize = 8;

pub(crate) struct Echo {
    socket: UdpSocket,
    destination: SocketAddr,
    sequence: u16,
}

impl Echo {
    pub(crate) fn open(link: &Link, Target { source, destination }: Target) -> io::Result<Self> {
        let on_link = |address| match address {
            IpAddr::V4(_) => SocketAddr::new(address, 0),
            IpAddr::V6(address) => SocketAddrV6::new(address, 0, 0, link.index).into(),
        };
        let destination = on_link(destination);
        let protocol = if destination.is_ipv4() { Protocol::ICMPV4 } else { Protocol::ICMPV6 };
        let socket = Socket::new(Domain::for_address(destination), Type::DGRAM, Some(protocol))?;
        match socket.bind_device(Some(link.name.as_bytes())) {
            // Before Linux 5.7 that takes CAP_NET_RAW. The pod's routes then choose the link.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            bound => bound?,
        }
        socket.bind(&on_link(source).into())?;
        Ok(Self { socket: socket.into(), destination, sequence: 0 })
    }

    /// `None` if nothing answers.
    pub(crate) fn measure(&mut self, largest_packet: u32) -> Option<Replies> {
        let first = (0..FIRST_REPLY_TRIES).find_map(|_| self.exchange(SMALL_PACKET))?;
        let times: Vec<_> = (0..LOSS_SAMPLES).filter_map(|_| self.exchange(SMALL_PACKET)).collect();
        let shortest = times.iter().copied().fold(first, Duration::min);
        let passes = |size| (0..TRIES_FOR_A_SIZE).any(|_| self.exchange(size).is_some());
        Some(Replies {
            round_trip_microseconds: shortest.as_micros().try_into().unwrap_or(u64::MAX),
            lost: LOSS_SAMPLES - u8::try_from(times.len()).unwrap_or(LOSS_SAMPLES),
            largest_packet: largest_passing(largest_packet, passes),
        })
    }

    /// The round trip of an IP packet of `size` bytes. The kernel fragments it only once a router has reported a smaller
    /// MTU, so it fares as an application's would.
    fn exchange(&mut self, size: u32) -> Option<Duration> {
        std::thread::sleep(PAUSE);
        let (ip_header, request_type) = if self.destination.is_ipv4() { (20, 8) } else { (40, 128) };
        self.sequence = self.sequence.wrapping_add(1);
        // The kernel fills in the checksum and the identifier.
        let mut packet = vec![0; (size as usize).saturating_sub(ip_header).max(ICMP_HEADER)];
        packet[0] = request_type;
        packet[6..ICMP_HEADER].copy_from_slice(&self.sequence.to_be_bytes());
        let sent = Instant::now();
        // A packet that cannot be sent is as good as lost, and the wait gives the link time to recover.
        let _ = self.socket.send_to(&packet, self.destination);
        loop {
            // A process that was kept waiting for the processor must still read what came in time.
            let left = REPLY_TIMEOUT.saturating_sub(sent.elapsed()).max(Duration::from_millis(1));
            self.socket.set_read_timeout(Some(left)).ok()?;
            let (length, from) = self.socket.recv_from(&mut packet).ok()?;
            let is_reply = from.ip() == self.destination.ip() && packet[6..ICMP_HEADER] == self.sequence.to_be_bytes();
            if is_reply && length == packet.len() {
                return Some(sent.elapsed());
            }
            if sent.elapsed() > REPLY_TIMEOUT * 8 {
                return None;
            }
        }
    }
}

/// Searches by halves. `most` is tried again at the end, so that a burst of loss cannot pass for a small MTU.
fn largest_passing(most: u32, mut passes: impl FnMut(u32) -> bool) -> u32 {
    if passes(most) {
        return most;
    }
    let (mut passed, mut failed) = (SMALL_PACKET.min(most), most);
    while failed - passed > 1 {
        let middle = passed.midpoint(failed);
        *if passes(middle) { &mut passed } else { &mut failed } = middle;
    }
    if passes(most) { most } else { passed }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_exact_limit_and_is_not_misled_by_a_burst_of_loss() {
        for limit in [68, 69, 1280, 1499, 1500, 8999, 9000] {
            assert_eq!(largest_passing(9000, |size| size <= limit), limit);
        }
        let mut tries = 0;
        let after_a_burst = |_| {
            tries += 1;
            tries > 3
        };
        assert_eq!(largest_passing(1500, after_a_burst), 1500);
    }
}
