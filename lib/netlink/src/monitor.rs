//! The kernel's notifications of links that appear, change and go.

use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;
use nix::libc::{AF_UNSPEC, ENOBUFS, MSG_DONTWAIT, RTM_DELLINK, RTNLGRP_LINK};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{Error, Link, Result};

const OPERATION: &str = "watching links";
/// A longer message, which takes hundreds of alternative names, counts as lost.
const MAX_DATAGRAM_LEN: usize = 32 * 1024;
/// So that a stream of changes cannot keep the caller from acting on them.
const MAX_BATCH: usize = 1024;

/// Hears of the links of the calling thread's namespace, and of every namespace that has an ID there.
#[derive(Debug)]
pub struct LinkMonitor(netlink_sys::Socket);

/// A notification. It does not say which namespace it is from.
#[derive(Debug)]
pub enum LinkEvent {
    Changed(Link),
    /// Deleted, or moved to another namespace.
    Removed(Link),
    /// Some notifications were lost, so anything may have happened.
    Overflow,
}

impl LinkMonitor {
    pub fn open() -> Result<Self> {
        let open = || {
            let mut socket = netlink_sys::Socket::new(NETLINK_ROUTE)?;
            socket.bind_auto()?;
            socket.add_membership(RTNLGRP_LINK)?;
            socket.set_listen_all_namespaces(true)?;
            // The kernel cuts this down to its limit.
            socket.set_rx_buf_sz(4 << 20)?;
            Ok(Self(socket))
        };
        open().map_err(|error| Error::io(OPERATION, &error))
    }

    /// The notifications that have come, after waiting up to `timeout` for the first.
    pub fn wait(&self, timeout: Duration) -> Result<Vec<LinkEvent>> {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(Error::io(OPERATION, &errno.into())),
        }
        let (mut events, mut datagram) = (Vec::new(), Vec::with_capacity(MAX_DATAGRAM_LEN));
        for _ in 0..MAX_BATCH {
            datagram.clear();
            match self.0.recv(&mut datagram, MSG_DONTWAIT) {
                Ok(_) => events.extend(parse(&datagram)),
                Err(error) if error.raw_os_error() == Some(ENOBUFS) => events.push(LinkEvent::Overflow),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(Error::io(OPERATION, &error)),
            }
        }
        Ok(events)
    }
}

/// `None` for what a bridge says of its ports, in which "deleted" means only that the port has left it.
fn parse(datagram: &[u8]) -> Option<LinkEvent> {
    let Ok(message) = NetlinkBuffer::new_checked(datagram) else { return Some(LinkEvent::Overflow) };
    if i32::from(*message.payload().first()?) != AF_UNSPEC {
        return None;
    }
    Some(match Link::parse(OPERATION, message.payload()) {
        Ok(link) if message.message_type() == RTM_DELLINK => LinkEvent::Removed(link),
        Ok(link) => LinkEvent::Changed(link),
        Err(_) => LinkEvent::Overflow,
    })
}
