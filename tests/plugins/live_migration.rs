//! A live migration's target, which has the addresses and the MAC address of a source that still runs.

use std::os::fd::{AsRawFd, OwnedFd};

use braid_testkit::{Cni, Host, Sandbox, wait_until};
use nix::libc::PACKET_OUTGOING;
use nix::sys::socket::{AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, socket};
use serde_json::{Value, json};

use crate::rig::{Endpoint, added, assert_fails, config, merged};

const MAC: &str = "02:00:00:00:00:09";
const ADDRESSES: [&str; 2] = ["192.168.50.9", "fd50::9"];

/// A switch with a third party on it, and a cable each to the parent links `source` and `target`. The parents have no
/// address, so every frame on a cable is a pod's. The switch floods, so the target gets all that is sent to the source.
struct Site {
    node: Host,
    lan: Sandbox,
    plugin: &'static str,
}

impl Site {
    fn new(plugin: &'static str) -> Self {
        let node = Host::new();
        let lan = node.sandbox("lan");
        node.sh("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
            ip -n lan link add switch up address 02:00:00:00:00:01 type bridge mcast_snooping 0 ageing_time 0
            for side in source target; do
                ip link add $side up type veth peer name to-$side netns lan
                ip -n lan link set to-$side up master switch
            done");
        if plugin == "bridge" {
            node.sh("for side in source target; do
                ip link add br-$side up type bridge mcast_snooping 0; ip link set $side master br-$side
            done");
        }
        let link = if plugin == "vlan" { "tagged" } else { "switch" };
        lan.sh(&format!(
            "[ {link} = switch ] || ip link add link switch name {link} up type vlan id 7
             ip address add 192.168.50.1/24 dev {link}; ip address add fd50::1/64 dev {link} nodad"
        ));
        Self { node, lan, plugin }
    }

    /// The ADD of the pod `side`, as Multus would make it.
    fn call(&self, side: &str, keys: &Value) -> (Sandbox, Cni) {
        let addresses = json!([{"address": "192.168.50.9/24", "gateway": "192.168.50.1"},
            {"address": "fd50::9/64", "gateway": "fd50::1"}]);
        let mut network = json!({"master": side, "device": side, "bridge": format!("br-{side}"), "enabledad": true,
            "ipam": {"type": "static", "addresses": addresses, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]},
            "ipamClaim": {"name": "vm.lan", "migrationTarget": side == "target"}});
        if self.plugin == "vlan" {
            network["vlanId"] = 7.into();
        }
        if self.plugin != "ipvlan" {
            network["interfaceMac"] = MAC.into();
        }
        let pod = self.node.sandbox(side);
        let call = Cni::new(&pod, &config(self.plugin, merged(network, keys.clone())));
        (pod, call)
    }

    /// The third party asks for the addresses afresh, and pings them.
    fn reach_guest(&self) {
        self.lan.sh("ip neighbour flush all");
        ADDRESSES.iter().for_each(|address| self.lan.reaches(address));
    }
}

/// The frames that arrive at one port of the switch.
struct Capture {
    socket: OwnedFd,
    port: usize,
}

impl Capture {
    fn start(lan: &Sandbox, port: &str) -> Self {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = lan.enter(|| socket(AddressFamily::Packet, SockType::Raw, flags, SockProtocol::EthAll).unwrap());
        Self { socket, port: lan.ip(&format!("link show {port}"))[0]["ifindex"].as_u64().unwrap() as usize }
    }

    /// Those since the last call, in hexadecimal.
    fn frames(&self) -> Vec<String> {
        let (mut frames, mut buffer) = (Vec::new(), [0; 96]);
        while let Ok((length, Some(from))) = recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut buffer) {
            if from.ifindex() == self.port && from.pkttype() != PACKET_OUTGOING {
                frames.push(format!("{:02x?}", &buffer[..length]));
            }
        }
        frames
    }

    #[track_caller]
    fn assert_empty(&self, when: &str) {
        assert_eq!(self.frames(), [""; 0], "{when}");
    }
}

/// A stand-in for KubeVirt's bridge binding, with its steps in its order. Like KubeVirt, it needs an address and a
/// route on the link. A veth to the namespace `guest` stands in for the tap, and a bridge for a dummy that the kernel lacks.
const BRIDGE_BINDING: &str = r#"
    ip -4 -o address show dev net1 | grep -q 192.168.50.9/24
    ip -4 route show dev net1 | grep -q 'default via 192.168.50.1'
    mac=$(cat /sys/class/net/net1/address) addresses=$(ip -o address show dev net1 | awk '{print $4}')
    ip link add k6t-net1 type bridge; ip address add 169.254.75.10/32 dev k6t-net1; ip link set k6t-net1 up
    ip link set net1 down; ip link set net1 name net1-nic
    ip link set net1-nic address $(cat /sys/class/net/k6t-net1/address); ip link set net1-nic master k6t-net1
    ip address flush dev net1-nic; ip link set net1-nic up; ip link set net1-nic type bridge_slave learning off
    ip link add tap1 master k6t-net1 up type veth peer name eth0 address $mac netns guest
    ip link add net1 address $mac type dummy 2>/dev/null || ip link add net1 address $mac type bridge
    for address in $addresses; do ip address add $address dev net1; done
    echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
