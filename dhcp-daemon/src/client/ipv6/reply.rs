//! What DHCPv6 servers answer.
//!
//! dhcproto's decoder is not used: it trusts the lengths of some options, recurses without a limit, and stops silently at
//! the first option that it dislikes, so that a failure can look like success.

use std::net::Ipv6Addr;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use super::request::{CLIENT_PORT, IAID, option};
use super::{addresses, domain_names, is_global};
use crate::client::{Checksum, Frame, printable};
use crate::lease::{Dhcpv6Server, Duid};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplyKind {
    Advertise,
    Reply,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(crate) kind: ReplyKind,
    pub(crate) xid: u32,
    pub(crate) server: Dhcpv6Server,
    pub(crate) preference: u8,
    pub(crate) rapid_commit: bool,
    /// That of the message, or else that of the client's association.
    pub(crate) failure: Option<Status>,
    /// T1 and T2. Zero leaves the choice to the client.
    pub(crate) renew: Duration,
    pub(crate) rebind: Duration,
    pub(crate) addresses: Vec<LeasedAddress>,
    /// The longest pause between Solicits that the server asks for.
    pub(crate) solicit_max: Option<Duration>,
    pub(crate) nameservers: Vec<Ipv6Addr>,
    pub(crate) search: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LeasedAddress {
    pub(crate) address: Ipv6Addr,
    pub(crate) preferred: Duration,
    /// Zero withdraws the address.
    pub(crate) valid: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Status {
    pub(crate) code: u16,
    pub(crate) explanation: String,
}

impl Status {
    pub(crate) const NO_ADDRESSES: u16 = 2;
    pub(crate) const NO_BINDING: u16 = 3;
    pub(crate) const NOT_ON_LINK: u16 = 4;
}

impl Reply {
    /// `None` unless `frame` is a whole Advertise or Reply for the client with this `duid` (RFC 8415, section 16).
    pub(crate) fn from_frame(frame: Frame<'_>, duid: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame.bytes).ok()?;
        let (NetSlice::Ipv6(ip), TransportSlice::Udp(udp)) = (packet.net?, packet.transport?) else { return None };
        let header = ip.header().to_header();
        let intact = frame.checksum == Checksum::Offloaded
            || udp.to_header().calc_checksum_ipv6(&header, udp.payload()) == Ok(udp.checksum());
        Self::parse(udp.payload(), header.source.into(), duid)
            .filter(|_| intact && udp.destination_port() == CLIENT_PORT)
    }

    fn parse(payload: &[u8], source: Ipv6Addr, duid: &[u8]) -> Option<Self> {
        let (&[kind, a, b, c], options) = payload.split_first_chunk()?;
        let kind = match kind {
            2 => ReplyKind::Advertise,
            7 => ReplyKind::Reply,
            _ => return None,
        };
        let options = Options::read(options)?;
        let server = Duid::new(options.first(option::SERVER_ID)?)?;
        if options.first(option::CLIENT_ID)? != duid {
            return None;
        }
        let ours = options.all(option::IA_NA).find(|association| association.starts_with(&IAID));
        let (renew, rebind, inner) = match ours {
            Some(ours) => (seconds(ours, 4)?, seconds(ours, 8)?, Options::read(ours.get(12..)?)?),
            None => Default::default(),
        };
        // Such an association counts as absent (section 21.4).
        let inner = if renew > rebind && !rebind.is_zero() { Options::default() } else { inner };
        let solicit_max = options.first(option::SOL_MAX_RT).and_then(|value| seconds(value, 0));
        Some(Self {
            kind,
            xid: u32::from_be_bytes([0, a, b, c]),
            server: Dhcpv6Server { duid: server, address: source },
            preference: options.first(option::PREFERENCE).and_then(<[u8]>::first).copied().unwrap_or(0),
            rapid_commit: options.first(option::RAPID_COMMIT).is_some(),
            failure: options.failure().or_else(|| inner.failure()),
            renew,
            rebind,
            addresses: inner.all(option::IA_ADDRESS).filter_map(LeasedAddress::parse).collect(),
            solicit_max: solicit_max.filter(|longest| (60..=86_400).contains(&longest.as_secs())),
            nameservers: options.all(option::DNS_SERVERS).flat_map(addresses).collect(),
            search: options.all(option::DOMAIN_LIST).flat_map(domain_names).collect(),
        })
    }

    /// The address that is granted: `wanted`, or with none the one that is preferred for longest.
    pub(crate) fn granted(&self, wanted: Option<Ipv6Addr>) -> Option<LeasedAddress> {
        let valid = self.addresses.iter().filter(|leased| !leased.valid.is_zero() && self.failure.is_none());
        let fitting = valid.filter(|leased| wanted.is_none_or(|wanted| wanted == leased.address));
        fitting.min_by_key(|leased| std::cmp::Reverse(leased.preferred)).copied()
    }

    pub(crate) fn withdraws(&self, address: Ipv6Addr) -> bool {
        self.addresses.iter().any(|leased| leased.address == address && leased.valid.is_zero())
    }

    pub(crate) fn has_status(&self, code: u16) -> bool {
        self.failure.as_ref().is_some_and(|status| status.code == code)
    }
}

impl LeasedAddress {
    fn parse(value: &[u8]) -> Option<Self> {
        let (address, preferred, valid) = (addresses(value).next()?, seconds(value, 16)?, seconds(value, 20)?);
        // Servers of RFC 3315's time put a failure here.
        let has_failed = Options::read(value.get(24..)?)?.failure().is_some();
        (is_global(address) && preferred <= valid && !has_failed).then_some(Self { address, preferred, valid })
    }
}

/// One level of options, each as its code and its value.
#[derive(Default)]
struct Options<'a>(Vec<(u16, &'a [u8])>);

