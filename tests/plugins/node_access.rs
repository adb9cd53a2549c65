//! `nodeAccess`. The scenarios that are not tests need ipvlan or a VRF, and `guest` runs them.

use braid_testkit::{Cni, Host, Sandbox, braid, in_parallel, items, text};
use serde_json::{Value, json};

use crate::rig::{
    Endpoint, Node, added, assert_fails, attach, chain, config, merged, pool, reservations, run_gc, static_ipam,
};

const NODE: [&str; 2] = ["192.168.50.2", "fd50::2"];
const POD: [&str; 2] = ["192.168.50.9", "fd50::9"];

fn network(plugin: &str, last: u8) -> Value {
    let ipam = static_ipam(&[&format!("192.168.50.{last}/24"), &format!("fd50::{last}/64")]);
    config(plugin, json!({"master": "eth1", "nodeAccess": true, "ipam": ipam}))
}

/// The names of the links that Braid made on the node.
pub fn shared_links(host: &Host) -> Vec<String> {
    let links = host.ip("link show");
    items(&links).map(|link| text(&link["ifname"]).to_owned()).filter(|name| name.starts_with("braid")).collect()
}

#[track_caller]
pub fn assert_nothing_is_left(host: &Host) {
    assert_eq!([shared_links(host), host.files("/run/cni/braid"), reservations(host)].concat(), [""; 0]);
}

fn endpoint(address: &str) -> String {
    if address.contains(':') { format!("[{address}]:80") } else { format!("{address}:80") }
}

/// Connects both ways in both families, and each side sees the other's own address.
#[track_caller]
fn assert_connected(host: &Host, pod: &Sandbox, addresses: [&str; 2]) {
    for (of_node, of_pod) in NODE.into_iter().zip(addresses) {
        assert_eq!(host.source_seen_by(&endpoint(of_pod), pod, 80), of_node);
        assert_eq!(pod.source_seen_by(&endpoint(of_node), host, 80), of_pod);
    }
}

fn set_rp_filter(place: &impl Endpoint, value: u8) {
    place.shell(&format!("echo {value} >/proc/sys/net/ipv4/conf/all/rp_filter")).unwrap();
}

/// Makes the LAN a switch, with a second node on it: 192.168.50.3 and fd50::3.
fn second_node(node: &Node) -> Host {
    let other = Host::new();
    node.lan.sh("ip link add switch up type bridge; ip address flush dev eth0; ip link set eth0 master switch
        ip address add 192.168.50.1/24 dev switch; ip address add fd50::1/64 dev switch nodad");
    let namespace = other.enter(|| std::fs::File::open("/proc/thread-self/ns/net").unwrap());
    let path = format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&namespace));
    node.lan.sh(&format!("ip link add other up master switch type veth peer name eth1 netns {path}"));
    other.sh("ip address add 192.168.50.3/24 dev eth1; ip address add fd50::3/64 dev eth1 nodad; ip link set eth1 up");
    other
}

fn reaches_local_and_remote_pods_with_one_mac(plugin: &str, rp_filter: u8) {
    let node = Node::new();
    let other = second_node(&node);
    // A node forwards, and its links then join the routers' multicast group.
    node.host.sh("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding; echo 1 >/proc/sys/net/ipv4/ip_forward");
    let (local, remote) = (node.pod("local"), other.sandbox("remote"));
    set_rp_filter(&node.host, rp_filter);
    set_rp_filter(&local, 1);
    let (call, _) = attach(&local, &network(plugin, 9));
    attach(&remote, &merged(network(plugin, 10), json!({"nodeAccess": false})));
    assert_connected(&node.host, &local, POD);
    assert_connected(&node.host, &remote, ["192.168.50.10", "fd50::10"]);
    assert!(!other.pings("192.168.50.10"), "without the key, a node does not reach its pod");
    call.must("CHECK");

    let mac = node.host.ip("link show eth1")[0]["address"].take();
    for (of_node, of_pod) in NODE.into_iter().zip(POD) {
        node.lan.reaches(of_pod);
        node.lan.reaches(of_node);
        assert_eq!(node.lan.ip(&format!("neighbour show {of_node}"))[0]["lladdr"], mac);
    }
    let mut learnt: Vec<_> =
        node.lan.sh("bridge fdb show brport eth0 dynamic").lines().map(|line| json!(line[..17])).collect();
    let of_pod = local.ip("link show net1")[0]["address"].take();
    learnt.retain(|learnt| *learnt != of_pod && *learnt != mac);
    assert_eq!(json!(learnt), json!([]), "the switch heard from the node's child");
    let [child] = &shared_links(&node.host)[..] else { panic!("the node has one child") };
    assert_eq!(node.host.ip(&format!("address show {child}"))[0]["addr_info"], json!([]));
    call.del();
    assert_nothing_is_left(&node.host);
}

