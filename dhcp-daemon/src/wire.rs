//! A packet socket on a pod's interface, open only while an exchange lasts.

use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::time::Duration;

use braid_host::root::HostRoot;
use braid_netlink::LinkKind;
use ipnet::Ipv4Net;
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::client::request::{Kind, Profile, Request};
use crate::client::{Mac, frame};
use crate::interface::{Unreachable, Visit, off_thread};
use crate::store::Holder;
use crate::sys;

const ARP_WAITS: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(150), Duration::from_millis(300)];
const MAX_FRAME: usize = 9216;

/// Keeps the pod's own traffic from being copied to us: passes ARP replies and UDP to port 68, on their way in.
const FILTER: [SockFilter; 15] = {
    const fn op(code: u16, operand: u32) -> SockFilter {
        SockFilter::new(code, 0, 0, operand)
    }
    const fn if_equal(value: u32, skip: u8, else_skip: u8) -> SockFilter {
        SockFilter::new(0x15, skip, else_skip, value)
    }
    let (load_word, load_half, load_byte, load_ip_length, load_half_after_ip, accept) =
        (0x20, 0x28, 0x30, 0xb1, 0x48, 6);
    let packet_type = (nix::libc::SKF_AD_OFF + nix::libc::SKF_AD_PKTTYPE).cast_unsigned();
    [
        op(load_word, packet_type),
        if_equal(nix::libc::PACKET_OUTGOING as u32, 12, 0),
        op(load_half, 12), // EtherType
        if_equal(0x0806, 0, 2),
        op(load_half, 20), // ARP operation
        if_equal(2, 7, 8),
        if_equal(0x0800, 0, 7),
        op(load_byte, 23), // IP protocol
        if_equal(17, 0, 5),
        op(load_ip_length, 14),
        op(load_half_after_ip, 16), // destination port
        if_equal(68, 1, 0),
        op(accept, 0),
        op(accept, MAX_FRAME as u32),
        op(accept, 0),
    ]
};

pub(crate) struct Wire {
    /// `None` only while being dropped.
    socket: Option<AsyncFd<Socket>>,
    /// Read at each opening, since a chained plugin may change it after ADD.
    pub(crate) mac: Mac,
    broadcast: bool,
}

impl Wire {
    /// Blocks. `broadcast` asks servers to broadcast their replies.
    pub(crate) fn open(visit: &Visit, broadcast: bool) -> Result<Self, Unreachable> {
        let link = &visit.link;
        let mac = Mac::try_from(link.mac.as_bytes()).ok().filter(|mac| *mac != [0; 6]);
        let mac = mac.ok_or_else(|| Unreachable::NotEthernet(link.name.clone()))?;
        // With no protocol it hears nothing until it is filtered and bound.
        let socket = visit.namespace.run(|| Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None))??;
        socket.attach_filter(&FILTER)?;
        socket.bind(&sys::link_address(link.index))?;
        // ipvlan delivers unicast by IP address, so it would drop an offer of one that the link does not have yet.
        let broadcast = broadcast || matches!(link.kind, LinkKind::Ipvlan { .. });
        Ok(Self { socket: Some(sys::watch(socket)?), mac, broadcast })
    }

    pub(crate) async fn send(&self, request: Request, profile: &Profile) -> io::Result<()> {
        self.send_to(self.recipient(request.kind).await, request, profile)
    }

    /// The next DHCP message to arrive.
    pub(crate) async fn receive(&self) -> io::Result<Vec<u8>> {
        self.next(|frame| frame::dhcp_payload(frame).map(<[u8]>::to_vec)).await
    }

    fn send_to(&self, recipient: Mac, request: Request, profile: &Profile) -> io::Result<()> {
        let payload = request.encode(profile, self.mac, self.broadcast).map_err(io::Error::other)?;
        let frame = frame::dhcp(self.mac, recipient, request.kind, &payload).map_err(io::Error::other)?;
        self.socket()?.get_ref().send(&frame).map(drop)
    }

    /// A router forwards only what is addressed to it. If ARP fails, a server on the link still hears a broadcast.
    async fn recipient(&self, kind: Kind) -> Mac {
        let Some(neighbour) = kind.next_hop() else { return frame::EVERYBODY };
        for wait in ARP_WAITS {
            if let Ok(Ok(mac)) = tokio::time::timeout(wait, self.ask(kind.source(), neighbour)).await {
                return mac;
            }
        }
        frame::EVERYBODY
    }

    async fn ask(&self, address: Ipv4Addr, neighbour: Ipv4Addr) -> io::Result<Mac> {
        self.socket()?.get_ref().send(&frame::arp_question(self.mac, address, neighbour))?;
        self.next(|frame| frame::arp_answer(frame, neighbour)).await
    }

    async fn next<T>(&self, pick: impl Fn(&[u8]) -> Option<T>) -> io::Result<T> {
        let read = |mut socket: &Socket| {
            let mut frame = [0; MAX_FRAME];
            socket.read(&mut frame).map(|length| pick(&frame[..length]))
        };
        loop {
            if let Some(found) = self.socket()?.async_io(Interest::READABLE, read).await? {
                return Ok(found);
            }
        }
    }

    fn socket(&self) -> io::Result<&AsyncFd<Socket>> {
        self.socket.as_ref().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl Drop for Wire {
    /// Closing a packet socket waits out an RCU grace period, some tens of milliseconds, which nobody should share.
    fn drop(&mut self) {
        if let (Some(socket), Ok(runtime)) = (self.socket.take(), tokio::runtime::Handle::try_current()) {
            let socket = socket.into_inner();
            runtime.spawn_blocking(move || drop(socket));
        }
    }
}

/// Ends a lease: takes `address` off the interface, and only then tells the server that it is free. Says whether
/// `release` was sent. If the interface cannot be reached, the server is told nothing and the lease runs out.
pub(crate) async fn give_back(
    host: &HostRoot,
    holder: &Holder,
    address: Option<Ipv4Net>,
    release: Option<Request>,
) -> Result<bool, Unreachable> {
    let (host, interface) = (host.clone(), holder.interface.clone());
    let opened = off_thread(move || interface.visit(&host).and_then(|visit| Ok((Wire::open(&visit, false)?, visit))));
    let (wire, visit) = opened.await?;
    let release = release.filter(|_| !holder.profile.inherited);
    // ARP comes first: on ipvlan its reply needs the address to be there.
    let recipient = match release {
        Some(release) => wire.recipient(release.kind).await,
        None => frame::EVERYBODY,
    };
    off_thread(move || address.map_or(Ok(()), |address| visit.withdraw(address))).await?;
    let Some(release) = release else { return Ok(false) };
    wire.send_to(recipient, release, &holder.profile)?;
    Ok(true)
}
