//! Ranges that are full, shared or edited, as the plugin, the gauges, `who`, `pools` and `lint` show them.

use std::io::{Read, Write};
use std::net::TcpStream;

use braid_testkit::{Host, items, wait_until};
use serde_json::{Value, json};

use crate::allocator::{findings, redefine, report_running, run};
use crate::output::Output;
use crate::scene::*;
use crate::site::*;

/// Each holder as `ADDRESS POD STATE`, the pod without its namespace.
pub fn holders(scene: &Scene, subject: &str) -> Vec<String> {
    let report = Output::from_server(&API, &format!("who {subject} -o json")).json();
    let line = |each: &Value| ["address", "pod", "state"].map(|key| text(&each[key])).join(" ");
    items(&report["holders"]).map(|each| line(each).replace(&format!("{}/", scene.namespace), "")).collect()
}

/// A running pod on the network `net`, and its address.
pub fn start(scene: &Scene, name: &str, node: &Node, config: &Value) -> (Pod, String) {
    let pod = scene.pod(name, node, config);
    let address = add(&pod.call).split('/').next().unwrap().to_owned();
    report_running(scene, name, &address);
    (pod, address)
}

#[test]
fn a_full_range_blames_no_node_and_the_command_that_it_gives_lists_the_holders() {
    let (scene, mut config) = (Scene::new(), network(json!({"range": "10.6.0.1-10.6.0.2/24"})));
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    scene.define(&config);
    let _pods = ["one", "two"].map(|name| start(&scene, name, &node, &config));
    let error = scene.pod("late", &node, &config).call.must_fail("ADD").msg;
    assert_mentions(&error, &["is full", "widen it"]);
    assert!(!error.contains("dead") && !error.contains("release"), "{error}");

    let expected = ["10.6.0.1 one InUse", "10.6.0.2 two InUse"];
    let subnet = error.split('`').nth(1).unwrap().strip_prefix("kubectl braid who ").unwrap();
    let [full] = <[String; 1]>::try_from(findings(&run(&scene, "doctor -o json"), &["nearly-full"])).unwrap();
    let network = full.split(" | ").find_map(|command| command.strip_prefix("kubectl braid who ")).unwrap();
    for subject in [subnet, network, "10.6.0.1-10.6.0.2", &format!("net -n {namespace}")] {
        assert_eq!(holders(&scene, subject), expected, "{subject}");
    }
    run(&scene, "who net").exits(0).says(&format!("10.6.0.2 {namespace}/two {} {namespace}/net InUse", node.name));
    run(&scene, "who 10.6.0.128/25").exits(1).says("Nobody holds an address from 10.6.0.128 to 10.6.0.255.");
    run(&scene, "who absent").exits(1).says("there is no network absent");

    config["ipam"]["range"] = "10.6.0.1-10.6.0.9/24".into();
    redefine(&scene, &config);
    assert_eq!(start(&scene, "later", &node, &config).1, "10.6.0.3");
    assert_eq!(findings(&run(&scene, "doctor -o json"), &["nearly-full"]), [""; 0]);
}

