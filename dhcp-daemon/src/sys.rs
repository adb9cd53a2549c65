//! What the standard library has no safe way to do.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::libc;
use nix::time::{ClockId, clock_gettime};
use socket2::{SockAddr, SockAddrStorage, Socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The time since boot. Every process on the node reads the same value, it counts a suspension, and setting the
/// date does not move it.
pub(crate) fn now() -> Duration {
    // This clock has existed since Linux 2.6.39, and reading it has no other way to fail.
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}

/// The address that binds a packet socket to every frame of one link.
pub(crate) fn link_address(index: u32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address type, and all zeroes are a valid value of it.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = index.cast_signed();
    // SAFETY: the family and the length are those of the `sockaddr_ll` just written.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) }
}

/// Has the runtime watch `socket` for input.
pub(crate) fn watch(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, which stays open and the same until the `AsyncFd` gives it up.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

/// The first descriptor of socket activation. Call it once, before anything else is opened.
pub(crate) fn inherited_descriptor() -> io::Result<OwnedFd> {
    const FIRST: RawFd = 3;
    // SAFETY: this only sets a flag, and fails cleanly if the descriptor is not open.
    if unsafe { libc::fcntl(FIRST, libc::F_SETFD, libc::FD_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and was inherited, so nothing else in this process owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(FIRST) })
}
