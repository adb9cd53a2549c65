//! A restore of etcd from a snapshot that is older than some running pods.
//!
//! A restore takes back everything in the API server, so this is a suite of its own, and all its cases share one restore.

#[allow(dead_code, reason = "the reclaim suite uses the rest")]
mod scene;
#[allow(dead_code, reason = "the Whereabouts suite uses the rest")]
#[path = "../whereabouts/site.rs"]
mod site;
#[allow(dead_code, reason = "the reclaim suite uses the rest")]
mod vm;

use std::collections::BTreeMap;

use braid_testkit::{Daemon, in_parallel, wait_until};
use serde_json::{Value, json};

use crate::scene::*;
use crate::site::*;
use crate::vm::Vm;

/// One installation, as it was at the snapshot.
struct Installation {
    scene: Scene,
    /// The first three bytes of its addresses.
    prefix: &'static str,
    config: Value,
    /// Has an agent, and starts no pod after the restore.
    idle: Node,
    /// Has an agent, and no address at the restore.
    empty: Node,
    without_agent: Node,
    controller: Option<Daemon>,
    agents: [Daemon; 2],
    /// The pods that are deleted after the snapshot, so that the restore brings back only their records and objects.
    deleted_later: Vec<Pod>,
    /// Each running pod's name and address.
    running: Vec<(String, String, Pod)>,
}

#[test]
fn live_addresses_are_claimed_again_before_another_node_issues_them_and_records_of_deleted_pods_go() {
    let mut installations = [("10.1.0", false), ("10.2.0", true)].map(Installation::start);
    let (vms, config) = (Scene::new(), network(json!({"range": "10.3.0.0/24"})));
    let (vm, vm_nodes) = (Vm::new(&vms, "db"), ["a", "b"].map(|name| vms.node(name)));
    let _vm_agents = vm_nodes.each_ref().map(Node::agent);
    // A server that has just started forbids everything until it has read the roles. A snapshot that lacks a role
    // binding stands in for that moment, which is too short to meet at will.
    API.must("DELETE", &installations[0].scene.nodes_binding(), None);
    let snapshot = API.snapshot();
    installations[0].scene.admit_nodes();
    installations.iter_mut().for_each(Installation::replace_and_add_pods);
    let unwatched = installations.each_ref().map(|each| each.pod_without_agent("before"));
    let unwatched_addresses = unwatched.each_ref().map(Pod::attach);
    let launchers = [vm.pod("source", &vm_nodes[0], &config), vm.migration_target("target", &vm_nodes[1], &config)];
    assert_eq!(launchers.each_ref().map(Pod::attach), ["10.3.0.1/24"; 2]);

    API.restore(&snapshot);
    let newcomers = in_parallel(&installations, 2, |each| {
        if each.controller.is_none() {
            each.agents.iter().for_each(|agent| _ = agent.wait_for_log("waiting for the API server to read its roles"));
            each.scene.admit_nodes();
        }
        let pod = each.scene.pod("newcomer", &each.empty, &each.config);
        (pod.attach(), pod)
    });
    for (installation, (address, pod)) in installations.iter_mut().zip(newcomers) {
        assert!(installation.running.iter().all(|(_, live, _)| *live != address), "{address} was issued twice");
        installation.running.push(("newcomer".to_owned(), address, pod));
    }
    installations.iter().for_each(Installation::have_reconciler_hand_over);
    installations.iter().for_each(Installation::wait_for_reservations);

    for ((installation, pod), address) in installations.iter_mut().zip(unwatched).zip(unwatched_addresses) {
        let next = installation.pod_without_agent("after");
        let next_address = next.attach();
        assert_ne!(next_address, address);
        installation.running.extend([("before".to_owned(), address, pod), ("after".to_owned(), next_address, next)]);
        installation.wait_for_reservations();
        installation.wait_for_entries();
        for (name, address, pod) in &installation.running {
            assert_eq!(pod.interface(), (true, vec![address.clone()]), "{name}");
            pod.call.must("CHECK");
        }
        // A deleted pod's own node may be the first to find its record.
        let mut events = installation.scene.events();
        events.retain(|event| !(event.starts_with("deleted-") && event.contains("IPAddressGarbageCollected")));
        assert_eq!(events, [""; 0]);
    }
    wait_until("the migrating VM's reservation and status", || {
        vms.attached("10.3.0.1") == ["source", "target"] && vm.status()["ips"] == json!(["10.3.0.1/24"])
    });
    assert_eq!((launchers.each_ref().map(|pod| pod.interface().0), vms.events()), ([true; 2], vec![]));
    for installation in &mut installations {
        installation.delete_all_pods();
    }
}

