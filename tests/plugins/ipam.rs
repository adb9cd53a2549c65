//! `host-local` and `static`. Their handling of requests is compared with Go's in `differential`.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use braid_testkit::{Cni, Host, Sandbox, braid_dir, go_plugins_dir, in_parallel, wait_for};
use nix::sys::stat::{major, minor};
use serde_json::{Value, json};

use crate::rig::{Node, assert_fails, config, pool, reservations, run_gc, static_ipam};

const DIRECTORY: &str = "/var/lib/cni/networks/net";

fn network(subnets: &[&str]) -> Value {
    config("host-local", json!({"cniVersion": "1.0.0", "ipam": pool(subnets)}))
}

/// IPAM plugins never enter the namespace, so all containers can name the same one.
fn container(pod: &Sandbox, network: &Value, id: impl ToString) -> Cni {
    Cni::new(pod, network).env("CNI_CONTAINERID", &id.to_string())
}

#[test]
fn ours_and_gos_allocate_from_one_directory_at_once_with_no_duplicate() {
    let pod = Host::new().sandbox("pod");
    let (network, go) = (network(&["10.1.0.0/25"]), go_plugins_dir());
    let call = |id: usize, side: usize| container(&pod, &network, id).path(&[[braid_dir(), &go][side % 2]]);
    let ids: Vec<_> = (0..125).collect();
    let issued = in_parallel(&ids, 25, |id| call(*id, *id).add()["ips"][0]["address"].to_string());
    assert_eq!(issued.into_iter().collect::<BTreeSet<_>>().len(), 125);
    assert_fails(&call(125, 0), "ADD", "range 10.1.0.1-10.1.0.126 is full");
    in_parallel(&ids, 25, |id| call(*id, id + 1).del());
    assert_eq!(reservations(&pod.host), [""; 0]);
}

#[test]
fn a_released_address_is_the_last_to_be_issued_again() {
    let pod = Host::new().sandbox("pod");
    let network = network(&["10.1.0.8/29"]);
    let issue = |id| {
        let call = container(&pod, &network, id);
        let address = call.add()["ips"][0]["address"].as_str().unwrap().to_owned();
        call.del();
        address
    };
    assert_eq!((0..6).map(issue).collect::<Vec<_>>(), [10, 11, 12, 13, 14, 10].map(|host| format!("10.1.0.{host}/29")));
}

#[test]
fn a_full_second_set_takes_nothing_from_the_first_and_a_second_add_is_refused() {
    let pod = Host::new().sandbox("pod");
    let network = network(&["fd01::/64", "10.1.0.0/30"]);
    let first = container(&pod, &network, "first");
    first.add();
    assert_fails(&first, "ADD", "already allocated");
    assert_fails(&container(&pod, &network, "second"), "ADD", "is full");
    assert_fails(&container(&pod, &network, "second").args("IP=10.1.0.2"), "ADD", "held by container \"first\"");
    assert_eq!(reservations(&pod.host), ["net/10.1.0.2", "net/fd01::2"]);
    assert_eq!(pod.host.read(&format!("{DIRECTORY}/10.1.0.2")).unwrap(), "first\r\nnet1");
}

#[test]
fn an_empty_file_left_by_a_crash_does_not_hold_its_address() {
    let pod = Host::new().sandbox("pod");
    pod.host.write(&format!("{DIRECTORY}/10.1.0.2"), "");
    assert_eq!(Cni::new(&pod, &network(&["10.1.0.0/30"])).add()["ips"][0]["address"], "10.1.0.2/30");
}

#[test]
fn a_record_without_an_interface_goes_only_when_nothing_else_matches() {
    let pod = Host::new().sandbox("pod");
    pod.host.write(&format!("{DIRECTORY}/10.1.0.2"), "pod");
    pod.host.write(&format!("{DIRECTORY}/10.1.0.3"), "pod\r\nnet1");
    let call = Cni::new(&pod, &network(&["10.1.0.0/24"]));
    call.del();
    assert_eq!(reservations(&pod.host), ["net/10.1.0.2"]);
    call.must("CHECK");
    call.del();
    assert_fails(&call, "CHECK", "no address is reserved");
}

#[test]
fn gc_keeps_valid_attachments_and_other_networks() {
    let host = Host::new();
    for (file, holder) in [
        ("net/10.1.0.2", "kept\r\nnet1"),
        ("net/10.1.0.3", "kept\r\nnet2"),
        ("net/10.1.0.4", "kept"),
        ("net/10.1.0.5", "lost"),
        ("other/10.1.0.6", "lost\r\nnet1"),
    ] {
        host.write(&format!("/var/lib/cni/networks/{file}"), holder);
    }
    run_gc(&host, &config("host-local", json!({"ipam": pool(&["10.1.0.0/24"])})), &["kept"]);
    assert_eq!(reservations(&host), ["net/10.1.0.2", "net/10.1.0.4", "other/10.1.0.6"]);
}

