//! What servers answer, and the addresses, routes and DNS settings in it.
//!
//! Options stay raw until they are asked for: dhcproto's own decoder stops at the first one that it dislikes,
//! and an odd vendor option must not hide the lease time behind it.
//!
//! RFC 3396 joins the instances of one option, but some servers and relays simply send an option twice. So an option of
//! a fixed size may hold several values, and a list may hold each element again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use dhcproto::Encoder;
use dhcproto::v4::{DhcpOption, MAGIC, MessageType, Opcode, OptionCode, borrowed, encode_long_opt_bytes};
use ipnet::Ipv4Net;

use crate::client::{Mac, distinct, domain_name, printable};
use crate::lease::IpSettings;

const SNAME: Range<usize> = 44..108;
const FILE: Range<usize> = 108..236;
const COOKIE: Range<usize> = 236..240;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplyKind {
    Offer,
    Ack,
    Nak,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reply {
    pub(crate) kind: ReplyKind,
    pub(crate) xid: u32,
    pub(crate) address: Ipv4Addr,
    pub(super) relay: Ipv4Addr,
    pub(super) options: BTreeMap<u8, Vec<u8>>,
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
        let overload = options.get(&OptionCode::OptionOverload.into()).map(|all| all.iter().fold(0, |a, b| a | b));
        for (bit, field) in [(1, FILE), (2, SNAME)] {
            if overload.is_some_and(|overload| overload & bit != 0) {
                read_options(&payload[field], &mut options)?;
            }
        }
        // RFC 6842. All ipvlan interfaces of a parent share its MAC.
        if options.get(&OptionCode::ClientIdentifier.into()).is_some_and(|echoed| !repeats(echoed, client_id)) {
            return None;
        }
        let types = options.get(&OptionCode::MessageType.into())?;
        let message_type = *types.first().filter(|&&first| repeats(types, &[first]))?;
        let address = header.yiaddr();
        let usable = is_host(address);
        let kind = match message_type.into() {
            MessageType::Offer if usable => ReplyKind::Offer,
            MessageType::Ack if usable => ReplyKind::Ack,
            MessageType::Nak => ReplyKind::Nak,
            _ => return None,
        };
        Some(Self { kind, xid: header.xid(), address, relay: header.giaddr(), options })
    }

    pub(crate) fn server(&self) -> Option<Ipv4Addr> {
        self.addresses(OptionCode::ServerIdentifier).next()
    }

    /// The neighbour through which `server` is reached from `subnet`: by the most specific route, as the kernel would
    /// choose, and with none by the router or the relay. `None` if the reply shows no way.
    pub(super) fn next_hop(&self, server: Ipv4Addr, subnet: Ipv4Net) -> Option<Ipv4Addr> {
        let routes = [(subnet, Ipv4Addr::UNSPECIFIED)].into_iter().chain(self.routes());
        let matching = routes.filter(|(destination, _)| destination.contains(&server));
        match matching.min_by_key(|(destination, _)| Reverse(destination.prefix_len())) {
            Some((_, router)) => Some(if router.is_unspecified() { server } else { router }),
            None => self.gateway().or(Some(self.relay).filter(|relay| is_host(*relay))),
        }
    }

    /// The shortest time in the option. `None` if it is absent or malformed.
    pub(super) fn seconds(&self, code: OptionCode) -> Option<u32> {
        self.words(code).map(u32::from_be_bytes).min()
    }

    pub(super) fn explanation(&self) -> String {
        printable(self.option(OptionCode::Message))
    }

    /// `None` without a valid subnet mask.
    pub(super) fn ip_settings(&self) -> Option<IpSettings> {
        let mask = self.addresses(OptionCode::SubnetMask).next().filter(|mask| !mask.is_unspecified())?;
        let domain = String::from_utf8_lossy(self.option(OptionCode::DomainName));
        Some(IpSettings {
            address: Ipv4Net::with_netmask(self.address, mask).ok()?.into(),
            autoconfigured: false,
            gateway: self.gateway().map(Into::into),
            routes: distinct(
                self.routes().into_iter().map(|(destination, router)| (destination.into(), router.into())),
            ),
            nameservers: distinct(self.addresses(OptionCode::DomainNameServer).map(Into::into)),
            domain: domain.split([' ', '\0']).next().and_then(domain_name),
            search: distinct(self.search_list().unwrap_or_default()),
        })
    }

    pub(super) fn has(&self, code: OptionCode) -> bool {
        self.options.contains_key(&code.into())
    }

    fn option(&self, code: OptionCode) -> &[u8] {
        self.options.get(&code.into()).map_or(&[], Vec::as_slice)
    }

    fn words(&self, code: OptionCode) -> impl Iterator<Item = [u8; 4]> {
        let (whole, rest) = self.option(code).as_chunks();
        whole.iter().filter(move |_| rest.is_empty()).copied()
    }

    fn addresses(&self, code: OptionCode) -> impl Iterator<Item = Ipv4Addr> {
        self.words(code).map(Ipv4Addr::from)
    }

    fn gateway(&self) -> Option<Ipv4Addr> {
        self.addresses(OptionCode::Router).next().filter(|router| is_host(*router))
    }

    /// Option 121 replaces both 33 and 3 (RFC 3442).
    fn routes(&self) -> Vec<(Ipv4Net, Ipv4Addr)> {
        let classless = classless_routes(self.option(OptionCode::ClasslessStaticRoute));
        let mut routes = classless.filter(|routes| !routes.is_empty()).unwrap_or_else(|| {
            let table: Vec<_> = self.addresses(OptionCode::StaticRoutingTable).collect();
            let classful = table.as_chunks().0.iter().map(|&[destination, router]| (classful(destination), router));
            classful.chain(self.gateway().map(|router| (Ipv4Net::default(), router))).collect()
        });
        // The kernel refuses any other router, which would cost the pod its whole interface.
        routes.retain(|&(_, router)| router.is_unspecified() || is_host(router));
        routes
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

fn is_host(address: Ipv4Addr) -> bool {
    !(address.is_unspecified() || address.is_loopback() || address.is_multicast() || address.is_broadcast())
}

/// Whether `option` is `value`, once or several times.
fn repeats(option: &[u8], value: &[u8]) -> bool {
    !option.is_empty() && option.chunks(value.len().max(1)).all(|instance| instance == value)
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

#[cfg(test)]
mod tests;
