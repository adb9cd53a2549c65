//! What servers answer, and the addresses, routes and DNS settings in it.
//!
//! Options stay raw until they are asked for: dhcproto's own decoder stops at the first one that it dislikes,
//! and an odd vendor option must not hide the lease time behind it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use dhcproto::Encoder;
use dhcproto::v4::{DhcpOption, MAGIC, MessageType, Opcode, OptionCode, borrowed, encode_long_opt_bytes};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::Mac;

const SNAME: Range<usize> = 44..108;
const FILE: Range<usize> = 108..236;
const COOKIE: Range<usize> = 236..240;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Offer,
    Ack,
    Nak,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(crate) verdict: Verdict,
    pub(crate) xid: u32,
    pub(crate) address: Ipv4Addr,
    pub(super) relay: Ipv4Addr,
    pub(super) options: BTreeMap<u8, Vec<u8>>,
}

/// The network settings that came with a lease. They are applied once, by the plugin that asked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) address: Ipv4Net,
    pub(crate) gateway: Option<Ipv4Addr>,
    /// Destination and router. The router 0.0.0.0 means that the destination is on the link.
    pub(crate) routes: Vec<(Ipv4Net, Ipv4Addr)>,
    pub(crate) nameservers: Vec<Ipv4Addr>,
    pub(crate) domain: Option<String>,
    pub(crate) search: Vec<String>,
}

impl Reply {
    /// Reads a UDP payload. `None` unless it is a complete OFFER, ACK or NAK for `mac` and `client_id`.
    pub(crate) fn parse(payload: &[u8], mac: Mac, client_id: &[u8]) -> Option<Self> {
        let header = borrowed::Message::new(payload).ok()?;
        let ours = header.opcode() == Opcode::BootReply && header.hlen() == 6 && header.chaddr() == mac;
        if !ours || payload[COOKIE] != MAGIC {
            return None;
        }
        let mut options = BTreeMap::new();
        read_options(&payload[COOKIE.end..], &mut options)?;
        let overload = options.get(&OptionCode::OptionOverload.into()).and_then(|value| value.first().copied());
        for (bit, field) in [(1, FILE), (2, SNAME)] {
            if overload.is_some_and(|overload| overload & bit != 0) {
                read_options(&payload[field], &mut options)?;
            }
        }
        // RFC 6842. All ipvlan interfaces of a parent share its MAC.
        if options.get(&OptionCode::ClientIdentifier.into()).is_some_and(|echoed| echoed != client_id) {
            return None;
        }
        let &[message_type] = options.get(&OptionCode::MessageType.into())?.as_slice() else { return None };
        let address = header.yiaddr();
        let usable =
            !(address.is_unspecified() || address.is_loopback() || address.is_multicast() || address.is_broadcast());
        let verdict = match message_type.into() {
            MessageType::Offer if usable => Verdict::Offer,
            MessageType::Ack if usable => Verdict::Ack,
            MessageType::Nak => Verdict::Nak,
            _ => return None,
        };
        Some(Self { verdict, xid: header.xid(), address, relay: header.giaddr(), options })
    }

    pub(crate) fn server(&self) -> Option<Ipv4Addr> {
        self.addresses(OptionCode::ServerIdentifier).next()
    }

    /// The neighbour through which `server` is reached from `subnet`.
    pub(super) fn next_hop(&self, server: Ipv4Addr, subnet: Ipv4Net) -> Ipv4Addr {
        [Some(server), self.gateway(), Some(self.relay)]
            .into_iter()
            .flatten()
            .find(|neighbour| subnet.contains(neighbour))
            .or(self.gateway())
            .unwrap_or(server)
    }

    pub(super) fn seconds(&self, code: OptionCode) -> Option<u32> {
        self.option(code).try_into().ok().map(u32::from_be_bytes)
    }

    /// The server's own words, cut short and without control characters.
    pub(super) fn explanation(&self) -> String {
        let printable = self.option(OptionCode::Message).iter().filter(|byte| (b' '..=b'~').contains(byte));
        printable.take(60).map(|&byte| char::from(byte)).collect()
    }

    /// `None` without a valid subnet mask.
    pub(super) fn grant(&self) -> Option<Grant> {
        let mask = self.addresses(OptionCode::SubnetMask).next().filter(|mask| !mask.is_unspecified())?;
        let domain = String::from_utf8_lossy(self.option(OptionCode::DomainName));
        Some(Grant {
            address: Ipv4Net::with_netmask(self.address, mask).ok()?,
            gateway: self.gateway(),
            routes: self.routes(),
            nameservers: self.addresses(OptionCode::DomainNameServer).collect(),
            domain: domain.split([' ', '\0']).next().and_then(domain_name),
            search: self.search_list().unwrap_or_default(),
        })
    }

