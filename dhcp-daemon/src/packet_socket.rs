//! A packet socket on a pod's interface, open only while an exchange lasts. The clients build their own frames, so that
//! they depend on none of the pod's routes, firewall rules or ports.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use braid_host::root::HostRoot;
use braid_netconf::dhcp::Family;
use braid_netlink::LinkKind;
use braid_probe::filter::{ACCEPT, LOAD_BYTE, LOAD_HALF, LOAD_WORD, if_equal, inbound_filter, op};
use braid_probe::frame::{announcement, arp_reply_sender, arp_request};
use ipnet::IpNet;
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

use crate::client::{Checksum, Client, ClientProfile, Frame, Mac, Protocol, Request, Sender, Timing, ipv4, ipv6};
use crate::interface::{DropInBackground, InterfaceError, OpenInterface, run_blocking};
use crate::store::{Owner, Record};
use crate::sys;

const ARP_WAITS: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(150), Duration::from_millis(300)];
/// For the answer to each attempt at a release. A DEL is waiting, and takes the link away next.
const RELEASE_WAITS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(200)];
const MAX_FRAME: usize = 9216;

/// Keeps the pod's own traffic, and other clients' replies, from being copied to us: passes ARP replies, and UDP to
/// port 68 with `mac` as its `chaddr`, on their way in.
fn ipv4_filter(mac: Mac) -> Vec<SockFilter> {
    let (load_ip_length, load_word_after_ip, load_half_after_ip) = (0xb1, 0x40, 0x48);
    let packet_type = (nix::libc::SKF_AD_OFF + nix::libc::SKF_AD_PKTTYPE).cast_unsigned();
    let [a, b, c, d, e, f] = mac;
    vec![
        op(LOAD_WORD, packet_type),
        if_equal(nix::libc::PACKET_OUTGOING.into(), 15, 0),
        op(LOAD_HALF, 12), // EtherType
        if_equal(0x0806, 0, 2),
        op(LOAD_HALF, 20), // ARP operation
        if_equal(2, 10, 11),
        if_equal(0x0800, 0, 10),
        op(LOAD_BYTE, 23), // IP protocol
        if_equal(17, 0, 8),
        op(load_ip_length, 14),
        op(load_half_after_ip, 16), // destination port
        if_equal(68, 0, 5),
        op(load_word_after_ip, 50), // chaddr
        if_equal(u32::from_be_bytes([a, b, c, d]), 0, 3),
        op(load_half_after_ip, 54),
        if_equal(u16::from_be_bytes([e, f]).into(), 0, 1),
        op(ACCEPT, MAX_FRAME as u32),
        op(ACCEPT, 0),
    ]
}

/// Passes router advertisements, and UDP to port 546. On a trunk, another VLAN's would give a wrong address.
fn ipv6_filter() -> Vec<SockFilter> {
    inbound_filter([
        op(LOAD_HALF, 12), // EtherType
        if_equal(0x86dd, 0, 8),
        op(LOAD_BYTE, 20), // next header
        if_equal(58, 0, 2),
        op(LOAD_BYTE, 54), // ICMPv6 type
        if_equal(ipv6::advertisement::ROUTER_ADVERTISEMENT.into(), 3, 4),
        if_equal(17, 0, 3),
        op(LOAD_HALF, 56), // destination port
        if_equal(ipv6::request::CLIENT_PORT.into(), 0, 1),
        op(ACCEPT, MAX_FRAME as u32),
        op(ACCEPT, 0),
    ])
}

impl Sender {
    /// The link itself, with the MAC that it has now: a chained plugin may change that after ADD. Blocks.
    pub(crate) fn for_link(
        opened: &OpenInterface,
        family: Family,
        leased: Option<IpNet>,
        broadcast: bool,
    ) -> Result<Self, InterfaceError> {
        let link = &opened.link;
        let mac = Mac::try_from(link.mac.as_bytes()).ok().filter(|mac| *mac != [0; 6]);
        let mac = mac.ok_or_else(|| InterfaceError::NotEthernet(link.name.clone()))?;
        let address = match leased {
            Some(leased) if opened.has(leased)? => Some(leased.addr()),
            _ => None,
        };
        let link_local = (family == Family::Ipv6).then(|| opened.link_local()).transpose()?;
        // ipvlan delivers unicast by IP address, so it would drop an offer of one that the link does not have yet.
        Ok(Self { mac, address, link_local, broadcast: broadcast || matches!(link.kind, LinkKind::Ipvlan { .. }) })
    }

