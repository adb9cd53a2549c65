//! `macvlan`, `ptp`, `host-device`, `tap` and `loopback`, and the choice of a master.

use std::fs::File;
use std::io::Read;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsRawFd;

use braid_testkit::{Cni, wait_until};
use serde_json::{Value, json};

use crate::rig::{Endpoint, Node, added, assert_fails, attach, config, merged, pool, static_ipam};

fn on_lan(keys: Value) -> Value {
    merged(config("macvlan", json!({"master": "eth1", "ipam": static_ipam(&["192.168.50.9/24"])})), keys)
}

#[test]
fn a_macvlan_reaches_the_lan_and_its_ipv6_address_is_usable_at_once() {
    let node = Node::new();
    let pod = node.pod("pod");
    pod.sh("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6");
    attach(&pod, &on_lan(json!({"ipam": static_ipam(&["192.168.50.9/24", "fd50::9/64"])})));
    pod.enter(|| TcpListener::bind("[fd50::9]:80").unwrap());
    assert_eq!(pod.source_seen_by("192.168.50.1:80", &node.lan, 80), "192.168.50.9");
    assert_eq!(pod.source_seen_by("[fd50::1]:80", &node.lan, 80), "fd50::9");
}

#[test]
fn a_new_holder_of_an_address_corrects_its_neighbours_unasked() {
    let node = Node::new();
    node.lan.sh("ip neighbour add 192.168.50.9 lladdr 02:00:00:00:00:01 dev eth0 nud stale");
    attach(&node.pod("pod"), &on_lan(json!({"mac": "02:00:00:00:00:02"})));
    wait_until("the announcement", || node.lan.ip("neighbour show 192.168.50.9")[0]["lladdr"] == "02:00:00:00:00:02");
}

#[test]
fn route_attributes_and_the_ipams_dns_reach_the_pod() {
    let node = Node::new();
    let pod = node.pod("pod");
    let route =
        json!({"dst": "10.9.0.0/16", "gw": "192.168.50.1", "mtu": 1300, "advmss": 1200, "priority": 7, "table": 9});
    let ipam = merged(static_ipam(&["192.168.50.9/24"]), json!({"routes": [route], "dns": {"domain": "ipam"}}));
    let (call, result) = attach(&pod, &on_lan(json!({"ipam": ipam})));
    assert_eq!(
        pod.sh("ip route show table 9").trim(),
        "10.9.0.0/16 via 192.168.50.1 dev net1 metric 7 mtu 1300 advmss 1200"
    );
    assert_eq!(result["dns"], json!({"domain": "ipam"}));
    call.del();
    assert_eq!(call.with("dns", json!({"domain": "own"})).add()["dns"], json!({"domain": "own"}));
}

#[test]
fn check_notices_each_thing_that_has_changed() {
    let node = Node::new();
    let pod = node.pod("pod");
    let ipam =
        merged(static_ipam(&["192.168.50.9/24"]), json!({"routes": [{"dst": "10.9.0.0/16", "gw": "192.168.50.1"}]}));
    for (damage, reason) in [
        ("route del 10.9.0.0/16", "route to 10.9.0.0/16"),
        ("route del 192.168.50.0/24", "route to 192.168.50.0/24"),
        ("address flush dev net1", "address 192.168.50.9/24"),
        ("link set net1 address 02:00:00:00:00:05", "MAC address"),
        ("link set net1 type macvlan mode vepa", "the mode"),
        ("link del net1", "no interface"),
    ] {
        let (call, _) = attach(&pod, &on_lan(json!({"ipam": ipam})));
        call.must("CHECK");
        pod.sh(&format!("ip {damage}"));
        assert_fails(&call, "CHECK", reason);
        call.del();
    }
}

#[test]
fn a_master_is_found_by_candidates_by_subnet_or_by_the_default_route() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host.sh("ip link add other type veth peer name parked; ip link set other up
        ip address add 10.7.0.2/24 dev other
        ip address add 192.168.50.77/32 dev parked
        ip link add shim link eth1 type macvlan mode bridge; ip address add 192.168.50.3/24 dev shim
        ip link property add dev eth1 altname a-name-of-more-than-15-bytes
        ip route add default via 192.168.50.1");
    let index = node.host.ip("link show eth1")[0]["ifindex"].clone();
    for master in [
        json!(["ens4", "eth1", "other"]),
        json!("192.168.50.0/24"),
        json!("fd50::/16"),
        json!(["10.8.0.0/16", "192.168.0.0/16"]),
        json!("a-name-of-more-than-15-bytes"),
        json!(""),
    ] {
        let (call, _) = attach(&pod, &on_lan(json!({"master": master})));
        assert_eq!(pod.ip("link show net1")[0]["link_index"], index, "{master}");
        call.del();
    }
    for (master, reason) in [
        (json!("0.0.0.0/0"), "narrow it"),
        (json!("10.8.0.0/16"), "no link on this node has an address in"),
        (json!(["ens4", "10.8.0.0/16"]), "\"ens4\", 10.8.0.0/16"),
        (json!([]), "a list of those"),
    ] {
        assert_fails(&Cni::new(&pod, &on_lan(json!({"master": master}))), "ADD", reason);
    }
}

#[test]
fn a_misspelt_key_draws_a_warning() {
    let node = Node::new();
    let outcome = Cni::new(&node.pod("pod"), &config("macvlan", json!({"mastr": "eth1"}))).run("ADD");
    assert!(outcome.stderr.contains("did you mean \"master\""), "{outcome:?}");
}

