//! The messages that an IPv6 client sends: router solicitations, and DHCPv6 (RFC 8415, section 18.2).

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use braid_probe::frame::{multicast_mac, neighbour_discovery};
use etherparse::PacketBuilder;

use super::reply::Reply;
use crate::client::{self, Client, ClientProfile, Frame, Mac};
use crate::lease::Duid;

pub(crate) const CLIENT_PORT: u16 = 546;
const SERVER_PORT: u16 = 547;
const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
const ALL_SERVERS_AND_RELAYS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
const ROUTER_SOLICITATION: u8 = 133;
/// Each attachment has a DUID of its own, and one association under it.
pub(super) const IAID: [u8; 4] = [0, 0, 0, 1];

/// The codes of DHCPv6 options. All that this client knows fit a byte.
pub(crate) mod option {
    pub(crate) const CLIENT_ID: u8 = 1;
    pub(crate) const SERVER_ID: u8 = 2;
    pub(crate) const IA_NA: u8 = 3;
    pub(crate) const IA_ADDRESS: u8 = 5;
    pub(crate) const OPTION_REQUEST: u8 = 6;
    pub(crate) const PREFERENCE: u8 = 7;
    pub(crate) const ELAPSED_TIME: u8 = 8;
    pub(crate) const STATUS: u8 = 13;
    pub(crate) const RAPID_COMMIT: u8 = 14;
    pub(crate) const DNS_SERVERS: u8 = 23;
    pub(crate) const DOMAIN_LIST: u8 = 24;
    pub(crate) const CLIENT_FQDN: u8 = 39;
    pub(crate) const SOL_MAX_RT: u8 = 82;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Request {
    RouterSolicitation,
    Dhcp(Message),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Message {
    pub(crate) kind: Kind,
    /// 24 bits.
    pub(crate) xid: u32,
    /// Since the first message with this `xid`.
    pub(crate) elapsed: Duration,
    /// The DUID of the one server that should answer.
    pub(crate) server: Option<Duid>,
    pub(crate) address: Option<Ipv6Addr>,
}

/// With its number on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Solicit = 1,
    Request = 3,
    Confirm = 4,
    Renew = 5,
    Rebind = 6,
    Release = 8,
    Decline = 9,
}

impl Message {
    fn encode(&self, profile: &ClientProfile) -> Vec<u8> {
        // Timers and lifetimes are the server's to choose.
        let address =
            self.address.map(|address| encode_option(option::IA_ADDRESS, &[&address.octets()[..], &[0; 8]].concat()));
        let hundredths = u16::try_from(self.elapsed.as_millis() / 10).unwrap_or(u16::MAX);
        let [_, a, b, c] = self.xid.to_be_bytes();
        let mut bytes = vec![self.kind as u8, a, b, c];
        bytes.extend(encode_option(option::CLIENT_ID, &profile.client_id));
        bytes.extend(self.server.iter().flat_map(|duid| encode_option(option::SERVER_ID, duid.as_bytes())));
        bytes.extend(encode_option(option::IA_NA, &[&IAID[..], &[0; 8], &address.unwrap_or_default()].concat()));
        bytes.extend(encode_option(option::ELAPSED_TIME, &hundredths.to_be_bytes()));
        // A client that can use only one address must see the offer before a server commits to it.
        if self.kind == Kind::Solicit && self.address.is_none() {
            bytes.extend(encode_option(option::RAPID_COMMIT, &[]));
        }
        if matches!(self.kind, Kind::Solicit | Kind::Request | Kind::Renew | Kind::Rebind) {
            bytes.extend(profile.options.iter().flat_map(|(code, value)| encode_option(*code, value)));
        }
        bytes
    }
}

pub(super) fn encode_option(code: u8, value: &[u8]) -> Vec<u8> {
    [&[0, code][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

impl Request {
    pub(crate) fn message(&self) -> Option<&Message> {
        if let Self::Dhcp(message) = self { Some(message) } else { None }
    }
}

impl client::Request for Request {
    fn name(&self) -> &'static str {
        match self.message().map(|message| message.kind) {
            None => "router-solicitation",
            Some(Kind::Solicit) => "solicit",
            Some(Kind::Request) => "request",
            Some(Kind::Confirm) => "confirm",
            Some(Kind::Renew) => "renew",
            Some(Kind::Rebind) => "rebind",
            Some(Kind::Release) => "release",
            Some(Kind::Decline) => "decline",
        }
    }

    fn is_release(&self) -> bool {
        self.message().is_some_and(|message| message.kind == Kind::Release)
    }

    fn into_decline(self) -> Self {
        match self {
            Self::Dhcp(message) => Self::Dhcp(Message { kind: Kind::Decline, ..message }),
            other => other,
        }
    }

    fn selected_address(&self) -> Option<IpAddr> {
        self.message().filter(|message| message.kind == Kind::Request)?.address.map(Into::into)
    }

    fn frame(&self, Client { profile, sender }: Client<'_>, _next_hop: Option<Mac>) -> io::Result<Vec<u8>> {
        let source = sender.link_local.ok_or(io::ErrorKind::AddrNotAvailable)?;
        let Some(message) = self.message() else {
            // With its MAC, so that a router can answer this client alone, and at once.
            let body = [&[0, 0, 0, 0, 1, 1][..], &sender.mac].concat();
            return Ok(neighbour_discovery(sender.mac, source, ALL_ROUTERS, ROUTER_SOLICITATION, &body));
        };
        let builder = PacketBuilder::ethernet2(sender.mac, multicast_mac(ALL_SERVERS_AND_RELAYS))
            .ipv6(source.octets(), ALL_SERVERS_AND_RELAYS.octets(), 1)
            .udp(CLIENT_PORT, SERVER_PORT);
        let mut frame = Vec::new();
        builder.write_to_vec(&mut frame, &message.encode(profile)).map_err(io::Error::other)?;
        Ok(frame)
    }

    fn is_acknowledged(&self) -> bool {
        true
    }

    fn is_acknowledged_by(&self, frame: Frame<'_>, client: Client<'_>) -> bool {
        let reply = Reply::from_frame(frame, &client.profile.client_id);
        reply.zip(self.message()).is_some_and(|(reply, message)| reply.xid == message.xid)
    }
}

#[cfg(test)]
mod tests {
    use dhcproto::{Decodable, v6};

    use super::*;

    /// dhcproto reads well-formed messages correctly, so it serves as a second opinion.
    #[test]
    fn each_message_carries_the_options_that_the_rfc_asks_for() {
        let options = [(option::OPTION_REQUEST, vec![0, option::SOL_MAX_RT])].into();
        let profile = ClientProfile { client_id: b"\0\x04client".to_vec(), options, outlives_sandbox: false };
        let (server, address) = (Duid::new(b"\0\x04server"), Some(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 9)));
        let cases: [(_, _, _, _, &[u16]); 8] = [
            (Kind::Solicit, v6::MessageType::Solicit, None, None, &[1, 3, 6, 8, 14]),
            (Kind::Solicit, v6::MessageType::Solicit, None, address, &[1, 3, 6, 8]),
            (Kind::Request, v6::MessageType::Request, server, address, &[1, 2, 3, 6, 8]),
            (Kind::Confirm, v6::MessageType::Confirm, None, address, &[1, 3, 8]),
            (Kind::Renew, v6::MessageType::Renew, server, address, &[1, 2, 3, 6, 8]),
            (Kind::Rebind, v6::MessageType::Rebind, None, address, &[1, 3, 6, 8]),
            (Kind::Release, v6::MessageType::Release, server, address, &[1, 2, 3, 8]),
            (Kind::Decline, v6::MessageType::Decline, server, address, &[1, 2, 3, 8]),
        ];
        for (kind, expected, server, address, codes) in cases {
            let bytes =
                Message { kind, xid: 0x01_0203, elapsed: Duration::from_secs(999), server, address }.encode(&profile);
            let read = v6::Message::from_bytes(&bytes).unwrap();
            let found: Vec<u16> = read.opts().iter().map(|option| v6::OptionCode::from(option).into()).collect();
            assert_eq!((read.msg_type(), read.xid(), &found[..]), (expected, [1, 2, 3], codes));
            assert_eq!(read.opts().get(v6::OptionCode::ElapsedTime), Some(&v6::DhcpOption::ElapsedTime(u16::MAX)));
        }
    }
}