    /// Whoever uses `leased`: the link, or a guest behind it that has taken `original_mac` and an IPv4 address. Blocks.
    pub(crate) fn for_lease(
        opened: &OpenInterface,
        leased: IpNet,
        original_mac: Option<Mac>,
        broadcast: bool,
    ) -> Result<Self, InterfaceError> {
        let link = Self::for_link(opened, Family::of(leased.addr()), Some(leased), broadcast)?;
        if link.address.is_some() || leased.addr().is_ipv6() || !opened.is_bridged()? {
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
        socket.attach_filter(&if sender.link_local.is_some() { ipv6_filter() } else { ipv4_filter(sender.mac) })?;
        sys::report_checksums(&socket)?;
        braid_probe::sys::bind_to_link(&socket, opened.link.index)?;
        Ok(Self { socket: DropInBackground::new(sys::watch(socket)?), sender })
    }

    pub(crate) async fn send(&self, request: &impl Request, profile: &ClientProfile) -> io::Result<()> {
        self.send_frame(&self.frame(request, profile).await?)
    }

    /// The next frame to arrive.
    pub(crate) async fn receive(&self) -> io::Result<(Vec<u8>, Checksum)> {
        self.next(|frame| Some((frame.bytes.to_vec(), frame.checksum))).await
    }

    /// Corrects the neighbours that have the leased address at another MAC, if that address is on the link.
    pub(crate) fn announce(&self) -> io::Result<()> {
        self.sender.address.map_or(Ok(()), |address| self.send_frame(&announcement(self.sender.mac, address)))
    }

    /// The MAC of `neighbour`, if it answers ARP.
    pub(crate) async fn resolve(&self, neighbour: Ipv4Addr) -> Option<Mac> {
        // Nobody learns anything from 0.0.0.0. It is not always that, because ipvlan would not deliver the reply.
        let source = if let Some(IpAddr::V4(address)) = self.sender.address { address } else { Ipv4Addr::UNSPECIFIED };
        for wait in ARP_WAITS {
            self.send_frame(&arp_request(self.sender.mac, source, neighbour)).ok()?;
            if let Ok(Ok(mac)) = timeout(wait, self.next(|frame| arp_reply_sender(frame.bytes, neighbour))).await {
                return Some(mac);
            }
        }
        None
    }

    async fn frame(&self, request: &impl Request, profile: &ClientProfile) -> io::Result<Vec<u8>> {
        let next_hop = match request.next_hop() {
            Some(neighbour) => self.resolve(neighbour).await,
            None => None,
        };
        request.frame(Client { profile, sender: self.sender }, next_hop)
    }

    fn send_frame(&self, frame: &[u8]) -> io::Result<()> {
        self.socket()?.get_ref().send(frame).map(drop)
    }

    async fn next<T>(&self, pick: impl Fn(Frame<'_>) -> Option<T>) -> io::Result<T> {
        let read = |socket: &Socket| {
            sys::receive_frame(socket, &mut [0; MAX_FRAME]).map(|(bytes, checksum)| pick(Frame { bytes, checksum }))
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
pub(crate) async fn release_lease<P: Protocol>(
    host: &HostRoot,
    owner: &Owner,
    address: Option<IpNet>,
    release: Option<&P::Request>,
) -> Result<bool, InterfaceError> {
    let (host, interface, profile) = (host.clone(), owner.interface.clone(), &owner.profile);
    let release = release.filter(|release| !(release.is_release() && profile.outlives_sandbox));
    let needs_socket = release.is_some();
    let (socket, opened) = run_blocking(move || {
        let opened = interface.open(&host)?;
        // Never as a guest: that may have migrated, and a frame from its MAC would draw its traffic back to this node.
        let open = || PacketSocket::open(&opened, Sender::for_link(&opened, P::FAMILY, address, false)?);
        Ok::<_, InterfaceError>((needs_socket.then(open), opened))
    })
    .await?;
    // ARP comes first: on ipvlan its reply needs the address to be there.
    let frame = match (&socket, release) {
        (Some(Ok(socket)), Some(release)) => socket.frame(release, profile).await?,
        _ => Vec::new(),
    };
    run_blocking(move || address.map_or(Ok(()), |address| opened.remove_address(address))).await?;
    let Some((socket, release)) = socket.transpose()?.zip(release) else { return Ok(false) };
    let client = Client { profile, sender: socket.sender };
    for wait in RELEASE_WAITS {
        socket.send_frame(&frame)?;
        let answer = socket.next(|frame| release.is_acknowledged_by(frame, client).then_some(()));
        if !release.is_acknowledged() || timeout(wait, answer).await.is_ok() {
            break;
        }
    }
    Ok(true)
}

/// Like [`release_lease`], for a lease that no task has.
pub(crate) async fn release_record(host: &HostRoot, record: &Record) -> Result<bool, InterfaceError> {
    async fn release<P: Protocol>(host: &HostRoot, record: &Record) -> Result<bool, InterfaceError> {
        let machine = P::resume(Timing::default(), fastrand::u64(..), sys::now(), &record.ip_settings, record.state);
        let release = machine.and_then(|mut machine| machine.release());
        release_lease::<P>(host, &record.owner, Some(record.ip_settings.address), release.as_ref()).await
    }
    match record.key().family {
        Family::Ipv4 => release::<ipv4::machine::StateMachine>(host, record).await,
        Family::Ipv6 => release::<ipv6::machine::StateMachine>(host, record).await,
    }
}
