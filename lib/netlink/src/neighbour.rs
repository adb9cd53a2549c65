//! Permanent entries in the ARP and IPv6 neighbour tables.
//!
//! They outlast a loss of carrier. The kernel drops a link's entries when it is set down or a link-layer address of it
//! is set, which includes [`Netlink::notify_neighbours`].

use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use nix::errno::Errno;
use nix::libc::{NDA_DST, NDA_LLADDR, NUD_NOARP, NUD_PERMANENT, RTM_DELNEIGH, RTM_GETNEIGH, RTM_NEWNEIGH};

use crate::error::ignore_errors;
use crate::route::family;
use crate::{Link, Mac, Netlink, Result, attribute};

const HEADER_LEN: usize = 12;

/// An entry of a link's ARP or IPv6 neighbour table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub address: IpAddr,
    pub mac: Mac,
    pub permanent: bool,
    /// Whether the neighbour itself gave the MAC address.
    pub resolved: bool,
}

impl Netlink {
    /// Adds a permanent entry, in place of any that the link has for the address.
    pub fn set_neighbour(&self, link: &Link, address: IpAddr, mac: &Mac) -> Result<()> {
        let operation = format!("setting neighbour {address} of link {:?} to {mac}", link.name);
        let request = [
            header(address, link.index, NUD_PERMANENT),
            destination(address),
            attribute::encode(NDA_LLADDR, mac.as_bytes()),
        ];
        self.socket().request(&operation, RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &request.concat()).map(drop)
    }

    /// Succeeds if the entry or the link is already gone.
    pub fn delete_neighbour(&self, link: &Link, address: IpAddr) -> Result<()> {
        let operation = format!("deleting neighbour {address} of link {:?}", link.name);
        let request = [header(address, link.index, 0), destination(address)].concat();
        let deleted = self.socket().request(&operation, RTM_DELNEIGH, 0, &request).map(drop);
        ignore_errors(deleted, &[Errno::ENOENT, Errno::ENODEV])
    }

    /// The MAC address in the link's permanent entry for `address`, if it has one.
    pub fn permanent_neighbour(&self, link: &Link, address: IpAddr) -> Result<Option<Mac>> {
        // Kernels before 5.0 cannot be asked for one entry.
        Ok(self
            .neighbours(link)?
            .into_iter()
            .find(|each| each.permanent && each.address == address)
            .map(|each| each.mac))
    }

    /// The link's entries that have a MAC address, in both families.
    pub fn neighbours(&self, link: &Link) -> Result<Vec<Neighbour>> {
        let answers = self.socket().dump("listing neighbours", RTM_GETNEIGH, &[0; HEADER_LEN])?;
        let entry = |payload: &Vec<u8>| {
            let (&[_, _, _, _, index @ .., state_0, state_1, _, _], attributes) =
                payload.split_first_chunk::<HEADER_LEN>()?;
            let state = (u32::from_ne_bytes(index) == link.index).then(|| u16::from_ne_bytes([state_0, state_1]))?;
            Some(Neighbour {
                address: attribute::find(attributes, &[NDA_DST]).and_then(attribute::ip)?,
                mac: attribute::find(attributes, &[NDA_LLADDR])?.to_vec().into(),
                permanent: state == NUD_PERMANENT,
                resolved: state & (NUD_PERMANENT | NUD_NOARP) == 0,
            })
        };
        Ok(answers.iter().filter_map(entry).collect())
    }
}

/// A `struct ndmsg`.
fn header(address: IpAddr, link: u32, state: u16) -> Vec<u8> {
    [&[family(address).into(), 0, 0, 0][..], &link.to_ne_bytes(), &state.to_ne_bytes(), &[0, 0]].concat()
}

fn destination(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(ip) => attribute::encode(NDA_DST, &ip.octets()),
        IpAddr::V6(ip) => attribute::encode(NDA_DST, &ip.octets()),
    }
}
