//! `stableMac`. A StatefulSet's update and move, with a DHCP server, are in `cluster`.

use serde_json::{Value, json};

use crate::node::{Node, Pod};

fn stable(mut config: Value) -> Value {
    config["stableMac"] = true.into();
    config
}

fn mac_of(pod: &Pod, link: &str) -> Value {
    pod.sandbox.ip(&format!("link show {link}"))[0]["address"].take()
}

#[test]
fn the_mac_follows_the_pods_name_and_interface_and_a_requested_one_wins() {
    let node = Node::new();
    node.network("lan", &stable(json!({"cniVersion": "1.0.0", "plugins": [node.macvlan(1)]})));
    let _daemon = node.daemon(&json!({}));
    let start = |name: &str, networks: &str| {
        let pod = node.pod(name, networks);
        pod.cni.add();
        pod
    };
    let (first, other) = (start("db-0", "lan,lan"), start("db-1", "lan"));
    let macs = [mac_of(&first, "net1"), mac_of(&first, "net2")];
    assert!(macs[0] != macs[1] && !macs.contains(&mac_of(&other, "net1")), "{macs:?}");
    assert_eq!(first.status()[1]["mac"], macs[0]);
    first.cni.del();
    first.delete_object();
    first.sandbox.destroy();
    let successor = start("db-0", "lan,lan");
    assert_eq!([mac_of(&successor, "net1"), mac_of(&successor, "net2")], macs);

    let items =
        json!([{"name": "lan", "mac": "02:00:00:00:00:01"}, {"name": "lan", "cni-args": {"mac": "02:00:00:00:00:02"}}]);
    let fixed = start("fixed", &items.to_string());
    assert_eq!([mac_of(&fixed, "net1"), mac_of(&fixed, "net2")], ["02:00:00:00:00:01", "02:00:00:00:00:02"]);
}

#[test]
fn another_makers_plugin_gets_the_mac_both_ways_and_is_reported_if_it_ignores_it() {
    let node = Node::new();
    node.network("lan", &stable(node.stand_in("foreign")));
    let link = json!({"name": "net1", "sandbox": "/pod", "mac": "02:00:00:00:00:ee"});
    node.set_behaviour("foreign.result", json!({"interfaces": [link]}));
    let _daemon = node.daemon(&json!({}));
    let pod = node.pod("p", "lan");
    pod.cni.add();
    let call = node.call("foreign", "ADD");
    let mac = call["input"]["runtimeConfig"]["mac"].as_str().unwrap();
    assert!(call["args"].as_str().unwrap().contains(&format!("MAC={mac}")), "{call}");
    assert!(pod.wait_for_event("Warning SuspectNetworkConfig: stableMac had no effect").contains(mac));
}

#[test]
fn the_dhcp_client_id_follows_the_pods_name_unless_the_network_or_a_requested_mac_says_otherwise() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let provided = json!([{"option": "dhcp-client-identifier", "value": "x"}]);
    let cases = [
        (json!({"type": "dhcp"}), "", json!("pod-name")),
        (json!({"type": "dhcp", "clientID": "sandbox"}), "", json!("sandbox")),
        (json!({"type": "dhcp", "provide": provided}), "", Value::Null),
        (json!({"type": "dhcp"}), "02:00:00:00:00:01", Value::Null),
    ];
    for (index, (ipam, mac, expected)) in cases.into_iter().enumerate() {
        let (name, mut config) = (format!("n{index}"), stable(node.stand_in("link")));
        config["ipam"] = ipam;
        node.network(&name, &config);
        node.pod(&name, &json!([{"name": name, "mac": mac}]).to_string()).cni.add();
        assert_eq!(node.call("link", "ADD")["input"]["ipam"]["clientID"], expected, "{config}");
    }
}

#[test]
fn ipvlan_is_refused_with_both_named() {
    let node = Node::new();
    node.network("lan", &stable(json!({"cniVersion": "1.0.0", "type": "ipvlan"})));
    let _daemon = node.daemon(&json!({}));
    let pod = node.pod("p", "lan");
    let message = pod.cni.must_fail("ADD").msg;
    assert!(message.starts_with("stableMac cannot be used with ipvlan"), "{message}");
    pod.cni.del();
    node.assert_clean();
}
