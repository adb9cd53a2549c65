//! Bad input gets a short, clear error and changes nothing. The DEL that a runtime then sends succeeds.

use braid_testkit::{Cni, braid, braid_dir, try_run};
use serde_json::{Value, json};

use crate::rig::{Node, assert_fails, attach, config, merged, pool, routed_bridge, static_ipam};
use crate::snapshot::Snapshot;

/// host-local's lock and cursor belong to the network, and shared chains to the node.
const SHARED: [&str; 3] = ["last_reserved_ip", ".braid-owners", "CNI-HOSTPORT"];

fn unreachable_route() -> Value {
    merged(pool(&["10.1.0.0/24"]), json!({"routes": [{"dst": "10.9.0.0/16", "gw": "192.0.2.1"}]}))
}

#[test]
fn a_refused_interface_leaves_no_link_address_rule_or_file() {
    let node = Node::new();
    let pod = node.pod("pod");
    let before = Snapshot::of_all(&pod);
    let bad_cidr = pool(&["10.1.0.0/33"]);
    let cases = [
        ("macvlan", json!({"master": "eth9"}), 7, "master \"eth9\" does not exist on this node"),
        ("macvlan", json!({}), 7, "master is not set and there is no default route"),
        ("macvlan", json!({"master": "eth1", "mtu": 9000}), 7, "mtu 9000 is larger than the 1500 of master"),
        ("macvlan", json!({"master": "eth1", "mtu": "1500"}), 6, "expected an integer"),
        ("macvlan", json!({"master": "eth1", "mode": "x".repeat(5000)}), 7, "mode \"xxx"),
        ("macvlan", json!({"master": "eth1", "mac": "02:00"}), 7, "\"02:00\" is not a MAC address"),
        ("macvlan", json!({"master": "eth1", "ipam": bad_cidr}), 7, "\"10.1.0.0/33\" is not a CIDR"),
        (
            "macvlan",
            json!({"master": "eth1", "ipam": static_ipam(&[])}),
            999,
            "IPAM plugin \"static\" returned no address",
        ),
        ("macvlan", json!({"master": "eth1", "ipam": unreachable_route()}), 999, "Nexthop has invalid gateway"),
        ("macvlan", json!({"master": "eth1", "cniVersion": "0.2.0"}), 1, "cniVersion 0.2.0 cannot report"),
        ("bridge", json!({"ipam": bad_cidr}), 7, "\"10.1.0.0/33\" is not a CIDR"),
        ("bridge", json!({"ipam": {"type": "host-local"}}), 7, "there is no range"),
        ("bridge", json!({"ipam": "host-local"}), 6, "expected an object"),
        ("bridge", json!({"isGateway": true, "ipMasq": true, "ipam": unreachable_route()}), 999, "Nexthop"),
        ("bridge", json!({"bridge": "eth1"}), 7, "link \"eth1\" exists and is not a bridge"),
        ("bridge", json!({"bridge": "../x"}), 7, "interface name \"../x\" is invalid"),
        ("bridge", json!({"vlan": 4095}), 7, "vlan 4095 is outside"),
        ("bridge", json!({"vlanTrunk": [{"minID": 5}]}), 7, "vlanTrunk[0] needs both"),
        ("bridge", json!({"hairpinMode": true, "promiscMode": true}), 7, "hairpinMode and promiscMode"),
        ("bridge", json!({"ipMasq": true, "ipMasqBackend": "pf"}), 7, "\"pf\" is not one of iptables, nftables"),
        ("ptp", json!({}), 7, "ipam.type is missing"),
        ("ptp", json!({"ipam": static_ipam(&["10.1.0.2/24"])}), 7, "address 10.1.0.2/24 has no gateway"),
        ("ptp", json!({"ipam": unreachable_route()}), 999, "Nexthop"),
        ("host-device", json!({}), 7, "no device is chosen"),
        ("host-device", json!({"device": "eth9"}), 7, "there is no link \"eth9\""),
        ("host-device", json!({"pciBusID": "../../.."}), 7, "\"../../..\" is not a device's address"),
        ("host-device", json!({"device": "eth1", "ipam": unreachable_route()}), 999, "Nexthop"),
        ("tap", json!({"ipam": bad_cidr}), 7, "\"10.1.0.0/33\""),
        ("tap", json!({"bridge": "br9"}), 7, "bridge \"br9\" does not exist in the pod"),
        ("ipvlan", json!({"mode": "l4"}), 7, "mode \"l4\" is not one of l2, l3, l3s"),
        ("vlan", json!({"vlanId": 7}), 7, "master is missing"),
        (
            "bond",
            json!({"mode": "active-backup", "miimon": "100", "links": [{"name": "eth1"}]}),
            7,
            "links must list two",
        ),
    ];
    for (plugin, keys, code, cause) in cases {
        let call = Cni::new(&pod, &config(plugin, keys));
        let error = call.must_fail("ADD");
        assert!(error.code == code && error.msg.starts_with(cause), "expected {code} {cause}, not {error:?}");
        Snapshot::of_all(&pod).without(&SHARED).assert_same(&before, cause);
        assert_eq!(node.host.files("/run/cni"), [""; 0], "{cause}");
        call.del();
    }
}

