//! The bytes on the wire, against a scripted stand-in for a server.

use std::net::SocketAddr;

use serde_json::json;
use socket2::{Domain, Protocol, Socket, Type};

use crate::lan::{Lan, address};
use crate::stand_in::{
    ACK, DISCOVER, LONG_REPLY_TIMEOUT, MASK, Message, NAK, OFFER, RELEASE, REQUEST, StandIn, answer,
};

impl Message {
    /// Replies like [`Message::reply`], each with one reason to be ignored.
    fn invalid_replies(&self, kind: u8) -> Vec<Vec<u8>> {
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

#[test]
fn malformed_truncated_and_foreign_packets_are_ignored() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    let discover = server.next(DISCOVER);
    discover.invalid_replies(OFFER).iter().for_each(|bytes| server.send(bytes));
    server.send(&discover.reply(ACK, 66, MASK));
    server.send(&discover.reply(OFFER, 9, MASK));

    let request = server.next(REQUEST);
    assert_eq!(request.options()[&50], [192, 0, 2, 9]);
    for kind in [ACK, NAK] {
        request.invalid_replies(kind).iter().for_each(|bytes| server.send(bytes));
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
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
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
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT, "-broadcast"]));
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
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    server.send(&server.next(DISCOVER).reply(OFFER, 9, &[]));
    server.send(&server.next(REQUEST).reply(ACK, 9, &[]));
    assert!(answer(add)["msg"].as_str().unwrap().starts_with("DHCP server 192.0.2.1 sent no valid subnet mask"));
    assert_eq!((&server.next(RELEASE).0[12..16], lan.records()), (&[192, 0, 2, 9][..], vec![]));
}

#[test]
fn a_del_between_request_and_ack_releases_what_the_server_may_have_granted() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
    let (_pod, call) = lan.wired_pod("web", json!({}));
    let add = call.spawn("ADD");
    server.send(&server.next(DISCOVER).reply(OFFER, 9, MASK));
    server.next(REQUEST);
    call.del();
    assert_eq!((&server.next(RELEASE).0[12..16], &answer(add)["code"]), (&[192, 0, 2, 9][..], &json!(999)));
}

#[test]
fn a_request_repeats_the_secs_of_its_discover() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT, "-resendmax=1h"]));
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    let discover = server.expect(|message| message.0[8..10] != [0, 0]);
    server.send(&discover.reply(OFFER, 9, MASK));
    // On a slow machine another DISCOVER may cross the offer.
    let (mut secs, mut requests) = (discover.0[8..10].to_vec(), 0);
    while requests < 3 {
        let message = server.expect(|_| true);
        if message.options()[&53] == [DISCOVER] {
            secs = message.0[8..10].to_vec();
        } else {
            assert_eq!(message.0[8..10], secs);
            requests += 1;
        }
    }
    server.send(&discover.reply(ACK, 9, MASK));
    assert_eq!(address(&answer(add)), "192.0.2.9");
}

/// The other tests cover correct checksums, which Kea sends, and unfinished ones, which UDP sockets send over a veth.
#[test]
fn a_reply_with_a_wrong_udp_checksum_is_ignored_and_one_with_none_is_taken() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
    let raw = lan.far.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP))).unwrap();
    raw.bind_device(Some(b"lan0")).unwrap();
    raw.set_broadcast(true).unwrap();
    let send = |checksum: u16, payload: Vec<u8>| {
        let header = [67, 68, 8 + payload.len() as u16, checksum].map(u16::to_be_bytes).concat();
        raw.send_to(&[header, payload].concat(), &SocketAddr::from(([255; 4], 0)).into()).unwrap();
    };
    let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
    let discover = server.next(DISCOVER);
    send(0xbad, discover.reply(OFFER, 66, MASK));
    send(0, discover.reply(OFFER, 9, MASK));
    let request = server.next(REQUEST);
    assert_eq!(request.options()[&50], [192, 0, 2, 9]);
    send(0xbad, request.reply(ACK, 66, MASK));
    send(0, request.reply(ACK, 9, MASK));
    assert_eq!(address(&answer(add)), "192.0.2.9");
}

#[test]
fn a_lease_is_never_longer_than_the_server_gave() {
    let cases: [(&[u8], &[u8]); 3] = [
        (&[], &[51, 4, 0, 0, 1, 44, 51, 4, 0, 0, 1, 44]),
        (&[], &[51, 4, 0, 0, 9, 0, 51, 4, 0, 0, 1, 44]),
        (&[51, 4, 0, 0, 1, 44], &[]),
    ];
    for (in_offer, in_ack) in cases {
        let lan = Lan::new();
        let (server, daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
        let add = lan.wired_pod("web", json!({})).1.spawn("ADD");
        server.send(&server.next(DISCOVER).reply(OFFER, 9, &[MASK, in_offer].concat()));
        server.send(&server.next(REQUEST).reply(ACK, 9, &[MASK, in_ack].concat()));
        answer(add);
        let line = daemon.wait_for_log("leased 192.0.2.9/24 for ");
        let seconds: u32 = line.split(" for ").nth(1).unwrap().split('s').next().unwrap().parse().unwrap();
        assert!((180..=300).contains(&seconds), "{in_offer:?} {in_ack:?}: {line}");
    }
}

#[test]
fn a_server_that_sends_every_option_twice_gives_the_same_result() {
    let lan = Lan::new();
    let (server, _daemon) = (StandIn::new(&lan), lan.daemon(&[LONG_REPLY_TIMEOUT]));
    let add = lan.wired_pod("web", json!({"useDNS": true})).1.spawn("ADD");
    let options =
        [MASK, b"\x3d\x0d\0web/lan/net1", &[6, 4, 192, 0, 2, 53, 121, 6, 8, 10, 192, 0, 2, 5]].concat().repeat(2);
    for (question, kind) in [(DISCOVER, OFFER), (REQUEST, ACK)] {
        server.send(&server.next(question).reply(
            kind,
            9,
            &[&options[..], &[53, 1, kind, 54, 4, 192, 0, 2, 1]].concat(),
        ));
    }
    let result = answer(add);
    assert_eq!(result["routes"], json!([{"dst": "10.0.0.0/8", "gw": "192.0.2.5"}]));
    assert_eq!(result["dns"], json!({"nameservers": ["192.0.2.53"]}));
}
