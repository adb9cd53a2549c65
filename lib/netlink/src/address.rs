//! The addresses of links.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress};
use netlink_packet_route::address::{AddressHeaderFlags, AddressMessage, AddressScope};
use nix::errno::Errno;
use nix::libc::{IFA_ADDRESS, IFA_F_DADFAILED, IFA_F_SECONDARY, IFA_F_TENTATIVE, IFA_LOCAL, RT_SCOPE_UNIVERSE};
use rtnetlink::AddressMessageBuilder;

use crate::error::ignore_errors;
use crate::route::FAMILIES;
use crate::{Link, Netlink, Result, attribute};

const ADDRESSES_IN_ONE_DATAGRAM: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The index of the link that has it.
    pub link: u32,
    /// The address with its prefix length, host bits kept.
    pub net: IpNet,
    /// Neither link-local nor host-local.
    pub global: bool,
    /// In IPv4, not the link's first in its subnet. In IPv6, a temporary address.
    pub secondary: bool,
    /// Duplicate address detection has not finished.
    pub tentative: bool,
    /// Duplicate address detection found another holder.
    pub duplicate: bool,
}

impl Netlink {
    /// The addresses of one link, IPv4 first.
    pub fn addresses(&self, link: &Link) -> Result<Vec<Address>> {
        let operation = format!("listing the addresses of link {:?}", link.name);
        let mut addresses = self.list_addresses(&operation, link.index)?;
        // The kernel flags an interruption only in the dump of all links, so a long answer is asked for that way.
        if addresses.len() > ADDRESSES_IN_ONE_DATAGRAM {
            addresses = self.list_addresses(&operation, 0)?;
        }
        addresses.retain(|address| address.link == link.index);
        Ok(addresses)
    }

    pub fn all_addresses(&self) -> Result<Vec<Address>> {
        self.list_addresses("listing addresses", 0)
    }

    /// Fails with `EEXIST` if the link has it.
    pub fn add_address(&self, link: &Link, net: IpNet) -> Result<()> {
        let operation = format!("adding address {net} to link {:?}", link.name);
        self.change(&operation, &NewAddress(message(link, net)), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Adds a single address of link scope, which is usable at once. Fails with `EEXIST` if the link has it.
    pub fn add_link_local_address(&self, link: &Link, address: IpAddr) -> Result<()> {
        let mut request = message(link, address.into());
        request.header.scope = AddressScope::Link;
        request.header.flags.set(AddressHeaderFlags::Nodad, address.is_ipv6());
        let operation = format!("adding address {address} to link {:?}", link.name);
        self.change(&operation, &NewAddress(request), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Succeeds if the address or the link is already gone.
    pub fn delete_address(&self, link: &Link, net: IpNet) -> Result<()> {
        let operation = format!("removing address {net} from link {:?}", link.name);
        let deleted = self.change(&operation, &DelAddress(message(link, net)), 0);
        ignore_errors(deleted, &[Errno::EADDRNOTAVAIL, Errno::ENODEV, Errno::ENXIO])
    }

    fn list_addresses(&self, operation: &str, index: u32) -> Result<Vec<Address>> {
        let mut addresses = Vec::new();
        for family in FAMILIES {
            let mut request = AddressMessage::default();
            request.header.family = family;
            request.header.index = index;
            for payload in self.dump(operation, &GetAddress(request))? {
                // A kernel without IPv6 answers that family's request with the others' addresses.
                if payload.first() == Some(&family.into()) {
                    addresses.extend(Address::parse(&payload));
                }
            }
        }
        Ok(addresses)
    }
}

impl Address {
    /// Reads a `struct ifaddrmsg` and its attributes.
    fn parse(payload: &[u8]) -> Option<Self> {
        let (&[_, prefix_len, flags, scope, index @ ..], attributes) = payload.split_first_chunk::<8>()?;
        // On a point-to-point link `IFA_ADDRESS` is the peer's, so `IFA_LOCAL` wins where there is one.
        let ip = attribute::find(attributes, &[IFA_LOCAL]).or_else(|| attribute::find(attributes, &[IFA_ADDRESS]))?;
        Some(Self {
            link: u32::from_ne_bytes(index),
            net: IpNet::new(attribute::ip(ip)?, prefix_len).ok()?,
            global: scope == RT_SCOPE_UNIVERSE,
            secondary: u32::from(flags) & IFA_F_SECONDARY != 0,
            tentative: u32::from(flags) & IFA_F_TENTATIVE != 0,
            duplicate: u32::from(flags) & IFA_F_DADFAILED != 0,
        })
    }
}

fn message(link: &Link, net: IpNet) -> AddressMessage {
    match net {
        IpNet::V4(net) => {
            AddressMessageBuilder::<Ipv4Addr>::new().index(link.index).address(net.addr(), net.prefix_len()).build()
        }
        IpNet::V6(net) => {
            AddressMessageBuilder::<Ipv6Addr>::new().index(link.index).address(net.addr(), net.prefix_len()).build()
        }
    }
}