"#;

/// Runs a migration. With `is_bridged`, KubeVirt takes the link over and the guest arrives.
fn migrate(plugin: &'static str, keys: &Value, is_bridged: bool) {
    let site = Site::new(plugin);
    let parents_mac = || site.node.ip("link show target")[0]["address"].take();
    let before = parents_mac();
    let (from_source, from_target) = (Capture::start(&site.lan, "to-source"), Capture::start(&site.lan, "to-target"));
    let (source, _) = added(site.call("source", keys).1);
    site.reach_guest();
    assert_ne!(from_source.frames(), [""; 0], "a capture sees a pod that is not silent");

    let (pod, call) = site.call("target", keys);
    let (target, result) = added(call);
    let mut tuning =
        config("tuning", json!({"sysctl": {"net.ipv4.conf.IFNAME.arp_filter": "1"}, "prevResult": result}));
    if plugin != "ipvlan" {
        tuning["mac"] = MAC.into();
        assert_eq!(pod.ip("link show net1")[0]["address"], MAC);
    }
    let tuning = Cni::new(&pod, &tuning);
    tuning.add();
    let check = || [&target, &tuning].iter().for_each(|call| drop(call.must("CHECK")));
    assert_eq!(pod.addresses("net1"), ["192.168.50.9/24", "fd50::9/64"]);
    site.reach_guest();
    // The pod's own attempts take a second, in which the kernel's delayed reports and solicitations also fall due.
    assert!(pod.shell("ping -c 1 -W 1 fd50::1 & ping -c 1 -W 1 192.168.50.1 || wait $!").is_err());
    check();
    from_target.assert_empty(&format!("{plugin}, after ADD"));

    if is_bridged {
        let guest = site.node.sandbox("guest");
        pod.sh(BRIDGE_BINDING);
        site.reach_guest();
        check();
        from_target.assert_empty(&format!("{plugin}, after the takeover"));

        source.del();
        guest.sh(
            "ip link set eth0 up; ip address add 192.168.50.9/24 dev eth0; ip address add fd50::9/64 dev eth0 nodad",
        );
        site.reach_guest();
        assert_eq!(guest.source_seen_by("192.168.50.1:80", &site.lan, 80), "192.168.50.9");
    }
    tuning.del();
    target.del();
    assert!(!pod.links().iter().any(|link| link.starts_with("net1")), "{plugin}: {:?}", pod.links());
    assert_eq!(parents_mac(), before, "{plugin}");
}

#[test]
fn a_target_on_a_bridge_sends_nothing_until_its_guest_arrives() {
    migrate("bridge", &json!({}), true);
}

#[test]
fn a_target_on_a_host_device_sends_nothing_until_its_guest_arrives() {
    migrate("host-device", &json!({}), true);
}

/// Only in `passthru` mode does a macvlan receive for a guest behind it.
#[test]
fn a_target_on_a_macvlan_sends_nothing_until_its_guest_arrives() {
    migrate("macvlan", &json!({"nodeAccess": true}), false);
    migrate("macvlan", &json!({"mode": "passthru"}), true);
}

pub fn a_migrations_target_is_silent_on_an_ipvlan_and_a_vlan() {
    migrate("ipvlan", &json!({}), false);
    migrate("vlan", &json!({}), true);
}

#[test]
fn a_targets_other_link_does_not_answer_for_the_claimed_address() {
    let site = Site::new("macvlan");
    let (pod, call) = site.call("target", &json!({}));
    call.add();
    let ipam = json!({"type": "static", "addresses": [{"address": "192.168.50.10/24"}]});
    Cni::new(&pod, &config("macvlan", json!({"master": "target", "ipam": ipam}))).ifname("net2").add();
    assert!(!site.lan.pings(ADDRESSES[0]));
    assert_eq!(site.lan.ip("neighbour show 192.168.50.9")[0]["lladdr"], Value::Null);
}

#[test]
fn check_notices_a_target_that_could_send_and_an_address_that_kubevirt_did_not_keep() {
    let site = Site::new("bridge");
    let (pod, call) = site.call("target", &json!({}));
    let (call, _) = added(call);
    site.node.sandbox("guest");
    pod.sh(BRIDGE_BINDING);
    wait_until("the port", || pod.ip("link show net1-nic")[0]["operstate"] == "UP");
    pod.sh("tc qdisc delete dev net1-nic clsact");
    assert_fails(&call, "CHECK", "has lost the filter");
    pod.sh("ip address delete 192.168.50.9/24 dev net1");
    assert_fails(&call, "CHECK", "address 192.168.50.9/24 is missing");
}
