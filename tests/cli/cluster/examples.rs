//! Each manifest in examples/ does what its comment says, and the plugin explains the result.

use braid_testkit::{BUSYBOX, FabricProcess, RELEASE, items, project, text, tool};
use serde_json::json;

use super::{Lab, address};

const EXAMPLES: [&str; 14] = [
    "default-route",
    "dhcp",
    "dhcp-ipv6",
    "dual-stack",
    "fixed-address",
    "macvlan-vlan",
    "macvlan-whereabouts",
    "node-access",
    "persistent-ips",
    "racks",
    "service",
    "stable-mac",
    "sticky-statefulset",
    "vlan",
];
/// The cluster has no DRA driver and no KubeVirt, so the multus and reclaim suites run these.
const RUN_ELSEWHERE: [&str; 2] = ["dra", "kubevirt-vm"];
/// The fabric's own address on the link behind the nodes' eth1.
const ROUTER: &str = "192.168.50.1";

/// Leaves the examples running, and gives the DHCP server that one of them needs.
pub(super) fn run(lab: &Lab) -> FabricProcess {
    let folder = project().join("examples");
    assert_eq!(
        folder.read_dir().unwrap().count(),
        EXAMPLES.len() + RUN_ELSEWHERE.len(),
        "each example is to be run here"
    );
    lab.on_fabric("ip address add fd00:50::1/64 dev br-secondary nodad");
    let server = lab.spawn_on_fabric(&[
        tool("dnsmasq").to_str().unwrap(),
        "--no-daemon",
        "--conf-file=/dev/null",
        "--leasefile-ro",
        "--no-ping",
        "--port=0",
        "--interface=br-secondary",
        "--dhcp-range=192.168.50.200,192.168.50.200,1h",
        "--dhcp-range=fd00:50::ffff:200,fd00:50::ffff:200,64,1h",
        "--enable-ra",
        // It is no default router, so the other pods take no route from it.
        "--ra-param=br-secondary,0,0",
    ]);
    let has_vlan = lab.try_on_node("node1", "ip link add link eth1 probe type vlan id 9; ip link del probe").is_ok();
    if has_vlan {
        lab.on_fabric(
            "ip link add link br-secondary v100 up type vlan id 100; ip address add 192.168.100.1/24 dev v100
            ip link add link br-secondary v200 up type vlan id 200; ip address add 192.168.200.1/24 dev v200",
        );
    }
    let manifests = EXAMPLES.map(|name| std::fs::read_to_string(folder.join(format!("{name}.yaml"))).unwrap());
    lab.apply(&manifests.join("---\n").replace("busybox:1.37", BUSYBOX));
    let pod = |name: &str| lab.pod("default", name);

    let clients = lab.wait("the Deployment's pods", || {
        let pods = lab.get(&["pods", "-lapp=storage-client"]);
        let names: Vec<_> = items(&pods["items"]).map(|pod| text(&pod["metadata"]["name"]).to_owned()).collect();
        <[String; 2]>::try_from(names).ok()
    });
    let [near, far] = clients.map(|name| pod(&name));
    assert_ne!(address(&near), address(&far));
    near.ping("net1", address(&far));

    assert_eq!(address(&pod("syslog")), "192.168.50.95");
    assert_eq!(address(&pod("office-client")), "192.168.50.200");
    pod("office-client").ping("net1", ROUTER);

    assert_eq!(address(&pod("ipv6-client")), "fd00:50::ffff:200");
    pod("ipv6-client").ping("net1", "fd00:50::1");

    assert_eq!(address(&pod("dual-stack-client")), "192.168.50.50");
    [ROUTER, "fd00:50::1"].iter().for_each(|router| pod("dual-stack-client").ping("net1", router));

    keeps_its_cluster_routes(lab);

    assert_eq!(pod("licence-0").wait_running().exec("cat /sys/class/net/net1/address"), "52:6f:72:e6:61:54\n");
    assert!(address(&pod("guest-monitor")).starts_with("192.168.62."));
    assert_eq!(address(&pod("racked")), if cfg!(target_arch = "x86_64") { "192.168.71.1" } else { "192.168.72.1" });

    braid_testkit::try_run(&mut lab.lab(&["start-dns"]), "").unwrap();
    let fetch = "timeout 5 wget -qO- http://cache-1.cache-storage:8080";
    assert_eq!(lab.wait("the pod's name", || pod("cache-0").try_exec(fetch).ok()), "cache-1\n");

    // A pod may come back to its address by luck, but then the reservation is a new one.
    let kept = address(&pod("db-1"));
    let reservation =
        || lab.get(&["overlappingrangeipreservations", "-n", "kube-system", &kept])["metadata"]["uid"].take();
    let before = reservation();
    pod("db-1").delete();
    assert_eq!((&address(&pod("db-1")), reservation()), (&kept, before));

    if has_vlan {
        pod("vlan-client").wait_running().ping("net1", "192.168.100.1");
        pod("vlan200-client").wait_running().ping("net1", "192.168.200.1");
    } else {
        pod("vlan-client").wait_for_event("FailedCreatePodSandBox");
        lab.braid("pod vlan-client")
            .exits(1)
            .says("default/vlan100 yes Waiting")
            .says("(network default/vlan100, interface net1)");
        pod("vlan-client").delete();
        pod("vlan200-client").wait_for_event("8021q");
        pod("vlan200-client").delete();
    }
    node_access_outlasts_the_daemon_and_goes_with_the_pod(lab);
    server
}

