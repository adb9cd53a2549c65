//! What a pod can ask for, and what the node's config gives it.

use braid_testkit::{Daemon, braid, go_plugins_dir, in_parallel, wait_for, wait_until};
use serde_json::{Value, json};

use crate::node::{API, DEFAULT_NETWORK, NETWORKS, Node, STATE, create_namespace};

#[test]
fn the_daemon_drives_the_go_bridge_and_macvlan() {
    let node = Node::new();
    for plugin in ["bridge", "macvlan", "host-local"] {
        node.host.install(&go_plugins_dir().join(plugin));
    }
    let _daemon = node.daemon(&json!({"cniVersion": "0.3.1"}));
    node.network("lan", &node.macvlan(1));
    let (one, two) = (node.pod("one", "lan"), node.pod("two", r#"[{"name": "lan", "interface": "data"}]"#));
    let result = one.cni.add();
    two.cni.add();

    assert_eq!((&result["cniVersion"], &result["ips"][0]["version"]), (&json!("0.3.1"), &json!("4")));
    assert_eq!(one.sandbox.addresses("eth0")[0], result["ips"][0]["address"]);
    assert_eq!(two.sandbox.addresses("data"), ["192.168.1.3/24"]);
    wait_until("a ping over net1", || one.sandbox.try_sh("ping -c1 -W1 -I net1 192.168.1.3").is_ok());
    let (name, mac) = (format!("{}/lan", node.name), &one.sandbox.ip("link show net1")[0]["address"]);
    let entry = json!({"name": name, "interface": "net1", "ips": ["192.168.1.2"], "mac": mac, "dns": {}});
    assert_eq!((&one.status()[0]["default"], &one.status()[1]), (&json!(true), &entry));
    assert_eq!(one.wait_for_event("net1"), format!("Normal AddedInterface: Add net1 [192.168.1.2/24] from {name}"));

    for pod in [one, two] {
        pod.cni.del();
        assert_eq!(pod.sandbox.links(), [""; 0]);
    }
    node.assert_clean();
}

#[test]
fn requested_addresses_and_arguments_reach_the_kernel() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let mut macvlan = node.macvlan(1);
    (macvlan["ipam"], macvlan["capabilities"]) = (json!({"type": "static"}), json!({"ips": true}));
    let tuning = json!({"type": "tuning", "capabilities": {"mac": true}});
    node.network("fixed", &json!({"cniVersion": "0.4.0", "plugins": [macvlan, tuning]}));
    let item = json!({"name": "fixed", "ips": ["192.0.2.7/24", "2001:db8::7/64"], "mac": "02:00:00:00:00:07",
        "cni-args": {"mtu": 1300}});
    let pod = node.pod("p", &json!([item]).to_string());
    pod.cni.add();
    assert_eq!(pod.sandbox.addresses("net1"), ["192.0.2.7/24", "2001:db8::7/64"]);
    let link = &pod.sandbox.ip("link show net1")[0];
    assert_eq!((&link["address"], &link["mtu"]), (&json!("02:00:00:00:00:07"), &json!(1300)));
}

#[test]
fn a_plugin_gets_the_capabilities_that_it_declares_on_add_and_again_on_del() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let mut config = node.stand_in("able");
    config["capabilities"] = json!({"portMappings": true, "bandwidth": true, "infinibandGUID": true, "dns": true});
    node.network("able", &config);
    let (ports, guid) = (json!([{"hostPort": 80, "containerPort": 8080}]), "00:11:22:33:44:55:66:77");
    let item = json!({"name": "able", "portMappings": ports, "bandwidth": {"ingressRate": 1}, "infiniband-guid": guid,
        "ips": ["192.0.2.7"], "deviceID": "7", "defaultRoute": []});
    let pod = node.pod("p", &json!([item]).to_string());
    let offered = json!({"dns": {"Servers": ["192.0.2.53"]}, "cgroupPath": "/pod"});
    pod.cni.clone().with("runtimeConfig", offered).args(&format!("{};EXTRA=a=b", pod.args)).add();
    pod.cni.del();

    let bandwidth = json!({"ingressRate": 1, "ingressBurst": 0, "egressRate": 0, "egressBurst": 0});
    let expected = json!({"portMappings": ports, "bandwidth": bandwidth, "infinibandGUID": guid, "dns": {"Servers": ["192.0.2.53"]}});
    for (verb, args_end) in [("ADD", ";EXTRA=a=b;IP=192.0.2.7"), ("DEL", ";EXTRA=a=b")] {
        let call = node.call("able", verb);
        assert_eq!(call["input"]["runtimeConfig"], expected, "{verb}");
        assert!(call["args"].as_str().unwrap().ends_with(args_end), "{call}");
    }
    let warning = pod.wait_for_event("Warning SuspectNetworkConfig");
    assert!(warning.contains("did you mean \"default-route\"?; deviceID is ignored"), "{warning}");
}

