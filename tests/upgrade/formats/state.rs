//! A node in the middle of its work: bringing it about with a build, saving it, and restoring it.
//!
//! | Pod | State |
//! |---|---|
//! | `web` | Runs, on `pool`, `per-address`, `sliced` and `dhcp` |
//! | `db-0` | Runs, on `sticky` |
//! | `db-1` | Is deleted, and its address on `sticky` is parked |
//! | `gone` | Is deleted, and its releases on `pool` and `sticky` are queued |
//! | `plain` | Was started while the daemons were down, so its network-status is still to be written |
//! | `lost` | Has failed to start, since its network does not exist |
//! | `caller` | Has not been started |

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::{ApiServer, Daemon, Sandbox, items, text, wait_until};
use nix::libc;
use nix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::node::*;
use super::{Fixtures, links, shape};
use crate::release::Build;

pub const PRIMARY: &str = "/etc/cni/net.d/10-primary.conflist";
const KUBECONFIG: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";
/// The namespace of `gone` stays, so that only the queue can tell the agent to release its addresses.
const SANDBOXES: [&str; 4] = ["web", "db-0", "gone", "plain"];

/// The primary network, the extra networks, the Node, and what Whereabouts' installer writes.
pub fn set_up(node: &Node, build: Build) {
    let macvlan = |ipam: Value| json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": ipam});
    let host_local = |subnet: &str| macvlan(json!({"type": "host-local", "subnet": subnet}));
    let primary = json!({"cniVersion": "1.0.0", "name": "primary", "plugins": [host_local("10.42.0.0/24")]});
    node.host.write(PRIMARY, primary.to_string());
    let both_families = json!([{"range": "10.62.0.0/24"}, {"range": "fd00:62::/64"}]);
    let mut misspelt = host_local("10.66.0.0/24");
    misspelt["mut"] = 1400.into();
    for (name, config) in [
        ("pool", macvlan(json!({"type": "whereabouts", "range": "10.61.0.0/24"}))),
        ("per-address", macvlan(json!({"type": "whereabouts", "ipRanges": both_families, "storage": "per-address"}))),
        ("sticky", macvlan(json!({"type": "whereabouts", "range": "10.63.0.0/24", "sticky": true}))),
        ("sliced", macvlan(json!({"type": "whereabouts", "range": "10.64.0.0/24", "node_slice_size": "/26"}))),
        ("dhcp", macvlan(json!({"type": "dhcp"}))),
        ("local", host_local("10.65.0.0/24")),
        ("misspelt", misspelt),
    ] {
        API.create_network("default", name, &config);
    }
    create_node("node1");
    node.run(build, "install-whereabouts");
}

/// Leaves the node as the table above describes it, with no daemon running.
pub fn create_state(node: &Node, build: Build) {
    set_up(node, build);
    // So that node1 does not have the slice that a fresh start would give it.
    create_node("node0");
    let controller = Daemon::start(node.command(build, "node-slice-controller"));
    wait_until("two slices", || slices().len() == 2);
    API.must("DELETE", &format!("{NODES}/node0"), None);
    wait_until("one slice", || slices().len() == 1);
    let labels = json!({"app": "db"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "none"}]}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
    API.must("POST", SETS, Some(&json!({"metadata": {"name": "db"}, "spec": spec})));

    let (_server, daemons) = (node.dhcp_server(&[]), Service::ALL.map(|service| node.start(build, service)));
    for (pod, networks) in
        [("gone", "pool,sticky"), ("web", "pool,per-address,sliced,dhcp"), ("db-0", "sticky"), ("db-1", "sticky")]
    {
        create_pod(pod, networks);
        node.start_pod(pod);
    }
    node.call("db-1").del();
    delete_pod("db-1");
    create_pod("caller", "local");
    create_pod("lost", "absent");
    node.call("lost").must_fail("ADD");
    node.call("lost").del();
    wait_until("the event of the failure", || API.list(EVENTS).iter().any(|event| event["type"] == "Warning"));
    wait_until("the server to write down its lease", || node.server_leases() == 1);
    drop(controller);
    for mut daemon in daemons {
        daemon.terminate();
    }

    node.host.sh(&format!("mv {KUBECONFIG} /run/aside"));
    node.call("gone").del();
    node.host.sh(&format!("mv /run/aside {KUBECONFIG}"));
    delete_pod("gone");
    create_pod("plain", "");
    node.start_pod("plain");
}

pub fn capture(fixtures: &Fixtures) {
    let node = Node::new(Build::LastRelease);
    create_state(&node, Build::LastRelease);
    fixtures.save_tree("node/files", &node.host, "/etc/cni /var/lib/cni /run/cni", without_credentials);
    fixtures.write("node/dnsmasq.leases", node.host.read(SERVER_LEASES).unwrap());
    let links = SANDBOXES.map(|pod| (pod, links::describe(&node.sandbox(pod).ip("address"))));
    fixtures.write_json("node/links.json", &Value::from_iter(links));
    for collection in COLLECTIONS {
        let list = API.must("GET", collection, None);
        let whole = |object: &Value| {
            let mut whole = json!({"apiVersion": list["apiVersion"], "kind": text(&list["kind"]).strip_suffix("List")});
            whole.as_object_mut().unwrap().extend(object.as_object().unwrap().clone());
            let metadata = whole["metadata"].as_object_mut().unwrap();
            metadata.retain(|key, _| key != "managedFields" && key != "resourceVersion");
            whole
        };
        fixtures.write_json(&objects_file(collection), &items(&list["items"]).map(whole).collect());
    }
}