#[test]
fn a_node_reaches_local_and_remote_macvlans_and_the_lan_sees_one_mac_for_it() {
    [0, 1].into_iter().for_each(|rp_filter| reaches_local_and_remote_pods_with_one_mac("macvlan", rp_filter));
}

pub fn node_access_reaches_local_and_remote_ipvlans() {
    reaches_local_and_remote_pods_with_one_mac("ipvlan", 2);
}

pub fn node_access_works_in_each_ipvlan_mode_or_names_the_strict_filter() {
    let node = Node::new();
    let pod = node.pod("pod");
    set_rp_filter(&node.host, 1);
    assert_fails(&Cni::new(&pod, &network("ipvlan", 9)), "ADD", "set net.ipv4.conf.eth1.rp_filter to 2");
    assert_nothing_is_left(&node.host);
    for mode in ["l3", "l3s"] {
        let (call, _) = attach(&pod, &merged(network("ipvlan", 9), json!({"mode": mode})));
        assert_connected(&node.host, &pod, POD);
        call.must("CHECK");
        call.del();
    }
    for mode in ["l2", "l3", "l3s"] {
        uses_a_link_local_address(&node, &pod, merged(network("ipvlan", 9), json!({"mode": mode})));
    }
}

/// For a network on which the node has no address.
pub fn uses_a_link_local_address(node: &Node, pod: &Sandbox, network: Value) {
    let (call, _) = attach(pod, &merged(network, json!({"ipam": static_ipam(&["10.7.0.9/24", "fd07::9/64"])})));
    let seen = node.host.source_seen_by("10.7.0.9:80", pod, 80);
    assert!(seen.starts_with("169.254."), "{seen}");
    assert_eq!(pod.source_seen_by(&endpoint(&seen), &node.host, 80), "10.7.0.9");
    let seen = node.host.source_seen_by("[fd07::9]:80", pod, 80);
    assert!(seen.starts_with("fe80::"), "{seen}");
    pod.reaches(&format!("-I fd07::9 {seen}%net1"));
    call.must("CHECK");
    call.del();
    assert_nothing_is_left(&node.host);
}

#[test]
fn a_node_with_no_address_on_the_network_uses_a_link_local_one() {
    let node = Node::new();
    let pod = node.pod("pod");
    set_rp_filter(&node.host, 1);
    set_rp_filter(&pod, 1);
    uses_a_link_local_address(&node, &pod, network("macvlan", 9));
    node.host.sh("ip address flush dev eth1; echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6");
    uses_a_link_local_address(&node, &pod, network("macvlan", 9));
}

#[test]
fn a_node_outside_the_subnet_uses_its_own_address_if_the_network_has_a_route_to_it() {
    let node = Node::new();
    let pod = node.pod("pod");
    let routes = json!([{"dst": "192.168.50.0/24"}, {"dst": "::/0", "gw": "fd07::1"}]);
    let ipam = merged(static_ipam(&["10.7.0.9/24", "fd07::9/64"]), json!({"routes": routes}));
    attach(&pod, &merged(network("macvlan", 9), json!({"ipam": ipam})));
    assert_connected(&node.host, &pod, ["10.7.0.9", "fd07::9"]);
}

#[test]
fn access_outlasts_a_new_mac_from_tuning_sbr_and_a_loss_of_carrier() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (call, result) = attach(&pod, &network("macvlan", 9));
    let (_, result) = chain(&pod, &result, &config("tuning", json!({"mac": "02:00:00:00:00:09"})));
    assert_connected(&node.host, &pod, POD);
    node.lan.sh("ip link set eth0 down");
    braid_testkit::wait_until("the carrier to go", || pod.ip("link show net1")[0]["operstate"] != "UP");
    node.lan.sh("ip link set eth0 up");
    assert_connected(&node.host, &pod, POD);
    call.with("prevResult", result.clone()).must("CHECK");
    chain(&pod, &result, &config("sbr", json!({})));
    POD.iter().for_each(|address| node.host.reaches(address));
}