#[test]
fn default_route_moves_only_the_families_that_it_names() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    let mut dual = node.macvlan(1);
    dual["ipam"] = json!({"type": "host-local", "ranges": [[{"subnet": "192.168.1.0/24"}], [{"subnet": "fd01::/64"}]]});
    let mut routed = node.macvlan(2);
    routed["ipam"]["routes"] = json!([{"dst": "0.0.0.0/0"}]);
    node.network("dual", &dual);
    node.network("routed", &routed);
    let (v4, v6) = (format!("10.{}.0.1 eth0", node.number), format!("fd00:{}::1 eth0", node.number));
    let asking = |name: &str, gateways: Value| json!({"name": name, "default-route": gateways});
    let cases = [
        (json!([{"name": "dual"}]), [v4.as_str(), &v6]),
        (json!([asking("dual", json!(["192.168.1.9"])), {"name": "routed"}]), ["192.168.1.9 net1", &v6]),
        (json!([asking("dual", json!(["fd01::9"]))]), [&v4, "fd01::9 net1"]),
        (json!([asking("dual", json!(["fd01::9", "192.168.1.9"]))]), ["192.168.1.9 net1", "fd01::9 net1"]),
        (json!([{"name": "dual"}, asking("routed", json!([]))]), ["192.168.2.1 net2", &v6]),
    ];
    for (index, (networks, expected)) in cases.iter().enumerate() {
        let pod = node.pod(&format!("p{index}"), &networks.to_string());
        pod.cni.add();
        assert_eq!(pod.default_routes(), expected, "{networks}");
        pod.cni.must("CHECK");
    }
}

#[test]
fn the_nodes_config_adds_networks_that_a_pod_can_replace_or_be_exempt_from() {
    let node = Node::new();
    node.network("own", &node.macvlan(1));
    node.network("everyone", &node.macvlan(2));
    node.network("filed", &json!({}));
    API.must("PATCH", &node.network_path("filed"), Some(&json!({"spec": null})));
    let mut filed = node.macvlan(3);
    filed["name"] = "filed".into();
    node.host.write("/etc/cni/multus/net.d/10-any.conf", filed.to_string());
    let mut keys = json!({"multusNamespace": node.name, "defaultNetworks": ["everyone"]});
    let mut daemon = node.daemon(&keys);

    let pod = node.annotated_pod("p", &json!({DEFAULT_NETWORK: "own", NETWORKS: "filed"}));
    assert_eq!(pod.cni.add()["ips"][0]["address"], "192.168.1.2/24");
    assert_eq!(pod.status_summary(), "own@eth0 everyone@net1 filed@net2");
    assert_eq!(
        (&pod.status()[0]["default"], pod.sandbox.addresses("net2")),
        (&json!(true), vec!["192.168.3.2/24".into()])
    );

    daemon.terminate();
    keys["systemNamespaces"] = json!([node.name]);
    let _daemon = node.daemon(&keys);
    let exempt = node.pod("exempt", "");
    exempt.cni.add();
    assert_eq!((exempt.status_summary().as_str(), exempt.sandbox.links()), ("primary@eth0", vec!["eth0".into()]));
}

#[test]
fn drop_ins_follow_the_primary_and_the_auxiliary_chain_follows_everything() {
    let node = Node::new();
    let setting = |key: &str| json!({"type": "tuning", "sysctl": {format!("net.ipv4.conf.{key}"): "1"}}).to_string();
    node.host.write("/etc/cni/net.d/primary/10.conf", setting("eth0.arp_filter"));
    node.host.write("/etc/cni/net.d/last/10.conf", setting("net1.arp_ignore"));
    let _daemon = node.daemon(&json!({"auxiliaryCNIChainName": "last"}));
    node.network("lan", &node.macvlan(1));
    let pod = node.pod("p", "lan");
    pod.cni.add();
    assert_eq!(pod.sandbox.sh("cd /proc/sys/net/ipv4/conf; cat eth0/arp_filter net1/arp_ignore"), "1\n1\n");
    assert_eq!(pod.status_summary(), "primary@eth0 lan@net1");
    pod.cni.del();
    node.assert_clean();
}

