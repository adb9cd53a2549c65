//! Connection tracking, following `linux/netfilter/nfnetlink_conntrack.h`.

use netlink_packet_core::NLA_F_NESTED;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;
use nix::libc::{AF_INET, AF_INET6, IPPROTO_UDP};

use crate::Result;
use crate::attribute::{array, encode, find};
use crate::error::ignore_errors;
use crate::socket::Socket;

const IPCTNL_MSG_CT_GET: u16 = 0x101;
const IPCTNL_MSG_CT_DELETE: u16 = 0x102;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_DST_PORT: u16 = 3;

/// Forgets the UDP flows of one family that were sent to any of `ports`, in the calling thread's namespace.
///
/// NAT rules see only a flow's first packet, and a UDP flow lasts for as long as its sender keeps sending.
pub fn delete_udp_flows(ipv6: bool, ports: &[u16]) -> Result<()> {
    let operation = "forgetting tracked UDP flows";
    let socket = Socket::open(NETLINK_NETFILTER)?;
    let header = [if ipv6 { AF_INET6 } else { AF_INET } as u8, 0, 0, 0];
    for flow in socket.dump(operation, IPCTNL_MSG_CT_GET, &header)? {
        let attributes = flow.get(header.len()..).unwrap_or_default();
        let Some(tuple) = find(attributes, &[CTA_TUPLE_ORIG]) else { continue };
        let udp = find(tuple, &[CTA_TUPLE_PROTO, CTA_PROTO_NUM]) == Some(&[IPPROTO_UDP as u8]);
        let port = find(tuple, &[CTA_TUPLE_PROTO, CTA_PROTO_DST_PORT]).and_then(|port| array(port, 0));
        if udp && port.is_some_and(|port| ports.contains(&u16::from_be_bytes(port))) {
            let zone = find(attributes, &[CTA_ZONE]).map(|zone| encode(CTA_ZONE, zone)).unwrap_or_default();
            let request = [header.to_vec(), encode(CTA_TUPLE_ORIG | NLA_F_NESTED, tuple), zone].concat();
            ignore_errors(socket.request(operation, IPCTNL_MSG_CT_DELETE, 0, &request).map(drop), &[Errno::ENOENT])?;
        }
    }
    Ok(())
}
