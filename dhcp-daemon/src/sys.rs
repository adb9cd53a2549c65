//! What the standard library has no safe way to do.

#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::time::{ClockId, clock_gettime};
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::client::frame::Checksum;

/// The time since boot. Every process on the node reads the same value, it counts a suspension, and setting the
/// date does not move it.
pub(crate) fn now() -> Duration {
    // This clock has existed since Linux 2.6.39, and reading it has no other way to fail.
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from)
}

/// Has a packet socket tell [`receive_frame`] the state of each frame's checksum.
pub(crate) fn report_checksums(socket: &Socket) -> io::Result<()> {
    let (on, length): (libc::c_int, _) = (1, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel reads `length` bytes, which is the size of `on`.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_AUXDATA, (&raw const on).cast(), length)
    };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}

/// Reads one frame from a packet socket.
pub(crate) fn receive_frame<'a>(socket: &Socket, buffer: &'a mut [u8]) -> io::Result<(&'a [u8], Checksum)> {
    let (mut parts, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::tpacket_auxdata));
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
    // The only control message is a `tpacket_auxdata`, which begins with the status.
    let status = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Unknown(auxdata) => auxdata.data_bytes.first_chunk().copied().map(u32::from_ne_bytes),
        _ => None,
    });
    let offloaded = status.unwrap_or(0) & (libc::TP_STATUS_CSUMNOTREADY | libc::TP_STATUS_CSUM_VALID) != 0;
    let length = message.bytes;
    Ok((&buffer[..length], if offloaded { Checksum::Offloaded } else { Checksum::Unverified }))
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