pub fn node_access_follows_a_pods_link_into_a_vrf() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (call, result) = attach(&pod, &network("macvlan", 9));
    chain(&pod, &result, &config("vrf", json!({"vrfname": "red"})));
    POD.iter().for_each(|address| node.host.reaches(address));
    node.host.sh("ip address flush dev eth1");
    restore(&call, &result);
    POD.iter().for_each(|address| node.host.reaches(address));
}

/// The call that Multus's daemon makes when it sees a change.
fn restore(call: &Cni, result: &Value) {
    let link = json!({"name": "net1", "sandbox": result["interfaces"][0]["sandbox"]});
    let bare = json!({"cniVersion": result["cniVersion"], "interfaces": [link]});
    call.clone().with("restoreNodeAccess", true).with("ipam", json!({})).with("prevResult", bare).must("CHECK");
}

#[test]
fn a_restore_mends_each_loss_and_follows_the_parent_to_another_address() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (call, result) = attach(&pod, &network("macvlan", 9));
    let child = &shared_links(&node.host)[0];
    for (on_node, in_pod) in [
        ("ip address del 192.168.50.2/24 dev eth1; ip address add 192.168.50.2/24 dev eth1", ""),
        (&format!("ip link set {child} down"), ""),
        (&format!("ip link del {child}"), ""),
        ("", "ip -4 address flush dev net1; ip address add 192.168.50.9/24 dev net1"),
    ] {
        node.host.sh(on_node);
        pod.sh(in_pod);
        call.must_fail("CHECK");
        restore(&call, &result);
        call.must("CHECK");
        assert_connected(&node.host, &pod, POD);
    }

    // The node's old address passes to another host.
    node.host.sh("ip -4 address flush dev eth1; ip address add 192.168.50.4/24 dev eth1");
    node.lan.sh("ip address add 192.168.50.2/24 dev eth0");
    restore(&call, &result);
    assert_eq!(pod.source_seen_by("192.168.50.4:80", &node.host, 80), POD[0]);
    assert_eq!(pod.source_seen_by("192.168.50.2:80", &node.lan, 80), POD[0]);
    call.del();
    assert_nothing_is_left(&node.host);
}

#[test]
fn a_restore_finds_the_routes_that_sbr_has_moved() {
    let node = Node::new();
    let pod = node.pod("pod");
    let addresses = json!([{"address": "10.7.0.9/24", "gateway": "10.7.0.1"}]);
    let ipam = json!({"type": "static", "addresses": addresses, "routes": [{"dst": "192.168.50.0/24"}]});
    let (call, result) = attach(&pod, &merged(network("macvlan", 9), json!({"ipam": ipam})));
    chain(&pod, &result, &config("sbr", json!({})));
    node.host.sh("ip -4 address flush dev eth1");
    restore(&call, &result);
    assert!(node.host.source_seen_by("10.7.0.9:80", &pod, 80).starts_with("169.254."));
    node.host.sh("ip address add 192.168.50.2/24 dev eth1");
    restore(&call, &result);
    assert_eq!(node.host.source_seen_by("10.7.0.9:80", &pod, 80), NODE[0]);
}

#[test]
fn a_restore_leaves_an_address_that_the_pod_has_lost_to_its_next_holder() {
    let node = Node::new();
    let (first, next) = (node.pod("first"), node.pod("next"));
    let (call, result) = attach(&first, &network("macvlan", 9));
    first.sh("ip address flush dev net1 scope global");
    attach(&next, &network("macvlan", 9));
    restore(&call, &result);
    assert_connected(&node.host, &next, POD);
}

#[test]
fn check_names_what_has_gone() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (call, _) = attach(&pod, &network("macvlan", 9));
    let child = &shared_links(&node.host)[0];
    pod.sh("ip neighbour del fd50::2 dev net1");
    assert_fails(&call, "CHECK", "the pod's neighbour entry for fd50::2");
    node.host.sh(&format!("ip neighbour del 192.168.50.9 dev {child}"));
    assert_fails(&call, "CHECK", "the node's neighbour entry for 192.168.50.9");
    node.host.sh("ip route del 192.168.50.9");
    assert_fails(&call, "CHECK", "the node's route to 192.168.50.9");
}

