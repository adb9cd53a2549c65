//! A check rather than a race: each side's real executables delete the pods that the other's added.

use braid_testkit::ApiServer;
use serde_json::Value;

use super::node::Node;
use super::stack::{CONF, Ipam, PLUGINS};
use crate::report::Row;
use crate::{Bench, Side};

pub(crate) fn run(bench: &Bench) {
    let api = &ApiServer::start();
    let (ours, Some(theirs)) = (bench.braid(), bench.upstream()) else { return };
    for (work, old, new) in
        [("upstream adds pods and Braid", theirs, ours), ("Braid adds pods and upstream", ours, theirs)]
    {
        let work = format!("Links, addresses and Multus files left when {work} deletes them");
        Row::print_check(&work, leftovers(api, old, new));
    }
}

fn leftovers(api: &ApiServer, old: Side<'_>, new: Side<'_>) -> usize {
    let node = Node::new(api, old);
    let mut daemons = (node.daemon(old), node.agent(old));
    let mut networks = [node.networks(Ipam::Whereabouts, 1), node.networks(Ipam::HostLocal, 1)].concat();
    networks.push(format!("{}@data", networks[0]));
    let pods = node.pods(&networks, 3);
    pods[0].call.cni.add();
    // The installers run before the new daemon does, and the runtime may call a shim of either side meanwhile.
    PLUGINS.iter().for_each(|plugin| new.install(&node.host, plugin));
    pods[1].call.cni.add();
    daemons.0.terminate();
    drop(daemons);

    let daemons = (node.daemon(new), node.agent(new));
    let config: Value = serde_json::from_str(&node.host.read(CONF).expect("the config")).expect("it is JSON");
    pods[2].call.cni.clone().stdin(&config).plugin(old.dir.join("multus-shim")).add();
    assert!(pods.iter().all(|pod| pod.sandbox.links() == ["eth0", "net1", "net2", "data"]), "a pod lacks a network");
    assert_eq!(held(api, &node), 12, "each pod has two addresses, each with a pool entry and a reservation");
    // The last pod is the new daemon's own. Upstream would leak its primary address, so Braid deletes it.
    let (handed_over, last) = pods.split_at(2);
    handed_over.iter().for_each(|pod| pod.call.cni.clone().stdin(&config).del());
    drop(daemons);
    let braid = if old.is_braid { old } else { new };
    last[0].call.cni.clone().stdin(&config).plugin(braid.dir.join("multus-shim")).del();

    let mut left = ["/var/lib/cni/multus", "/var/lib/cni/networks"].map(|dir| node.host.files(dir)).concat();
    left.retain(|file| {
        !["lock", ".braid-owners", "last_reserved_ip.0", "standby.json"].iter().any(|kept| file.ends_with(kept))
    });
    left.extend(pods.iter().flat_map(|pod| pod.sandbox.links()));
    left.iter().for_each(|what| eprintln!("left behind: {what}"));
    left.len() + held(api, &node)
}

/// The pool entries and reservations of the node's pods.
fn held(api: &ApiServer, node: &Node<'_>) -> usize {
    let all = |plural: &str| api.list(&format!("/apis/whereabouts.cni.cncf.io/v1alpha1/{plural}"));
    let (pools, reservations) = (all("ippools"), all("overlappingrangeipreservations"));
    let entries = pools.iter().filter_map(|pool| pool["spec"]["allocations"].as_object()).flat_map(|map| map.values());
    let is_ours = |record: &&Value| record["podref"].as_str().and_then(|pod| pod.split('/').next()) == Some(&node.name);
    entries.chain(reservations.iter().map(|object| &object["spec"])).filter(is_ours).count()
}