#[test]
fn isolation_keeps_a_pod_from_other_namespaces_networks_by_either_annotation() {
    let node = Node::new();
    let [private, global] = ["private", "global"].map(|suffix| format!("{}-{suffix}", node.name));
    for namespace in [&private, &global] {
        create_namespace(namespace);
        API.create_network(namespace, "lan", &node.macvlan(1));
    }
    let _daemon = node.daemon(&json!({"namespaceIsolation": true, "globalNamespaces": format!("other, {global}")}));
    for (name, key) in [("extra", NETWORKS), ("instead", DEFAULT_NETWORK)] {
        let error = node.annotated_pod(name, &json!({key: format!("{private}/lan")})).cni.must_fail("ADD");
        assert!(error.msg.starts_with("namespace isolation enabled, annotation violates permission"), "{error:?}");
    }
    node.assert_clean();
    node.pod("allowed", &format!("{global}/lan")).cni.add();
}

#[test]
fn a_static_pod_starts_before_its_mirror_exists_and_the_mirror_gets_the_status() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let annotations = json!({NETWORKS: "lan", "kubernetes.io/config.source": "file"});
    let pod = node.sandbox("static", "hash-of-the-file", &annotations);
    pod.cni.add();
    assert_eq!(pod.sandbox.links(), ["eth0", "net1"]);
    API.create_pod(&node.name, "static", &node.name, &annotations);
    assert_eq!(pod.status_summary(), "primary@eth0 lan@net1");
}

#[test]
fn plugins_state_and_logs_are_found_in_the_hosts_root_through_its_own_links() {
    let node = Node::new();
    let (data, root) = ("/var/lib/rancher/k3s/data", "/run/hostroot");
    // As on k3s, and visible only in the chroot: absolute links that mean nothing in the daemon's own view.
    node.host.sh(&format!(
        "mkdir {root}; mount --bind {root} {root}; mount --make-unbindable {root}; mount --rbind / {root}
         mount --make-rslave {root}; mount -t tmpfs tmpfs {root}/var/lib; mount -t tmpfs tmpfs {root}/var/log
         mkdir -p {root}{data}/v1; ln -s {data}/v1 {root}{data}/cni; ln -s {} {} {root}{data}/v1/
         rm /opt/cni/bin/bridge /opt/cni/bin/host-local",
        braid("bridge").display(),
        braid("host-local").display()
    ));
    let keys = json!({"chrootDir": root, "binDir": format!("{data}/cni"), "logFile": "/var/log/multus.log"});
    let mut command = node.daemon_command(&keys);
    command.arg("-log-format=json");
    let _daemon = node.ready(Daemon::start(command));
    let pod = node.pod("p", "");
    pod.cni.add();
    assert_eq!(pod.sandbox.links(), ["eth0"]);
    assert!(
        node.host.read(&format!("{root}{STATE}/{}", pod.id)).is_some() && node.host.files("/var/lib/cni").is_empty()
    );

    let log = node.host.read(&format!("{root}/var/log/multus.log")).unwrap();
    let mut lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let added = lines.find(|line| line["message"] == "added").unwrap();
    let fields = [&added["network"], &added["span"]["pod"], &added["span"]["sandbox"]];
    assert_eq!(fields, [&json!("primary"), &json!(format!("{}/p", node.name)), &json!(pod.id)]);
}

#[test]
fn a_burst_queues_behind_a_bounded_number_of_plugins_and_plain_pods_pass_it() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in_network("slow");
    node.set_behaviour("slow.ADD.hangs", "");
    let pods: Vec<_> = (0..12).map(|index| node.pod(&format!("p{index}"), "slow")).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| in_parallel(&pods, pods.len(), |pod| pod.cni.add()));
        node.wait_for_metric("braid_multus_queue_depth 4");
        let running = wait_for("the first plugins", || Some(node.calls().len()).filter(|count| *count >= 8));
        node.pod("plain", "").cni.add();
        node.clear_behaviour("slow.ADD.hangs");
        assert_eq!(running, 8);
    });
    assert!(pods.iter().all(|pod| pod.status_summary() == "primary@eth0 slow@net1"));
}
