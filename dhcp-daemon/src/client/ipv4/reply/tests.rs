use proptest::prelude::*;

use super::*;
use crate::seeded;

const MAC: Mac = [2, 0, 0, 0, 0, 1];

/// An ACK for 192.0.2.9/24 with `extra` options in wire form.
fn ack(extra: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 236];
    bytes[..3].copy_from_slice(&[2, 1, 6]);
    bytes[16..20].copy_from_slice(&[192, 0, 2, 9]);
    bytes[28..34].copy_from_slice(&MAC);
    [&bytes[..], &MAGIC, &[53, 1, 5, 1, 4, 255, 255, 255, 0], extra, &[255]].concat()
}

fn parse(bytes: &[u8]) -> Option<Reply> {
    Reply::parse(bytes, MAC, b"id")
}

fn ip_settings(extra: &[u8]) -> IpSettings {
    parse(&ack(extra)).unwrap().ip_settings().unwrap()
}

fn routes(extra: &[&[u8]]) -> Vec<String> {
    ip_settings(&extra.concat()).routes.iter().map(|(destination, router)| format!("{destination} {router}")).collect()
}

const ROUTERS: &[u8] = &[3, 8, 192, 0, 2, 1, 192, 0, 2, 2];
const STATIC: &[u8] = &[33, 16, 10, 0, 0, 0, 192, 0, 2, 3, 172, 16, 0, 7, 192, 0, 2, 4];

#[test]
fn static_routes_are_classful_and_come_before_the_default_route() {
    assert_eq!(routes(&[ROUTERS, STATIC]), ["10.0.0.0/8 192.0.2.3", "172.16.0.7/32 192.0.2.4", "0.0.0.0/0 192.0.2.1"]);
}

#[test]
fn classless_routes_replace_the_others_but_not_the_gateway() {
    let classless = [121, 15, 12, 10, 17, 192, 0, 2, 5, 24, 198, 51, 100, 0, 0, 0, 0];
    assert_eq!(routes(&[ROUTERS, STATIC, &classless]), ["10.16.0.0/12 192.0.2.5", "198.51.100.0/24 0.0.0.0"]);
    assert_eq!(ip_settings(&[ROUTERS, &classless].concat()).gateway, Some([192, 0, 2, 1].into()));
}

#[test]
fn malformed_classless_routes_count_as_absent() {
    for bad in [&[121, 0][..], &[121, 3, 8, 10, 192], &[121, 10, 33, 1, 2, 3, 4, 5, 192, 0, 2, 5]] {
        assert_eq!(routes(&[ROUTERS, bad]), ["0.0.0.0/0 192.0.2.1"], "{bad:?}");
    }
}

#[test]
fn an_option_split_over_the_overloaded_fields_is_joined_in_order() {
    let mut bytes = ack(&[52, 1, 3, 121, 2, 8, 10]);
    bytes[FILE][..5].copy_from_slice(&[121, 2, 192, 0, 255]);
    bytes[SNAME][..5].copy_from_slice(&[121, 2, 2, 5, 255]);
    let expected = ("10.0.0.0/8".parse().unwrap(), [192, 0, 2, 5].into());
    assert_eq!(parse(&bytes).unwrap().ip_settings().unwrap().routes, [expected]);
}

#[test]
fn dns_names_are_decompressed_and_cannot_carry_resolver_syntax() {
    let good = ip_settings(b"\x0f\x09lan.test\0\x77\x0e\x01a\x04test\0\x03b-c\xc0\x02");
    assert_eq!((good.domain.unwrap(), good.search), ("lan.test".into(), vec!["a.test".into(), "b-c.test".into()]));
    let bad = ip_settings(b"\x0f\x03a\nb\x77\x05\x03a b\0");
    assert_eq!((bad.domain, bad.search), (None, vec![]));
}

#[test]
fn replies_for_others_and_unusable_addresses_are_dropped() {
    assert!(parse(&ack(b"\x3d\x02id")).is_some());
    assert_eq!(parse(&ack(b"\x3d\x05other")), None);
    let damage = [("a request", 0, 1), ("hlen", 2, 255), ("MAC", 33, 9), ("cookie", 236, 0), ("INFORM", 242, 8)];
    for (what, offset, byte) in damage.into_iter().chain([("multicast", 16, 224), ("loopback", 16, 127)]) {
        let mut bytes = ack(&[]);
        bytes[offset] = byte;
        assert_eq!(parse(&bytes), None, "{what}");
    }
}

