//! `braid-controller` killed, paused, replaced and removed.

use std::collections::BTreeSet;

use braid_testkit::{Daemon, braid, wait_until};
use nix::sys::signal::Signal;

use crate::controller::Mirrored;
use crate::site::*;

#[test]
fn after_its_death_no_add_fails_and_the_nodes_put_the_pool_right() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.1-10.0.0.4/24");
    let (one, two, alone, mut controller) = (site.node("one"), site.node("two"), site.node("alone"), site.controller());
    let _agents = [one.agent(), two.agent()];
    let [kept, gone, replaced] = ["kept", "gone", "replaced"].map(|name| one.pod(name, config));
    // Nobody remembers this one's release, so its copy stays.
    let forgotten = alone.pod("forgotten", config);
    let addresses = [&kept, &gone, &replaced, &forgotten].map(add);
    scene.wait_for_entries(&["kept", "gone", "replaced", "forgotten"]);

    controller.kill();
    replaced.del();
    assert_eq!(add(&two.pod("late", config)), addresses[2]);
    assert!(scene.is_mirrored(&addresses[2]));
    gone.del();
    forgotten.del();
    scene.wait_for_entries(&["kept", "late", "forgotten"]);

    let after = ["after", "last"].map(|name| two.pod(name, config));
    assert_eq!(BTreeSet::from(after.each_ref().map(add)), BTreeSet::from([addresses[1].clone(), addresses[3].clone()]));
    assert!(!scene.is_mirrored(&addresses[3]));
    kept.del();
    assert_eq!(BTreeSet::from_iter(site.entries().into_values()), ["after", "last", "late"].map(String::from).into());
}

#[test]
fn a_standby_takes_over_from_a_paused_leader_which_then_does_no_harm() {
    let scene @ Mirrored { site, config, pool } = &Mirrored::new("10.0.0.1-10.0.0.1/24");
    let (nodes, mut paused) = ([site.node("a"), site.node("b")], site.controller());
    let (_agents, standby) = (nodes.each_ref().map(Node::agent), site.controller_with(&[]));
    let (mut count, mut holder) = (0, nodes[0].pod("p0", config));
    holder.add();
    let mut hand_over = || {
        count += 1;
        holder.del();
        holder = nodes[count % 2].pod(&format!("p{count}"), config);
        holder.add();
        format!("p{count}")
    };
    paused.signal(Signal::SIGSTOP);
    wait_until("the standby's promise", || !hand_over().is_empty() && standby.log().contains("mirroring IPPools"));
    paused.signal(Signal::SIGCONT);
    paused.wait_for_log("another replica has taken the lead");
    scene.wait_for_entries(&[&hand_over()]);
    site.wait_for_hint(pool, |hint| hint["held"] == 1);
}

#[test]
fn sigterm_flushes_the_mirror_and_nodes_fall_back_at_once() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (node, mut controller) = (site.node("n"), site.controller());
    let pods = node.pods("p", 3, config);
    pods[0].add();
    scene.wait_for_entries(&["p0"]);
    assert!(scene.is_mirrored(&add(&pods[1])));
    pods[0].del();
    assert!(controller.terminate().success());
    assert_eq!(Vec::from_iter(site.entries().into_values()), ["p1"]);
    assert!(!scene.is_mirrored(&add(&pods[2])));
    pods.iter().for_each(|pod| pod.del());
    site.assert_empty(&[&node]);
}

#[test]
fn the_reconciler_removes_a_stale_copy_and_counts_it_for_nobody() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (node, mut controller) = (site.node("n"), site.controller());
    let pod = node.pod("p", config);
    pod.add();
    scene.wait_for_entries(&["p"]);
    controller.kill();
    API.must("DELETE", &site.path(RESERVATIONS), None);

    // This account may list only its own namespace, so the pass leaves the other tests' alone.
    let mut command = API.host().command(braid("ip-reconciler"));
    command.arg("-kubeconfig").arg(site.kubeconfig_of("reconciler")).env("WHEREABOUTS_NAMESPACE", &site.namespace);
    let mut pass = Daemon::start(command);
    assert!(pass.wait().success());
    assert_mentions(&pass.log(), &["0 held, 0 released"]);
    assert_eq!(site.entries().len(), 0);
}

#[test]
fn a_successor_removes_the_copies_in_a_pool_that_nothing_names_any_more() {
    let scene @ Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (pod, mut controller) = (site.node("n").pod("p", config), site.controller());
    pod.add();
    scene.wait_for_entries(&["p"]);
    assert!(controller.terminate().success());
    API.must("DELETE", &site.path(RESERVATIONS), None);
    API.must(
        "DELETE",
        &format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions", site.namespace),
        None,
    );
    let _successor = site.controller();
    scene.wait_for_entries(&[]);
}

#[test]
fn a_network_with_no_reservations_that_joins_a_pool_just_after_its_death_shares_no_address() {
    let Mirrored { site, config, .. } = &Mirrored::new("10.0.0.0/24");
    let (one, two, mut controller, mut pool_only) =
        (site.node("one"), site.node("two"), site.controller(), config.clone());
    pool_only["ipam"]["enable_overlapping_ranges"] = false.into();
    controller.kill();
    let calls = [one.pod("before", config), two.pod("without", &pool_only), one.pod("after", config)];
    assert_eq!(calls.each_ref().map(add), ["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"]);
}