    fn option(&self, code: OptionCode) -> &[u8] {
        self.options.get(&code.into()).map_or(&[], Vec::as_slice)
    }

    fn addresses(&self, code: OptionCode) -> impl Iterator<Item = Ipv4Addr> {
        let (whole, rest) = self.option(code).as_chunks::<4>();
        whole.iter().filter(move |_| rest.is_empty()).map(|&octets| octets.into())
    }

    fn gateway(&self) -> Option<Ipv4Addr> {
        self.addresses(OptionCode::Router).next().filter(|router| !router.is_unspecified())
    }

    /// Option 121 replaces both 33 and 3 (RFC 3442).
    fn routes(&self) -> Vec<(Ipv4Net, Ipv4Addr)> {
        let classless = classless_routes(self.option(OptionCode::ClasslessStaticRoute));
        classless.filter(|routes| !routes.is_empty()).unwrap_or_else(|| {
            let table: Vec<_> = self.addresses(OptionCode::StaticRoutingTable).collect();
            let classful = table.as_chunks().0.iter().map(|&[destination, router]| (classful(destination), router));
            classful.chain(self.gateway().map(|router| (Ipv4Net::default(), router))).collect()
        })
    }

    fn search_list(&self) -> Option<Vec<String>> {
        // dhcproto undoes the DNS name compression, but only for an option in its wire form.
        let mut wire = Vec::new();
        let code = OptionCode::DomainSearch;
        encode_long_opt_bytes(code, self.option(code), &mut Encoder::new(&mut wire)).ok()?;
        let option = borrowed::DhcpOptionIterator::new(&wire).next()?.into_option().ok()?;
        let DhcpOption::DomainSearch(names) = option else { return None };
        Some(names.iter().filter_map(|name| domain_name(&name.to_ascii())).collect())
    }
}

/// Joins the parts of a repeated option (RFC 3396). `None` if the field stops short of its end mark.
fn read_options(mut field: &[u8], options: &mut BTreeMap<u8, Vec<u8>>) -> Option<()> {
    loop {
        match *field.split_off_first()? {
            0 => {}
            255 => return Some(()),
            code => {
                let length = usize::from(*field.split_off_first()?);
                options.entry(code).or_default().extend_from_slice(field.split_off(..length)?);
            }
        }
    }
}

fn classless_routes(mut option: &[u8]) -> Option<Vec<(Ipv4Net, Ipv4Addr)>> {
    let mut routes = Vec::new();
    while let Some(&prefix) = option.split_off_first() {
        let significant = usize::from(prefix.div_ceil(8));
        let mut destination = [0; 4];
        destination.get_mut(..significant)?.copy_from_slice(option.split_off(..significant)?);
        let router = <[u8; 4]>::try_from(option.split_off(..4)?).ok()?;
        routes.push((Ipv4Net::new(destination.into(), prefix).ok()?.trunc(), router.into()));
    }
    Some(routes)
}

/// Option 33 has no masks. A destination with host bits is a host route: the kernel would refuse it as a network.
fn classful(destination: Ipv4Addr) -> Ipv4Net {
    let prefix = match destination.octets()[0] {
        0..128 => 8,
        128..192 => 16,
        192.. => 24,
    };
    Ipv4Net::new(destination, prefix).ok().filter(|net| net.network() == destination).unwrap_or(destination.into())
}

