//! The one place where requests are sent, answers are collected and interrupted dumps are repeated.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_CAPPED, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::errno::Errno;
use nix::libc::{MSG_PEEK, MSG_TRUNC};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;

use crate::{Error, Result, attribute};

const HEADER_LEN: usize = 16;
/// The kernel fills a dump's datagrams up to this, if the reader has offered that much. One object may need more.
const USUAL_DATAGRAM_LEN: usize = 32 * 1024;
/// The kernel answers before `send` returns, so only an answer that it has lost takes this long.
const RECEIVE_TIMEOUT: TimeVal = TimeVal::new(10, 0);
const DUMP_ATTEMPTS: u32 = 20;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A routing socket into one network namespace. It keeps that namespace alive until it is dropped.
#[derive(Debug)]
pub struct Netlink(Socket);

impl Netlink {
    /// Connects to the calling thread's namespace. For another, see [`Namespace::netlink`](crate::Namespace::netlink).
    pub fn open() -> Result<Self> {
        Socket::open(NETLINK_ROUTE).map(Self)
    }

    /// Sends a request and returns the payloads of its answers.
    pub(crate) fn request(&self, operation: &str, message: &RouteNetlinkMessage, flags: u16) -> Result<Vec<Vec<u8>>> {
        self.0.request(operation, message.message_type(), flags, &attribute::emit(message))
    }

    pub(crate) fn change(&self, operation: &str, message: &RouteNetlinkMessage, flags: u16) -> Result<()> {
        self.request(operation, message, flags).map(drop)
    }

    pub(crate) fn dump(&self, operation: &str, message: &RouteNetlinkMessage) -> Result<Vec<Vec<u8>>> {
        self.0.dump(operation, message.message_type(), &attribute::emit(message))
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.0
    }
}

#[derive(Debug)]
pub(crate) struct Socket(Mutex<Channel>);

#[derive(Debug)]
struct Channel {
    socket: netlink_sys::Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

#[derive(Default)]
struct Answer {
    payloads: Vec<Vec<u8>>,
    interrupted: bool,
}

impl Socket {
    pub(crate) fn open(protocol: isize) -> Result<Self> {
        let socket = netlink_sys::Socket::new(protocol).map_err(|e| Error::io("opening a netlink socket", &e))?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &RECEIVE_TIMEOUT)
            .map_err(|errno| Error::io("opening a netlink socket", &errno.into()))?;
        // Old kernels lack these. Errors are then terser, and dumps are filtered here rather than there.
        let _ = socket.set_ext_ack(true);
        let _ = socket.set_cap_ack(true);
        let _ = socket.set_netlink_get_strict_chk(true);
        Ok(Self(Mutex::new(Channel { socket, sequence: 0, buffer: Vec::with_capacity(USUAL_DATAGRAM_LEN) })))
    }

    pub(crate) fn request(&self, operation: &str, kind: u16, flags: u16, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self.exchange(operation, kind, flags | NLM_F_ACK, payload)?.payloads)
    }

    pub(crate) fn dump(&self, operation: &str, kind: u16, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        until_consistent(operation, || self.exchange(operation, kind, NLM_F_DUMP, payload))
    }

    fn exchange(&self, operation: &str, kind: u16, flags: u16, payload: &[u8]) -> Result<Answer> {
        let mut guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Channel { socket, sequence, buffer } = &mut *guard;
        *sequence = sequence.wrapping_add(1);

        let mut request = [&[0; HEADER_LEN], payload].concat();
        let length = u32::try_from(request.len()).unwrap_or(u32::MAX);
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(flags | NLM_F_REQUEST);
        header.set_sequence_number(*sequence);
        retry_on_eintr(|| socket.send(&request, 0)).map_err(|e| Error::io(operation, &e))?;

        let mut answer = Answer::default();
        loop {
            receive(socket, buffer).map_err(|error| match error.kind() {
                std::io::ErrorKind::WouldBlock => Error::unreadable(operation, "none came in time"),
                _ => Error::io(operation, &error),
            })?;
            if answer.add_datagram(operation, *sequence, buffer)? {
                return Ok(answer);
            }
        }
    }
}

