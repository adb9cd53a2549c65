//! The node finishes the DELs that the runtime does not repeat, and no failed DEL reads as a harmless one.

use braid_testkit::{ApiServer, Daemon, wait_until};
use serde_json::json;

use crate::node::{Node, Pod, STATE};
use crate::thin::entrypoint;
use crate::verbs::request;

const PLUGIN_ERROR: &str = r#"{"code": 999, "msg": "the switch said no"}"#;

fn fail_add(node: &Node) -> Pod {
    node.network(
        "lan",
        &json!({"cniVersion": "1.0.0", "plugins": [node.stand_in("holder"), node.stand_in("culprit")]}),
    );
    node.set_behaviour("culprit.ADD.fails", PLUGIN_ERROR);
    node.set_behaviour("holder.DEL.fails", PLUGIN_ERROR);
    let pod = node.pod("forgotten", "lan");
    pod.cni.must_fail("ADD");
    pod
}

/// What containerd does from 1.7.28 on: one DEL after the failed ADD, and then it forgets the sandbox whatever the answer.
fn fail_and_forget(node: &Node) {
    let pod = fail_add(node);
    pod.cni.must_fail("DEL");
    pod.sandbox.destroy();
}

fn dels_of(node: &Node, kind: &str) -> usize {
    node.calls().iter().filter(|call| call["plugin"] == kind && call["verb"] == "DEL").count()
}

#[test]
fn the_daemon_repeats_the_del_of_a_forgotten_sandbox_until_it_works_also_after_a_restart() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({}));
    fail_and_forget(&node);
    wait_until("a third DEL", || dels_of(&node, "holder") > 2);
    node.wait_for_metric("braid_multus_gone_sandboxes 1");
    daemon.kill();
    node.host.write(&format!("{STATE}/braid/locks/of-a-killed-holder"), "");
    node.clear_behaviour("holder.DEL.fails");
    let _daemon = node.daemon(&json!({}));
    node.wait_until_clean();
    node.wait_for_metric("braid_multus_gone_sandboxes 0");
}

#[test]
fn thin_mode_repeats_it_with_no_further_call() {
    let node = Node::new();
    let _entrypoint = node.ready(entrypoint(&node, ApiServer::TOKEN, "--skip-multus-binary-copy"));
    fail_and_forget(&node);
    node.clear_behaviour("holder.DEL.fails");
    node.wait_until_clean();
    assert!(dels_of(&node, "holder") > 2);
}

#[test]
fn thin_mode_finishes_a_del_that_hung_until_the_runtime_killed_it() {
    let node = Node::new();
    let _entrypoint = node.ready(entrypoint(&node, ApiServer::TOKEN, "--skip-multus-binary-copy"));
    let pod = fail_add(&node);
    node.clear_behaviour("holder.DEL.fails");
    node.set_behaviour("holder.DEL.hangs", "");
    let mut del = pod.cni.spawn("DEL");
    // Several sweeps find the namespace still there.
    std::thread::sleep(std::time::Duration::from_secs(21));
    del.kill().and_then(|()| del.wait()).unwrap();
    node.clear_behaviour("holder.DEL.hangs");
    pod.sandbox.destroy();
    node.wait_until_clean();
}

#[test]
fn a_sandbox_that_got_no_del_at_all_is_swept_and_one_that_only_lost_its_name_is_not() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    let [running, gone] = ["running", "gone"].map(|name| node.pod(name, "lan"));
    running.cni.add();
    let held = node.leases();
    gone.cni.add();
    let mut command = running.sandbox.command("sh");
    command.args(["-c", "echo inside; exec sleep 600"]);
    let mut process = Daemon::start(command);
    process.wait_for_log("inside");
    running.sandbox.destroy();
    gone.sandbox.destroy();

    wait_until("the sweep", || node.host.read(&node.record_of("gone")).is_none());
    assert_eq!(node.leases(), held);
    process.kill();
    node.wait_until_clean();
}

#[test]
fn the_sweep_leaves_a_device_alone_while_another_sandbox_has_it() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in_network("vf");
    let [gone, next] = ["gone", "next"].map(|name| node.pod(name, "vf"));
    for pod in [&gone, &next] {
        pod.cni.add();
        // No kubelet allots devices here, so the record is given the keys that an allotted one leaves.
        let file = node.record_of(&pod.sandbox.name);
        let mut record: serde_json::Value = serde_json::from_str(&node.host.read(&file).unwrap()).unwrap();
        (record[1]["deviceID"], record[1]["resourceName"]) = ("0000:01:00.1".into(), "example.com/vf".into());
        node.host.write(&file, record.to_string());
    }
    gone.sandbox.destroy();
    wait_until("the primary's DEL", || node.leases().len() == 2);
    assert_eq!(dels_of(&node, "vf"), 0);
    next.cni.del();
    node.wait_until_clean();
    assert_eq!(node.call("vf", "DEL")["sandbox"], gone.id);
}

/// go-cni looks for these phrases in the message and the details.
#[test]
fn a_failed_del_never_has_the_words_that_containerd_takes_for_success() {
    let node = Node::new();
    let mut daemon = node.daemon(&json!({}));
    node.stand_in_network("lan");
    let pod = node.pod("p", "lan");
    pod.cni.add();
    let cause = json!({"code": 999, "msg": "iptables not found", "details": "open /x: no such file or directory"});
    node.set_behaviour("lan.DEL.fails", cause);
    let printed = || String::from_utf8(pod.cni.spawn("DEL").wait_with_output().unwrap().stdout).unwrap();

    let for_upstreams_shim = node.socket("POST", "/cni", &request(&pod, "DEL", "", &node.runtime_config()).to_string());
    let through_daemon = printed();
    daemon.kill();
    for text in [for_upstreams_shim.1, through_daemon, printed()] {
        assert!(text.contains("iptables not") && text.contains("such file or directory"), "{text}");
        assert!(!text.contains("not found") && !text.contains("no such file or directory"), "{text}");
    }
}

#[test]
fn del_needs_no_free_inode() {
    for has_daemon in [true, false] {
        let node = Node::new();
        let mut daemon = node.daemon(&json!({"logFile": "/var/lib/cni/multus.log"}));
        node.network("lan", &node.macvlan(1));
        let pod = node.pod("p", "lan");
        pod.cni.add();
        node.host.sh("mount -o remount,nr_inodes=200 /var/lib/cni; rm /var/lib/cni/multus.log");
        if !has_daemon {
            daemon.kill();
        }
        node.host.sh("n=0; while touch /var/lib/cni/filler$n; do n=$((n+1)); done");
        pod.cni.del();
        assert_eq!((node.leases(), node.host.read(&node.record_of("p"))), (vec![], None));
        if has_daemon {
            // The DEL could not strike off the link's parent, so the daemon looks into its loss under the sandbox's lock.
            node.wait_until_clean();
        } else {
            node.assert_clean();
        }
    }
}
