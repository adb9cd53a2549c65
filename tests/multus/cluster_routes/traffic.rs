//! Packets, through the real kube-proxy. The primaries are stand-ins, shaped like Calico, Flannel and Cilium.

use braid_testkit::{in_parallel, text, wait_for, wait_until};
use serde_json::{Value, json};

use super::site::{CLIENT, CLUSTER_CIDR, INTERNET, LAN_ROUTER, NODE, NODE_LOCAL_DNS, PORT, REMOTE_POD};
use super::site::{Server, Site, resolves};
use crate::node::{API, DEFAULT_NETWORK, NETWORKS, Pod};

/// Each network with the key, and the families in which it takes the default route.
const NETWORKS_WITH_KEY: [(&str, [bool; 2]); 4] =
    [("annotated", [true, true]), ("ipam", [true, true]), ("dhcp", [true, false]), ("no-default", [false, false])];
const PRIMARIES: [&str; 3] = ["like-calico", "like-flannel", "like-cilium"];

/// A running pod, with a server that is also behind a NodePort which keeps the client's address.
struct Workload {
    pod: Pod,
    server: Server,
    node_port: u16,
}

/// What the pods connect to.
struct Targets {
    remote_pod: Server,
    internet: Server,
    service: Value,
    dns: Value,
}

fn create_networks(site: &Site) {
    for (name, n) in PRIMARIES.into_iter().zip(1..) {
        let ranges = json!([[{"subnet": format!("10.42.{n}.0/24")}], [{"subnet": format!("fd00:42:{n}::/64")}]]);
        let mut config = json!({"cniVersion": "1.0.0", "type": name, "ipam": {"type": "host-local", "ranges": ranges}});
        if name == "like-flannel" {
            // What the flannel plugin hands to bridge.
            (config["type"], config["isDefaultGateway"]) = ("bridge".into(), true.into());
            config["ipam"]["routes"] = CLUSTER_CIDR.split(',').map(|range| json!({"dst": range})).collect();
        }
        site.node.network(name, &config);
    }
    let names = NETWORKS_WITH_KEY.map(|(name, _)| name);
    for (name, n) in names.into_iter().chain(["without-key"]).zip(1..) {
        let ranges = json!([[{"subnet": "192.168.50.0/24", "rangeStart": format!("192.168.50.{n}0")}],
            [{"subnet": "fd00:50::/64", "rangeStart": format!("fd00:50::{n}0")}]]);
        let mut config = site.node.macvlan(50);
        config["keepClusterRoutes"] = (name != "without-key").into();
        config["ipam"] = match name {
            "dhcp" => json!({"type": "dhcp"}),
            "ipam" => {
                json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]})
            }
            _ => json!({"type": "host-local", "ranges": ranges}),
        };
        site.node.network(name, &config);
    }
}

fn addresses(pod: &Pod, link: &str) -> Vec<String> {
    pod.sandbox.addresses(link).iter().map(|address| address.split('/').next().unwrap().to_owned()).collect()
}

fn set_rp_filter(pod: &Pod, value: u8) {
    pod.sandbox.sh(&format!("for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo {value} >$file; done"));
}

impl Workload {
    fn start(site: &Site, primary: &str, network: &str) -> Self {
        let (name, mut item) = (format!("{primary}-{network}"), json!({"name": network}));
        if matches!(network, "annotated" | "without-key") {
            item["default-route"] = json!(LAN_ROUTER);
        }
        let primary = format!("{}/{primary}", site.node.name);
        let pod =
            site.node.annotated_pod(&name, &json!({DEFAULT_NETWORK: primary, NETWORKS: json!([item]).to_string()}));
        set_rp_filter(&pod, 1);
        pod.start();
        let spec = json!({"type": "NodePort", "externalTrafficPolicy": "Local"});
        let service = site.service(&name, &spec, ("TCP", PORT), &addresses(&pod, "eth0"));
        let node_port = service["spec"]["ports"][0]["nodePort"].as_u64().unwrap().try_into().unwrap();
        Self { server: Server::start(&pod.sandbox), pod, node_port }
    }

