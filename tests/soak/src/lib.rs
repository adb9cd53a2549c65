//! The soak: pods churn on the local cluster under faults, while a checker reads the kernels and the DHCP server.

mod api;
mod checker;
mod churn;
mod dhcp;
mod faults;
mod kernel;
mod leftovers;
mod networks;
mod pod;
mod report;
mod run;
mod segments;
mod service;
mod site;
mod vm;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use braid_testkit::Cluster;
use serde_json::Value;

pub use faults::Fault;
pub use kernel::{Interface, Sandbox};
pub use networks::Network;
pub use pod::Pod;
pub use report::Report;

/// How much to do.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Decides each pod's node, networks and fate, and the order and details of the faults.
    pub seed: u64,
    /// How many pods run on the last release before the upgrade. With none, this build is installed from the start.
    pub upgrade_after: usize,
    /// The churn ends once this many pods have run on this build, and every fault has been injected.
    pub lifecycles: usize,
    /// It also ends after this long.
    pub limit: Duration,
    /// How many pods come and go at a time.
    pub width: usize,
    /// How many lifecycles a round of faults is spread over.
    pub round: usize,
    /// The longest that a fault is drawn out.
    pub outage: Duration,
}

/// A cluster with Braid, a DHCP server and a checker.
pub struct Soak {
    plan: Plan,
    proxy: api::Proxy,
    checker: checker::Checker,
    /// What the nodes had before the first pod.
    inventory: Mutex<BTreeSet<String>>,
    /// The entries with no reservation that were in a snapshot when etcd went back to it.
    restored_entries: Mutex<BTreeSet<String>>,
    started: Instant,
    serials: AtomicU64,
    counts: Mutex<BTreeMap<String, usize>>,
    /// Whether the nodes run this build, and its networks exist.
    is_current: AtomicBool,
    /// Held during each fault of a node.
    node_fault: Mutex<()>,
    /// Written during a restore of etcd, and read during each change of what is wanted.
    restoring: RwLock<()>,
    /// Written during an edit of `network_name`, and read while a pod of that network is created.
    renaming: RwLock<()>,
    /// The objects that have been created and not deleted, by their numbers.
    wanted: Mutex<BTreeMap<u64, wanted::Wanted>>,
    /// The replicas' reference to their owner.
    stateful_set: Value,
    /// The Service's endpoints at the last comparison.
    published: Mutex<BTreeSet<service::Endpoint>>,
    /// One pod on each node that stays through the faults.
    residents: Mutex<Vec<Pod>>,
    over: AtomicBool,
    failures: Mutex<Vec<String>>,
    // Last, so that it outlives the servers on it.
    pub cluster: Cluster,
}

impl Soak {
    /// Starts a cluster with the executables in that folder. `oci_runtime` is `runc`, or a like program in `/usr`.
    pub fn start(executables: &Path, oci_runtime: &str, plan: Plan) -> Self {
        let started = Instant::now();
        let cluster = site::build(executables, oci_runtime, plan.upgrade_after > 0);
        let mut soak = Self {
            plan,
            proxy: api::Proxy::start(&cluster),
            checker: checker::Checker::new(dhcp::Server::start(&cluster)),
            inventory: Mutex::new(leftovers::inventory(&cluster)),
            restored_entries: Mutex::default(),
            started,
            serials: AtomicU64::default(),
            counts: Mutex::default(),
            is_current: AtomicBool::default(),
            node_fault: Mutex::default(),
            restoring: RwLock::default(),
            renaming: RwLock::default(),
            wanted: Mutex::default(),
            stateful_set: Value::Null,
            published: Mutex::default(),
            residents: Mutex::default(),
            over: AtomicBool::default(),
            failures: Mutex::default(),
            cluster,
        };
        soak.stateful_set = soak.create_stateful_set();
        soak.create_old_networks();
        if plan.upgrade_after == 0 {
            soak.use_new_features();
        }
        soak
    }

    /// Looks at both nodes once, and describes each promise that is broken at this moment.
    pub fn violations(&self) -> Vec<String> {
        self.checker.scan(&self.cluster)
    }

    fn is_current(&self) -> bool {
        self.is_current.load(Ordering::Relaxed)
    }

    fn say(&self, what: impl std::fmt::Display) {
        println!("[{:4}s, {:4} pods] {what}", self.started.elapsed().as_secs(), self.lifecycles());
    }
}

/// A thread that panics has failed the soak already, and the others only have to end.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
