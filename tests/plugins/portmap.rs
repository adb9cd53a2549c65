//! `portmap`, on both back ends.

use std::net::UdpSocket;

use braid_testkit::{Cni, Sandbox, in_parallel, wait_until};
use serde_json::{Value, json};

use crate::rig::{
    BACKENDS, Endpoint, Node, added, assert_fails, attach, chain, config, merged, pool, routed_bridge, rules,
};

fn forwarding(port: u16, keys: Value) -> Value {
    let mappings = json!([{"HostPort": port, "ContainerPort": 80, "Protocol": "TCP"}]);
    merged(config("portmap", json!({"runtimeConfig": {"portMappings": mappings}})), keys)
}

fn pod_on_bridge(node: &Node, name: &str) -> (Sandbox, Value) {
    let pod = node.pod(name);
    let result = attach(&pod, &routed_bridge(json!({"hairpinMode": true}))).1;
    (pod, result)
}

#[test]
fn a_host_port_answers_the_lan_and_localhost_until_del() {
    for backend in BACKENDS {
        let node = Node::new();
        let (pod, result) = pod_on_bridge(&node, "pod");
        let (call, passed) = chain(&pod, &result, &forwarding(8080, json!({"backend": backend})));
        assert_eq!(passed, result);
        assert_eq!(node.lan.source_seen_by("192.168.50.2:8080", &pod, 80), "192.168.50.1");
        assert_eq!(node.lan.source_seen_by("[fd50::2]:8080", &pod, 80), "fd50::1");
        assert_eq!(node.host.source_seen_by("127.0.0.1:8080", &pod, 80), "10.1.0.1");
        assert_eq!(pod.source_seen_by("192.168.50.2:8080", &pod, 80), "10.1.0.1");
        call.must("CHECK");
        // The other back end is now the chosen one.
        call.clone().with("backend", if backend == "iptables" { "nftables" } else { "iptables" }).del();
        assert_eq!(node.lan.try_connect("192.168.50.2:8080", &pod, 80), None);
        assert_fails(&call, "CHECK", "are missing");
    }
}

#[test]
fn masq_all_hides_every_client_and_host_ip_limits_the_address() {
    for backend in BACKENDS {
        let node = Node::new();
        let (pod, result) = pod_on_bridge(&node, "pod");
        let mappings = json!([{"hostPort": 8080, "containerPort": 80, "hostIP": "192.168.50.2"}]);
        let keys = json!({"backend": backend, "masqAll": true, "runtimeConfig": {"portMappings": mappings}});
        chain(&pod, &result, &config("portmap", keys)).0.must("CHECK");
        assert_eq!(node.lan.source_seen_by("192.168.50.2:8080", &pod, 80), "10.1.0.1");
        assert_eq!(node.host.try_connect("10.1.0.1:8080", &pod, 80), None);
        assert_eq!(node.lan.try_connect("[fd50::2]:8080", &pod, 80), None);
    }
}

#[test]
fn conditions_bind_only_their_own_pod() {
    let not_from_lan = [
        json!(["!", "-s", "192.168.50.1", "-m", "comment", "--comment", "two \"words\""]),
        json!(["ip", "saddr", "!=", "192.168.50.1"]),
    ];
    for (backend, conditions) in BACKENDS.into_iter().zip(not_from_lan) {
        let node = Node::new();
        let ((open, open_result), (closed, closed_result)) =
            (pod_on_bridge(&node, "open"), pod_on_bridge(&node, "closed"));
        chain(&open, &open_result, &forwarding(8080, json!({"backend": backend})));
        let (call, _) =
            chain(&closed, &closed_result, &forwarding(8081, json!({"backend": backend, "conditionsV4": conditions})));
        assert_eq!(node.lan.source_seen_by("192.168.50.2:8080", &open, 80), "192.168.50.1");
        assert_eq!(node.host.source_seen_by("127.0.0.1:8081", &closed, 80), "10.1.0.1");
        assert_eq!(node.lan.try_connect("192.168.50.2:8081", &closed, 80), None);
        call.must("CHECK");
        call.del();
        assert!(!rules(&node.host).contains("8081"));
    }
}

#[test]
fn a_udp_flow_that_began_before_the_pod_reaches_it() {
    let node = Node::new();
    let ((first, first_result), (pod, result)) = (pod_on_bridge(&node, "first"), pod_on_bridge(&node, "pod"));
    let udp = config(
        "portmap",
        json!({"runtimeConfig": {"portMappings": [{"hostPort": 53, "containerPort": 53, "protocol": "udp"}]}}),
    );
    let client = node.lan.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    for (pod, result) in [(first, first_result), (pod, result)] {
        let server = pod.enter(|| UdpSocket::bind("0.0.0.0:53").unwrap());
        server.set_nonblocking(true).unwrap();
        let (call, _) = chain(&pod, &result, &udp);
        wait_until("a datagram", || client.send_to(b"?", "192.168.50.2:53").is_ok() && server.recv(&mut [0]).is_ok());
        call.del();
    }
}

