//! One cluster for all the tests of a process.

use std::ops::Deref;
use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use serde_json::Value;

use crate::cluster::{Cluster, NODES};

static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let cluster = Cluster::start();
    cluster.import_braid();
    cluster
});

/// The values that the cluster is known to be running with. None once a test may have changed anything.
static INSTALLED: RwLock<Option<Value>> = RwLock::new(None);

/// A test's turn on the shared cluster. If the test fails, the cluster's pods, events and logs are printed.
pub struct SharedCluster {
    _read: Option<RwLockReadGuard<'static, Option<Value>>>,
    _write: Option<RwLockWriteGuard<'static, Option<Value>>>,
}

impl Cluster {
    /// The process's cluster, with Braid installed with `values`, beside other tests that ask for the same.
    /// The test must keep to objects and address ranges of its own.
    pub fn shared(values: &Value) -> SharedCluster {
        let mut turn = INSTALLED.read().unwrap_or_else(PoisonError::into_inner);
        if turn.as_ref() != Some(values) {
            drop(turn);
            turn = RwLockWriteGuard::downgrade(prepare(values));
        }
        SharedCluster { _read: Some(turn), _write: None }
    }

    /// The same cluster with no other test on it. Stopped and cut-off nodes, a stopped API server and the
    /// release are put right for the next test; taints, deleted nodes and edited files are the test's to undo.
    pub fn exclusive(values: &Value) -> SharedCluster {
        let mut turn = prepare(values);
        *turn = None;
        SharedCluster { _read: None, _write: Some(turn) }
    }
}

fn prepare(values: &Value) -> RwLockWriteGuard<'static, Option<Value>> {
    let mut installed = INSTALLED.write().unwrap_or_else(PoisonError::into_inner);
    if installed.as_ref() == Some(values) {
        return installed;
    }
    *installed = None;
    let cluster = &*CLUSTER;
    let _report_on_failure = SharedCluster { _read: None, _write: None };
    cluster.start_api_server();
    for node in NODES {
        cluster.start_node(node);
        cluster.join_node(node);
    }
    cluster.install(values);
    cluster.kubectl(&["wait", "--for=condition=Ready", "--timeout=300s", "nodes", "--all"]);
    *installed = Some(values.clone());
    installed
}

impl Deref for SharedCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &CLUSTER
    }
}

impl Drop for SharedCluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report();
        }
    }
}
