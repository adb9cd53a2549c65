//! DEL frees everything or says that it did not, whatever else is gone.

use braid_testkit::wait_until;
use serde_json::{Value, json};

use crate::node::{API, Node, PRIMARY, STATE};
use crate::stand_in::wait_until_gone;

const PLUGIN_ERROR: &str = r#"{"code": 999, "msg": "the switch said no"}"#;

#[test]
fn del_needs_no_pod_network_namespace_api_server_primary_file_or_daemon() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let pods = ["objects", "netns", "api", "daemon"].map(|name| node.pod(name, "lan"));
    for pod in &pods {
        pod.cni.add();
        pod.delete_object();
    }
    API.must("DELETE", &node.network_path("lan"), None);
    // No controller runs here, so the namespace is finalized by hand.
    let mut namespace = API.must("DELETE", &format!("/api/v1/namespaces/{}", node.name), None);
    namespace["spec"]["finalizers"] = json!([]);
    API.must("PUT", &format!("/api/v1/namespaces/{}/finalize", node.name), Some(&namespace));
    let frees_its_three_addresses = |cni: &braid_testkit::Cni| {
        let before = node.leases().len();
        cni.del();
        assert_eq!(node.leases().len(), before - 3);
        cni.del();
    };

    frees_its_three_addresses(&pods[0].cni);
    pods[1].sandbox.destroy();
    frees_its_three_addresses(&pods[1].cni.clone().env("CNI_NETNS", ""));
    daemon.terminate();
    let mut daemon = node.daemon_without_api(&json!({}));
    frees_its_three_addresses(&pods[2].cni);
    daemon.kill();
    node.host.sh(&format!("rm {PRIMARY}"));
    frees_its_three_addresses(&pods[3].cni);
    assert_eq!(pods[3].sandbox.links(), [""; 0]);
    node.assert_clean();
}

#[test]
fn a_failing_del_stops_no_other_is_reported_and_is_all_that_a_retry_repeats() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    ["a", "b", "c"].iter().for_each(|name| node.stand_in_network(name));
    let pod = node.pod("p", "a,b,c");
    pod.cni.add();
    node.set_behaviour("b.DEL.fails", PLUGIN_ERROR);

    let error = pod.cni.must_fail("DEL");
    assert_eq!(error.msg, format!("the switch said no (network {}/b, interface net2)", node.name));
    assert_eq!(pod.wait_for_event("Warning"), format!("Warning FailedRemovingInterface: {}", error.msg));
    assert_eq!((node.leases().len(), pod.sandbox.links().len()), (0, 0));
    node.wait_for_metric(r#"braid_multus_call_duration_seconds_count{verb="DEL",outcome="failure"} 1"#);

    node.clear_behaviour("b.DEL.fails");
    pod.cni.del();
    assert_eq!(node.history(), "a ADD, b ADD, c ADD, c DEL, b DEL, a DEL, b DEL");
    assert_eq!(node.call("b", "DEL")["ifname"], "net2");
    node.assert_clean();
}

#[test]
fn a_failed_add_is_undone_in_reverse_and_what_cannot_be_undone_is_left_for_del() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    ["first", "last"].iter().for_each(|name| node.stand_in_network(name));
    let plugins = ["head", "culprit", "tail"].map(|kind| node.stand_in(kind));
    node.network("chain", &json!({"cniVersion": "1.0.0", "plugins": plugins}));
    for order in ["culprit.ADD.fails", "culprit.DEL.fails", "head.DEL.fails"] {
        node.set_behaviour(order, PLUGIN_ERROR);
    }
    let pod = node.pod("p", "first,chain,last");
    assert!(pod.cni.must_fail("ADD").msg.starts_with("the switch said no"));
    assert_eq!(node.history(), "first ADD, head ADD, culprit ADD, culprit DEL, head DEL, first DEL");
    assert_eq!((node.leases().len(), pod.status_text()), (0, None));

    pod.cni.must_fail("DEL");
    node.clear_behaviour("head.DEL.fails");
    pod.cni.del();
    assert!(node.history().ends_with("first DEL, head DEL, head DEL"), "{}", node.history());
    node.assert_clean();
}

#[test]
fn a_hung_plugin_is_killed_at_the_deadline_and_undone() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({"pluginTimeoutSeconds": 10}));
    node.stand_in_network("stuck");
    node.set_behaviour("stuck.ADD.hangs", "");
    node.set_behaviour("stuck.DEL.fails", PLUGIN_ERROR);
    let pod = node.pod("p", "stuck");
    let error = pod.cni.must_fail("ADD");
    assert!(error.code == 11 && error.msg.starts_with("plugin \"stuck\" did not finish ADD in 10s"), "{error:?}");
    wait_until_gone(&node.call("stuck", "ADD"));
    assert_eq!(pod.sandbox.links(), [""; 0]);

    // A plugin that was killed cannot have cleaned up, so its DEL is repeated until it succeeds.
    node.clear_behaviour("stuck.DEL.fails");
    pod.cni.del();
    assert_eq!(node.history(), "stuck ADD, stuck DEL, stuck DEL");
    node.assert_clean();
}

#[test]
fn an_add_that_the_runtime_gave_up_on_goes_no_further_and_is_undone() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    ["slow", "never"].iter().for_each(|name| node.stand_in_network(name));
    node.set_behaviour("slow.ADD.hangs", "");
    let pod = node.pod("p", "slow,never");
    let mut shim = pod.cni.spawn("ADD");
    node.call("slow", "ADD");
    shim.kill().unwrap();
    shim.wait().unwrap();
    // The daemon serves its sockets on one thread, so by this answer it has seen the hang-up.
    node.socket("GET", "/healthz", "");
    node.clear_behaviour("slow.ADD.hangs");
    wait_until("the ADD to be undone", || node.host.files(STATE) == ["braid/standby.json"]);
    assert_eq!(node.history(), "slow ADD, slow DEL");
    node.assert_clean();
}

#[test]
fn a_truncated_record_is_made_up_for_by_the_cached_results() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let pod = node.pod("p", "lan");
    pod.cni.add();
    node.host.sh(&format!("truncate -s 100 {}", node.record_of("p")));
    pod.cni.del();
    assert_eq!(pod.sandbox.links(), [""; 0]);
    node.assert_clean();
}

#[test]
fn a_saved_config_beyond_recovery_is_named_with_the_way_out() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in_network("lost");
    node.network("lan", &node.macvlan(1));
    let (pod, file) = (node.pod("p", "lost,lan"), node.record_of("p"));
    pod.cni.add();
    let mut record: Value = serde_json::from_str(&node.host.read(&file).unwrap()).unwrap();
    record[1]["Bytes"] = "".into();
    node.host.write(&file, record.to_string());
    node.host.sh(&format!("rm {STATE}/results/lost-*"));

    for _attempt in 0..2 {
        let message = pod.cni.must_fail("DEL").msg;
        assert!(message.contains("/lost (net1) is damaged") && message.ends_with(&file), "{message}");
    }
    node.host.sh(&format!("rm {file}"));
    pod.cni.del();
    node.assert_clean();
}
