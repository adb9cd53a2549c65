//! The files of Multus, Whereabouts and the DHCP daemon.

use braid_testkit::{Daemon, wait_for, wait_until};

use super::node::*;
use super::state::{self, PRIMARY};
use super::{Fixtures, versions};
use crate::release::Build::{self, Current, LastRelease};

const THIN_ENTRYPOINT: &str = "thin_entrypoint --cni-conf-dir=/etc/cni/net.d --multus-autoconfig-dir=/etc/cni/net.d \
                               --cni-bin-dir=/run --skip-multus-binary-copy --metrics-address=:9630";
pub const THIN_PORT: u16 = 9630;

pub fn start_thin_mode(node: &Node, build: Build, flags: &str) -> Daemon {
    node.ready(Daemon::start(node.command(build, &format!("{THIN_ENTRYPOINT} {flags}"))), THIN_PORT)
}

pub fn capture_thin_mode(fixtures: &Fixtures) {
    let node = state::restore(fixtures, LastRelease);
    node.host.sh("rm /etc/cni/net.d/00-*");
    start_thin_mode(&node, LastRelease, "").terminate();
    fixtures.save_tree("thin", &node.host, "/etc/cni/net.d/00-* /etc/cni/net.d/multus.d", state::without_credentials);
}

#[test]
fn with_no_daemon_a_del_frees_all_that_the_files_name() {
    // Multus needs only one of its two kinds of file, so each is tried alone.
    for (fixtures, unneeded) in versions().iter().flat_map(|each| [(each, "results"), (each, "web db-0 plain")]) {
        let node = state::restore(fixtures, Current);
        API.must("DELETE", DEFINITIONS, None);
        node.host.sh(&format!("cd /var/lib/cni/multus; rm -r {unneeded}"));
        delete_and_assert_that_nothing_is_left(&node, &node.dhcp_server(&[]), &["web", "db-0", "plain"]);
    }
}

#[test]
fn the_daemons_carry_on_from_the_files() {
    for fixtures in versions() {
        carry_on(&state::restore(fixtures, Current), Current);
    }
}

#[test]
fn the_last_releases_daemons_carry_on_from_this_builds_files() {
    versions();
    let node = Node::new(Current);
    state::create_state(&node, Current);
    node.install_plugins(LastRelease);
    carry_on(&node, LastRelease);
}

