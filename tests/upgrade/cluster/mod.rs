//! An upgrade from the last release and a rollback to it, one node at a time, under pods that come and go. Then
//! the same cluster goes through the manual's page for day two.

mod audit;
mod kernel;
mod networks;
mod operations;
mod rollout;
mod wire;
mod workload;

use std::time::Instant;

use braid_testkit::{Cluster, NODES};

use self::audit::Auditor;
use self::networks::Network::{self, Auto, Dhcp, PerAddress, Pool, Sliced, Sticky};
use self::wire::{DhcpServer, Ping};
use self::workload::{Pod, Workload};
use crate::release::Build::{self, Current, LastRelease};
use crate::wait::wait_for_equal;

/// What each node runs, in the order of [`NODES`].
const PHASES: [[Build; 2]; 5] = [
    [LastRelease, LastRelease],
    [Current, LastRelease],
    [Current, Current],
    [LastRelease, Current],
    [LastRelease, LastRelease],
];

const NETWORKS: [Network; 5] = [Auto, Pool, PerAddress, Sliced, Dhcp];

#[test]
fn an_upgrade_and_a_rollback_lose_duplicate_and_interrupt_nothing() {
    let start = Instant::now();
    let cluster = Cluster::start();
    rollout::install_last_release(&cluster);
    networks::create(&cluster);
    let mut auditor = Auditor::new(&cluster, DhcpServer::start(&cluster));
    let mut workload = Workload::new(&cluster);
    let pings = start_lasting_pods(&cluster, &mut workload, &mut auditor);

    // Each pod that is to be deleted by the other build: its name, its node and the build that made it.
    let mut visitors: Vec<(String, usize, Build)> = Vec::new();
    for (phase, builds) in PHASES.into_iter().enumerate() {
        eprintln!("after {:.0?}, phase {phase}: {builds:?}", start.elapsed());
        if phase > 0 {
            change_one_node(&cluster, &mut workload, phase);
        }
        if builds == [Current, LastRelease] || builds == [Current, Current] {
            rollout::wait_until_mirrored(&cluster, "10.60.0.0-24");
        }
        for (name, ..) in visitors.extract_if(.., |(_, node, maker)| builds[*node] != *maker) {
            workload.delete(&name);
        }
        for (index, node) in NODES.into_iter().enumerate() {
            rollout::assert_runs(&cluster, node, builds[index]);
            let name = format!("phase{phase}-{node}");
            workload.apply(&name, Pod::new(node, &NETWORKS));
            visitors.push((name, index, builds[index]));
            // This unplugs the interfaces of the phase before.
            let mut lasting = Pod::new(node, &NETWORKS);
            lasting.networks.extend([Pool, Dhcp].map(|network| (format!("{}{phase}", network.name()), network)));
            workload.apply(&format!("lasting-{node}"), lasting);
        }
        workload.place_sticky_pod(NODES[phase % 2]);
        if builds[0] != builds[1] {
            workload.settle();
            let log = cluster.reconcile(&format!("phase{phase}"));
            assert!(log.contains(" 0 released, 0 repaired, 0 waiting, 0 duplicated"), "{log}");
        }
        auditor.audit(&workload);
        pings.iter().for_each(Ping::assert_unbroken);
    }

    eprintln!("after {:.0?}, the last pods go", start.elapsed());
    assert!(!kernel::traces_of_pods(&cluster).is_empty());
    for name in Vec::from_iter(workload.pods.keys().cloned()) {
        workload.delete(&name);
    }
    auditor.audit(&workload);
    wait_for_equal("what the pods have left", &Vec::new(), || kernel::traces_of_pods(&cluster));

    eprintln!("after {:.0?}, the jobs of day two", start.elapsed());
    operations::run(&cluster);
}

/// Starts a pod on each node that stays to the end, and the StatefulSet. The first pings the second on each interface.
fn start_lasting_pods(cluster: &Cluster, workload: &mut Workload, auditor: &mut Auditor) -> Vec<Ping> {
    // With a lower address free, the sticky pod's successors cannot get its address by chance.
    workload.apply("placeholder", Pod::new(NODES[0], &[Sticky]));
    for node in NODES {
        workload.apply(&format!("lasting-{node}"), Pod::new(node, &NETWORKS));
    }
    workload.settle();
    workload.place_sticky_pod(NODES[0]);
    workload.settle();
    workload.delete("placeholder");
    auditor.audit(workload);
    let [from, to] = NODES.map(|node| &auditor.sandboxes[&format!("lasting-{node}")]);
    let targets = to.interfaces.iter().flat_map(|(name, link)| link.addresses.iter().map(move |to| (name, *to)));
    targets.map(|(interface, to)| Ping::start(cluster, from, interface, to)).collect()
}

/// Brings the cluster from the phase before into `phase`. While the node's daemons are replaced, a pod starts and
/// another ends on each node.
fn change_one_node(cluster: &Cluster, workload: &mut Workload, phase: usize) {
    let (before, after) = (PHASES[phase - 1], PHASES[phase]);
    let changed = usize::from(before[0] == after[0]);
    if before[0] == before[1] {
        rollout::change_release(cluster, after[changed]);
    }
    rollout::replace_daemons(cluster, NODES[changed], || {
        for node in NODES {
            workload.apply(&format!("rollout{phase}-{node}"), Pod::new(node, &NETWORKS));
            if phase > 1 {
                workload.delete(&format!("rollout{}-{node}", phase - 1));
            }
        }
    });
}
