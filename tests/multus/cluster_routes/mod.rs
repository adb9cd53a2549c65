//! `keepClusterRoutes`: what a pod's kernel has after an ADD, a hot-plug and a refusal. `traffic` sends the packets.

mod site;
mod traffic;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::{ApiServer, Daemon, Relay, braid, wait_until};
use serde_json::{Value, json};

use crate::hot_plug::{self, edit};
use crate::node::{API, NETWORKS, Node, Pod, STATE};
use crate::thin::entrypoint;

/// A dual-stack macvlan whose IPAM names gateways, and with `default_routes` also routes through them.
fn lan(node: &Node, n: u8, key: impl Into<Value>, default_routes: bool) -> Value {
    let mut config = node.macvlan(n);
    let ranges = json!([[{"subnet": format!("192.168.{n}.0/24")}], [{"subnet": format!("fd01:{n}::/64")}]]);
    let routes = if default_routes { json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]) } else { json!([]) };
    config["ipam"] = json!({"type": "host-local", "ranges": ranges, "routes": routes});
    config["keepClusterRoutes"] = key.into();
    config
}

fn with_default_route(name: &str, n: u8) -> Value {
    json!({"name": name, "interface": name, "default-route": [format!("192.168.{n}.1"), format!("fd01:{n}::1")]})
}

/// Every rule and every route of the pod, but for those of its own addresses.
fn routing(pod: &Pod) -> String {
    pod.sandbox
        .sh("for family in 4 6; do ip -$family rule; ip -$family route show table all; done | grep -v 'table local'")
}

