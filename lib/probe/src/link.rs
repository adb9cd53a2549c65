//! A probe on a real link.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use braid_netlink::{IpVlanMode, Link, LinkKind, Namespace, Netlink};
use ipnet::IpNet;
use nix::libc;
use socket2::{Domain, SockFilter, Socket, Type};

use crate::detection::Detection;
use crate::frame::{self, Answer, Mac};
use crate::{Conflict, Error, sys};

/// How often to call [`LinkProbe::poll`]. Answers wait in the socket meanwhile.
pub const POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_FRAME: usize = 256;
/// More than a socket's buffer holds, so that only a flood is cut short.
const MAX_FRAMES_PER_POLL: usize = 1024;

/// Dropping it blocks for an RCU grace period, some tens of milliseconds, as closing any packet socket does.
pub struct LinkProbe {
    name: String,
    mac: Mac,
    /// Whether an answer with our own MAC is another interface's, as on ipvlan. Otherwise it is ours, sent back by a switch.
    shares_mac: bool,
    /// Probes leave by the first, and answers come by any.
    sockets: Vec<Socket>,
    detection: Detection,
    /// When the first probe left.
    started: Option<Instant>,
}

impl LinkProbe {
    /// `link` must be up. An address's prefix, if it has one, is where a proxy would answer for others too. Call it from
    /// the node's network namespace. Blocks.
    pub fn open(namespace: &Namespace, pod: &Netlink, link: &Link, addresses: &[IpNet]) -> Result<Self, Error> {
        let ethernet = |link: &Link| Mac::try_from(link.mac.as_bytes()).ok().filter(|mac| *mac != [0; 6]);
        let mac = ethernet(link).ok_or_else(|| Error::NotEthernet(link.name.clone()))?;
        let failed = |cause| Error::Socket { link: link.name.clone(), cause };
        let is_probed = |held: &braid_netlink::Address| addresses.iter().any(|net| net.addr() == held.net.addr());
        let mut sockets = vec![namespace.run(|| open_socket(link))?.map_err(failed)?];
        let mut detection = Detection::new(mac, addresses);

        let node = link.parent_is_foreign.then(Netlink::open).transpose()?;
        let beside_parent = node.as_ref().unwrap_or(pod);
        let parent = link.parent.filter(|_| matches!(link.kind, LinkKind::Macvlan { .. } | LinkKind::Ipvlan { .. }));
        if let Some(parent) = parent.map(|index| beside_parent.link_by_index(index)).transpose()?.flatten() {
            // A parent does not hear its children.
            for held in beside_parent.addresses(&parent)?.into_iter().filter(is_probed) {
                detection.add_owner(Answer { address: held.net.addr(), mac: ethernet(&parent).unwrap_or(mac) });
            }
            // ipvlan delivers by IP address, so a reply to 0.0.0.0 stays with the parent. In its layer 3 modes it
            // sends no broadcast either.
            if let LinkKind::Ipvlan { mode } = link.kind {
                let open = || open_socket(&parent);
                let socket = if node.is_some() { open() } else { namespace.run(open)? };
                sockets.insert(usize::from(mode == IpVlanMode::L2), socket.map_err(failed)?);
            }
        }
        let shares_mac = matches!(link.kind, LinkKind::Ipvlan { .. }) && !pod.addresses(link)?.iter().any(is_probed);
        Ok(Self { name: link.name.clone(), mac, shares_mac, sockets, detection, started: None })
    }

    /// Takes in the answers that have come and sends the probes that are due, without blocking. Says whether
    /// [`conflicts`](Self::conflicts) is ready. It may be called after that too, to hear of hosts that answer late.
    pub fn poll(&mut self) -> Result<bool, Error> {
        self.exchange().map_err(|cause| Error::Socket { link: self.name.clone(), cause })
    }

    /// Real owners come first.
    pub fn conflicts(&self) -> Vec<Conflict> {
        self.detection.conflicts()
    }

    /// Call it before the link gets the addresses, if the probe goes on: the link's own frames are then no conflict.
    pub fn ignore_own_mac(&mut self) {
        self.shares_mac = false;
    }

    /// Lets the caller go on while the sockets close, side by side. Without a thread, a socket closes here.
    pub(crate) fn close_in_background(self) {
        for socket in self.sockets {
            let _ = std::thread::Builder::new().spawn(move || drop(socket));
        }
    }

    fn exchange(&mut self) -> io::Result<bool> {
        let now = self.started.get_or_insert_with(Instant::now).elapsed();
        let mut buffer = [0; MAX_FRAME];
        for mut socket in &self.sockets {
            for _ in 0..MAX_FRAMES_PER_POLL {
                let length = match socket.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    other => other?,
                };
                let answer = frame::answer(&buffer[..length]);
                if let Some(answer) = answer.filter(|answer| self.shares_mac || answer.mac != self.mac) {
                    self.detection.receive(answer, now);
                }
            }
        }
        if self.detection.is_finished(now) {
            return Ok(true);
        }
        for frame in self.detection.due(now) {
            match self.sockets[0].send(&frame) {
                // A full queue loses a frame as the network may, and the probe is repeated.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EAGAIN)) => {}
                other => drop(other?),
            }
        }
        Ok(false)
    }
}

fn open_socket(link: &Link) -> io::Result<Socket> {
    // With no protocol it hears nothing until it is filtered and bound, and binding it waits for no grace period.
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
    socket.attach_filter(&filter())?;
    sys::bind_to_link(&socket, link.index)?;
    // Where the answer to a solicitation from `::` goes. A link with IPv6 turned off does not listen there.
    sys::join_group(&socket, link.index, frame::multicast_mac(frame::ALL_NODES))?;
    Ok(socket)
}

/// Passes ARP and neighbour advertisements on their way in, unless they belong to a VLAN on top of the link.
fn filter() -> [SockFilter; 15] {
    let op = |code, operand| SockFilter::new(code, 0, 0, operand);
    let if_equal = |value, skip, else_skip| SockFilter::new(0x15, skip, else_skip, value);
    let if_any_bit = |bits, skip, else_skip| SockFilter::new(0x45, skip, else_skip, bits);
    let (load_word, load_half, load_byte, accept) = (0x20, 0x28, 0x30, 6);
    let ancillary = |field: i32| op(load_word, (libc::SKF_AD_OFF + field).cast_unsigned());
    [
        ancillary(libc::SKF_AD_PKTTYPE),
        if_equal(libc::PACKET_OUTGOING.into(), 12, 0),
        ancillary(libc::SKF_AD_VLAN_TAG_PRESENT),
        if_equal(0, 2, 0),
        ancillary(libc::SKF_AD_VLAN_TAG),
        if_any_bit(0xfff, 8, 0),
        op(load_half, 12), // EtherType
        if_equal(0x0806, 5, 0),
        if_equal(0x86dd, 0, 5),
        op(load_byte, 20), // next header
        if_equal(58, 0, 3),
        op(load_byte, 54), // ICMPv6 type
        if_equal(frame::NEIGHBOUR_ADVERTISEMENT.into(), 0, 1),
        op(accept, MAX_FRAME as u32),
        op(accept, 0),
    ]
}
