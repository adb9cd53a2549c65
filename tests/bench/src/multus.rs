//! Multus. Each part has a real API server of its own.
//!
//! But for the local cluster, the benchmark plays the runtime. A time runs from the shim's start to its exit.

pub(crate) mod beside;
pub(crate) mod bursts;
pub(crate) mod cluster_routes;
pub(crate) mod dead_network;
pub(crate) mod kubelets;
pub(crate) mod many_networks;
mod memory;
mod node;
pub(crate) mod repair;
pub(crate) mod single;
mod stack;

use std::time::Duration;

use self::node::Pod;

/// Gives the events of the last ADD, which no ADD waits for, time to go out.
fn let_settle() {
    std::thread::sleep(Duration::from_millis(50));
}

fn quiet_add(pod: &Pod) -> Duration {
    let_settle();
    pod.call.timed("ADD").1
}
