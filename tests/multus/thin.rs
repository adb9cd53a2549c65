//! Thin mode, and the installers.

use braid_testkit::{ApiServer, Daemon, braid, try_run, wait_until};
use serde_json::json;

use crate::node::{API, CONF, Node, PRIMARY};

const KUBECONFIG: &str = "/etc/cni/net.d/multus.d/multus.kubeconfig";

pub fn entrypoint(node: &Node, token: &str, flags: &str) -> Daemon {
    let mut command = node.host.command(braid("thin_entrypoint"));
    let folders = "--cni-bin-dir /opt/cni/bin --cni-conf-dir=/etc/cni/net.d --multus-autoconfig-dir=/etc/cni/net.d";
    command.args(folders.split(' ').chain(flags.split_whitespace())).arg(format!("--metrics-address=:{}", node.port()));
    command.envs(API.mount_service_account(&node.host, token));
    Daemon::start(command)
}

#[test]
fn the_entrypoint_installs_a_plugin_that_attaches_reports_and_deletes() {
    let node = Node::new();
    node.host.sh("rm /opt/cni/bin/multus");
    let flags = "--cleanup-config-on-exit=true --multus-log-level=verbose --multus-log-file=/run/multus.log";
    let mut entrypoint = node.ready(entrypoint(&node, ApiServer::TOKEN, flags));
    assert!(entrypoint.terminate().success());
    assert_eq!(node.host.files("/etc/cni/net.d")[0], "00-multus.conflist");

    node.network("lan", &node.macvlan(1));
    let pod = node.pod("p", "lan");
    pod.cni.add();
    assert_eq!(
        (pod.status_summary().as_str(), pod.sandbox.addresses("net1")),
        ("primary@eth0 lan@net1", vec!["192.168.1.2/24".into()])
    );
    pod.wait_for_event("Add eth0");
    assert!(node.host.read("/run/multus.log").unwrap().contains("interface=\"net1\""));

    node.host.write(KUBECONFIG, "not: [a kubeconfig");
    pod.cni.del();
    node.assert_clean();
}

#[test]
fn flags_become_keys_and_the_config_follows_a_late_and_changing_primary() {
    let node = Node::new();
    node.host.sh(&format!("rm {PRIMARY}"));
    let flags = "--skip-multus-binary-copy --namespace-isolation --global-namespaces=a,b --multus-log-to-stderr=false \
                 --additional-bin-dir=/opt/more --readiness-indicator-file=/run/ready --override-network-name \
                 --multus-cni-conf-dir=/host/etc/nets";
    let _entrypoint = entrypoint(&node, ApiServer::TOKEN, flags);
    node.wait_unready("waiting for the primary CNI");
    let mut primary = node.bridge_primary();
    node.host.write(PRIMARY, primary.to_string());
    wait_until("a list", || node.host.read("/etc/cni/net.d/00-multus.conflist").is_some());

    primary["cniVersion"] = "0.3.1".into();
    node.host.write(PRIMARY, primary.to_string());
    wait_until("the list to go", || node.host.read("/etc/cni/net.d/00-multus.conflist").is_none());
    let expected = json!({"cniVersion": "0.3.1", "name": "primary", "type": "multus", "delegates": [primary],
        "capabilities": {"io.kubernetes.cri.pod-annotations": true}, "kubeconfig": KUBECONFIG, "confDir": "/etc/nets",
        "binDir": "/opt/more", "namespaceIsolation": true, "globalNamespaces": "a,b", "logToStderr": false,
        "readinessindicatorfile": "/run/ready"});
    assert_eq!(serde_json::from_str::<serde_json::Value>(&node.host.read(CONF).unwrap()).unwrap(), expected);
}

#[test]
fn plain_pods_outlast_an_expired_token_and_the_kubeconfig_follows_its_rotation() {
    let node = Node::new();
    let _entrypoint = node.ready(entrypoint(&node, "expired", "--skip-multus-binary-copy --skip-config-watch"));
    node.network("lan", &node.macvlan(1));
    node.pod("plain", "").cni.add();
    let pod = node.pod("p", "lan");
    assert!(pod.cni.must_fail("ADD").msg.starts_with("the API server refused the credentials"));
    API.mount_service_account(&node.host, ApiServer::TOKEN);
    wait_until("the new token", || node.host.read(KUBECONFIG).unwrap().contains(ApiServer::TOKEN));
    pod.cni.add();
}

#[test]
fn with_no_api_server_the_plugin_runs_its_inline_delegates() {
    let node = Node::new();
    let mut lan = node.macvlan(1);
    lan["name"] = "lan".into();
    let config =
        json!({"cniVersion": "0.2.0", "name": "multus", "type": "multus", "delegates": [node.bridge_primary(), lan]});
    let sandbox = node.host.sandbox("c");
    let cni = braid_testkit::Cni::new(&sandbox, &config).ifname("eth0").args("");
    assert_eq!(cni.add()["ip4"]["ip"], sandbox.addresses("eth0")[0]);
    assert_eq!(sandbox.addresses("net1"), ["192.168.1.2/24"]);
    cni.del();
    node.assert_clean();
}

#[test]
fn the_entrypoint_fails_on_a_flag_that_it_cannot_honour() {
    let node = Node::new();
    for (flag, code) in [("--multus-log-level=loud", 2), ("--cni-version=7", 1), ("--cni-bin-dir=/run/nowhere", 1)] {
        assert_eq!(entrypoint(&node, ApiServer::TOKEN, flag).wait().code(), Some(code), "{flag}");
    }
}

#[test]
fn the_installer_replaces_a_shim_that_is_running() {
    let node = Node::new();
    let install =
        || try_run(node.host.command(braid("install_multus")).args(["-t", "thick", "-d", "/opt/cni/bin"]), "");
    install().unwrap();
    node.network("lan", &node.macvlan(1));
    let keys = json!({"daemonWaitSeconds": 200});
    node.daemon(&keys).kill();
    let pod = node.pod("p", "lan");
    let mut waiting = pod.cni.spawn("ADD");
    install().unwrap();
    let _daemon = node.daemon(&keys);
    assert!(waiting.wait().unwrap().success());
    assert_eq!(node.host.sh("cd /opt/cni/bin; stat -c '%h %F' multus-shim passthru"), "1 regular file\n".repeat(2));
}
