//! `flannel`. flanneld is not run: the tests write its subnet file.

mod differential;

use std::path::Path;

use braid_testkit::{Cni, Host, braid_dir, in_parallel, wait_until};
use serde_json::{Value, json};

use crate::full_disk::fill;
use crate::lifecycle::node_state;
use crate::rig::{Endpoint, Node, added, assert_fails, attach, config, merged, reservations, run_gc};

pub const SUBNET_FILE: &str = "/run/flannel/subnet.env";
const DATA: &str = "/var/lib/cni/flannel";
pub const IPV4: &str =
    "FLANNEL_NETWORK=10.1.0.0/16\nFLANNEL_SUBNET=10.1.0.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=false\n";
const DUAL_STACK: &str = "FLANNEL_NETWORK=10.1.0.0/16\nFLANNEL_SUBNET=10.1.0.1/24\nFLANNEL_IPV6_NETWORK=fd01::/56\n\
                          FLANNEL_IPV6_SUBNET=fd01::1/64\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";

fn node_with(subnet_file: &str) -> Node {
    let node = Node::new();
    node.host.write(SUBNET_FILE, subnet_file);
    node
}

fn flannel(keys: Value) -> Value {
    config("flannel", keys)
}

/// A second flanneld's network, which shares the first one's `dataDir`.
fn second_network(node: &Node) -> Value {
    node.host.write("/run/flannel/second.env", IPV4.replace("10.1.", "10.2."));
    flannel(json!({"name": "second", "subnetFile": "/run/flannel/second.env", "delegate": {"bridge": "cni1"}}))
}

fn saved(host: &Host, name: &str) -> Value {
    serde_json::from_str(&host.read(&format!("{DATA}/{name}")).unwrap()).unwrap()
}

/// The saved configs, and all that the delegates hold on the node.
fn traces(node: &Node) -> Vec<String> {
    [node.host.files(DATA), node_state(node)].concat()
}

/// A stand-in delegate. It logs each verb with the saved files at that moment, and fails if `/run/fail-VERB` exists.
fn recording_delegate(pod: &braid_testkit::Sandbox) -> Cni {
    let script = r#"#!/bin/sh
cat >/run/stdin
echo $CNI_COMMAND $(ls /var/lib/cni/flannel) >>/run/calls
if [ -e /run/fail-$CNI_COMMAND ]; then echo '{"code": 101, "msg": "the switch is offline"}'; exit 1; fi
if [ $CNI_COMMAND = ADD ]; then echo '{"ips": [{"address": "10.1.0.2/24"}]}'; fi
"#;
    pod.host.write("/run/bin/recorder", script);
    Cni::new(pod, &flannel(json!({"delegate": {"type": "recorder"}}))).path(&[braid_dir(), Path::new("/run/bin")])
}

