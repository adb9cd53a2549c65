//! What the daemon, in its container, takes from the runtime and says to the node's owner.

use braid_testkit::{Cni, Daemon, wait_until};
use serde_json::json;

use crate::node::{NETWORKS, Node, PRIMARY, STATE};

const RUNTIME_PATH: &str = "/run/runtime/bin:/usr/bin:/bin";

#[test]
fn plugins_get_the_runtimes_path_also_in_a_hot_plug_by_the_next_daemon() {
    let node = Node::new();
    node.host.write("/run/runtime/bin/only-here", "#!/bin/sh\nexec /opt/cni/bin/noted\n");
    node.host.write("/opt/cni/bin/wrapper", "#!/bin/sh\nexec only-here\n");
    node.stand_in("noted");
    node.network("lan", &json!({"cniVersion": "1.0.0", "type": "wrapper"}));
    let mut daemon = node.daemon(&json!({}));
    let mut pod = node.pod("p", "lan");
    pod.cni = pod.cni.env("PATH", RUNTIME_PATH);
    pod.start();
    let fallback = || node.host.read(&format!("{STATE}/braid/standby.json")).unwrap();
    wait_until("the path to be remembered", || fallback().contains(RUNTIME_PATH));
    daemon.kill();

    let mut command = node.daemon_command(&json!({}));
    command.arg("--hot-plug");
    let _daemon = node.ready(Daemon::start(command));
    pod.annotate(NETWORKS, "lan,lan");
    wait_until("the hot-plug", || pod.status_summary() == "primary@eth0 lan@net1 lan@net2");
    pod.cni.del();
    assert_eq!(node.history(), "noted ADD, noted ADD, noted DEL, noted DEL");
}

#[test]
fn messages_name_files_as_the_node_has_them() {
    let node = Node::new();
    // The chart's mounts, in a root of the daemon's own.
    let mounts = "mkdir /run/pod; mount -t tmpfs tmpfs /run/pod; mount --make-unbindable /run/pod; cd /run/pod
        for dir in $(ls /); do if [ -L /$dir ]; then cp -P /$dir .; elif [ -d /$dir ]; then
            mkdir $dir; mount --rbind /$dir $dir; fi; done
        mkdir -p hostroot host/etc/cni/net.d; mount --rbind / hostroot; mount --bind /etc/cni/net.d host/etc/cni/net.d";
    node.host.sh(&format!("mount --make-rprivate /; {mounts}"));
    let plain = node.daemon_command(&json!({"chrootDir": "/hostroot", "cniConfigDir": "/host/etc/cni/net.d"}));
    let mut command = node.host.command("chroot");
    command.arg("/run/pod").args(plain.get_args().skip_while(|word| *word != "KILL").skip(1));
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let _daemon = node.ready(Daemon::start(command));
    let status = Cni::on(&node.host, &node.runtime_config()).with("cniVersion", "1.1.0");

    node.host.write(PRIMARY, "{");
    assert!(status.must_fail("STATUS").msg.starts_with(&format!("invalid JSON in {PRIMARY}:")));
    node.host.sh(&format!("rm {PRIMARY}"));
    assert!(status.must_fail("STATUS").msg.starts_with(&format!("network config {PRIMARY} is missing")));
    node.wait_unready(&format!("waiting for the primary CNI's config {PRIMARY};"));
}
