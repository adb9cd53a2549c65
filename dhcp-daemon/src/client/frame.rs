//! Ethernet frames for DHCP and ARP. The client builds its own, so that it depends on none of the pod's routes,
//! firewall rules or ports.

use std::net::Ipv4Addr;

use dhcproto::v4::{CLIENT_PORT, SERVER_PORT};
use etherparse::err::packet::BuildVecWriteError;
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};

use super::Mac;
use super::request::Kind;

pub(crate) const EVERYBODY: Mac = [0xff; 6];

/// The EtherType, then ARP's header for IPv4 over Ethernet, up to the low byte of the operation.
const ARP: [u8; 9] = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0];

pub(crate) fn dhcp(from: Mac, to: Mac, kind: Kind, payload: &[u8]) -> Result<Vec<u8>, BuildVecWriteError> {
    let builder = PacketBuilder::ethernet2(from, to)
        .ipv4(kind.source().octets(), kind.destination().octets(), 64)
        .udp(CLIENT_PORT, SERVER_PORT);
    let mut frame = Vec::with_capacity(builder.size(payload.len()));
    builder.write_to_vec(&mut frame, payload)?;
    Ok(frame)
}

/// The payload of a whole, untagged datagram to the client's port.
///
/// The UDP checksum is not checked: with offload it is still unfinished on frames that never crossed a real wire.
pub(crate) fn dhcp_payload(frame: &[u8]) -> Option<&[u8]> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    match packet.transport? {
        TransportSlice::Udp(udp) if udp.destination_port() == CLIENT_PORT => Some(udp.payload()),
        _ => None,
    }
}

pub(crate) fn arp_question(mac: Mac, address: Ipv4Addr, neighbour: Ipv4Addr) -> Vec<u8> {
    [&EVERYBODY[..], &mac, &ARP, &[1], &mac, &address.octets(), &[0; 6], &neighbour.octets()].concat()
}

/// The MAC of `neighbour`, if `frame` is its ARP reply.
pub(crate) fn arp_answer(frame: &[u8], neighbour: Ipv4Addr) -> Option<Mac> {
    let sender = frame.get(12..)?.strip_prefix(&ARP)?.strip_prefix(&[2])?;
    let (mac, rest) = sender.split_first_chunk()?;
    rest.starts_with(&neighbour.octets()).then_some(*mac)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 1];

    fn datagram(port: u16) -> Vec<u8> {
        let mut frame = Vec::new();
        let builder = PacketBuilder::ethernet2(MAC, MAC).ipv4([192, 0, 2, 1], [192, 0, 2, 9], 64).udp(67, port);
        builder.write_to_vec(&mut frame, b"payload").unwrap();
        frame
    }

    #[test]
    fn only_whole_datagrams_to_the_client_port_have_a_payload() {
        let mut frame = datagram(68);
        assert_eq!(dhcp_payload(&frame), Some(&b"payload"[..]));
        assert!((0..frame.len()).all(|end| dhcp_payload(&frame[..end]).is_none()));
        assert_eq!(dhcp_payload(&datagram(67)), None);
        frame[20] = 0x20; // more fragments follow
        assert_eq!(dhcp_payload(&frame), None);
    }

    #[test]
    fn only_the_neighbours_own_arp_reply_gives_its_mac() {
        let (neighbour, other) = ([192, 0, 2, 1].into(), [192, 0, 2, 9].into());
        let mut frame = arp_question(MAC, neighbour, other);
        assert_eq!((frame.len(), arp_answer(&frame, neighbour)), (42, None));
        frame[21] = 2;
        assert_eq!((arp_answer(&frame, neighbour), arp_answer(&frame, other)), (Some(MAC), None));
    }
}
