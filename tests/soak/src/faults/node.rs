//! Faults of one node.

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Choices, Fault};
use crate::dhcp::Loss;
use crate::site::STATE_DISK;
use crate::{Network, Soak, kernel, lock, segments};

/// Parts of their command lines.
const DAEMONS: [&str; 3] = ["/multus-daemon\0", "/ip-control-loop\0", "/dhcp\0daemon\0"];
const PLUGINS_KILLED: usize = 6;
/// A node whose pods are all waiting to be tried again runs no plugins.
const PLUGIN_SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A shell on a node. It takes ids of that node's PID namespace, so it can reach no other process.
struct Killer(Child);

impl Killer {
    fn kill(&mut self, id: u32) {
        writeln!(self.0.stdin.as_ref().expect("stdin is piped"), "{id}").expect("the node's shell is reading");
    }
}

impl Drop for Killer {
    fn drop(&mut self) {
        let _ = self.0.wait(); // closes its stdin, which ends it
    }
}

impl Soak {
    /// Kills plugins a few milliseconds into their work: the shim, delegates and their IPAM plugins alike.
    pub(super) fn kill_plugins(&self, Choices { node, mut random, .. }: Choices) {
        let (mut killer, mut plugins, mut killed) = (self.killer(node), self.new_plugins(node), Vec::new());
        self.wait(&format!("a plugin to kill on {node}"), || {
            let start = Instant::now();
            while killed.len() < PLUGINS_KILLED && start.elapsed() < PLUGIN_SEARCH_TIMEOUT {
                let Some((id, process)) = plugins() else { continue };
                std::thread::sleep(Duration::from_micros(random.u64(..150).pow(2)));
                // The primary network's plugins come first, and would otherwise take most of the kills.
                let is_wanted = |call: &String| call.starts_with("whereabouts") || random.u8(..4) == 0;
                if let Some(call) = call_of(&process).filter(|call| !killed.contains(call)).filter(is_wanted) {
                    killer.kill(id);
                    killed.push(call);
                }
            }
            (!killed.is_empty() || self.is_over()).then_some(())
        });
        self.say(format_args!("  killed on {node}: {}", killed.join(", ")));
    }

    /// Kills one or more of the three daemons while a plugin runs, and waits for their successors.
    pub(super) fn kill_daemons(&self, Choices { node, mut random, .. }: Choices) {
        let (mut killer, start) = (self.killer(node), Instant::now());
        let find = |daemon: &str| kernel::process_id(&self.root(node), daemon);
        let mut daemons = DAEMONS;
        random.shuffle(&mut daemons);
        let doomed = &daemons[..random.usize(1..=daemons.len())];
        let ids: Vec<_> =
            doomed.iter().map(|daemon| self.wait(&format!("{daemon:?} on {node}"), || find(daemon))).collect();
        let mut plugins = self.new_plugins(node);
        while plugins().is_none() && start.elapsed() < PLUGIN_SEARCH_TIMEOUT {}
        std::thread::sleep(Duration::from_millis(random.u64(..100)));
        ids.iter().for_each(|id| killer.kill(*id));
        for (daemon, id) in doomed.iter().zip(ids) {
            self.wait(&format!("a new {daemon:?} on {node}"), || find(daemon).filter(|found| *found != id));
        }
    }

