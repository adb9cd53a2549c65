//! A scripted stand-in for a DHCP server: real ones do not misbehave on demand.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::process::Child;
use std::time::Duration;

use serde_json::Value;

use crate::lan::Lan;

pub const DISCOVER: u8 = 1;
pub const OFFER: u8 = 2;
pub const REQUEST: u8 = 3;
pub const DECLINE: u8 = 4;
pub const ACK: u8 = 5;
pub const NAK: u8 = 6;
pub const RELEASE: u8 = 7;
pub const MASK: &[u8] = &[1, 4, 255, 255, 255, 0];

/// So long that no exchange starts over, however slow the test is.
pub const LONG_REPLY_TIMEOUT: &str = "-timeout=200s";

pub struct StandIn(UdpSocket);

pub struct Message(pub Vec<u8>);

impl StandIn {
    pub fn new(lan: &Lan) -> Self {
        let socket = lan.far.enter(|| UdpSocket::bind("0.0.0.0:67")).unwrap();
        socket2::SockRef::from(&socket).bind_device(Some(b"lan0")).unwrap();
        socket.set_broadcast(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self(socket)
    }

    /// The next message that is `wanted`. Others are repeats of earlier ones.
    pub fn expect(&self, wanted: impl Fn(&Message) -> bool) -> Message {
        let receive = || {
            let mut bytes = vec![0; 2000];
            let length = self.0.recv(&mut bytes).unwrap();
            Message(bytes[..length].to_vec())
        };
        std::iter::repeat_with(receive).take(20).find(wanted).expect("the client sends it")
    }

    pub fn next(&self, kind: u8) -> Message {
        self.expect(|message| message.options()[&53] == [kind])
    }

    /// Takes the interface of `pod` from its DISCOVER to an ACK of 192.0.2.`host`.
    pub fn grant(&self, pod: &str, host: u8, options: &[u8]) {
        let client_id = format!("\0{pod}/lan/net1").into_bytes();
        let discover =
            self.expect(|message| message.options()[&53] == [DISCOVER] && message.options()[&61] == client_id);
        self.send(&discover.reply(OFFER, host, options));
        let request = self.expect(|message| message.options()[&53] == [REQUEST] && message.0[4..8] == discover.0[4..8]);
        self.send(&request.reply(ACK, host, options));
    }

    pub fn send(&self, bytes: &[u8]) {
        self.0.send_to(bytes, "255.255.255.255:68").unwrap();
    }
}

impl Message {
    pub fn options(&self) -> BTreeMap<u8, Vec<u8>> {
        let (mut options, mut rest) = (BTreeMap::new(), &self.0[240..]);
        while let [code @ 1..=254, length, tail @ ..] = rest {
            let (value, tail) = tail.split_at(usize::from(*length));
            options.insert(*code, value.to_vec());
            rest = tail;
        }
        options
    }

    /// A reply from 192.0.2.1 that gives 192.0.2.`host`.
    pub fn reply(&self, kind: u8, host: u8, options: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.0[..240], &[53, 1, kind, 54, 4, 192, 0, 2, 1], options, &[255]].concat();
        bytes[0] = 2;
        bytes[16..20].copy_from_slice(&[192, 0, 2, host]);
        bytes
    }
}

pub fn answer(add: Child) -> Value {
    serde_json::from_slice(&add.wait_with_output().unwrap().stdout).unwrap()
}
