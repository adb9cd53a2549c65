//! Ethernet frames for DHCP. The client builds its own, so that it depends on none of the pod's routes,
//! firewall rules or ports.

use dhcproto::v4::{CLIENT_PORT, SERVER_PORT};
use etherparse::err::packet::BuildVecWriteError;
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

use super::Mac;
use super::request::Kind;

pub(crate) fn dhcp(from: Mac, to: Mac, kind: Kind, payload: &[u8]) -> Result<Vec<u8>, BuildVecWriteError> {
    let builder = PacketBuilder::ethernet2(from, to)
        .ipv4(kind.source().octets(), kind.destination().octets(), 64)
        .udp(CLIENT_PORT, SERVER_PORT);
    let mut frame = Vec::with_capacity(builder.size(payload.len()));
    builder.write_to_vec(&mut frame, payload)?;
    Ok(frame)
}

/// What the kernel knows of a received frame's UDP checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checksum {
    Unverified,
    /// A device has verified it, or it is left for a device to finish, as on a frame that has crossed only veths.
    Offloaded,
}

/// The payload of a whole and undamaged datagram to the client's port.
pub(crate) fn dhcp_payload(frame: &[u8], checksum: Checksum) -> Option<&[u8]> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let (NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) = (packet.net?, packet.transport?) else { return None };
    let header = ip.header().to_header();
    // A sender that computes no checksum sends zero (RFC 768).
    let intact = checksum == Checksum::Offloaded
        || udp.checksum() == 0
        || udp.to_header().calc_checksum_ipv4(&header, udp.payload()) == Ok(udp.checksum());
    let intact = intact && header.calc_header_checksum() == header.header_checksum;
    (intact && udp.destination_port() == CLIENT_PORT).then(|| udp.payload())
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
        assert_eq!(dhcp_payload(&frame, Checksum::Unverified), Some(&b"payload"[..]));
        assert!((0..frame.len()).all(|end| dhcp_payload(&frame[..end], Checksum::Offloaded).is_none()));
        assert_eq!(dhcp_payload(&datagram(67), Checksum::Offloaded), None);
        // More fragments follow. The identification gives way, so that the header's checksum still holds.
        frame[18..21].copy_from_slice(&[0x20, 0, 0x20]);
        assert_eq!(dhcp_payload(&frame, Checksum::Offloaded), None);
    }

    #[test]
    fn a_wrong_checksum_drops_a_datagram_unless_it_is_offloaded_or_absent() {
        let accepted =
            |frame: &[u8]| [Checksum::Unverified, Checksum::Offloaded].map(|c| dhcp_payload(frame, c).is_some());
        let mut frame = datagram(68);
        frame[45] ^= 1;
        assert_eq!(accepted(&frame), [false, true]);
        frame[40..42].fill(0);
        assert_eq!(accepted(&frame), [true, true]);
        frame[22] ^= 1; // the TTL, which only the IP header's checksum covers
        assert_eq!(accepted(&frame), [false, false]);
    }
}