#[test]
fn routes_go_with_their_pods_and_the_link_with_the_last() {
    let node = Node::new();
    let pods = node.host.sandboxes("pod", 20);
    let pooled = merged(network("macvlan", 0), json!({"ipam": pool(&["192.168.50.128/25"])}));
    let calls = in_parallel(&pods, 20, |pod| attach(pod, &pooled).0);
    let [child] = &shared_links(&node.host)[..] else { panic!("the node has one child") };
    let entries =
        || ["route", "neighbour"].map(|kind| items(&node.host.ip(&format!("-4 {kind} show dev {child}"))).count());
    assert_eq!(entries(), [20, 20]);
    // An edit of the config does not hide what ADD did.
    in_parallel(&calls[2..], 20, |call| call.clone().with("nodeAccess", false).del());
    assert_eq!(entries(), [2, 2]);
    pods[1].destroy();
    run_gc(&node.host, &pooled, &[&pods[0].name]);
    assert_eq!(entries(), [1, 1]);
    calls[0].must("CHECK");
    pods[0].destroy();
    run_gc(&node.host, &pooled, &[]);
    assert_nothing_is_left(&node.host);
}

#[test]
fn a_late_del_leaves_the_route_of_the_addresss_next_holder() {
    let node = Node::new();
    let (lost, next) = (node.pod("lost"), node.pod("next"));
    let (late, _) = attach(&lost, &network("macvlan", 9));
    lost.sh("ip link del net1");
    attach(&next, &merged(network("macvlan", 9), json!({"name": "renamed"})));
    late.del();
    assert_connected(&node.host, &next, POD);
}

#[test]
fn add_makes_again_what_went_with_the_parent_or_with_a_reboot() {
    let node = Node::new();
    let pod = node.pod("pod");
    let call = Cni::new(&pod, &network("macvlan", 9));
    call.add();
    // The IPv6 address is still tentative when ADD runs.
    let replace_parent =
        "ip link del eth1; ip link add eth1 type veth peer name eth0 netns lan; ip -n lan link set eth0 up
        ip address add 192.168.50.2/24 dev eth1; ip address add fd50::2/64 dev eth1; ip link set eth1 up";
    // A reboot also empties /run.
    for script in [replace_parent, &format!("{replace_parent}; rm -r /run/cni/braid")] {
        node.host.sh(script);
        added(call.clone()).0.must("CHECK");
        assert_connected(&node.host, &pod, POD);
    }
    node.host.sh("ip link del eth1");
    call.del();
    assert_nothing_is_left(&node.host);
}

#[test]
fn a_key_that_cannot_work_is_named_and_leaves_nothing() {
    let node = Node::new();
    let pod = node.pod("pod");
    let unroutable =
        merged(pool(&["192.168.50.128/25"]), json!({"routes": [{"dst": "10.9.0.0/16", "gw": "10.8.0.1"}]}));
    for (keys, reason) in [
        (json!({"mode": "private"}), "nodeAccess needs mode \"bridge\""),
        (json!({"linkInContainer": true}), "nodeAccess needs a master on the node"),
        (json!({"ipam": {}}), "nodeAccess needs the pod to have an address"),
        (json!({"nodeAccess": "yes"}), "nodeAccess"),
        (json!({"vlanId": 5000}), "vlanId 5000 is outside 1 to 4094"),
        (json!({"vlanId": -1}), "vlanId"),
        (json!({"master": "lo"}), "(on master \"lo\") (nodeAccess)"),
        (json!({"ipam": unroutable}), "10.9.0.0/16"),
    ] {
        let call = Cni::new(&pod, &merged(network("macvlan", 9), keys));
        assert_fails(&call, "ADD", reason);
        assert_nothing_is_left(&node.host);
        assert_eq!(pod.links(), [""; 0]);
        call.del();
    }
}

#[test]
fn node_cleanup_deletes_only_the_links_that_braid_made() {
    let node = Node::new();
    attach(&node.pod("pod"), &network("macvlan", 9));
    node.host.sh("ip link add link eth1 name braid-mine type macvlan");
    let before = shared_links(&node.host);
    let clean =
        |flags| node.host.sh(&format!("{:?} --conf-dir /run/none --bin-dir /run/none {flags}", braid("node-cleanup")));
    assert_eq!(clean("--dry-run").trim(), format!("delete link {}", before[0]));
    assert_eq!(shared_links(&node.host), before);
    clean("");
    assert_eq!(shared_links(&node.host), ["braid-mine"]);
}