#[test]
fn a_host_device_comes_back_from_a_failed_add_with_the_nodes_routes() {
    let node = Node::new();
    let pod = node.pod("pod");
    // The pod's links take the index that the device has on the node.
    pod.sh("for n in 1 2 3 4; do ip link add br$n type bridge; done");
    node.host.sh("ip route add default via 192.168.50.1; ip route add fd16::/16 via fd50::1 metric 7
        ip route add 198.51.100.1 dev eth1; ip route add 10.8.0.0/16 via 198.51.100.1 table 9");
    let before = Snapshot::of_links(&pod);
    let network = config("host-device", json!({"device": "eth1", "ipam": unreachable_route()}));
    assert_fails(&Cni::new(&pod, &network), "ADD", "Nexthop");
    Snapshot::of_links(&pod).assert_same(&before, "after the failed ADD");
}

#[test]
fn a_refused_chained_plugin_leaves_the_attachment_as_it_was() {
    let node = Node::new();
    let pod = node.pod("pod");
    let result = attach(&pod, &routed_bridge(json!({}))).1;
    let before = Snapshot::of_all(&pod).without(&SHARED);
    let port = |keys| json!({"portMappings": [merged(json!({"hostPort": 80, "containerPort": 80}), keys)]});
    let mut lost_gateway = result.clone();
    lost_gateway["ips"][1]["gateway"] = json!("fd77::1");
    let cases = [
        ("portmap", json!({"runtimeConfig": port(json!({"hostPort": 65536}))}), "hostPort"),
        ("portmap", json!({"runtimeConfig": port(json!({"containerPort": 0}))}), "containerPort"),
        (
            "portmap",
            json!({"runtimeConfig": port(json!({"protocol": "tcp -j ACCEPT"}))}),
            "is not one of tcp, udp, sctp",
        ),
        ("portmap", json!({"runtimeConfig": port(json!({"hostIP": "node"}))}), "\"node\" is not an IP address"),
        ("portmap", json!({"runtimeConfig": port(json!({})), "conditionsV4": ["-s\n-F"]}), "may not hold"),
        (
            "portmap",
            json!({"runtimeConfig": port(json!({})), "conditionsV4": ["ip", "saddr"]}),
            "\"backend\": \"nftables\"",
        ),
        ("portmap", json!({"runtimeConfig": port(json!({})), "conditionsV6": ["--no-such"]}), "from ip6tables-restore"),
        (
            "portmap",
            json!({"runtimeConfig": port(json!({})), "backend": "nftables", "conditionsV6": ["no"]}),
            "from nft",
        ),
        ("portmap", json!({"markMasqBit": 32}), "from 0 to 31"),
        ("bandwidth", json!({"ingressRate": 1000}), "must both be set"),
        ("bandwidth", json!({"egressRate": 1000, "egressBurst": 1u64 << 40}), "below 4 GiB"),
        ("bandwidth", json!({"prevResult": null}), "there is no prevResult"),
        ("tuning", json!({"sysctl": {"kernel.hostname": "x"}}), "is not under \"net.\""),
        ("tuning", json!({"sysctl": {"net.ipv4.absent": "1"}}), "net/ipv4/absent"),
        ("tuning", json!({"mac": "02:00:00:00:00:07", "promisc": true, "mtu": 1}), "mtu 1"),
        ("sbr", json!({"prevResult": lost_gateway}), "via fd77::1"),
        ("firewall", json!({"ingressPolicy": "closed"}), "is not one of open"),
        ("firewall", json!({"iptablesAdminChainName": "A -j DROP"}), "iptablesAdminChainName"),
        ("vrf", json!({}), "vrfname"),
    ];
    for (plugin, keys, cause) in cases {
        let call = Cni::new(&pod, &merged(config(plugin, json!({"prevResult": result})), keys));
        assert_fails(&call, "ADD", cause);
        Snapshot::of_all(&pod).without(&SHARED).assert_same(&before, cause);
        assert_eq!(node.host.files("/run/cni"), [""; 0], "{cause}");
        call.del();
    }
}

#[test]
fn every_plugin_refuses_broken_json_and_the_nodes_own_namespace() {
    let node = Node::new();
    let pod = node.pod("pod");
    let plugins = "bandwidth bond bridge dummy firewall flannel host-device host-local ipvlan loopback macvlan portmap \
                   ptp sbr static tap tuning vlan vrf";
    node.host.write(crate::flannel::SUBNET_FILE, crate::flannel::IPV4);
    for plugin in plugins.split_whitespace() {
        let call = Cni::new(&pod, &config(plugin, json!({})));
        assert_eq!(call.clone().stdin("{\"name\": ").must_fail("ADD").code, 6, "{plugin}");
        assert_eq!(call.clone().env("CNI_NETNS", "/proc/self/ns/net").must_fail("ADD").code, 8, "{plugin}");
        assert_eq!(call.must("VERSION")["cniVersion"], "1.1.0");
        call.must("STATUS");
        let version = try_run(node.host.command(braid(plugin)).arg("--version"), "").unwrap();
        assert!(version.starts_with(&format!("{plugin} (Braid) ")), "{version}");
    }
}

#[test]
fn an_unknown_ipam_plugin_or_namespace_is_named_before_anything_is_made() {
    let node = Node::new();
    let pod = node.pod("pod");
    let before = Snapshot::of_all(&pod);
    assert_fails(&Cni::new(&pod, &config("bridge", json!({"ipam": {"type": "host-lokal"}}))), "ADD", "host-lokal");
    assert_fails(&Cni::new(&pod, &config("bridge", json!({"ipam": {"type": "bridge"}}))), "ADD", "not an IPAM plugin");
    assert_eq!(Cni::new(&pod, &config("bridge", json!({}))).env("CNI_NETNS", "/run/absent").must_fail("ADD").code, 8);
    Snapshot::of_all(&pod).assert_same(&before, "after the refusals");
}

#[test]
fn an_interface_that_exists_is_not_touched_by_a_second_add() {
    let node = Node::new();
    let pod = node.pod("pod");
    let (first, _) = attach(&pod, &routed_bridge(json!({})));
    assert_fails(&first, "ADD", "\"net1\" already exists");
    let device = Cni::new(&pod, &config("host-device", json!({"device": "eth1"})));
    assert_fails(&device, "ADD", "\"net1\" already exists");
    device.del();
    first.must("CHECK");
}

#[test]
fn the_installer_replaces_a_running_plugin_and_honours_the_skip_list() {
    let node = Node::new();
    let image = braid_dir().display();
    // The installer's destination is fixed, so it gets a root of its own.
    node.host.sh(&format!(
        "mkdir -p /run/image/opt/cni/bin /run/image/host/opt/cni/bin; cd /run/image
        cp {image}/install-cnis .; ln install-cnis opt/cni/bin/bridge; ln -s bridge opt/cni/bin/vlan"
    ));
    let install = || node.host.sh("SKIP_CNI_BINARIES=flannel,vlan chroot /run/image /install-cnis 2>&1");
    assert_eq!(install(), "installed /host/opt/cni/bin/bridge\nskipped /host/opt/cni/bin/vlan\n");
    let mut waiting = node.host.command("/run/image/host/opt/cni/bin/bridge");
    waiting.env("CNI_COMMAND", "ADD").stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::null());
    let mut waiting = waiting.spawn().unwrap();
    let is_running =
        || std::fs::read_link(format!("/proc/{}/exe", waiting.id())).is_ok_and(|exe| exe.ends_with("bridge"));
    braid_testkit::wait_until("the plugin to start", is_running);
    install();
    waiting.wait().unwrap();
    assert_eq!(node.host.files("/run/image/host"), ["opt/cni/bin/bridge"]);
}

/// One that waits for the xtables lock could otherwise write its rules after the DEL that was meant to remove them.
#[test]
fn a_firewall_program_dies_with_its_plugin() {
    let host = braid_testkit::Host::new();
    for name in ["iptables", "iptables-restore"] {
        host.write(&format!("/run/stand-in/{name}"), "#!/bin/sh\necho $$ >/run/pid\nexec /bin/sleep 600\n");
    }
    let config = json!({"cniVersion": "1.0.0", "name": "lan", "type": "firewall", "backend": "iptables",
        "prevResult": {"ips": [{"address": "198.51.100.2/24"}]}});
    let mut plugin = braid_testkit::Cni::new(&host.sandbox("p"), &config).env("PATH", "/run/stand-in").spawn("ADD");
    let id: u32 = braid_testkit::wait_for("the stand-in", || host.read("/run/pid")?.trim().parse().ok());
    plugin.kill().unwrap();
    plugin.wait().unwrap();
    let state = || std::fs::read_to_string(format!("/proc/{id}/stat"));
    braid_testkit::wait_until("the stand-in to end", || state().map_or(true, |stat| stat.contains(") Z ")));
}
