//! Taking over from upstream, and handing back. The fixtures are what Multus v4.3.0 wrote for one pod.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::{Cni, Daemon, project};
use serde_json::{Value, json};

use crate::hot_plug;
use crate::node::{API, NETWORKS, Node, PRIMARY, STATE, STATUS};
use crate::verbs::request;

const SANDBOX: &str = "12fc357497d77971ff10824f7e6a2974cfaa879f69e6b742eb2a7d12cc0af691";

fn upstream_file(name: &str) -> Value {
    let text = std::fs::read(project().join("tests/multus/fixtures/upstream").join(name)).unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn unpack(bytes: &Value) -> Value {
    serde_json::from_slice(&BASE64.decode(bytes.as_str().unwrap()).unwrap()).unwrap()
}

#[test]
fn a_pod_that_upstream_added_is_deleted_whole_even_if_either_kind_of_file_is_lost() {
    for lost in ["nothing", "results", SANDBOX] {
        let node = Node::new();
        ["bridge", "portmap", "macvlan"].iter().for_each(|kind| drop(node.stand_in(kind)));
        let fixtures = project().join("tests/multus/fixtures/upstream");
        node.host.sh(&format!("cp -r {} {STATE}; rm -rf {STATE}/{lost}", fixtures.display()));
        let config = json!({"cniVersion": "0.3.1", "name": "multus-cni-network", "type": "multus-shim"});
        Cni::on(&node.host, &config).env("CNI_CONTAINERID", SANDBOX).ifname("eth0").del();

        let mut deleted: Vec<_> =
            node.calls().iter().map(|call| format!("{}{}", call["input"]["name"], call["ifname"])).collect();
        deleted.sort();
        assert_eq!(deleted.join(" ").replace('"', ""), "dhcpnet2 primaryeth0 primaryeth0 wbnet1", "{lost}");
        assert_eq!(node.call("bridge", "DEL")["input"]["ipam"]["subnet"], "10.42.1.0/24", "{lost}");
        node.assert_clean();
    }
}

#[test]
fn the_same_results_give_upstreams_network_status_to_the_byte() {
    let node = Node::new();
    for (network, ifname) in [("primary", "eth0"), ("wb", "net1"), ("dhcp", "net2")] {
        node.stand_in_network(network);
        node.set_behaviour(
            &format!("{network}.result"),
            &upstream_file(&format!("results/{network}-{SANDBOX}-{ifname}"))["result"],
        );
    }
    node.host.write(
        PRIMARY,
        json!({"cniVersion": "1.0.0", "name": "primary", "plugins": [{"type": "primary"}]}).to_string(),
    );
    let _daemon = node.daemon(&json!({}));
    let pod = node.pod("p", "wb,dhcp");
    pod.cni.add();
    let expected =
        include_str!("fixtures/network-status.json").trim_end().replace("default/", &format!("{}/", node.name));
    assert_eq!(pod.status_text(), Some(expected));
}

#[test]
fn our_files_have_all_that_upstream_needs_to_delete_the_pod() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let mut lan = node.macvlan(1);
    node.network("lan", &lan);
    node.pod("p", "lan@data").cni.add();
    let read =
        |name: &str| serde_json::from_str::<Value>(&node.host.read(&format!("{STATE}/{name}")).unwrap()).unwrap();

    let record = read(&node.id_of("p"));
    let list = &record[0]["ConfList"];
    assert_eq!((&list["cniVersion"], &list["plugins"]), (&json!("1.0.0"), &json!([{"type": "bridge"}])));
    assert_eq!(unpack(&record[0]["Bytes"]), node.bridge_primary());
    lan["name"] = "lan".into();
    assert_eq!((&record[1]["ConfList"], &record[1]["ifnameRequest"]), (&json!({}), &json!("data")));
    assert_eq!(unpack(&record[1]["Bytes"]), lan);
    let keys = |entry: Value| entry.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(
        keys(read(&format!("results/lan-{}-data", node.id_of("p")))),
        // Go ignores a key that it does not know.
        [keys(upstream_file(&format!("results/wb-{SANDBOX}-net1"))), vec!["braid".into()]].concat()
    );
}

