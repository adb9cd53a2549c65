//! The kernel's notifications of links that appear, change and go.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;
use nix::libc::{AF_UNSPEC, NETLINK_LISTEN_ALL_NSID, RTM_DELLINK, RTNLGRP_LINK, SOL_NETLINK};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use crate::{Error, Link, Result};

const OPERATION: &str = "watching links";
/// A longer message, which takes hundreds of alternative names, counts as lost.
const MAX_DATAGRAM_LEN: usize = 32 * 1024;
/// So that a stream of changes cannot keep the caller from acting on them.
const MAX_BATCH: usize = 1024;

/// Hears of the links of the calling thread's namespace, and of every namespace that has an ID there.
#[derive(Debug)]
pub struct LinkMonitor(netlink_sys::Socket);

/// A notification. `nsid` is the ID that the link's namespace has in the monitor's own.
#[derive(Debug)]
pub enum LinkEvent {
    Changed {
        nsid: Option<i32>,
        link: Link,
    },
    /// Deleted, or moved to another namespace.
    Removed {
        nsid: Option<i32>,
        link: Link,
    },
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
        let (mut events, mut datagram) = (Vec::new(), vec![0; MAX_DATAGRAM_LEN]);
        for _ in 0..MAX_BATCH {
            match self.receive(&mut datagram) {
                Ok((length, nsid)) => events.extend(parse(&datagram[..length], nsid)),
                Err(Errno::ENOBUFS) => events.push(LinkEvent::Overflow),
                Err(Errno::EAGAIN) => break,
                Err(errno) => return Err(Error::io(OPERATION, &errno.into())),
            }
        }
        Ok(events)
    }

    /// The length of the next datagram, and the ID of the namespace that it is from.
    fn receive(&self, datagram: &mut [u8]) -> nix::Result<(usize, Option<i32>)> {
        let (mut buffers, mut control) = ([IoSliceMut::new(datagram)], nix::cmsg_space!(i32));
        let message = recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::MSG_DONTWAIT)?;
        let nsid = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::Unknown(other)
                if (other.cmsg_header.cmsg_level, other.cmsg_header.cmsg_type)
                    == (SOL_NETLINK, NETLINK_LISTEN_ALL_NSID) =>
            {
                other.data_bytes.try_into().ok().map(i32::from_ne_bytes)
            }
            _ => None,
        });
        Ok((message.bytes, nsid))
    }
}

/// `None` for what a bridge says of its ports, in which "deleted" means only that the port has left it.
fn parse(datagram: &[u8], nsid: Option<i32>) -> Option<LinkEvent> {
    let Ok(message) = NetlinkBuffer::new_checked(datagram) else { return Some(LinkEvent::Overflow) };
    if i32::from(*message.payload().first()?) != AF_UNSPEC {
        return None;
    }
    Some(match Link::parse(OPERATION, message.payload()) {
        Ok(link) if message.message_type() == RTM_DELLINK => LinkEvent::Removed { nsid, link },
        Ok(link) => LinkEvent::Changed { nsid, link },
        Err(_) => LinkEvent::Overflow,
    })
}