/// Reads one datagram of any length: a link's alternative names alone may take 64 KiB.
fn receive(socket: &netlink_sys::Socket, buffer: &mut Vec<u8>) -> std::io::Result<()> {
    let length = retry_on_eintr(|| socket.recv(&mut &mut [0_u8; 0][..], MSG_PEEK | MSG_TRUNC))?;
    buffer.clear();
    buffer.reserve(length);
    retry_on_eintr(|| socket.recv(buffer, 0)).map(drop)
}

impl Answer {
    /// Takes in one datagram, and says whether it was the last.
    fn add_datagram(&mut self, operation: &str, sequence: u32, mut datagram: &[u8]) -> Result<bool> {
        while !datagram.is_empty() {
            let message = NetlinkBuffer::new_checked(datagram).map_err(|e| Error::unreadable(operation, e))?;
            datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            if message.sequence_number() != sequence {
                continue;
            }
            self.interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            match message.message_type() {
                NLMSG_ERROR | NLMSG_DONE => return check_status(operation, &message).map(|()| true),
                _ => self.payloads.push(message.payload().to_vec()),
            }
        }
        Ok(false)
    }
}

/// A table that changes during a dump may have entries skipped, so such a dump is thrown away and repeated.
fn until_consistent(operation: &str, mut dump: impl FnMut() -> Result<Answer>) -> Result<Vec<Vec<u8>>> {
    for attempt in 0..DUMP_ATTEMPTS {
        let answer = dump()?;
        if !answer.interrupted {
            return Ok(answer.payloads);
        }
        std::thread::sleep(Duration::from_millis(u64::from(attempt * attempt)));
    }
    Err(Error::Interrupted { operation: operation.to_owned() })
}

fn check_status(operation: &str, message: &NetlinkBuffer<&[u8]>) -> Result<()> {
    let payload = message.payload();
    let code = attribute::array(payload, 0).map_or(0, i32::from_ne_bytes);
    if code >= 0 {
        return Ok(());
    }
    let explained = NLM_F_ACK_TLVS | NLM_F_CAPPED;
    let detail = (message.message_type() == NLMSG_ERROR && message.flags() & explained == explained)
        .then(|| attribute::find(payload.get(4 + HEADER_LEN..)?, &[NLMSGERR_ATTR_MSG]))
        .flatten()
        .map(|text| attribute::text(text).trim_end_matches('.').to_owned());
    Err(Error::Kernel { operation: operation.to_owned(), errno: Errno::from_raw(-code), detail })
}

fn retry_on_eintr(mut call: impl FnMut() -> std::io::Result<usize>) -> std::io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, flags: u16, sequence: u32, payload: &[u8]) -> Vec<u8> {
        let length = (HEADER_LEN + payload.len()) as u32;
        [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &sequence.to_ne_bytes(),
            &[0; 4],
            payload,
        ]
        .concat()
    }

    #[test]
    fn an_interruption_flagged_only_on_the_last_message_is_noticed() {
        let datagram = [message(16, 0, 7, b"link"), message(NLMSG_DONE, NLM_F_DUMP_INTR, 7, &[0; 4])].concat();
        let mut answer = Answer::default();
        assert!(answer.add_datagram("listing", 7, &datagram).unwrap());
        assert!(answer.interrupted);
    }

    #[test]
    fn an_interrupted_dump_is_thrown_away_and_repeated() {
        let mut attempts = 0;
        let payloads = until_consistent("listing", || {
            attempts += 1;
            Ok(Answer { payloads: vec![vec![attempts]], interrupted: attempts < 3 })
        });
        assert_eq!(payloads.unwrap(), [[3]]);
    }

    #[test]
    fn answers_to_an_earlier_request_are_skipped() {
        let datagram = [message(16, 0, 6, b"late"), message(NLMSG_DONE, 0, 6, &[0; 4])].concat();
        let mut answer = Answer::default();
        assert!(!answer.add_datagram("listing", 7, &datagram).unwrap());
        assert!(answer.payloads.is_empty());
    }

    #[test]
    fn a_dump_that_ends_in_an_error_is_not_taken_for_a_short_list() {
        let datagram = message(NLMSG_DONE, 0, 7, &(-(Errno::EMSGSIZE as i32)).to_ne_bytes());
        let error = Answer::default().add_datagram("listing", 7, &datagram).unwrap_err();
        assert_eq!(error.errno(), Some(Errno::EMSGSIZE));
    }
}
