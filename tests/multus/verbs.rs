//! CHECK, GC and STATUS, and the rest of the daemon's socket.

use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::{Cni, wait_until};
use serde_json::{Value, json};

use crate::node::{API, NETWORKS, Node, PRIMARY, Pod};

/// The body of a request on the socket, as upstream's clients make it: without `CNI_PATH`.
pub fn request(pod: &Pod, verb: &str, ifname: &str, config: &Value) -> Value {
    let env = json!({"CNI_COMMAND": verb, "CNI_CONTAINERID": pod.id, "CNI_NETNS": pod.sandbox.netns(),
        "CNI_IFNAME": ifname, "CNI_ARGS": pod.args});
    json!({"env": env, "config": BASE64.encode(config.to_string())})
}

fn use_stand_in_primary(node: &Node) {
    let config = json!({"cniVersion": "1.1.0", "name": "primary", "plugins": [node.stand_in("main")]});
    node.host.write(PRIMARY, config.to_string());
}

#[test]
fn check_covers_every_network_with_or_without_the_daemon() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let pod = node.pod("p", "lan,lan");
    assert_eq!(pod.cni.must_fail("CHECK").code, 3);
    pod.cni.add();
    pod.cni.must("CHECK");
    pod.sandbox.sh("ip address flush dev net2");
    let error = pod.cni.must_fail("CHECK");
    assert!(error.msg.ends_with("/lan, interface net2)"), "{error:?}");
    daemon.kill();
    assert_eq!(pod.cni.must_fail("CHECK"), error);
}

#[test]
fn gc_deletes_forgotten_sandboxes_and_tells_each_network_what_is_left() {
    let node = Node::new();
    use_stand_in_primary(&node);
    let _daemon = node.daemon(&json!({}));
    let gc =
        |valid: &Value| Cni::on(&node.host, &node.runtime_config()).with("cni.dev/valid-attachments", valid.clone());
    gc(&json!([])).must("GC");

    node.network("lan", &node.macvlan(1));
    node.stand_in_network("extra");
    node.network("exempt", &json!({"cniVersion": "1.1.0", "disableGC": true, "plugins": [node.stand_in("exempt")]}));
    let (live, forgotten) = (node.pod("live", "lan,extra"), node.pod("forgotten", "lan,extra,exempt"));
    live.cni.add();
    forgotten.cni.add();
    forgotten.sandbox.destroy();
    let valid = json!([{"containerID": live.id, "ifname": "eth0"}, {"containerID": "before-multus", "ifname": "eth0"}]);
    gc(&valid).must("GC");

    assert_eq!((node.leases(), live.sandbox.links()), (vec!["lan/192.168.1.2".into()], vec!["net1".into()]));
    assert!(node.history().ends_with("exempt ADD, extra DEL, main DEL, main GC, extra GC"), "{}", node.history());
    let told = |kind: &str| node.call(kind, "GC")["input"]["cni.dev/valid-attachments"].clone();
    assert_eq!((told("main"), told("extra")), (valid, json!([{"containerID": live.id, "ifname": "net2"}])));
}