impl Installation {
    fn start((prefix, has_controller): (&'static str, bool)) -> Self {
        let (scene, config) = (Scene::new(), network(json!({"range": format!("{prefix}.0/24")})));
        scene.define(&config);
        let controller = has_controller.then(|| scene.controller());
        if has_controller {
            scene.wait_for_hint(&format!("{prefix}.0-24"), |hint| hint["mirrored"] == true);
        }
        let [idle, empty, without_agent] = ["idle", "empty", "without-agent"].map(|name| scene.node(name));
        let (agents, deleted_later, running) = ([idle.agent(), empty.agent()], Vec::new(), Vec::new());
        let mut this =
            Self { scene, prefix, config, idle, empty, without_agent, controller, agents, deleted_later, running };
        let nodes = [&this.idle, &this.empty, &this.without_agent].into_iter().zip(1..);
        let deleted_later = nodes.map(|(node, last)| this.start_pod(&format!("deleted-{last}"), node, last).2);
        this.deleted_later = deleted_later.collect();
        this.running.push(this.start_pod("old", &this.idle, 4));
        wait_until("the pool's entries", || this.scene.entries().len() == 4);
        this
    }

    /// The node with no agent does not hand over its deleted pod's reservation, and no other node may take it.
    fn have_reconciler_hand_over(&self) {
        let address = format!("{}.3", self.prefix);
        wait_until("the successor", || {
            let annotations = &self.scene.reservation(&address).unwrap()["metadata"]["annotations"];
            text(&annotations["whereabouts.braid/successor"]).contains("/new-3")
        });
        assert_eq!(self.scene.reserved_for(&address).unwrap(), "deleted-3");
        set_phase(&self.scene.pod_path("deleted-3"), "Failed");
        self.scene.reconcile(&[]);
        assert_eq!(self.scene.reserved_for(&address).unwrap(), "new-3");
    }

    /// A running pod whose address ends in `last`.
    fn start_pod(&self, name: &str, node: &Node, last: u8) -> (String, String, Pod) {
        let (mut config, address) = (self.config.clone(), format!("{}.{last}", self.prefix));
        (config["ipam"]["range_start"], config["ipam"]["range_end"]) = (json!(address), json!(address));
        let pod = self.scene.pod(name, node, &config);
        let with_prefix = pod.attach();
        self.scene.set_status(name, &address);
        (name.to_owned(), with_prefix, pod)
    }

    /// The idle node gets the addresses of the deleted pods, and then the lowest that the snapshot has as free.
    fn replace_and_add_pods(&mut self) {
        for pod in self.deleted_later.drain(..) {
            pod.call.del();
            pod.sandbox.destroy();
            pod.force_delete();
        }
        for last in [1, 2, 3, 5, 6, 7] {
            self.running.push(self.start_pod(&format!("new-{last}"), &self.idle, last));
        }
        let owner = &self.scene.reservation(&format!("{}.7", self.prefix)).unwrap()["metadata"]["annotations"];
        assert_eq!(text(&owner["whereabouts.braid/v1"]).contains("\"mirrored\":true"), self.controller.is_some());
    }

    /// Nothing claims this node's addresses again until its next ADD, so they come from a part of the range of their own.
    fn pod_without_agent(&self, name: &str) -> Pod {
        let mut config = self.config.clone();
        config["ipam"]["range_start"] = format!("{}.200", self.prefix).into();
        self.scene.pod(name, &self.without_agent, &config)
    }

    fn wait_for_reservations(&self) {
        let bare = |address: &str| address.trim_end_matches("/24").to_owned();
        let expected: BTreeMap<_, _> =
            self.running.iter().map(|(name, address, _)| (bare(address), Some(name.clone()))).collect();
        wait_until("a reservation for each running pod, and no other", || {
            let holders = self.scene.reserved().into_iter().map(|name| (name.clone(), self.scene.reserved_for(&name)));
            holders.collect::<BTreeMap<_, _>>() == expected
        });
    }

    fn wait_for_entries(&self) {
        let key = |address: &str| format!("{}.0-24/{}", self.prefix, address.split(['.', '/']).nth(3).unwrap());
        let expected: BTreeMap<_, _> =
            self.running.iter().map(|(_, address, pod)| (key(address), pod.sandbox.name.clone())).collect();
        wait_until("an entry for each running pod, and no other", || self.scene.entries() == expected);
    }

    /// What the nodes noted of their writes before the restore must not mislead a DEL.
    fn delete_all_pods(&mut self) {
        self.running.drain(..).for_each(|(.., pod)| pod.call.del());
        assert_eq!(self.scene.reserved(), [""; 0]);
        self.wait_for_entries();
    }
}
