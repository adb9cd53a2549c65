//! The kinds of link that a host's kernel may lack. One test boots a guest kernel, and runs itself there.

use std::panic::catch_unwind;
use std::process::Command;

use braid_testkit::{Cni, braid, go_plugins_dir, project, tool};
use serde_json::{Value, json};

use crate::announcements::{Neighbour, dual_stack, link_raising_ipam, switch};
use crate::differential::Case;
use crate::live_migration::a_migrations_target_is_silent_on_an_ipvlan_and_a_vlan;
use crate::node_access::{
    node_access_follows_a_pods_link_into_a_vrf, node_access_reaches_local_and_remote_ipvlans,
    node_access_works_in_each_ipvlan_mode_or_names_the_strict_filter,
};
use crate::repair::multus_repairs_an_ipvlan_with_vlan_id_and_node_access_and_a_vlan_in_a_vrf;
use crate::rig::{Endpoint, Node, added, assert_fails, attach, chain, config, merged, pool, reservations, static_ipam};
use crate::snapshot::Snapshot;
use crate::stable_mac::a_vlan_a_dummy_and_a_bond_take_a_stable_mac;
use crate::vlan_parents::{
    a_vlan_parent_and_its_node_access_are_made_again_after_the_master,
    the_nodes_own_vlan_parent_is_used_and_kept_and_a_failed_add_leaves_none,
    twenty_first_pods_share_one_vlan_parent_that_goes_with_the_last,
};

const IN_GUEST: &str = "BRAID_IN_GUEST";
/// Keeps the scenarios whose names hold its value.
const FILTER: &str = "BRAID_GUEST_FILTER";
const PASSED: &str = "every scenario passed";

macro_rules! named {
    ($($scenario:ident),* $(,)?) => { [$((stringify!($scenario), $scenario as fn())),*] };
}

#[test]
fn the_scenarios_pass_on_a_kernel_that_has_every_kind_of_link() {
    if std::env::var_os(IN_GUEST).is_none() {
        return boot();
    }
    let scenarios = named![
        ipvlans_reach_the_lan_and_may_take_the_name_of_a_link_on_the_node,
        an_ipvlan_takes_its_master_and_addresses_from_the_plugin_before_it,
        a_vlan_reaches_only_its_own_vlan,
        a_dummy_holds_an_address_that_the_pod_can_use,
        bridge_vlans_isolate_and_a_trunk_carries_them_tagged,
        a_vrf_takes_the_interfaces_routes_and_goes_with_its_last_member,
        a_bond_fails_over_and_returns_its_links,
        a_bond_joins_links_that_are_already_in_the_pod,
        each_kind_of_link_announces_its_addresses,
        a_vrf_announces_its_member_again_and_leaving_is_silent,
        a_bond_announces_nothing_as_it_goes,
        a_migrations_target_is_silent_on_an_ipvlan_and_a_vlan,
        a_vlan_a_dummy_and_a_bond_take_a_stable_mac,
        node_access_reaches_local_and_remote_ipvlans,
        node_access_works_in_each_ipvlan_mode_or_names_the_strict_filter,
        node_access_follows_a_pods_link_into_a_vrf,
        twenty_first_pods_share_one_vlan_parent_that_goes_with_the_last,
        a_vlan_parent_and_its_node_access_are_made_again_after_the_master,
        the_nodes_own_vlan_parent_is_used_and_kept_and_a_failed_add_leaves_none,
        multus_repairs_an_ipvlan_with_vlan_id_and_node_access_and_a_vlan_in_a_vrf,
        the_go_plugins_agree,
    ];
    let filter = std::env::var(FILTER).unwrap_or_default();
    let chosen: Vec<_> = scenarios.into_iter().filter(|(name, _)| name.contains(&filter)).collect();
    assert!(!chosen.is_empty(), "no scenario's name holds {filter:?}");
    let failed: Vec<_> =
        chosen.into_iter().filter(|(_, scenario)| catch_unwind(scenario).is_err()).map(|(name, _)| name).collect();
    assert_eq!(failed, [""; 0]);
    println!("{PASSED}");
}

