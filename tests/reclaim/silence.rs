//! An unreachable node bears on every scene's entries that have no reservation, so such tests take turns.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use serde_json::json;

use crate::scene::node_path;
use crate::site::{API, Node};

static NODES: RwLock<()> = RwLock::new(());

/// The cluster's one unreachable node, which reports again when this is dropped.
pub struct Silence {
    status: String,
    _turn: RwLockWriteGuard<'static, ()>,
}

impl Silence {
    pub fn of(node: &Node) -> Self {
        let (_turn, status) =
            (NODES.write().unwrap_or_else(PoisonError::into_inner), format!("{}/status", node_path(node)));
        let ready = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        API.must("PATCH", &status, Some(&json!({"status": {"conditions": [ready]}})));
        Self { status, _turn }
    }

    /// The node has only just reported again.
    pub fn end(&self) {
        // Ahead of the clock, so that it is recent however slowly the test runs.
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2999-01-01T00:00:00Z"});
        API.must("PATCH", &self.status, Some(&json!({"status": {"conditions": [ready]}})));
    }

    /// No node is unreachable while the answer is kept.
    pub fn none() -> RwLockReadGuard<'static, ()> {
        NODES.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Silence {
    fn drop(&mut self) {
        API.request("PATCH", &self.status, Some(&json!({"status": {"conditions": []}})));
    }
}