#[test]
fn the_last_releases_pods_are_repaired_after_their_parent_link_returns() {
    versions();
    let node = Node::new(LastRelease);
    state::create_state(&node, LastRelease);
    node.install_plugins(Current);
    let (server, _daemons) = (node.dhcp_server(&[]), Service::ALL.map(|service| node.start(Current, service)));
    // Their files do not name a parent until the daemon has seen the interfaces.
    let unseen = "grep -L parentIndex /var/lib/cni/multus/results/* || true";
    wait_until("the daemon to record the parents", || node.host.sh(unseen).is_empty());
    let web = node.sandbox("web");
    let interfaces = || {
        ["eth0", "net1", "net2", "net3", "net4"]
            .map(|link| (web.ip(&format!("link show {link}"))[0]["address"].take(), web.addresses(link)))
    };
    let before = interfaces();

    node.host.sh("ip link delete eth1
        ip link add eth1 type veth peer name lan0 netns lan
        ip -netns lan address add 192.0.2.1/24 dev lan0; ip -netns lan link set lan0 up; ip link set eth1 up");
    node.wait_for_metric(Service::Multus, "braid_multus_repaired_interfaces_total 8");
    assert_eq!(interfaces(), before);
    let acks = server.log().matches("DHCPACK").count();
    wait_until("a renewal", || server.log().matches("DHCPACK").count() > acks);
    assert!(!server.log().contains("DHCPDISCOVER"), "the lease should be renewed, not sought again");
}

fn carry_on(node: &Node, build: Build) {
    let (server, _daemons) = (node.dhcp_server(&[]), Service::ALL.map(|service| node.start(build, service)));
    let leased = node.sandbox("web").addresses("net4").remove(0);
    server.wait_for_log(&format!("DHCPACK(lan0) {} ", leased.strip_suffix("/24").unwrap()));
    assert!(!server.log().contains("DHCPDISCOVER"), "the lease should be renewed, not sought again");

    let status = wait_for("the status that was owed", || {
        API.get(&format!("{PODS}/plain"))?["metadata"]["annotations"][STATUS].as_str().map(String::from)
    });
    assert!(status.contains(node.sandbox("plain").addresses("eth0")[0].strip_suffix("/24").unwrap()), "{status}");

    node.wait_for_metric(Service::Whereabouts, r#"braid_whereabouts_reclaimed_total{reason="queued"} 2"#);
    let kept = [
        "10.61.0.2 default/web",
        "10.62.0.1 default/web",
        "10.63.0.2 default/db-0",
        "10.63.0.3 default/db-1",
        "10.64.0.65 default/web",
        "fd00-62--1 default/web",
    ];
    assert_eq!(reservations(), kept);

    // The parked address, though a lower one is free; the released one; and the next that are free.
    create_pod("db-1", "sticky@net1,pool,pool,per-address,sliced");
    node.start_pod("db-1");
    let addresses = ["net1", "net2", "net3", "net4", "net5"].map(|link| node.sandbox("db-1").addresses(link).join(" "));
    assert_eq!(
        addresses,
        ["10.63.0.3/24", "10.61.0.1/24", "10.61.0.3/24", "10.62.0.2/24 fd00:62::2/64", "10.64.0.66/24"]
    );
    delete_and_assert_that_nothing_is_left(node, &server, &["web", "db-0", "db-1", "plain"]);
}

/// Only the StatefulSet's addresses stay, parked.
fn delete_and_assert_that_nothing_is_left(node: &Node, server: &Daemon, pods: &[&str]) {
    for pod in pods {
        assert!(!node.sandbox(pod).links().is_empty());
        node.call(pod).del();
        assert_eq!(node.sandbox(pod).links(), [""; 0]);
    }
    server.wait_for_log("DHCPRELEASE");
    wait_until("the server to end the lease", || node.server_leases() == 0);
    assert_eq!(reservations(), ["10.63.0.2 default/db-0", "10.63.0.3 default/db-1"]);
    assert_eq!(pool_entries(), ["default/db-0", "default/db-1"]);
    let left = node
        .host
        .sh(r"cd /var/lib/cni; find . /run/cni -type f | grep -E 'web|db-|plain|records/|leases/[^.]|/10\.' || true");
    assert_eq!(left, "");
}

#[test]
fn after_a_reboot_the_agent_frees_what_the_records_name() {
    for fixtures in versions() {
        let node = state::restore_after_reboot(fixtures, Current);
        let _agent = node.start(Current, Service::Whereabouts);
        node.wait_for_metric(Service::Whereabouts, r#"braid_whereabouts_reclaimed_total{reason="sandbox-gone"} 5"#);
        wait_until("the records to go", || node.host.files("/var/lib/cni/whereabouts/records").is_empty());
        assert_eq!(reservations(), ["10.63.0.2 default/db-0", "10.63.0.3 default/db-1"]);
    }
}

#[test]
fn with_no_daemon_the_shim_starts_a_plain_pod_from_the_standby_file() {
    for fixtures in versions() {
        let node = state::restore(fixtures, Current);
        create_pod("new", "");
        let call = node.call("new").with("daemonWaitSeconds", 1);
        node.host.sh("mv /var/lib/cni/multus/braid/standby.json /run/");
        assert_eq!(call.must_fail("ADD").code, 11);
        node.host.sh("mv /run/standby.json /var/lib/cni/multus/braid/");
        call.add();
        // host-local goes on from the address that it gave last.
        assert_eq!(node.sandbox("new").addresses("eth0"), ["10.42.0.7/24"]);
    }
}

#[test]
fn the_thin_plugin_works_by_the_generated_config_and_kubeconfig() {
    for fixtures in versions() {
        let node = state::restore(fixtures, Current);
        // The generated config has a copy of the primary's.
        node.host.sh(&format!("rm /etc/cni/net.d/00-* {PRIMARY}"));
        fixtures.restore_tree("thin", &node.host, state::with_credentials);
        node.call("caller").add();
        assert_eq!(node.sandbox("caller").addresses("net1"), ["10.65.0.2/24"]);
    }
}
