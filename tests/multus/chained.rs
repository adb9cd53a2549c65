//! Plugins that another installer chains into the runtime's config stay there, and nobody has to write it again.

use std::os::unix::fs::MetadataExt;

use braid_testkit::{ApiServer, Daemon, wait_until};
use serde_json::{Value, json};

use crate::node::{CONF, Node, PRIMARY};
use crate::thin::entrypoint;

const CONFLIST: &str = "/etc/cni/net.d/00-multus.conflist";

fn read(node: &Node, file: &str) -> Value {
    serde_json::from_str(&node.host.read(file).unwrap()).unwrap()
}

fn kinds(node: &Node) -> Vec<String> {
    let plugins = read(node, CONFLIST)["plugins"].take();
    plugins.as_array().unwrap().iter().map(|plugin| plugin["type"].as_str().unwrap().into()).collect()
}

/// A stand-in for Istio's installer: it makes a list of version 0.3.1 of a single plugin, in place, and then renames it.
fn chain_mesh(node: &Node) {
    let mesh = json!({"name": "mesh", "type": "mesh"});
    if node.host.read(CONF).is_none() {
        let mut list = read(node, CONFLIST);
        list["plugins"].as_array_mut().unwrap().push(mesh);
        return node.host.write(CONFLIST, list.to_string());
    }
    let mut multus = read(node, CONF);
    multus.as_object_mut().unwrap().remove("cniVersion");
    let list = json!({"cniVersion": "0.3.1", "name": "k8s-pod-network", "plugins": [multus, mesh]});
    node.host.sh(&format!("echo '{list}' >{CONF}~; mv {CONF}~ {CONF}; mv {CONF} {CONFLIST} || true"));
}

fn stays_through_restarts_and_changes(node: &Node, multus: &str, start: impl Fn() -> Daemon) {
    let mut running = start();
    chain_mesh(node);
    let inode = || node.host.path(CONFLIST).metadata().unwrap().ino();
    let written = inode();
    // The next one has looked at the file by the time that it is ready.
    running.terminate();
    let _running = start();
    assert_eq!((inode(), node.host.read(CONF)), (written, None));

    let mut primary = node.bridge_primary();
    primary["plugins"][0]["capabilities"] = json!({"mac": true});
    node.host.write(PRIMARY, primary.to_string());
    wait_until("the new capability", || node.runtime_config()["capabilities"]["mac"] == true);
    assert_eq!(kinds(node), [multus, "mesh"]);
    node.pod("p", "").cni.add();
}

#[test]
fn in_thick_mode_a_chained_plugin_stays_until_its_installer_takes_it_out() {
    let node = Node::new();
    stays_through_restarts_and_changes(&node, "multus-shim", || node.daemon(&json!({})));
    let mut list = read(&node, CONFLIST);
    list["plugins"].as_array_mut().unwrap().pop();
    node.host.write(CONFLIST, list.to_string());
    let _daemon = node.daemon(&json!({}));
    assert_eq!(node.host.files("/etc/cni/net.d"), ["00-multus.conf", "10-primary.conflist"]);
}

#[test]
fn in_thin_mode_a_chained_plugin_stays_and_also_through_a_change_of_mode() {
    let node = Node::new();
    let start = || node.ready(entrypoint(&node, ApiServer::TOKEN, "--skip-multus-binary-copy"));
    stays_through_restarts_and_changes(&node, "multus", start);
    let _daemon = node.daemon(&json!({}));
    assert_eq!(kinds(&node), ["multus-shim", "mesh"]);
}

#[test]
fn a_leftover_list_that_the_runtime_does_not_use_contributes_no_plugin() {
    let node = Node::new();
    node.daemon(&json!({})).terminate();
    let leftover =
        json!({"cniVersion": "0.3.1", "name": "old", "plugins": [{"type": "multus"}, {"type": "long-gone"}]});
    node.host.write(CONFLIST, leftover.to_string());
    let _daemon = node.daemon(&json!({}));
    assert_eq!(node.host.files("/etc/cni/net.d"), ["00-multus.conf", "10-primary.conflist"]);
}
