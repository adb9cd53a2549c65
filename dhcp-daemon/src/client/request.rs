//! The messages that a client sends (RFC 2131, table 5).

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dhcproto::Encodable;
use dhcproto::error::EncodeError;
use dhcproto::v4::{DhcpOption, Flags, MIN_PACKET_SIZE, Message, MessageType, OptionCode, UnknownOption};

use super::Mac;

const NO_ADDRESS: Ipv4Addr = Ipv4Addr::UNSPECIFIED;

/// How one attachment presents itself to servers, for the whole life of its lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ClientProfile {
    /// Option 61, with its type byte if it has one.
    pub(crate) client_id: Vec<u8>,
    /// The other options to send, by code.
    pub(crate) options: BTreeMap<u8, Vec<u8>>,
    /// The id is meant to pass to the pod's next sandbox, and the lease with it, so no RELEASE is sent.
    pub(crate) outlives_sandbox: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Discover {
        wanted: Option<Ipv4Addr>,
    },
    /// The REQUEST that takes up an offer.
    Select {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    /// The REQUEST of INIT-REBOOT: is this address still ours?
    Reboot {
        address: Ipv4Addr,
    },
    Renew {
        address: Ipv4Addr,
        server: Ipv4Addr,
        via: Ipv4Addr,
    },
    Rebind {
        address: Ipv4Addr,
    },
    /// The server granted an address that is in use.
    Decline {
        address: Ipv4Addr,
        server: Ipv4Addr,
    },
    /// Without `via` the address was never confirmed, and must not be used to ask for a neighbour.
    Release {
        address: Ipv4Addr,
        server: Ipv4Addr,
        via: Option<Ipv4Addr>,
    },
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Discover { .. } => "discover",
            Self::Select { .. } => "select",
            Self::Reboot { .. } => "reboot",
            Self::Renew { .. } => "renew",
            Self::Rebind { .. } => "rebind",
            Self::Decline { .. } => "decline",
            Self::Release { .. } => "release",
        }
    }

    /// The IP source address, which is also `ciaddr`.
    pub(crate) fn source(self) -> Ipv4Addr {
        match self {
            Self::Renew { address, .. } | Self::Rebind { address } | Self::Release { address, .. } => address,
            Self::Discover { .. } | Self::Select { .. } | Self::Reboot { .. } | Self::Decline { .. } => NO_ADDRESS,
        }
    }

    pub(crate) fn destination(self) -> Ipv4Addr {
        match self {
            Self::Renew { server, .. } | Self::Release { server, .. } => server,
            _ => Ipv4Addr::BROADCAST,
        }
    }

    /// The neighbour to hand the frame to; `None` is a broadcast.
    pub(crate) fn next_hop(self) -> Option<Ipv4Addr> {
        match self {
            Self::Renew { via, .. } => Some(via),
            Self::Release { via, .. } => via,
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    pub(crate) xid: u32,
    /// Seconds since the client began trying. Standby servers and relays wait for it to grow.
    pub(crate) secs: u16,
}

impl Request {
    pub(crate) fn is_release(&self) -> bool {
        matches!(self.kind, Kind::Release { .. })
    }

    /// The DECLINE to send in place of this RELEASE.
    pub(crate) fn into_decline(self) -> Self {
        let Kind::Release { address, server, .. } = self.kind else { return self };
        Self { kind: Kind::Decline { address, server }, ..self }
    }

    /// The UDP payload. `broadcast` asks for broadcast replies while the client has no address.
    pub(crate) fn encode(&self, profile: &ClientProfile, mac: Mac, broadcast: bool) -> Result<Vec<u8>, EncodeError> {
        let source = self.kind.source();
        let mut message = Message::new_with_id(self.xid, source, NO_ADDRESS, NO_ADDRESS, NO_ADDRESS, &mac);
        message.set_secs(self.secs);
        let expects_reply = !matches!(self.kind, Kind::Decline { .. } | Kind::Release { .. });
        if broadcast && expects_reply && source == NO_ADDRESS {
            message.set_flags(Flags::default().set_broadcast());
        }
        let options = message.opts_mut();
        if expects_reply {
            options.insert(DhcpOption::MaxMessageSize(1500));
            for (&code, value) in profile.options.iter().filter(|&(&code, _)| self.may_carry(code)) {
                options.insert(DhcpOption::Unknown(UnknownOption::new(code.into(), value.clone())));
            }
        }
        let (message_type, wanted, server) = match self.kind {
            Kind::Discover { wanted } => (MessageType::Discover, wanted, None),
            Kind::Select { address, server } => (MessageType::Request, Some(address), Some(server)),
            Kind::Reboot { address } => (MessageType::Request, Some(address), None),
            Kind::Renew { .. } | Kind::Rebind { .. } => (MessageType::Request, None, None),
            Kind::Decline { address, server } => (MessageType::Decline, Some(address), Some(server)),
            Kind::Release { server, .. } => (MessageType::Release, None, Some(server)),
        };
        let own = [
            Some(DhcpOption::MessageType(message_type)),
            Some(DhcpOption::ClientIdentifier(profile.client_id.clone())),
            wanted.map(DhcpOption::RequestedIpAddress),
            server.map(DhcpOption::ServerIdentifier),
        ];
        for option in own.into_iter().flatten() {
            options.insert(option);
        }
        let mut bytes = message.to_vec()?;
        // BOOTP relays may drop anything shorter (RFC 1542, section 2.1).
        bytes.resize(bytes.len().max(MIN_PACKET_SIZE), 0);
        Ok(bytes)
    }

    /// Servers tell a client's state from options 50 and 54, so a configuration must not add them at will.
    fn may_carry(&self, code: u8) -> bool {
        match OptionCode::from(code) {
            OptionCode::Pad | OptionCode::End | OptionCode::ServerIdentifier => false,
            OptionCode::RequestedIpAddress => matches!(self.kind, Kind::Discover { .. }),
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use dhcproto::v4::borrowed;

    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 9);
    const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    #[test]
    fn each_message_carries_what_table_5_of_the_rfc_allows() {
        let provided = [(82, b"relay"), (12, b"web-0"), (54, b"bogus"), (55, b"\x03\x01\x06\x0f\x77"), (255, b"bogus")];
        let options = provided.into_iter().map(|(code, value)| (code, value.to_vec())).collect();
        let profile = ClientProfile { client_id: b"\0id".to_vec(), options, outlives_sandbox: false };
        let (address, server) = (ADDRESS, SERVER);
        let cases: [(Kind, u8, &[u8], Ipv4Addr, Ipv4Addr); 7] = [
            (Kind::Discover { wanted: None }, 1, &[12, 53, 55, 57, 61, 82], NO_ADDRESS, Ipv4Addr::BROADCAST),
            (Kind::Select { address, server }, 3, &[12, 50, 53, 54, 55, 57, 61, 82], NO_ADDRESS, Ipv4Addr::BROADCAST),
            (Kind::Reboot { address }, 3, &[12, 50, 53, 55, 57, 61, 82], NO_ADDRESS, Ipv4Addr::BROADCAST),
            (Kind::Renew { address, server, via: server }, 3, &[12, 53, 55, 57, 61, 82], ADDRESS, SERVER),
            (Kind::Rebind { address }, 3, &[12, 53, 55, 57, 61, 82], ADDRESS, Ipv4Addr::BROADCAST),
            (Kind::Decline { address, server }, 4, &[50, 53, 54, 61], NO_ADDRESS, Ipv4Addr::BROADCAST),
            (Kind::Release { address, server, via: None }, 7, &[53, 54, 61], ADDRESS, SERVER),
        ];
        for (kind, message_type, codes, ciaddr, destination) in cases {
            let bytes = Request { kind, xid: 7, secs: 2 }.encode(&profile, [2, 0, 0, 0, 0, 1], true).unwrap();
            let message = borrowed::Message::new(&bytes).unwrap();
            let options: Vec<_> = message.opts().map(|o| (u8::from(o.code()), o.data().to_vec())).collect();
            assert_eq!(options.iter().map(|(code, _)| *code).collect::<Vec<_>>(), codes, "{kind:?}");
            assert!(options.contains(&(53, vec![message_type])) && options.contains(&(61, b"\0id".to_vec())));
            assert_eq!((message.ciaddr(), kind.destination()), (ciaddr, destination), "{kind:?}");
            assert_eq!(message.flags().broadcast(), ciaddr == NO_ADDRESS && message_type != 4, "{kind:?}");
            assert_eq!((bytes.len(), message.xid(), message.secs()), (300, 7, 2));
        }
    }
}
