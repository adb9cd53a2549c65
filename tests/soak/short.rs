//! A short soak with every fault, and then proof that the checker sees what it is meant to. One cluster serves both.

use std::time::Duration;

use braid_soak::{Fault, Network, Plan, Pod, Sandbox, Soak};
use braid_testkit::{NODES, built, tool, try_run};

const PLAN: Plan = Plan {
    seed: 1,
    upgrade_after: 0,
    lifecycles: 15,
    limit: Duration::MAX,
    width: 6,
    round: 24,
    outage: Duration::from_secs(1),
};

#[test]
fn a_short_soak_is_clean_and_its_checker_catches_what_is_planted() {
    let soak = Soak::start(&built(), "runc", PLAN);
    let failed = |failures: Vec<String>| -> ! {
        panic!("{}\nThe logs are in {}", failures.join("\n"), soak.save_logs().display());
    };
    let report = soak.run().unwrap_or_else(|failures| failed(failures));
    println!("{report}");
    assert!(report.lifecycles() >= PLAN.lifecycles);
    for (fault, _) in Fault::LANES.concat() {
        assert!(report.counts[&format!("faults.{fault:?}")] > 0);
    }
    assert!(report.counts["features.set-aside-at-end"] > 0, "no pod was offered the foreign host's address");

    let [near, far, replica, source, target] = soak.checking(|| start_pods(&soak)).unwrap_or_else(|it| failed(it));
    a_planted_duplicate_ends_the_run(&soak, &near, &far);
    the_foreign_hosts_address_and_an_unleased_one_are_seen(&soak, &near);
    an_interface_that_comes_back_different_is_seen(&soak, &near);
    a_replica_with_other_addresses_is_seen(&soak, &replica);
    an_address_outside_the_edited_range_is_seen(&soak, &near);
    lost_routes_are_seen(&soak, &near);
    only_a_silent_target_with_the_same_mac_may_share_a_claim(&soak, &source, &target);
    slices_that_differ_from_the_kernel_are_seen(&soak, &near);
    a_missing_network_is_seen(&soak, &near);
    a_webhook_that_is_gone_is_seen(&soak);
    a_pod_whose_del_never_comes_is_a_leak_of_every_kind(&soak, &far);
}

fn start_pods(soak: &Soak) -> [Sandbox; 5] {
    let [near, far] = NODES.map(|node| soak.create_pod(&format!("on-{node}"), node, &Network::GENERAL));
    let replica = soak.create_replica(3, NODES[0]);
    let claim = soak.create_claim();
    let source = soak.create_launcher(claim, NODES[0], false);
    soak.wait_running(&source);
    let pods: [Pod; 5] = [near, far, replica, source, soak.create_launcher(claim, NODES[1], true)];
    let sandboxes = pods.each_ref().map(|pod| soak.wait_running(pod));
    soak.wait("the Service to have the pods", || soak.service_differences().is_empty().then_some(()));
    sandboxes
}

