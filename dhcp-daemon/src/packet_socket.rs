//! A packet socket on a pod's interface, open only while an exchange lasts.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use braid_host::root::HostRoot;
use braid_netlink::LinkKind;
use braid_probe::frame::{BROADCAST_MAC, arp_reply_sender, arp_request};
use ipnet::Ipv4Net;
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::client::Mac;
use crate::client::frame::{self, Checksum};
use crate::client::request::{ClientProfile, Kind, Request};
use crate::interface::{DropInBackground, InterfaceError, OpenInterface, run_blocking};
use crate::store::Owner;
use crate::sys;

const ARP_WAITS: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(150), Duration::from_millis(300)];
const MAX_FRAME: usize = 9216;

/// Keeps the pod's own traffic, and other clients' replies, from being copied to us: passes ARP replies, and UDP to
/// port 68 with `mac` as its `chaddr`, on their way in.
fn filter(mac: Mac) -> [SockFilter; 18] {
    let op = |code, operand| SockFilter::new(code, 0, 0, operand);
    let if_equal = |value, skip, else_skip| SockFilter::new(0x15, skip, else_skip, value);
    let (load_word, load_half, load_byte, load_ip_length, load_word_after_ip, load_half_after_ip, accept) =
        (0x20, 0x28, 0x30, 0xb1, 0x40, 0x48, 6);
    let packet_type = (nix::libc::SKF_AD_OFF + nix::libc::SKF_AD_PKTTYPE).cast_unsigned();
    let [a, b, c, d, e, f] = mac;
    [
        op(load_word, packet_type),
        if_equal(nix::libc::PACKET_OUTGOING.into(), 15, 0),
        op(load_half, 12), // EtherType
        if_equal(0x0806, 0, 2),
        op(load_half, 20), // ARP operation
        if_equal(2, 10, 11),
        if_equal(0x0800, 0, 10),
        op(load_byte, 23), // IP protocol
        if_equal(17, 0, 8),
        op(load_ip_length, 14),
        op(load_half_after_ip, 16), // destination port
        if_equal(68, 0, 5),
        op(load_word_after_ip, 50), // chaddr
        if_equal(u32::from_be_bytes([a, b, c, d]), 0, 3),
        op(load_half_after_ip, 54),
        if_equal(u16::from_be_bytes([e, f]).into(), 0, 1),
        op(accept, MAX_FRAME as u32),
        op(accept, 0),
    ]
}

/// How the client appears on the link. No frame may tell a neighbour that an address is where it is not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sender {
    pub(crate) mac: Mac,
    /// The sender of ARP requests: the leased address while it is on the link, and otherwise 0.0.0.0, from which
    /// nobody learns anything. It is not always that, because ipvlan would not deliver the reply.
    address: Ipv4Addr,
    /// Servers are asked to broadcast their replies.
    broadcast: bool,
}

impl Sender {
    /// The link itself, with the MAC that it has now: a chained plugin may change that after ADD. Blocks.
    pub(crate) fn for_link(
        opened: &OpenInterface,
        leased: Option<Ipv4Net>,
        broadcast: bool,
    ) -> Result<Self, InterfaceError> {
        let link = &opened.link;
        let mac = Mac::try_from(link.mac.as_bytes()).ok().filter(|mac| *mac != [0; 6]);
        let mac = mac.ok_or_else(|| InterfaceError::NotEthernet(link.name.clone()))?;
        let address = match leased {
            Some(leased) if opened.has(leased)? => leased.addr(),
            _ => Ipv4Addr::UNSPECIFIED,
        };
        // ipvlan delivers unicast by IP address, so it would drop an offer of one that the link does not have yet.
        Ok(Self { mac, address, broadcast: broadcast || matches!(link.kind, LinkKind::Ipvlan { .. }) })
    }

    /// Whoever uses `leased`: the link, or a guest behind it that has taken `original_mac`. Blocks.
    pub(crate) fn for_lease(
        opened: &OpenInterface,
        leased: Ipv4Net,
        original_mac: Option<Mac>,
        broadcast: bool,
    ) -> Result<Self, InterfaceError> {
        let link = Self::for_link(opened, Some(leased), broadcast)?;
        if !link.address.is_unspecified() || !opened.is_bridged()? {
            return Ok(link);
        }
        // Reservations, DHCP snooping and `macspoofchk` know only the guest's MAC. To unicast a reply to a client with
        // no address, a server writes `chaddr` into its own ARP table.
        Ok(Self { mac: original_mac.unwrap_or(link.mac), broadcast: true, ..link })
    }
}

pub(crate) struct PacketSocket {
    socket: DropInBackground<AsyncFd<Socket>>,
    pub(crate) sender: Sender,
}

