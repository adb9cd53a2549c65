//! What packet sockets need and the standard library has no safe way to do.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use nix::libc;
use socket2::{SockAddr, SockAddrStorage, Socket};

use crate::frame::Mac;

/// Has a packet socket hear every frame of the link with this `index`, and send there.
pub fn bind_to_link(socket: &Socket, index: u32) -> io::Result<()> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address type, and all zeroes are a valid value of it.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = index.cast_signed();
    // SAFETY: the family and the length are those of the `sockaddr_ll` just written.
    socket.bind(&unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) })
}

/// Has the link accept frames to the multicast address `group` while the packet socket is open.
pub(crate) fn join_group(socket: &Socket, index: u32, group: Mac) -> io::Result<()> {
    let [a, b, c, d, e, f] = group;
    let request = libc::packet_mreq {
        mr_ifindex: index.cast_signed(),
        mr_type: libc::PACKET_MR_MULTICAST as u16,
        mr_alen: 6,
        mr_address: [a, b, c, d, e, f, 0, 0],
    };
    let (value, length) = ((&raw const request).cast(), size_of_val(&request) as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel reads `length` bytes, which is the size of `request`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, value, length) };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}
