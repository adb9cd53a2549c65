//! Ethernet frames for ARP and neighbour discovery: building them, and recognising a host that uses an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const BROADCAST_MAC: Mac = [0xff; 6];
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The EtherType, then ARP's header for IPv4 over Ethernet, up to the low byte of the operation.
const ARP: [u8; 9] = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;
const IPV6: [u8; 2] = [0x86, 0xdd];
const ICMPV6: u8 = 58;
/// No router has forwarded a packet that still has this hop limit.
const ON_LINK_HOP_LIMIT: u8 = 255;
const NEIGHBOUR_SOLICITATION: u8 = 135;
pub(crate) const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const TARGET_LINK_LAYER_ADDRESS: u8 = 2;

/// A frame's word that `address` is at `mac`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Answer {
    pub address: IpAddr,
    pub mac: Mac,
}

/// Asks who has `address`, from no address. It goes to every host that may have it, or else to `recipient` alone.
pub fn probe(mac: Mac, address: IpAddr, recipient: Option<Mac>) -> Vec<u8> {
    let mut frame = match address {
        IpAddr::V4(address) => arp_request(mac, Ipv4Addr::UNSPECIFIED, address),
        IpAddr::V6(address) => {
            let solicited_node = Ipv6Addr::from((0xff02_u128 << 112) | 0x1_ff00_0000 | (address.to_bits() & 0xff_ffff));
            let body = [&[0; 4][..], &address.octets()].concat();
            neighbour_discovery(mac, Ipv6Addr::UNSPECIFIED, solicited_node, NEIGHBOUR_SOLICITATION, &body)
        }
    };
    if let Some(recipient) = recipient {
        frame[..6].copy_from_slice(&recipient);
    }
    frame
}

/// The address that the sender of an ARP packet or a neighbour advertisement uses.
///
/// Another host's probe is not an answer, although RFC 5227 counts it. That host sees our probe and gives way, and
/// switches that track devices send such probes for addresses that they will never use.
pub fn answer(frame: &[u8]) -> Option<Answer> {
    let answer = match arp_sender(frame) {
        Some((_, mac, address)) => Answer { address: address.into(), mac },
        None => neighbour_advertisement(frame)?,
    };
    (!answer.address.is_unspecified()).then_some(answer)
}

/// An ARP request. Whoever hears it may note that `address` is at `mac`, unless `address` is 0.0.0.0, which makes it
/// a probe. With `address` as the `neighbour` it is an announcement (RFC 5227).
pub fn arp_request(mac: Mac, address: Ipv4Addr, neighbour: Ipv4Addr) -> Vec<u8> {
    [&BROADCAST_MAC[..], &mac, &ARP, &[ARP_REQUEST], &mac, &address.octets(), &[0; 6], &neighbour.octets()].concat()
}

/// The MAC of `neighbour`, if `frame` is its ARP reply.
pub fn arp_reply_sender(frame: &[u8], neighbour: Ipv4Addr) -> Option<Mac> {
    let (operation, mac, address) = arp_sender(frame)?;
    (operation == ARP_REPLY && address == neighbour).then_some(mac)
}

fn arp_sender(frame: &[u8]) -> Option<(u8, Mac, Ipv4Addr)> {
    let (&operation, sender) = frame.get(12..)?.strip_prefix(&ARP)?.split_first()?;
    let (&mac, rest) = sender.split_first_chunk()?;
    matches!(operation, ARP_REQUEST | ARP_REPLY).then_some((operation, mac, (*rest.first_chunk::<4>()?).into()))
}

fn neighbour_advertisement(frame: &[u8]) -> Option<Answer> {
    let message = NeighbourDiscovery::parse(frame).filter(|message| message.kind == NEIGHBOUR_ADVERTISEMENT)?;
    let (&target, options) = message.body.get(4..)?.split_first_chunk::<16>()?;
    let options = neighbour_discovery_options(options)?;
    let stated = options.iter().find(|(kind, _)| *kind == TARGET_LINK_LAYER_ADDRESS);
    let mac = stated.and_then(|(_, value)| value.first_chunk().copied()).unwrap_or(message.sender);
    Some(Answer { address: target.into(), mac })
}

/// Where frames for the IPv6 multicast `group` go (RFC 2464).
pub fn multicast_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

/// A message of RFC 4861 to the multicast `group`. `body` is what follows the checksum.
pub fn neighbour_discovery(mac: Mac, source: Ipv6Addr, group: Ipv6Addr, kind: u8, body: &[u8]) -> Vec<u8> {
    let addresses = [source.octets(), group.octets()].concat();
    let mut message = [&[kind, 0, 0, 0], body].concat();
    let sum = checksum(&addresses, &message);
    message[2..4].copy_from_slice(&sum.to_be_bytes());
    let [high, low] = (message.len() as u16).to_be_bytes();
    let header = [0x60, 0, 0, 0, high, low, ICMPV6, ON_LINK_HOP_LIMIT];
    [&multicast_mac(group)[..], &mac, &IPV6, &header, &addresses, &message].concat()
}

