//! `firewall`, on iptables and on a real firewalld.

use braid_testkit::{Cni, Daemon, unpacked, wait_until};
use serde_json::{Value, json};

use crate::rig::{Endpoint, Node, added, assert_fails, attach, chain, config, pool, routed_bridge, rules, run_gc};

#[test]
fn a_pod_gets_out_through_a_closed_node_and_the_admin_chain_outranks_it() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
    node.lan.sh("ip route add default via 192.168.50.2; ip route add default via fd50::2");
    let result = attach(&pod, &routed_bridge(json!({}))).1;
    assert!(!pod.pings("192.168.50.1"));
    let (call, _) = chain(&pod, &result, &config("firewall", json!({})));
    pod.reaches("192.168.50.1");
    pod.reaches("fd50::1");
    assert_eq!(node.lan.try_connect("10.1.0.2:80", &pod, 80), None);
    node.host.sh("iptables -A CNI-ADMIN -j DROP");
    assert!(!pod.pings("192.168.50.1"));
    call.must("CHECK");
    call.clone().with("prevResult", Value::Null).del();
    assert!(!rules(&node.host).contains("10.1.0.2"));
    assert_fails(&call, "CHECK", "are missing");
}

#[test]
fn same_bridge_keeps_other_bridges_out() {
    let node = Node::new();
    let join = |name, bridge: u8| {
        let pod = node.pod(name);
        let ipam = pool(&[&format!("10.{bridge}.0.0/24")]);
        let result = attach(
            &pod,
            &routed_bridge(json!({"name": format!("n{bridge}"), "bridge": format!("br{bridge}"), "ipam": ipam})),
        )
        .1;
        (pod, result)
    };
    let pods = [join("one", 1), join("neighbour", 1), join("unrelated", 2)];
    let one = &pods[0].0;
    one.reaches("10.2.0.2");
    for (pod, result) in &pods {
        chain(pod, result, &config("firewall", json!({"ingressPolicy": "same-bridge"})));
    }
    one.reaches("10.1.0.3");
    assert!(!one.pings("10.2.0.2"));
}

#[test]
fn isolated_keeps_out_the_pods_own_bridge_too() {
    let node = Node::new();
    let (one, two) = (node.pod("one"), node.pod("two"));
    let result = attach(&one, &routed_bridge(json!({}))).1;
    attach(&two, &routed_bridge(json!({})));
    // Routed through the node, so that the test does not depend on br_netfilter.
    node.host.sh("cd /proc/sys/net/ipv4/conf; echo 0 | tee all/send_redirects cni0/send_redirects");
    one.sh("ip route add 10.1.0.3 via 10.1.0.1");
    one.reaches("10.1.0.3");
    chain(&one, &result, &config("firewall", json!({"ingressPolicy": "isolated"})));
    one.reaches("10.1.0.1");
    assert!(!one.pings("10.1.0.3"));
}

#[test]
fn an_ipv4_pod_needs_no_ip6tables_and_a_late_del_spares_the_addresss_next_holder() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host.sh("mkdir /run/bin; ln -s $(command -v iptables) $(command -v iptables-restore) /run/bin");
    let firewall = config("firewall", json!({"prevResult": {"ips": [{"address": "10.1.0.2/24"}]}}));
    let admit = |id| added(Cni::new(&pod, &firewall).env("CNI_CONTAINERID", id).env("PATH", "/run/bin")).0;
    let (old, new) = (admit("old"), admit("new"));
    old.del();
    old.del();
    new.must("CHECK");
    new.del();
    assert!(!rules(&node.host).contains("10.1.0.2"));
}

#[test]
fn gc_keeps_the_rules_while_a_valid_attachment_has_no_record() {
    let node = Node::new();
    let pod = node.pod("pod");
    let firewall = config("firewall", json!({"prevResult": {"ips": [{"address": "10.1.0.2/24"}]}}));
    added(Cni::new(&pod, &firewall).env("CNI_CONTAINERID", "old"));
    // Stands in for upstream's DEL of "old" and its ADD of "new" on that address, which leave the same rules and record.
    run_gc(&node.host, &firewall, &["new"]);
    assert!(rules(&node.host).contains("10.1.0.2"));
    run_gc(&node.host, &firewall, &[]);
    assert!(!rules(&node.host).contains("10.1.0.2"));
}

#[test]
fn a_running_firewalld_gets_the_pods_addresses() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &routed_bridge(json!({}))).1;
    let firewall = config("firewall", json!({"prevResult": result}));
    assert_fails(&Cni::new(&pod, &firewall).with("backend", "firewalld"), "ADD", "firewalld is not running");

    let unpacked = unpacked("firewalld").display().to_string();
    node.host.sh(&format!(
        "mount -t overlay -o lowerdir={unpacked}/usr:/usr overlay /usr; cp -r {unpacked}/etc/firewalld /etc; mkdir /run/dbus"
    ));
    node.host.write("/run/bus.conf", include_str!("fixtures/bus.conf"));
    let start = |words: &[&str]| {
        let mut command = node.host.command(words[0]);
        command.args(&words[1..]);
        Daemon::start(command)
    };
    let bus = start(&["dbus-daemon", "--config-file=/run/bus.conf", "--nofork", "--print-address"]);
    bus.wait_for_log("unix:path=");
    let _firewalld = start(&["firewalld", "--nofork", "--nopid"]);
    wait_until("firewalld", || node.host.try_sh("firewall-cmd --state").is_ok());
    let sources = || node.host.sh("firewall-cmd --zone trusted --list-sources").trim().to_owned();

    let (call, _) = added(Cni::new(&pod, &firewall));
    call.add();
    assert_eq!(sources(), "10.1.0.2/32 fd01::2/128");
    call.must("CHECK");
    call.del();
    call.del();
    assert_fails(&call, "CHECK", "are missing");
    assert_fails(&call.clone().with("firewalldZone", "absent"), "ADD", "INVALID_ZONE");
    call.add();
    run_gc(&node.host, &firewall, &[]);
    assert_eq!((sources(), node.host.files("/run/cni")), (String::new(), vec![]));
}
