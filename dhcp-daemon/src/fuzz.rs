//! The DHCP plugin's and daemon's parsers on damaged input: the config, the socket, frames and lease records.

use std::time::Duration;

use braid_cni::{Args, Call, Verb};
use braid_fuzz::{bytes, check, json, json_bytes};
use braid_netconf::dhcp::{self, Config};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::client::ipv4::frame;
use crate::client::ipv4::reply::Reply;
use crate::client::ipv4::request::{self, Kind};
use crate::client::ipv6::{advertisement, reply};
use crate::client::{Checksum, Frame};
use crate::rpc::{Client, Request};
use crate::store::{AttachmentKey, Store};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

fn config() -> Value {
    json!({"cniVersion": "1.0.0", "name": "lan", "ipam": {"type": "dhcp", "priority": 5, "suppress": ["gateway"],
        "sendHostname": true, "clientID": "pod-name", "useDNS": true, "detectConflicts": true,
        "families": ["ipv4", "ipv6"], "routes": [{"dst": "fd00::/8", "gw": "fe80::1"}],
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
    let ask = move || Client::connect(&socket, timeout).unwrap().call(Verb::Add, &call, timeout, timeout).unwrap_err();
    let plugin = tokio::task::spawn_blocking(ask);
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
        let Some(payload) = frame::dhcp_payload(&frame, Checksum::Offloaded) else { return false };
        let Some(reply) = Reply::parse(payload, MAC, b"id") else { return false };
        assert_eq!((payload[0], &payload[28..34]), (2, &MAC[..]));
        reply.server().is_some()
    });
}

/// The damage is done before the checksum is made, or hardly a case would get past that.
#[test]
fn a_router_advertisement_gives_settings_that_the_kernel_takes_or_is_dropped() {
    use advertisement::tests::{ROUTER, frame, options};
    check(bytes(vec![options()]), |options| {
        let Some(heard) = advertisement::Advertisement::parse(&frame(ROUTER, 0, 30, &options)) else { return false };
        let Some(prefix) = heard.slaac_prefix() else { return false };
        assert!(prefix.net.prefix_len() == 64 && prefix.preferred <= prefix.valid);
        let settings = heard.ip_settings(prefix.net.addr(), &[], &[]);
        assert!(
            settings
                .routes
                .iter()
                .all(|(destination, _)| destination.prefix_len() > 0 && *destination == destination.trunc())
        );
        assert!(settings.search.iter().all(|name| !name.contains(char::is_whitespace)));
        true
    });
    check(bytes(vec![frame(ROUTER, 0, 30, &options())]), |frame| advertisement::Advertisement::parse(&frame).is_some());
}

#[test]
fn a_dhcpv6_reply_is_for_this_client_or_is_dropped() {
    use reply::tests::{ADDRESS, DUID, sample};
    let frame = |payload: &[u8]| {
        let (mut frame, builder) = (Vec::new(), etherparse::PacketBuilder::ethernet2(MAC, MAC));
        builder.ipv6(ADDRESS.octets(), ADDRESS.octets(), 1).udp(547, 546).write_to_vec(&mut frame, payload).unwrap();
        frame
    };
    let parse = |bytes: &[u8], checksum| {
        let Some(reply) = reply::Reply::from_frame(Frame { bytes, checksum }, DUID) else { return false };
        assert!(bytes.windows(DUID.len()).any(|window| window == DUID));
        reply
            .granted(None)
            .inspect(|leased| assert!(leased.preferred <= leased.valid && !leased.address.is_multicast()))
            .is_some()
    };
    check(bytes(vec![sample()]), |payload| parse(&frame(&payload), Checksum::Unverified));
    check(bytes(vec![frame(&sample())]), |frame| parse(&frame, Checksum::Offloaded));
}

#[test]
fn a_lease_record_that_can_be_read_can_be_kept() {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [damaged, kept] = dirs.each_ref().map(|dir| Store::beside(&dir.path().join("dhcp.sock")));
    std::fs::create_dir(dirs[0].path().join("dhcp.leases")).unwrap();
    let samples = [include_str!("store/lease-v1.json"), include_str!("store/lease-v2.json")];
    check(json_bytes(samples.map(|text| serde_json::from_str(text).unwrap()).into()), |content| {
        std::fs::write(dirs[0].path().join("dhcp.leases/a.json"), content).unwrap();
        let Ok(record) = damaged.all().unwrap().next().unwrap() else { return false };
        kept.put(&record).unwrap();
        assert_eq!(kept.get(&record.key()).unwrap().as_ref(), Some(&record));
        kept.remove(&record.key()).is_ok()
    });
}