pub fn objects_file(collection: &str) -> String {
    format!("objects/{}.json", plural(collection))
}

fn plural(collection: &str) -> &str {
    collection.rsplit('/').next().unwrap()
}

/// The captured node, with the plugins of `build`, and with its sandboxes alive.
pub fn restore(fixtures: &Fixtures, build: Build) -> Node {
    let node = Node::new(build);
    for (pod, links) in fixtures.json("node/links.json").as_object().unwrap() {
        links::restore(&node.sandbox(pod), links, &Value::Null);
    }
    restore_records(&node, fixtures, |content| in_this_boot(&node, content));
    node
}

/// The captured node after a reboot: no sandbox is left, and nothing under /run.
pub fn restore_after_reboot(fixtures: &Fixtures, build: Build) -> Node {
    let node = Node::new(build);
    restore_records(&node, fixtures, |content| content);
    node.host.sh("rm -r /run/cni");
    node
}

fn restore_records(node: &Node, fixtures: &Fixtures, edit: impl Fn(String) -> String) {
    // Only objects that are written straight into etcd keep their UIDs, and a StatefulSet cannot be.
    let set = &fixtures.json(&objects_file(SETS))[0];
    let created = API.must("POST", SETS, Some(set));
    let edit =
        |content: String| edit(content.replace(text(&set["metadata"]["uid"]), text(&created["metadata"]["uid"])));
    API.must("POST", NODES, Some(&fixtures.json(&objects_file(NODES))[0]));
    for collection in COLLECTIONS.into_iter().filter(|collection| ![SETS, NODES].contains(collection)) {
        let objects: Vec<Value> = serde_json::from_str(&edit(fixtures.text(&objects_file(collection)))).unwrap();
        API.store(plural(collection), objects.iter().cloned());
        wait_until(collection, || API.list(collection).len() == objects.len());
    }
    fixtures.restore_tree("node/files", &node.host, |content| edit(with_credentials(content)));
    let expires = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 3600;
    node.host
        .write(SERVER_LEASES, format!("{expires} {}", fixtures.text("node/dnsmasq.leases").split_once(' ').unwrap().1));
}

fn credentials() -> [(&'static str, String); 2] {
    [("@TOKEN@", ApiServer::TOKEN.to_owned()), ("@CA@", BASE64.encode(std::fs::read(API.ca_file()).unwrap()))]
}

pub fn without_credentials(content: String) -> String {
    credentials().iter().fold(content, |content, (placeholder, secret)| content.replace(secret, placeholder))
}

pub fn with_credentials(content: String) -> String {
    credentials().iter().fold(content, |content, (placeholder, secret)| content.replace(placeholder, secret))
}

/// Records know a sandbox by the kernel's numbers for it, and count time from the boot. This gives those keys the
/// values that the release would have written on `node`, and changes nothing else.
pub fn in_this_boot(node: &Node, content: String) -> String {
    let Some(mut record) = shape::embedded(&content).filter(|_| content.contains("bootId")) else { return content };
    renumber(node, &mut record);
    record.to_string()
}

fn renumber(node: &Node, value: &mut Value) {
    if value.get("bootId").is_some() {
        let sandbox = node.sandbox(text(&value["netns"]).rsplit('/').next().unwrap());
        let [namespace, folder] =
            [&*sandbox.netns(), "/run/netns"].map(|path| node.host.path(path).metadata().unwrap());
        value["bootId"] = super::boot_id().into();
        value["inode"] = namespace.ino().into();
        value["directory"] = json!([folder.dev(), folder.ino()]);
        value["cookie"] = cookie(&sandbox).into();
    } else if value.get("renewAt").is_some() {
        let now = clock_gettime(ClockId::CLOCK_BOOTTIME).unwrap().tv_sec();
        for (key, left) in [("renewAt", 0), ("rebindAt", 3000), ("expiresAt", 3600)] {
            value[key]["secs"] = (now + left).into();
        }
    }
    match value {
        Value::Object(keys) => keys.values_mut().for_each(|inner| renumber(node, inner)),
        Value::Array(items) => items.iter_mut().for_each(|inner| renumber(node, inner)),
        Value::String(text) => *text = in_this_boot(node, std::mem::take(text)),
        _ => {}
    }
}

/// `None` before Linux 5.14.
#[allow(unsafe_code)]
fn cookie(sandbox: &Sandbox) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = sandbox.enter(|| UnixDatagram::unbound().unwrap());
    let (mut cookie, mut length) = (0_u64, 8);
    let buffer = (&raw mut cookie).cast();
    // SAFETY: the descriptor is open, and the kernel writes at most `length` bytes, which is the size of `cookie`.
    let status =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, buffer, &raw mut length) };
    (status == 0).then_some(cookie)
}