#[test]
fn a_reply_cut_anywhere_is_dropped() {
    let bytes = ack(ROUTERS);
    assert!((0..bytes.len()).all(|end| parse(&bytes[..end]).is_none()));
}

#[test]
fn a_server_is_reached_by_the_most_specific_route_or_else_the_router_or_the_relay() {
    let next_hop = |extra: &[&[u8]], relay: u8, server: [u8; 4]| {
        let relay = if relay == 0 { Ipv4Addr::UNSPECIFIED } else { [192, 0, 2, relay].into() };
        let reply = Reply { relay, ..parse(&ack(&extra.concat())).unwrap() };
        reply.next_hop(server.into(), "192.0.2.9/24".parse().unwrap()).map(|neighbour| neighbour.octets())
    };
    let classless: &[u8] = &[121, 20, 8, 10, 192, 0, 2, 5, 16, 10, 1, 192, 0, 2, 6, 16, 10, 2, 0, 0, 0, 0];
    assert_eq!(next_hop(&[ROUTERS], 8, [192, 0, 2, 7]), Some([192, 0, 2, 7]));
    assert_eq!(next_hop(&[ROUTERS], 8, [10, 0, 0, 1]), Some([192, 0, 2, 1]));
    assert_eq!(next_hop(&[ROUTERS, STATIC], 8, [10, 0, 0, 1]), Some([192, 0, 2, 3]));
    assert_eq!(next_hop(&[ROUTERS, classless], 8, [10, 0, 0, 1]), Some([192, 0, 2, 5]));
    assert_eq!(next_hop(&[classless], 8, [10, 1, 0, 1]), Some([192, 0, 2, 6]));
    assert_eq!(next_hop(&[classless], 8, [10, 2, 0, 1]), Some([10, 2, 0, 1]));
    assert_eq!(next_hop(&[ROUTERS, classless], 8, [203, 0, 113, 1]), Some([192, 0, 2, 1]));
    assert_eq!(next_hop(&[classless], 8, [203, 0, 113, 1]), Some([192, 0, 2, 8]));
    assert_eq!(next_hop(&[classless], 0, [203, 0, 113, 1]), None);
}

#[test]
fn an_option_that_comes_twice_counts_once() {
    let options: [&[u8]; 8] = [
        &[53, 1, 5],
        &[1, 4, 255, 255, 255, 0],
        b"\x3d\x02id",
        ROUTERS,
        STATIC,
        &[121, 6, 8, 10, 192, 0, 2, 5],
        &[6, 4, 192, 0, 2, 53],
        b"\x77\x08\x01a\x04test\0",
    ];
    for option in options {
        assert_eq!(ip_settings(&option.repeat(2)), ip_settings(option), "{option:?}");
    }
    assert_eq!(parse(&ack(&[53, 1, 6])), None);
    assert_eq!(parse(&ack(b"\x3d\x02id\x3d\x02ID")), None);
}

#[test]
fn a_time_is_the_shortest_of_those_given_however_it_is_split() {
    let cases: [(&[u8], _); 4] = [
        (&[51, 4, 0, 0, 0, 60, 51, 4, 0, 0, 0, 90], Some(60)),
        (&[51, 4, 0, 0, 0, 90, 51, 4, 0, 0, 0, 60], Some(60)),
        (&[51, 1, 0, 3, 0, 51, 3, 0, 1, 0], Some(256)),
        (&[51, 4, 0, 0, 0, 60, 51, 1, 0], None),
    ];
    for (options, expected) in cases {
        assert_eq!(parse(&ack(options)).unwrap().seconds(OptionCode::AddressLeaseTime), expected, "{options:?}");
    }
}

#[test]
fn a_route_through_an_address_that_no_host_can_have_is_left_out() {
    let classless = [121, 18, 8, 10, 127, 0, 0, 1, 8, 11, 192, 0, 2, 5, 8, 12, 255, 255, 255, 255];
    assert_eq!(routes(&[&classless]), ["11.0.0.0/8 192.0.2.5"]);
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn no_content_of_another_option_hides_the_address(
        code in prop_oneof![prop::sample::select(vec![3_u8, 6, 15, 33, 119, 121]), 62..255_u8],
        value in prop::collection::vec(prop_oneof![0..40_u8, any::<u8>()], 0..60),
    ) {
        let ip_settings = ip_settings(&[&[code, value.len() as u8][..], &value].concat());
        prop_assert_eq!(ip_settings.address.to_string(), "192.0.2.9/24");
        prop_assert!(ip_settings.routes.iter().all(|(destination, _)| *destination == destination.trunc()));
    }
}
