//! Every wait has a limit, the limits nest, and a network that hangs delays only its own pods.

use std::os::unix::net::{UnixListener, UnixStream};

use braid_testkit::{Daemon, braid, in_parallel, wait_until};
use nix::sys::socket::{Backlog, listen};
use serde_json::json;

use crate::node::{Node, Pod};

fn hanging_network(node: &Node, name: &str) {
    node.stand_in_network(name);
    node.set_behaviour(&format!("{name}.ADD.hangs"), "");
}

fn pods(node: &Node, prefix: &str, networks: &str, count: usize) -> Vec<Pod> {
    (0..count).map(|index| node.pod(&format!("{prefix}{index}"), networks)).collect()
}

fn adds_begun(node: &Node) -> usize {
    node.calls().iter().filter(|call| call["verb"] == "ADD").count()
}

#[test]
fn hung_networks_hold_up_no_other_network_no_del_and_no_status() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    node.stand_in_network("dead");
    let (old, new) = (node.pod("old", "dead"), node.pod("new", "lan"));
    old.cni.add();
    node.set_behaviour("dead.ADD.hangs", "");
    hanging_network(&node, "other");
    // More than the daemon's shared slots, and some of them also want the healthy network.
    let stuck: Vec<_> = pods(&node, "a", "lan,dead", 9).into_iter().chain(pods(&node, "b", "other", 8)).collect();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| in_parallel(&stuck, stuck.len(), |pod| pod.cni.add()));
        wait_until("the hung plugins", || adds_begun(&node) == 1 + 16);
        new.cni.add();
        old.cni.del();
        new.cni.clone().with("cniVersion", "1.1.0").must("STATUS");
        assert!(!waiting.is_finished());
        ["dead", "other"].iter().for_each(|name| node.clear_behaviour(&format!("{name}.ADD.hangs")));
    });
}

#[test]
fn a_gc_that_waits_for_a_hung_network_holds_up_nobody() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &node.macvlan(1));
    hanging_network(&node, "dead");
    let (stuck, new) = (node.pod("stuck", "dead"), node.pod("new", "lan"));
    let valid = ["stuck", "new"].map(|name| json!({"containerID": node.id_of(name), "ifname": "eth0"}));
    let gc = new.cni.clone().with("cniVersion", "1.1.0").with("cni.dev/valid-attachments", valid.to_vec());
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| stuck.cni.add());
        node.call("dead", "ADD");
        scope.spawn(|| gc.must("GC"));
        node.wait_for_metric("braid_multus_queue_depth 1");
        new.cni.add();
        assert!(!waiting.is_finished());
        node.clear_behaviour("dead.ADD.hangs");
    });
}

#[test]
fn an_add_ends_at_its_own_limit_with_the_cause_whether_it_runs_or_queues() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({"addTimeoutSeconds": 20, "connectionLimit": 2}));
    hanging_network(&node, "dead");
    // The second has less time, as if its shim had waited for the daemon.
    let (running, queued) = (node.pod("running", "dead"), node.pod("queued", "dead"));
    std::thread::scope(|scope| {
        let first = scope.spawn(|| running.cni.must_fail("ADD"));
        node.call("dead", "ADD");
        let error = queued.cni.clone().with("addTimeoutSeconds", 1).must_fail("ADD");
        assert!(error.code == 11 && error.msg.ends_with(&format!("other pods on {}/dead", node.name)), "{error:?}");
        let error = first.join().unwrap();
        assert!(error.msg.starts_with("plugin \"dead\" did not finish ADD"), "{error:?}");
    });
    assert_eq!(node.history(), "dead ADD, dead DEL");
    node.assert_clean();
}

#[test]
fn a_del_that_hangs_leaves_time_for_the_other_networks() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in_network("dead");
    let pod = node.pod("p", "dead");
    pod.cni.add();
    node.set_behaviour("dead.DEL.hangs", "");
    let error = pod.cni.clone().with("addTimeoutSeconds", 12).must_fail("DEL");
    assert!(error.msg.starts_with("plugin \"dead\" did not finish DEL") && !error.msg.contains("90s"), "{error:?}");
    assert_eq!(node.leases(), [""; 0]);
}

#[test]
fn a_dhcp_network_with_no_server_says_so_before_its_plugin_is_killed() {
    let node = Node::new();
    node.host.install(&braid("dhcp"));
    let mut command = node.host.command(braid("dhcp"));
    command.arg("daemon");
    let _dhcp = Daemon::start(command);
    wait_until("the DHCP daemon", || UnixStream::connect(node.host.path("/run/cni/dhcp.sock")).is_ok());
    let _daemon = node.daemon(&json!({"pluginTimeoutSeconds": 16}));
    let mut config = node.macvlan(1);
    config["ipam"] = json!({"type": "dhcp"});
    node.network("lan", &config);
    let error = node.pod("p", "lan").cni.must_fail("ADD");
    assert!(error.msg.contains("no DHCP server"), "{error:?}");
    node.assert_clean();
}

#[test]
fn a_daemon_whose_backlog_is_full_counts_as_down() {
    let node = Node::new();
    node.daemon(&json!({"daemonWaitSeconds": 0})).kill();
    node.network("lan", &node.macvlan(1));
    let socket = node.host.path("/run/multus/multus.sock");
    std::fs::remove_file(&socket).unwrap();
    let listener = UnixListener::bind(&socket).unwrap();
    listen(&listener, Backlog::new(0).unwrap()).unwrap();
    let _queued = UnixStream::connect(&socket).unwrap();

    let (plain, asking) = (node.pod("plain", ""), node.pod("asking", "lan"));
    let mut shim = plain.cni.spawn("ADD");
    wait_until("the shim to act alone", || shim.try_wait().unwrap().is_some_and(|status| status.success()));
    assert!(asking.cni.must_fail("ADD").msg.starts_with("the Multus daemon is not answering"));
}
