//! The ID by which the host's network namespace knows another, as `ip netns list-id` shows it.
//!
//! It is a weak reference. It does not keep the namespace alive, it cannot be changed, and the kernel stops answering
//! for it when the last holder of any kind lets go. Asking needs no privilege, and assigning needs `CAP_NET_ADMIN`.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use netlink_packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc::MSG_DONTWAIT;
use serde::{Deserialize, Serialize};

/// The kernel gives out the lowest free ID, and so reuses one at once. Ours are from here up.
const FIRST_OWN_ID: i32 = 1 << 30;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Nsid {
    pub(super) id: i32,
    pub(super) host: HostNamespace,
}

/// The namespace in which an ID has its meaning.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum HostNamespace {
    Cookie(u64),
    /// For kernels that tell no cookie.
    Inode(u64),
}

impl Nsid {
    /// The namespace's ID. It gets one if it has none.
    pub(super) fn assign(namespace: &File, cookie: impl FnOnce() -> Option<u64>) -> Option<Self> {
        let (socket, host) = connect()?;
        let id = id_of(&socket, namespace).or_else(|| {
            let request = message([descriptor(namespace), NsidAttribute::Id(unused_id(cookie()))]);
            // If somebody else has just assigned one, this fails and theirs serves.
            let _ = send_request(&socket, RouteNetlinkMessage::NewNsId(request), NLM_F_ACK);
            id_of(&socket, namespace)
        })?;
        Some(Self { id, host })
    }

    /// Whether any namespace has this ID. `None` on another network than the writer's, or on a kernel before 5.0.
    pub(super) fn is_in_use(&self) -> Option<bool> {
        match send_request(&self.socket()?, RouteNetlinkMessage::GetNsId(message([NsidAttribute::Id(self.id)])), 0) {
            Ok(_) => Some(true),
            Err(error) => (error.kind() == ErrorKind::NotFound).then_some(false),
        }
    }

    /// Whether the namespace at `path` has this ID, and not the inode number `inode`.
    pub(super) fn belongs_to_other_than(&self, path: &Path, inode: u64) -> bool {
        let is_other = |namespace: &File| namespace.metadata().is_ok_and(|found| found.ino() != inode);
        let id = || id_of(&self.socket()?, &File::open(path).ok().filter(is_other)?);
        id() == Some(self.id)
    }

    fn socket(&self) -> Option<Socket> {
        connect().filter(|(_, host)| *host == self.host).map(|(socket, _)| socket)
    }
}

/// Follows the namespace's cookie, which does not repeat and is close to those of other recent namespaces. The kernel
/// walks its tree of IDs for each message about a pod's link, and scattered IDs make that tree several times as large.
fn unused_id(cookie: Option<u64>) -> i32 {
    let number = cookie.unwrap_or_else(|| RandomState::new().hash_one(()));
    FIRST_OWN_ID | (number as i32 & (FIRST_OWN_ID - 1))
}

fn connect() -> Option<(Socket, HostNamespace)> {
    let socket = Socket::new(NETLINK_ROUTE).ok()?;
    let host = match super::socket_cookie(&socket) {
        Some(cookie) => HostNamespace::Cookie(cookie),
        None => HostNamespace::Inode(fs::metadata(crate::netns::CURRENT).ok()?.ino()),
    };
    Some((socket, host))
}

fn id_of(socket: &Socket, namespace: &File) -> Option<i32> {
    let answer = send_request(socket, RouteNetlinkMessage::GetNsId(message([descriptor(namespace)])), 0).ok()?;
    answer.into_iter().find_map(|attribute| match attribute {
        NsidAttribute::Id(id @ 0..) => Some(id),
        _ => None,
    })
}

fn descriptor(namespace: &File) -> NsidAttribute {
    NsidAttribute::Fd(namespace.as_raw_fd().cast_unsigned())
}

fn message(attributes: impl Into<Vec<NsidAttribute>>) -> NsidMessage {
    let mut message = NsidMessage::default();
    message.attributes = attributes.into();
    message
}

/// The kernel has answered by the time that `send` returns.
fn send_request(socket: &Socket, request: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<NsidAttribute>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    let mut answer = Vec::with_capacity(1024);
    socket.recv(&mut answer, MSG_DONTWAIT)?;
    match NetlinkMessage::deserialize(&answer).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNsId(answer)) => Ok(answer.attributes),
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(Vec::new()),
    }
}