impl<'a> Options<'a> {
    /// `None` if one is cut short.
    fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let mut options = Vec::new();
        while !bytes.is_empty() {
            let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
            let (value, rest) = rest.split_at_checked(u16::from_be_bytes([c, d]).into())?;
            options.push((u16::from_be_bytes([a, b]), value));
            bytes = rest;
        }
        Some(Self(options))
    }

    fn all(&self, wanted: u8) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |(code, _)| *code == u16::from(wanted)).map(|(_, value)| *value)
    }

    fn first(&self, code: u8) -> Option<&'a [u8]> {
        self.all(code).next()
    }

    /// A status that is too short to have a code is an unspecified failure.
    fn failure(&self) -> Option<Status> {
        let (code, text) = self.first(option::STATUS)?.split_first_chunk().unwrap_or((&[0, 1], &[]));
        Some(Status { code: u16::from_be_bytes(*code), explanation: printable(text) }).filter(|status| status.code != 0)
    }
}

/// The time at offset `at`. All ones means for ever, and 136 years will do for that.
fn seconds(value: &[u8], at: usize) -> Option<Duration> {
    Some(Duration::from_secs(u32::from_be_bytes(*value.get(at..)?.first_chunk()?).into()))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::client::ipv6::request::encode_option;

    pub(crate) const DUID: &[u8] = b"\0\x04client";
    pub(crate) const ADDRESS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 9);

    fn association(renew: u32, rebind: u32, inner: &[u8]) -> Vec<u8> {
        encode_option(option::IA_NA, &[&IAID[..], &renew.to_be_bytes(), &rebind.to_be_bytes(), inner].concat())
    }

    fn address(address: Ipv6Addr, preferred: u32, valid: u32) -> Vec<u8> {
        encode_option(
            option::IA_ADDRESS,
            &[&address.octets()[..], &preferred.to_be_bytes(), &valid.to_be_bytes()].concat(),
        )
    }

    fn message(options: &[u8]) -> Vec<u8> {
        [&[7, 0, 0, 9][..], &encode_option(1, DUID), &encode_option(2, b"\0\x04server"), options].concat()
    }

    /// A Reply with an option of each kind.
    pub(crate) fn sample() -> Vec<u8> {
        let inner = [address(ADDRESS, 600, 900), encode_option(13, b"\0\0fine")].concat();
        let others =
            [(7, &[255][..]), (14, &[]), (82, &[0, 0, 1, 0]), (23, &ADDRESS.octets()), (24, b"\x03lan\x04test\0")];
        message(
            &[association(300, 480, &inner), others.map(|(code, value)| encode_option(code, value)).concat()].concat(),
        )
    }

    fn parse(payload: &[u8]) -> Option<Reply> {
        Reply::parse(payload, Ipv6Addr::LOCALHOST, DUID)
    }

    #[test]
    fn a_reply_needs_both_ids_and_whole_options() {
        let reply = parse(&sample()).unwrap();
        assert_eq!((reply.xid, reply.preference, reply.rapid_commit), (9, 255, true));
        assert_eq!((reply.granted(None).unwrap().address, reply.search), (ADDRESS, vec!["lan.test".to_owned()]));
        assert_eq!(Reply::parse(&sample(), Ipv6Addr::LOCALHOST, b"\0\x04other"), None);
        assert_eq!(parse(&[&[7, 0, 0, 9][..], &encode_option(1, DUID)].concat()), None);
        assert_eq!(parse(&sample()[..sample().len() - 1]), None);
    }

    #[test]
    fn no_address_is_granted_against_the_rules() {
        let good = address(ADDRESS, 600, 900);
        let mut of_another_association = association(0, 0, &good);
        of_another_association[7] ^= 1;
        let cases = [
            ("T1 after T2", association(500, 400, &good)),
            ("preferred beyond valid", association(0, 0, &address(ADDRESS, 900, 600))),
            ("withdrawn", association(0, 0, &address(ADDRESS, 0, 0))),
            ("link-local", association(0, 0, &address("fe80::9".parse().unwrap(), 600, 900))),
            ("IPv4-mapped", association(0, 0, &address("::ffff:192.0.2.9".parse().unwrap(), 600, 900))),
            ("a failure that is not UTF-8", [association(0, 0, &good), encode_option(13, b"\0\x01\xff")].concat()),
            ("a status with no code", association(0, 0, &[good.clone(), encode_option(13, &[0])].concat())),
            ("another IAID", of_another_association),
        ];
        for (what, options) in cases {
            assert_eq!(parse(&message(&options)).unwrap().granted(None), None, "{what}");
        }
    }

    #[test]
    fn odd_and_deeply_nested_options_hide_nothing() {
        let nested = (0..2000).fold(Vec::new(), |inner, _| association(0, 0, &inner));
        let odd = [(16, &[0][..]), (17, &[]), (7, &[]), (82, &[1]), (23, &[1, 2, 3]), (24, b"\xc0\x00")];
        let inner = [nested, address(ADDRESS, 600, 900)].concat();
        let options =
            [odd.map(|(code, value)| encode_option(code, value)).concat(), association(0, 0, &inner)].concat();
        assert_eq!(parse(&message(&options)).unwrap().granted(None).unwrap().address, ADDRESS);
    }
}