#[test]
fn static_check_fails_when_its_address_is_missing() {
    let pod = Host::new().sandbox("pod");
    let call = Cni::new(&pod, &config("static", json!({"ipam": static_ipam(&["10.1.0.2/24"])})));
    call.clone().with("prevResult", call.add()).must("CHECK");
    assert_fails(
        &call.with("prevResult", json!({"ips": [{"address": "10.1.0.3/24"}]})),
        "CHECK",
        "10.1.0.2/24 is missing",
    );
}

/// containerd 2 would mark the node as not ready.
#[test]
fn a_full_range_fails_the_next_pod_but_not_status() {
    let host = braid_testkit::Host::new();
    let network = config("bridge", json!({"ipam": crate::rig::pool(&["10.1.0.0/30"])}));
    Cni::new(&host.sandbox("first"), &network).add();
    crate::rig::assert_fails(&Cni::new(&host.sandbox("second"), &network), "ADD", "is full");
    Cni::on(&host, &network).must("STATUS");
    Cni::on(&host, &network).plugin("host-local").must("STATUS");
}

#[test]
fn an_unknown_ipam_plugin_starts_only_once_the_link_exists_and_a_known_one_is_asked_no_sooner() {
    let node = Node::new();
    let look = "ip -netns $CNI_CONTAINERID link show $CNI_IFNAME >&2";
    let answer = r#"echo >>/run/asked; echo '{"cniVersion": "1.1.0", "ips": [{"address": "10.1.0.2/24"}]}'"#;
    for (name, steps) in [("hasty", format!("{look}; cat >&2")), ("static", format!("cat >&2; {look}"))] {
        // A stand-in, which fails if it finds no link.
        let script = format!("#!/bin/sh -e\n[ $CNI_COMMAND = ADD ] || exit 0\n{steps}\n{answer}\n");
        node.host.write(&format!("/run/stand-in/{name}"), script);
        let call = |master| {
            let config = config("macvlan", json!({"master": master, "ipam": {"type": name}}));
            Cni::new(&node.pod(&format!("{name}-{master}")), &config).path(&["/run/stand-in".as_ref(), braid_dir()])
        };
        call("eth9").must_fail("ADD");
        assert_eq!(node.host.read("/run/asked"), None, "{name}");
        assert_eq!(call("eth1").add()["ips"][0]["address"], "10.1.0.2/24", "{name}");
        node.host.sh("rm /run/asked");
    }
}

/// The process that waits for host-local's lock shows where host-local runs.
#[test]
fn host_local_runs_within_the_plugin_only_if_its_file_would_run_the_same_executable() {
    let node = Node::new();
    let (ours, go) = (braid_dir().join("host-local"), go_plugins_dir().join("host-local"));
    let launcher = |name: &str| format!("echo '#!/opt/cni/bin/.braid/{name} --via' >host-local; chmod +x host-local");
    let cases = [
        (format!("ln -s {} .", ours.display()), true),
        (format!("ln -s {} .braid/; {}", ours.display(), launcher("host-local")), true),
        (format!("cp {} .braid/; {}", ours.display(), launcher("host-local")), false),
        (format!("cp {} .", ours.display()), false),
        (format!("ln -s {} .", go.display()), false),
    ];
    let network = config("macvlan", json!({"cniVersion": "1.0.0", "master": "eth1", "ipam": pool(&["10.1.0.0/24"])}));
    let lock_file = format!("{DIRECTORY}/lock");
    node.host.write(&lock_file, "");
    for (number, (install, is_within)) in cases.into_iter().enumerate() {
        node.host.sh(&format!("cd /opt/cni/bin; rm -rf host-local .braid; mkdir .braid; {install}"));
        let lock = File::open(node.host.path(&lock_file)).unwrap();
        lock.lock().unwrap();
        let call = Cni::new(&node.pod(&format!("pod{number}")), &network).path(&["/opt/cni/bin".as_ref(), braid_dir()]);
        let call = call.plugin(braid_dir().join("macvlan"));
        let add = call.spawn("ADD");
        let waiter = wait_for("a wait for the lock", || waiter_for(&lock));
        lock.unlock().unwrap();
        assert_eq!(waiter == add.id(), is_within, "{install}");
        let result: Value = serde_json::from_slice(&add.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!(result["ips"][0]["address"], format!("10.1.0.{}/24", number + 2), "{install}");
        call.del();
        assert_eq!(reservations(&node.host), [""; 0], "{install}");
    }
}

fn waiter_for(lock: &File) -> Option<u32> {
    let file = lock.metadata().unwrap();
    let identity = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
    std::fs::read_to_string("/proc/locks").unwrap().lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "->", _, _, _, process, locked, ..] if locked == identity => process.parse().ok(),
            _ => None,
        }
    })
}