/// The Services' range comes from the ServiceCIDR object, which the chart's role must let Multus read.
fn keeps_its_cluster_routes(lab: &Lab) {
    let pod = lab.pod("default", "egress-web");
    let routes = pod.wait_running().exec("ip route | grep via | cut -d' ' -f1,5");
    assert_eq!(routes, "default net1\n10.42.0.0/16 eth0\n10.43.0.0/16 eth0\n169.254.20.10 eth0\n");
    let node = text(&pod.object().unwrap()["status"]["hostIP"]).to_owned();
    lab.on_fabric(&format!(
        "for try in $(seq 60); do timeout 2 busybox wget -qO- http://{node}:30080 | grep hello && exit; sleep 1; done; false"
    ));
    let service = text(&lab.get(&["service", "egress-web"])["spec"]["clusterIP"]).to_owned();
    let fetch = format!("timeout 5 wget -qO- http://{service}:8080");
    assert_eq!(lab.wait("the Service", || pod.try_exec(&fetch).ok()), "hello\n");
    pod.delete();
}

fn node_access_outlasts_the_daemon_and_goes_with_the_pod(lab: &Lab) {
    let pod = lab.pod("default", "volume-server");
    let ping = format!("ping -c 1 -W 5 {}", address(&pod));
    let node = pod.object().unwrap()["spec"]["nodeName"].take();
    let node = text(&node);
    lab.on_node(node, &ping);
    lab.daemon_pod(RELEASE, node).delete();
    lab.wait_for_rollout();
    lab.on_node(node, &ping);
    let has_child = || lab.on_node(node, "ip -brief link show type macvlan").contains("braid-");
    assert!(has_child());
    pod.delete();
    lab.wait("the node's child to go", || (!has_child()).then_some(()));
}

pub(super) fn are_explained(lab: &Lab) {
    lab.braid("lint -A").exits(0).says(&format!("No findings in {} networks", EXAMPLES.len()));
    let pools = lab.braid("pools").exits(0);
    eprint!("{}", pools.says("192.168.50.0/24 (.10 to .49) default/storage 2 38 [#...................] 5%").out);

    let node = lab.pod("default", "syslog").object().unwrap()["spec"]["nodeName"].take();
    let holders = lab.braid("who 192.168.50.95 -o json").exits(0).json()["holders"].take();
    let facts = ["pod", "node", "interface", "networks", "state"].map(|key| &holders[0][key]);
    assert_eq!(json!(facts), json!(["default/syslog", node, "net1", ["default/appliances"], "InUse"]));
    assert_eq!(holders[1], json!(null));
    eprint!("{}", lab.braid("who 192.168.50.95").exits(0).says("Age: ").says("Held because: its pod is alive").out);
    lab.braid("who 192.168.50.200").exits(0).says("Pod: default/office-client");
    let pod = lab.braid("pod syslog").exits(0);
    eprint!("{}", pod.says("default/appliances 192.168.50.95/24 Attached net1 192.168.50.95").out);

    lab.braid("release 192.168.50.95").exits(1).says("is held by pod default/syslog: its pod is alive");
    lab.get(&["overlappingrangeipreservations", "-n", "kube-system", "192.168.50.95"]);
}