/// The destinations that Multus routes over the primary.
fn kept_ranges(pod: &Pod) -> Vec<String> {
    let routes = pod.sandbox.sh("for family in 4 6; do ip -$family route show proto 177 dev eth0; done");
    routes.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

fn gateway_to(pod: &Pod, query: &str) -> String {
    pod.sandbox.ip(&format!("route get {query}"))[0]["gateway"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn each_unplug_and_each_failed_plug_puts_back_the_routes_that_were_there() {
    let node = Node::new();
    let keys = json!({"clusterRoutes": "10.200.0.0/16,fd02::/64", "cniVersion": "1.0.0"});
    let mut daemon = hot_plug::daemon(&node, &keys);
    node.network("other", &lan(&node, 1, false, true));
    node.network("a", &lan(&node, 2, true, false));
    node.network("b", &lan(&node, 3, true, true));
    let (a, b, other) = (with_default_route("a", 2), json!({"name": "b", "interface": "b"}), json!({"name": "other"}));
    let pod = node.pod("p", "");
    pod.start();
    let set = |items: &[&Value], extras: &str| {
        edit(&pod, &json!(items).to_string(), format!("primary@eth0 {extras}").trim_end());
        pod.cni.must("CHECK");
    };
    let (plain, primary) = (routing(&pod), format!("10.{}.0.1", node.number));

    set(&[&b], "b@b");
    assert_eq!(pod.default_routes(), ["192.168.3.1 b", "fd01:3::1 b"]);
    assert_eq!(kept_ranges(&pod), ["10.200.0.0/16", "fd02::/64"]);
    let with_b = routing(&pod);
    set(&[&b, &a], "b@b a@a");
    assert_eq!(pod.default_routes(), ["192.168.2.1 a", "fd01:2::1 a"]);
    let queries = ["10.200.0.9", "203.0.113.9 from 192.168.3.2", &format!("203.0.113.9 from 10.{}.0.2", node.number)];
    assert_eq!(queries.map(|query| gateway_to(&pod, query)), [&primary, "192.168.3.1", &primary]);
    daemon.kill();
    let _daemon = hot_plug::daemon(&node, &keys);
    set(&[&b], "b@b");
    assert_eq!(routing(&pod), with_b);
    set(&[], "");
    assert_eq!(routing(&pod), plain);

    // The default routes of a network without the key come back too, in their order.
    set(&[&other], "other@net1");
    let with_other = routing(&pod);
    edit(&pod, &json!([other, a]).to_string(), "primary@eth0 other@net1 a@a");
    edit(&pod, &json!([other]).to_string(), "primary@eth0 other@net1");
    assert_eq!(routing(&pod), with_other);

    set(&[], "");
    let before = routing(&pod);
    pod.annotate(NETWORKS, &json!([with_default_route("a", 99)]).to_string());
    pod.wait_for_event("Warning FailedAddingInterface: default-route 192.168.99.1");
    pod.annotate(NETWORKS, "");
    wait_until("the routes from before", || routing(&pod) == before);
    pod.cni.del();
    node.assert_clean();
}

#[test]
fn a_pod_that_started_with_the_key_gets_the_primarys_default_routes_when_the_network_is_unplugged() {
    let node = Node::new();
    let _daemon = hot_plug::daemon(&node, &json!({}));
    node.network("a", &lan(&node, 1, true, true));
    let pod = node.pod("p", &json!([with_default_route("a", 1)]).to_string());
    pod.start();
    pod.wait_for_event("SuspectNetworkConfig: keepClusterRoutes does not know the cluster's pod range");
    edit(&pod, "", "primary@eth0");
    let n = node.number;
    assert_eq!(pod.default_routes(), [format!("10.{n}.0.1 eth0"), format!("fd00:{n}::1 eth0")]);
    assert!(!["proto 177", "table", "32000:"].iter().any(|trace| routing(&pod).contains(trace)), "{}", routing(&pod));
}

/// A held lock stands in for a call that is in progress.
#[test]
fn a_busy_pod_gets_a_new_range_later_and_pods_that_start_meanwhile_do_not_count_as_out_of_date() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({"clusterRoutes": "10.200.0.0/16"}));
    node.network("a", &lan(&node, 1, true, true));
    let start_busy = |name: &str| {
        let pod = node.pod(name, "a");
        pod.start();
        let lock = std::fs::File::create(node.host.path(format!("{STATE}/braid/locks/{}", pod.id))).unwrap();
        lock.lock().unwrap();
        (pod, lock)
    };
    let (old, lock) = start_busy("old");
    daemon.terminate();
    let daemon = node.daemon(&json!({"clusterRoutes": "10.200.0.0/16,10.201.0.0/16"}));
    let warnings = || daemon.log().matches("may be out of date").count();
    wait_until("a warning", || warnings() > 0);
    let (new, _lock) = start_busy("new");
    let so_far = warnings();
    wait_until("another try", || warnings() > so_far);
    assert!(!daemon.log().contains(&format!("locks/{}", new.id)), "{}", daemon.log());
    drop(lock);
    wait_until("the new range", || kept_ranges(&old).contains(&"10.201.0.0/16".into()));
}

#[test]
fn check_names_a_route_a_table_or_a_rule_that_has_gone() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({"clusterRoutes": "10.200.0.0/16", "cniVersion": "1.0.0"}));
    node.network("a", &lan(&node, 1, true, false));
    let pod = node.pod("p", "a");
    pod.start();
    // Neither is Multus's to route.
    pod.sandbox.sh("ip address add fd01:1::99/64 dev net1 nodad; ip route add 198.51.100.0/24 dev net1");
    pod.cni.must("CHECK");
    let table = 10_000 + pod.sandbox.ip("link show net1")[0]["ifindex"].as_u64().unwrap();
    for (script, missing) in [
        ("ip route del 10.200.0.0/16".to_owned(), "the route to 10.200.0.0/16".to_owned()),
        (format!("ip -6 route flush table {table}"), format!("table {table} for fd01:1::2")),
        ("ip rule del from 192.168.1.2".to_owned(), format!("the rule from 192.168.1.2 to table {table}")),
    ] {
        pod.sandbox.sh(&script);
        let error = pod.cni.must_fail("CHECK");
        assert!(error.msg.contains(&missing) && error.msg.contains("keepClusterRoutes"), "{error:?}");
    }
}

