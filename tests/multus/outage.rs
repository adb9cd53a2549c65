//! With the daemon or the API server away, plain pods still start and no other pod starts short of a network.

use braid_testkit::{Daemon, wait_until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::node::{API, CONF, DEFAULT_NETWORK, NETWORKS, Node, PRIMARY, STATUS};
use crate::stand_in::wait_until_gone;

#[test]
fn without_the_daemon_only_a_plain_pod_starts_and_its_status_comes_later() {
    let node = Node::new();
    let keys = json!({"daemonWaitSeconds": 1, "cleanupConfigOnExit": true});
    node.network("lan", &node.macvlan(1));
    assert!(node.daemon(&keys).terminate().success());
    assert!(node.host.read(CONF).is_some());

    let unknown = node.pod("unknown", "").cni.with("runtimeConfig", json!({}));
    let own_primary = node.annotated_pod("own", &json!({DEFAULT_NETWORK: "lan"})).cni;
    for cni in [node.pod("asking", "lan").cni, own_primary, unknown] {
        let error = cni.must_fail("ADD");
        assert!(error.code == 11 && error.msg.starts_with("the Multus daemon is not answering"), "{error:?}");
        cni.del();
    }
    node.assert_clean();

    // The primary may be upgraded while the daemon is away.
    let mut primary = node.bridge_primary();
    primary["plugins"][0]["mtu"] = 1400.into();
    node.host.write(PRIMARY, primary.to_string());
    let plain = node.pod("plain", "");
    plain.cni.add();
    assert_eq!((&plain.sandbox.ip("link show eth0")[0]["mtu"], plain.status_text()), (&json!(1400), None));
    let _daemon = node.daemon(&keys);
    assert_eq!(plain.status_summary(), "primary@eth0");
}

#[test]
fn a_status_that_the_api_server_refuses_does_not_hold_up_the_others() {
    let node = Node::new();
    node.daemon(&json!({})).kill();
    // Its annotations leave no room for a status, and its sandbox's name sorts first.
    let (full, next) = (node.annotated_pod("a", &json!({"padding": "x".repeat((256 << 10) - 20)})), node.pod("b", ""));
    full.cni.add();
    next.cni.add();
    let _daemon = node.daemon(&json!({}));
    assert_eq!((next.status_summary().as_str(), full.status_text()), ("primary@eth0", None));
}

#[test]
fn the_shim_never_acts_alone_for_a_pod_that_the_config_gives_more_than_the_primary() {
    let node = Node::new();
    node.network("everyone", &node.macvlan(1));
    let mut keys = json!({"daemonWaitSeconds": 0, "multusNamespace": node.name, "defaultNetworks": ["everyone"]});
    node.daemon(&keys).kill();
    let pod = node.pod("p", "");
    assert_eq!(pod.cni.must_fail("ADD").code, 11);
    keys["systemNamespaces"] = json!([node.name]);
    node.daemon(&keys).kill();
    pod.cni.add();
}

#[test]
fn a_frozen_daemon_holds_up_neither_a_plain_pod_nor_a_del() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let (old, new) = (node.pod("old", "lan"), node.pod("new", ""));
    old.cni.add();
    daemon.signal(Signal::SIGSTOP);
    old.cni.del();
    new.cni.add();
    daemon.signal(Signal::SIGCONT);
    assert_eq!((old.sandbox.links().len(), new.status_summary().as_str()), (0, "primary@eth0"));
}

#[test]
fn an_add_whose_daemon_is_killed_under_it_is_finished_by_the_next_daemon() {
    let node = Node::new();
    let keys = json!({"daemonWaitSeconds": 200});
    let mut daemon = node.daemon(&keys);
    node.network("lan", &node.macvlan(1));
    node.stand_in_network("slow");
    node.set_behaviour("slow.ADD.hangs", "");
    let pod = node.pod("p", "lan,slow");
    let _daemon = std::thread::scope(|scope| {
        scope.spawn(|| pod.cni.add());
        let interrupted = node.call("slow", "ADD");
        daemon.kill();
        wait_until_gone(&interrupted);
        node.clear_behaviour("slow.ADD.hangs");
        node.daemon(&keys)
    });
    assert_eq!(node.history(), "slow ADD, slow DEL, slow ADD");
    assert_eq!((pod.status_summary().as_str(), node.leases().len()), ("primary@eth0 lan@net1 slow@net2", 3));
}