#[test]
fn the_shim_understands_a_stand_in_that_replays_upstreams_daemon() {
    let node = Node::new();
    node.host.sh("mkdir /run/multus");
    let listener = UnixListener::bind(node.host.path("/run/multus/multus.sock")).unwrap();
    let captured = concat!(include_str!("fixtures/ADD.reply"), include_str!("fixtures/ADD-failed.reply"));
    let replayer = std::thread::spawn(move || {
        for reply in captured.split("HTTP/1.1").skip(1) {
            let mut client = BufReader::new(listener.accept().unwrap().0);
            let head: Vec<_> =
                client.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok()).unwrap();
            client.read_exact(&mut vec![0; length]).unwrap();
            write!(client.get_mut(), "HTTP/1.1{reply}").unwrap();
        }
    });
    let config = json!({"cniVersion": "0.3.1", "name": "multus-cni-network", "type": "multus-shim"});
    let cni = Cni::new(&node.host.sandbox("p"), &config);
    let address = json!({"version": "4", "interface": 2, "address": "10.42.1.3/24", "gateway": "10.42.1.1"});
    assert_eq!(cni.add()["ips"], json!([address]));
    assert!(cni.must_fail("ADD").msg.contains("cannot find a network-attachment-definition (nosuch)"));
    replayer.join().unwrap();
}

#[test]
fn status_is_still_written_under_upstreams_role_which_lacks_patch() {
    let node = Node::new();
    let name = &node.name;
    let rule = json!({"apiGroups": ["", "k8s.cni.cncf.io"], "verbs": ["get", "update"],
        "resources": ["pods", "pods/status", "network-attachment-definitions"]});
    let metadata = json!({"name": "multus"});
    let binding = json!({"metadata": metadata, "roleRef": {"kind": "Role", "name": "multus"},
        "subjects": [{"kind": "ServiceAccount", "name": "multus", "namespace": name}]});
    let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{name}");
    API.must("POST", &format!("/api/v1/namespaces/{name}/serviceaccounts"), Some(&json!({"metadata": metadata})));
    API.must("POST", &format!("{rbac}/roles"), Some(&json!({"metadata": metadata, "rules": [rule]})));
    API.must("POST", &format!("{rbac}/rolebindings"), Some(&binding));
    let command = node.daemon_command(&json!({}));
    API.mount_service_account(&node.host, API.kubectl(&["create", "token", "multus", "-n", name]).trim());
    let _daemon = node.ready(Daemon::start(command));
    node.network("lan", &node.macvlan(1));
    let pod = node.pod("p", "lan");
    pod.cni.add();
    assert_eq!(pod.status_summary(), "primary@eth0 lan@net1");
}

#[test]
fn hot_plug_takes_over_what_an_external_controller_attached() {
    let node = Node::new();
    let mut config = node.macvlan(1);
    node.network("lan", &config);
    config["name"] = "lan".into();
    let mut before = node.daemon(&json!({}));
    let pod = node.pod("p", "");
    pod.start();
    // The three steps of upstream's controller.
    pod.annotate(NETWORKS, "lan@x");
    assert_eq!(node.socket("POST", "/delegate", &request(&pod, "ADD", "x", &config).to_string()).0, 200);
    pod.annotate(
        STATUS,
        &json!([pod.status()[0], {"name": format!("{}/lan", node.name), "interface": "x"}]).to_string(),
    );
    before.terminate();

    let _daemon = hot_plug::daemon(&node, &json!({}));
    hot_plug::edit(&pod, "lan@x,lan@y", "primary@eth0 lan@x lan@y");
    assert_eq!(pod.sandbox.addresses("x"), ["192.168.1.2/24"]);
    hot_plug::edit(&pod, "", "primary@eth0");
    assert_eq!(pod.sandbox.links(), ["eth0"]);
}