    fn assert_everything_is_reached(&self, site: &Site, targets: &Targets, family: usize, has_default_route: bool) {
        let (pod, own) = (&self.pod.sandbox, addresses(&self.pod, "eth0").remove(family));
        let seen_by = |server: &Server, client, source, to: &str, port| {
            wait_for(&format!("{}: a connection to {to}", pod.name), || server.reached_from(client, source, to, port))
        };
        let [service, dns] = [&targets.service, &targets.dns].map(|each| text(&each["spec"]["clusterIPs"][family]));
        for server in [dns, NODE_LOCAL_DNS] {
            wait_until(&format!("{}: an answer from {server}", pod.name), || resolves(pod, server));
        }
        for to in [service, REMOTE_POD[family]] {
            assert_eq!(seen_by(&targets.remote_pod, pod, None, to, PORT), own, "{}", pod.name);
        }
        let (client, internet) = (CLIENT[family], INTERNET[family]);
        assert_eq!(seen_by(&self.server, &site.cluster, Some(client), NODE[family], self.node_port), client);

        let extra = addresses(&self.pod, "net1");
        if let Some(extra) = extra.get(family) {
            assert_eq!(seen_by(&self.server, &site.lan, Some(internet), extra, PORT), internet);
        }
        let defaults = pod.sh(&format!("ip -{} route show default", [4, 6][family]));
        assert_eq!((defaults.contains("net1"), defaults.contains("eth0")), (has_default_route, !has_default_route));
        if has_default_route {
            assert_eq!(seen_by(&targets.internet, pod, None, internet, PORT), extra[family], "{}", pod.name);
        }
    }

    /// Shows that the site tells a pod with the key from one without.
    fn assert_cut_off(&self, site: &Site, targets: &Targets, family: usize) {
        let (pod, service) = (&self.pod.sandbox, text(&targets.service["spec"]["clusterIPs"][family]));
        wait_for("the LAN", || targets.internet.reached_from(pod, None, INTERNET[family], PORT));
        assert_eq!(targets.remote_pod.reached_from(pod, None, service, PORT), None);
        assert_eq!(self.server.reached_from(&site.cluster, Some(CLIENT[family]), NODE[family], self.node_port), None);
        assert!(!pod.sh("ip -4 rule; ip -6 rule").contains("32000:"));
    }
}

#[test]
fn dns_services_and_node_ports_work_whoever_moves_the_default_route_over_each_shape_of_primary() {
    let site = Site::start();
    let keys = json!({"clusterCIDR": CLUSTER_CIDR});
    let mut daemon = site.node.daemon(&keys);
    create_networks(&site);
    let endpoints = REMOTE_POD.map(String::from);
    let targets = Targets {
        remote_pod: Server::start(&site.cluster),
        internet: Server::start(&site.lan),
        service: site.service("web", &json!({}), ("TCP", PORT), &endpoints),
        dns: site.service("dns", &json!({}), ("UDP", 53), &endpoints),
    };
    let without_key = Workload::start(&site, PRIMARIES[0], "without-key");
    let cases = PRIMARIES.iter().flat_map(|primary| NETWORKS_WITH_KEY.map(|network| (primary, network)));
    let start = |&(primary, (name, takes)): &(&&str, _)| (Workload::start(&site, primary, name), takes);
    let workloads = in_parallel(&Vec::from_iter(cases), 4, start);
    for rp_filter in [1, 0] {
        for (workload, takes) in &workloads {
            set_rp_filter(&workload.pod, rp_filter);
            (0..2).for_each(|family| workload.assert_everything_is_reached(&site, &targets, family, takes[family]));
        }
    }
    (0..2).for_each(|family| without_key.assert_cut_off(&site, &targets, family));
    let over_cilium = &workloads.last().unwrap().0.pod;
    assert!(over_cilium.sandbox.sh("ip route show 10.43.0.0/24").contains("mtu 1450"));

    // One range is added under a running daemon, and one while there is none.
    let running = &workloads[0].0.pod.sandbox;
    let add_range = |n: u8| {
        let cidrs = [format!("10.{n}.0.0/24"), format!("fd00:{n}::/112")];
        let object = json!({"metadata": {"name": format!("range{n}")}, "spec": {"cidrs": cidrs}});
        API.must("POST", "/apis/networking.k8s.io/v1/servicecidrs", Some(&object));
        let addresses = [format!("10.{n}.0.9"), format!("fd00:{n}::9")];
        site.service(
            &format!("late{n}"),
            &json!({"clusterIP": addresses[0], "clusterIPs": addresses}),
            ("TCP", PORT),
            &endpoints,
        );
        addresses
    };
    let assert_reached = |addresses: [String; 2]| {
        addresses.iter().for_each(|to| drop(wait_for(to, || targets.remote_pod.reached_from(running, None, to, PORT))));
    };
    assert_reached(add_range(144));
    daemon.terminate();
    let while_down = add_range(145);
    let _daemon = site.node.daemon(&keys);
    assert_reached(while_down);

    workloads.iter().map(|(workload, _)| workload).chain([&without_key]).for_each(|workload| workload.pod.cni.del());
    site.node.assert_clean();
}