#[test]
fn a_daemon_that_is_told_to_stop_first_finishes_the_calls_that_it_began() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({}));
    node.stand_in_network("slow");
    node.set_behaviour("slow.ADD.hangs", "");
    let pod = node.pod("p", "slow");
    std::thread::scope(|scope| {
        scope.spawn(|| pod.cni.add());
        node.call("slow", "ADD");
        daemon.signal(Signal::SIGTERM);
        daemon.wait_for_log("shutting down");
        node.clear_behaviour("slow.ADD.hangs");
    });
    assert!(daemon.wait().success());
    assert_eq!(pod.status_summary(), "primary@eth0 slow@net1");
}

#[test]
fn a_revoked_token_stops_only_pods_that_ask_for_networks_until_it_is_renewed() {
    let node = Node::new();
    node.network("lan", &node.macvlan(1));
    let command = node.daemon_command(&json!({}));
    API.mount_service_account(&node.host, "revoked");
    let daemon = node.ready(Daemon::start(command));
    let (plain, asking) = (node.pod("plain", ""), node.pod("asking", "lan"));
    plain.cni.add();
    let error = asking.cni.must_fail("ADD");
    assert!(error.code == 11 && error.msg.starts_with("the API server refused the credentials"), "{error:?}");

    API.mount_service_account(&node.host, braid_testkit::ApiServer::TOKEN);
    asking.cni.add();
    assert_eq!(plain.status_summary(), "primary@eth0");
    assert!(!daemon.log().contains("revoked") && !daemon.log().contains(braid_testkit::ApiServer::TOKEN));
}

#[test]
fn a_pod_that_was_started_without_multus_is_reported_and_still_deleted_clean() {
    let node = Node::new();
    node.network("lan", &node.macvlan(1));
    // Until the daemon has run, the primary's config is the runtime's first.
    let [fresh, rebooted, plain] =
        [("fresh", "lan"), ("rebooted", "lan"), ("plain", "")].map(|(name, networks)| node.pod(name, networks));
    rebooted.annotate(STATUS, r#"[{"name": "primary", "ips": ["192.0.2.1"], "default": true}]"#);
    [&fresh, &rebooted, &plain].iter().for_each(|pod| pod.start());
    let _daemon = node.daemon(&json!({}));
    let served = node.pod("served", "lan");
    served.start();

    for pod in [&fresh, &rebooted] {
        pod.wait_for_event("Warning NetworksMissing: the pod was started without Multus");
    }
    node.wait_for_metric("braid_multus_bypassed_pods 2");
    for pod in [&fresh, &rebooted, &plain, &served] {
        pod.cni.clone().plugin("multus-shim").stdin(node.runtime_config()).del();
        pod.delete_object();
    }
    node.wait_for_metric("braid_multus_bypassed_pods 0");
    wait_until("the served pod's events", || served.events().len() == 2);
    assert_eq!(plain.events(), [""; 0]);
    node.assert_clean();
}

#[test]
fn a_daemon_that_is_not_told_its_node_watches_only_the_pods_of_the_hosts_name() {
    let node = Node::new();
    let hostname = nix::unistd::gethostname().unwrap().to_string_lossy().to_lowercase();
    let annotations = json!({NETWORKS: "lan"});
    let [elsewhere, here] = [("elsewhere", &node.name), ("here", &hostname)].map(|(name, on)| {
        API.create_pod(&node.name, name, on, &annotations);
        let pod = node.sandbox(name, "", &annotations);
        pod.report_running("192.0.2.1");
        pod
    });
    let mut command = node.daemon_command(&json!({}));
    command.env_remove("MULTUS_NODE_NAME");
    let _daemon = Daemon::start(command);
    here.wait_for_event("NetworksMissing");
    node.wait_for_metric("braid_multus_bypassed_pods 1");
    assert_eq!(elsewhere.events(), [""; 0]);
}