#[test]
fn sbr_keeps_its_own_rules_and_a_network_attached_by_another_program_is_served_too() {
    let node = Node::new();
    node.host.install(&braid("sbr"));
    let _daemon = node.daemon(&json!({"clusterRoutes": "10.200.0.0/16"}));
    let plugins = json!([node.macvlan(1), {"type": "sbr"}]);
    node.network("sbr", &json!({"cniVersion": "1.0.0", "keepClusterRoutes": true, "plugins": plugins}));
    let pod = node.pod("p", "sbr");
    pod.start();
    let before = routing(&pod);
    assert_eq!(pod.sandbox.sh("ip rule show from 192.168.1.2 | cut -f2").trim(), "from 192.168.1.2 lookup 100");

    let mut config = lan(&node, 2, true, true);
    config["name"] = "external".into();
    let delegate = |verb: &str| {
        let env = json!({"CNI_COMMAND": verb, "CNI_CONTAINERID": pod.id, "CNI_NETNS": pod.sandbox.netns(),
            "CNI_IFNAME": "extra", "CNI_ARGS": pod.args, "CNI_PATH": "/opt/cni/bin"});
        let request = json!({"env": env, "config": BASE64.encode(config.to_string())});
        let (status, reply) = node.socket("POST", "/delegate", &request.to_string());
        assert_eq!(status, 200, "{reply}");
    };
    delegate("ADD");
    assert_eq!(pod.default_routes(), ["192.168.2.1 extra", "fd01:2::1 extra"]);
    delegate("DEL");
    assert_eq!(routing(&pod), before);
}

#[test]
fn thin_mode_joins_its_flags_with_the_service_cidr_objects() {
    let node = Node::new();
    let flags =
        "--skip-multus-binary-copy --cluster-cidr=10.200.0.0/16 --service-cidr=10.201.0.0/16 --cluster-dns=10.202.0.10";
    let _entrypoint = node.ready(entrypoint(&node, ApiServer::TOKEN, flags));
    node.network("a", &lan(&node, 1, true, true));
    let pod = node.pod("p", "a");
    pod.cni.add();
    let kept = kept_ranges(&pod);
    for range in ["10.43.0.0/24", "fd00:43::/112", "10.200.0.0/16", "10.201.0.0/16", "10.202.0.10", "169.254.20.10"] {
        assert!(kept.contains(&range.into()), "{range} is not among {kept:?}");
    }
}

#[test]
fn a_key_that_cannot_work_is_named_runs_no_plugin_and_stops_no_other_pod() {
    let (node, relay) = (Node::new(), Relay::in_front_of(&API));
    let _daemon: Daemon = crate::api_server::daemon_behind(&relay, &node, json!({"clusterCIDR": "10.200.0.0/16"}));
    node.network("a", &lan(&node, 1, true, true));
    node.network("mistyped", &lan(&node, 2, "yes", true));
    node.network("without", &lan(&node, 3, false, false));
    // Stands in for a cluster before Kubernetes 1.33.
    relay.turn_away_once("/servicecidrs", 404, 0);
    for (network, cause) in
        [("a", "keepClusterRoutes needs the cluster's service range"), ("mistyped", "keepClusterRoutes")]
    {
        let pod = node.pod(network, network);
        let error = pod.cni.must_fail("ADD");
        assert!(error.msg.contains(cause) && error.msg.contains(network), "{error:?}");
        assert_eq!(pod.sandbox.links(), [""; 0]);
        node.assert_clean();
        assert_eq!(node.host.files("/var/lib/cni/networks"), [""; 0]);
    }
    relay.take_requests();
    node.pod("without", "without").cni.add();
    assert!(!relay.take_requests().iter().any(|line| line.contains("servicecidrs")));
}