/// Runs a script in the pod's network namespace.
fn run_in(sandbox: &Sandbox, script: &str) {
    let mut command = std::process::Command::new(tool("nsenter"));
    command.arg(format!("--net={}", sandbox.namespace.display())).args(["sh", "-ec", script]);
    try_run(command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"), "").unwrap();
}

#[track_caller]
fn assert_has(found: &[String], parts: &[&str]) {
    assert!(found.iter().any(|line| parts.iter().all(|part| line.contains(part))), "no {parts:?} in {found:#?}");
}

/// What the checker finds between `plant` and `undo`. It must find nothing afterwards.
#[track_caller]
fn found_with(soak: &Soak, sandbox: &Sandbox, plant: &str, undo: &str) -> Vec<String> {
    run_in(sandbox, plant);
    let found = soak.violations();
    run_in(sandbox, undo);
    assert_eq!(soak.violations(), [""; 0]);
    found
}

fn a_planted_duplicate_ends_the_run(soak: &Soak, near: &Sandbox, far: &Sandbox) {
    for network in ["auto", "pool", "per-address", "dhcp", "bridged", "slaac", "dhcpv6"] {
        let address = near.addresses(network).last().unwrap();
        let nodad = if address.is_ipv6() { " nodad" } else { "" };
        run_in(far, &format!("ip address add {address} dev {network}{nodad}"));
        let failures = soak.checking(|| soak.wait("the checker to end this wait", || None::<()>)).unwrap_err();
        assert_has(&failures, &[&format!("{address} is on two live interfaces"), "pod on-node1", "pod on-node2"]);
        if network == "dhcp" {
            assert_has(&failures, &["pod on-node2", "the DHCP server has not leased it"]);
        }
        run_in(far, &format!("ip address delete {address}/{} dev {network}", if address.is_ipv6() { 128 } else { 32 }));
        assert_eq!(soak.violations(), [""; 0]);
    }
}

fn the_foreign_hosts_address_and_an_unleased_one_are_seen(soak: &Soak, near: &Sandbox) {
    let change = |verb: &str| {
        ["10.58.0.3/32 dev probed", "10.62.1.8/32 dev dhcpv6", "fd00:62::2:1/128 dev dhcpv6"]
            .map(|address| format!("ip address {verb} {address}\n"))
            .concat()
    };
    let found = found_with(soak, near, &change("add"), &change("delete"));
    assert_has(&found, &["10.58.0.3 is on two live interfaces", "foreign-host", "pod on-node1"]);
    assert_has(&found, &["10.62.1.8 is on two live interfaces", "foreign-host", "pod on-node1"]);
    assert_has(&found, &["fd00:62::2:1", "the DHCP server has not leased it"]);
}

fn only_a_silent_target_with_the_same_mac_may_share_a_claim(soak: &Soak, source: &Sandbox, target: &Sandbox) {
    assert_eq!(source.interfaces["claimed"], target.interfaces["claimed"]);
    let set_mac = |mac: &str| format!("ip link set claimed address {mac}");
    let found = found_with(soak, target, &set_mac("02:00:00:00:09:09"), &set_mac(&source.interfaces["claimed"].mac));
    assert_has(&found, &[&format!("{} is on two live interfaces", source.addresses("claimed")[0])]);

    assert_has(&found_renumbered(soak, target, "claimed", "10.65.0.250"), &["has [10.65.0.250]", "should have kept"]);

    // Without its filter, it announces a new MAC address.
    run_in(target, &format!("tc qdisc delete dev claimed clsact; {}", set_mac("02:00:00:00:09:09")));
    soak.wait("the target to be heard", || {
        soak.violations().into_iter().find(|it| it.contains("target, and has sent"))
    });
}

fn an_interface_that_comes_back_different_is_seen(soak: &Soak, near: &Sandbox) {
    let set_mac = |mac: &str| format!("ip link set stable-mac address {mac}");
    let found = found_with(soak, near, &set_mac("02:00:00:00:09:08"), &set_mac(&near.interfaces["stable-mac"].mac));
    assert_has(&found, &["pod on-node1", "has had its interface stable-mac changed"]);
    assert_has(&found, &["pod on-node1", "02:00:00:00:09:08, and not the stable"]);

    let found = found_renumbered(soak, near, "by-node", "10.59.2.250");
    assert_has(&found, &["pod on-node1", "runs without its network by-node"]);
    assert_has(&found_renumbered(soak, near, "auto", "10.54.0.250"), &["has had its interface auto changed"]);
}

#[track_caller]
fn found_renumbered(soak: &Soak, sandbox: &Sandbox, interface: &str, to: &str) -> Vec<String> {
    let renumber = |to: &str| format!("ip -4 address flush dev {interface}; ip address add {to}/24 dev {interface}");
    found_with(soak, sandbox, &renumber(to), &renumber(&sandbox.addresses(interface)[0].to_string()))
}

fn a_replica_with_other_addresses_is_seen(soak: &Soak, replica: &Sandbox) {
    assert_has(&found_renumbered(soak, replica, "sticky", "10.60.0.250"), &["which replica-3 should have kept"]);
    assert_has(&found_renumbered(soak, replica, "by-ordinal", "10.61.0.3"), &["not the address of its ordinal"]);
}

fn an_address_outside_the_edited_range_is_seen(soak: &Soak, near: &Sandbox) {
    assert_has(&found_renumbered(soak, near, "edited", "10.64.0.0"), &["has 10.64.0.0", "does not issue"]);
}

fn lost_routes_are_seen(soak: &Soak, near: &Sandbox) {
    let change = |verb: &str| {
        ["10.43.7.0/24 dev default-route", "10.42.7.0/24 dev default-route", "192.0.2.0/24 dev eth0"]
            .map(|route| format!("ip route {verb} {route}\n"))
            .concat()
    };
    let found = found_with(soak, near, &change("add"), &change("delete"));
    for route in ["the default route by default-route", "Services by eth0", "pods by eth0"] {
        assert_has(&found, &["pod on-node1", "runs without", route]);
    }
    // The daemon soon puts it back, and may do so before the scan.
    for address in near.addresses("node-access") {
        soak.wait("the checker to miss the node's route", || {
            soak.cluster.on_node(near.node, &format!("ip route delete {address} || true"));
            soak.violations().into_iter().find(|it| it.contains(&format!("without a route from its node to {address}")))
        });
    }
    soak.wait("the node's routes to be back", || soak.violations().is_empty().then_some(()));
}

fn slices_that_differ_from_the_kernel_are_seen(soak: &Soak, near: &Sandbox) {
    let address = near.addresses("node-access")[0];
    run_in(near, "ip -4 address flush dev node-access; ip address add 10.55.0.250/24 dev node-access");
    soak.violations();
    let differences = soak.service_differences();
    assert_has(&differences, &["the Service lacks 10.55.0.250 of pod on-node1"]);
    assert_has(&differences, &[&format!("the Service has {address}, which pod on-node1 does not")]);
}

fn a_missing_network_is_seen(soak: &Soak, near: &Sandbox) {
    run_in(near, "ip link delete pool; ip -6 address flush dev per-address; ip link set eth0 down");
    let violations = soak.violations();
    for name in ["pool", "per-address", "eth0"] {
        assert_has(&violations, &["pod on-node1", &format!("runs without its network {name}")]);
    }
    assert_eq!(violations.iter().filter(|it| it.contains("without its network")).count(), 3, "{violations:#?}");
}

fn a_webhook_that_is_gone_is_seen(soak: &Soak) {
    soak.wait("the webhook to warn", || soak.admission_warns().then_some(()));
    soak.cluster.kubectl(&["delete", "validatingwebhookconfiguration", "braid"]);
    soak.wait("the warnings to end", || (!soak.admission_warns()).then_some(()));
}

/// The pod is taken from the API server while its node is cut off, so all that it has stays.
fn a_pod_whose_del_never_comes_is_a_leak_of_every_kind(soak: &Soak, far: &Sandbox) {
    assert_has(&soak.leftovers(), &[&format!("endpoint {} ", far.addresses("node-access")[0])]);
    soak.cluster.cut_node(far.node);
    soak.cluster.kubectl(&["delete", "pods", "--all", "--force", "--grace-period=0"]);
    let address = |network: &str| far.addresses(network)[0];
    let lease = format!("lease {} ", address("dhcp"));
    // It is excused for as long as the last fault might explain it.
    let left = soak.wait("the lease to count as a leak", || {
        Some(soak.leftovers()).filter(|left| left.iter().any(|thing| thing.starts_with(&lease)))
    });
    assert_has(&left, &[&format!("lease {} ", far.addresses("dhcpv6")[1])]);
    for network in ["per-address", "auto", "probed"] {
        assert_has(&left, &[&format!("reservation {} ", address(network))]);
    }
    assert_has(&left, &["in pool 10.51.0.0-24", "default/on-node2"]);
    for link in ["link veth", "link bwp", "link braid-"] {
        assert_has(&left, &[link, "on node2"]);
    }
    assert_has(&left, &["rule ", &format!("{}:80", address("bridged")), "on node2"]);
    for folder in ["/var/lib/cni/multus/", "/var/lib/cni/whereabouts/records/", "/run/cni/dhcp.leases/", "/run/netns/"]
    {
        assert_has(&left, &[&format!("file {folder}"), "on node2"]);
    }
}