/// The use and the size that a process reports for a pool.
fn gauges(host: &Host, port: u16, pool: &str) -> Option<[u32; 2]> {
    let (mut stream, mut reply) = (host.enter(|| TcpStream::connect(("127.0.0.1", port))).ok()?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    let value = |name| {
        let series = format!("braid_whereabouts_pool_{name}{{pool=\"{pool}\"}} ");
        reply.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
    };
    Some([value("used")?, value("size")?])
}

#[test]
fn the_gauges_and_pools_follow_an_edit_and_keep_two_networks_of_one_subnet_apart() {
    let (scene, mut config) = (Scene::new(), network(json!({"range": "10.7.0.1-10.7.0.4/24"})));
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    scene.define(&config);
    let controller = scene.controller_with(&["--metrics-address=127.0.0.1:9671"]);
    controller.wait_for_log("mirroring IPPools");
    let _agent = node.agent_with(&["-kubeconfig", KUBECONFIG, "-metrics-address=127.0.0.1:9672"], &[]);
    let _pods = ["one", "two"].map(|name| start(&scene, name, &node, &config));
    // The alert takes the highest of all that are reported.
    let wait_for_gauges = |expected: [u32; 2]| {
        wait_until(&format!("{expected:?}"), || {
            let reported =
                [(API.host(), 9671), (&node.host, 9672)].map(|(host, port)| gauges(host, port, "10.7.0.0-24"));
            reported == [Some(expected); 2]
        });
    };
    wait_for_gauges([2, 4]);

    config["ipam"]["range"] = "10.7.0.2-10.7.0.11/24".into();
    redefine(&scene, &config);
    wait_for_gauges([1, 10]);
    let mut other = network(json!({"range": "10.7.0.100-10.7.0.101/24"}));
    other["name"] = "other".into();
    API.create_network(namespace, "other", &other);
    let _third = scene.running("three", &node, &other);
    wait_for_gauges([1, 2]);
    run(&scene, "pools")
        .exits(0)
        .says(&format!("10.7.0.0/24 (.2 to .11) {namespace}/net 1 9"))
        .says(&format!("10.7.0.0/24 (.100 to .101) {namespace}/other 1 1"))
        .says(&format!("{namespace}/net also has 1 address held outside its ranges: 10.7.0.1"));
    assert_eq!(holders(&scene, &format!("{namespace}/net")), ["10.7.0.1 one InUse", "10.7.0.2 two InUse"]);
    assert_eq!(holders(&scene, &format!("{namespace}/other")), ["10.7.0.100 three InUse"]);
}

#[test]
fn an_edit_of_a_live_networks_identity_is_a_finding_until_its_pods_start_again() {
    let macvlan = |config: &Value| json!({"name": "net", "type": "macvlan", "master": "eth8", "ipam": config["ipam"]});
    let (scene, mut config) = (Scene::new(), network(json!({"range": "10.8.0.0/24"})));
    let (node, namespace) = (scene.node("a"), &scene.namespace);
    scene.define(&macvlan(&config));
    let (mut pod, _) = start(&scene, "web", &node, &config);
    let outside = format!("{namespace}/net also has 1 address held outside its ranges: 10.8.0.1");
    for (key, value, finding, row) in [
        ("network_name", "blue", "started when ipam.network_name was \"\"", format!("{namespace}/net 1 253")),
        ("range", "10.8.1.0/24", "started in a subnet that the network no longer has", outside),
    ] {
        config["ipam"][key] = value.into();
        redefine(&scene, &macvlan(&config));
        run(&scene, "lint").exits(1).says(&format!("pod {namespace}/web {finding}")).says("1 finding in");
        run(&scene, "pools").says(&row);
        assert_eq!(holders(&scene, &format!("{namespace}/net")).len(), 1);

        pod.call.del();
        pod.force_delete();
        pod = start(&scene, "web", &node, &config).0;
        run(&scene, "lint").exits(0);
    }
}

#[test]
fn lint_finds_a_subnet_in_the_clusters_ranges_unless_the_network_is_a_primary() {
    let scene = Scene::new();
    let node = scene.node("a");
    API.must("PATCH", &node_path(&node), Some(&json!({"spec": {"podCIDRs": ["10.44.1.0/24"]}})));
    let on =
        |subnet: &str| json!({"type": "bridge", "bridge": "br9", "ipam": {"type": "host-local", "subnet": subnet}});
    scene.define(&on("10.43.0.128/25"));
    run(&scene, "lint").exits(1).says("subnet 10.43.0.128/25 overlaps the cluster's Service range 10.43.0.0/24");
    redefine(&scene, &on("10.45.0.0/16"));
    run(&scene, "lint").exits(0);
    let mut primary = on("10.44.0.0/16");
    primary["isDefaultGateway"] = true.into();
    redefine(&scene, &primary);
    run(&scene, "lint").exits(1).says("overlaps the cluster's pod range 10.44.1.0/24").says("a second default route");
    let status = json!([{"name": format!("{}/net", scene.namespace), "ips": ["10.44.1.2"], "default": true}]);
    API.create_pod(&scene.namespace, "web", "a", &json!({"k8s.v1.cni.cncf.io/network-status": status.to_string()}));
    run(&scene, "lint").exits(0);
}

#[test]
fn who_tells_a_tenant_what_its_own_pods_report() {
    let (scene, config) = (Scene::new(), network(json!({"range": "10.9.0.0/24"})));
    let namespace = &scene.namespace;
    scene.define(&config);
    let _pod = start(&scene, "web", &scene.node("a"), &config);
    let (resources, user) =
        ("--resource=pods,network-attachment-definitions", format!("--serviceaccount={namespace}:tenant"));
    API.kubectl(&["create", "serviceaccount", "tenant", "-n", namespace]);
    API.kubectl(&["create", "role", "tenant", "-n", namespace, "--verb=list", resources]);
    API.kubectl(&["create", "rolebinding", "tenant", "-n", namespace, "--role=tenant", &user]);
    let kubeconfig = API.kubeconfig_with("tenant", API.kubectl(&["create", "token", "tenant", "-n", namespace]).trim());
    let who = || run(&scene, &format!("who 10.9.0.1 --kubeconfig {}", kubeconfig.display()));
    wait_until("the tenant's rights", || who().status == 0);
    let answer = who().says(&format!("Pod: {namespace}/web")).says("warning: you may not read");
    assert!(!answer.out.contains("no record"), "{answer:?}");
}
