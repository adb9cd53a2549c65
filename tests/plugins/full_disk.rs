//! DEL on a node whose disks have no free inode or block.

use braid_testkit::{Cni, Host, go_plugins_dir};
use serde_json::Value;

use crate::lifecycle::{add_all, del_all, node_state, stateful_plugins};
use crate::rig::{BACKENDS, Node};

/// Uses up `/run` and `/var/lib/cni`, which are the test host's own and in memory.
pub fn fill(host: &Host) {
    host.sh("for disk in /run /var/lib/cni; do
            mkdir -p $disk/filler
            mount -o remount,nr_inodes=$(($(df --output=iused $disk | tail -1) + 8)) $disk
            mount -o remount,size=$(($(df --output=used $disk | tail -1) + 64))k $disk
            head -c 1M /dev/zero >>$disk/filler/blocks 2>/dev/null || true
            for try in $(seq 20); do mktemp -p $disk/filler >/dev/null 2>&1 || break; done
            if touch $disk/one-more 2>/dev/null; then exit 1; fi
        done");
}

#[test]
fn del_frees_everything() {
    for backend in BACKENDS {
        let node = Node::new();
        let (pod, plugins) = (node.pod("pod"), stateful_plugins(backend));
        let result = add_all(&pod, &plugins);
        for plugin in plugins.iter().rev() {
            // Each DEL frees inodes, which the next must not depend on.
            fill(&node.host);
            Cni::new(&pod, plugin).with("prevResult", result.clone()).del();
        }
        assert_eq!((node_state(&node), pod.links()), (vec![], vec![]), "{backend}");
    }
}

#[test]
fn del_frees_what_the_go_plugins_added() {
    let node = Node::new();
    let (pod, plugins) = (node.pod("pod"), stateful_plugins("iptables"));
    let call = |plugin, result| Cni::new(&pod, plugin).with("cniVersion", "1.0.0").with("prevResult", result);
    let result =
        plugins.iter().fold(Value::Null, |result, plugin| call(plugin, result).path(&[&go_plugins_dir()]).add());
    for plugin in plugins.iter().rev() {
        fill(&node.host);
        call(plugin, result.clone()).del();
    }
    assert_eq!((node_state(&node), pod.links()), (vec![], vec![]));
}

#[test]
fn del_of_an_attachment_that_was_never_added_succeeds() {
    let node = Node::new();
    let pod = node.pod("pod");
    // An ADD that got only this far before the disk filled.
    node.host.sh("mkdir -p /var/lib/cni/networks/net");
    fill(&node.host);
    del_all(&pod, &stateful_plugins("iptables"), &pod.netns());
}