#[test]
fn pods_of_two_nodes_reach_each_other_in_both_families() {
    let node = node_with(&format!("\u{feff}{}", DUAL_STACK.replace('\n', "\r\n")));
    let pod = node.pod("pod");
    let (call, _) = attach(&pod, &flannel(json!({"delegate": {"hairpinMode": true}})));
    assert_eq!(pod.ip("link show net1")[0]["mtu"], 1450);
    // The LAN stands for another node's pod, with the routes that flanneld's host-gw back end would add.
    node.lan.sh("ip link set lo up; ip address add 10.1.9.2/32 dev lo; ip address add fd01:0:0:9::2/128 dev lo
        ip route add 10.1.0.0/24 via 192.168.50.2; ip route add fd01::/64 via fd50::2");
    node.host.sh("ip route add 10.1.9.0/24 via 192.168.50.1; ip route add fd01:0:0:9::/64 via fd50::1");
    assert_eq!(pod.source_seen_by("10.1.9.2:80", &node.lan, 80), "10.1.0.2");
    assert_eq!(pod.source_seen_by("[fd01:0:0:9::2]:80", &node.lan, 80), "fd01::2");

    call.must("CHECK");
    assert_fails(&call, "ADD", "\"net1\" already exists");
    node.host.sh(&format!("rm {SUBNET_FILE}"));
    call.must("CHECK");
    pod.sh("ip address del 10.1.0.2/24 dev net1");
    assert_fails(&call, "CHECK", "10.1.0.2");
    call.del();
    assert_eq!((traces(&node), pod.links()), (vec![], vec![]));
}

#[test]
fn add_and_status_say_what_is_wrong_with_the_subnet_file() {
    let node = Node::new();
    let call = Cni::new(&node.pod("pod"), &flannel(json!({})));
    node.host.write("/run/whole", IPV4);
    node.host.sh("mkdir /run/flannel");
    for (make, code, cause) in [
        (":", 11, "flanneld has not written \"/run/flannel/subnet.env\""),
        ("touch subnet.env", 11, "it lacks FLANNEL_NETWORK or FLANNEL_IPV6_NETWORK"),
        ("head -c -3 /run/whole >subnet.env", 11, "it lacks FLANNEL_IPMASQ"),
        ("sed s,/24,, /run/whole >subnet.env", 7, "FLANNEL_SUBNET \"10.1.0.1\" is not a CIDR"),
        ("truncate -s 1M subnet.env", 5, "larger than"),
        ("mkdir subnet.env", 7, "is not a regular file"),
        ("mkfifo subnet.env", 7, "is not a regular file"),
    ] {
        node.host.sh(&format!("cd /run/flannel; rm -rf subnet.env; {make}"));
        for (verb, code) in [("ADD", code), ("STATUS", 50)] {
            let error = call.must_fail(verb);
            assert!(error.code == code && error.msg.contains(cause) && error.msg.contains(SUBNET_FILE), "{error:?}");
        }
        call.del();
    }
    assert_eq!(traces(&node), [""; 0]);
    node.host.write(SUBNET_FILE, IPV4);
    call.must("STATUS");
    assert_eq!(call.with("delegate", json!({"type": "absent"})).must_fail("STATUS").code, 50);
}

#[test]
fn a_refused_add_leaves_nothing_and_its_del_succeeds() {
    let node = node_with(IPV4);
    let pod = node.pod("pod");
    for (keys, cause) in [
        (json!({"delegate": {"name": "other"}}), "delegate.name"),
        (json!({"delegate": []}), "delegate"),
        (json!({"delegate": {"type": "brigde"}}), "\"brigde\" is not installed"),
        (json!({"delegate": {"type": "flannel"}}), "would call itself"),
        (json!({"delegate": {"vlan": 5000}}), "vlan 5000"),
        (json!({"ipam": {"type": "flannel"}}), "would call itself"),
        (json!({"ipam": {"type": "host-lokal"}}), "\"host-lokal\" is not installed"),
        (json!({"ipam": {"routes": [{"dst": "10.9.0.0/16", "gw": "192.0.2.1"}]}}), "192.0.2.1"),
        (json!({"dataDir": SUBNET_FILE}), SUBNET_FILE),
        (json!({"dataDir": "/run/flannel/subnet.env/below"}), "subnet.env/below"),
        (json!({"dataDir": 1}), "dataDir"),
    ] {
        let call = Cni::new(&pod, &flannel(keys));
        assert_fails(&call, "ADD", cause);
        assert_eq!((traces(&node), pod.links()), (vec![], vec![]), "{cause}");
        call.del();
    }
    node.host.write("/var/lib/cni/other", "kept");
    let call = Cni::new(&pod, &flannel(json!({}))).env("CNI_CONTAINERID", "../other");
    assert_eq!(["ADD", "DEL"].map(|verb| call.must_fail(verb).code), [4, 4]);
    assert_eq!(node.host.read("/var/lib/cni/other").unwrap(), "kept");
}

#[test]
fn the_config_is_saved_before_the_delegate_runs_and_kept_until_its_del_succeeds() {
    let node = node_with(IPV4);
    let call = recording_delegate(&node.pod("pod"));
    node.host.sh("touch /run/fail-ADD");
    assert_eq!(call.must_fail("ADD").code, 101);
    assert_eq!(node.host.files(DATA), [""; 0]);
    node.host.sh("mv /run/fail-ADD /run/fail-DEL");
    let (call, result) = added(call);
    assert_eq!(node.host.sh(&format!("stat -c %a {DATA} {DATA}/pod")), "700\n600\n");
    assert_fails(&call, "DEL", "the switch is offline (/var/lib/cni/flannel/pod)");
    node.host.sh("rm /run/fail-DEL");
    node.host.write(SUBNET_FILE, IPV4.replace("10.1.", "10.7."));
    call.with("delegate", json!({"type": "bridge"})).del();
    assert_eq!(node.host.read("/run/calls").unwrap(), "ADD pod\nDEL pod\nADD pod\nDEL pod\nDEL pod\n");
    let given: Value = serde_json::from_str(&node.host.read("/run/stdin").unwrap()).unwrap();
    assert_eq!((&given["ipam"]["ranges"], &given["prevResult"]), (&json!([[{"subnet": "10.1.0.0/24"}]]), &result));
    assert_eq!(traces(&node), [""; 0]);
}

#[test]
fn two_attachments_of_one_pod_are_deleted_in_either_order_and_on_a_full_disk() {
    for (same_network, first_goes_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let node = node_with(IPV4);
        let pod = node.pod("pod");
        // ptp lets both have a route to one flannel network.
        let first = flannel(if same_network { json!({"delegate": {"type": "ptp"}}) } else { json!({}) });
        let second = if same_network { first.clone() } else { second_network(&node) };
        let mut calls = [("eth0", first), ("net1", second)]
            .map(|(ifname, config)| (ifname, added(Cni::new(&pod, &config).ifname(ifname)).0));
        assert_eq!(node.host.files(DATA), ["pod", "pod@eth0"]);
        if !first_goes_first {
            calls.reverse();
        }
        let [(_, gone), (ifname, kept)] = calls;
        fill(&node.host);
        gone.del();
        gone.del();
        assert_eq!((node.host.files(DATA), reservations(&node.host).len()), (vec!["pod".to_owned()], 1));
        assert_eq!(saved(&node.host, "pod")["braidInterface"], ifname);
        kept.must("CHECK");
        kept.del();
        assert_eq!((traces(&node), pod.links()), (vec![], vec![]));
    }
}

#[test]
fn attachments_of_one_pod_at_once_each_keep_their_record() {
    let node = node_with(IPV4);
    let call = recording_delegate(&node.pod("pod"));
    let calls: Vec<_> = (0..8).map(|n| call.clone().ifname(&format!("net{n}"))).collect();
    in_parallel(&calls, 8, Cni::add);
    assert_eq!(node.host.files(DATA).len(), 8);
    in_parallel(&calls, 8, Cni::del);
    assert_eq!(traces(&node), [""; 0]);
}

#[test]
fn del_frees_everything_wherever_an_add_or_a_del_was_killed() {
    let node = node_with(IPV4);
    let pod = node.pod("pod");
    let call = Cni::new(&pod, &flannel(json!({})));
    for (verb, whole) in ["ADD", "DEL"].map(|verb| (verb, call.timed(verb).1)) {
        for step in 0..8 {
            if verb == "DEL" {
                call.add();
            }
            let mut child = call.spawn(verb);
            std::thread::sleep(whole.min(std::time::Duration::from_millis(300)) * step / 8);
            child.kill().unwrap();
            child.wait().unwrap();
            // The delegate dies a moment later, and until then may still change something.
            wait_until("a DEL to leave nothing", || {
                call.del();
                let left = node_state(&node);
                (node.host.files(DATA), pod.links()) == (vec![], vec![])
                    && left.iter().all(|trace| trace.ends_with(".lock") || trace.ends_with(".tmp"))
            });
        }
    }
}

#[test]
fn an_add_frees_what_an_unfinished_attachment_of_its_interface_holds() {
    let node = node_with(IPV4);
    let pod = node.pod("pod");
    attach(&pod, &second_network(&node));
    pod.sh("ip link del net1");
    attach(&pod, &flannel(json!({})));
    assert_eq!((node.host.files(DATA), reservations(&node.host)), (vec!["pod".into()], vec!["net/10.1.0.2".into()]));
}

#[test]
fn gc_frees_only_the_networks_lost_attachments_and_needs_no_subnet_file() {
    let node = node_with(IPV4);
    let (network, live, lost) = (flannel(json!({})), node.pod("live"), node.pod("lost"));
    let (call, _) = attach(&live, &network);
    Cni::new(&lost, &second_network(&node)).ifname("net2").add();
    node.host.write(&format!("{DATA}/notes.txt"), "kept");
    let before = traces(&node);
    attach(&lost, &network);
    lost.destroy();
    node.host.sh(&format!("rm {SUBNET_FILE}"));
    run_gc(&node.host, &network, &["live"]);
    assert_eq!(traces(&node), before);
    assert_eq!(saved(&node.host, "lost")["name"], "second");
    call.must("CHECK");
}

#[test]
fn what_multus_hands_down_reaches_the_delegate() {
    let node = node_with(IPV4);
    let pod = node.pod("pod");
    let keys = json!({"interfaceMac": "02:00:00:00:00:07", "ipamClaim": {"name": "vm", "migrationTarget": false}});
    attach(&pod, &flannel(keys.clone()));
    assert_eq!(pod.ip("link show net1")[0]["address"], keys["interfaceMac"]);
    let given = saved(&node.host, "pod");
    assert_eq!(merged(given.clone(), keys), given);
}
