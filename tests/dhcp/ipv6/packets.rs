//! DHCPv6 on the wire, against a scripted stand-in for a server: real ones do not misbehave on demand.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use braid_testkit::{Daemon, wait_until};

use super::network::{ipv6_only, managed_router};
use crate::lan::{Lan, address};
use crate::stand_in::{LONG_REPLY_TIMEOUT, answer};

const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
const REQUEST: u8 = 3;
const RENEW: u8 = 5;
const REPLY: u8 = 7;
const RELEASE: u8 = 8;
const SERVER: &[u8] = b"\0\x04stand-in";

struct StandIn {
    socket: UdpSocket,
    daemon: Daemon,
    _router: Daemon,
    lan: Lan,
}

struct Message {
    bytes: Vec<u8>,
    from: SocketAddr,
}

impl StandIn {
    fn new() -> Self {
        let lan = super::lan();
        let index = lan.far.ip("link show lan0")[0]["ifindex"].as_u64().unwrap();
        let socket = lan.far.enter(|| UdpSocket::bind("[::]:547")).unwrap();
        socket.join_multicast_v6(&"ff02::1:2".parse().unwrap(), index.try_into().unwrap()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self { socket, daemon: lan.daemon(&[LONG_REPLY_TIMEOUT]), _router: managed_router(&lan.far), lan }
    }

    /// The next message of this kind. Others are repeats of earlier ones.
    fn next(&self, kind: u8) -> Message {
        let receive = || {
            let mut bytes = vec![0; 2000];
            let (length, from) = self.socket.recv_from(&mut bytes).unwrap();
            Message { bytes: bytes[..length].to_vec(), from }
        };
        std::iter::repeat_with(receive).take(20).find(|message| message.bytes[0] == kind).expect("the client sends it")
    }

    fn send(&self, to: &Message, bytes: &[u8]) {
        self.socket.send_to(bytes, to.from).unwrap();
    }

    fn answer(&self, question: u8, kind: u8, options: &[u8]) -> Message {
        let message = self.next(question);
        self.send(&message, &message.reply(kind, options));
        message
    }
}

impl Message {
    fn options(&self) -> BTreeMap<u8, Vec<u8>> {
        let (mut options, mut rest) = (BTreeMap::new(), &self.bytes[4..]);
        while let [0, code, 0, length, tail @ ..] = rest {
            let (value, tail) = tail.split_at(usize::from(*length));
            options.insert(*code, value.to_vec());
            rest = tail;
        }
        options
    }

    /// The last byte of the address in its association.
    fn host(&self) -> u8 {
        self.options()[&3][31]
    }

    fn reply(&self, kind: u8, options: &[u8]) -> Vec<u8> {
        [&[kind], &self.bytes[1..4], &option(1, &self.options()[&1]), &option(2, SERVER), options].concat()
    }
}

fn option(code: u8, value: &[u8]) -> Vec<u8> {
    [&[0, code][..], &(value.len() as u16).to_be_bytes(), value].concat()
}

/// With a T1 of one second.
fn association(inner: &[u8]) -> Vec<u8> {
    option(3, &[&[1, 1, 3000].map(u32::to_be_bytes).concat()[..], inner].concat())
}

fn leased(host: u16, lifetime: u32) -> Vec<u8> {
    let address = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).octets();
    option(5, &[&address[..], &lifetime.to_be_bytes(), &lifetime.to_be_bytes()].concat())
}

fn offer(host: u16) -> Vec<u8> {
    [association(&leased(host, 3600)), option(7, &[255])].concat()
}

#[test]
fn malformed_truncated_and_foreign_replies_are_ignored_and_odd_options_hide_nothing() {
    let server = StandIn::new();
    let add = server.lan.wired_pod("web", ipv6_only()).1.spawn("ADD");
    let solicit = server.next(SOLICIT);
    assert_eq!(solicit.options().into_keys().collect::<Vec<_>>(), [1, 3, 6, 8, 14]);
    let whole = solicit.reply(ADVERTISE, &offer(0x66));
    // The type, the transaction id, the client's DUID, the server id's code, and the association's length and IAID.
    let damaged = [0, 2, 12, 27, 43, 47].map(|place| {
        let mut bytes = whole.clone();
        bytes[place] ^= 0xf0;
        bytes
    });
    let cut = [0, 3, 30, 60, whole.len() - 1].map(|end| whole[..end].to_vec());
    let failed = [&[0][..], b"\0\x01\xff"].map(|status| [whole.clone(), option(13, status)].concat());
    let without_rapid_commit = solicit.reply(REPLY, &offer(0x66));
    for bytes in damaged.into_iter().chain(cut).chain(failed).chain([without_rapid_commit, vec![0xff; 4000]]) {
        server.send(&solicit, &bytes);
    }
    let nested = (0..60).fold(Vec::new(), |inner, _| option(9, &inner));
    let odd = [option(16, &[0]), option(17, &[]), option(12, &[1]), option(82, &[1]), nested].concat();
    server.send(&solicit, &solicit.reply(ADVERTISE, &[odd, offer(9)].concat()));

    let request = server.answer(REQUEST, REPLY, &offer(9));
    assert_eq!((request.host(), &request.options()[&2][..]), (9, SERVER));
    assert_eq!(address(&answer(add)), "2001:db8::9");
}

#[test]
fn no_binding_leads_to_a_request_and_a_replaced_address_is_lost_until_it_is_offered_again() {
    let server = StandIn::new();
    let (pod, call) = server.lan.pod("web", ipv6_only());
    let add = call.spawn("ADD");
    server.answer(SOLICIT, ADVERTISE, &offer(9));
    server.answer(REQUEST, REPLY, &offer(9));
    answer(add);

    server.answer(RENEW, REPLY, &association(&option(13, &[0, 3])));
    assert_eq!(server.answer(REQUEST, REPLY, &offer(9)).host(), 9);
    server.daemon.wait_for_log("the lease is extended");

    server.answer(RENEW, REPLY, &association(&[leased(9, 0), leased(10, 3600)].concat()));
    assert_eq!(server.next(RELEASE).host(), 10);
    assert_eq!(pod.addresses("net1"), [""; 0]);

    let solicit = server.answer(SOLICIT, ADVERTISE, &offer(10));
    assert_eq!((solicit.host(), solicit.options().contains_key(&14)), (9, false));
    server.answer(SOLICIT, ADVERTISE, &offer(9));
    assert_eq!(server.answer(REQUEST, REPLY, &offer(9)).host(), 9);
    wait_until("the address to return", || pod.addresses("net1") == ["2001:db8::9/64"]);

    // A Release that gets no answer is repeated, and does not hold DEL up.
    call.del();
    assert_eq!(server.next(RELEASE).bytes, server.next(RELEASE).bytes);
}

#[test]
fn an_address_that_rapid_commit_leases_after_its_add_has_ended_is_released() {
    let server = StandIn::new();
    let mut add = server.lan.wired_pod("web", ipv6_only()).1.spawn("ADD");
    let solicit = server.next(SOLICIT);
    add.kill().unwrap();
    add.wait().unwrap();
    server.daemon.wait_for_log("the caller gave up");
    server.send(&solicit, &solicit.reply(REPLY, &[offer(0x66), option(14, &[])].concat()));
    assert_eq!(server.next(RELEASE).host(), 0x66);
    assert_eq!(server.lan.records(), [""; 0]);
}