fn boot() {
    let (own, go) = (std::env::current_exe().unwrap(), go_plugins_dir());
    let plugins = ["bridge", "dummy", "host-local", "ipvlan", "static", "vlan", "vrf"];
    let mut guest = Command::new(project().join("tests/lab/vm.sh"));
    guest.args(["ip", "bridge", "unshare", "nsenter", "setpriv", "mount", "ping", "find"].map(tool)).arg(&own);
    guest.arg(braid("bridge").canonicalize().unwrap()).args(plugins.map(|name| go.join(name)));
    guest.arg(braid("multus-daemon").canonicalize().unwrap());
    guest.args(["--", "env", &format!("{IN_GUEST}=1"), &format!("BRAID_GO_PLUGINS={}", go.display())]);
    guest.args(std::env::var(FILTER).map(|filter| format!("{FILTER}={filter}")));
    let console = braid_testkit::try_run(guest.arg(&own).args(["guest::", "--nocapture"]), "");
    let console = console.unwrap_or_else(|console| panic!("{console}"));
    assert!(console.contains(PASSED), "{console}");
}

fn ipvlans_reach_the_lan_and_may_take_the_name_of_a_link_on_the_node() {
    let node = Node::new();
    let pod = node.pod("pod");
    for mode in ["l2", "l3", "l3s"] {
        let network = config(
            "ipvlan",
            json!({"master": "192.168.50.0/24", "mode": mode, "ipam": static_ipam(&["192.168.50.9/24"])}),
        );
        let (call, _) = added(Cni::new(&pod, &network).ifname("eth1"));
        // Only an l2 ipvlan answers ARP.
        node.lan.sh(if mode == "l2" { "true" } else { "ip route replace 192.168.50.9 via 192.168.50.2" });
        assert_eq!(pod.source_seen_by("192.168.50.1:80", &node.lan, 80), "192.168.50.9");
        call.must("CHECK");
        call.del();
    }
    assert_eq!(pod.links(), [""; 0]);
}

fn an_ipvlan_takes_its_master_and_addresses_from_the_plugin_before_it() {
    let node = Node::new();
    let pod = node.pod("pod");
    assert_fails(&Cni::new(&pod, &config("ipvlan", json!({"master": "eth1"}))), "ADD", "ipam.type is missing");
    let previous = json!({"interfaces": [{"name": "eth1"}], "ips": [{"address": "fd50::9/64"}]});
    let (call, _) = chain(&pod, &previous, &config("ipvlan", json!({})));
    pod.reaches("fd50::1");
    call.must("CHECK");
}

fn a_vlan_reaches_only_its_own_vlan() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.lan.sh("ip link add link eth0 name seven up type vlan id 7; ip address add 10.7.0.1/24 dev seven");
    let network = |id| config("vlan", json!({"master": "eth1", "vlanId": id, "ipam": pool(&["10.7.0.0/24"])}));
    let (call, _) = attach(&pod, &network(7));
    pod.reaches("10.7.0.1");
    call.must("CHECK");
    assert_fails(&call.clone().with("vlanId", 8), "CHECK", "the VLAN id");
    let other = node.pod("other");
    assert_fails(&Cni::new(&other, &network(7)), "ADD", "exists");
    attach(&other, &network(8));
    assert!(!other.pings("10.7.0.1"));
    node.host.sh("ip link del eth1");
    call.del();
    assert_eq!(reservations(&node.host), ["net/10.7.0.3"]);
}

fn a_dummy_holds_an_address_that_the_pod_can_use() {
    let pod = Node::new().pod("pod");
    attach(&pod, &config("loopback", json!({})));
    let (call, _) = attach(&pod, &config("dummy", json!({"ipam": static_ipam(&["10.1.0.2/24", "fd01::2/64"])})));
    assert_eq!(pod.source_seen_by("[fd01::2]:80", &pod, 80), "fd01::2");
    call.must("CHECK");
    call.del();
    assert_eq!(pod.links(), [""; 0]);
}

