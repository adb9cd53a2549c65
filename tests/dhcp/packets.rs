//! The bytes on the wire, against a scripted stand-in for a server: real ones do not misbehave on demand.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::process::Child;
use std::time::Duration;

use serde_json::{Value, json};

use crate::lan::{Lan, address};

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;
const RELEASE: u8 = 7;
const MASK: &[u8] = &[1, 4, 255, 255, 255, 0];

/// So patient that no exchange starts over, however slow the test is.
const PATIENT: &str = "-timeout=200s";

struct StandIn(UdpSocket);

struct Message(Vec<u8>);

impl StandIn {
    fn new(lan: &Lan) -> Self {
        let socket = lan.far.enter(|| UdpSocket::bind("0.0.0.0:67")).unwrap();
        socket2::SockRef::from(&socket).bind_device(Some(b"lan0")).unwrap();
        socket.set_broadcast(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self(socket)
    }

    /// The next message that is `wanted`. Others are repeats of earlier ones.
    fn expect(&self, wanted: impl Fn(&Message) -> bool) -> Message {
        let receive = || {
            let mut bytes = vec![0; 2000];
            let length = self.0.recv(&mut bytes).unwrap();
            Message(bytes[..length].to_vec())
        };
        std::iter::repeat_with(receive).take(20).find(wanted).expect("the client sends it")
    }

    fn next(&self, kind: u8) -> Message {
        self.expect(|message| message.options()[&53] == [kind])
    }

    fn send(&self, bytes: &[u8]) {
        self.0.send_to(bytes, "255.255.255.255:68").unwrap();
    }
}

impl Message {
    fn options(&self) -> BTreeMap<u8, Vec<u8>> {
        let (mut options, mut rest) = (BTreeMap::new(), &self.0[240..]);
        while let [code @ 1..=254, length, tail @ ..] = rest {
            let (value, tail) = tail.split_at(usize::from(*length));
            options.insert(*code, value.to_vec());
            rest = tail;
        }
        options
    }

    /// A reply from 192.0.2.1 that gives 192.0.2.`host`.
    fn reply(&self, kind: u8, host: u8, options: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.0[..240], &[53, 1, kind, 54, 4, 192, 0, 2, 1], options, &[255]].concat();
        bytes[0] = 2;
        bytes[16..20].copy_from_slice(&[192, 0, 2, host]);
        bytes
    }

    /// Replies like [`Self::reply`], each with one reason to be ignored.
    fn spoilt_replies(&self, kind: u8) -> Vec<Vec<u8>> {
        let whole = self.reply(kind, 66, MASK);
        // The operation, the MAC's length, the xid, the MAC, the cookie, the message type and the mask's length.
        let damaged = [0, 2, 4, 33, 236, 242, 250].map(|place| {
            let mut bytes = whole.clone();
            bytes[place] ^= 0xf0;
            bytes
        });
        let cut = [0, 1, 239, 243, 252, whole.len() - 1].map(|end| whole[..end].to_vec());
        let for_another_client = self.reply(kind, 66, &[MASK, b"\x3d\x03you"].concat());
        damaged.into_iter().chain(cut).chain([for_another_client, vec![0xff; 4000]]).collect()
    }
}

fn answer(add: Child) -> Value {
    serde_json::from_slice(&add.wait_with_output().unwrap().stdout).unwrap()
}

#[test]
fn malformed_truncated_and_foreign_packets_are_ignored() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[PATIENT]));
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    let discover = server.next(DISCOVER);
    discover.spoilt_replies(OFFER).iter().for_each(|bytes| server.send(bytes));
    server.send(&discover.reply(ACK, 66, MASK));
    server.send(&discover.reply(OFFER, 9, MASK));

    let request = server.next(REQUEST);
    assert_eq!(request.options()[&50], [192, 0, 2, 9]);
    for kind in [ACK, NAK] {
        request.spoilt_replies(kind).iter().for_each(|bytes| server.send(bytes));
        let mut from_another_server = request.reply(kind, 66, MASK);
        from_another_server[248] = 2;
        server.send(&from_another_server);
    }
    server.send(&request.reply(ACK, 9, MASK));
    assert_eq!(address(&answer(add)), "192.0.2.9");
}

#[test]
fn a_renewal_has_ciaddr_and_neither_option_50_nor_54_and_the_rest_is_as_upstream_sends_it() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[PATIENT]));
    let provide = json!([{"option": "vendor-class-identifier", "value": "shop"}]);
    let add = lan.wired_pod("web", json!({"provide": provide})).1.spawn("ADD");
    let discover = server.next(DISCOVER);
    let expected: [(u8, &[u8]); 5] =
        [(53, &[1]), (55, &[3, 1]), (57, &[5, 220]), (60, b"shop"), (61, b"\0web/lan/net1")];
    assert_eq!(discover.options(), expected.map(|(code, value)| (code, value.to_vec())).into());
    assert_eq!((discover.0.len(), discover.0[10]), (300, 0));
    server.send(&discover.reply(OFFER, 9, MASK));
    let request = server.next(REQUEST);
    assert_eq!((&request.0[4..8], request.options()[&54].as_slice()), (&discover.0[4..8], &[192, 0, 2, 1][..]));
    server.send(&request.reply(ACK, 9, &[MASK, &[58, 4, 0, 0, 0, 1]].concat()));
    answer(add);

    let renewal = server.expect(|message| message.0[12..16] == [192, 0, 2, 9]);
    assert_eq!(renewal.options().into_keys().collect::<Vec<_>>(), [53, 55, 57, 60, 61]);
}

#[test]
fn the_broadcast_flag_is_set_on_request() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[PATIENT, "-broadcast"]));
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    let discover = server.next(DISCOVER);
    server.send(&discover.reply(OFFER, 9, MASK));
    let request = server.next(REQUEST);
    server.send(&request.reply(ACK, 9, MASK));
    assert_eq!((discover.0[10], request.0[10], address(&answer(add))), (0x80, 0x80, "192.0.2.9".into()));
}

#[test]
fn a_lease_with_no_mask_fails_the_add_and_is_released() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[PATIENT]));
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    server.send(&server.next(DISCOVER).reply(OFFER, 9, &[]));
    server.send(&server.next(REQUEST).reply(ACK, 9, &[]));
    assert!(answer(add)["msg"].as_str().unwrap().starts_with("DHCP server 192.0.2.1 sent no valid subnet mask"));
    assert_eq!((&server.next(RELEASE).0[12..16], lan.records()), (&[192, 0, 2, 9][..], vec![]));
}

#[test]
fn a_del_between_request_and_ack_releases_what_the_server_may_have_granted() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[PATIENT]));
    let (_pod, call) = lan.wired_pod("web", json!({}));
    let add = call.spawn("ADD");
    server.send(&server.next(DISCOVER).reply(OFFER, 9, MASK));
    server.next(REQUEST);
    call.del();
    assert_eq!((&server.next(RELEASE).0[12..16], &answer(add)["code"]), (&[192, 0, 2, 9][..], &json!(999)));
}
