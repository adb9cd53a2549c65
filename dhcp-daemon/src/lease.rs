//! What is kept of a lease, whichever protocol gave it. An address from SLAAC is a lease too: a router's
//! advertisements grant it, extend it and let it run out.
//!
//! Every moment is a `Duration` on one monotonic clock that the caller reads.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;

/// The network settings that came with a lease. They are applied once, by the plugin that asked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct IpSettings {
    pub(crate) address: IpNet,
    /// The address is from SLAAC, and no server knows of it.
    pub(crate) autoconfigured: bool,
    pub(crate) gateway: Option<IpAddr>,
    /// Destination and router. An unspecified router means that the destination is on the link.
    pub(crate) routes: Vec<(IpNet, IpAddr)>,
    pub(crate) nameservers: Vec<IpAddr>,
    pub(crate) domain: Option<String>,
    pub(crate) search: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lease {
    pub(crate) server: Server,
    pub(crate) renew_at: Duration,
    /// For SLAAC, when the address is deprecated.
    pub(crate) rebind_at: Duration,
    pub(crate) expires_at: Duration,
}

impl Lease {
    pub(crate) fn seconds_left(&self, now: Duration) -> u128 {
        self.expires_at.saturating_sub(now).as_millis().div_ceil(1000)
    }
}

/// Who last granted a lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Server {
    /// `via` is the neighbour through which it is reached.
    Dhcpv4 {
        address: Ipv4Addr,
        via: Ipv4Addr,
    },
    Dhcpv6(Dhcpv6Server),
    Router(Ipv6Addr),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Dhcpv6Server {
    pub(crate) duid: Duid,
    /// Where its messages come from, which may be a relay. It is only for people.
    pub(crate) address: Ipv6Addr,
}

/// A DHCPv6 server's identifier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Duid {
    bytes: [u8; Self::MAX_LENGTH],
    length: u8,
}

impl Duid {
    /// A type, and up to 128 bytes.
    const MAX_LENGTH: usize = 130;

    /// `None` unless it has a DUID's length.
    pub(crate) fn new(duid: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::MAX_LENGTH];
        bytes.get_mut(..duid.len())?.copy_from_slice(duid);
        (duid.len() > 2).then_some(Self { bytes, length: duid.len() as u8 })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

impl fmt::Debug for Duid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dhcpv4 { address, .. } => address.fmt(f),
            Self::Dhcpv6(Dhcpv6Server { address, .. }) | Self::Router(address) => address.fmt(f),
        }
    }
}

/// Whether the client may use its address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseState {
    Held(Lease),
    /// Found in use, on terms that only the server knows. It stays until a server says no.
    Adopted,
    Lost,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LossReason {
    Expired,
    Refused,
}

/// A grant of an address that the client is not using.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) address: IpNet,
    pub(crate) lease: Lease,
    /// Only in the first acquisition.
    pub(crate) ip_settings: Option<IpSettings>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seconds_left_are_rounded_up_and_stop_at_zero() {
        let (end, server) = (Duration::from_secs(10), Server::Router(Ipv6Addr::LOCALHOST));
        let lease = Lease { server, renew_at: end / 2, rebind_at: end / 2, expires_at: end };
        assert_eq!([0, 9_999, 10_000, 99_000].map(|now| lease.seconds_left(Duration::from_millis(now))), [10, 1, 0, 0]);
    }

    #[test]
    fn a_duid_is_a_type_and_1_to_128_bytes() {
        for (length, is_valid) in [(2, false), (3, true), (130, true), (131, false)] {
            let bytes = Vec::from_iter(0..length);
            assert_eq!(Duid::new(&bytes).as_ref().map(Duid::as_bytes), is_valid.then_some(&bytes[..]), "{length}");
        }
        assert_eq!(format!("{:?}", Duid::new(&[0, 4, 0xab]).unwrap()), "0004ab");
    }

    #[test]
    fn a_server_prints_as_its_own_address_and_not_its_relays() {
        let server = Server::Dhcpv4 { address: [198, 51, 100, 2].into(), via: [192, 0, 2, 1].into() };
        assert_eq!(server.to_string(), "198.51.100.2");
    }
}