fn bridge_vlans_isolate_and_a_trunk_carries_them_tagged() {
    let node = Node::new();
    // It exists, without VLAN filtering, before the first pod asks for a VLAN.
    node.host.sh("ip link add cni0 type bridge");
    let join = |name, address, keys| {
        let pod = node.pod(name);
        attach(&pod, &merged(config("bridge", json!({"ipam": static_ipam(&[address])})), keys)).0.must("CHECK");
        pod
    };
    let red = join("red", "10.1.0.2/24", json!({"vlan": 100, "isGateway": true}));
    let plain = join("plain", "10.1.0.3/24", json!({}));
    let trunk = join("trunk", "10.1.0.4/24", json!({"vlanTrunk": [{"minID": 99, "maxID": 101}]}));
    red.reaches("10.1.0.1");
    plain.reaches("10.1.0.4");
    // A port that was still in VLAN 1 would hear the request, and so learn who sent it.
    assert!(!plain.pings("10.1.0.2"));
    assert_eq!(red.ip("neighbour show 10.1.0.3"), json!([]));
    trunk.sh("ip address flush dev net1; ip link add link net1 name red up type vlan id 100; ip address add 10.1.0.5/24 dev red");
    red.reaches("10.1.0.5");
}

fn a_vrf_takes_the_interfaces_routes_and_goes_with_its_last_member() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.lan.sh("ip link set lo up; ip address add 172.16.0.1/32 dev lo; ip address add fd16::1/128 dev lo");
    let routes = json!([{"dst": "172.16.0.0/16", "gw": "192.168.50.1"}, {"dst": "fd16::/16", "gw": "fd50::1"}]);
    let ipam = merged(static_ipam(&["192.168.50.9/24", "fd50::9/64"]), json!({"routes": routes}));
    let (macvlan, result) = attach(&pod, &config("macvlan", json!({"master": "eth1", "ipam": ipam})));
    pod.sh("echo 0 >/proc/sys/net/ipv6/conf/net1/keep_addr_on_down");
    let vrf = config("vrf", json!({"vrfname": "red", "prevResult": result}));
    let (first, _) = attach(&pod, &vrf);
    pod.reaches("-I red 172.16.0.1");
    pod.reaches("-I red fd16::1");
    assert!(!pod.pings("172.16.0.1"));
    first.must("CHECK");
    macvlan.must("CHECK");

    pod.sh("ip link add net2 type dummy");
    let second = Cni::new(&pod, &vrf).ifname("net2");
    assert_fails(&second.clone().with("table", 9), "ADD", "has table 1, not 9");
    second.add();
    first.del();
    assert_fails(&first, "CHECK", "is not in VRF");
    pod.sh("ip link del net2");
    second.del();
    assert_eq!(pod.links(), ["net1"]);
}

fn bond(keys: Value) -> Value {
    let links = json!([{"name": "left"}, {"name": "right"}]);
    merged(config("bond", json!({"mode": "active-backup", "miimon": "100", "failOverMac": 1, "links": links})), keys)
}