    /// Takes every free block of the state disk, and each that is freed meanwhile.
    pub(super) fn fill_disk(&self, choices: &Choices) {
        let path = self.root(choices.node).join(STATE_DISK).join("filler");
        let (mut filler, start) = (std::fs::File::create(&path).expect("the filler"), Instant::now());
        while start.elapsed() < choices.outage + Duration::from_secs(2) {
            if let Err(error) = filler.write_all(&[1; 1 << 16]) {
                assert_eq!(error.kind(), ErrorKind::StorageFull, "the state disk fails with {error}");
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        std::fs::remove_file(path).expect("the filler is removed");
    }

    /// The node's pods stay on the networks, so the namesake of one of them must get other addresses.
    pub(super) fn cut_node(&self, choices: &Choices) {
        self.cluster.cut_node(choices.node);
        self.replace_resident(choices);
        std::thread::sleep(choices.outage);
        self.cluster.join_node(choices.node);
    }

    /// Half the time, the node is declared dead while it is off, which lets the reconciler free its addresses.
    pub(super) fn reboot_node(&self, mut choices: Choices) {
        let taint = |taints: Value| {
            self.request("PATCH", &format!("/api/v1/nodes/{}", choices.node), &json!({"spec": {"taints": taints}}));
        };
        self.losing_leases(Fault::RebootNode, choices.node, || self.cluster.stop_node(choices.node));
        if choices.random.bool() {
            taint(json!([{"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}]));
            self.replace_resident(&choices);
            taint(Value::Null);
        }
        std::thread::sleep(choices.outage);
        self.cluster.start_node(choices.node);
        segments::add_parents(&self.cluster, choices.node);
        // The next fault needs something to break.
        let root = self.root(choices.node);
        self.wait("the node's Multus", || root.join("run/multus/multus.sock").exists().then_some(()));
    }

    /// The checker wants each running pod's interfaces back as they were, and fails the soak if that takes too long.
    pub(super) fn remake_parents(&self, Choices { node, outage, .. }: Choices) {
        self.checker.expectations().parents_will_go(node);
        segments::delete_parents(&self.cluster, node);
        std::thread::sleep(outage);
        segments::add_parents(&self.cluster, node);
        let returned = Instant::now();
        self.checker.expectations().parents_are_back(node, self.next_serial());
        self.wait(&format!("the repairs on {node}"), || {
            let running = self.checker.running();
            (!running.iter().any(|sandbox| self.checker.expectations().awaits_repair(sandbox))).then_some(())
        });
        self.say(format_args!("  the pods on {node} are whole after {:.1?}", returned.elapsed()));
    }

    /// Runs a fault after which a DHCP client may be gone with no way to release its lease.
    pub(super) fn losing_leases(&self, fault: Fault, node: &'static str, inject: impl FnOnce()) {
        let start = Instant::now();
        inject();
        self.checker.server().leases.note(Loss { fault, node, time: start..Instant::now() });
    }

    /// Does what an operator does about a lost node: deletes a pod of it by force, so that it starts on the other node.
    /// The reconciler runs in between. The other node's resident comes the opposite way, so each always has one.
    fn replace_resident(&self, choices: &Choices) {
        let mut residents = lock(&self.residents);
        residents.iter().for_each(|pod| self.force_delete_pod(pod));
        self.reconcile(choices.other_node);
        for pod in residents.iter_mut() {
            let node = if pod.node == choices.node { choices.other_node } else { choices.node };
            *pod = self.create_pod(&pod.tag.name, node, &Network::GENERAL);
        }
        residents.iter().filter(|pod| pod.node == choices.other_node).for_each(|pod| drop(self.wait_running(pod)));
    }

    /// Each call looks at the node once, and gives a plugin that no earlier call gave.
    fn new_plugins(&self, node: &str) -> impl FnMut() -> Option<(u32, PathBuf)> + use<> {
        let root = self.root(node);
        let mut known: HashSet<_> = kernel::processes(&root).map(|(id, _)| id).collect();
        move || {
            std::thread::sleep(Duration::from_millis(3));
            let mut new = kernel::processes(&root).filter(|(id, _)| !known.contains(id));
            let found = new.find(|(_, process)| call_of(process).is_some())?;
            known.insert(found.0);
            Some(found)
        }
    }

    fn killer(&self, node: &'static str) -> Killer {
        self.checker.expectations().repairs_may_be_killed(node);
        let script = "while read -r id; do kill -KILL $id 2>/dev/null; done";
        let mut shell = self.cluster.lab(&["exec-on-node", node, "sh", "-c", script]);
        Killer(shell.stdin(Stdio::piped()).spawn().expect("a shell on the node"))
    }

    fn root(&self, node: &str) -> PathBuf {
        self.wait(&format!("{node} to boot"), || kernel::root(&self.cluster, node))
    }
}

/// The name and verb of a process that serves a CNI call.
fn call_of(process: &Path) -> Option<String> {
    let environment = std::fs::read_to_string(process.join("environ")).ok()?;
    let verb = environment.split('\0').find_map(|variable| variable.strip_prefix("CNI_COMMAND="))?;
    Some(format!("{} {verb}", std::fs::read_to_string(process.join("comm")).ok()?.trim()))
}
