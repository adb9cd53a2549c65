//! Multus's repair of the kinds of link that only `guest` has. The rest of repair is in the Multus suite.

use braid_testkit::{Cni, Daemon, braid, braid_dir, wait_until};
use serde_json::json;

use crate::rig::{Endpoint, Node, config, static_ipam};

const LAN_ON_VLANS: &str = "ip link set eth0 up
    for id in 7 8; do
        ip link add link eth0 name tagged$id up type vlan id $id; ip address add 10.$id.0.1/24 dev tagged$id
    done";

pub fn multus_repairs_an_ipvlan_with_vlan_id_and_node_access_and_a_vlan_in_a_vrf() {
    let node = Node::new();
    node.lan.sh(LAN_ON_VLANS);
    let primary = config("dummy", json!({"name": "primary", "ipam": static_ipam(&["10.1.0.9/24"])}));
    let ipvlan = json!({"master": "eth1", "vlanId": 7, "nodeAccess": true, "ipam": static_ipam(&["10.7.0.9/24"])});
    let vlan = json!({"type": "vlan", "master": "eth1", "vlanId": 8, "ipam": static_ipam(&["10.8.0.9/24"])});
    let in_vrf = json!({"cniVersion": "1.0.0", "name": "vlan", "plugins": [vlan, {"type": "vrf", "vrfname": "red"}]});
    // The API server is a closed port on the node's own loopback, so the networks come from files.
    // A client must have some CA, and the guest has none.
    let cluster = json!({"server": "https://127.0.0.1:1", "certificate-authority": "/run/ca.crt"});
    node.host.write("/run/ca.crt", include_str!("fixtures/unused-ca.crt"));
    let kubeconfig = json!({"current-context": "c", "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "c", "user": {}}], "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}]});
    let settings = json!({"kubeconfig": "/run/kubeconfig", "binDir": braid_dir(),
        "defaultNetworks": ["/run/ipvlan.conf", "/run/vlan.conflist"]});
    for (path, content) in [
        ("/etc/cni/net.d/10-primary.conf", primary),
        ("/run/ipvlan.conf", config("ipvlan", ipvlan)),
        ("/run/vlan.conflist", in_vrf),
        ("/run/kubeconfig", kubeconfig),
        ("/run/daemon-config.json", settings),
    ] {
        node.host.write(path, content.to_string());
    }
    let mut command = node.host.command(braid("multus-daemon"));
    command.args(["--config", "/run/daemon-config.json"]);
    let daemon = Daemon::start(command);
    daemon.wait_for_log("INFO ready");
    let pod = node.pod("pod");
    let shim = serde_json::from_str(&node.host.read("/etc/cni/net.d/00-multus.conf").unwrap()).unwrap();
    let call = Cni::new(&pod, &shim).ifname("eth0").args("IgnoreUnknown=1;K8S_POD_NAMESPACE=ns;K8S_POD_NAME=pod");
    let call = call.with("runtimeConfig", json!({"io.kubernetes.cri.pod-annotations": {}}));
    call.add();
    let mac = |link: &str| pod.ip(&format!("link show {link}"))[0]["address"].take();
    let (ipvlans_mac, vlans_mac) = (mac("net1"), mac("net2"));

    node.host.sh("ip link del eth1; ip link add eth1 up type veth peer name eth0 netns lan");
    node.lan.sh(LAN_ON_VLANS);
    wait_until("both repairs", || daemon.log().matches(": repaired ").count() == 2);
    pod.reaches("10.7.0.1");
    node.host.reaches("10.7.0.9");
    node.lan.reaches("10.8.0.9");
    assert_eq!((mac("net2"), &pod.ip("link show net2")[0]["master"]), (vlans_mac, &json!("red")));
    assert_ne!(mac("net1"), ipvlans_mac, "it has its new parent's");
    // This compares the links with the cached results.
    call.must("CHECK");
    // An ipvlan's MAC follows its parent's, which empties the neighbour tables at both ends.
    node.host.sh("ip link set eth1 address 02:00:00:00:00:42");
    assert_eq!(mac("net1"), "02:00:00:00:00:42");
    wait_until("the node's new entry", || {
        node.host.sh("ip neighbour show 10.7.0.9").contains("02:00:00:00:00:42 PERM")
    });
    node.host.reaches("10.7.0.9");
    call.del();
    crate::node_access::assert_nothing_is_left(&node.host);
}