impl PacketSocket {
    /// Blocks.
    pub(crate) fn open(opened: &OpenInterface, sender: Sender) -> Result<Self, InterfaceError> {
        // With no protocol it hears nothing until it is filtered and bound.
        let socket = opened.namespace.run(|| Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None))??;
        socket.attach_filter(&filter(sender.mac))?;
        sys::report_checksums(&socket)?;
        braid_probe::sys::bind_to_link(&socket, opened.link.index)?;
        Ok(Self { socket: DropInBackground::new(sys::watch(socket)?), sender })
    }

    pub(crate) async fn send(&self, request: Request, profile: &ClientProfile) -> io::Result<()> {
        self.send_to(self.recipient(request.kind).await, request, profile)
    }

    /// The next DHCP message to arrive.
    pub(crate) async fn receive(&self) -> io::Result<Vec<u8>> {
        self.next(|frame, checksum| frame::dhcp_payload(frame, checksum).map(<[u8]>::to_vec)).await
    }

    /// Corrects the neighbours that have the leased address at another MAC, if that address is on the link.
    pub(crate) fn announce(&self) -> io::Result<()> {
        if self.sender.address.is_unspecified() { Ok(()) } else { self.send_arp(self.sender.address) }
    }

    /// The MAC of `neighbour`, if it answers ARP.
    pub(crate) async fn resolve(&self, neighbour: Ipv4Addr) -> Option<Mac> {
        for wait in ARP_WAITS {
            self.send_arp(neighbour).ok()?;
            let answer = self.next(|frame, _| arp_reply_sender(frame, neighbour));
            if let Ok(Ok(mac)) = tokio::time::timeout(wait, answer).await {
                return Some(mac);
            }
        }
        None
    }

    fn send_to(&self, recipient: Mac, request: Request, profile: &ClientProfile) -> io::Result<()> {
        let Sender { mac, broadcast, .. } = self.sender;
        let payload = request.encode(profile, mac, broadcast).map_err(io::Error::other)?;
        let frame = frame::dhcp(mac, recipient, request.kind, &payload).map_err(io::Error::other)?;
        self.socket()?.get_ref().send(&frame).map(drop)
    }

    /// A router forwards only what is addressed to it. If ARP fails, a server on the link still hears a broadcast.
    async fn recipient(&self, kind: Kind) -> Mac {
        let Some(neighbour) = kind.next_hop() else { return BROADCAST_MAC };
        self.resolve(neighbour).await.unwrap_or(BROADCAST_MAC)
    }

    fn send_arp(&self, neighbour: Ipv4Addr) -> io::Result<()> {
        self.socket()?.get_ref().send(&arp_request(self.sender.mac, self.sender.address, neighbour)).map(drop)
    }

    async fn next<T>(&self, pick: impl Fn(&[u8], Checksum) -> Option<T>) -> io::Result<T> {
        let read = |socket: &Socket| {
            sys::receive_frame(socket, &mut [0; MAX_FRAME]).map(|(frame, checksum)| pick(frame, checksum))
        };
        loop {
            if let Some(found) = self.socket()?.async_io(Interest::READABLE, read).await? {
                return Ok(found);
            }
        }
    }

    fn socket(&self) -> io::Result<&AsyncFd<Socket>> {
        self.socket.get().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

/// Ends a lease: takes `address` off the interface, and only then tells the server that it is free. Says whether
/// `release` was sent. If the interface cannot be reached, the server is told nothing and the lease runs out.
pub(crate) async fn release_lease(
    host: &HostRoot,
    owner: &Owner,
    address: Option<Ipv4Net>,
    release: Option<Request>,
) -> Result<bool, InterfaceError> {
    let (host, interface) = (host.clone(), owner.interface.clone());
    // Never as a guest: that may have migrated, and a frame from its MAC would draw its traffic back to this node.
    let open = move |opened| Ok((PacketSocket::open(&opened, Sender::for_link(&opened, address, false)?)?, opened));
    let opening = run_blocking(move || interface.open(&host).and_then(open));
    let (socket, opened) = opening.await?;
    let release = release.filter(|release| !(release.is_release() && owner.profile.outlives_sandbox));
    // ARP comes first: on ipvlan its reply needs the address to be there.
    let recipient = match release {
        Some(release) => socket.recipient(release.kind).await,
        None => BROADCAST_MAC,
    };
    run_blocking(move || address.map_or(Ok(()), |address| opened.remove_address(address))).await?;
    let Some(release) = release else { return Ok(false) };
    socket.send_to(recipient, release, &owner.profile)?;
    Ok(true)
}