#[test]
fn status_asks_the_networks_that_every_pod_needs_and_keeps_their_code() {
    let node = Node::new();
    use_stand_in_primary(&node);
    node.stand_in_network("everyone");
    let mut daemon = node.daemon(&json!({"multusNamespace": node.name, "defaultNetworks": ["everyone"]}));
    let cni = Cni::on(&node.host, &node.runtime_config());
    cni.must("STATUS");
    assert_eq!(node.history(), "main STATUS, everyone STATUS");

    node.set_behaviour("main.STATUS.fails", r#"{"code": 51, "msg": "no uplink"}"#);
    let error = cni.must_fail("STATUS");
    assert_eq!((error.code, error.msg.as_str()), (51, "no uplink (network primary)"));
    let body = request(&node.pod("p", ""), "STATUS", "", &node.runtime_config());
    let (status, reply) = node.socket("POST", "/cni", &body.to_string());
    assert_eq!((status, &serde_json::from_str::<Value>(&reply).unwrap()["code"]), (400, &json!(51)));

    // A runtime that asks at boot, before the daemon can have started, must get an answer.
    daemon.kill();
    assert_eq!(cni.must_fail("STATUS"), error);
    node.clear_behaviour("main.STATUS.fails");
    cni.must("STATUS");
}

#[test]
fn a_default_network_that_is_full_or_missing_fails_its_pods_and_not_the_node() {
    let node = Node::new();
    node.stand_in_network("everyone");
    let _daemon = node.daemon(&json!({"multusNamespace": node.name, "defaultNetworks": ["everyone"]}));
    let status = Cni::on(&node.host, &node.runtime_config()).with("cniVersion", "1.1.0");
    for verb in ["ADD", "STATUS"] {
        node.set_behaviour(&format!("everyone.{verb}.fails"), r#"{"code": 50, "msg": "the range is full"}"#);
    }
    status.must("STATUS");
    assert!(node.pod("p", "").cni.must_fail("ADD").msg.starts_with("the range is full"));

    node.set_behaviour("everyone.STATUS.fails", r#"{"code": 51, "msg": "no uplink"}"#);
    assert_eq!(status.must_fail("STATUS").code, 51);
    API.must("DELETE", &node.network_path("everyone"), None);
    wait_until("the node to be ready without the network", || status.run("STATUS").answer.is_ok());
}

#[test]
fn the_socket_is_for_root_alone_and_answers_as_upstreams_shim_expects() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({"cniVersion": "0.3.1"}));
    let mode = |path: &str| node.host.path(path).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("/run/multus"), mode("/run/multus/multus.sock")), (0o700, 0o600));
    let cases = [
        ("POST", "/healthz", "null", 200),
        ("GET", "/readyz", "", 200),
        ("GET", "/cni", "", 405),
        ("GET", "/other", "", 404),
        ("POST", "/cni", "{", 400),
        ("POST", "/delegate", r#"{"env": {"CNI_COMMAND": "ADD"}, "config": "!"}"#, 400),
    ];
    for (method, path, body, expected) in cases {
        assert_eq!(node.socket(method, path, body).0, expected, "{method} {path}");
    }

    let send =
        |pod: &Pod, verb| node.socket("POST", "/cni", &request(pod, verb, "", &node.runtime_config()).to_string());
    let pod = node.pod("p", "");
    let reply: Value = serde_json::from_str(&send(&pod, "ADD").1).unwrap();
    assert_eq!(reply["Result"]["cniVersion"], "1.1.0");
    assert_eq!(reply["Result"]["ips"][0]["address"], pod.sandbox.addresses("eth0")[0]);
    assert_eq!(send(&pod, "DEL"), (200, String::new()));
    let (status, text) = send(&node.pod("bad", "missing"), "ADD");
    assert!(status == 400 && text.starts_with("cannot find"), "{text}");
    node.wait_for_metric(r#"multus_server_request_total{handler="/cni",code="200",method="post"} 2"#);
    node.wait_for_metric(r#"multus_server_request_total{handler="NotFound",code="404",method="get"} 1"#);
}

#[test]
fn delegate_attaches_one_network_which_the_sandboxs_del_then_removes() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({"cniVersion": "0.3.1", "namespaceIsolation": true}));
    let pod = node.pod("p", "");
    pod.cni.add();
    let config = json!({"cniVersion": "1.0.0", "name": "plugged", "plugins": [node.macvlan(1)]});
    let send = |verb: &str, ifname: &str, address: &str| {
        let mut body = request(&pod, verb, ifname, &config);
        body["interfaceAttributes"] = json!({"ips": [address]});
        node.socket("POST", "/delegate", &body.to_string())
    };
    for (verb, ifname, address) in [
        ("ADD", "x", "192.168.1.7"),
        ("ADD", "y", "192.168.1.8"),
        ("CHECK", "x", "192.168.1.7"),
        ("DEL", "y", "192.168.1.8"),
    ] {
        let (status, reply) = send(verb, ifname, address);
        assert_eq!(status, 200, "{verb} {ifname}: {reply}");
    }
    assert_eq!((pod.sandbox.addresses("x"), pod.sandbox.links().len()), (vec!["192.168.1.7/24".into()], 2));
    pod.wait_for_event("Add x [192.168.1.7/24] from plugged");
    assert_eq!(pod.status_summary(), "primary@eth0");

    pod.annotate(NETWORKS, "kube-system/plugged@z");
    assert!(send("ADD", "z", "192.168.1.9").1.starts_with("namespace isolation enabled"));
    pod.cni.del();
    node.assert_clean();
}
