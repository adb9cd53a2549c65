//! The DHCP plugin's and daemon's parsers on damaged input: the config, the socket, frames and lease records.

use std::time::Duration;

use braid_cni::{Args, Call, Verb};
use braid_fuzz::{bytes, check, json, json_bytes};
use braid_netconf::dhcp::{self, Config};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::client::frame;
use crate::client::reply::Reply;
use crate::client::request::{self, Kind};
use crate::rpc::{Client, Request};
use crate::store::{AttachmentKey, Store};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

fn config() -> Value {
    json!({"cniVersion": "1.0.0", "name": "lan", "ipam": {"type": "dhcp", "priority": 5, "suppress": ["gateway"],
        "sendHostname": true, "clientID": "pod-name", "useDNS": true, "detectConflicts": true,
        "request": [{"option": "routers", "skipDefault": true}, {"option": "121"}],
        "provide": [{"option": "user-class", "value": "a"}, {"option": "60", "fromArg": "K8S_POD_NAME"},
            {"option": "53", "value": "a"}, {"option": "255", "value": "a"}]}})
}

#[test]
fn a_config_that_is_accepted_makes_options_that_fit_a_packet() {
    let key = AttachmentKey { container_id: "c".into(), network: "lan".into(), ifname: "net1".into() };
    let args = Args::parse(&format!("K8S_POD_NAMESPACE=shop;K8S_POD_NAME={}", "a.".repeat(126))).unwrap();
    assert_eq!(dhcp::lint(&config()), []);
    check(json(vec![config()]), |config| {
        let profile =
            Config::parse(&config, &mut Vec::new()).and_then(|config| crate::options::profile(&config, &key, &args));
        let Ok(profile) = profile else { return false };
        assert!(profile.options.values().chain([&profile.client_id]).all(|value| (1..=255).contains(&value.len())));
        let discover = request::Request { kind: Kind::Discover { wanted: None }, xid: 1, secs: 0 };
        let payload = discover.encode(&profile, MAC, false).unwrap();
        assert!(payload.len() <= 1472);
        // The message type and the client id stand, whatever else the config provides.
        let message = dhcproto::v4::borrowed::Message::new(&payload).unwrap();
        let sent = |code: u8| message.opts().find(|option| u8::from(option.code()) == code).unwrap().data().to_vec();
        assert_eq!((sent(53), sent(61)), (vec![1], profile.client_id));
        true
    });
}

#[test]
fn a_request_on_the_socket_is_answered_or_dropped_and_never_waited_for() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    check(bytes(vec![runtime.block_on(conversation())]), |stream| {
        runtime.block_on(async {
            let (mut plugin, daemon) = UnixStream::pair().unwrap();
            plugin.write_all(&stream).await.unwrap();
            plugin.shutdown().await.unwrap();
            let received = tokio::time::timeout(Duration::from_secs(120), Request::receive(daemon)).await.unwrap();
            let Ok((request, call)) = received else { return false };
            let is_valid = call.is_ok();
            request.answer(call.map(|_| None)).await.unwrap();
            is_valid
        })
    });
}

/// All that the plugin sends for an ADD.
async fn conversation() -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    let variable = |name: &str| Some(if name == "CNI_COMMAND" { "ADD" } else { "any" }.to_owned());
    let call = Call::new(variable, config().to_string().into_bytes()).unwrap();
    let timeout = Duration::from_secs(30);
    let plugin = async { Client::connect(&socket).await.unwrap().call(Verb::Add, &call, timeout).await.unwrap_err() };
    let listen = async {
        let ((mut stream, _), mut heard) = (listener.accept().await.unwrap(), Vec::new());
        stream.write_all(b"HTTP/1.0 200 Connected to Go RPC\n\n").await.unwrap();
        stream.shutdown().await.unwrap();
        stream.read_to_end(&mut heard).await.unwrap();
        heard
    };
    tokio::join!(plugin, listen).1
}

#[test]
fn a_frame_from_the_network_is_for_this_client_or_is_dropped() {
    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&[2, 1, 6]);
    message[16..20].copy_from_slice(&[192, 0, 2, 9]);
    message[28..34].copy_from_slice(&MAC);
    message.extend([99, 130, 83, 99, 53, 1, 5, 52, 1, 3, 1, 4, 255, 255, 255, 0, 54, 4, 192, 0, 2, 1, 255]);
    message[44..48].copy_from_slice(&[15, 1, b'a', 255]);
    message[108..117].copy_from_slice(&[121, 6, 8, 10, 192, 0, 2, 1, 255]);
    let (mut sample, builder) = (Vec::new(), etherparse::PacketBuilder::ethernet2(MAC, MAC));
    builder.ipv4([192, 0, 2, 1], [192, 0, 2, 9], 64).udp(67, 68).write_to_vec(&mut sample, &message).unwrap();
    check(bytes(vec![sample]), |frame| {
        let Some(payload) = frame::dhcp_payload(&frame, frame::Checksum::Offloaded) else { return false };
        let Some(reply) = Reply::parse(payload, MAC, b"id") else { return false };
        assert_eq!((payload[0], &payload[28..34]), (2, &MAC[..]));
        reply.server().is_some()
    });
}

#[test]
fn a_lease_record_that_can_be_read_can_be_kept() {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [damaged, kept] = dirs.each_ref().map(|dir| Store::beside(&dir.path().join("dhcp.sock")));
    std::fs::create_dir(dirs[0].path().join("dhcp.leases")).unwrap();
    check(json_bytes(vec![serde_json::from_str(include_str!("store/lease-v1.json")).unwrap()]), |content| {
        std::fs::write(dirs[0].path().join("dhcp.leases/a.json"), content).unwrap();
        let Ok(record) = damaged.all().unwrap().next().unwrap() else { return false };
        kept.put(&record).unwrap();
        assert_eq!(kept.get(&record.owner.key).unwrap().as_ref(), Some(&record));
        kept.remove(&record.owner.key).is_ok()
    });
}
