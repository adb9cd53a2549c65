//! A node whose boot ID is not the one that its pods see, and changes while the kernel's stays.

use std::collections::BTreeMap;
use std::net::IpAddr;

use braid_testkit::{Cluster, ClusterPod, items, text};
use serde_json::json;

use crate::site::{BIN_DIR, IN_LXC, Site};

const AGENT: &str = "rke2-multus-rke2-whereabouts";
const DHCP: &str = "rke2-multus-dhcp-daemon";
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
/// A stand-in for a runtime that loses the DEL, so that only a sweep frees an address: macvlan, with that verb left out.
const PLUGIN_WITHOUT_DEL: &str = "macvlan-without-del";

/// The reserved addresses, by pod.
fn reserved(cluster: &Cluster) -> BTreeMap<String, IpAddr> {
    let all = cluster.get(&["overlappingrangeipreservations", "-n", "kube-system"]);
    let pair = |found: &serde_json::Value| {
        let pod = text(&found["spec"]["podref"]).trim_start_matches("default/");
        (pod.to_owned(), text(&found["metadata"]["name"]).parse().unwrap())
    };
    items(&all["items"]).map(pair).collect()
}

/// A pod's addresses from Whereabouts and from DHCP.
fn addresses(pod: &ClusterPod<'_>) -> [IpAddr; 2] {
    ["net1", "net2"].map(|interface| {
        pod.addresses(interface).first().unwrap_or_else(|| panic!("{} has no address on {interface}", pod.name)).addr()
    })
}

#[test]
fn live_addresses_outlast_sweeps_and_daemons_and_those_of_an_earlier_start_are_freed() {
    let site = Site::with(IN_LXC);
    let script = format!(r#"'#!/bin/sh' '[ "$CNI_COMMAND" = DEL ] || exec {BIN_DIR}/macvlan'"#);
    site.on_node(
        IN_LXC,
        &format!("cd {BIN_DIR}; printf '%s\\n' {script} >{PLUGIN_WITHOUT_DEL}; chmod +x {PLUGIN_WITHOUT_DEL}"),
    );
    site.create_macvlan("pair", PLUGIN_WITHOUT_DEL, &json!({"type": "whereabouts", "range": "10.70.0.1-10.70.0.2/24"}));
    site.create_macvlan("lan", "macvlan", &json!({"type": "dhcp", "suppress": ["gateway"]}));
    let server = site.start_dhcp_server();
    let start = |name| {
        let pod = site.create_pod("default", name, IN_LXC, "pair,lan");
        pod.wait_running();
        pod
    };

    let (live, leaked) = (start("live"), start("leaked"));
    let (first_boot, held) = (site.on_node(IN_LXC, BOOT_ID), addresses(&live));
    assert_ne!(live.exec(BOOT_ID), first_boot);
    site.restart(&[AGENT, DHCP], IN_LXC);

    // The sweep that frees the leak has also judged the live pod.
    leaked.delete();
    leaked.wait_for_event("IPAddressGarbageCollected");
    assert_eq!(reserved(&site), BTreeMap::from([("live".to_owned(), held[0])]));
    let renewals = || server.output().matches(&format!("DHCPACK(br-secondary) {} ", held[1])).count();
    let before = renewals();
    site.wait("the new daemon to renew the lease", || (renewals() > before).then_some(()));

    let next = start("next");
    assert!(addresses(&next).iter().all(|address| !held.contains(address)), "{held:?} is issued twice");
    // An ADD that finds its range full sweeps too.
    let spare = site.create_pod("default", "spare", IN_LXC, "pair");
    spare.wait_for_event("is full");
    spare.delete();
    assert_eq!(addresses(&live), held);
    next.ping("net1", held[0]);
    next.ping("net2", held[1]);
    assert!(!server.output().contains(&format!("DHCPRELEASE(br-secondary) {} ", held[1])), "{}", server.output());

    site.stop_node(IN_LXC);
    site.kubectl(&["delete", "pod", "live", "next", "--force", "--wait=false"]);
    assert_eq!(reserved(&site).into_keys().collect::<Vec<_>>(), ["live", "next"]);
    site.start_node(IN_LXC);
    assert_ne!(site.on_node(IN_LXC, BOOT_ID), first_boot);
    site.wait("the earlier start's addresses to be freed", || reserved(&site).is_empty().then_some(()));
    // The old leases run out on the server: the daemon has taken up only the new pod's.
    let [_, leased] = addresses(&start("after"));
    let leases = site.on_node(IN_LXC, "cat /run/cni/dhcp.leases/*");
    assert!(leases.contains(&leased.to_string()) && !leases.contains(&held[1].to_string()), "{leases}");
}