#[test]
fn the_master_may_be_in_the_pod() {
    let node = Node::new();
    let pod = node.pod("pod");
    attach(&pod, &config("host-device", json!({"device": "eth1"})));
    added(Cni::new(&pod, &on_lan(json!({"master": "net1", "linkInContainer": true}))).ifname("net2"));
    pod.reaches("192.168.50.1");
}

#[test]
fn ptp_pods_reach_each_other_through_the_node() {
    let node = Node::new();
    let (one, two) = (node.pod("one"), node.pod("two"));
    let network = config("ptp", json!({"ipam": pool(&["10.1.0.0/24", "fd01::/64"])}));
    let (call, _) = attach(&one, &network);
    attach(&two, &network);
    ["10.1.0.1", "10.1.0.3", "fd01::1", "fd01::3"].into_iter().for_each(|address| one.reaches(address));
    call.must("CHECK");
}

#[test]
fn a_host_device_carries_traffic_and_returns_under_a_name_that_the_pod_also_uses() {
    let node = Node::new();
    let pod = node.pod("pod");
    pod.sh("ip link add eth1 type bridge");
    node.host.sh("ip link set eth1 address 02:00:00:00:00:07");
    for selector in [json!({"device": "eth1"}), json!({"hwaddr": "02-00-00-00-00-07"})] {
        let (call, _) =
            attach(&pod, &merged(config("host-device", selector), json!({"ipam": static_ipam(&["192.168.50.9/24"])})));
        pod.reaches("192.168.50.1");
        call.must("CHECK");
        call.del();
        let link = &node.host.ip("link show eth1")[0];
        assert_eq!((&link["address"], &link["ifalias"]), (&json!("02:00:00:00:00:07"), &Value::Null));
        assert_eq!(pod.links(), ["eth1"]);
    }
}

#[test]
fn a_device_driven_from_user_space_stays_and_its_address_is_only_reported() {
    let node = Node::new();
    let pod = node.pod("pod");
    let network = config("host-device", json!({"device": "eth1", "DPDKMode": true, "ipam": pool(&["10.1.0.0/24"])}));
    let (call, result) = attach(&pod, &network);
    assert_eq!(result["interfaces"], json!([{"name": "net1", "sandbox": pod.netns()}]));
    assert_eq!((&result["ips"][0]["address"], pod.links()), (&json!("10.1.0.2/24"), vec![]));
    call.must("CHECK");
}

/// Attaches to the tap `net1`, as a virtual machine's monitor would.
#[allow(unsafe_code)]
fn open_tap() -> File {
    use nix::libc::{IFF_NO_PI, IFF_TAP, O_NONBLOCK, TUNSETIFF, ifreq, ioctl};
    use std::os::unix::fs::OpenOptionsExt;
    let tap = File::options().read(true).write(true).custom_flags(O_NONBLOCK).open("/dev/net/tun").unwrap();
    let mut request = [0; size_of::<ifreq>()];
    request[..4].copy_from_slice(b"net1");
    request[16..18].copy_from_slice(&((IFF_TAP | IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the descriptor is open, and the buffer has the size of the `ifreq` that the kernel expects.
    assert_eq!(unsafe { ioctl(tap.as_raw_fd(), TUNSETIFF, request.as_mut_ptr()) }, 0);
    tap
}

#[test]
fn a_program_reads_the_pods_frames_from_its_tap() {
    let node = Node::new();
    let pod = node.pod("pod");
    let keys = json!({"mac": "02:00:00:00:00:07", "owner": 0, "group": 0, "ipam": static_ipam(&["10.1.0.2/24"])});
    let (call, _) = attach(&pod, &config("tap", keys));
    call.must("CHECK");
    let (mut tap, socket) = pod.enter(|| (open_tap(), UdpSocket::bind("10.1.0.2:0").unwrap()));
    socket.set_broadcast(true).unwrap();
    let mut frame = [0; 2048];
    wait_until("the frame", || {
        socket.send_to(b"through the tap", "10.1.0.255:9").unwrap();
        std::iter::from_fn(|| tap.read(&mut frame).ok().map(|length| frame[..length].to_vec()))
            .any(|frame| frame.ends_with(b"through the tap") && frame[6..12] == [2, 0, 0, 0, 0, 7])
    });
}

/// Without SELinux this shows that the process which would carry the label makes the same device.
#[test]
fn a_tap_with_an_selinux_context_joins_a_bridge_in_the_pod() {
    let node = Node::new();
    let pod = node.pod("pod");
    pod.sh("ip link add br0 type bridge");
    let context = "system_u:system_r:container_t:s0";
    attach(&pod, &config("tap", json!({"selinuxContext": context, "bridge": "br0", "multiQueue": true, "group": 107})));
    let link = &pod.ip("link show net1")[0];
    let data = &link["linkinfo"]["info_data"];
    assert_eq!(json!([link["master"], data["multi_queue"], data["persist"]]), json!(["br0", true, true]));
}

#[test]
fn loopback_comes_up_answers_in_the_configs_version_and_goes_down() {
    let node = Node::new();
    let pod = node.pod("pod");
    let call = Cni::new(&pod, &config("loopback", json!({})));
    let old = call.clone().with("cniVersion", "0.2.0").add();
    assert_eq!(old, json!({"cniVersion": "0.2.0", "ip4": {"ip": "127.0.0.1/8"}, "ip6": {"ip": "::1/128"}, "dns": {}}));
    pod.reaches("::1");
    call.must("CHECK");
    call.del();
    assert_fails(&call, "CHECK", "is down");
}