#[test]
fn del_leaves_the_pods_other_attachments_alone() {
    for (backend, second_network) in BACKENDS.into_iter().flat_map(|backend| [(backend, "net"), (backend, "other")]) {
        let node = Node::new();
        let (pod, result) = pod_on_bridge(&node, "pod");
        let (first, _) = chain(&pod, &result, &forwarding(8080, json!({"backend": backend})));
        let bridge = config(
            "bridge",
            json!({"name": "second", "bridge": "br2", "isGateway": true, "ipam": pool(&["10.2.0.0/24"])}),
        );
        let result = Cni::new(&pod, &bridge).ifname("net2").add();
        let ports = forwarding(8081, json!({"backend": backend, "name": second_network, "prevResult": result}));
        let (second, _) = added(Cni::new(&pod, &ports).ifname("net2"));
        first.del();
        first.del();
        assert_eq!(node.host.source_seen_by("127.0.0.1:8081", &pod, 80), "10.2.0.1");
        assert!(!rules(&node.host).contains("8080"));
        second.with("runtimeConfig", Value::Null).with("prevResult", Value::Null).del();
        assert!(!rules(&node.host).contains("8081"));
    }
}

#[test]
fn simultaneous_first_pods_make_each_shared_rule_once() {
    for (backend, shared) in BACKENDS.into_iter().zip(["-A PREROUTING", "jump hostports\n"]) {
        let node = Node::new();
        let pod = node.pod("pod");
        let calls = in_parallel(&Vec::from_iter(2..14), 12, |n| {
            let result = json!({"ips": [{"address": format!("10.1.0.{n}/24")}]});
            let ports = forwarding(8000 + n, json!({"backend": backend, "prevResult": result}));
            added(Cni::new(&pod, &ports).env("CNI_CONTAINERID", &format!("pod{n}"))).0
        });
        assert_eq!(rules(&node.host).matches(shared).count(), 1);
        in_parallel(&calls, 12, |call| (call.must("CHECK"), call.del()));
        assert!(!rules(&node.host).contains("10.1.0."));
    }
}

#[test]
fn each_variant_of_the_nodes_programs_gets_one_writing_transaction() {
    for (programs, listing) in [
        ("iptables=iptables-legacy iptables-restore=iptables-legacy-restore", "iptables-legacy-save"),
        ("iptables=iptables-nft iptables-restore=iptables-nft-restore nft=nft", "iptables-nft-save"),
        ("nft=nft", "nft list table ip cni_hostport"),
    ] {
        let node = Node::new();
        let pod = node.pod("pod");
        for (name, real) in programs.split(' ').filter_map(|pair| pair.split_once('=')) {
            let recorder = format!(
                "#!/bin/sh\nPATH=/usr/sbin:/usr/bin:/sbin:/bin\ninput=$(cat)\n\
                 if echo \"$input\" | grep -qE '^(-[AIDNX]|add|delete) '; then echo >>/run/writes; fi\n\
                 printf '%s\\n' \"$input\" | {real} \"$@\"\n"
            );
            node.host.write(&format!("/run/bin/{name}"), recorder);
        }
        let result = attach(&pod, &routed_bridge(json!({"ipam": pool(&["10.1.0.0/24"])}))).1;
        let (call, _) = added(Cni::new(&pod, &forwarding(8080, json!({"prevResult": result}))).env("PATH", "/run/bin"));
        assert!(node.host.sh(listing).contains("8080"), "{programs}");
        assert_eq!(node.lan.source_seen_by("192.168.50.2:8080", &pod, 80), "192.168.50.1");
        call.must("CHECK");
        call.del();
        assert!(!node.host.sh(listing).contains("8080"), "{programs}");
        assert_eq!(node.host.read("/run/writes").unwrap(), "\n\n", "one for ADD and one for DEL, with {programs}");
    }
}

#[test]
fn an_external_chain_does_the_marking() {
    let node = Node::new();
    let (pod, result) = pod_on_bridge(&node, "pod");
    node.host.sh("for tables in iptables ip6tables; do
        $tables -t nat -N KUBE-MARK-MASQ; $tables -t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
        $tables -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
    done");
    chain(&pod, &result, &forwarding(8080, json!({"externalSetMarkChain": "KUBE-MARK-MASQ"})));
    assert_eq!(node.host.source_seen_by("127.0.0.1:8080", &pod, 80), "10.1.0.1");
    assert!(!rules(&node.host).contains("CNI-HOSTPORT-SETMARK"));
}