/// These names end up in resolv.conf, where a space or a line break would be syntax.
fn domain_name(text: &str) -> Option<String> {
    let name = text.trim_end_matches('.');
    let clean = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (clean && (1..=253).contains(&name.len())).then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const MAC: Mac = [2, 0, 0, 0, 0, 1];

    /// An ACK for 192.0.2.9/24 with `extra` options in wire form.
    fn ack(extra: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; 236];
        bytes[..3].copy_from_slice(&[2, 1, 6]);
        bytes[16..20].copy_from_slice(&[192, 0, 2, 9]);
        bytes[28..34].copy_from_slice(&MAC);
        [&bytes[..], &MAGIC, &[53, 1, 5, 1, 4, 255, 255, 255, 0], extra, &[255]].concat()
    }

    fn parse(bytes: &[u8]) -> Option<Reply> {
        Reply::parse(bytes, MAC, b"id")
    }

    fn grant(extra: &[u8]) -> Grant {
        parse(&ack(extra)).unwrap().grant().unwrap()
    }

    fn routes(extra: &[&[u8]]) -> Vec<String> {
        grant(&extra.concat()).routes.iter().map(|(destination, router)| format!("{destination} {router}")).collect()
    }

    const ROUTERS: &[u8] = &[3, 8, 192, 0, 2, 1, 192, 0, 2, 2];
    const STATIC: &[u8] = &[33, 16, 10, 0, 0, 0, 192, 0, 2, 3, 172, 16, 0, 7, 192, 0, 2, 4];

    #[test]
    fn static_routes_are_classful_and_come_before_the_default_route() {
        assert_eq!(
            routes(&[ROUTERS, STATIC]),
            ["10.0.0.0/8 192.0.2.3", "172.16.0.7/32 192.0.2.4", "0.0.0.0/0 192.0.2.1"]
        );
    }

    #[test]
    fn classless_routes_replace_the_others_but_not_the_gateway() {
        let classless = [121, 15, 12, 10, 17, 192, 0, 2, 5, 24, 198, 51, 100, 0, 0, 0, 0];
        assert_eq!(routes(&[ROUTERS, STATIC, &classless]), ["10.16.0.0/12 192.0.2.5", "198.51.100.0/24 0.0.0.0"]);
        assert_eq!(grant(&[ROUTERS, &classless].concat()).gateway, Some([192, 0, 2, 1].into()));
    }

    #[test]
    fn malformed_classless_routes_count_as_absent() {
        for bad in [&[121, 0][..], &[121, 3, 8, 10, 192], &[121, 10, 33, 1, 2, 3, 4, 5, 192, 0, 2, 5]] {
            assert_eq!(routes(&[ROUTERS, bad]), ["0.0.0.0/0 192.0.2.1"], "{bad:?}");
        }
    }

    #[test]
    fn an_option_split_over_the_overloaded_fields_is_joined_in_order() {
        let mut bytes = ack(&[52, 1, 3, 121, 2, 8, 10]);
        bytes[FILE][..5].copy_from_slice(&[121, 2, 192, 0, 255]);
        bytes[SNAME][..5].copy_from_slice(&[121, 2, 2, 5, 255]);
        let expected = ("10.0.0.0/8".parse().unwrap(), [192, 0, 2, 5].into());
        assert_eq!(parse(&bytes).unwrap().grant().unwrap().routes, [expected]);
    }

    #[test]
    fn dns_names_are_decompressed_and_cannot_carry_resolver_syntax() {
        let good = grant(b"\x0f\x09lan.test\0\x77\x0e\x01a\x04test\0\x03b-c\xc0\x02");
        assert_eq!((good.domain.unwrap(), good.search), ("lan.test".into(), vec!["a.test".into(), "b-c.test".into()]));
        let bad = grant(b"\x0f\x03a\nb\x77\x05\x03a b\0");
        assert_eq!((bad.domain, bad.search), (None, vec![]));
    }

    #[test]
    fn replies_for_others_and_unusable_addresses_are_dropped() {
        assert!(parse(&ack(b"\x3d\x02id")).is_some());
        assert_eq!(parse(&ack(b"\x3d\x05other")), None);
        let damage = [("a request", 0, 1), ("hlen", 2, 255), ("MAC", 33, 9), ("cookie", 236, 0), ("INFORM", 242, 8)];
        for (what, place, byte) in damage.into_iter().chain([("multicast", 16, 224), ("loopback", 16, 127)]) {
            let mut bytes = ack(&[]);
            bytes[place] = byte;
            assert_eq!(parse(&bytes), None, "{what}");
        }
    }

    #[test]
    fn a_reply_cut_anywhere_is_dropped() {
        let bytes = ack(ROUTERS);
        assert!((0..bytes.len()).all(|end| parse(&bytes[..end]).is_none()));
    }

    #[test]
    fn a_server_beyond_a_relay_is_reached_through_the_router_or_else_the_relay() {
        let (subnet, far) = ("192.0.2.9/24".parse().unwrap(), [198, 51, 100, 1].into());
        let routed = parse(&ack(ROUTERS)).unwrap();
        assert_eq!(routed.next_hop([192, 0, 2, 7].into(), subnet).octets(), [192, 0, 2, 7]);
        assert_eq!(routed.next_hop(far, subnet).octets(), [192, 0, 2, 1]);
        let relayed = Reply { relay: [192, 0, 2, 8].into(), ..parse(&ack(&[])).unwrap() };
        assert_eq!(relayed.next_hop(far, subnet).octets(), [192, 0, 2, 8]);
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn no_content_of_another_option_hides_the_address(
            code in prop_oneof![prop::sample::select(vec![3_u8, 6, 15, 33, 119, 121]), 62..255_u8],
            value in prop::collection::vec(prop_oneof![0..40_u8, any::<u8>()], 0..60),
        ) {
            let grant = grant(&[&[code, value.len() as u8][..], &value].concat());
            prop_assert_eq!(grant.address.to_string(), "192.0.2.9/24");
            prop_assert!(grant.routes.iter().all(|(destination, _)| *destination == destination.trunc()));
        }
    }
}