/// A message that has passed the checks that RFC 4861 has for every kind: hop limit, code and checksum.
#[derive(Debug, Clone, Copy)]
pub struct NeighbourDiscovery<'a> {
    pub sender: Mac,
    pub source: Ipv6Addr,
    pub kind: u8,
    /// What follows the checksum.
    pub body: &'a [u8],
}

impl<'a> NeighbourDiscovery<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let (&sender, rest) = frame.get(6..)?.split_first_chunk()?;
        let (&[version, _, _, _, high, low, protocol, hop_limit], rest) =
            rest.strip_prefix(&IPV6)?.split_first_chunk()?;
        let (addresses, rest) = rest.split_first_chunk::<32>()?;
        let message = rest.get(..usize::from(u16::from_be_bytes([high, low])))?;
        let (&[kind, code, _, _], body) = message.split_first_chunk()?;
        let is_valid = (version >> 4, protocol, hop_limit, code) == (6, ICMPV6, ON_LINK_HOP_LIMIT, 0);
        let source = Ipv6Addr::from(*addresses.first_chunk::<16>()?);
        (is_valid && checksum(addresses, message) == 0).then_some(Self { sender, source, kind, body })
    }
}

/// Each option's type, and what follows its length. `None` if one is empty or cut short, which voids the message.
pub fn neighbour_discovery_options(mut bytes: &[u8]) -> Option<Vec<(u8, &[u8])>> {
    let mut options = Vec::new();
    while !bytes.is_empty() {
        let &[kind, length] = bytes.first_chunk()?;
        let (option, rest) = bytes.split_at_checked(usize::from(length) * 8)?;
        options.push((kind, option.get(2..)?));
        bytes = rest;
    }
    Some(options)
}

/// ICMPv6's checksum (RFC 4443). Over a message that has the right one, it is zero.
fn checksum(addresses: &[u8], message: &[u8]) -> u16 {
    let words = addresses.chunks(2).chain(message.chunks(2));
    let words = words.map(|word| (u64::from(word[0]) << 8) | u64::from(word.get(1).copied().unwrap_or(0)));
    let mut sum = words.sum::<u64>() + message.len() as u64 + u64::from(ICMPV6);
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    !(sum as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 1];
    const OWNER: Mac = [2, 0, 0, 0, 0, 2];
    const ADDRESS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0x1234, 0x5678);

    fn advertisement(options: &[u8]) -> Vec<u8> {
        let body = [&[0x20, 0, 0, 0][..], &ADDRESS.octets(), options].concat();
        neighbour_discovery(MAC, ADDRESS, ALL_NODES, NEIGHBOUR_ADVERTISEMENT, &body)
    }

    #[test]
    fn a_probe_has_no_source_address_and_is_not_an_answer() {
        let (arp, solicitation) = (probe(MAC, [192, 0, 2, 9].into(), None), probe(MAC, ADDRESS.into(), None));
        assert_eq!((&arp[..6], &arp[28..32], &arp[38..]), (&BROADCAST_MAC[..], &[0; 4][..], &[192, 0, 2, 9][..]));
        assert_eq!(solicitation[..6], [0x33, 0x33, 0xff, 0x34, 0x56, 0x78]);
        assert_eq!(NeighbourDiscovery::parse(&solicitation).unwrap().source, Ipv6Addr::UNSPECIFIED);
        assert_eq!((answer(&arp), answer(&solicitation)), (None, None));
    }

    #[test]
    fn any_arp_packet_from_an_address_is_an_answer_but_only_a_reply_resolves_it() {
        let (neighbour, other) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 9));
        let mut frame = arp_request(MAC, neighbour, other);
        assert_eq!(answer(&frame), Some(Answer { address: neighbour.into(), mac: MAC }));
        assert_eq!((frame.len(), arp_reply_sender(&frame, neighbour)), (42, None));
        frame[21] = ARP_REPLY;
        assert_eq!((arp_reply_sender(&frame, neighbour), arp_reply_sender(&frame, other)), (Some(MAC), None));
    }

    #[test]
    fn an_advertisement_names_the_mac_in_its_option_or_else_its_sender() {
        let mac = |options: &[u8]| answer(&advertisement(options)).map(|answer| answer.mac);
        assert_eq!(mac(&[]), Some(MAC));
        assert_eq!(mac(&[&[2, 1][..], &OWNER].concat()), Some(OWNER));
        assert_eq!(mac(&[&[2, 0][..], &OWNER].concat()), None);
    }

    #[test]
    fn an_advertisement_that_is_forwarded_damaged_or_cut_short_is_ignored() {
        let frame = advertisement(&[]);
        assert!((0..frame.len()).all(|end| answer(&frame[..end]).is_none()));
        for at in [21, 60] {
            let mut changed = frame.clone();
            changed[at] ^= 1;
            assert_eq!(answer(&changed), None, "byte {at}");
        }
    }
}
