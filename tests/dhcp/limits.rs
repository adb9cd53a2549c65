//! Deadlines, and what one dead network or a full disk can take from the rest.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use braid_testkit::{Cni, wait_until};
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use serde_json::json;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::lan::{Lan, SOCKET, address};
use crate::server::{LONG_LEASE, Server};

/// The call as Multus makes it when it wants an answer in `seconds`.
fn within(seconds: u64, call: Cni) -> Cni {
    let deadline = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap()) + Duration::from_secs(seconds);
    call.env("BRAID_PLUGIN_DEADLINE", &deadline.as_millis().to_string())
}

#[test]
fn the_callers_deadline_ends_an_add_with_its_cause_and_leaves_nothing() {
    let lan = Lan::new();
    let _daemon = lan.daemon(&["-resendtimeout=40s"]);
    let (pod, call) = lan.pod("web", json!({}));
    let error = within(8, call).must_fail("ADD");
    assert!(error.msg.starts_with("no DHCP server answered") && error.msg.contains("interface net1"), "{error:?}");
    assert!(!error.msg.contains(" in 40s"), "{error:?}");
    assert_eq!((error.code, pod.links(), lan.records(), lan.leases("acquiring")), (11, vec![], vec![], 0));
}

#[test]
fn the_deadline_holds_with_a_daemon_that_takes_no_timeout() {
    let lan = Lan::new();
    let _daemon = lan.go_daemon();
    let (pod, call) = lan.pod("web", json!({}));
    let error = within(4, call).must_fail("ADD");
    assert!(error.msg.starts_with("no DHCP lease for interface net1 in "), "{error:?}");
    assert_eq!((error.code, pod.links()), (11, vec![]));
}

#[test]
fn a_del_that_undoes_an_add_works_past_the_deadline_even_with_the_daemon_hung() {
    let lan = Lan::new();
    let (server, mut daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    for (name, signal) in [("first", Signal::SIGCONT), ("second", Signal::SIGSTOP)] {
        let (_pod, call) = lan.pod(name, json!({}));
        let leased = address(&call.add());
        daemon.signal(signal);
        within(0, call).del();
        server.wait_for_release(&leased);
        assert!(lan.records().is_empty());
    }
}

#[test]
fn a_daemon_whose_backlog_is_full_is_waited_for_and_then_called_hung() {
    let lan = Lan::new();
    lan.host.sh("mkdir /run/cni");
    // A stand-in for the daemon, which accepts nothing.
    let listener = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    listener.bind(&SockAddr::unix(lan.host.path(SOCKET)).unwrap()).unwrap();
    listener.listen(0).unwrap();
    let _waiting = UnixStream::connect(lan.host.path(SOCKET)).unwrap();
    let error = within(2, lan.wired_pod("web", json!({})).1).must_fail("ADD");
    assert!(error.code == 11 && error.msg.contains("did not answer within 1s"), "{error:?}");
}

#[test]
fn pods_that_wait_on_a_dead_network_hold_no_configs_and_delay_no_other() {
    let lan = Lan::new();
    lan.host.sh("ip link add dead up type veth peer name dead-end; ip link set dead-end up");
    let (_server, daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&["-resendtimeout=1h"]));
    let mut waiting = Vec::new();
    let mut resident_with = |pods: u64| {
        for index in waiting.len() as u64..pods {
            let call = lan.pod(&format!("pod{index}"), json!({})).1.with("master", "dead").with("name", "dead");
            waiting.push(call.with("args", json!({"cni": {"big": vec![json!({"a": 0}); 15_000]}})).spawn("ADD"));
            wait_until("the acquisition", || lan.leases("acquiring") == index + 1);
        }
        daemon.resident_mib()
    };
    let (idle, one, eight) = (resident_with(0), resident_with(1), resident_with(8));
    lan.pod("healthy", json!({})).1.add();
    assert_eq!(lan.leases("acquiring"), 8);
    // Parsed, each config takes about 10 MiB.
    assert!(eight - one < 20.0, "{idle} MiB when idle, {one} with one pod and {eight} with eight");
    for mut add in waiting {
        add.kill().unwrap();
        add.wait().unwrap();
    }
}

#[test]
fn del_needs_no_free_inode_or_block_with_or_without_the_daemon() {
    let lan = Lan::new();
    lan.host.sh("mkdir /run/cni; mount -t tmpfs -o size=64k,nr_inodes=32 tmpfs /run/cni");
    let (server, mut daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let pods = ["first", "second"].map(|name| {
        let (pod, call) = lan.pod(name, json!({}));
        (address(&call.add()), pod, call)
    });
    for (leased, _, call) in &pods {
        lan.host.sh("cd /run/cni; ! cat /dev/zero >>blocks; for n in $(seq 32); do touch $n || true; done");
        assert!(lan.host.try_sh("touch /run/cni/one-more").is_err());
        call.del();
        server.wait_for_release(leased);
        daemon.kill();
    }
    assert!(lan.records().is_empty());
}