fn a_bond_fails_over_and_returns_its_links() {
    let node = Node::new();
    let pod = node.pod("pod");
    node.host.sh("ip link add switch up type bridge; ip address add 10.1.0.1/24 dev switch
        for side in left right; do
            ip link add $side address 02:00:00:00:00:07 type veth peer name to-$side; ip link set to-$side up master switch
        done");
    let network = bond(json!({"failOverMac": 0, "ipam": pool(&["10.1.0.0/24"])}));
    assert_fails(&Cni::new(&pod, &network).with("mtu", 9000), "ADD", "less than the bond's 9000");
    assert_fails(&Cni::new(&pod, &network).with("ipam", pool(&["10.1.0.0/33"])), "ADD", "is not a CIDR");
    assert_eq!(pod.links(), [""; 0]);
    let (call, _) = attach(&pod, &network);
    pod.reaches("10.1.0.1");
    node.host.sh("ip link set to-left down");
    pod.reaches("10.1.0.1");
    call.must("CHECK");
    call.del();
    call.del();
    assert_eq!((pod.links(), reservations(&node.host)), (vec![], vec![]));
    assert_ne!(node.host.ip("link show left")[0]["address"], node.host.ip("link show right")[0]["address"]);
}

fn a_bond_joins_links_that_are_already_in_the_pod() {
    let node = Node::new();
    let pod = node.pod("pod");
    for name in ["left", "right"] {
        Cni::new(&pod, &config("macvlan", json!({"master": "eth1"}))).ifname(name).add();
    }
    let (call, _) = attach(&pod, &bond(json!({"linksInContainer": true, "ipam": static_ipam(&["192.168.50.9/24"])})));
    pod.reaches("192.168.50.1");
    call.del();
    // This mode gives the ports one MAC address for a moment, which macvlans of one parent refuse.
    pod.sh("for port in left right; do ip link del $port; ip link add $port type dummy; done");
    let tuned = json!({"mode": "balance-tlb", "miimon": 50, "failOverMac": 0, "tlbDynamicLb": 0, "allSlavesActive": 1, "xmitHashPolicy": "layer3+4"});
    let (call, _) = attach(&pod, &merged(bond(tuned), json!({"linksInContainer": true})));
    let data = &pod.ip("link show net1")[0]["linkinfo"]["info_data"];
    let options = ["mode", "miimon", "tlb_dynamic_lb", "all_slaves_active", "xmit_hash_policy"].map(|key| &data[key]);
    assert_eq!(json!(options), json!(["balance-tlb", 50, 0, 1, "layer3+4"]));
    pod.sh("ip link set left nomaster");
    assert_fails(&call, "CHECK", "has left bond");
    call.del();
    assert_eq!(pod.links(), ["left", "right"]);
}

/// Cables `left` and `right` to the node's switch.
fn add_bond_ports(node: &Node) {
    node.host.sh("for side in left right; do
        ip link add $side type veth peer name to-$side; ip link set to-$side up master switch; done");
}

fn each_kind_of_link_announces_its_addresses() {
    for network in [
        config("ipvlan", json!({"master": "eth1"})),
        config("vlan", json!({"master": "eth1", "vlanId": 7})),
        bond(json!({"mode": "balance-xor", "failOverMac": 0})),
    ] {
        let node = Node::new();
        let pod = node.pod("pod");
        let link = if network["type"] == "vlan" { "seven" } else { "eth0" };
        node.lan.sh("ip link add link eth0 name seven up type vlan id 7; ip address add 192.168.50.3/32 dev seven");
        if network["type"] == "bond" {
            switch(&node);
            add_bond_ports(&node);
        }
        let neighbour = Neighbour::with_stale_entries(&node.lan, link);
        link_raising_ipam(Cni::new(&pod, &network), &node).add();
        neighbour.learns(&pod);
    }
}

fn a_vrf_announces_its_member_again_and_leaving_is_silent() {
    let node = Node::new();
    let pod = node.pod("pod");
    switch(&node);
    let (_, result) = attach(&pod, &config("bridge", json!({"bridge": "switch", "ipam": dual_stack()})));
    let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
    let (vrf, _) = chain(&pod, &result, &config("vrf", json!({"vrfname": "red"})));
    neighbour.learns(&pod);

    let other = node.pod("other");
    let (_, result) =
        attach(&other, &config("macvlan", json!({"master": "switch", "ipam": static_ipam(&["192.168.50.9/24"])})));
    let (other_vrf, _) = chain(&other, &result, &config("vrf", json!({"vrfname": "red"})));
    let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
    vrf.del();
    other_vrf.del();
    neighbour.heard_nothing();
}

fn a_bond_announces_nothing_as_it_goes() {
    let node = Node::new();
    let pod = node.pod("pod");
    switch(&node);
    add_bond_ports(&node);
    let (call, _) = attach(&pod, &bond(json!({"ipam": static_ipam(&["192.168.50.9/24"])})));
    pod.reaches("192.168.50.1");
    let neighbour = Neighbour::with_stale_entries(&node.lan, "eth0");
    call.del();
    neighbour.heard_nothing();
}

fn the_go_plugins_agree() {
    let ipam = merged(pool(&["10.1.0.0/24"]), json!({"routes": [{"dst": "10.9.0.0/16"}]}));
    let case = |plugins: &[Value]| Case { snapshot: Snapshot::of_links, ..Case::new(plugins) };
    let dummy = config("dummy", json!({"ipam": ipam}));
    for plugin in [
        config("ipvlan", json!({"master": "eth1", "mode": "l3", "mtu": 1400, "ipam": ipam})),
        config("vlan", json!({"master": "eth1", "vlanId": 7, "ipam": ipam})),
        config("bridge", json!({"vlan": 100, "isGateway": true, "preserveDefaultVlan": false, "ipam": ipam})),
        config("bridge", json!({"vlanTrunk": [{"id": 7}, {"minID": 9, "maxID": 11}], "preserveDefaultVlan": true})),
    ] {
        case(&[plugin]).compare();
    }
    case(std::slice::from_ref(&dummy)).compare();
    // Old releases drop the interface's routes.
    case(&[dummy, config("vrf", json!({"vrfname": "red", "table": 9}))]).compare_if_recent();
}
