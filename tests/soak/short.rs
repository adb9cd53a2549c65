//! A short soak with every fault, and then proof that the checker sees what it is meant to. One cluster serves both.

use std::time::Duration;

use braid_soak::{Fault, Network, Plan, Sandbox, Soak};
use braid_testkit::{NODES, built, tool, try_run};

const PLAN: Plan =
    Plan { seed: 1, lifecycles: 15, limit: Duration::MAX, width: 6, round: 24, outage: Duration::from_secs(1) };

#[test]
fn a_short_soak_is_clean_and_its_checker_catches_what_is_planted() {
    let soak = Soak::start(&built(), "runc", PLAN);
    let report = soak.run().unwrap_or_else(|failures| {
        panic!("{}\nThe logs are in {}", failures.join("\n"), soak.save_logs().display());
    });
    println!("{report}");
    assert!(report.lifecycles >= PLAN.lifecycles);
    assert_eq!(report.faults.len(), Fault::LANES.concat().len());

    let pods = NODES.map(|node| soak.create_pod(&format!("on-{node}"), node, &Network::ALL));
    let [near, far] = soak.checking(|| pods.each_ref().map(|pod| soak.wait_running(pod))).unwrap();
    a_planted_duplicate_ends_the_run(&soak, &near, &far);
    a_missing_network_is_seen(&soak, &near);
    a_pod_whose_del_never_comes_is_a_leak_of_every_kind(&soak, &far);
}

fn ip(sandbox: &Sandbox, args: &str) {
    let mut command = std::process::Command::new(tool("nsenter"));
    command.arg(format!("--net={}", sandbox.namespace.display())).arg(tool("ip")).args(args.split(' '));
    try_run(&mut command, "").unwrap();
}

#[track_caller]
fn assert_has(found: &[String], parts: &[&str]) {
    assert!(found.iter().any(|line| parts.iter().all(|part| line.contains(part))), "no {parts:?} in {found:#?}");
}

fn a_planted_duplicate_ends_the_run(soak: &Soak, near: &Sandbox, far: &Sandbox) {
    for network in Network::ALL.map(Network::name) {
        let address = near.interfaces[network].addresses.last().unwrap();
        let nodad = if address.is_ipv6() { " nodad" } else { "" };
        ip(far, &format!("address add {address} dev {network}{nodad}"));
        let failures = soak.checking(|| soak.wait("the checker to end this wait", || None::<()>)).unwrap_err();
        assert_has(&failures, &[&format!("{address} is on two live interfaces"), "pod on-node1", "pod on-node2"]);
        if network == "dhcp" {
            assert_has(&failures, &["pod on-node2", "the DHCP server has not leased it"]);
        }
        ip(far, &format!("address delete {address}/{} dev {network}", if address.is_ipv6() { 128 } else { 32 }));
        assert_eq!(soak.violations(), [""; 0]);
    }
}

fn a_missing_network_is_seen(soak: &Soak, near: &Sandbox) {
    ip(near, "link delete pool");
    ip(near, "-6 address flush dev per-address");
    ip(near, "link set eth0 down");
    let violations = soak.violations();
    for name in ["pool", "per-address", "eth0"] {
        assert_has(&violations, &["pod on-node1", &format!("runs without its network {name}")]);
    }
    assert_eq!(violations.len(), 3, "{violations:#?}");
}

/// The pod is taken from the API server while its node is cut off, so all that it has stays.
fn a_pod_whose_del_never_comes_is_a_leak_of_every_kind(soak: &Soak, far: &Sandbox) {
    soak.cluster.cut_node(far.node);
    soak.cluster.kubectl(&["delete", "pods", "--all", "--force", "--grace-period=0"]);
    let address = |network: &str| far.interfaces[network].addresses[0];
    let lease = format!("lease {} ", address("dhcp"));
    // It is excused for as long as the last fault might explain it.
    let left = soak.wait("the lease to count as a leak", || {
        Some(soak.leftovers()).filter(|left| left.iter().any(|thing| thing.starts_with(&lease)))
    });
    assert_has(&left, &[&format!("reservation {} ", address("per-address"))]);
    assert_has(&left, &[&format!("reservation {} ", address("auto"))]);
    assert_has(&left, &["in pool 10.51.0.0-24", "default/on-node2"]);
    assert_has(&left, &["link veth", "on node2"]);
    assert_has(&left, &["link bwp", "on node2"]);
    assert_has(&left, &["rule ", &format!("{}:80", address("bridged")), "on node2"]);
    for folder in ["/var/lib/cni/multus/", "/var/lib/cni/whereabouts/records/", "/run/cni/dhcp.leases/", "/run/netns/"]
    {
        assert_has(&left, &[&format!("file {folder}"), "on node2"]);
    }
}
